"""The base of a method's own options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from thoughtbeam.schema.base import StrictModel, declare_option
from thoughtbeam.schema.options import MAX_TRACES

PAPER_INTERVAL, PAPER_WARMUP = 200, 12_000

_PAPER_TRACE_LENGTH = 30_000
_PAPER_FLOOR = 0.1


@dataclass(frozen=True)
class SearchContext:
    """What the defaults of a method's options may depend on."""

    typical_length: int
    """The typical tokens in a trace, at most `max_tokens`."""
    max_tokens: int
    trace_count: int
    scores_are_probabilities: bool
    scorer_is_validated: bool = False
    can_fork: bool = True
    """Whether a fork reuses its parent's prefix cache."""
    max_concurrency: int = MAX_TRACES
    """The most running traces that fit one engine, and that can all complete within the `budget`."""
    tuned: Mapping[str, Any] = field(default_factory=dict)
    """The options of `auto` that were fitted to the model."""

    def scale_from_paper(self, paper_value: int) -> int:
        """Scale a paper's value, which suits traces of 30,000 tokens, to `typical_length`."""
        return paper_value * self.typical_length // _PAPER_TRACE_LENGTH

    def scale_tournament(self, has_floor: bool) -> dict[str, Any]:
        """Return the `interval`, `warmup` and `floor` of Gambit's paper, scaled to `typical_length`."""
        min_interval = min(16, self.typical_length // 2) or 1
        return {
            "interval": max(min_interval, self.scale_from_paper(PAPER_INTERVAL)),
            "warmup": self.scale_from_paper(PAPER_WARMUP),
            "floor": _PAPER_FLOOR if has_floor else None,
        }


class MethodOptions(StrictModel):
    """Declare each option of a method as a field. A field with no default needs `compute_defaults`."""

    @classmethod
    def expand_preset(cls, requested: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the options, general ones included, that the `requested` options stand for."""
        return {}

    @classmethod
    def compute_defaults(cls, context: SearchContext) -> Mapping[str, Any]:
        return {}

    def validate_context(self, context: SearchContext) -> None:
        """Raise `InvalidInput` if these options cannot work in `context`."""


class VoteOptions(MethodOptions):
    vote: Literal["count", "score"] = declare_option(
        39, "`score` for `gambit` and `step`; else `count`", "count"
    )
    """Whether a trace's vote weighs 1 (count) or the trace's score."""


class ConsensusOptions(MethodOptions):
    consensus: float = declare_option(42, "0.95", 0.95, gt=0.5, le=1)
    """The agreement at which the search stops."""
