"""Turns the rows of question files into questions, and validates them all before any is asked."""

import itertools
import json
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation import choices, prompts, tables
from thoughtbeam.evaluation.columns import ColumnOptions, RowColumns, normalize_column_path
from thoughtbeam.evaluation.expected_answers import (
    UngradableAnswer,
    convert_to_letter,
    format_scalar,
    parse_expected_answer,
)
from thoughtbeam.evaluation.grading import Verification
from thoughtbeam.evaluation.word_problems import generate_word_problem
from thoughtbeam.schema.options import Query
from thoughtbeam.verifiers.code_tasks import PRIVATE_COLUMNS, build_code_prompt
from thoughtbeam.verifiers.pool import CODE_GRADER

# Each list is in order of precedence.
_ANSWER_COLUMNS = (
    "answer",
    "correct_answer",
    "final_answer",
    "expected_answer",
    "ground_truth",
    "target",
    "reward_model.ground_truth",
    "answer_key",
    "answerkey",
    "ideal",
    "answers",
    "solution",
)
_CHOICE_ANSWER_COLUMNS = (
    *_ANSWER_COLUMNS[:-1],
    *("answer_index", "answer_idx", "answer_letter", "correct_option", "correct_choice", "correct", "label"),
    "cop",
    "solution",
)
_ID_COLUMNS = (
    *("id", "unique_id", "record_id", "task_id"),
    *("question_id", "problem_id", "problem_idx", "custom_id", "qid", "uid", "uuid"),
)
_MAX_LISTED_ROWS, _MAX_PRINTED_ITEMS = 1000, 20


def compute_digest(content: Any) -> int:
    return int.from_bytes(blake2b(json.dumps(content).encode(), digest_size=6).digest())


class Question(NamedTuple):
    position: int
    """The index of its row among the non-empty rows of all sources."""
    id: str
    source: str
    prompt: dict[str, Any]
    """One field of a `Query`: `question`, `messages` or `prompt_token_ids`."""
    expected: str | None
    columns: dict[str, Any]
    """The row's unused columns."""
    row: dict[str, Any] | None = None
    """The whole row, which is kept only for a verifier or a grader."""
    private_columns: frozenset[str] = frozenset()
    """The columns of `row` that are withheld from the search's verifier."""

    @property
    def public_row(self) -> dict[str, Any]:
        return {name: value for name, value in (self.row or {}).items() if name not in self.private_columns}

    @property
    def digest(self) -> int:
        # With no expected answer, the row decides which traces are correct.
        return compute_digest([self.id, self.prompt, self.row if self.expected is None else self.expected])

    def build_record_fields(self) -> dict[str, Any]:
        """Return the fields that identify this question in a line of results."""
        (content,) = self.prompt.values()
        fields = {"position": self.position, "id": self.id, "question": content, "expected": self.expected}
        return fields | {"digest": self.digest, "columns": self.columns}


