"""Sentence embeddings, for methods that compare thoughts."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from thoughtbeam.errors import Unavailable

Value = TypeVar("Value")

# One thread, since a fast tokenizer that pads is not thread-safe.
_EXECUTOR = ThreadPoolExecutor(1, "embeddings")


class Embedder:
    """A sentence-transformers model on the CPU. The constructor imports torch, and may download the model."""

    def __init__(self, name: str) -> None:
        self._model = _load_model(name)

    def embed(self, texts: list[str]) -> np.ndarray:
        """Return a unit vector for each text, as an array [texts, size]."""
        return self._model.encode(texts, normalize_embeddings=True, show_progress_bar=False)


async def run_in_embedding_thread(function: Callable[[], Value]) -> Value:
    """Call `function` in a thread where it delays only the searches that use embeddings."""
    return await asyncio.get_running_loop().run_in_executor(_EXECUTOR, function)


def _load_model(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    try:
        return SentenceTransformer(name, device="cpu")
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(f"cannot load the embedder '{name}': {cause}") from None
