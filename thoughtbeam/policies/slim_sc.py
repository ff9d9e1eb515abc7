"""Slim-SC (arXiv 2509.13990): of two traces that have a similar thought, prune one."""

import random
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from thoughtbeam.policies.events import Action, Advanced, Finished, Prune
from thoughtbeam.policies.options import MethodOptions, SearchContext
from thoughtbeam.policies.policy import Policy
from thoughtbeam.schema.base import declare_option
from thoughtbeam.schema.options import SearchSettings

if TYPE_CHECKING:  # `thoughtbeam --help` imports the policies, and must not load NumPy.
    import numpy as np

_PAPER_DELAY = 20


class SlimSCOptions(MethodOptions):
    similarity: float = declare_option(43, "0.95", 0.95, ge=-1, le=1)
    """The cosine similarity above which two thoughts count as the same."""
    delay: int = declare_option(44, "L / 1,500", ge=0)
    """The number of a trace's thoughts that pass before comparison starts."""

    @classmethod
    def compute_defaults(cls, context: SearchContext) -> Mapping[str, Any]:
        return {"delay": context.scale_from_paper(_PAPER_DELAY)}


class SlimSC(Policy):
    options_model = SlimSCOptions
    method_options: SlimSCOptions
    signals = frozenset({"embeddings"})

    def __init__(self, settings: SearchSettings) -> None:
        super().__init__(settings)
        self._random = random.Random(settings.seed)
        self._embeddings_by_trace: dict[int, _EmbeddingMatrix] = defaultdict(_EmbeddingMatrix)
        self._pruned_trace_ids: set[int] = set()

    def on_advanced(self, event: Advanced) -> list[Action]:
        actions: list[Action] = []
        for embedding in event.embeddings:
            if event.trace in self._pruned_trace_ids:
                break
            embeddings = self._embeddings_by_trace[event.trace]
            embeddings.append(embedding)
            if embeddings.row_count <= self.method_options.delay:
                continue
            if (similar_trace_id := self._find_similar_trace(event.trace, embedding)) is not None:
                pruned_trace_id = self._random.choice([event.trace, similar_trace_id])
                del self._embeddings_by_trace[pruned_trace_id]
                self._pruned_trace_ids.add(pruned_trace_id)
                actions.append(Prune(pruned_trace_id))
        return actions

    def on_finished(self, event: Finished) -> list[Action]:
        self._embeddings_by_trace.pop(event.standing.trace, None)
        return []

    def _find_similar_trace(self, trace_id: int, embedding: "np.ndarray") -> int | None:
        """Return the other live trace with the most similar thought, if that exceeds `similarity`."""
        similarities = {
            other_id: embeddings.compute_max_similarity(embedding)
            for other_id, embeddings in self._embeddings_by_trace.items()
            if other_id != trace_id
        }
        similar_ids = [
            other_id for other_id in similarities if similarities[other_id] > self.method_options.similarity
        ]
        return max(similar_ids, key=similarities.__getitem__, default=None)


class _EmbeddingMatrix:
    """One trace's embeddings, in a buffer that doubles so that appending takes amortized constant time."""

    def __init__(self) -> None:
        import numpy as np

        self.row_count = 0
        self._rows = np.empty((0, 0), np.float32)

    def append(self, embedding: "np.ndarray") -> None:
        import numpy as np

        if self.row_count == len(self._rows):
            self._rows = np.resize(self._rows, (max(1, 2 * self.row_count), len(embedding)))
        self._rows[self.row_count] = embedding
        self.row_count += 1

    def compute_max_similarity(self, embedding: "np.ndarray") -> float:
        return float((self._rows[: self.row_count] @ embedding).max())
