"""Reads a row's choices, and decides once for a whole file how its answer column refers to them."""

import itertools
import random
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from string import ascii_uppercase
from typing import Any, NamedTuple

from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation import AnswerFormat
from thoughtbeam.evaluation.columns import RowColumns, parse_literal
from thoughtbeam.evaluation.expected_answers import UngradableAnswer, format_scalar
from thoughtbeam.evaluation.tables import is_empty

_MAX_CHOICES = 10
_LIST_COLUMNS = ("choices", "options", "answer_choices", "answer_options", "endings", "alternatives")
_CHOICE_COLUMN = re.compile(
    r"(|op|(?:option|opt|choice|answer)_?)([a-z])|(|(?:option|opt|choice|ending|sol)_?)(\d\d?)"
)
_LABEL_PREFIX = re.compile(r"\(?(\w{1,2}) ?(?:\)|[.:] )\s*+(?=\S)")
_DISTRACTOR_COLUMN = re.compile(r"(?:(?:incorrect|wrong)_answer|distractor)(?:s|_?\d+)?")
# A column with such a name holds a choice's label or index, never its text.
_LABEL_COLUMN = re.compile(r".*(?:index|idx|letter|key)")
# A format remains a candidate while it fails on at most this many times as many rows as the best one.
_MISMATCH_RATIO = 3
_FORMAT_DESCRIPTIONS: dict[AnswerFormat, str] = {
    "letter": "a letter",
    "text": "a choice's text",
    "index0": "an index from 0",
    "index1": "an index from 1",
}


class Choices(NamedTuple):
    texts: list[str]
    labels: list[str] | None = None
    """The file's own labels, such as ARC's "1" to "4"."""
    first_index: int = 0
    """The number of the first choice column: 1 for `choice1`, `choice2`, …"""

    def format_list(self) -> str:
        lines = (f"({letter}) {text}" for letter, text in zip(ascii_uppercase, self.texts, strict=False))
        return "\n".join([*lines, "", "Give the letter of the right choice."])

    def match_answer(self, column: str, answer: Any) -> dict[AnswerFormat, int]:
        """Return the index of the choice that `answer` refers to, in each format in which it is valid."""
        try:
            text = format_scalar(answer[0] if isinstance(answer, list) and len(answer) == 1 else answer)
        except UngradableAnswer:
            return {}
        indices: dict[AnswerFormat, int] = {}
        for index, (label, choice) in enumerate(
            zip(self.labels or ascii_uppercase, self.texts, strict=False)
        ):
            if text.strip("().: ").upper() == label.upper() or text != choice == _strip_label(text, label):
                indices["letter"] = index
        if not _LABEL_COLUMN.fullmatch(column):
            for normalize in (str, str.casefold, _normalize_number):
                if (texts := list(map(normalize, self.texts))).count(normalize(text)) == 1:
                    indices.setdefault("text", texts.index(normalize(text)))
        if "letter" not in indices and re.fullmatch(r"\d\d?(?:\.0)?", text):
            indices |= {"index0": int(float(text)), "index1": int(float(text)) - 1}
        return {name: index for name, index in indices.items() if 0 <= index < len(self.texts)}


class FormatDecision(NamedTuple):
    """How the values of one file's answer column refer to choices."""

    formats: list[AnswerFormat]
    """The formats that fit the column. They agree on every row."""
    warning: str | None = None

    def select_letter(self, indices: dict[AnswerFormat, int]) -> str:
        """Return the letter for a row whose `Choices.match_answer` returned `indices`."""
        matches = {indices[name] for name in self.formats if name in indices}
        if (
            not matches
            and indices.keys() <= {"letter", "text"}
            and not {"index0", "index1"} & {*self.formats}
        ):
            matches = set(indices.values())
        if len(matches) != 1:
            formats = " or ".join(_FORMAT_DESCRIPTIONS[name] for name in self.formats or _FORMAT_DESCRIPTIONS)
            raise UngradableAnswer(f"its answer is not one of its choices, read as {formats}")
        return ascii_uppercase[matches.pop()]


class ChoiceAnswer(NamedTuple):
    """One row's evidence for `decide_answer_format`."""

    location: str
    indices: dict[AnswerFormat, int]
    first_index: int


def decide_answer_format(column: str, rows: Iterable[ChoiceAnswer]) -> FormatDecision:
    """Choose the formats that fit most of `rows`, and raise `InvalidInput` if they disagree on a row."""
    match_counts: Counter[AnswerFormat] = Counter()
    conflicts: dict[tuple[AnswerFormat, AnswerFormat], ChoiceAnswer] = {}
    row_count = first_index = 0
    for row in rows:
        row_count, first_index = row_count + bool(row.indices), row.first_index
        match_counts.update(row.indices.keys())
        for first, second in itertools.combinations(row.indices, 2):
            if row.indices[first] != row.indices[second]:
                conflicts.setdefault((first, second), row)
    max_mismatches = _MISMATCH_RATIO * (row_count - max(match_counts.values(), default=0))
    formats = [name for name, count in match_counts.items() if row_count - count <= max_mismatches]
    warning = None
    if formats == ["index0", "index1"] and not max_mismatches:
        formats = [formats[first_index]]
        warning = (
            f"the column {column} is read as an index from {first_index}, but an index from "
            f"{1 - first_index} fits every row too: if so meant, pass --answer-format index{1 - first_index}"
        )
    for pair, row in conflicts.items():
        if set(pair) <= set(formats):
            meanings = (
                f"choice {ascii_uppercase[row.indices[name]]} as {_FORMAT_DESCRIPTIONS[name]}"
                for name in formats
                if name in row.indices
            )
            raise InvalidInput(
                f"{row.location}: the column {column} is ambiguous: it means {', or '.join(meanings)}, "
                f"and the other rows do not decide. Pass --answer-format {' or '.join(formats)}"
            )
    return FormatDecision(formats, warning)


