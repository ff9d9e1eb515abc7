"""Matches an answer against the choices of a multiple-choice question."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from thoughtbeam.answers.equality import LABELLED_CHOICE, LIST_SEPARATOR, same
from thoughtbeam.answers.normalization import MAX_ANSWER_LENGTH, normalize_notation, unwrap_text

SPECIES_NAME = re.compile(r"[A-Z]\. [a-z]+(?:i|[aiue]s|um|ae?|ans|ile|er)\.?")
"""Matches an abbreviated name such as "E. coli", whose initial is not a choice's letter."""
TRAILING_LABEL = re.compile(r"(.*[^a-zA-Z ]|.*[a-z]{2}) ?\((?:(?i:option|choice) )?([A-J])\)\.?")
"""Matches a choice's text that is followed by its letter, as in "15 (B)"."""


def match_choice(answer: str, choices: Sequence[str]) -> str | None:
    """Return the letter of the choice that the normalized `answer` gives by its letter, its text or both.

    Returns None if the letter and the text contradict each other or the letter is not offered, and
    `answer` itself if it matches no choice. May block on SymPy, to compare formulas.
    """
    offered = set(ascii_uppercase[: len(choices)])
    if answer in offered:
        return answer
    labelled = LABELLED_CHOICE.fullmatch(answer)
    if labelled and not (SPECIES_NAME.fullmatch(answer) and not find_matching_letters(answer[3:], choices)):
        return _check_label(next(filter(None, labelled.groups())).upper(), labelled[5], choices)
    if len(matching_letters := find_matching_letters(answer, choices)) == 1:
        return matching_letters[0]
    items = [item.strip(" ()").upper() for item in re.split(LIST_SEPARATOR, answer)]
    if all(len(item) == 1 and item in ascii_uppercase for item in items):
        is_undecided = " or " in answer
        return ",".join(sorted(set(items))) if offered.issuperset(items) and not is_undecided else None
    if trailing := TRAILING_LABEL.fullmatch(answer):
        return _check_label(trailing[2], trailing[1].strip(), choices)
    return answer


def _check_label(letter: str, text: str | None, choices: Sequence[str]) -> str | None:
    """Return `letter`, unless it is not offered or `text` is the text of another choice."""
    text_letters = find_matching_letters(text, choices) if text else []
    is_offered = letter in ascii_uppercase[: len(choices)]
    return letter if is_offered and (letter in text_letters or not text_letters) else None


def find_matching_letters(answer: str, choices: Sequence[str]) -> list[str]:
    """Return the letters of the choices that equal `answer`, by the strictest comparison that finds any."""
    spelling = _normalize_spelling(answer)
    lettered = dict(zip(ascii_uppercase, choices, strict=False))
    spellings = {letter: _normalize_spelling(text) for letter, text in lettered.items()}
    # A list's order may be what the question asks, and `same` ignores it.
    is_comparable = "," not in spelling or spelling[0] in "([\\"
    return (
        [letter for letter, text in spellings.items() if text == spelling]
        or [
            letter for letter, text in spellings.items() if len(text) > 3 and text.lower() == spelling.lower()
        ]
        or [letter for letter, text in lettered.items() if is_comparable and same(answer, text)]
    )


def _normalize_spelling(text: str) -> str:
    if len(text) > MAX_ANSWER_LENGTH:
        return text
    return re.sub(
        r"^(?:[Tt]he|[Aa]n?) (?=[a-zA-Z]{2})(?!and |or )|(?<=,) ", "", unwrap_text(normalize_notation(text))
    )
