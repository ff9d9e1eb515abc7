"""The file that `thoughtbeam tune` writes: the options of `auto` and a calibration, fitted to one model."""

from typing import Literal

from thoughtbeam.schema.base import StrictModel


class CalibrationTerm(StrictModel):
    """One feature's part in the log-odds of `confidence`."""

    coefficient: float
    center: float
    minimum: float
    maximum: float
    """A feature is clamped to the range in which the term was fitted."""

    def compute_correction(self, value: float) -> float:
        return self.coefficient * (min(max(value, self.minimum), self.maximum) - self.center)


class TuningValidation(StrictModel):
    """Figures from cross-validation: each question ran with a tuning that was fitted without it."""

    questions: int
    accuracy: float
    cost: float
    """The size of a majority that costs as much."""
    majority_accuracy: float
    """That of a plain majority of the same cost."""
    calibration_error: float
    uncalibrated_error: float


class Tuning(StrictModel):
    format: Literal["thoughtbeam-tuning"] = "thoughtbeam-tuning"
    version: Literal[1] = 1
    digests: dict[str, str] = {}  # noqa: RUF012
    """Those of the model and the scorer that made the traces, if the recording names them."""
    options: dict[str, bool | int | float | None]
    calibration: dict[str, CalibrationTerm]
    validation: TuningValidation | None = None

    @property
    def beats_majority(self) -> bool:
        return self.validation is not None and self.validation.accuracy >= self.validation.majority_accuracy
