"""Asks a journal's unanswered questions, many at a time."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any, Protocol

from thoughtbeam.client.base import retry_while_overloaded
from thoughtbeam.errors import ThoughtbeamError, Unauthorized, Unavailable
from thoughtbeam.evaluation.expected_answers import grade_answer
from thoughtbeam.evaluation.grading import find_correct_traces
from thoughtbeam.evaluation.journal import ErrorRecord, Journal, ResultRecord
from thoughtbeam.evaluation.prompts import remove_default_instruction
from thoughtbeam.evaluation.questions import Question
from thoughtbeam.policies.tree import derive_seed
from thoughtbeam.schema.error_response import ErrorDetail
from thoughtbeam.schema.options import Query
from thoughtbeam.schema.results import Result
from thoughtbeam.schema.status import Status

_POLL_SECONDS, _QUEUED_POLL_SECONDS = 0.1, 3.0
_MIN_IN_FLIGHT, _MAX_QUEUED = 32, 64


class Service(Protocol):
    async def search(self, query: Query) -> Result: ...

    async def astatus(self) -> Status: ...


_GradedResult = tuple[Result, list[int] | None]

ProgressCallback = Callable[[Journal], None]
"""Called at the start, and whenever a line may have been written."""


async def answer_questions(
    service: Service,
    journal: Journal,
    on_progress: ProgressCallback,
    query_class: type[Query] = Query,
    store_details: Callable[[Question, Result], Result] = lambda question, result: result,
    unrecorded_options: Mapping[str, Any] = MappingProxyType({}),
) -> None:
    """Append a line to `journal` for each unanswered question.

    `store_details` writes what must be on disk before a result's line, and returns the result to append.
    """
    status = await service.astatus()
    journal.prepare_run(status)
    unanswered = journal.iterate_unanswered()
    pending_tasks: dict[asyncio.Task[_GradedResult], Question] = {}
    grader = journal.questions.verification and journal.questions.verification.grader
    last_write_time = last_poll_time = time.monotonic()

    async def search_and_grade(question: Question) -> _GradedResult:
        prompt = question.prompt
        if "instruction" in journal.options:
            prompt = remove_default_instruction(prompt)
        seed = derive_seed(journal.options["seed"], question.position)
        overrides: dict[str, Any] = {
            **prompt,
            **unrecorded_options,
            "seed": seed,
            "deadline_from_start": True,
        }
        if "verifier" in journal.options:
            overrides["row"] = question.public_row
        if grader:
            overrides["texts"] = True
        result = await retry_while_overloaded(service.search, query_class.parse(journal.options | overrides))
        return result, await find_correct_traces(grader, question.row or {}, result) if grader else None

    def record_outcome(question: Question, task: asyncio.Task[_GradedResult]) -> None:
        nonlocal last_write_time
        previous_write_time, last_write_time = last_write_time, time.monotonic()
        fields = question.build_record_fields() | {
            "elapsed": last_write_time - previous_write_time,
            "options": journal.options,
            "service": journal.service,
        }
        if isinstance(error := task.exception(), ThoughtbeamError):
            journal.append(ErrorRecord(**fields, error=ErrorDetail.from_error(error)))
        else:
            result, correct_traces = task.result()
            result = store_details(question, result)
            if correct_traces is None:
                is_correct = grade_answer(result.answer, question.expected)
            else:
                is_correct = result.text_trace in correct_traces
            journal.append(
                ResultRecord(**dict(result) | fields, correct=is_correct, correct_traces=correct_traces)
            )

    try:
        while True:
            # Queue as many searches as the service runs, so that it is never idle.
            max_in_flight = max(_MIN_IN_FLIGHT, status.searches + min(status.searches, _MAX_QUEUED))
            while len(pending_tasks) < max_in_flight and (question := next(unanswered, None)):
                pending_tasks[asyncio.create_task(search_and_grade(question))] = question
            on_progress(journal)
            if not pending_tasks:
                return
            has_capacity = question is not None and not status.queued_searches
            poll_timeout = _POLL_SECONDS if has_capacity else _QUEUED_POLL_SECONDS
            done, _ = await asyncio.wait(
                pending_tasks, timeout=poll_timeout, return_when=asyncio.FIRST_COMPLETED
            )
            # These errors do not depend on the question, so they stop the run and are not recorded.
            outages = {task for task in done if isinstance(task.exception(), Unavailable | Unauthorized)}
            for task in done - outages:
                record_outcome(pending_tasks.pop(task), task)
            if outages:
                outages.pop().result()
            if time.monotonic() - last_poll_time >= poll_timeout:
                with suppress(Unavailable):  # The coordinator is restarting, and the searches survive that.
                    status = await service.astatus()
                last_poll_time = time.monotonic()
    finally:
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
