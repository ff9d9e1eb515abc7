"""Grades the traces of a result with a verifier, in place of an expected answer."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from thoughtbeam.errors import InvalidInput
from thoughtbeam.schema.results import Result
from thoughtbeam.verifiers.pool import Verifier


class Verification(NamedTuple):
    """How a run uses verifiers. Its questions keep their rows."""

    grader: Verifier | None = None
    grader_columns: Sequence[str] = ()
    """The columns that hold a grader's tests, besides the answer and the built-in layouts' private tests."""
    is_graded: bool = False
    """The run measures accuracy, so what grades it is withheld from the search's verifier."""
    labels_traces: bool = False
    """The verdicts of the search's verifier stand in for missing expected answers."""

    @property
    def replaces_answers(self) -> bool:
        return self.grader is not None or self.labels_traces


async def find_correct_traces(grader: Verifier, row: Mapping[str, Any], result: Result) -> list[int]:
    """Return the ids of the completed traces that pass. `result` must have been requested with `texts`."""
    replies = {
        trace.id: trace.reply for trace in result.traces if trace.status == "completed" and trace.reply
    }
    distinct_replies = list(set(replies.values()))
    verdicts = await asyncio.gather(*(grader.verify_trace(row, reply) for reply in distinct_replies))
    grader.check_errors([verdict.error for verdict in verdicts])
    if any(verdict.passed is None for verdict in verdicts):
        raise InvalidInput(f"the grader '{grader.name}' must pass or fail each trace, by returning a boolean")
    passed_replies = {
        reply for reply, verdict in zip(distinct_replies, verdicts, strict=True) if verdict.passed
    }
    return [trace_id for trace_id, reply in replies.items() if reply in passed_replies]
