"""Stores the hidden states of graded traces: one file per question, beside a journal of the results."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.journal import Journal, ResultRecord
from thoughtbeam.evaluation.outputs import OutputKind
from thoughtbeam.evaluation.questions import Question
from thoughtbeam.schema.results import Result

_FIELDS = ("trace", "end", "confidence", "hidden")
_FEATURE_FILE = OutputKind("feature file", lambda path: _map_file(path).dtype.names == _FIELDS)


class Example(NamedTuple):
    """One graded trace, and the rows of the file at `path` that hold its states."""

    question_position: int
    trace_id: int
    is_correct: bool
    is_completed: bool
    token_count: int
    path: Path
    rows: slice

    @property
    def state_count(self) -> int:
        return self.rows.stop - self.rows.start

    def load_states(self) -> np.ndarray:
        """Return each `hidden` state, with its thought's `end` in tokens and mean token `confidence`."""
        return np.array(_map_file(self.path)[self.rows])


def check_features_replaceable(directory: Path, question_count: int) -> None:
    """Raise `InvalidInput` if `store_features` would have to replace a file of another kind."""
    for position in range(question_count):
        _FEATURE_FILE.check_replaceable(_get_path(directory, position))


def store_features(directory: Path, question: Question, result: Result) -> Result:
    """Write the states of a search scored by token confidence, and return `result` without its detail."""
    rows = []
    for trace in result.traces:
        end = 0
        for thought in trace.thoughts or ():
            end += thought.tokens
            for state in thought.hidden or ():
                rows.append((trace.id, end, thought.score, np.frombuffer(state, np.float16)))
    hidden_size = len(rows[0][3]) if rows else 0
    dtype = list(zip(_FIELDS, ("i4", "i4", "f4", ("f2", (hidden_size,))), strict=True))
    content = io.BytesIO()
    np.save(content, np.array(rows, dtype))
    _FEATURE_FILE.write(_get_path(directory, question.position), content.getvalue())
    detail = dict.fromkeys(("text", "reasoning", "reply", "thoughts", "token_ids", "logprobs", "confidences"))
    traces = [trace.model_copy(update=detail) for trace in result.traces]
    return result.model_copy(update={"traces": traces, "prompt_token_ids": None})


def read_examples(journal: Journal) -> Iterator[Example]:
    """Yield the traces in `journal` that have at least one stored state."""
    for line in journal:
        if not isinstance(line, ResultRecord):
            continue
        path = _get_path(journal.path.parent, line.position)
        try:
            starts = np.searchsorted(_map_file(path)["trace"], range(len(line.traces) + 1))
        except (OSError, ValueError):
            raise InvalidInput(
                f"{path} is missing or damaged: delete its directory to sample again"
            ) from None
        for trace in line.traces:
            rows = slice(*starts[trace.id : trace.id + 2].tolist())
            if rows.stop > rows.start:
                is_correct = bool(line.grade_trace(trace))
                yield Example(
                    line.position, trace.id, is_correct, trace.status == "completed", trace.tokens, path, rows
                )


def _map_file(path: Path) -> np.ndarray:
    return np.lib.format.open_memmap(path, "r")


def _get_path(directory: Path, position: int) -> Path:
    return directory / f"{position}.npy"