class Questions:
    """The questions of `sources`. They are read again on each iteration, so only digests stay in memory."""

    def __init__(
        self,
        sources: Sequence[str],
        graded: bool = False,
        limit: int | None = None,
        subset: str | None = None,
        split: str | None = None,
        column_options: ColumnOptions | None = None,
        verification: Verification | None = None,
    ) -> None:
        """With `graded`, a row without a gradable answer is skipped, and a source with none is refused."""
        self.sources = list(sources)
        self.verification = verification
        self._needs_expected = not (verification and verification.replaces_answers)
        self._graded, self._limit = graded and self._needs_expected, limit
        has_dataset = any(map(_is_dataset, sources))
        if (split and not has_dataset) or (subset and not (has_dataset or any(map(_is_workbook, sources)))):
            raise InvalidInput(
                "--subset and --split are for a Hugging Face data set, and none is named "
                "(--subset also chooses a workbook's sheet)"
            )
        options = column_options or ColumnOptions()
        self._readers = [_SourceReader(source, subset, split, options, verification) for source in sources]
        self.digests, self.prompt_digests = array("Q"), array("Q")
        """By position, including skipped rows."""
        self.ungradable_count = 0
        self.ungradable_rows: list[str] = []
        """The location and the cause, for the first `_MAX_LISTED_ROWS`."""
        self.warnings: list[str] = []
        self._skipped_positions: set[int] = set()
        for reader, rows in itertools.groupby(self._read_all(), key=lambda item: item[0]):
            self._index_source(reader, rows)

    def __len__(self) -> int:
        return len(self.digests) - len(self._skipped_positions)

    def __iter__(self) -> Iterator[Question]:
        questions = (question for _, question, _ in self._read_all())
        for digest in self.digests:
            question = next(questions, None)
            if question is None or question.digest != digest:
                raise InvalidInput(f"{' or '.join(self.sources)} was changed while it was being read")
            if self.includes(question.position):
                yield question

    def includes(self, position: int) -> bool:
        """Return whether the row at `position` is asked."""
        return position < len(self.digests) and position not in self._skipped_positions

    def _read_all(self) -> Iterator[tuple["_SourceReader", Question, str | None]]:
        rows = ((reader, row) for reader in self._readers for row in reader.read_rows())
        for position, (reader, row) in enumerate(itertools.islice(rows, self._limit)):
            yield reader, *reader.build_question(position, row)

    def _index_source(
        self, reader: "_SourceReader", rows: Iterator[tuple[Any, Question, str | None]]
    ) -> None:
        unused_columns: dict[str, None] = {}
        causes: list[str] = []
        row_count = ungradable_count = 0
        for _, question, cause in rows:
            self.digests.append(question.digest)
            self.prompt_digests.append(compute_digest(*question.prompt.values()))
            row_count, ungradable_count = row_count + 1, ungradable_count + bool(cause)
            if cause and self._graded:
                self._skipped_positions.add(question.position)
            elif len(unused_columns) < _MAX_LISTED_ROWS:
                unused_columns |= dict.fromkeys(question.columns)
            if cause and len(causes) < _MAX_LISTED_ROWS:
                causes.append(cause)
        needs_answers = self._graded or (reader.options.answer_column and not reader.has_answer_column)
        if needs_answers and ungradable_count == row_count:
            raise InvalidInput(
                causes[0] + f" (none of its {row_count:,} rows can be graded)" * (row_count > 1)
            )
        self.warnings += reader.get_warnings()
        if unused_columns and not self.verification:
            self.warnings.append(
                f"{reader.source}: these columns are not used in the prompt or for grading, and are copied "
                f"to the results: {_join_first_items(list(unused_columns), len(unused_columns), ', ')}"
            )
        if ungradable_count and reader.has_answer_column and self._needs_expected:
            self.ungradable_count += ungradable_count
            self.ungradable_rows += causes[: _MAX_LISTED_ROWS - len(self.ungradable_rows)]
            action = "skipped" if self._graded else "asked without an expected answer"
            self.warnings.append(
                f"{reader.source}: {ungradable_count:,} of {row_count:,} rows cannot be graded, and are "
                f"{action}:\n  " + _join_first_items(causes, ungradable_count, "\n  ")
            )


class _ParsedRow(NamedTuple):
    columns: RowColumns
    question: prompts.PromptSource
    choices: choices.Choices | None
    answer_column: str | None
    answer: Any


