"""What a verifier returns."""

from numbers import Real
from typing import Any, NamedTuple


class Verdict(NamedTuple):
    """A verifier may return one of the first three fields alone, or several of them as a `Verdict`."""

    passed: bool | None = None
    """A trace that fails does not vote."""
    score: float | None = None
    """From 0 to 1. It multiplies the trace's vote."""
    key: str | None = None
    """The trace's answer. Traces with equal keys vote together."""
    error: str | None = None
    """Why the trace failed."""


def convert_to_verdict(value: Any) -> Verdict:
    """Convert a verifier's return value. Raises `ValueError` if it has no meaning as a verdict."""
    if isinstance(value, Verdict):
        passed, score, key, error = map(_unwrap_scalar, value)
    else:
        value = _unwrap_scalar(value)
        passed, score, key, error = (
            Verdict(passed=value)
            if isinstance(value, bool)
            else Verdict(score=float(value))
            if isinstance(value, Real)
            else Verdict(key=value)
        )
    if not (
        isinstance(passed, bool | None) and isinstance(key, str | None) and isinstance(error, str | None)
    ):
        raise ValueError(f"it returned {value!r:.100}: expected a boolean, a number, a string or a Verdict")
    if score is not None and not (isinstance(score, Real) and 0 <= float(score) <= 1):
        raise ValueError(f"it returned {score!r:.100}: a score is from 0 to 1, and a vote key is a string")
    return Verdict(passed, None if score is None else float(score), key or None, error)


def _unwrap_scalar(value: Any) -> Any:
    """Convert a scalar of NumPy or torch to Python's own type."""
    return value.item() if getattr(value, "ndim", None) == 0 else value
