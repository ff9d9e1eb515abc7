"""The coordinator's state for one trace, from its start until its engine reports its end."""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

from thoughtbeam.models.trace_reader import MAX_DELIMITER_TOKENS, TraceReader
from thoughtbeam.policies.tree import Trace
from thoughtbeam.protos import engine_pb2 as pb
from thoughtbeam.schema.results import TraceStatus
from thoughtbeam.search.engine_client import EngineClient

_STATUS_BY_END: dict[int, TraceStatus] = {
    pb.END_COMPLETED: "completed",
    pb.END_TRUNCATED: "truncated",
    pb.END_EVICTED: "evicted",
}


class EndWatcher(Protocol):
    def has_stopped(self, trace: Trace) -> bool:
        """Return whether `trace` is complete, although the model has not ended it."""


class LiveTrace:
    def __init__(
        self,
        trace: Trace,
        round_end_position: int,
        reader: TraceReader,
        on_change: Callable[[bool], None],
    ) -> None:
        """`on_change` is called after each update, with whether the update may end the trace or a round."""
        self.trace = trace
        self.round_end_position = round_end_position
        """The length at which its part of the current round is done, or 0 if the search has no rounds."""
        self.budget_position = 0
        """The length up to which the search's budget has been granted, or 0 if there is no budget."""
        self.engine: EngineClient | None = None
        self.key = 0
        self.is_queued = False
        self.skips_round_barrier = False
        """It was queued or lost its engine during this round, so the round does not wait for it."""
        self.requested_status: TraceStatus | None = None
        """The status of a requested stop. The trace may still end by itself before the engine applies it."""
        self.final_status: TraceStatus | None = None
        self.has_unreported_work = False
        self.engine_failure_count = 0
        """The number of engines that it has lost since its last token."""
        self.stop_watcher: EndWatcher | None = None
        self.max_length: int | None = None
        """The length at which it is truncated, if that is less than the search's limit."""
        self.verification: asyncio.Task[Any] | None = None
        self.dispatched_confidence_count = 0
        self.dispatched_thought_count = 0
        self._reader = reader
        self._has_reasoning = False
        self._on_change = on_change
        self._scanned_token_count = 0
        self._is_concluding = False

    @property
    def is_ending(self) -> bool:
        return bool(self.requested_status or self.final_status)

    @property
    def has_reached_round_end(self) -> bool:
        return 0 < self.round_end_position <= self.trace.length

    def request_stop(self, status: TraceStatus) -> None:
        if self.is_ending:
            return
        self.requested_status = status
        if self.engine is None:
            self.final_status = status
        else:
            self.engine.stop_trace(self.key)

    def set_budget_position(self, position: int) -> None:
        self.budget_position = position
        if self.engine is not None:
            self.engine.set_budget_position(self.key, position)

    def is_concluding(self) -> bool:
        """Return whether the trace has closed its reasoning or begun to state an answer."""
        tokens = self.trace.tokens
        if not self._is_concluding and self._scanned_token_count < len(tokens):
            # The overlap is scanned twice, so that a phrase that spans two updates is found.
            start = max(0, self._scanned_token_count - MAX_DELIMITER_TOKENS)
            if not start:
                self._has_reasoning = self._reader.starts_with_thinking(self.trace.root.tokens)
            self._scanned_token_count = len(tokens)
            self._is_concluding = self._reader.detect_conclusion(tokens[start:], self._has_reasoning)
        return self._is_concluding

    def on_update(self, update: pb.Update) -> None:
        trace, had_reached_round_end = self.trace, self.has_reached_round_end
        trace.tokens.fromlist(update.tokens[:])
        trace.logprobs.fromlist(update.logprobs[:])
        if boundaries := update.boundaries[:]:
            trace.add_thoughts(boundaries, update.scores[:])
            trace.scorer_states += update.scorer_states[:]
            trace.features += [states.hidden[:] for states in update.features[:]]
        trace.confidences.fromlist(update.confidences[:])
        trace.busy_seconds += update.busy_seconds
        trace.pauses += update.pauses
        trace.accepted_drafts += update.accepted_drafts
        if trace.cached_tokens is None and update.HasField("cached_tokens"):
            trace.cached_tokens = update.cached_tokens
        self.is_queued = update.queued
        self.skips_round_barrier |= update.queued
        if update.tokens:
            self.engine_failure_count = 0
        if self.stop_watcher and not self.requested_status and self.stop_watcher.has_stopped(trace):
            self.request_stop("completed")
        if update.end:
            trace.has_end_token = update.end == pb.END_COMPLETED
            has_stop_string = self.requested_status == "completed"
            self.final_status = (
                "completed" if has_stop_string else _STATUS_BY_END.get(update.end, self.requested_status)
            )
            if self.final_status is None:  # Its search is being suspended, and it continues later.
                self.engine = None
        if has_reached_round_end := self.has_reached_round_end:
            self.is_concluding()  # Scanning now, while the round waits for other traces, shortens its close.
        needs_budget = 0 < self.budget_position <= trace.length
        completes_round = has_reached_round_end and not had_reached_round_end
        self._on_change(
            completes_round or needs_budget or self.is_queued or self.is_ending or not self.engine
        )

    def on_engine_lost(self) -> None:
        self.engine = None
        # The engine may have used the whole grant without reporting it, so the rest counts as spent.
        self.budget_position = min(self.budget_position, self.trace.length)
        self.final_status = self.requested_status
        self.has_unreported_work = self.skips_round_barrier = True
        self.engine_failure_count += 1
        self._on_change(True)
