"""Formats terminal output. Progress goes to standard error, and results to standard output."""

import math
import re
import textwrap
from collections.abc import Generator
from contextlib import closing
from datetime import timedelta
from typing import Self

from rich import progress as rich_progress
from rich.console import Console
from rich.table import Column

from thoughtbeam.schema.results import Progress, Result, SearchStatistics

_MAX_VOTE_LENGTH = 60
_LOG_INTERVAL_SECONDS = 5.0
_WARMUP_ITEM_COUNT = 64
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ProgressDisplay:
    """Shows a status line with the elapsed time in a terminal. Otherwise it logs a line every few seconds."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        self._progress = rich_progress.Progress(
            rich_progress.SpinnerColumn(),
            rich_progress.TextColumn("{task.description}", markup=False, table_column=Column()),
            rich_progress.TimeElapsedColumn(),
            console=self._console,
            transient=True,
            speed_estimate_period=math.inf,  # One search can take longer than rich's default of 30 seconds.
        )
        self._status_task_id = self._progress.add_task("", total=None)
        self._job_tasks: dict[str, rich_progress.Task] = {}
        self._status_line = ""
        self._last_log_time = -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.live.stop()

    def show_status(self, line: str) -> None:
        self._status_line = line
        if self._console.is_interactive:
            self._progress.update(self._status_task_id, description=escape_control_characters(line))
            self._progress.live.start(refresh=True)
        else:
            self.log_status(line)

    def log_status(self, line: str) -> None:
        """Print `line`, and hide the spinner until the next status, so that a library can draw its bar."""
        self._progress.live.stop()
        self._console.out(escape_control_characters(line), highlight=False)
        self._last_log_time = self._console.get_time()

    def show_search_progress(self, progress: Progress) -> None:
        leader = f"; {progress.votes[0].answer} leads" if progress.votes else ""
        line = f"{progress.running} running, {progress.completed} completed; {_format_statistics(progress)}"
        self._show_throttled_status("Waiting for other searches" if progress.queued else line + leader)

    def wait_for_result(self, events: Generator[Progress | Result, None, None]) -> Result:
        with closing(events):
            for event in events:
                if isinstance(event, Progress):
                    self.show_search_progress(event)
        assert isinstance(event, Result)
        return event

    def show_job_progress(self, job: str, done_count: int, total_count: int, failed_count: int = 0) -> None:
        """Show the counts, and the time remaining. The rate counts from the first call for `job`."""
        if (task := self._job_tasks.get(job)) is None:
            self._progress.add_task(
                job, total=total_count, completed=done_count, visible=False, initial_count=done_count
            )
            task = self._job_tasks[job] = self._progress.tasks[-1]
        elif done_count == task.completed:
            return
        self._progress.advance(task.id, done_count - task.completed)
        line = f"{job}: {done_count:,} of {total_count:,}" + f", {failed_count:,} failed" * bool(failed_count)
        if task.time_remaining:
            # The early rate is too low, because much of the work so far went to items that are in flight.
            new_count = done_count - task.fields["initial_count"]
            qualifier = "at most " * (new_count < min(_WARMUP_ITEM_COUNT, total_count - done_count))
            line += f", {qualifier}about {timedelta(seconds=task.time_remaining)} left"
        self._show_throttled_status(line)

    def _show_throttled_status(self, line: str) -> None:
        is_due = self._console.get_time() - self._last_log_time > _LOG_INTERVAL_SECONDS
        if line != self._status_line and (is_due or self._console.is_interactive):
            self.show_status(line)


def format_result(result: Result) -> str:
    answer = result.answer or f"none ({_explain_missing_answer(result)})"
    if result.forced and result.answer:
        answer += f" (forced, since {_explain_missing_answer(result)})"
    confidence = f"; confidence {result.confidence:.0%}" if result.confidence is not None else ""
    votes = ", ".join(
        f"{_shorten_answer(vote.answer)} ({_format_count(vote.count, 'trace')}, weight {vote.weight:.3g})"
        for vote in result.votes
    )
    scorer = {"confidence": "token confidence", "random": "chance"}.get(result.scorer, result.scorer)
    trace_texts = [
        f"--- Trace {trace.id} ---\n{trace.text.strip()}" for trace in result.traces if trace.text is not None
    ]
    text = "\n\n".join(trace_texts) or result.text.strip()
    exploration = (
        f", exploring with {_format_count(result.distillers, 'distiller')}" if result.distillers else ""
    )
    return escape_control_characters(
        f"{text}\n\n"
        f"Answer: {answer}\n"
        f"Votes:  {votes or 'none'}{confidence}\n"
        f"Search: {_format_statistics(result)}, {result.seconds:.1f} s\n"
        f"Method: {result.method} with {_format_count(result.settings.traces, 'trace')}, "
        f"scored by {scorer}{exploration}, seed {result.settings.seed}"
    )


def escape_control_characters(text: str) -> str:
    """Escape all but newlines and tabs, so that `text` cannot move the cursor or set the window's title."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def _shorten_answer(answer: str) -> str:
    """A verifier's key may be a whole program."""
    return textwrap.shorten(answer, _MAX_VOTE_LENGTH) if "\n" in answer else answer


def _explain_missing_answer(result: Result) -> str:
    if result.stop_reason in ("deadline", "budget"):
        return f"the {result.stop_reason} came first"
    if truncated_count := sum(trace.status == "truncated" for trace in result.traces):
        return f"{truncated_count} traces reached the limit of {result.settings.max_tokens:,} tokens"
    if errors := [trace.verifier_error for trace in result.traces if trace.passed is False]:
        return f"{_format_count(len(errors), 'trace')} failed the verifier" + f": {errors[0]}" * bool(
            errors[0]
        )
    return "no trace stated one"


def _format_statistics(statistics: SearchStatistics) -> str:
    counts = [(statistics.rounds, "round"), (statistics.prunes, "prune"), (statistics.forks, "fork")]
    counts += [(statistics.evictions, "eviction")] * bool(statistics.evictions)
    return ", ".join(_format_count(*pair) for pair in [*counts, (statistics.usage.generated_tokens, "token")])


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
