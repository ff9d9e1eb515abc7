import json

import numpy as np
import pytest

from tests.support import tiny
from thoughtbeam.models.embedder import Embedder


@pytest.mark.slow
def test_embedder_uses_pooling_that_model_declares(tmp_path):
    tiny.save_model(tmp_path)
    texts = ["ab", "acd"]
    assert np.prod(Embedder(str(tmp_path)).embed(texts), axis=0).sum() < 0.99
    modules = [("", "Transformer"), ("pooling", "Pooling")]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (path, name) in enumerate(modules)
    ]
    (tmp_path / "modules.json").write_text(json.dumps(entries))
    (tmp_path / "pooling").mkdir()
    pooling = {"word_embedding_dimension": tiny.HIDDEN_SIZE, "pooling_mode": "cls"}
    (tmp_path / "pooling/config.json").write_text(json.dumps(pooling))
    # In a causal model, the first token's state depends only on that token, which the texts share.
    assert np.prod(Embedder(str(tmp_path)).embed(texts), axis=0).sum() == pytest.approx(1, abs=0.01)
