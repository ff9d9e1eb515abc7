"""Estimates the probability that the winning answer of a vote is correct."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import NamedTuple

from thoughtbeam.policies.events import Finished
from thoughtbeam.policies.voting import Candidate, resolve_groups
from thoughtbeam.schema.tuning import CalibrationTerm

_MAX_LOG_ODDS = 30.0


class VoteEvidence(NamedTuple):
    log_odds: float
    """The uncalibrated estimate: the winner's votes against all other ended traces, plus one."""
    features: dict[str, float]
    """The inputs of a calibration. `score` is absent if no trace of the winner has one."""


def collect_evidence(ended: Iterable[tuple[int, Finished]], winner: Candidate) -> VoteEvidence:
    """`ended` has each completed or truncated trace with the id of its root.

    Traces with the same root and the same answer count once. Those that a verifier failed do not count.
    """
    ended = [(root, trace) for root, trace in ended if trace.passed is not False]
    groups = resolve_groups(trace.group for _, trace in ended)
    counts = Counter(
        group for _, group in {(root, group) for (root, _), group in zip(ended, groups, strict=True)}
    )
    winner_count = counts.pop(winner.group)
    other_count = counts.total() + 1
    runner_up_count = max((count for group, count in counts.items() if group is not None), default=0)
    standings = [trace.standing for _, trace in ended if trace.standing.trace in winner.vote.traces]
    features = {
        "intercept": 1.0,
        "winner_count": math.log(winner_count),
        "other_count": math.log(other_count),
        "runner_up_count": math.log1p(runner_up_count),
        "length": fmean(math.log1p(trace.inherited_tokens + trace.tokens) for trace in standings),
    }
    if scores := [trace.score for trace in standings if trace.score is not None]:
        features["score"] = fmean(scores)
    return VoteEvidence(math.log(winner_count / other_count), features)


def estimate_confidence(evidence: VoteEvidence, calibration: Mapping[str, CalibrationTerm]) -> float:
    """Each term of `calibration` corrects the log-odds. With no terms, a of n votes give a / (n + 1)."""
    log_odds = evidence.log_odds + sum(
        term.compute_correction(evidence.features[name])
        for name, term in calibration.items()
        if name in evidence.features
    )
    return 1 / (1 + math.exp(-max(log_odds, -_MAX_LOG_ODDS)))
