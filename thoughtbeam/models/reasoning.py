"""Locates the thinking and the reply in a trace's text, given the delimiters of a reasoning format."""

import re
from functools import cache
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
AUTO, NONE = "auto", "none"
"""The values of the setting `reasoning_format` that do not name a parser."""

_HARMONY_MESSAGE_START = "<|start|>assistant"

# Reasoning may hold tentative answers and quote the instruction, so only a final answer ends it.
_FINAL_ANSWER = re.compile(r"\*\*Final Answer\b")
_ANSWER_START = re.compile(
    r"\\boxed\b|<answer>|\banswer\**\s?(is\b|:)|^#### *-?\d", re.IGNORECASE | re.MULTILINE
)
# Every match of the two patterns above contains one of these, which are much faster to search for.
_KEYWORDS = "\\boxed", "answer", "####"


class ReasoningFormat(NamedTuple):
    """The delimiters of a model's thinking. The format `NONE` has none."""

    name: str
    opening: str = ""
    closing: str = ""
    label: str = ""
    """A word that follows `opening` and is not part of the thinking."""
    header_end: str = ""
    """Set if the output is a series of messages, each a header, this string, a body and `closing`."""
    reply_header: str = ""
    """The part of a header that marks its message as the reply."""

    def build_transition(self) -> str:
        """Return the text between the last word of the thinking and the first of the reply."""
        if self.header_end:
            return f"{self.closing}{_HARMONY_MESSAGE_START}{self.reply_header}{self.header_end}"
        return f"\n{self.closing}\n\n"


THINK_TAGS = ReasoningFormat("think_tags", OPEN, CLOSE)
"""The format of text without tokens, and of a model for which no format is detected."""
HARMONY = ReasoningFormat(
    "openai_gptoss",
    opening="<|channel|>analysis<|message|>",
    closing="<|end|>",
    header_end="<|message|>",
    reply_header="<|channel|>final",
)


class ReasoningParts(NamedTuple):
    reasoning: str | None
    reply: str | None
    """None if the thinking never ends."""


class Layout(NamedTuple):
    """Character positions in a trace's text."""

    reasoning_spans: list[slice]
    reply_start: int | None
    """None if the thinking never ends."""

    def select_parts(self, text: str) -> ReasoningParts:
        blocks = [text[span].strip() for span in self.reasoning_spans]
        reply = None if self.reply_start is None else text[self.reply_start :]
        return ReasoningParts(
            "\n\n".join(blocks) if blocks else None, reply.strip() if reply and self.reply_start else reply
        )


def split(text: str) -> ReasoningParts:
    """Split `text` at its `THINK_TAGS`. The opening tag may have been part of the prompt."""
    return find_layout(text, THINK_TAGS, is_strict=False).select_parts(text)


def find_layout(text: str, reasoning_format: ReasoningFormat, is_strict: bool) -> Layout:
    """With `is_strict`, thinking needs its opening delimiter, and cannot start once the reply has."""
    if reasoning_format.header_end:
        return _find_message_layout(text, reasoning_format)
    opening, closing = reasoning_format.opening, reasoning_format.closing
    spans: list[slice] = []
    reply_start = 0
    if not opening:
        return Layout(spans, reply_start)
    if not is_strict and (close_index := text.find(closing)) >= 0 and opening not in text[:close_index]:
        spans, reply_start = [slice(0, close_index)], close_index + len(closing)
    while match := _compile_opening_pattern(reasoning_format).search(text, reply_start):
        preceding_text = text[reply_start : match.start()]
        if preceding_text.strip():
            if is_strict or preceding_text.count("```") % 2:
                break
            spans.append(slice(reply_start, match.start()))
        close_index = text.find(closing, match.end())
        if close_index < 0:
            return Layout([*spans, slice(match.end(), None)], None)
        spans.append(slice(match.end(), close_index))
        reply_start = close_index + len(closing)
    return Layout(spans, reply_start)


def detect_conclusion(text: str, has_reasoning: bool) -> bool:
    """Return whether a trace begins to state its final answer in `text`."""
    if not any(map(text.lower().__contains__, _KEYWORDS)):
        return False
    return bool((_FINAL_ANSWER if has_reasoning else _ANSWER_START).search(text))


@cache
def _compile_opening_pattern(reasoning_format: ReasoningFormat) -> re.Pattern[str]:
    """A delimiter within a line of text is a mention of it, and opens nothing."""
    opening, closing, label = map(
        re.escape, (reasoning_format.opening, reasoning_format.closing, reasoning_format.label)
    )
    return re.compile(
        rf"(?:\A\s*+{opening}|(?:^|(?<={closing})) ?{opening}(?! [a-z]))(?:{label})?", re.MULTILINE
    )


def _find_message_layout(text: str, reasoning_format: ReasoningFormat) -> Layout:
    """Every message before the reply counts as thinking, so a tool call is never a reply."""
    spans: list[slice] = []
    header_start = 0
    while (header_stop := text.find(reasoning_format.header_end, header_start)) >= 0:
        body_start = header_stop + len(reasoning_format.header_end)
        if reasoning_format.reply_header in text[header_start:header_stop]:
            return Layout(spans, body_start)
        if (header_start := text.find(reasoning_format.closing, body_start)) < 0:
            return Layout([*spans, slice(body_start, None)], None)
        spans.append(slice(body_start, header_start))
    return Layout(spans, None)
