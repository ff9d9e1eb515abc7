"""Gambit: thought-level beam search (arXiv 2608.08020). `docs/methods.md` lists where we differ."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from thoughtbeam.errors import InvalidInput
from thoughtbeam.policies.events import Action, Evicted, Finished, Fork, Prune, RoundClosed, Standing
from thoughtbeam.policies.options import PAPER_INTERVAL, PAPER_WARMUP, SearchContext, VoteOptions
from thoughtbeam.policies.policy import Policy
from thoughtbeam.policies.scores import rank_by_score
from thoughtbeam.schema.base import declare_option
from thoughtbeam.schema.options import MAX_TRACES, SearchSettings

_PAPER_SIZES = {"traces": 256, "swap": 16, "interval": PAPER_INTERVAL, "warmup": PAPER_WARMUP}


class GambitOptions(VoteOptions):
    interval: int = declare_option(33, "L / 150, at least 16", ge=1, lt=2**30)
    """The tokens in a round. For gambit it must be under max_tokens."""
    warmup: int = declare_option(34, "0.4 L", ge=0, lt=2**30)
    """The tokens of its own that a trace needs to be a parent. For gambit it must be under max_tokens."""
    swap: int = declare_option(35, "`traces` / 16, at least 1", ge=0, le=MAX_TRACES)
    """The most traces that a round replaces."""
    floor: float | None = declare_option(
        36, "Tuned for `auto`; else 0.1 with a trained scorer", None, ge=0, le=1
    )
    """A trace past warm-up whose score is under this is pruned. For gambit it needs a trained scorer."""
    child_temperature: float = declare_option(37, "1", 1.0, gt=0, le=10)
    """A child's temperature, as a multiple of its parent's."""
    preset: Literal["paper"] | None = declare_option(38, "None", None)
    """With paper, use the paper's sizes and its handling of memory."""

    @classmethod
    def expand_preset(cls, requested: Mapping[str, Any]) -> Mapping[str, Any]:
        return _PAPER_SIZES if requested.get("preset") else {}

    @classmethod
    def compute_defaults(cls, context: SearchContext) -> Mapping[str, Any]:
        swap = max(1, context.trace_count * _PAPER_SIZES["swap"] // _PAPER_SIZES["traces"])
        return {**context.scale_tournament(has_floor=context.scores_are_probabilities), "swap": swap}

    def validate_context(self, context: SearchContext) -> None:
        if self.floor and not context.scores_are_probabilities:
            raise InvalidInput("'floor' needs a trained scorer's scores, which are probabilities")
        for name, token_count in {"warmup": self.warmup, "interval": self.interval}.items():
            if token_count >= max(2, context.max_tokens):  # A trace of one token has no shorter interval.
                raise InvalidInput(
                    f"{name} is {token_count:,} and max_tokens is {context.max_tokens:,}, so no trace would "
                    f"ever be pruned or forked: lower {name} or raise max_tokens"
                )


class Ghost(NamedTuple):
    """An evicted trace that stays in the ranking with its frozen score."""

    standing: Standing
    last_round: float


class Gambit(Policy):
    options_model = GambitOptions
    method_options: GambitOptions
    defaults: ClassVar = {"vote": "score"}
    evicts = True

    def __init__(self, settings: SearchSettings) -> None:
        super().__init__(settings)
        options = self.method_options
        self._capacity, self._warmup = settings.traces, options.warmup
        self._uses_paper_preset = options.preset == "paper"
        self._ghost_lifetime_rounds = (
            math.inf if self._uses_paper_preset else max(2, options.warmup // options.interval // 4)
        )
        self._round_count = 0
        self._truncated_count = 0
        self._is_past_warmup = False
        self._pruned_ids: set[int] = set()
        self.ghosts: dict[int, Ghost] = {}

    @property
    def forks_displace_traces(self) -> bool:
        return self._uses_paper_preset

    def on_evicted(self, event: Evicted) -> list[Action]:
        if event.standing.trace not in self._pruned_ids:
            last_round = self._round_count + self._ghost_lifetime_rounds
            self.ghosts[event.standing.trace] = Ghost(event.standing, last_round)
        return []

    def on_finished(self, event: Finished) -> list[Action]:
        self._truncated_count += event.truncated
        return []

    def on_round(self, event: RoundClosed) -> list[Action]:
        self._round_count += 1
        self.ghosts = {
            trace_id: ghost
            for trace_id, ghost in self.ghosts.items()
            if ghost.last_round >= self._round_count
        }
        self._is_past_warmup |= any(trace.tokens >= self._warmup for trace in event.cut)
        # Once as many traces as the capacity have reached max_tokens, their children would reach it too.
        if not self._is_past_warmup or self._truncated_count >= self._capacity:
            return []

        active = rank_by_score([*event.cut, *(ghost.standing for ghost in self.ghosts.values())])
        below_floor = self._find_traces_below_floor(active)
        active = [trace for trace in active if trace.trace not in below_floor]
        parents = [trace for trace in active if self._is_eligible_parent(trace)]
        free_slots = event.room + len(below_floor - self.ghosts.keys())
        if self._uses_paper_preset:
            free_slots = self._capacity
        if vacancy_count := min(self._capacity - len(active), free_slots):
            forks = [Fork(parent.trace) for parent in parents[:vacancy_count]]
            return [*self._prune_traces(sorted(below_floor)), *forks]
        swaps = self._select_swaps(active, parents, free_slots)
        return [*self._prune_traces([*sorted(below_floor), *swaps]), *map(Fork, swaps.values())]

    def _is_eligible_parent(self, trace: Standing) -> bool:
        return trace.forkable and trace.tokens >= self._warmup and trace.trace not in self.ghosts

    def _find_traces_below_floor(self, active: list[Standing]) -> set[int]:
        floor = self.method_options.floor or 0
        below_floor = {
            trace.trace
            for trace in active
            if trace.tokens >= self._warmup and trace.score is not None and trace.score < floor
        }
        running_ids = [trace.trace for trace in active if trace.trace not in self.ghosts]
        if not self._uses_paper_preset and not self.completed and below_floor.issuperset(running_ids):
            return below_floor - set(running_ids[:1])  # Keep the best trace, so that there is an answer.
        return below_floor

    def _select_swaps(
        self, active: list[Standing], parents: list[Standing], free_slots: int
    ) -> dict[int, int]:
        """Map the ids of the worst traces to those of the best parents, while the parent ranks higher."""
        scored_count = sum(trace.score is not None for trace in active)
        max_swaps = min(self.method_options.swap, scored_count // 2, len(parents))
        ranks = {trace.trace: rank for rank, trace in enumerate(active)}
        swaps: dict[int, int] = {}
        for pruned_id in reversed(ranks):
            if len(swaps) == max_swaps or ranks[parents[len(swaps)].trace] >= ranks[pruned_id]:
                break
            if pruned_id in self.ghosts:  # Pruning a ghost frees nothing, so the child needs free memory.
                if free_slots == 0:
                    continue
                free_slots -= 1
            swaps[pruned_id] = parents[len(swaps)].trace
        return swaps

    def _prune_traces(self, trace_ids: list[int]) -> list[Prune]:
        """Remove the ghosts among `trace_ids`, and return an action for each of the running traces."""
        self._pruned_ids.update(trace_ids)
        return [Prune(trace_id) for trace_id in trace_ids if self.ghosts.pop(trace_id, None) is None]
