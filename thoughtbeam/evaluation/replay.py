"""Replays methods over pools of recorded traces, and summarizes their accuracy and cost."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Literal, NamedTuple

import numpy as np

from thoughtbeam.coordinator.defaults import Defaults
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.intervals import (
    Estimate,
    Interval,
    compute_paired_differences,
    estimate_bounded_mean,
)
from thoughtbeam.evaluation.pools import Pool
from thoughtbeam.evaluation.simulation import FORK_REFUSAL, Simulation
from thoughtbeam.models.profiles import Profile
from thoughtbeam.policies import Auto, Gambit, Policy
from thoughtbeam.policies.registry import get_policy_class
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.base import StrictModel
from thoughtbeam.schema.options import MAX_TRACES, Options, SearchSettings
from thoughtbeam.schema.tuning import Tuning
from thoughtbeam.settings import Settings

_REPLAYABLE_OPTIONS = {"method", "traces", "max_tokens", "budget", "effort"}
_DEFAULT_TRACES = 64
_UNLIMITED_ENGINE = pb.EngineInfo(context_length=2**31, kv_tokens=2**62, max_traces=MAX_TRACES, distillers=1)


class ReplayedArm(NamedTuple):
    """One method's means over the draws. Each array has a value for each question."""

    settings: SearchSettings
    accuracy: np.ndarray
    tokens: np.ndarray
    kv_reads: np.ndarray
    latency: np.ndarray

    @classmethod
    def concatenate(cls, arms: Sequence["ReplayedArm"]) -> "ReplayedArm":
        """Join the replays of one method on different questions."""
        return cls(arms[0].settings, *map(np.concatenate, zip(*(arm[1:] for arm in arms), strict=True)))


class ReplaySummary(StrictModel):
    version: Literal[1] = 1
    accuracy: float
    accuracy_interval: Interval
    tokens: float
    kv_reads: float
    latency: float
    traces: int
    against: dict[str, Estimate]
    note: str | None = None
    """A part of the method that the replay could not exercise."""


def replay_arms(
    pools: Sequence[Pool],
    arms: Mapping[str, Options],
    methods: Mapping[str, type[Policy]],
    draw_count: int,
    seed: int,
    on_progress: Callable[[int, int], None],
    kv_tokens: int | None = None,
) -> dict[str, ReplayedArm]:
    """Every arm gets the same draws. A draw's order is random, and breaks the ties that scores do not.

    `kv_tokens` is the memory of each search whose method evicts.
    """
    resolved_arms = {
        key: resolve_replay_settings(get_policy_class(methods, options.method), options, pools, kv_tokens)
        for key, options in arms.items()
    }
    if kv_tokens and not any(policy_class.evicts for policy_class, _ in resolved_arms.values()):
        raise InvalidInput("--kv-tokens applies only to methods that evict, such as step")
    sums = {key: np.zeros((len(pools), 4)) for key in arms}
    for pool_index, pool in enumerate(pools):
        on_progress(pool_index, len(pools))
        for drawn in pool.draw_orders(f"{seed}/{pool_index}", draw_count):
            for key, (policy_class, settings) in resolved_arms.items():
                try:
                    outcome = Simulation(policy_class(settings), drawn, kv_tokens).run()
                except InvalidInput as error:
                    raise InvalidInput(f"{key} cannot be replayed: {error}") from None
                is_correct = pool.is_correct(outcome.answer)
                sums[key][pool_index] += is_correct, outcome.tokens, outcome.kv_reads, outcome.latency
    return {
        key: ReplayedArm(settings, *sums[key].T / draw_count) for key, (_, settings) in resolved_arms.items()
    }


def replay_pools(
    pools: Sequence[Pool],
    arms: Mapping[str, Options],
    methods: Mapping[str, type[Policy]],
    draw_count: int,
    seed: int,
    on_progress: Callable[[int, int], None],
    kv_tokens: int | None = None,
) -> dict[str, ReplaySummary]:
    """Summarize the results of `replay_arms` over the questions."""
    summaries = summarize_arms(replay_arms(pools, arms, methods, draw_count, seed, on_progress, kv_tokens))
    for key, options in arms.items():
        note = None
        if get_policy_class(methods, options.method).evicts and not kv_tokens:
            note = "It ran without memory pressure (--kv-tokens), so it evicted nothing."
        elif options.get_method_option("forks"):
            note = "It started new traces in place of forks, since recorded traces cannot be continued."
        summaries[key] = summaries[key].model_copy(update={"note": note})
    return summaries


