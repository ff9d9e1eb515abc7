"""Reads the answers that a reply marks explicitly, in `\\boxed{}` or in answer tags."""

import re
from collections import deque
from typing import NamedTuple

from thoughtbeam.answers.equality import try_compute_key
from thoughtbeam.answers.normalization import MAX_ANSWER_LENGTH

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s{0,3}")
EMPTY_MARKER = re.compile(rf"{_BOX.pattern}\{{\s{{0,3}}\}}|<answer>[\s.]{{0,5}}</answer>")
"""Matches a marker that a model copies from its instruction."""

_OPENING_TAG = re.compile(r"<(?:final[_ ]?)?answer>|<\|begin_of_box\|>|\[ANSWER\]", re.IGNORECASE)
_CLOSING_TAG = re.compile(r"</(?:final[_ ]?)?answer>|<\|end_of_box\|>|\[/ANSWER\]", re.IGNORECASE)
_MAX_BOX_COUNT = 16
_MAX_GAP_LENGTH = 60
_DELIMITERS = re.compile(r"\$|\\[()\[\],; ]|\\q?quad|\\text|(?<![_^])\{(?=[^{}]*\})|\*\*")
_LIST_GAP = re.compile(
    r"[^.!?\n]*(?:[,;]|\band\b|\bor\b)[^.!?\n]*"  # Within one sentence.
    r"|[\s,;}]*(?:and|or|,)[\s}]*(?:\S+ ?= ?)?"  # Between displayed formulas.
    r"|\.?\s*\(?[b-h]\)[^\n]*"  # Before the next part of a problem.
)
_CORRECTION = re.compile(
    r"(?i)\b(?:rather|wait|actually|instead|sorry|no|not|but|so|thus|hence|therefore|then|finally"
    r"|which|giv\w+|get|answer|option|choice|mean|equivalently|approximately|about|simplif\w+|correct\w*|total)\b"
)
_ASSIGNED_NAME = re.compile(r"(?<![\w\\+\-*/^])(\\?[a-zA-Z]+(?:_\{?\w+\}?)?) ?= ?\$?$")


class MarkedAnswer(NamedTuple):
    content: str | None
    """None if the marker is not closed, or its content exceeds `MAX_ANSWER_LENGTH`."""
    start: int
    end: int


def find_boxed_answer(text: str) -> MarkedAnswer | None:
    """Return the last box, joined with the boxes before it if they form one list, as two roots do."""
    boxes = [_read_box(text, match) for match in deque(_BOX.finditer(text), _MAX_BOX_COUNT)]
    if not boxes:
        return None
    listed = [boxes.pop()]
    while boxes and boxes[-1].content and _is_list_gap(text[boxes[-1].end : listed[0].start]):
        listed.insert(0, boxes.pop())
    if len(listed) == 1 or listed[-1].content is None:
        return listed[-1]
    is_letter = [bool(re.fullmatch(r"(?:\\\w+\{)?\(?[A-J]\)?\}?", str(box.content))) for box in listed]
    if is_letter in ([True, False], [False, True]):  # A choice's letter and its value.
        letter, value = (str(box.content) for box in (listed if is_letter[0] else listed[::-1]))
        return MarkedAnswer(f"({re.findall('[A-J]', letter)[-1]}) {value}", listed[0].start, listed[-1].end)
    items = {}
    for box in listed:
        name = _ASSIGNED_NAME.search(text[max(0, box.start - _MAX_GAP_LENGTH) : box.start])
        item = f"{name[1]}={box.content}" if name else str(box.content)
        items[try_compute_key(item) or item] = item
    is_disjunction = re.search(r"\bor\b", text[listed[-2].end : listed[-1].start])
    content = (" or " if is_disjunction else ", ").join(items.values())
    return MarkedAnswer(
        content if len(content) <= MAX_ANSWER_LENGTH else None, listed[0].start, listed[-1].end
    )


def find_tagged_text(text: str) -> MarkedAnswer | None:
    """Return the text in the last pair of answer tags. A stop string may have removed the closing tag."""
    if not (opening_tags := deque(_OPENING_TAG.finditer(text), 1)):
        return None
    start = opening_tags[0].end()
    if closing_tag := _CLOSING_TAG.search(text, start):
        return MarkedAnswer(text[start : closing_tag.start()].strip(), start, closing_tag.end())
    is_mention = text.startswith(" tag", start) or len(text) - start > MAX_ANSWER_LENGTH
    return None if is_mention else MarkedAnswer(text[start:].strip(), start, len(text))


def _read_box(text: str, command: re.Match[str]) -> MarkedAnswer:
    window = text[command.end() : command.end() + MAX_ANSWER_LENGTH]
    if unbraced := re.match(r"-?\d+(?:[./]\d+)?|[A-J]\b", window):
        return MarkedAnswer(unbraced[0], command.start(), command.end() + unbraced.end())
    depth = 0
    for token in re.finditer(r"\\.|[{}]", window if window.startswith("{") else ""):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return MarkedAnswer(window[1 : token.start()], command.start(), command.end() + token.end())
    return MarkedAnswer(None, command.start(), len(text))


def _is_list_gap(gap: str) -> bool:
    if len(gap) > _MAX_GAP_LENGTH or _CORRECTION.search(gap):
        return False
    return bool(_LIST_GAP.fullmatch(_DELIMITERS.sub(" ", gap)))
