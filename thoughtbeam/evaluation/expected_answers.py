"""Turns the value of an answer column into the short text that replies are graded against."""

import re
from datetime import date, time
from decimal import Decimal
from typing import Any

import numpy as np

from thoughtbeam import answers
from thoughtbeam.errors import InvalidInput
from thoughtbeam.evaluation.columns import parse_literal
from thoughtbeam.evaluation.tables import Header

_MAX_ANSWER_LENGTH = 300
_MAX_WORD_COUNT = 4
# In inspect and OpenAI's evals, a list in these columns holds alternatives, not the parts of one answer.
_ALTERNATIVES_COLUMNS = ("target", "ideal", "answers")
_BOX_START = re.compile(r"(?=\\(?:boxed|fbox)(?![a-zA-Z]))")
_ANSWER_STATEMENT = re.compile(r"(?:the )?(?:final |correct )?answer(?: is:?|:) +(.+?)\.?", re.IGNORECASE)
_WORKING = re.compile(
    r"""\b(?:is|are|was|were|equals?|gives|gets?|makes?|has|have|so|thus|therefore|hence)\ [^\d]{0,20}\d
    | \ (?:is|are|was|were)\ .*\.$
    | ^[\d\s$().,]+(?:(?:[-+*/\u00d7\u00f7]|\ x\ |\\times|\\cdot|\\div)[\s$(]*\d[\d$().,]*\s*?)+=[-\s$]*\d""",
    re.VERBOSE | re.IGNORECASE,
)
_SPREADSHEET_CONVERSION = re.compile(
    r"""\d{1,2}[-.\ ][A-Z][a-z]{2}(?:[-.\ ]\d{2,4})? | [A-Z][a-z]{2}-\d\d  # a fraction, as a date
    | (?:\d\d?([/.-])\d\d?\1(?:\d\d){1,2} | \d{4}([/.-])\d\d?\2\d\d?) (?:[\ T]\d\d?:\d\d.*)?
    | \d\d:\d\d:00  # a ratio, as a time
    | -?\d(?:\.\d+)?E\+(?:1[1-9]|[2-9]\d)  # a long number, rounded
    | \(\d+(?:\.\d+)?\) | [\d.,]+-  # a negative number, in an accounting format
    | \#[A-Z/0]+[!?]? | (?i:nan)  # an error value""",
    re.VERBOSE,
)


class UngradableAnswer(InvalidInput):
    """A row's prompt can be sent, but its answer cannot be compared with a reply."""


def grade_answer(answer: str | None, expected: str | None) -> bool | None:
    """Return whether `answer` equals `expected`, or None if there is no expected answer."""
    return None if expected is None else answer is not None and answers.same(answer, expected)


def parse_expected_answer(column: str, value: Any, header: Header) -> str:
    """Return the final answer in `value`, the cell of `column`, or raise `UngradableAnswer`."""
    if header.is_spreadsheet and str(value).startswith(("['", '["')):  # Unlike "[2, 3]", not an interval.
        value = parse_literal(value)
    if not isinstance(value, list):
        return _parse_single_answer(value, header)
    items = [_parse_single_answer(item, header) for item in value]
    if not items:
        raise UngradableAnswer("its answer is an empty list")
    if _are_all_same(items):
        return items[0]
    if column in _ALTERNATIVES_COLUMNS:
        raise UngradableAnswer(
            f"its answer lists different alternatives: choose one, as with --answer-column {column}.0"
        )
    return ", ".join(items)


def convert_to_letter(expected: str, prompt: str | list[Any]) -> str:
    """If `prompt` itself lists choices, return the letter of `expected`, as the service does for a reply."""
    if isinstance(prompt, list):
        prompt = prompt[-1]["content"] if isinstance(prompt[-1], dict) else ""
    choices = answers.find_choices(str(prompt))
    letter = answers.extract(f"\\boxed{{{expected}}}", choices) if choices else None
    return letter if letter and not answers.same(letter, expected) else expected


def format_scalar(value: Any) -> str:
    """Return a text or a number as text, without the noise of binary floating point."""
    if isinstance(value, date | time):
        raise UngradableAnswer(f"its answer is stored as the date or time {value}: store it as text")
    if not isinstance(value, str | int | float | Decimal):
        raise UngradableAnswer("its answer must be text, a number or a list of them")
    text = str(value).strip()
    is_saved_float = re.fullmatch(r"-?\d+\.\d{9,}", text) and repr(float(text)) == text
    if not (isinstance(value, float) or is_saved_float):
        return text
    number = float(text)
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if not number.is_integer() and _count_digits(rounded := f"{number:.15g}") <= 12:
        text = rounded
    elif float(single) == number and _count_digits(str(single)) <= 6 and _count_digits(text) >= 15:
        text = str(single)
    return f"{Decimal(text).normalize():f}"


def _count_digits(number: str) -> int:
    return len(Decimal(number).normalize().as_tuple().digits)


def _are_all_same(items: list[str]) -> bool:
    return all(item == items[0] or answers.same(item, items[0]) for item in items)


def _parse_single_answer(value: Any, header: Header) -> str:
    text = format_scalar(value).rpartition("####")[2].strip()
    if text.casefold() == "n/a":
        raise UngradableAnswer(f"its answer is '{text}'")
    if header.is_spreadsheet:
        text = _check_spreadsheet_answer(text, header.separator)
    if boxes := _BOX_START.split(text)[1:]:
        return _read_boxes(text, boxes)
    if len(text) <= _MAX_ANSWER_LENGTH and (statement := _ANSWER_STATEMENT.fullmatch(text)):
        text = statement[1]
    if (
        not 0 < len(text) <= _MAX_ANSWER_LENGTH
        or "\n" in text
        or len(re.findall(r"(?<!\\)\b[a-z]{3,} ", text)) > _MAX_WORD_COUNT
        or _WORKING.search(text)
    ):
        raise UngradableAnswer(
            "its answer is a sentence or a worked solution, with no final part in \\boxed{} or after ####"
        )
    return text


def _read_boxes(solution: str, boxes: list[str]) -> str:
    """Return the answer of `solution`. Each of `boxes` runs from one `\\boxed` to the next."""
    items = [answers.extract(box) or "" for box in boxes]
    if not all(items):
        raise UngradableAnswer("its answer has a \\boxed{} that is empty, unclosed or too long")
    if _are_all_same(items):
        return items[-1]
    if (joined := answers.extract(solution)) in (None, items[-1]):
        raise UngradableAnswer("its answer has several different \\boxed{} parts that do not form one list")
    return str(joined)


def _check_spreadsheet_answer(text: str, separator: str | None) -> str:
    if _SPREADSHEET_CONVERSION.fullmatch(text):
        raise UngradableAnswer(
            f"a spreadsheet seems to have turned its answer into '{text}': format the column as text, "
            "or pass --answer-format text if the value is right"
        )
    if separator == ";" and re.fullmatch(r"-?[\d.\s']+,\d+(E[+-]\d+)?", text):
        raise UngradableAnswer(
            f"its answer '{text}' may have a decimal comma: use a point, and no thousands separator"
        )
    return f"{Decimal(text):f}" if re.fullmatch(r"-?\d(\.\d+)?E[+-]\d\d", text) else text
