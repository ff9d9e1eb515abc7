"""Fits the powers of a trace's score and length in its vote."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, median, pstdev

import numpy as np

from thoughtbeam.evaluation.intervals import estimate_bounded_mean
from thoughtbeam.evaluation.pools import Pool, RecordedTrace
from thoughtbeam.policies.auto import AutoOptions, compute_vote_weights
from thoughtbeam.policies.events import Standing
from thoughtbeam.training.selection import select_candidate
from thoughtbeam.training.validation import compute_auc

_VOTER_COUNT = 8
# The first value of each of these two is the default.
_LENGTH_WEIGHTS = 0.5, 0.0, 1.0, 2.0
_SCORE_STRENGTHS = 1.0, 0.0, 0.5, 1.5, 2.0
"""The change in the logarithm of a vote for one standard deviation of the score's logarithm."""
_MAX_SCORE_WEIGHT = 1000.0


def fit_vote_weights(pools: Sequence[Pool], draw_count: int) -> dict[str, float | None]:
    """Return the options of `auto` under which random votes of `_VOTER_COUNT` traces are most accurate."""
    scores = [[score for trace in pool.traces if (score := _get_vote_score(trace))] for pool in pools]
    spread = fmean([pstdev(map(math.log, values)) for values in scores if len(values) > 1] or [0])
    reference_score = median(itertools.chain(*scores)) if spread else None
    votes = [
        [_Vote(drawn) for drawn in pool.draw_orders(f"weights/{index}", 2 * draw_count)]
        for index, pool in enumerate(pools)
    ]

    def build_options(strength: float, length_weight: float) -> AutoOptions:
        score_weight = min(strength / spread, _MAX_SCORE_WEIGHT) if strength else 0
        return AutoOptions(
            score_weight=score_weight, length_weight=length_weight, reference_score=reference_score
        )

    strengths = _SCORE_STRENGTHS if spread and _are_scores_informative(pools) else [0.0]
    powers = itertools.product(strengths, _LENGTH_WEIGHTS)
    candidates = list(itertools.starmap(build_options, powers))
    accuracies = [
        np.array([fmean(vote.is_won(options) for vote in question_votes) for question_votes in votes])
        for options in candidates
    ]
    best = candidates[select_candidate(accuracies)]
    return best.model_dump(include={"score_weight", "length_weight", "reference_score"})


class _Vote:
    def __init__(self, pool: Pool) -> None:
        voters = [trace for trace in pool.traces[:_VOTER_COUNT] if trace.answer and not trace.truncated]
        self._standings = [Standing(0, trace.tokens, trace.get_score(trace.tokens)) for trace in voters]
        self._keys = [(pool.groups[str(trace.answer)], pool.is_correct(trace.answer)) for trace in voters]

    def is_won(self, options: AutoOptions) -> bool:
        """Return whether a correct answer has the greatest weight."""
        if len(labels := {is_correct for _, is_correct in self._keys}) < 2:
            return True in labels
        totals: dict[tuple[str, bool], float] = defaultdict(float)
        for key, weight in zip(self._keys, compute_vote_weights(self._standings, options), strict=True):
            totals[key] += weight
        return max(totals, key=totals.__getitem__)[1]


def _are_scores_informative(pools: Sequence[Pool]) -> bool:
    """Return whether scores rank a question's traces better than chance. Votes would need far more data."""
    aucs = []
    for pool in pools:
        scores = np.array([_get_vote_score(trace) for trace in pool.traces if trace.answer], float)
        labels = np.array([pool.is_correct(trace.answer) for trace in pool.traces if trace.answer])
        if 0 < labels.sum() < len(labels):
            aucs.append(compute_auc(scores, labels))
    return bool(aucs) and estimate_bounded_mean(np.array(aucs)).interval[0] > 0.5


def _get_vote_score(trace: RecordedTrace) -> float | None:
    score = trace.get_score(trace.tokens)
    return score if trace.answer and score is not None and score > 0 else None
