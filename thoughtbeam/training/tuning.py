"""Fits `auto` and the confidence to recorded traces, and cross-validates the result."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.kv_reads import estimate_cost
from thoughtbeam.evaluation.outputs import OutputKind
from thoughtbeam.evaluation.pools import Pool
from thoughtbeam.evaluation.replay import ReplayedArm, ReplaySummary, replay_arms, summarize_arms
from thoughtbeam.policies import METHODS
from thoughtbeam.schema.options import EFFORT_SCALES, Options
from thoughtbeam.schema.tuning import Tuning, TuningValidation
from thoughtbeam.training.calibration import compute_calibration_error, fit_calibration, predict_confidences
from thoughtbeam.training.stopping_rule import fit_stopping_rule
from thoughtbeam.training.vote_weights import fit_vote_weights

MIN_QUESTIONS, MIN_TRACES = 10, 4

_MAX_TRACES = 64
_REPLAYED_TRACE_COUNT = 64_000  # The traces that are drawn for each estimate, over all questions.
_FOLD_COUNT = 2


def _is_tuning(path: Path) -> bool:
    with path.open("rb") as file:
        content = json.loads(file.read(1 << 20))
    return isinstance(content, dict) and content.get("format") == Tuning.model_fields["format"].default


TUNING_FILE = OutputKind("tuning", _is_tuning)


class TuningReport(NamedTuple):
    tuning: Tuning
    summaries: dict[str, ReplaySummary]
    """Accuracy and cost on held-out questions. The first is the largest majority."""


def fit_tuning(pools: Sequence[Pool], cost: float) -> Tuning:
    """Return a rule that costs no more than a majority of `cost` traces."""
    draw_count = _count_draws(pools)
    options = {"traces": _count_traces(pools), **fit_vote_weights(pools, draw_count)}
    options |= fit_stopping_rule(pools, options, cost, draw_count)
    return Tuning(options=options, calibration=fit_calibration(pools, options, draw_count))


def tune_and_validate(
    pools: Sequence[Pool], cost: float, digests: Mapping[str, str], on_progress: Callable[[int, int], None]
) -> TuningReport:
    """Fit a tuning to all of `pools`. Its validation fits each half, and replays the other half."""
    trace_count = _count_traces(pools)
    if len(pools) < MIN_QUESTIONS or trace_count < MIN_TRACES:
        raise InvalidInput(
            f"tuning needs at least {MIN_QUESTIONS} questions of {MIN_TRACES} traces each, but there are "
            f"{len(pools)} questions, and one has {trace_count} traces"
        )
    if not any(pool.is_correct(trace.answer) for pool in pools for trace in pool.traces):
        raise InvalidInput("no recorded trace is correct: check the expected answers")
    sizes = sorted({trace_count, *(2**power for power in range(trace_count.bit_length()))})
    majorities = {f"majority@{size}": Options(method="majority", traces=size) for size in reversed(sizes)}
    folds: list[dict[str, ReplayedArm]] = []
    predictions = []
    draw_count = _count_draws(pools)
    for fold in range(_FOLD_COUNT):
        on_progress(fold, _FOLD_COUNT + 1)
        training_pools, held_out = _split_pools(pools, fold)
        tuning = fit_tuning(training_pools, cost)
        options = {**tuning.options, "traces": trace_count}
        arms = majorities | {
            f"auto, {effort}": Options.parse({**options, "method": "auto", "effort": effort})
            for effort in EFFORT_SCALES
        }
        folds.append(replay_arms(held_out, arms, METHODS, draw_count, 1, lambda *_: None))
        predictions.append(predict_confidences(held_out, options, tuning.calibration, draw_count))
    on_progress(_FOLD_COUNT, _FOLD_COUNT + 1)
    summaries = summarize_arms(
        {key: ReplayedArm.concatenate([fold[key] for fold in folds]) for key in folds[0]}
    )
    validation = _build_validation(summaries, sizes, np.concatenate(predictions), len(pools))
    tuning = fit_tuning(pools, cost).model_copy(update={"digests": dict(digests), "validation": validation})
    return TuningReport(tuning, summaries)


def _split_pools(pools: Sequence[Pool], fold: int) -> tuple[list[Pool], list[Pool]]:
    """Return the training questions and the held-out ones. They alternate, since files are often sorted."""
    training_pools = [pool for index, pool in enumerate(pools) if index % _FOLD_COUNT != fold]
    return training_pools, list(pools[fold::_FOLD_COUNT])


def _build_validation(
    summaries: Mapping[str, ReplaySummary], sizes: list[int], predictions: np.ndarray, question_count: int
) -> TuningValidation:
    auto, majorities = summaries["auto, medium"], [summaries[f"majority@{size}"] for size in sizes]
    auto_cost, *costs = (estimate_cost(arm.kv_reads, arm.tokens) for arm in (auto, *majorities))
    calibrated, uncalibrated, labels = predictions.T
    return TuningValidation(
        questions=question_count,
        accuracy=auto.accuracy,
        cost=np.interp(auto_cost, costs, sizes),
        majority_accuracy=np.interp(auto_cost, costs, [majority.accuracy for majority in majorities]),
        calibration_error=compute_calibration_error(calibrated, labels),
        uncalibrated_error=compute_calibration_error(uncalibrated, labels),
    )


def _count_traces(pools: Sequence[Pool]) -> int:
    return min([_MAX_TRACES, *(len(pool.traces) for pool in pools)])


def _count_draws(pools: Sequence[Pool]) -> int:
    return max(1, min(_REPLAYED_TRACE_COUNT // (len(pools) * _count_traces(pools)), 4 * _count_traces(pools)))
