"""Measures how well a signal ranks correct traces above incorrect ones of the same question."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from thoughtbeam.evaluation.intervals import Estimate, estimate_bounded_mean
from thoughtbeam.schema.base import StrictModel

_TRACE_FRACTIONS = {"25%": 0.25, "50%": 0.5, "100%": 1.0}


class ScoredTrace(NamedTuple):
    """A completed trace, with the signals of its thoughts."""

    question_position: int
    is_correct: bool
    token_count: int
    thought_ends: np.ndarray
    """The token offset at which each thought ends."""
    signals: dict[str, np.ndarray]
    """Each signal's value for each thought."""


class Validation(StrictModel):
    questions: int
    """The number of questions with both correct and incorrect traces."""
    auc: dict[str, dict[str, Estimate]]
    """By signal, then by the fraction of the trace that is read. `length` ranks shorter traces first."""


def compute_auc(values: np.ndarray, labels: np.ndarray) -> float:
    """Return the probability that a correct trace outranks an incorrect one. NaN counts as the mean value."""
    is_unscored = np.isnan(values)
    values = np.where(is_unscored, 0 if is_unscored.all() else np.nanmean(values), values)
    return float(np.sign(values[labels, None] - values[~labels]).mean() + 1) / 2


def validate_signals(traces: Iterable[ScoredTrace]) -> Validation | None:
    """Return each signal's mean AUC, or None if no question has both correct and incorrect traces."""
    groups = defaultdict(list)
    for trace in traces:
        groups[trace.question_position].append(trace)
    mixed_groups = [group for group in groups.values() if len({trace.is_correct for trace in group}) == 2]
    if not mixed_groups:
        return None

    def estimate_auc(signal: str, fraction: float) -> Estimate:
        aucs = [
            compute_auc(
                np.array([_average_signal(trace, signal, fraction) for trace in group]),
                np.array([trace.is_correct for trace in group]),
            )
            for group in mixed_groups
        ]
        return estimate_bounded_mean(np.array(aucs))

    return Validation(
        questions=len(mixed_groups),
        auc={
            signal: {name: estimate_auc(signal, fraction) for name, fraction in _TRACE_FRACTIONS.items()}
            for signal in [*mixed_groups[0][0].signals, "length"]
        },
    )


def _average_signal(trace: ScoredTrace, signal: str, fraction: float) -> float:
    if signal == "length":
        return -trace.token_count
    values = trace.signals[signal][trace.thought_ends <= fraction * trace.token_count]
    return float(values.mean()) if len(values) else np.nan