class _SourceReader:
    """Reads one file, data set or generator, and keeps what is decided once for all of its rows."""

    def __init__(
        self,
        source: str,
        subset: str | None,
        split: str | None,
        options: ColumnOptions,
        verification: Verification | None,
    ) -> None:
        self._verification = verification
        self.source, self._subset, self._split = source, subset, split
        self._is_generated = source.startswith("word-problems") and not Path(source).suffix
        self.options = ColumnOptions() if self._is_generated else options
        self.has_answer_column = False
        """Whether any row that has been read has an answer, gradable or not."""
        self._decisions: dict[str, choices.FormatDecision] = {}

    def get_warnings(self) -> list[str]:
        return [f"{self.source}: {item.warning}" for item in self._decisions.values() if item.warning]

    def read_rows(self) -> Iterator[tables.Row]:
        if self._is_generated:
            rows = _generate_rows(self.source)
        elif _is_dataset(self.source):
            rows = tables.read_dataset_rows(self.source, self._subset, self._split)
        else:
            paths = list(map(normalize_column_path, self.options.question_columns))
            names = [*paths, *(path.partition(".")[0] for path in paths)] or [
                *prompts.PROMPT_COLUMNS,
                *["question_content"] * bool(self._verification),
            ]
            rows = tables.read_file_rows(Path(self.source), dict.fromkeys(names), self._subset)
        row = None
        for row in (row for row in rows if row.cells):
            yield row
        if row is None:
            raise InvalidInput(f"{self.source} holds no questions")

    def build_question(self, position: int, row: tables.Row) -> tuple[Question, str | None]:
        """Return the row's question and, if it has no expected answer, its location and the cause."""
        try:
            if self._verification is None:
                return self._build_plain_question(position, row)
            return self._build_verified_question(position, row, self._verification)
        except InvalidInput as error:
            is_located = str(error).startswith(f"{self.source}, ")
            raise InvalidInput(str(error) if is_located else f"{row.location}: {error}") from None

    def _build_verified_question(
        self, position: int, row: tables.Row, verification: Verification
    ) -> tuple[Question, str | None]:
        """A programming task gets its own prompt. Its private tests, which are large, are not copied."""
        cells = RowColumns(row, ()).export_unused()
        private_names = {*PRIVATE_COLUMNS, *map(tables.normalize_column_name, verification.grader_columns)}
        if missing_names := private_names - PRIVATE_COLUMNS - row.header.spellings.keys():
            raise InvalidInput(f"it has no column '{min(missing_names)}', which --grader-column names")
        if not self.options.question_columns and (text := build_code_prompt(row.cells)):
            columns = RowColumns(row, ())
            question_id = _take_id(columns) or str(position + 1)
            for name in ("prompt", "question_content", "private_test_cases"):
                columns.unused.pop(name, None)
            prompt = {"messages": [{"role": "user", "content": text}]}
            Query.parse(prompt)
            question = Question(position, question_id, self.source, prompt, None, columns.export_unused())
            cause: str | None = f"{row.location}: it is a programming task: pass --grader {CODE_GRADER}"
            cells = {name: cells[row.header.spellings[name]] for name in row.cells}
        else:
            question, cause = self._build_plain_question(position, row)
            answer_paths = [*_CHOICE_ANSWER_COLUMNS, normalize_column_path(self.options.answer_column or "")]
            private_names |= {path.partition(".")[0] for path in answer_paths}
        private_columns = frozenset(
            name
            for name in cells
            if verification.is_graded and tables.normalize_column_name(name) in private_names
        )
        return question._replace(row=cells, private_columns=private_columns), cause

    def _build_plain_question(self, position: int, row: tables.Row) -> tuple[Question, str | None]:
        parsed = self._parse_row(row)
        columns, row_choices, expected, cause = parsed.columns, parsed.choices, None, None
        seed_text = str(parsed.question.content)
        if not row_choices and (pair := choices.take_distractors(columns, seed_text, parsed.answer)):
            row_choices, expected = pair
        prompt = prompts.build_prompt(columns, parsed.question, row_choices)
        (prompt_content,) = prompt.values()
        question_id = _take_id(columns) or str(position + 1)
        try:
            expected = expected or self._parse_answer(parsed, prompt_content)
        except UngradableAnswer as error:
            cause = f"{row.location}: {error}"
            if parsed.answer_column:  # Another grader may need it, as for a program.
                columns.set_aside(parsed.answer_column, parsed.answer)
        prompts.check_no_part_is_unused(columns, parsed.question.prefixes)
        prompts.check_no_choices_are_unused(columns, prompt_content, expected or "")
        _check_encodable(question_id, expected or "")
        return Question(position, question_id, self.source, prompt, expected, columns.export_unused()), cause

    def _parse_row(self, row: tables.Row) -> _ParsedRow:
        columns = RowColumns(row, self.options.ignored_columns)
        answer_column = answer = None
        if path := self.options.answer_column:  # It is taken first, so that it cannot enter the prompt.
            answer_column = columns.find_first([normalize_column_path(path)])
            answer = answer_column and columns.take(answer_column)
        question = prompts.take_question(columns, self.options)
        row_choices = choices.take_choices(columns, question.prefixes)
        if not path:
            answer_column = columns.find_first(_CHOICE_ANSWER_COLUMNS if row_choices else _ANSWER_COLUMNS)
            answer = answer_column and columns.take(answer_column)
        self.has_answer_column |= answer_column is not None
        return _ParsedRow(columns, question, row_choices, answer_column, answer)

    def _parse_answer(self, parsed: _ParsedRow, prompt: str | list[Any]) -> str:
        if (name := parsed.answer_column) is None:
            names = self.options.answer_column or ", ".join(_ANSWER_COLUMNS)
            raise UngradableAnswer(f"it has no answer in {names}: name its column with --answer-column")
        if parsed.choices:
            decision = self._decide_format(name, parsed.columns.describe(name))
            return decision.select_letter(parsed.choices.match_answer(name, parsed.answer))
        if self.options.answer_format == "text":
            return convert_to_letter(format_scalar(parsed.answer), prompt)
        return convert_to_letter(parse_expected_answer(name, parsed.answer, parsed.columns.header), prompt)

    def _decide_format(self, column: str, description: str) -> choices.FormatDecision:
        if self.options.answer_format:
            return choices.FormatDecision([self.options.answer_format])
        if column not in self._decisions:
            self._decisions[column] = choices.decide_answer_format(description, self._match_answers(column))
        return self._decisions[column]

    def _match_answers(self, column: str) -> Iterator[choices.ChoiceAnswer]:
        """Read the whole source, so that the decision does not depend on `--limit`.

        Invalid rows are passed over: they are reported when, and if, they are read as questions.
        """
        with suppress(InvalidInput):
            for row in self.read_rows():
                with suppress(InvalidInput):
                    parsed = self._parse_row(row)
                    if parsed.choices and parsed.answer_column == column:
                        indices = parsed.choices.match_answer(column, parsed.answer)
                        yield choices.ChoiceAnswer(row.location, indices, parsed.choices.first_index)


