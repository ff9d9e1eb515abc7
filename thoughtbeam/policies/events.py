"""The events that a policy receives, and the actions that it returns. Trace ids follow the start order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `thoughtbeam --help` imports the policies, and must not load NumPy.
    import numpy as np


@dataclass(frozen=True)
class Standing:
    """The state of a trace at one moment."""

    trace: int
    tokens: int
    """The number of tokens that it has generated itself."""
    score: float | None
    """The mean over its thoughts, inherited ones included. None before the first."""
    forkable: bool = False
    """It has a scored thought of its own, and has not left its thinking or begun to state an answer."""
    inherited_tokens: int = 0
    """The number of tokens after the prompt that it shares with its parent."""


@dataclass(frozen=True)
class Advanced:
    """The `signals` that the policy requests, for a trace's new tokens. All arrive before the trace's end."""

    trace: int
    confidences: Sequence[float] = ()
    """The confidence of each new token."""
    embeddings: Sequence["np.ndarray"] = ()
    """A unit vector for each finished thought of 25 tokens or more."""


@dataclass(frozen=True)
class Finished:
    """A trace has ended by itself. That may happen after it was pruned, and then it still votes."""

    standing: Standing
    truncated: bool
    answer: str | None
    group: str | None
    """The answer's key. Equal keys are the same answer; `voting.resolve_groups` also joins `3` to `3 cm`."""
    passed: bool | None = None
    """The verdict of a verifier that passes or fails traces. A trace that fails has no `answer`."""
    verifier_score: float | None = None
    """A verifier's score, by which `voting.count_votes` multiplies the trace's weight."""


@dataclass(frozen=True)
class Evicted:
    """An engine has ended a trace to free KV memory."""

    standing: Standing


@dataclass(frozen=True)
class RoundClosed:
    cut: list[Standing]
    """Every running trace, on every engine, as it stood at the end of the round."""
    room: int
    """How many more traces the free memory can take."""


Event = Advanced | Finished | Evicted | RoundClosed


@dataclass(frozen=True)
class Start:
    """Start a new trace from the prompt."""


@dataclass(frozen=True)
class Fork:
    """Start a child at the parent's last scored boundary. With rounds, that boundary lies within the cut."""

    parent: int


@dataclass(frozen=True)
class Prune:
    trace: int


@dataclass(frozen=True)
class Finish:
    reason: str


Action = Start | Fork | Prune | Finish
