import pytest
import torch

from tests.support import tiny
from thoughtbeam.errors import StartupError
from thoughtbeam.sidecars.scorer_file import read_scorer
from thoughtbeam.sidecars.scorer_runner import ScorerRunner


@pytest.fixture
def scorer_path(tmp_path):
    tiny.save_history_scorer(tmp_path / "history.safetensors", 24)
    return tmp_path / "history.safetensors"


def test_incremental_scores_match_full_forward_and_depend_on_order(scorer_path, device):
    network, hidden = read_scorer(scorer_path, 24).network, torch.randn(12, 24)
    embeddings, scorer_state = (
        ScorerRunner(network, device).start_scoring(hidden.to(device)).read(),
        bytearray(),
    )
    scores = [network.score_next_thought(embedding, scorer_state) for embedding in embeddings]
    assert scores == pytest.approx(network(hidden).sigmoid().tolist(), abs=1e-3)
    reordered = hidden[[*range(10, -1, -1), 11]]
    assert abs(network(reordered)[-1] - network(hidden)[-1]) > 1e-3


def test_wrong_hidden_size_is_rejected(scorer_path):
    with pytest.raises(StartupError, match="hidden size 24, and this model's is 25"):
        read_scorer(scorer_path, 25)
