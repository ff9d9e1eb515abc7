"""A JSONL file of results that survives a kill, and records which questions are still unanswered."""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, TypeAdapter, ValidationError

from thoughtbeam.errors import InvalidInput, format_validation_error
from thoughtbeam.evaluation.expected_answers import convert_to_letter, grade_answer
from thoughtbeam.evaluation.outputs import replace_atomically, translate_write_errors
from thoughtbeam.evaluation.questions import Question, Questions, compute_digest
from thoughtbeam.schema.base import StrictModel
from thoughtbeam.schema.error_response import ErrorResponse
from thoughtbeam.schema.options import Options
from thoughtbeam.schema.results import Result, TraceRecord
from thoughtbeam.schema.status import Status


class QuestionFields(StrictModel):
    """The fields that a line has in addition to those of its result or error."""

    position: int = Field(ge=0)
    id: str
    question: str | list[Any]
    """The prompt: text, messages or token ids."""
    expected: str | None
    digest: int
    columns: dict[str, Any] | None = None
    """The row's columns that are not its prompt, answer or id. Null in lines written by release 0.1.0."""
    elapsed: float
    """Seconds since the previous line, so that their sum is the duration of the run."""
    options: dict[str, Any]
    """The options that the user set, and the run's seed."""
    service: dict[str, str]


class ResultRecord(Result, QuestionFields):
    question: str | list[Any]  # type: ignore[assignment]
    correct: bool | None
    correct_traces: list[int] | None = None
    """The ids of the traces that passed the grader, or null if the run had none."""

    def grade_trace(self, trace: TraceRecord) -> bool | None:
        """Grade by the grader, else by the expected answer, else by the verifier. None if there is none."""
        if self.correct_traces is not None:
            return trace.id in self.correct_traces
        return trace.passed if self.expected is None else grade_answer(trace.answer, self.expected)


class ErrorRecord(ErrorResponse, QuestionFields):
    pass


Line = ResultRecord | ErrorRecord
LINE: TypeAdapter[Line] = TypeAdapter(Annotated[Line, Field(discriminator="event")])

# The start of every line, without the values that `_LEADING_VALUES` matches.
_LINE_PREFIX = b'{"position":,"id":"","question":'
_LEADING_VALUES = re.compile(rb'^(\{"position":)\d+(?:(,"id":")(?:\\.?|[^"\\])*+)?')


class Journal:
    """Locks the file at `path`, and raises `InvalidInput` without changing it if it holds anything else."""

    def __init__(
        self, path: Path, questions: Questions, options: Options, accept_changes: bool = False
    ) -> None:
        self.path, self.questions = path, questions
        self.options: dict[str, Any] = options.model_dump(exclude_defaults=True)
        self.service: dict[str, str] = {}
        self.answered = self.failed = 0
        self.last_error: ErrorRecord | None = None
        self._accept_changes = accept_changes
        self._is_answered = bytearray(len(questions.digests))
        self._last_result: ResultRecord | None = None
        self._obsolete_ranges: list[range] = []  # The bytes of error lines and blank lines.
        self._results_end = 0  # The byte offset after the last result.
        self._stale_positions: set[int] = set()  # Results whose id or expected answer has changed.
        if path.resolve() in (Path(source).resolve() for source in questions.sources):
            raise InvalidInput(f"{path} is a question file of this run: choose another output")
        self._file = _open_locked(path)
        try:
            self._scan_lines()
            if self._last_result:
                # A resumed run keeps its seed and method unless they are given, even if defaults change.
                previous = {"method": self._last_result.method} | self._last_result.options
                inherited = {name: previous[name] for name in ("seed", "method") if name in previous}
                self.options = inherited | self.options
                self._check_unchanged(previous, self.options)
            self.options.setdefault("seed", secrets.randbits(31))
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Line]:
        """Yield the lines that belong to `questions`, in file order."""
        return (line for _, line in self._read_lines() if line and self.questions.includes(line.position))

    def prepare_run(self, status: Status) -> None:
        """Refuse a service that differs from the file's, and remove error lines so that they are retried."""
        self.service = {"model": status.model, "scorer": status.scorer or "", **status.setup}
        if (verification := self.questions.verification) and verification.grader:
            self.service["grader"] = verification.grader.import_path
        if self._last_result:
            self._check_unchanged(self._last_result.service, self.service)
        if self._stale_positions:
            self._regrade_stale_results()
        else:
            self._remove_obsolete_lines()
        self._obsolete_ranges, self._stale_positions = [], set()

    def iterate_unanswered(self) -> Iterator[Question]:
        return (question for question in self.questions if not self._is_answered[question.position])

    def append(self, line: Line) -> None:
        with translate_write_errors(self.path):
            self._append_bytes(_serialize_line(line))
        if isinstance(line, ErrorRecord):
            self.failed, self.last_error = self.failed + 1, line
        else:
            self.answered, self._is_answered[line.position] = self.answered + 1, True
            self._results_end = self._file.tell()

    def _append_bytes(self, content: bytes) -> None:
        end = self._file.seek(0, os.SEEK_END)
        try:
            self._write_all(content)
        except OSError:
            with suppress(OSError):  # Otherwise the next run removes the partial line.
                self._file.truncate(end)
            raise

    def _write_all(self, content: bytes) -> None:
        unwritten = memoryview(content)
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]

    def _remove_obsolete_lines(self) -> None:
        """Edit the file in place, so that resuming needs no free disk space.

        An obsolete line before the last result is overwritten with spaces, including its newline. It becomes
        leading whitespace of the next line, which JSON allows.
        """
        with translate_write_errors(self.path):
            self._file.truncate(self._results_end)
            for byte_range in self._obsolete_ranges:
                if byte_range.stop <= self._results_end:
                    self._file.seek(byte_range.start)
                    self._write_all(b" " * len(byte_range))
            if self._results_end and os.pread(self._file.fileno(), 1, self._results_end - 1) != b"\n":
                self._append_bytes(b"\n")
                self._results_end += 1

    def _regrade_stale_results(self) -> None:
        updates = {
            question.position: question.build_record_fields()
            for question in self.questions
            if question.position in self._stale_positions
        }
        with replace_atomically(self.path) as file:
            for raw_line, line in self._read_lines():
                if not isinstance(line, ResultRecord):
                    continue
                if update := updates.get(line.position):
                    raw_line = _serialize_line(_regrade_result(line, update))
                file.write(raw_line.strip() + b"\n")
            self._results_end = file.tell()
        replaced_file, self._file = self._file, _open_locked(self.path)
        replaced_file.close()

    def _scan_lines(self) -> None:
        offset = 0
        for raw_line, line in self._read_lines():
            start, offset = offset, offset + len(raw_line)
            if not isinstance(line, ResultRecord):
                self._obsolete_ranges.append(range(start, offset))
                continue
            self._last_result, self._results_end = line, offset
            if not self.questions.includes(line.position):
                continue
            if line.digest != self.questions.digests[line.position]:
                self._check_regradable(line)
                self._stale_positions.add(line.position)
            if self._is_answered[line.position]:
                raise InvalidInput(f"{self.path} answers question {line.position + 1} twice")
            self._is_answered[line.position] = True
            self.answered += 1

    def _check_regradable(self, line: ResultRecord) -> None:
        message = f"question {line.position + 1} is not the one answered in {self.path}"
        if compute_digest(line.question) != self.questions.prompt_digests[line.position]:
            raise InvalidInput(
                f"{message}: add new questions only at the end, read the same columns, "
                "or choose another output"
            )
        # Release 0.1.0 read some ids and answers differently, so a difference from it is not the user's.
        if line.columns is not None and not self._accept_changes:
            raise InvalidInput(
                f"{message}: its id or expected answer differs. Restore it, choose another output, "
                "or grade the result again with --accept-changes"
            )

    def _read_lines(self) -> Iterator[tuple[bytes, Line | None]]:
        try:
            yield from read_lines(self.path)
        except InvalidInput as error:
            raise InvalidInput(f"{error}: choose another output") from None

    def _check_unchanged(self, previous: dict[str, Any], current: dict[str, Any]) -> None:
        changes = [
            f"{name} was {previous.get(name, 'not set')} and is {current.get(name, 'not set')}"
            for name in sorted(previous.keys() | current.keys())
            if previous.get(name) != current.get(name)
        ]
        if changes and not self._accept_changes:
            raise InvalidInput(
                f"{self.path} was started with other settings ({'; '.join(changes)}): "
                "restore them, choose another output, or mix the results with --accept-changes"
            )


