"""The step loop: applies the coordinator's commands, steps the decoder, and batches updates into reports."""

import time
from collections.abc import Callable, Iterable

from thoughtbeam.engine.decoder import Decoder, StepOutput
from thoughtbeam.engine.output_log import group_by_trace
from thoughtbeam.engine.preemption import select_fairness_preemption, select_memory_preemption
from thoughtbeam.engine.protocol import TOKEN_COST_IN_KV_READS, get_coordinator_id
from thoughtbeam.engine.reservations import Reservations
from thoughtbeam.engine.thought_scoring import ThoughtScorer
from thoughtbeam.engine.trace_state import TraceState
from thoughtbeam.protos import engine_pb2 as pb


class Engine:
    """Runs traces on a `Decoder`. It is not thread-safe: one thread must create it and make every call."""

    def __init__(
        self,
        decoder: Decoder,
        thought_scorer: ThoughtScorer,
        info: pb.EngineInfo,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.decoder = decoder
        self.info = info
        self.is_report_due = False
        """Whether the coordinator is waiting for a pending update, such as the end of a round."""
        self._thought_scorer = thought_scorer
        self._reservations = Reservations(info.kv_tokens, info.distillers)
        self._traces: dict[int, TraceState] = {}
        self._unscheduled: dict[int, TraceState] = {}  # New and paused traces are not in the decoder.
        self._output_log: list[StepOutput] = []  # These outputs are not yet scored, or in an update.
        self._pending_updates: dict[int, pb.Update] = {}
        self._clock = clock
        self._busy_time: float | None = None  # When the last step ended, unless the engine was idle since.
        self._unassigned_seconds = 0.0

    @property
    def trace_count(self) -> int:
        return len(self._traces)

    def apply_commands(self, commands: Iterable[pb.Command]) -> None:
        for command in commands:
            match command.WhichOneof("kind"):
                case "start":
                    key, command.start.sampling.search = command.start.key, command.start.search
                    self._traces[key] = self._unscheduled[key] = TraceState(command.start)
                    self._reservations.add_request(command.start)
                case "stop" if command.stop.key in self._traces:
                    self._abort_trace(self._traces[command.stop.key], pb.END_STOPPED)
                case "advance":
                    self._advance_round(command.advance)
                case "allow" if trace := self._traces.get(command.allow.key):
                    trace.budget_position = command.allow.budget_position
                    self._update_positions(trace)

    def step(self) -> bool:
        """Run a decode step of each runnable trace. Return False if none can run until a command arrives."""
        start_time = self._clock() if self._busy_time is None else self._busy_time
        while self.decoder.needs_more_kv_blocks():
            self._free_kv_memory()
        self._schedule_traces()
        output = self.decoder.step()
        self._busy_time = None if output is None else self._clock()
        if self._busy_time is not None:
            self._unassigned_seconds += self._busy_time - start_time

        waiting = [self._traces[key] for key in self.decoder.get_waiting_keys()]
        # A new trace with `start.displaces` at the head of the queue preempts others instead of waiting.
        is_preempting = any(
            head.start.displaces and head.length == head.initial_length for head in waiting[:1]
        )
        for trace in waiting[is_preempting:]:
            self._mark_queued(trace)
        if output is not None and output.keys:
            self._process_output(output)
        if is_preempting and self.decoder.get_running_keys():
            self._free_kv_memory()
        elif waiting:
            is_preempting |= self._preempt_for_fairness(waiting)
        return output is not None or is_preempting

    def take_report(self) -> pb.Report | None:
        """Return and clear the updates since the last report, or return None if there are none."""
        self._flush_output_log()
        if not self._pending_updates:
            return None
        updates, self._pending_updates, self.is_report_due = self._pending_updates, {}, False
        report = self.build_status_report()
        report.updates.extend(updates.values())
        return report

    def build_status_report(self) -> pb.Report:
        return pb.Report(free_kv_tokens=self.decoder.count_free_kv_tokens(), live_traces=self.trace_count)

    def abort_traces(self, coordinator_id: int | None = None) -> None:
        """Abort one coordinator's traces, or all traces, and discard their pending updates."""
        self._flush_output_log()
        keys = [
            key
            for key in self._traces | self._pending_updates
            if coordinator_id in (None, get_coordinator_id(key))
        ]
        for key in keys:
            if key in self._traces:
                self._abort_trace(self._traces[key], pb.END_STOPPED)
            del self._pending_updates[key]
        self.is_report_due = bool(self._pending_updates)

    def _advance_round(self, advance: pb.Advance) -> None:
        for key, round_end_position in zip(advance.keys, advance.round_end_positions, strict=True):
            if trace := self._traces.get(key):
                trace.start_round(round_end_position)
                self._update_positions(trace)
                # A trace that ran ahead may be at this position already, so no output will trigger a report.
                if trace.length >= round_end_position:
                    self.is_report_due |= trace.length > len(trace.tokens) or key in self._pending_updates

    def _update_positions(self, trace: TraceState) -> None:
        if trace.key not in self._unscheduled:
            self.decoder.set_length_limit(trace.key, trace.max_position)
            if trace.round_end_position and self.info.HasField("cache_shape"):
                self.decoder.set_fork_position(trace.key, trace.fork_position)

    def _schedule_traces(self) -> None:
        """Add to the decoder each unscheduled trace that has its reservation and may generate tokens."""
        for key in self._reservations.grant_waiting_requests():
            self._mark_queued(self._traces[key])
        for trace in list(self._unscheduled.values()):
            if trace.length < trace.max_position and self._reservations.is_granted(trace.key):
                del self._unscheduled[trace.key]
                self.decoder.add_request(trace.key, trace.tokens, trace.start.sampling, trace.start.limit)
                self._update_positions(trace)

    def _process_output(self, output: StepOutput) -> None:
        """Log a step's output. A report is due once a search's last running trace ends its round.

        This is on the critical path of every step, so all other work on the tokens waits for the next report.
        """
        self._output_log.append(output)
        searches_at_round_end = set()
        for trace, token_count in zip(
            map(self._traces.__getitem__, output.keys), output.token_counts, strict=True
        ):
            trace.length = length = trace.length + token_count
            trace.is_queued = False
            if length >= trace.round_end_position > length - token_count:
                searches_at_round_end.add(trace.start.search)
            if length >= trace.budget_position:
                self.is_report_due = True
        if output.ends:
            self._flush_output_log()
            for key, end in output.ends.items():
                self._finish_trace(self._traces[key], end)
        if searches_at_round_end and not self.is_report_due:
            searches_in_round = {
                trace.start.search
                for trace in self._traces.values()
                if trace.length < trace.round_end_position and not trace.is_queued
            }
            self.is_report_due = bool(searches_at_round_end - searches_in_round)

    def _flush_output_log(self) -> None:
        """Append the logged tokens to their traces, score their thoughts, and add both to the updates."""
        if not self._output_log:
            return
        steps, self._output_log = self._output_log, []
        outputs = list(group_by_trace(steps))
        costs = [
            item.step_count * (self._traces[item.key].length + TOKEN_COST_IN_KV_READS) for item in outputs
        ]
        seconds_per_cost, self._unassigned_seconds = self._unassigned_seconds / (sum(costs) or 1), 0.0
        for (key, columns, step_count, cached_tokens), cost in zip(outputs, costs, strict=True):
            trace = self._traces[key]
            trace.tokens.fromlist(columns.tokens)
            update = self._get_pending_update(trace)
            update.tokens.extend(columns.tokens)
            update.logprobs.extend(columns.logprobs)
            if trace.start.reports_confidences:
                update.confidences.extend(columns.confidences)
            update.queued = trace.is_queued
            update.busy_seconds += cost * seconds_per_cost
            update.accepted_drafts += len(columns.tokens) - step_count
            if cached_tokens is not None and not update.HasField("cached_tokens"):
                update.cached_tokens = cached_tokens
            self._thought_scorer.process_tokens(
                trace, columns, steps[-1].ends.get(key) == pb.END_COMPLETED, update
            )

    def _free_kv_memory(self) -> None:
        self._flush_output_log()  # The victim is selected by score.
        preemption = select_memory_preemption(self._get_running_traces(), self.decoder.count_kv_tokens)
        if preemption.is_eviction:
            self._abort_trace(preemption.victim, pb.END_EVICTED)
        else:
            self._pause_trace(preemption.victim)

    def _preempt_for_fairness(self, waiting: list[TraceState]) -> bool:
        """Pause a running trace if a trace in `waiting` is starved, and return whether one was paused."""
        preemption = select_fairness_preemption(self._get_running_traces(), waiting)
        if preemption is None:
            return False
        for trace in preemption.requeued:
            self._unschedule_trace(trace)
        self._pause_trace(preemption.victim)
        return True

    def _get_running_traces(self) -> list[TraceState]:
        return [self._traces[key] for key in self.decoder.get_running_keys()]

    def _unschedule_trace(self, trace: TraceState) -> None:
        self._flush_output_log()
        self.decoder.abort_request(trace.key)
        self._unscheduled[trace.key] = trace

    def _pause_trace(self, trace: TraceState) -> None:
        self._unschedule_trace(trace)
        self._get_pending_update(trace).pauses += 1
        self._mark_queued(trace)

    def _mark_queued(self, trace: TraceState) -> None:
        if not trace.is_queued:
            self._get_pending_update(trace).queued = trace.is_queued = self.is_report_due = True

    def _abort_trace(self, trace: TraceState, end: pb.End) -> None:
        self._flush_output_log()
        if self._unscheduled.pop(trace.key, None) is None:
            self.decoder.abort_request(trace.key)
        self._finish_trace(trace, end)

    def _finish_trace(self, trace: TraceState, end: pb.End) -> None:
        del self._traces[trace.key]
        self._reservations.release_request(trace.key)
        self._get_pending_update(trace).end = end
        self.is_report_due = True

    def _get_pending_update(self, trace: TraceState) -> pb.Update:
        if trace.key not in self._pending_updates:
            self._pending_updates[trace.key] = pb.Update(key=trace.key, queued=trace.is_queued)
        return self._pending_updates[trace.key]
