"""Converts between a model's text and its tokens."""

import re
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from thoughtbeam.errors import StartupError
from thoughtbeam.models.prompts import InstructionRole, PromptEncoder

INSTRUCTION = "Please reason step by step, and put your final answer within \\boxed{}."

_REPLACEMENT_CHARACTER = "\ufffd"  # What an incomplete UTF-8 sequence decodes to.
_MAX_CARRIED_TOKENS = 16  # A longer run with no character boundary is treated as invalid UTF-8.
_MAX_TOKENS_UNDER_GIL = 4096
_SPLITS_THINKING = re.compile(r"split\(.</think>")


def load_tokenizer(directory: Path) -> Any:
    # This import takes seconds, so it is deferred. AutoTokenizer would also import torch, which takes longer.
    from transformers import PreTrainedTokenizerFast

    try:
        return PreTrainedTokenizerFast.from_pretrained(directory)
    except Exception as error:  # The loaders raise many types.
        cause = " ".join(str(error).split())
        raise StartupError(f"cannot load the tokenizer in {directory}: {cause}") from None


class ChatTokenizer:
    def __init__(self, directory: Path, instruction_role: InstructionRole = "user") -> None:
        """With `instruction_role="system"`, a question's instruction is sent as a system message."""
        tokenizer = self._tokenizer = load_tokenizer(directory)
        self.prompt_encoder = PromptEncoder(tokenizer, INSTRUCTION, instruction_role)
        self.chat_template = str(tokenizer.chat_template or "")
        self.needs_thinking_field = "reasoning_content" in self.chat_template and not _SPLITS_THINKING.search(
            self.chat_template
        )
        self._added_tokens = tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.special_token_ids = frozenset(
            token_id for token_id, token in self._added_tokens.items() if token.special
        )
        self._decode_token = cache(lambda token: self._decode_continuations([[token]])[0])
        self._anchor_tokens = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor_tokens))

    def decode(self, tokens: Sequence[int]) -> str:
        # Transformers' own `decode` spends most of its time on checking the tokens' types.
        if len(tokens) > _MAX_TOKENS_UNDER_GIL:  # Only the batch method releases the GIL.
            return self._tokenizer.backend_tokenizer.decode_batch([list(tokens)], skip_special_tokens=False)[
                0
            ]
        return self._tokenizer.backend_tokenizer.decode(list(tokens), skip_special_tokens=False)

    def decode_segments(self, tokens: Sequence[int], offsets: Sequence[int]) -> list[str]:
        """Return the text between each pair of consecutive `offsets` into `tokens`.

        A character whose bytes span an offset goes whole into the later segment.
        """
        ranges = list(pairwise([0, *offsets]))
        texts = self._decode_continuations([tokens[start:stop] for start, stop in ranges])
        start = 0
        for index, (nominal_start, stop) in enumerate(ranges):
            if start != nominal_start or not start:
                texts[index] = self._decode_range(tokens, start, stop)
            if stop < offsets[-1] and texts[index].endswith(_REPLACEMENT_CHARACTER):
                for earlier_stop in reversed(range(max(start, stop - _MAX_CARRIED_TOKENS), stop)):
                    text = self._decode_range(tokens, start, earlier_stop)
                    if not text.endswith(_REPLACEMENT_CHARACTER):
                        stop, texts[index] = earlier_stop, text
                        break
            start = stop
        return texts[1:]

    def decode_approximately(self, tokens: Sequence[int]) -> str:
        """Decode several times as fast as `decode`, garbling any character that spans two tokens."""
        return "".join(map(self._decode_token, tokens))

    def decode_around(self, tokens: Sequence[int], indices: Sequence[int]) -> list[str]:
        """Return the texts between the added tokens at `indices`, alternating with those tokens' texts."""
        offsets = [*(offset for index in indices for offset in (index, index + 1)), len(tokens)]
        later_pieces = [tokens[start:stop] for start, stop in pairwise(offsets)]
        return [
            self.decode(tokens[: offsets[0]]),
            *(self._decode_continuations(later_pieces) if indices else ()),
        ]

    def encode_trusted_text(self, text: str) -> list[int]:
        """Encode text of our own, in which control tokens take effect."""
        return self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def find_added_tokens(self, text: str) -> dict[int, str]:
        """Return the strings of the added tokens in `text`, by token id."""
        token_ids = self.encode_trusted_text(text)
        return {
            token_id: self._added_tokens[token_id].content
            for token_id in token_ids
            if token_id in self._added_tokens
        }

    def _decode_range(self, tokens: Sequence[int], start: int, stop: int) -> str:
        return self._decode_continuations([tokens[start:stop]])[0] if start else self.decode(tokens[:stop])

    def _decode_continuations(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Decode each sequence as if text preceded it: SentencePiece drops the space that starts a text."""
        anchored = [[*self._anchor_tokens, *tokens] for tokens in sequences]
        texts = self._tokenizer.backend_tokenizer.decode_batch(anchored, skip_special_tokens=False)
        return [text[self._anchor_length :] for text in texts]