def take_choices(columns: RowColumns, prefixes: Iterable[str]) -> Choices | None:
    """Read the choices from one column or from a column each, in the objects whose paths are `prefixes`."""
    choices = None
    for prefix in prefixes:
        if name := columns.find_first(prefix + name for name in _LIST_COLUMNS):
            columns.unused[name] = parse_literal(columns.unused[name])
            choices = _parse_choice_list(columns.take(name), columns.describe(name))
        choices = choices or _take_choice_columns(columns, prefix)
        if choices:
            labels = choices.labels or ascii_uppercase
            texts = [_strip_label(text, label) for text, label in zip(choices.texts, labels, strict=False)]
            is_labelled = all(map(str.__ne__, texts, choices.texts))
            return choices._replace(texts=texts) if is_labelled else choices
    return None


def take_distractors(columns: RowColumns, question: str, answer: Any) -> tuple[Choices, str] | None:
    """Insert `answer` among columns such as GPQA's `Incorrect Answer 1`, and return it as a letter."""
    names = sorted(filter(_DISTRACTOR_COLUMN.fullmatch, columns.unused))
    if not names:
        return None
    if answer is None:
        raise InvalidInput(f"it has the column {columns.describe(names[0])}, but no correct answer")
    values = []
    for name in names:
        value = columns.take(name)
        parsed = parse_literal(value) if name.endswith("s") else None
        values += parsed if isinstance(parsed, list) else [value]
    index = random.Random(question).randint(0, len(values))
    values.insert(index, answer)
    return Choices(_format_texts(values, columns.describe(names[0]))), ascii_uppercase[index]


def _parse_choice_list(value: Any, column: str) -> Choices | None:
    labels = None
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {"text": [item.get("text") for item in value], "label": [item.get("label") for item in value]}
    if isinstance(value, dict) and "text" in value:
        value, labels = value["text"], value.get("label")
    elif isinstance(value, dict) and all(len(str(label)) <= 2 for label in value):
        labels = sorted(value, key=lambda label: str(label).rjust(2))
        value = [value[label] for label in labels]
    if value == []:
        return None
    texts = _format_texts(value, column)
    has_labels = isinstance(labels, list) and len(labels) >= len(texts) and None not in labels
    return Choices(texts, list(map(str, labels or ())) if has_labels else None)


def _take_choice_columns(columns: RowColumns, prefix: str) -> Choices | None:
    for first_index, names in _group_choice_columns(tuple(columns.spellings), prefix):
        # Two columns named `a` and `b` are more often a problem's parameters.
        is_parameter_pair = names == ["a", "b"] and columns.spellings.get("a") == "a"
        if is_parameter_pair or not columns.unused.keys() & names:
            continue
        while names[-1] not in columns.unused:
            names = names[:-1]
        for name in names:
            if name not in columns.unused:
                raise InvalidInput(
                    f"the choice column {columns.describe(name)} is empty or missing, but "
                    f"{columns.describe(names[-1])} is not: fill it, or move the later choices up"
                )
        texts = _format_texts(list(map(columns.take, names)), columns.describe(names[-1]))
        return Choices(texts, first_index=first_index)
    return None


@lru_cache(maxsize=256)
def _group_choice_columns(column_names: tuple[str, ...], prefix: str) -> list[tuple[int, list[str]]]:
    """Return each series such as `a`, `b`, `c` or `choice1`, `choice2`, with its first number."""
    suffixes_by_stem: dict[tuple[str, bool], set[str]] = {}
    for name in column_names:
        if name.startswith(prefix) and (match := _CHOICE_COLUMN.fullmatch(name.removeprefix(prefix))):
            stem, suffix = match.group(1, 2) if match[2] else match.group(3, 4)
            if prefix and name.removeprefix(prefix).isdigit():  # An item of a list, not a numbered column.
                continue
            suffixes_by_stem.setdefault((prefix + stem, suffix.isdigit()), set()).add(suffix)
    series = []
    for (stem, is_numbered), suffixes in suffixes_by_stem.items():
        first_index = int(is_numbered and "0" not in suffixes)
        candidates = map(str, range(first_index, 100)) if is_numbered else "abcdefghijklmnopqrstuvwxyz"
        # A series may skip one name, which is then reported. Further on, `n` or `x` is another column.
        names: list[str] = []
        for suffix, next_suffix in itertools.pairwise(candidates):
            if not {suffix, next_suffix} & suffixes:
                break
            names.append(stem + suffix)
        if sum(name in column_names for name in names) > 1:
            series.append((first_index, names))
    return series


def _format_texts(values: Any, column: str) -> list[str]:
    while isinstance(values, list) and values and is_empty(values[-1]):
        values = values[:-1]
    if not isinstance(values, list) or not 2 <= len(values) <= _MAX_CHOICES:
        raise InvalidInput(
            f"the column {column} must give 2 to {_MAX_CHOICES} choices: "
            'as a list such as ["red", "blue"], or as the columns A, B, C and so on'
        )
    for letter, value in zip(ascii_uppercase, values, strict=False):
        if is_empty(value) or isinstance(value, dict | list):
            raise InvalidInput(f"in the column {column}, choice {letter} is empty or is not text")
    return [str(value).strip() for value in values]


def _strip_label(text: str, label: str) -> str:
    """Remove `label` from the start of a text such as "A) 36" or "(A) 36"."""
    match = _LABEL_PREFIX.match(text)
    return text[match.end() :] if match and match[1].upper() == label.upper() else text


def _normalize_number(text: str) -> str:
    return text.rstrip("0").rstrip(".") if "." in text and re.fullmatch(r"-?\d+\.\d+", text) else text
