"""The base class of every method."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

from thoughtbeam.policies.events import (
    Action,
    Advanced,
    Event,
    Evicted,
    Finish,
    Finished,
    RoundClosed,
    Start,
)
from thoughtbeam.policies.options import MethodOptions
from thoughtbeam.policies.scores import impute_scores
from thoughtbeam.schema.options import MAX_TRACES, SearchSettings


class Policy:
    """Starts all its traces at once and gives each one vote. A method overrides what it does differently.

    A search also ends, without a `Finish`, when no trace is running.
    """

    options_model: ClassVar[type[MethodOptions]] = MethodOptions
    """Declares the method's own options. Their resolved values are in `self.method_options`."""
    options: ClassVar[frozenset[str]] = frozenset()
    """The names of all method options that it takes: those of `options_model`, and any of a built-in method.

    With "interval" it gets rounds. With "effort" it interprets that option itself.
    """
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The options whose defaults differ from the service's for this method."""
    signals: ClassVar[frozenset[str]] = frozenset()
    """Which of "confidences" and "embeddings" it receives in `Advanced` events."""
    evicts: ClassVar[bool] = False
    """Under memory pressure, evict the weakest trace. Otherwise one is paused, and recomputed later."""
    usual_traces: ClassVar[int | None] = None
    """The default `traces` on a GPU, lowered until the running traces fit one engine. None means 256."""
    cpu_traces: ClassVar[int] = 8
    """The default `traces` on a CPU, which is bound by arithmetic long before memory."""
    most_traces: ClassVar[int] = MAX_TRACES
    """The upper limit of `traces`, whatever a request asks for."""
    starts_narrow: ClassVar[bool] = False
    """It runs few of its traces at once, so a small `budget` need not lower `traces`."""
    returns_samples: ClassVar[bool] = False
    """The result includes the text of every trace."""

    def __init_subclass__(cls) -> None:
        if "options_model" in vars(cls):
            cls.options = cls.options.union(cls.options_model.model_fields)

    def __init__(self, settings: SearchSettings) -> None:
        self.settings = settings
        self.completed: list[Finished] = []

    @cached_property
    def method_options(self) -> Any:
        """The resolved options, as an instance of `options_model`."""
        return self.options_model.model_validate(
            self.settings.model_dump(include=set(self.options_model.model_fields), exclude_none=True)
        )

    @property
    def width(self) -> int:
        """The number of traces that it runs at once."""
        return self.settings.traces

    @property
    def round_tokens(self) -> int:
        """The tokens in a round, or 0 if it has no rounds."""
        return self.settings.get_method_option("interval") or 0

    @property
    def may_fork(self) -> bool:
        return bool(self.round_tokens)

    @property
    def forks_displace_traces(self) -> bool:
        """Whether an engine evicts running traces for a fork that does not fit its free memory."""
        return False

    def begin(self) -> list[Action]:
        return [Start()] * self.width

    def handle(self, event: Event) -> list[Action]:
        match event:
            case Advanced():
                return self.on_advanced(event)
            case Finished():
                if not event.truncated:
                    self.completed.append(event)
                if len(self.completed) == self.settings.traces:
                    return [Finish("all_completed")]
                return self.on_finished(event)
            case Evicted():
                return self.on_evicted(event)
            case RoundClosed():
                return self.on_round(event)

    def on_advanced(self, event: Advanced) -> list[Action]:
        return []

    def on_finished(self, event: Finished) -> list[Action]:
        return []

    def on_evicted(self, event: Evicted) -> list[Action]:
        return []

    def on_round(self, event: RoundClosed) -> list[Action]:
        return []

    def weights(self) -> Sequence[float | None]:
        """Return the vote weight of each trace in `completed`. A trace whose weight is None abstains."""
        if self.settings.get_method_option("vote") == "score":
            return impute_scores([trace.standing for trace in self.completed])
        return [1.0] * len(self.completed)