def read_lines(path: Path) -> Iterator[tuple[bytes, Line | None]]:
    """Yield each line's bytes and record. The record is None for a blank line or an interrupted write."""
    with path.open("rb") as file:
        for line_number, raw_line in enumerate(file, 1):
            try:
                yield raw_line, LINE.validate_json(raw_line) if raw_line.strip() else None
            except ValidationError as error:
                if not _is_interrupted_write(raw_line, error):
                    cause = f" ({format_validation_error(error)[:200]})" if _has_line_prefix(raw_line) else ""
                    raise InvalidInput(f"{path}, line {line_number}, is not a result{cause}") from None
                yield raw_line, None


def _regrade_result(line: ResultRecord, question_fields: dict[str, Any]) -> ResultRecord:
    expected = question_fields["expected"]
    # Release 0.1.0 did not convert replies to letters, so its results keep the choice's text as expected.
    if line.columns is None and line.expected and convert_to_letter(line.expected, line.question) == expected:
        expected = line.expected
    grade = {"expected": expected, "correct": grade_answer(line.answer, expected)}
    return line.model_copy(update=question_fields | (grade if line.correct_traces is None else {}))


def _serialize_line(line: Line) -> bytes:
    # ASCII, because some readers also split lines at Unicode separators such as U+2028.
    return line.model_dump_json(ensure_ascii=True).encode() + b"\n"


def _has_line_prefix(raw_line: bytes) -> bool:
    skeleton = _LEADING_VALUES.sub(rb"\1\2", raw_line.lstrip(b" "))
    return _LINE_PREFIX.startswith(skeleton[: len(_LINE_PREFIX)])


def _is_interrupted_write(raw_line: bytes, error: ValidationError) -> bool:
    """Return whether `raw_line` starts as a journal's lines do, and ends in the middle of its JSON."""
    ends_early = error.errors()[0]["msg"].startswith("Invalid JSON: EOF")
    return ends_early and not raw_line.endswith(b"\n") and _has_line_prefix(raw_line)


def _open_locked(path: Path) -> FileIO:
    """Open `path` unbuffered, so that a failed write is not attempted again when the file closes."""
    try:
        if path.exists() and not path.is_file():
            raise InvalidInput(f"cannot write to {path}: it is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        file = FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+")
    except OSError as error:
        raise InvalidInput(f"cannot write to {path}: {error.strerror}") from None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise InvalidInput(f"another process is writing to {path}") from None
    return file
