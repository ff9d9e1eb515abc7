"""Decodes the traces of one prompt, and recognises the delimiters of their thinking by token."""

from collections.abc import Sequence
from typing import NamedTuple

from thoughtbeam.models.reasoning import (
    AUTO,
    NONE,
    THINK_TAGS,
    Layout,
    ReasoningFormat,
    ReasoningParts,
    detect_conclusion,
    find_layout,
)
from thoughtbeam.models.tokenizer import ChatTokenizer
from thoughtbeam.protos import engine_pb2 as pb

MAX_DELIMITER_TOKENS = 32
"""An upper bound on the tokens of a delimiter and the whitespace around it."""

_BLANK = "\ud800"  # Decoding never produces a lone surrogate.


class DecodedText(NamedTuple):
    """Three strings of equal length, so that a position in one is valid in the others."""

    text: str
    markup: str
    """`text`, blanked where ordinary tokens spell out a delimiter's control token."""
    content: str
    """`text`, with its special tokens blanked."""


class TraceText(NamedTuple):
    text: str
    """The model's output, with its delimiters."""
    parts: ReasoningParts
    has_stop_string: bool


def get_reasoning_format(engine: pb.EngineInfo) -> ReasoningFormat:
    """Many fine-tuned models write think tags that neither their template nor their vocabulary declares."""
    if not engine.HasField("reasoning_format"):
        return THINK_TAGS
    return ReasoningFormat(*(getattr(engine.reasoning_format, name) for name in ReasoningFormat._fields))


class TraceReader:
    """A delimiter that has no control token, like Olmo 3's, is recognised by its text and position."""

    def __init__(
        self, tokenizer: ChatTokenizer, reasoning_format: ReasoningFormat, prompt: Sequence[int]
    ) -> None:
        self._tokenizer, self._format = tokenizer, reasoning_format
        opening, closing = reasoning_format.opening, reasoning_format.closing
        self._delimiter_tokens = tokenizer.find_added_tokens(opening + closing)
        self._control_token_ids = tokenizer.special_token_ids.union(self._delimiter_tokens)
        self._prefix = ""
        self._is_thinking_off = False
        prompt_end = self.decode(prompt[-MAX_DELIMITER_TOKENS:]).markup.rstrip()
        if opening and prompt_end.endswith((opening, opening + reasoning_format.label)):
            self._prefix = prompt_end[prompt_end.rindex(opening) :] + "\n"
        elif not reasoning_format.header_end:
            self._is_thinking_off = prompt_end.endswith(closing)
        elif prompt_end.endswith(reasoning_format.reply_header + reasoning_format.header_end):
            self._format, self._is_thinking_off = ReasoningFormat(NONE), True

    def expects_thinking(self, format_setting: str) -> bool:
        """Return whether traces are likely to think. `format_setting` is the setting `reasoning_format`."""
        if self._is_thinking_off:
            return False
        template, delimiters = self._tokenizer.chat_template, (self._format.opening, self._format.closing)
        return format_setting != AUTO or bool(self._prefix) or any(text in template for text in delimiters)

    def read_trace(self, tokens: Sequence[int], stops: Sequence[str] = ()) -> TraceText:
        """Decode a trace's whole output, up to the first of `stops` in its reply."""
        text, markup, content = (self._prefix + string for string in self.decode(tokens))
        is_strict = self._is_thinking_off or not self._delimiter_tokens
        layout = find_layout(markup, self._format, is_strict)
        is_opening_incomplete = self._format.opening.startswith(markup.lstrip() or _BLANK)
        stop_index = None if is_opening_incomplete else _find_stop(text, layout, stops)
        parts = (part and part.replace(_BLANK, "") for part in layout.select_parts(content[:stop_index]))
        return TraceText(text[:stop_index], ReasoningParts(*parts), stop_index is not None)

    def decode(self, tokens: Sequence[int]) -> DecodedText:
        indices = [index for index, token in enumerate(tokens) if token in self._control_token_ids]
        pieces = self._tokenizer.decode_around(tokens, indices)
        markup, content = pieces.copy(), pieces.copy()
        for string in self._delimiter_tokens.values():
            markup[::2] = [piece.replace(string, _BLANK * len(string)) for piece in markup[::2]]
        content[1::2] = [
            _BLANK * len(piece) if tokens[index] in self._tokenizer.special_token_ids else piece
            for index, piece in zip(indices, pieces[1::2], strict=True)
        ]
        return DecodedText("".join(pieces), "".join(markup), "".join(content))

    def may_start_reply(self, decoded: DecodedText) -> bool:
        """Return whether `decoded`, a part of a trace, has the delimiter that precedes a reply."""
        return (self._format.header_end or self._format.closing) in decoded.markup

    def is_thinking(self, tokens: Sequence[int]) -> bool:
        """Return whether the output `tokens` end inside the thinking."""
        return self.read_trace(tokens).parts.reply is None

    def encode_reply_start(self, text: str, is_thinking: bool) -> list[int]:
        """Return the tokens that end a trace's thinking, or else its paragraph, and continue with `text`."""
        separator = self._format.build_transition() if is_thinking else "\n\n"
        return self._tokenizer.encode_trusted_text(separator + text)

    def starts_with_thinking(self, tokens: Sequence[int]) -> bool:
        """Return whether the prompt, or the start of the output `tokens`, opens the thinking."""
        return (
            bool(self._prefix) or self.read_trace(tokens[:MAX_DELIMITER_TOKENS]).parts.reasoning is not None
        )

    def detect_conclusion(self, tokens: Sequence[int], has_reasoning: bool) -> bool:
        """Return whether a trace leaves its thinking, or begins to state an answer, in `tokens`."""
        text, closing = self._tokenizer.decode_approximately(tokens), self._format.closing
        if closing and closing in text and closing in self.decode(tokens).markup:
            return True
        return detect_conclusion(text, has_reasoning)


def _find_stop(text: str, layout: Layout, stops: Sequence[str]) -> int | None:
    if (start := layout.reply_start) is None:
        return None
    if start:
        start = len(text) - len(text[start:].lstrip())
    return min((index for stop in stops if (index := text.find(stop, start)) >= 0), default=None)