def _take_id(columns: RowColumns) -> str | None:
    if (name := columns.find_first(_ID_COLUMNS)) is None:
        return None
    value = columns.unused.pop(name)
    # pandas stores an integer column as floats if one of its cells is empty.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _check_encodable(*texts: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise InvalidInput("its id or answer has an unpaired surrogate, which is not valid Unicode") from None


def _join_first_items(items: list[str], total_count: int, separator: str) -> str:
    omitted_count = total_count - _MAX_PRINTED_ITEMS
    return separator.join(
        [*items[:_MAX_PRINTED_ITEMS], *[f"and {omitted_count:,} more"] * (omitted_count > 0)]
    )


def _is_workbook(source: str) -> bool:
    return Path(source).suffix.lower() == ".xlsx"


def _is_dataset(source: str) -> bool:
    """Return whether `source` is a directory or a hub name. A mistyped path must not be sent to the hub."""
    path = Path(source)
    is_file_name = re.fullmatch(r"\.[a-zA-Z]+", path.suffix) or path.parent.exists()
    return path.is_dir() or bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not is_file_name)


def _generate_rows(source: str) -> Iterator[tables.Row]:
    if not (match := re.fullmatch(r"word-problems:(\d{1,7})(?::(\d{1,18}))?", source)):
        raise InvalidInput(f"write '{source}' as word-problems:COUNT or word-problems:COUNT:SEED")
    problems = (generate_word_problem(int(match[2] or 0), index) for index in range(int(match[1])))
    return (tables.convert_object(source, {"question": text, "answer": answer}) for text, answer in problems)
