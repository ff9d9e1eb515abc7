"""What a search holds back from its limits, so that it can force an answer if no trace completes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from thoughtbeam.models.trace_reader import TraceReader
from thoughtbeam.policies.scores import rank_by_score
from thoughtbeam.policies.tree import Trace, Tree
from thoughtbeam.schema.options import Query, SearchSettings

_ANSWER_LEAD = "The final answer is $\\boxed{"
_BOXED_ANSWER_TOKENS = 32
_MIN_REPLY_TOKENS, _MAX_REPLY_TOKENS = 32, 1024
_MAX_FORCED_TRACES = 8
_MAX_FRACTION = 0.25  # Of a deadline, of a budget, and of the token limit for a reply with no lead.
_LATENCY_SECONDS = 1.0  # For the stops, the prefill of the forced tokens, and the reports of both.


class ForcedStart(NamedTuple):
    parent: Trace
    position: int
    """The length of the parent's prefix that the forced trace continues."""
    forced_tokens: list[int]


@dataclass(frozen=True)
class AnswerReserve:
    reader: TraceReader
    lead: str
    """The start of the reply. It is empty unless the prompt asks for a boxed answer."""
    trace_tokens: int
    """The most tokens of a forced trace, including those that are forced on it."""
    trace_count: int

    @property
    def token_count(self) -> int:
        return self.trace_count * self.trace_tokens

    def estimate_seconds(self, tree: Tree, run_seconds: float, total_seconds: float) -> float:
        """Return the time to reserve before the deadline, judging by the speed of the longest trace."""
        max_seconds = _MAX_FRACTION * total_seconds
        if run_seconds < total_seconds / 2:  # The speed is estimated later, when it is known.
            return max_seconds
        token_count = max(1, *(trace.length - len(tree.prompt) for trace in tree.traces))
        return min(max_seconds, _LATENCY_SECONDS + self.trace_tokens * run_seconds / token_count)

    def select_starts(self, tree: Tree, max_tokens: int) -> list[ForcedStart]:
        """Return where to continue the best of the long unfinished traces, or [] if none can be forced."""
        traces = [trace for trace in tree.traces if trace.status in (None, "truncated", "stopped")]
        lengths = {
            trace.id: min(
                trace.length - trace.has_end_token - len(tree.prompt), max_tokens - self.trace_tokens
            )
            for trace in traces
        }
        min_length = max(self.trace_tokens, max(lengths.values(), default=0) // 2)
        ranked = rank_by_score([trace.standing for trace in traces if lengths[trace.id] >= min_length])
        starts = []
        for standing in ranked[: self.trace_count]:
            parent, length = tree.traces[standing.trace], lengths[standing.trace]
            tokens = parent.get_output_tokens()
            if not self.lead and not self.reader.is_thinking(tokens):
                return []  # This trace has a reply already, although an unfinished one.
            forced_tokens = self.reader.encode_reply_start(
                self.lead, self.reader.is_thinking(tokens[:length])
            )
            starts.append(ForcedStart(parent, len(tree.prompt) + length, forced_tokens))
        return starts


def plan_answer_reserve(
    query: Query, settings: SearchSettings, reader: TraceReader, expects_thinking: bool
) -> AnswerReserve | None:
    """Return None if `query` has no answer to force, or if its limits leave no room for reasoning."""
    lead = _ANSWER_LEAD if _asks_for_box(query) else ""
    if not settings.force_answer or query.has_whole_prompt or not (lead or expects_thinking):
        return None
    budget_tokens = int(_MAX_FRACTION * settings.budget) if settings.budget else None
    forced_count = len(reader.encode_reply_start(lead, is_thinking=True))
    trace_tokens = forced_count + _BOXED_ANSWER_TOKENS
    if not lead:
        limits: Sequence[float] = _MAX_REPLY_TOKENS, _MAX_FRACTION * settings.max_tokens
        trace_tokens = int(min(*limits, _MAX_REPLY_TOKENS if budget_tokens is None else budget_tokens))
    trace_count = min(_MAX_FORCED_TRACES, settings.traces)
    if trace_tokens < forced_count + _MIN_REPLY_TOKENS or settings.max_tokens < 2 * trace_tokens:
        return None
    if budget_tokens is not None:  # Beyond the first forced trace, the reserve takes half as much.
        trace_count = min(trace_count, max(budget_tokens // 2 // trace_tokens, budget_tokens >= trace_tokens))
    return AnswerReserve(reader, lead, trace_tokens, int(trace_count)) if trace_count else None


def _asks_for_box(query: Query) -> bool:
    if query.question is not None and query.instruction is None:
        return True
    instructions = [message.content for message in query.messages or () if message.role == "system"]
    return any(
        "\\boxed" in text for text in [query.instruction or "", query.get_question_text(), *instructions]
    )
