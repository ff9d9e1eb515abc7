"""A search's traces. Each stores its own tokens and scores, and refers to its parent for inherited ones."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from thoughtbeam.policies.events import Standing
from thoughtbeam.policies.scores import update_mean_score
from thoughtbeam.schema.options import MAX_TEMPERATURE, SearchSettings
from thoughtbeam.schema.results import TraceStatus


def derive_seed(seed: int, index: int) -> int:
    """Return a seed of 53 bits, so that JSON readers keep it exact."""
    return int.from_bytes(blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()) >> 11


class Boundary(NamedTuple):
    """A scored position in a trace. Positions count tokens from the start of the prompt."""

    position: int
    mean_score: float
    thought_count: int

    @property
    def score(self) -> float | None:
        return self.mean_score if self.thought_count else None


@dataclass(eq=False)
class Trace:
    id: int
    parent: "Trace | None"
    seed: int
    temperature: float
    by_position: bool
    """Whether later thoughts weigh more in its score."""
    start: Boundary
    """The end of the prompt for a root, or the parent's boundary for a fork."""
    # These are arrays, since the garbage collector would stall the rounds to visit millions of objects.
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    confidences: "array[float]" = field(default_factory=lambda: array("f"))
    """The confidence of each of its own tokens, if the policy or the option `detail` needs them."""
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    """The score of each of its own thoughts."""
    thought_ends: "array[int]" = field(default_factory=lambda: array("I"))
    """The position at which each of its own thoughts ends."""
    mean_scores: "array[float]" = field(default_factory=lambda: array("d"))
    """The trace's score after each of its own thoughts."""
    scorer_states: list[bytes] = field(default_factory=list)
    """What each thought added to the state of a history-aware scorer."""
    features: list[list[bytes]] = field(default_factory=list)
    """The hidden states of each thought, if a scorer is being trained."""
    inherited_token_count: int = 0
    """The number of tokens after the prompt that it shares with its parent."""
    status: TraceStatus | None = None
    has_end_token: bool = False
    answer: str | None = None
    engine: str | None = None
    cached_tokens: int | None = None
    pauses: int = 0
    accepted_drafts: int = 0
    busy_seconds: float = 0.0
    forced_token_count: int = 0
    """How many of its first `tokens` the service wrote, to force an answer."""
    passed: bool | None = None
    verifier_score: float | None = None
    verifier_error: str | None = None
    text_digest: str | None = None
    """It is set if the trace passed."""

    @property
    def fork_at(self) -> int:
        return self.start.position

    @property
    def root(self) -> "Trace":
        *_, (root, _) = self.iter_lineage()
        return root

    @property
    def generated_token_count(self) -> int:
        return len(self.tokens) - self.forced_token_count

    @property
    def standing(self) -> Standing:
        return Standing(self.id, len(self.tokens), self.score, inherited_tokens=self.inherited_token_count)

    @property
    def cached_inherited_tokens(self) -> int:
        return min(self.fork_at, self.cached_tokens or 0)

    @property
    def length(self) -> int:
        return self.start.position + len(self.tokens)

    @property
    def score(self) -> float | None:
        return self.last_boundary.score

    @property
    def last_boundary(self) -> Boundary:
        return self.get_boundary(len(self.thought_ends))

    def add_thoughts(self, positions: Iterable[int], scores: Iterable[float]) -> None:
        for position, score in zip(positions, scores, strict=True):
            _, mean_score, thought_count = self.last_boundary
            self.mean_scores.append(update_mean_score(mean_score, thought_count, score, self.by_position))
            self.thought_ends.append(position)
            self.scores.append(score)

    def get_boundary(self, own_thought_count: int) -> Boundary:
        """Return the boundary after `own_thought_count` thoughts of its own."""
        if not own_thought_count:
            return self.start
        index = own_thought_count - 1
        thought_count = self.start.thought_count + own_thought_count
        return Boundary(self.thought_ends[index], self.mean_scores[index], thought_count)

    def get_thought_offsets(self, first_index: int = 0) -> list[int]:
        """Return the offsets in `tokens` of the start of thought `first_index`, and of all ends after it."""
        positions = self.get_boundary(first_index).position, *self.thought_ends[first_index:]
        return [position - self.fork_at for position in positions]

    def find_last_boundary(self, length: int) -> Boundary:
        """Return the last boundary that had been scored when the trace had `length` tokens.

        A boundary is scored by the step that reads its token, which is one token later.
        """
        return self.get_boundary(bisect_right(self.thought_ends, length - 1))

    def iter_lineage(self) -> Iterator[tuple["Trace", int]]:
        """Yield this trace and then its ancestors, each with the length that it shares with this trace."""
        trace: Trace | None = self
        shared_length = self.length
        while trace is not None:
            yield trace, shared_length
            shared_length, trace = trace.fork_at, trace.parent

    def get_output_tokens(self) -> "array[int]":
        """Return its tokens after the prompt, inherited ones included."""
        tokens = array("I")
        for trace, shared_length in reversed(list(self.iter_lineage())):
            tokens += trace.tokens[: shared_length - trace.fork_at]
        return tokens

    def get_scorer_state(self) -> bytes:
        """Return the history-aware scorer's state, inherited thoughts included."""
        return b"".join(
            state
            for trace, shared_length in reversed(list(self.iter_lineage()))
            for state in trace.scorer_states[: bisect_right(trace.thought_ends, shared_length)]
        )


class Tree:
    def __init__(self, prompt: Sequence[int], settings: SearchSettings) -> None:
        self.prompt = array("I", prompt)
        self.traces: list[Trace] = []
        self._settings = settings

    def add_root(self) -> Trace:
        return self._add_trace(None, Boundary(len(self.prompt), 0.0, 0), self._settings.temperature)

    def add_fork(self, parent: Trace, boundary: Boundary) -> Trace:
        temperature = parent.temperature * (self._settings.get_method_option("child_temperature") or 1)
        return self._add_trace(parent, boundary, min(temperature, MAX_TEMPERATURE))

    def add_forced_trace(
        self, parent: Trace, position: int, forced_tokens: Sequence[int], has_confidences: bool
    ) -> Trace:
        """Continue `parent` from `position` with `forced_tokens`. Their log-probabilities are 0."""
        while parent.parent and position <= parent.fork_at:
            parent = parent.parent
        boundary = parent.find_last_boundary(position + 1)._replace(position=position)
        trace = self._add_trace(parent, boundary, parent.temperature)
        trace.forced_token_count = len(forced_tokens)
        trace.tokens.extend(forced_tokens)
        trace.logprobs.extend([0.0] * len(forced_tokens))
        trace.confidences.extend([0.0] * len(forced_tokens) * has_confidences)
        return trace

    def _add_trace(self, parent: Trace | None, start: Boundary, temperature: float) -> Trace:
        seed = derive_seed(self._settings.seed, len(self.traces))
        by_position = self._settings.scoring == "position"
        trace = Trace(len(self.traces), parent, seed, temperature, by_position, start)
        trace.inherited_token_count = start.position - len(self.prompt)
        self.traces.append(trace)
        return trace
