"""Runs a real policy over recorded traces, as if all live traces decoded at one speed."""

import heapq
import math
from dataclasses import dataclass
from typing import NamedTuple

from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.kv_reads import count_segment_reads
from thoughtbeam.evaluation.pools import Pool, RecordedTrace
from thoughtbeam.policies import Policy
from thoughtbeam.policies.events import (
    Action,
    Advanced,
    Event,
    Evicted,
    Finish,
    Finished,
    Fork,
    Prune,
    RoundClosed,
    Standing,
    Start,
)
from thoughtbeam.policies.scores import rank_by_score
from thoughtbeam.policies.voting import Candidate, count_votes
from thoughtbeam.schema.options import MAX_TRACES

FORK_REFUSAL = "it forks, and recorded traces cannot be continued"
_REPORTS_PER_STRIDE = 8  # Engines report in batches too. One event for each token would be slow.


class ReplayOutcome(NamedTuple):
    candidates: list[Candidate]
    tokens: int
    kv_reads: int
    latency: int
    """The number of tokens on the critical path."""
    ended: list[Finished]
    """The traces that completed or were truncated."""

    @property
    def answer(self) -> str | None:
        return self.candidates[0].vote.answer if self.candidates else None


@dataclass
class _RunningTrace:
    id: int
    record: RecordedTrace
    start_step: int
    reported_count: int = 0
    """The number of its tokens whose confidences the policy has received."""


class Simulation:
    """Jumps from one event to the next. Time counts decode steps."""

    def __init__(self, policy: Policy, pool: Pool, kv_tokens: int | None = None) -> None:
        """Each trace that `policy` starts is the next of `pool.traces`.

        If the policy evicts, its prompt and running traces may hold `kv_tokens` tokens.
        """
        self._policy, self._pool, self._kv_tokens = policy, pool, kv_tokens if policy.evicts else None
        self._round_steps = policy.round_tokens
        self._report_steps = max(1, policy.settings.stride // _REPORTS_PER_STRIDE) if policy.signals else 0
        self._running: dict[int, _RunningTrace] = {}
        self._end_steps: list[tuple[int, int]] = []  # A heap of (end step, trace id).
        self._ended: list[Finished] = []
        self._step = self._started_count = self.token_count = self._read_count = 0
        self._is_finished = False

    def run(self) -> ReplayOutcome:
        self._apply_actions(self._policy.begin())
        round_end_step = self._round_steps or None
        while self._running and self._advance():
            if self._report_steps and self._step % self._report_steps == 0:
                for trace in list(self._running.values()):
                    if trace.id in self._running:
                        self._report_confidences(trace)
            self._end_traces()
            if self._running and self._step == round_end_step:
                round_end_step = self._step + self._round_steps
                self._dispatch_event(RoundClosed(self._list_standings(), MAX_TRACES))
        self._finish()
        return ReplayOutcome(
            count_votes(self._policy.completed, self._policy.weights()),
            self.token_count,
            self.count_kv_reads(),
            self._step,
            self._ended,
        )

    def count_kv_reads(self) -> int:
        """Return the KV reads so far, including those of the running traces."""
        lengths = map(self._count_tokens, self._running.values())
        running_reads = sum(count_segment_reads(0, length, length) for length in lengths)
        return self._read_count + running_reads + self._pool.prompt_tokens * self._step

    def _advance(self) -> bool:
        """Decode up to the next event. Return False if the search has ended first."""
        while self._count_fitting_steps() < 1:
            weakest = rank_by_score(self._list_standings())[-1]
            self._remove_trace(weakest.trace)
            self._dispatch_event(Evicted(weakest))
        if not self._running:
            return False
        while self._end_steps[0][1] not in self._running:
            heapq.heappop(self._end_steps)
        step_count = min(self._end_steps[0][0] - self._step, self._count_fitting_steps())
        for period in self._round_steps, self._report_steps:
            if period:
                step_count = min(step_count, period - self._step % period)
        budget = self._policy.settings.budget or math.inf
        decoded_steps = int(min(step_count, (budget - self.token_count) / len(self._running)))
        self._step += decoded_steps
        self.token_count += decoded_steps * len(self._running)
        return decoded_steps == step_count

    def _count_fitting_steps(self) -> float:
        """Return how many more steps the KV memory holds. The last running trace is never evicted."""
        if self._kv_tokens is None or len(self._running) < 2:
            return math.inf
        used_tokens = self._pool.prompt_tokens + sum(map(self._count_tokens, self._running.values()))
        return (self._kv_tokens - used_tokens) // len(self._running)

    def _end_traces(self) -> None:
        while self._end_steps and self._end_steps[0][0] <= self._step:
            _, trace_id = heapq.heappop(self._end_steps)
            if trace_id not in self._running:
                continue
            trace = self._remove_trace(trace_id)
            if self._report_steps:
                self._report_confidences(trace)
            token_count = self._count_tokens(trace)
            is_truncated = trace.record.truncated or token_count < trace.record.tokens
            answer = None if is_truncated else trace.record.answer or None
            group = answer and self._pool.groups[answer]
            standing = Standing(trace_id, token_count, trace.record.get_score(token_count))
            self._ended.append(Finished(standing, is_truncated, answer, group))
            self._dispatch_event(self._ended[-1])

    def _report_confidences(self, trace: _RunningTrace) -> None:
        assert trace.record.confidences is not None
        start, trace.reported_count = trace.reported_count, self._count_tokens(trace)
        if confidences := trace.record.confidences[start : trace.reported_count].tolist():
            self._dispatch_event(Advanced(trace.id, confidences))

    def _list_standings(self) -> list[Standing]:
        """A scored trace is forkable, so that a method that forks is refused and not silently changed."""
        standings = []
        for trace in self._running.values():
            token_count = self._count_tokens(trace)
            score = trace.record.get_score(token_count)
            standings.append(Standing(trace.id, token_count, score, forkable=score is not None))
        return standings

    def _dispatch_event(self, event: Event) -> None:
        if not self._is_finished:
            self._apply_actions(self._policy.handle(event))

    def _apply_actions(self, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Start():
                    self._start_trace()
                case Prune(trace_id) if trace_id in self._running:
                    self._remove_trace(trace_id)
                case Fork():
                    raise InvalidInput(FORK_REFUSAL)
                case Finish():
                    return self._finish()

    def _start_trace(self) -> None:
        trace_id, self._started_count = self._started_count, self._started_count + 1
        if trace_id == len(self._pool.traces):
            raise InvalidInput(f"it starts more than the {trace_id} traces recorded for a question")
        record = self._pool.traces[trace_id]
        self._running[trace_id] = _RunningTrace(trace_id, record, self._step)
        end_step = self._step + min(record.tokens, self._policy.settings.max_tokens)
        heapq.heappush(self._end_steps, (end_step, trace_id))

    def _remove_trace(self, trace_id: int) -> _RunningTrace:
        trace = self._running.pop(trace_id)
        token_count = self._count_tokens(trace)
        self._read_count += count_segment_reads(0, token_count, token_count)
        return trace

    def _finish(self) -> None:
        self._is_finished = True
        for trace_id in list(self._running):
            self._remove_trace(trace_id)

    def _count_tokens(self, trace: _RunningTrace) -> int:
        return self._step - trace.start_step
