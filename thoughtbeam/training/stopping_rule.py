"""Fits when `auto` stops, how many traces it runs at once, and which it prunes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from thoughtbeam.evaluation.kv_reads import count_segment_reads, estimate_cost
from thoughtbeam.evaluation.pools import Pool
from thoughtbeam.evaluation.replay import resolve_replay_settings
from thoughtbeam.evaluation.simulation import Simulation
from thoughtbeam.policies import Auto
from thoughtbeam.policies.auto import is_vote_settled
from thoughtbeam.policies.voting import Candidate, compute_vote_margin
from thoughtbeam.schema.options import Options, SearchSettings
from thoughtbeam.training.selection import select_candidate

_HORIZON_COUNT = 64
_CONCURRENCIES = 8, 4
_FLOOR_QUANTILES = 0.2, 0.4


class _Rule(NamedTuple):
    options: dict[str, Any]
    accuracies: np.ndarray
    """The accuracy on each question."""
    is_affordable: bool


class _RecordingAuto(Auto):
    """Records the vote after each trace. Any shorter horizon stops at one of the recorded states."""

    def __init__(self, settings: SearchSettings, pool: Pool) -> None:
        super().__init__(settings)
        self._pool, self._simulation = pool, Simulation(self, pool)
        self._states: list[tuple[float, ...]] = []

    def find_stop_reason(self, candidates: list[Candidate]) -> str | None:
        self._record_state(candidates)
        return super().find_stop_reason(candidates)

    def record_search(self) -> np.ndarray:
        """Return `traces` + 1 rows: the lead, its votes, the ended traces, correctness and the cost."""
        self._record_state(self._simulation.run().candidates)
        padding = self._states[-1:] * (self.settings.traces + 1 - len(self._states))
        return np.array(self._states + padding)

    def _record_state(self, candidates: list[Candidate]) -> None:
        leader = candidates[0].vote if candidates else None
        self._states.append(
            (
                compute_vote_margin(candidates) if leader else -np.inf,
                leader.count if leader else 0,
                self.ended_count,
                self._pool.is_correct(leader.answer if leader else None),
                estimate_cost(self._simulation.count_kv_reads(), self._simulation.token_count),
            )
        )


def fit_stopping_rule(
    pools: Sequence[Pool], options: Mapping[str, Any], cost: float, draw_count: int
) -> dict[str, Any]:
    """Return the options to add to `options`. The mean cost is limited to that of `cost` traces."""
    lengths = np.array([trace.tokens for pool in pools for trace in pool.traces[: options["traces"]]], float)
    prompt_tokens = np.mean([pool.prompt_tokens for pool in pools])
    # The traces of a majority read the prompt together, for as long as the longest of them runs.
    max_lengths = lengths.reshape(len(pools), -1)[:, : max(1, round(cost))].max(1)
    mean_reads = np.mean(
        [count_segment_reads(0, trace.tokens, trace.tokens) for p in pools for trace in p.traces]
    )
    max_cost = estimate_cost(cost * mean_reads + prompt_tokens * max_lengths.mean(), cost * lengths.mean())

    def fit_rule(schedule: dict[str, Any]) -> _Rule:
        return _fit_horizon(pools, options, schedule, max_cost, draw_count)

    concurrencies = sorted(
        {int(min(count, cost, options["traces"])) for count in _CONCURRENCIES}, reverse=True
    )
    best = _select_rule([fit_rule({"concurrency": count}) for count in concurrencies])
    if options["score_weight"]:
        pruning_options = _list_pruning_options(pools, int(np.median(lengths)))
        best = _select_rule([best, *(fit_rule(best.options | pruning) for pruning in pruning_options)])
    return {"floor": None, "forks": bool(options["score_weight"])} | best.options


def _select_rule(rules: list[_Rule]) -> _Rule:
    """The first of `rules` is preferred: a narrower search is slower, and pruning needs rounds."""
    rules = [rule for rule in rules if rule.is_affordable] or rules[-1:]
    return rules[select_candidate([rule.accuracies for rule in rules])]


def _list_pruning_options(pools: Sequence[Pool], typical_length: int) -> list[dict[str, Any]]:
    warmup = typical_length // 2
    traces = [trace for pool in pools for trace in pool.traces]
    scores = [score for trace in traces if (score := trace.get_score(warmup)) is not None and score > 0]
    if not scores or any(trace.thought_scores is None for trace in traces):
        return []
    return [{"warmup": warmup, "floor": float(floor)} for floor in np.quantile(scores, _FLOOR_QUANTILES)]


def _fit_horizon(
    pools: Sequence[Pool],
    options: Mapping[str, Any],
    schedule: dict[str, Any],
    max_cost: float,
    draw_count: int,
) -> _Rule:
    """Return the rule with the longest horizon that stays within `max_cost`."""
    horizons = np.geomspace(2, 4 * options["traces"], _HORIZON_COUNT).round(1).tolist()
    strictest_rule = {"method": "auto", "horizon": horizons[-1]}
    _, settings = resolve_replay_settings(
        Auto, Options.parse({**options, **schedule, **strictest_rule}), pools
    )
    states = np.array(
        [
            _RecordingAuto(settings, drawn).record_search()
            for index, pool in enumerate(pools)
            for drawn in pool.draw_orders(f"rule/{index}", draw_count)
        ]
    )
    leads, leader_counts, ended_counts = states[..., 0], states[..., 1], states[..., 2]

    for horizon in reversed(horizons):
        stops = is_vote_settled(leads, leader_counts, ended_counts, horizon)
        stops |= (leader_counts == 0) & (ended_counts >= horizon)
        stops[:, -1] = True
        *_, labels, costs = states[np.arange(len(states)), stops.argmax(1)].T
        if is_affordable := costs.mean() <= max_cost:
            break
    return _Rule(schedule | {"horizon": horizon}, labels.reshape(len(pools), -1).mean(1), is_affordable)
