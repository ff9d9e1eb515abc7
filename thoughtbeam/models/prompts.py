"""Encodes a query's prompt. Only the chat template can produce control tokens, never a caller's text."""

import asyncio
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer

from thoughtbeam.errors import ContextLengthExceeded, InvalidInput
from thoughtbeam.models.reasoning import CLOSE, OPEN
from thoughtbeam.models.template_arguments import TemplateArguments
from thoughtbeam.schema.options import Message, Query

InstructionRole = Literal["user", "system"]

_FIRST_SURROGATE = 0xD800  # A request cannot hold a lone surrogate.
_CHUNK_CHARACTERS = 16_384
_MAX_EXTRA_TOKENS_PER_CHUNK = 16  # Cutting a text inside a word adds a few tokens.


class PromptEncoder:
    """Tokenizes with a copy of the tokenizer in which each control token has a secret alias.

    The copy treats a control token's own string as plain text. Swapping strings and aliases in each message,
    and again in the rendered prompt, restores the messages and leaves aliases only where the template wrote
    a control token. The brackets that start control tokens are also masked in the messages, since a
    template that deletes a substring could join the text around it into one.
    """

    def __init__(self, tokenizer: Any, instruction: str, instruction_role: InstructionRole) -> None:
        self._tokenizer = tokenizer
        self._instruction, self.instruction_role = instruction, instruction_role
        self.template_arguments = TemplateArguments(tokenizer)
        self._max_token_length = max(map(len, tokenizer.get_vocab()))
        self._vocabulary_size = len(tokenizer)
        # Long prompts have their own threads, so that they cannot occupy the pool that short ones use.
        self._long_prompt_executor = ThreadPoolExecutor(2, "long-prompts")
        self._encoder = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._encoder.encode_special_tokens = True
        self._swaps: dict[str, str] = {}
        self._token_ids_by_alias_id: dict[int, int] = {}
        self._register_aliases()
        brackets = sorted({text[0] for text in self._swaps if not (text[0].isalnum() or text[0].isspace())})
        masks = "".join(chr(_FIRST_SURROGATE + index) for index in range(len(brackets)))
        self._mask_table = str.maketrans("".join(brackets), masks)
        self._unmask_table = str.maketrans(masks, "".join(brackets))
        self._swap_pattern = re.compile(
            "|".join(map(re.escape, sorted(self._swaps, key=len, reverse=True))) or "(?!)"
        )

    def resolve_options(self, query: Query) -> Query:
        """Return `query` with the `instruction` and `chat_template_kwargs` that its prompt is built with."""
        instruction = query.instruction
        if instruction is None and query.question is not None:
            instruction = self._instruction
        arguments = self.template_arguments.select_arguments(query.chat_template_kwargs or {})
        return query.model_copy(
            update={"instruction": instruction, "chat_template_kwargs": arguments or None}
        )

    async def encode_in_thread(self, query: Query, context_length: int) -> list[int]:
        character_count = len(query.prompt or "") + sum(
            len(message["content"]) for message in build_messages(query, self.instruction_role)
        )
        executor = self._long_prompt_executor if character_count > _CHUNK_CHARACTERS else None
        return await asyncio.get_running_loop().run_in_executor(executor, self.encode, query, context_length)

    def encode(self, query: Query, context_length: int) -> list[int]:
        """Return the prompt's token ids. Raises `InvalidInput` unless they leave room for a reply."""
        if query.prompt:
            tokens = self._encode_text(query.prompt, context_length, add_special_tokens=True)
        else:
            tokens = query.prompt_token_ids or self._encode_messages(
                self.resolve_options(query), context_length
            )
        if len(tokens) >= context_length:
            raise _make_length_error(f"{len(tokens):,} tokens", context_length)
        if not tokens:
            raise InvalidInput("the prompt has no tokens")
        if max(tokens) >= self._vocabulary_size:
            raise InvalidInput(
                f"the token id {max(tokens)} is not among the model's {self._vocabulary_size:,}"
            )
        return tokens

    def _register_aliases(self) -> None:
        # Some models do not mark their role markers as special, but their templates contain them.
        template = str(self._tokenizer.chat_template or "") + OPEN + CLOSE
        control_tokens = {
            token_id: token
            for token_id, token in self._encoder.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and token.content in template)
        }
        secret = secrets.token_hex(8)
        aliases = {token_id: f"<{secret}:{token_id}>" for token_id in control_tokens}
        self._encoder.add_special_tokens([token.content for token in control_tokens.values()])
        self._encoder.add_tokens(
            [
                AddedToken(
                    aliases[token_id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for token_id, token in control_tokens.items()
            ]
        )
        for token_id, alias in aliases.items():
            self._swaps |= {control_tokens[token_id].content: alias, alias: control_tokens[token_id].content}
            self._token_ids_by_alias_id[self._tokenize(alias)[0]] = token_id

    def _encode_messages(self, query: Query, context_length: int) -> list[int]:
        messages = build_messages(query, self.instruction_role)
        # A template may drop the thinking of earlier replies, so this first check does not count it.
        contents = [
            message["content"].rpartition(CLOSE)[2] if message["role"] == "assistant" else message["content"]
            for message in messages
        ]
        self._check_length("".join(contents), context_length)
        # Templates parse the thinking tags of earlier replies, which are the model's own control tokens.
        escaped_messages = [
            message
            | {
                "content": self._escape_text(
                    message["content"], (OPEN, CLOSE) if message["role"] == "assistant" else ()
                )
            }
            for message in messages
        ]
        escaped_arguments = {
            name: self._escape_text(value) if isinstance(value, str) else value
            for name, value in (query.chat_template_kwargs or {}).items()
        }
        text = self._render(escaped_messages, escaped_arguments)
        return self._encode_text(
            text, context_length, add_special_tokens=self._tokenizer.chat_template is None
        )

    def _encode_text(self, text: str, context_length: int, add_special_tokens: bool) -> list[int]:
        """Tokenize `text`, in which a control token's string is that token."""
        text = self._swap(text).translate(self._unmask_table)
        self._check_length(text, context_length)
        tokens = self._tokenize(text, add_special_tokens)
        return [self._token_ids_by_alias_id.get(token, token) for token in tokens]

    def _escape_text(self, text: str, kept_tokens: tuple[str, ...] = ()) -> str:
        text = text.translate(self._mask_table)
        for token in kept_tokens:
            text = text.replace(token.translate(self._mask_table), token)
        return self._swap(text, kept_tokens)

    def _swap(self, text: str, excluded: tuple[str, ...] = ()) -> str:
        return self._swap_pattern.sub(
            lambda match: match[0] if match[0] in excluded else self._swaps[match[0]], text
        )

    def _render(self, messages: list[dict[str, str]], arguments: dict[str, Any]) -> str:
        if self._tokenizer.chat_template is None:
            return "".join(message["content"] + "\n\n" for message in messages)
        try:
            return self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False, **arguments
            )
        except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
            inputs = "messages or chat_template_kwargs" if arguments else "messages"
            raise InvalidInput(f"the model's chat template refuses these {inputs}: {error}") from None

    def _check_length(self, text: str, context_length: int) -> None:
        """Refuse a text that clearly exceeds the context, after tokenizing no more than the context holds."""
        if len(text) <= max(context_length, _CHUNK_CHARACTERS):
            return
        min_token_count = 0
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            min_token_count += len(self._tokenize(chunk)) - _MAX_EXTRA_TOKENS_PER_CHUNK
            remaining_character_count = len(text) - start - len(chunk)
            if min_token_count + remaining_character_count // self._max_token_length >= context_length:
                raise _make_length_error(f"{len(text):,} characters", context_length)

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Only the batch methods release the GIL.
        return self._encoder.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def build_messages(query: Query, instruction_role: InstructionRole) -> list[dict[str, str]]:
    """Return the messages of `query` with its `instruction`, as the chat template receives them."""
    if query.question is None:
        messages = list(map(Message.model_dump, query.messages or ()))
    else:
        messages = [{"role": "user", "content": query.question}]
    if not query.instruction:
        return messages
    if query.question is not None and instruction_role == "system":
        return [{"role": "system", "content": query.instruction}, *messages]
    user_messages = [message for message in messages if message["role"] == "user"]
    if not user_messages:
        raise InvalidInput("'instruction' needs a message whose role is 'user'")
    user_messages[-1]["content"] += f"\n\n{query.instruction}"
    return messages


def _make_length_error(size: str, context_length: int) -> InvalidInput:
    return ContextLengthExceeded(
        f"the prompt, of {size}, is too long for the model's context of {context_length:,} tokens"
    )
