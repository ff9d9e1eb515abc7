"""What the service returns, the same through every interface."""

import pickle
import zlib
from array import array
from collections.abc import AsyncGenerator
from typing import Literal, NamedTuple, Self

from pydantic import Field

from thoughtbeam.errors import InvalidInput
from thoughtbeam.schema.base import StrictModel
from thoughtbeam.schema.options import SearchSettings

TraceStatus = Literal["completed", "truncated", "pruned", "evicted", "stopped"]


class Vote(StrictModel):
    answer: str
    weight: float
    count: int
    traces: list[int] = Field(default_factory=list)
    """The ids of the traces that voted for `answer`, best first."""


class Thought(StrictModel):
    text: str
    tokens: int
    score: float | None
    """Null for the text after a trace's last boundary."""
    hidden: list[bytes] | None = Field(None, exclude=True, repr=False)
    """For a `FeatureQuery`, the thought's hidden states as float16, ending with its boundary's."""


class Lane(StrictModel):
    """The current state of one trace."""

    id: int
    parent: int | None
    fork_at: int
    """The number of inherited tokens, including the prompt."""
    engine: str | None
    """The id of the last engine that decoded the trace."""
    status: TraceStatus | None
    """Null while the trace is running."""
    tokens: int
    """The number of generated tokens, excluding inherited ones."""
    score: float | None
    answer: str | None
    thoughts: list[Thought] | None = None
    """In a progress event, set only in the one event that reports the trace as ended."""


class TraceRecord(Lane):
    status: TraceStatus
    cached_tokens: int
    """How many of its inherited tokens came from the prefix cache."""
    seed: int
    temperature: float
    pauses: int
    """How often it lost its KV cache to memory pressure, to be recomputed later."""
    forced_tokens: int = 0
    """The tokens that the service wrote to force an answer. They start `token_ids`, outside `tokens`."""
    passed: bool | None = None
    verifier_score: float | None = None
    verifier_error: str | None = None
    """The verifier's verdict and score, and why the trace failed. Each is null unless it gave one."""
    text: str | None = None
    """The decoded output, including inherited tokens."""
    reasoning: str | None = None
    reply: str | None = None
    """As in `Result`. These two are set for the `n` best traces, and with `texts`."""
    token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    """The log-probability of each of `token_ids`, before temperature and filters."""
    confidences: list[float] | None = None
    """The confidence of each of `token_ids`, to three decimals."""

    def unpack(self) -> "TraceRecord":
        """Return the record with every field populated. Only a `PackedTraceRecord` needs conversion."""
        return self


class TraceColumns(NamedTuple):
    """The large fields of a trace, with one sequence for each field of its thoughts."""

    thought_texts: list[str]
    thought_token_counts: list[int]
    thought_scores: list[float | None]
    thought_hidden_states: list[list[bytes] | None]
    text: str | None = None
    token_ids: "array[int] | None" = None
    logprobs: "array[float] | None" = None
    confidences: "array[float] | None" = None

    def compress(self) -> bytes:
        return zlib.compress(pickle.dumps(self), level=1)


class PackedTraceRecord(TraceRecord):
    """The form in which a trace travels between the service's processes.

    As Python objects, `thoughts`, `token_ids` and `logprobs` take about ten times the memory, and pickling
    them would block an event loop for seconds. They are null here, as is a `text` that only `detail`
    requested. `unpack` restores them.
    """

    compressed_columns: bytes = Field(exclude=True, repr=False)

    def unpack(self) -> TraceRecord:
        columns: TraceColumns = pickle.loads(zlib.decompress(self.compressed_columns))
        return TraceRecord(
            **self.model_dump(exclude={"text", "thoughts", "token_ids", "logprobs", "confidences"}),
            text=self.text if columns.text is None else columns.text,
            thoughts=build_thoughts(columns),
            token_ids=None if columns.token_ids is None else columns.token_ids.tolist(),
            logprobs=None if columns.logprobs is None else columns.logprobs.tolist(),
            confidences=None
            if columns.confidences is None
            else [round(value, 3) for value in columns.confidences],
        )


def build_thoughts(columns: TraceColumns) -> list[Thought]:
    return [
        Thought(text=text, tokens=token_count, score=score, hidden=hidden_states)
        for text, token_count, score, hidden_states in zip(
            columns.thought_texts,
            columns.thought_token_counts,
            columns.thought_scores,
            columns.thought_hidden_states,
            strict=True,
        )
    ]


