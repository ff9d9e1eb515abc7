"""Fits the correction that makes a result's `confidence` a probability, and measures its error."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from thoughtbeam.evaluation.pools import Pool
from thoughtbeam.evaluation.replay import resolve_replay_settings
from thoughtbeam.evaluation.simulation import Simulation
from thoughtbeam.policies import METHODS
from thoughtbeam.policies.confidence import VoteEvidence, collect_evidence, estimate_confidence
from thoughtbeam.schema.options import Options
from thoughtbeam.schema.tuning import CalibrationTerm

_BIN_COUNT = 5
_MAJORITY_SIZES = 1, 4, 16, 64
_PRIOR_VARIANCE = 1.0  # Of each coefficient, for a feature of unit variance.


def fit_calibration(
    pools: Sequence[Pool], auto_options: Mapping[str, Any], draw_count: int
) -> dict[str, CalibrationTerm]:
    """Fit a logistic regression. A question counts as one observation, however often it is replayed."""
    examples = list(_replay_votes(pools, auto_options, draw_count))
    if not examples:
        return {}
    names = sorted(set.intersection(*(set(evidence.features) for evidence, _ in examples)))
    features = np.array([[evidence.features[name] for name in names] for evidence, _ in examples])
    offsets, labels = np.array([(evidence.log_odds, label) for evidence, label in examples]).T
    centers = np.where(np.array(names) == "intercept", 0, features.mean(0))
    scales = np.where(features.std(0) > 1e-9, features.std(0), 1)
    inputs = (features - centers) / scales

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = offsets + inputs @ coefficients
        loss = len(pools) * np.mean(np.logaddexp(0, logits) - labels * logits)
        gradient = len(pools) * (expit(logits) - labels) @ inputs / len(labels)
        return loss + coefficients @ coefficients / (
            2 * _PRIOR_VARIANCE
        ), gradient + coefficients / _PRIOR_VARIANCE

    coefficients = minimize(compute_loss, np.zeros(len(names)), jac=True).x / scales
    return {
        name: CalibrationTerm(
            coefficient=coefficient, center=center, minimum=values.min(), maximum=values.max()
        )
        for name, coefficient, center, values in zip(names, coefficients, centers, features.T, strict=True)
    }


def predict_confidences(
    pools: Sequence[Pool],
    auto_options: Mapping[str, Any],
    calibration: Mapping[str, CalibrationTerm],
    draw_count: int,
) -> np.ndarray:
    """Return a row for each replayed answer: its confidence with and without `calibration`, and its label."""
    rows = [
        (estimate_confidence(evidence, calibration), estimate_confidence(evidence, {}), label)
        for evidence, label in _replay_votes(pools, auto_options, draw_count)
    ]
    return np.array(rows).reshape(-1, 3)


def compute_calibration_error(confidences: np.ndarray, labels: np.ndarray) -> float:
    """Return the expected calibration error, over `_BIN_COUNT` bins of equal width."""
    bins = np.clip(np.ceil(confidences * _BIN_COUNT - 1e-9), 1, _BIN_COUNT).astype(int)
    return float(np.abs(np.bincount(bins, labels - confidences)).sum() / max(1, len(labels)))


def _replay_votes(
    pools: Sequence[Pool], auto_options: Mapping[str, Any], draw_count: int
) -> Iterator[tuple[VoteEvidence, bool]]:
    """Replay `auto` and majorities of several sizes, since one calibration serves every method."""
    sizes = [size for size in _MAJORITY_SIZES if size <= auto_options["traces"]]
    arms = [(Options.parse({**auto_options, "method": "auto"}), draw_count)]
    arms += [(Options(method="majority", traces=size), -(-draw_count // len(sizes))) for size in sizes]
    for options, count in arms:
        policy_class, settings = resolve_replay_settings(METHODS[str(options.method)], options, pools)
        for index, pool in enumerate(pools):
            for drawn in pool.draw_orders(f"confidence/{index}/{options.traces}", count):
                outcome = Simulation(policy_class(settings), drawn).run()
                if outcome.candidates:
                    ended = [(trace.standing.trace, trace) for trace in outcome.ended]
                    yield collect_evidence(ended, outcome.candidates[0]), pool.is_correct(outcome.answer)
