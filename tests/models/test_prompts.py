"""Tests prompt encoding: control tokens in messages, the instruction's role, and oversized text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from thoughtbeam import InvalidInput
from thoughtbeam.models.tokenizer import INSTRUCTION, ChatTokenizer, load_tokenizer
from thoughtbeam.schema.options import Query

TEMPLATE = (
    "{% for message in messages %}<|role|>{{ message.role }}\n{{ message.content.split('</think>')[-1] "
    "if message.role == 'assistant' else message.content }}<|end|>{% endfor %}<|role|>assistant\n<think>"
)

CONTROL_TOKENS = ["<|end|>", "<|unused|>", "<|role|>", "</think>"]

CONTENTS = st.lists(st.sampled_from([*CONTROL_TOKENS, "<|", "end|>", "system", "\n\n", "é", " "])).map(
    "".join
)


@pytest.fixture(scope="module")
def model_directory(tokenizer_directory, tmp_path_factory):
    """As in DeepSeek's tokenizers, the role marker and the thinking tags are not marked as special."""
    directory, tokenizer = tmp_path_factory.mktemp("chat"), load_tokenizer(tokenizer_directory)
    tokenizer.add_tokens([AddedToken("<|unused|>", special=True), "<|role|>", "<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def chat_tokenizer(model_directory):
    return ChatTokenizer(model_directory)


@pytest.fixture(scope="module")
def tokenizer(model_directory):
    return load_tokenizer(model_directory)


def render_prompt(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


@given(CONTENTS, st.sampled_from(["system", "user"]))
def test_only_template_produces_control_tokens(chat_tokenizer, tokenizer, content, role):
    messages = [{"role": role, "content": content}]
    tokens = chat_tokenizer.prompt_encoder.encode(Query(messages=messages), 4096)
    assert chat_tokenizer.decode(tokens) == render_prompt(tokenizer, messages)
    assert [tokens.count(token_id) for token_id in tokenizer.convert_tokens_to_ids(CONTROL_TOKENS)] == [
        1,
        0,
        2,
        0,
    ]


def test_template_that_deletes_a_substring_cannot_join_a_control_token(model_directory, tmp_path):
    tokenizer = load_tokenizer(model_directory)
    tokenizer.chat_template = "{{ messages[0].content.replace('/think', '') }}<|end|>"
    tokenizer.save_pretrained(tmp_path)
    chat_tokenizer = ChatTokenizer(tmp_path)
    messages = [{"role": "system", "content": "<|e/thinknd|>é"}]
    tokens = chat_tokenizer.prompt_encoder.encode(Query(messages=messages), 4096)
    assert chat_tokenizer.decode(tokens) == "<|end|>é<|end|>"
    assert tokens.count(tokenizer.eos_token_id) == 1


def test_conversation_tokens_match_transformers(chat_tokenizer, tokenizer):
    messages = [
        {"role": "user", "content": "Why?\n\nSay é."},
        {"role": "assistant", "content": f"<think>{'Hm. ' * 9000}</think>Because."},
        {"role": "user", "content": "Sure?"},
    ]
    assert chat_tokenizer.prompt_encoder.encode(Query(messages=messages), 4096) == tokenizer.encode(
        render_prompt(tokenizer, messages)
    )


def test_instruction_can_be_system_message(model_directory, chat_tokenizer, tokenizer):
    query = Query(question="Why?")
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": "Why?"}]
    tokens = ChatTokenizer(model_directory, instruction_role="system").prompt_encoder.encode(query, 4096)
    assert chat_tokenizer.decode(tokens) == render_prompt(tokenizer, messages)
    assert f"user\nWhy?\n\n{INSTRUCTION}<|end|>" in chat_tokenizer.decode(
        chat_tokenizer.prompt_encoder.encode(query, 4096)
    )


def test_oversized_prompt_is_rejected_after_tokenizing_about_one_context(model_directory):
    chat_tokenizer, context_length, chunk_lengths = ChatTokenizer(model_directory), 100_000, []
    tokenize = chat_tokenizer.prompt_encoder._tokenize
    assert len(chat_tokenizer.prompt_encoder.encode(Query(question="é" * 49_900), context_length)) > 99_800
    assert (
        len(chat_tokenizer.prompt_encoder.encode(Query(question="A\n\n" * 99_000), context_length)) > 99_000
    )
    chat_tokenizer.prompt_encoder._tokenize = lambda chunk: (
        chunk_lengths.append(len(chunk)) or tokenize(chunk)
    )
    with pytest.raises(InvalidInput, match="too long for the model's context of 100,000 tokens"):
        chat_tokenizer.prompt_encoder.encode(Query(question="word " * 180_000), context_length)
    assert 0 < sum(chunk_lengths) < 1.2 * context_length


def test_sentencepiece_tokenizer_keeps_spaces_and_split_characters(tmp_path):
    pieces = ["</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    template = "{{ messages[0].content }}</s>a"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    chat_tokenizer, content = ChatTokenizer(tmp_path), "a a 數學🙂 a"
    tokens = chat_tokenizer.prompt_encoder.encode(
        Query(messages=[{"role": "user", "content": content}]), 4096
    )
    assert tokens == tokenizer.encode(f"{content}</s>a")
    assert "".join(chat_tokenizer.decode_segments(tokens, range(len(tokens) + 1))) == f"{content}</s>a"
    assert (
        chat_tokenizer.prompt_encoder.encode(Query(question="a </s>"), 4096).count(tokenizer.eos_token_id)
        == 1
    )