class Decision(StrictModel):
    """A round that pruned or forked."""

    round: int
    ranked: list[int]
    """The traces running at the round's cut, on all engines, best first."""
    pruned: list[int]
    forked: list[int]
    """The ids of the new child traces."""


class Usage(StrictModel):
    prompt_tokens: int
    generated_tokens: int
    decode_steps: int | None = None
    """The engine steps that the traces took, summed. It is null in results saved by version 0.1."""
    gpu_seconds: float | None = None
    """The search's share of the engines' busy time, on a CPU too. It is null in results of version 0.1."""
    complete: bool = True
    """False if an engine or the coordinator was lost, so that some generated tokens are not counted."""


class SearchStatistics(StrictModel):
    """A search's counts and votes."""

    rounds: int
    prunes: int
    forks: int
    evictions: int
    votes: list[Vote]
    share: float | None = None
    """The leading answer's fraction of the total vote weight."""
    confidence: float | None = None
    """An estimate of the probability that the leading answer is correct."""
    usage: Usage
    seconds: float


class Progress(SearchStatistics):
    event: Literal["progress"] = "progress"
    queued: bool
    """Whether the search is waiting for admission."""
    running: int
    completed: int
    lanes: list[Lane] | None = None
    """With `watch`: the traces that no earlier event reported as ended."""

    def drop_running_lanes(self) -> Self | None:
        """Return the part of this event that later events do not repeat, or None if there is none."""
        ended_lanes = [lane for lane in self.lanes or () if lane.status]
        return self.model_copy(update={"lanes": ended_lanes}) if ended_lanes else None


class Result(SearchStatistics):
    event: Literal["result"] = "result"
    version: Literal[1] = 1
    question: str | None = None
    """The request's `question`. Null if the request gave `messages` or `prompt_token_ids`."""
    answer: str | None
    forced: bool = False
    """Whether no trace completed within the limits, so that `text` is one that was forced to answer."""
    text: str
    """The best trace that gives the answer or, with no answer, the best trace."""
    reasoning: str | None = None
    """The thinking in `text`, without delimiters. Null if it has none."""
    reply: str | None = None
    """What follows the thinking. Null if `text` ends inside it. Both are null in results of version 0.1."""
    text_trace: int
    """The id of the trace in `text`."""
    best: list[int] = Field(default_factory=list)
    """The ids of the `n` best traces, that one first."""
    model: str
    revision: str | None = None
    """The commit of the model's repository, or null if the model is not from Hugging Face's cache."""
    instruction_role: Literal["user", "system"] = "user"
    """The role of the message that carries the instruction of a `question`."""
    needs_thinking_field: bool = False
    """Whether the model's chat template takes a reply's thinking only as `reasoning_content`."""
    method: str
    scorer: str
    settings: SearchSettings
    stop_reason: str
    distillers: int
    """The number of distillers used for exploration: one for each engine that the search ran on."""
    traces: list[TraceRecord]
    decisions: list[Decision]
    prompt_token_ids: list[int] | None = None

    @property
    def is_packed(self) -> bool:
        return any(isinstance(trace, PackedTraceRecord) for trace in self.traces)

    def unpack(self) -> Self:
        """Return the result with every `PackedTraceRecord` unpacked."""
        return self.model_copy(update={"traces": [trace.unpack() for trace in self.traces]})

    def lineage(self, trace: TraceRecord) -> tuple[list[int], list[float]]:
        """Return the token ids of `trace` after the prompt, including inherited ones, and their logprobs."""
        tokens: list[int] = []
        logprobs: list[float] = []
        token_count = trace.forced_tokens + trace.tokens
        while True:
            if trace.token_ids is None or trace.logprobs is None:
                raise InvalidInput("token ids need the option 'detail'")
            tokens[:0], logprobs[:0] = trace.token_ids[:token_count], trace.logprobs[:token_count]
            if trace.parent is None:
                return tokens, logprobs
            parent = self.traces[trace.parent]
            token_count, trace = trace.fork_at - parent.fork_at, parent


Events = AsyncGenerator[Progress | Result, None]
"""A stream of progress events that ends with the result."""
