"""Runs one policy against the engines."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial

from thoughtbeam.errors import ThoughtbeamError
from thoughtbeam.models.embedder import run_in_embedding_thread
from thoughtbeam.models.trace_reader import TraceText
from thoughtbeam.policies.events import (
    Action,
    Event,
    Evicted,
    Finish,
    Finished,
    Fork,
    Prune,
    RoundClosed,
    Start,
)
from thoughtbeam.policies.policy import Policy
from thoughtbeam.policies.scores import rank_by_score
from thoughtbeam.policies.tree import Trace, Tree
from thoughtbeam.schema.results import Decision
from thoughtbeam.search import rounds
from thoughtbeam.search.answer_reserve import AnswerReserve
from thoughtbeam.search.budget import Budget, BudgetLedger
from thoughtbeam.search.engine_client import EngineClient, EngineSource
from thoughtbeam.search.inputs import SearchInputs
from thoughtbeam.search.judgement import Judgement, judge_trace
from thoughtbeam.search.live_trace import LiveTrace
from thoughtbeam.search.minimum_completions import MinimumCompletions
from thoughtbeam.search.placement import Placement
from thoughtbeam.search.signals import collect_signals
from thoughtbeam.search.sizing import Resources
from thoughtbeam.search.start_command import build_start_command
from thoughtbeam.search.stop_strings import StopWatcher

_MAX_ENGINE_FAILURES = 5  # Without a limit, a prompt that crashes an engine would crash every replacement.


class Search:
    def __init__(
        self,
        policy: Policy,
        inputs: SearchInputs,
        engine_source: EngineSource,
        continued_search: "Search | None" = None,
    ) -> None:
        """With `continued_search`, which has ended, this search adds its traces to that one's tree."""
        self.policy, self.settings = policy, policy.settings
        self.vote_policy = policy
        """The policy whose vote is the result: `policy`, unless answers were forced."""
        self.engine_source = engine_source
        self.tokenizer = inputs.tokenizer
        self.tree: Tree = continued_search.tree if continued_search else Tree(inputs.prompt, self.settings)
        self.round_count = 0
        self.decisions: list[Decision] = []
        self.stop_reason: str | None = None
        self.has_unreported_work = False
        self.is_suspended = False
        self.earlier_run_seconds = 0.0
        """How long a resumed search ran before its last checkpoint."""
        self.call_policy: Callable[[Event | None], list[Action]] = partial(_call_policy, policy)
        """Every call of the policy passes through this, which a `Checkpointer` wraps."""
        self.inputs = inputs
        self._round_tokens = policy.round_tokens
        warmup_tokens = self.settings.get_method_option("warmup") or 0
        self._placement: Placement = (
            continued_search._placement
            if continued_search
            else Placement(
                growth_tokens=max(1, 2 * self._round_tokens, warmup_tokens // 4),
                forking_demand=inputs.footprint.compute_demand(policy.width) if policy.may_fork else None,
            )
        )
        self._budget = Budget(self.settings.budget - inputs.spent_tokens) if self.settings.budget else None
        self.minimum_completions = MinimumCompletions(self.tree, self.settings.n) if self.settings.n else None
        self._answer_reserve = inputs.answer_reserve  # It becomes None once it is released.
        self._deadline: float | None = None
        self._ledger: BudgetLedger | None = None
        self.live_traces: dict[int, LiveTrace] = {}
        self._changed = asyncio.Event()
        self._start_time, self._start_loop_time = time.monotonic(), 0.0
        self._is_suspension_requested = False
        self._pending_calls: list[tuple[Callable[[], None], asyncio.Event]] = []

    @property
    def run_seconds(self) -> float:
        return self.earlier_run_seconds + time.monotonic() - self._start_time

    def compute_demand(self) -> Resources:
        """A method with rounds keeps its whole reservation, since any round may fork into a vacancy."""
        keeps_reservation = self._round_tokens or not self.tree.traces
        return self.inputs.footprint.compute_demand(
            self.policy.width if keeps_reservation else len(self.live_traces)
        )

    async def run(
        self,
        deadline: float | None,
        on_traces_ended: Callable[[], None],
        on_round_closed: Callable[[float], None],
        ledger: BudgetLedger | None = None,
    ) -> None:
        """Return once the engines have reported the end of every trace. If cancelled, stop the traces.

        A search that was restored from checkpoints continues.
        `deadline` is in the event loop's time. `on_round_closed` receives each round's duration in seconds.
        """
        self._deadline, self._ledger, round_start_time = deadline, ledger, time.monotonic()
        self._start_time, self._start_loop_time = round_start_time, asyncio.get_running_loop().time()
        try:
            if not self.tree.traces:
                self._apply_actions(self.call_policy(None))
            while self.live_traces:
                self._changed.clear()
                while self._pending_calls:
                    function, called = self._pending_calls.pop()
                    function()
                    called.set()
                if self._is_suspension_requested and not self.stop_reason:
                    return await self._suspend()
                # While reports keep arriving this loop never waits, so no timeout would fire.
                while not self.stop_reason and self._count_remaining_seconds() <= 0:
                    await self._finish_at_limit("deadline")
                await self._start_waiting_traces()
                # The ends are collected first, so that the policy gets a trace's signals before its end.
                ended = self._list_finalizable()
                if self.policy.signals:
                    async with self._finish_at_deadline():
                        await self._dispatch_signals()
                    await self._start_waiting_traces()
                if ended:
                    for live in ended:
                        await self._finalize_trace(live)
                    if self.minimum_completions:
                        self._apply_actions(
                            self.minimum_completions.start_missing_traces(len(self._list_running()))
                        )
                    if self.live_traces and not self.stop_reason:  # Forced answers may need the capacity.
                        on_traces_ended()
                elif self._round_tokens and rounds.is_round_complete(self._list_decoding()):
                    self._close_round()
                    on_round_closed(time.monotonic() - round_start_time)
                    round_start_time = time.monotonic()
                elif not self._list_finalizable():
                    await self._wait_for_change()
            self._check_verifier()
        finally:
            for live in self.live_traces.values():
                if live.verification:
                    live.verification.cancel()
            if not self.is_suspended:
                self._finish("none_running")

    async def call_between_steps(self, function: Callable[[], None]) -> None:
        """Have `run` call `function` when the policy has handled every event that the tree reflects."""
        self._pending_calls.append((function, called := asyncio.Event()))
        self._changed.set()
        await called.wait()

    def request_suspension(self) -> None:
        """Make `run` return with `is_suspended` set and its traces unfinished, unless it is about to end."""
        self._is_suspension_requested = True
        self._changed.set()

    async def grant_remaining_budget(self, grant_tokens: int, max_count: int) -> int:
        """After `run`, spend up to `max_count` grants of `grant_tokens` each, and return how many."""
        if (budget := self._budget) is None:
            return max_count
        count = budget.take_grants(grant_tokens, max_count)
        if self._ledger:
            await self._ledger.reserve_tokens(lambda: budget.count_tokens_after_allocation([]))
        return count

    def decode_trace(self, trace: Trace) -> TraceText:
        """Return the trace's text, with inherited tokens, and without its end token or a stop string."""
        tokens = trace.get_output_tokens()
        return self.inputs.reader.read_trace(
            tokens[: len(tokens) - trace.has_end_token], self.settings.stop or ()
        )

    async def _suspend(self) -> None:
        """Take the traces off their engines, and wait for their last tokens, so that none goes unreported."""
        for live in self.live_traces.values():
            if live.engine and not live.is_ending:
                live.engine.stop_trace(live.key)
        while any(live.engine and not live.final_status for live in self.live_traces.values()):
            self._changed.clear()
            await self._changed.wait()
        if self._budget and self._ledger:
            for live in self.live_traces.values():
                self._budget.release_unused_tokens(live)
            await self._ledger.settle_tokens(self._budget.count_tokens_after_allocation([]))
        self.is_suspended = True

    def _finish(self, reason: str) -> None:
        """Close the vote and stop the traces, unless the search has finished already."""
        self._apply_actions([Finish(reason)])

    def _get_answer_reserve(self) -> AnswerReserve | None:
        """Return what is held back from the limits. A search with a completed trace needs nothing."""
        has_completed = self.policy.completed or any(
            live.final_status == "completed" for live in self.live_traces.values()
        )
        return None if has_completed else self._answer_reserve

    def _count_remaining_seconds(self) -> float:
        """Return the time until the deadline, less the time that is reserved for forced answers."""
        if self._deadline is None:
            return math.inf
        seconds = self._deadline - asyncio.get_running_loop().time()
        if reserve := self._get_answer_reserve():
            run_seconds = self.earlier_run_seconds + asyncio.get_running_loop().time() - self._start_loop_time
            return seconds - reserve.estimate_seconds(self.tree, run_seconds, run_seconds + seconds)
        return seconds

    async def _finish_at_limit(self, reason: str) -> None:
        """Finish at a limit less its reserve. If no answer could be forced now, release the reserve."""
        if reserve := self._get_answer_reserve():
            starts = await asyncio.to_thread(reserve.select_starts, self.tree, self.settings.max_tokens)
            if not (starts and self._get_answer_reserve()):  # A trace may have completed meanwhile.
                self._answer_reserve = None
                return self._changed.set()
        self._finish(reason)

    async def _wait_for_change(self) -> None:
        seconds = math.inf if self.stop_reason else self._count_remaining_seconds()
        with suppress(TimeoutError):
            async with asyncio.timeout(None if seconds == math.inf else seconds):
                await self._changed.wait()

    @asynccontextmanager
    async def _finish_at_deadline(self) -> AsyncIterator[None]:
        """If the deadline passes inside the block, leave the block and finish the search."""
        try:
            async with asyncio.timeout_at(None if self.stop_reason else self._deadline):
                yield
        except TimeoutError:
            self._finish("deadline")

    def _dispatch_event(self, event: Event) -> list[Action]:
        return self._apply_policy_actions([] if self.stop_reason else self.call_policy(event))

    async def _dispatch_signals(self) -> None:
        for live in [] if self.stop_reason else list(self.live_traces.values()):
            event = await collect_signals(live, self.tokenizer, self.inputs.embedder)
            if event and event.embeddings and not self.stop_reason:
                # Comparing a thought with all others can take tens of milliseconds.
                self._apply_policy_actions(await run_in_embedding_thread(partial(self.call_policy, event)))
            elif event:
                self._dispatch_event(event)

    def _apply_policy_actions(self, actions: list[Action]) -> list[Action]:
        if self.minimum_completions:
            actions = self.minimum_completions.filter_actions(actions)
        self._apply_actions(actions)
        return actions

    def _apply_actions(self, actions: Iterable[Action]) -> None:
        for action in actions:
            if self.stop_reason:
                return
            match action:
                case Start():
                    self.add_live_trace(self.tree.add_root())
                case Fork(parent_id):
                    self._fork_trace(self.tree.traces[parent_id])
                case Prune(trace_id) if trace_id in self.live_traces:
                    self.live_traces[trace_id].request_stop("pruned")
                case Finish(reason):
                    self.stop_reason = reason
                    for live in self.live_traces.values():
                        live.request_stop("stopped")
        if sum(not live.is_ending for live in self.live_traces.values()) > self.settings.traces:
            raise ThoughtbeamError(f"the policy ran more than its {self.settings.traces} traces at once")

    def _fork_trace(self, parent: Trace) -> None:
        live_parent = self.live_traces.get(parent.id)
        length = parent.length - parent.has_end_token  # A child forked after the last thought could only end.
        if live_parent and live_parent.round_end_position:
            length = min(length, live_parent.round_end_position)
        child = self.tree.add_fork(parent, parent.find_last_boundary(length))
        self.add_live_trace(child)

    def add_live_trace(self, trace: Trace) -> LiveTrace:
        round_end_position = trace.fork_at + self._round_tokens if self._round_tokens else 0
        live = LiveTrace(trace, round_end_position, self.inputs.reader, self._on_trace_update)
        if self.settings.stop:
            live.stop_watcher = StopWatcher(self.settings.stop, self.inputs.reader)
        self.live_traces[trace.id] = live
        return live

    def _on_trace_update(self, needs_action: bool) -> None:
        if needs_action or self.policy.signals:
            self._changed.set()

    async def _start_waiting_traces(self) -> None:
        """Send the new traces, and those whose engine was lost, to an engine."""
        if not await self._allocate_budget():
            return
        if all(live.engine or live.final_status for live in self.live_traces.values()):
            return
        engines: list[EngineClient] = []
        async with self._finish_at_deadline():
            engines = await self.engine_source.wait_for_engines()
        for live in self.live_traces.values():
            if live.engine is None and live.final_status is None:
                if live.engine_failure_count >= _MAX_ENGINE_FAILURES:
                    raise ThoughtbeamError(
                        f"{live.engine_failure_count} engines in a row were lost with this search's trace"
                    )
                engine, new_kv_tokens = self._placement.select_engine(live.trace, engines)
                command = build_start_command(
                    live, self.policy, self.inputs, self.engine_source.get_distiller(engine)
                )
                live.key = engine.start_trace(command, live, new_kv_tokens)
                live.engine = engine

    async def _allocate_budget(self) -> bool:
        """Grant tokens to the traces that need them. Return False if the budget is exhausted."""
        if (budget := self._budget) is None:
            return True
        reserve = self._get_answer_reserve()
        budget.withheld_token_count = reserve.token_count if reserve else 0
        if self._ledger:
            async with self._finish_at_deadline():
                await self._ledger.reserve_tokens(
                    lambda: budget.count_tokens_after_allocation(self._list_running())
                )
        if budget.allocate_tokens(self._list_running()):
            return True
        # An ended trace may still vote, and release a part of its grant.
        if not any(live.final_status for live in self.live_traces.values()):
            await self._finish_at_limit("budget")
        return False

    async def _finalize_trace(self, live: LiveTrace) -> None:
        """Record a trace's end, and dispatch it to the policy unless the policy requested it."""
        trace = live.trace
        del self.live_traces[trace.id]
        self.has_unreported_work |= live.has_unreported_work
        if self._budget:
            self._budget.release_unused_tokens(live)
        judgement = Judgement()
        if live.final_status == "completed" and not self.stop_reason:
            async with self._finish_at_deadline():
                judgement = await (live.verification or judge_trace(trace, self.decode_trace, self.inputs))
        elif live.verification:
            live.verification.cancel()
        # This is set last, since progress reports an ended trace only once. A finished search takes no votes.
        trace.status = (
            "stopped" if live.final_status == "completed" and self.stop_reason else live.final_status
        )
        standing = trace.standing
        if trace.status == "evicted":
            self._dispatch_event(Evicted(standing))
        elif trace.status == "truncated":
            self._dispatch_event(Finished(standing, truncated=True, answer=None, group=None))
        elif trace.status == "completed":
            trace.answer, group, verdict, trace.text_digest = judgement
            trace.passed, trace.verifier_score, _, trace.verifier_error = verdict
            self._dispatch_event(
                Finished(standing, False, trace.answer, group, verdict.passed, verdict.score)
            )
            if trace.passed and self.settings.passing_traces:
                digests = {other.text_digest for other in self.tree.traces if other.passed}
                if len(digests) >= self.settings.passing_traces:
                    self._apply_policy_actions([Finish("enough_passed")])

    def _list_finalizable(self) -> list[LiveTrace]:
        """Start verifying each completed trace, and return the ended traces that are not being verified."""
        ended = [live for live in self.live_traces.values() if live.final_status]
        if self.stop_reason or not self.inputs.verifier:
            return ended
        for live in ended:
            if live.final_status == "completed" and not live.verification:
                live.verification = asyncio.create_task(
                    judge_trace(live.trace, self.decode_trace, self.inputs)
                )
                live.verification.add_done_callback(lambda _: self._changed.set())
        return [live for live in ended if not live.verification or live.verification.done()]

    def _check_verifier(self) -> None:
        if verifier := self.inputs.verifier:
            verifier.check_errors(
                [trace.verifier_error for trace in self.tree.traces if trace.status == "completed"]
            )

    def _list_running(self) -> list[LiveTrace]:
        return [live for live in self.live_traces.values() if not live.requested_status]

    def _list_decoding(self) -> list[LiveTrace]:
        return [live for live in self.live_traces.values() if not live.is_ending]

    def _close_round(self) -> None:
        self.round_count += 1
        running = self._list_decoding()
        cut = list(map(rounds.snapshot_trace, running))
        first_child_id = len(self.tree.traces)
        free_slots = self._placement.count_available_slots(self.engine_source.engines)
        actions = self._dispatch_event(RoundClosed(cut, free_slots))
        pruned_ids = [action.trace for action in actions if isinstance(action, Prune)]
        forked_ids = [trace.id for trace in self.tree.traces[first_child_id:] if trace.parent]
        if pruned_ids or forked_ids:
            ranked_ids = [standing.trace for standing in rank_by_score(cut)]
            self.decisions.append(
                Decision(round=self.round_count, ranked=ranked_ids, pruned=pruned_ids, forked=forked_ids)
            )
        rounds.start_next_round(running, self._round_tokens)


def _call_policy(policy: Policy, event: Event | None) -> list[Action]:
    """Return the policy's actions for `event` or, if that is None, its first actions."""
    return list(policy.begin() if event is None else policy.handle(event))
