"""Computes and compares trace scores. A trace that has no score yet counts as average."""

from collections.abc import Sequence
from statistics import fmean

from thoughtbeam.policies.events import Standing


def update_mean_score(mean: float, thought_count: int, new_score: float, by_position: bool) -> float:
    """Return a trace's score after one more thought. With `by_position`, the nth thought has weight n."""
    new_weight = 2 / (thought_count + 2) if by_position else 1 / (thought_count + 1)
    return mean + new_weight * (new_score - mean)


def impute_scores(traces: Sequence[Standing]) -> list[float]:
    """Return the score of each trace, with the mean of the others for a trace that has none."""
    mean = fmean([trace.score for trace in traces if trace.score is not None] or [1.0])
    return [mean if trace.score is None else trace.score for trace in traces]


def rank_by_score(traces: Sequence[Standing]) -> list[Standing]:
    """Return `traces` by descending score. Among equal scores, the lower id comes first."""
    pairs = zip(impute_scores(traces), traces, strict=True)
    return [trace for _, trace in sorted(pairs, key=lambda pair: (-pair[0], pair[1].trace))]
