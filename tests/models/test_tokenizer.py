import pytest
from hypothesis import given
from hypothesis import strategies as st

from thoughtbeam.models.tokenizer import ChatTokenizer, load_tokenizer


@pytest.fixture(scope="module")
def tokenizers(tokenizer_directory):
    return load_tokenizer(tokenizer_directory), ChatTokenizer(tokenizer_directory)


@given(st.text("a é√數🙂\n", min_size=1), st.data())
def test_segments_concatenate_to_text_at_any_offsets(tokenizers, text, data):
    encoder, decoder = tokenizers
    tokens = encoder.encode(text)
    offsets = [0, *sorted(data.draw(st.sets(st.integers(0, len(tokens) - 1)))), len(tokens)]
    segments = decoder.decode_segments(tokens, offsets)
    assert "".join(segments) == text
    assert decoder.decode_segments(tokens, offsets[1:]) == segments[1:]