def summarize_arms(replayed_arms: Mapping[str, ReplayedArm]) -> dict[str, ReplaySummary]:
    accuracies = {key: arm.accuracy for key, arm in replayed_arms.items()}
    return {
        key: ReplaySummary(
            accuracy=arm.accuracy.mean(),
            accuracy_interval=estimate_bounded_mean(arm.accuracy).interval,
            tokens=arm.tokens.mean(),
            kv_reads=arm.kv_reads.mean(),
            latency=arm.latency.mean(),
            traces=arm.settings.traces,
            against=compute_paired_differences(accuracies, key),
        )
        for key, arm in replayed_arms.items()
    }


def apply_tuning(arms: Mapping[str, Options], tuning: Tuning) -> dict[str, Options]:
    """Return `arms`, with the tuned options for those that an arm of `auto` omits."""
    if not any(options.method == "auto" for options in arms.values()):
        raise InvalidInput("--tuning applies only to the method auto")
    return {
        key: Options.parse(tuning.options | options.model_dump(exclude_none=True))
        if options.method == "auto"
        else options
        for key, options in arms.items()
    }


def resolve_replay_settings(
    policy_class: type[Policy], options: Options, pools: Sequence[Pool], kv_tokens: int | None = None
) -> tuple[type[Policy], SearchSettings]:
    """Resolve `options` as a live search would. Raises `InvalidInput` if `pools` cannot replay the method."""
    general_names = options.model_dump(exclude_defaults=True).keys() & Options.model_fields.keys()
    if unreplayable_names := general_names - _REPLAYABLE_OPTIONS:
        raise InvalidInput(f"'{min(unreplayable_names)}' cannot change traces that are already recorded")
    recorded_count = min(len(pool.traces) for pool in pools)
    service_settings = Settings(
        typical_length=max(1, int(median(trace.tokens for pool in pools for trace in pool.traces))),
        default_options=Options(traces=min(_DEFAULT_TRACES, recorded_count)),
    )
    defaults = Defaults(Profile(max_tokens=_UNLIMITED_ENGINE.context_length), True, service_settings)
    overrides = {"seed": 0, **({"forks": False} if issubclass(policy_class, Auto) else {})}
    settings = defaults.resolve_settings(
        policy_class, options.model_copy(update=overrides), 0, [_UNLIMITED_ENGINE]
    )
    if issubclass(policy_class, Gambit):
        raise InvalidInput(f"{options.method} cannot be replayed: {FORK_REFUSAL}")
    if signal := _find_missing_signal(policy_class, settings, pools, kv_tokens):
        raise InvalidInput(f"{options.method} cannot be replayed: it needs {signal}, which were not recorded")
    if settings.traces > recorded_count:
        raise InvalidInput(f"{settings.traces} traces cannot be drawn: a question has only {recorded_count}")
    return policy_class, settings


def _find_missing_signal(
    policy_class: type[Policy], settings: SearchSettings, pools: Sequence[Pool], kv_tokens: int | None
) -> str | None:
    """Return the name of a signal that the method needs, and that some pool lacks."""
    traces = [trace for pool in pools for trace in pool.traces]
    if settings.explore:
        return "hidden states"
    if unrecordable_signals := policy_class.signals - {"confidences"}:
        return min(unrecordable_signals)
    if policy_class.signals and any(trace.confidences is None for trace in traces):
        return "confidences"
    ranks_running_traces = policy_class(settings).round_tokens or (policy_class.evicts and kv_tokens)
    if ranks_running_traces and any(trace.thought_scores is None for trace in traces):
        return "thought scores (run --detail)"
    if settings.get_method_option("vote") == "score" and any(
        all(trace.get_score(trace.tokens) is None for trace in pool.traces) for pool in pools
    ):
        return "scores"
    return None
