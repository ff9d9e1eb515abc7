import os
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support import tiny
from thoughtbeam.errors import StartupError
from thoughtbeam.sidecars.scorer_file import read_scorer
from thoughtbeam.sidecars.scorer_runner import ScorerRunner

HIDDEN_SIZE = 24
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def save_as_published(state, path):
    optimizer = torch.optim.Adam([torch.nn.Parameter(torch.ones(1))])
    metrics = {"auc": np.float64(0.8), "accuracy": np.float32(0.7), "epoch": np.int64(3)}
    torch.save(
        {"model_state_dict": state, "optimizer_state_dict": optimizer.state_dict(), "metrics": metrics}, path
    )


def save_with_numpy_1(state, path):
    save_as_published(state, numpy_2_path := path.with_suffix(".newer"))
    with zipfile.ZipFile(numpy_2_path) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"numpy._core.", b"numpy.core."))


@pytest.mark.parametrize("widths", [(512,), (32, 16, 8)])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.safetensors", save_file),
        ("a.pt", torch.save),
        ("a.pt", save_as_published),
        ("a.pt", save_with_numpy_1),
    ],
)
def test_every_file_format_matches_step_mlp(tmp_path, device, name, save, widths):
    mlp = tiny.build_random_scorer(HIDDEN_SIZE, widths)
    save(mlp.state_dict(), tmp_path / name)
    hidden = torch.randn(7, HIDDEN_SIZE).bfloat16()
    scores = (
        ScorerRunner(read_scorer(tmp_path / name, HIDDEN_SIZE).network, device)
        .start_scoring(hidden.to(device))
        .read()
    )
    np.testing.assert_allclose(scores, mlp.net(hidden.float()).sigmoid()[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("tensor_overrides", "message"),
    [
        ({"net.0.weight": torch.ones(32, 99)}, "hidden size 99, and this model's is 24"),
        ({"net.2.weight": torch.ones(1, 31)}, r"has the shape \[1, 31\], not \[1, 32\]"),
        ({"net.2.weight": torch.ones(2, 32), "net.2.bias": torch.ones(2)}, r"has the shape \[2\], not \[1\]"),
        ({"net.0.bias": torch.full((32,), torch.nan)}, "not finite"),
        ({"net.0.bias": 3}, "expected the tensors"),
        ({"norm.weight": torch.ones(24)}, "norm.weight is no part"),
    ],
)
def test_mismatched_tensors_are_rejected(tmp_path, tensor_overrides, message):
    torch.save({**tiny.build_random_scorer(HIDDEN_SIZE).state_dict(), **tensor_overrides}, tmp_path / "a.pt")
    with pytest.raises(StartupError, match=message):
        read_scorer(tmp_path / "a.pt", HIDDEN_SIZE)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
@pytest.mark.parametrize("content", [b"", b"<html>Not found</html>", b"PK\x03\x04"])
def test_corrupt_file_is_rejected(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(StartupError, match=f"cannot read the scorer .*{name}: it is not a"):
        read_scorer(tmp_path / name, HIDDEN_SIZE)


def test_checkpoint_cannot_run_code(tmp_path):
    class DirectoryCreatingPickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save(
        {
            "model_state_dict": tiny.build_random_scorer(HIDDEN_SIZE).state_dict(),
            "extra": DirectoryCreatingPickle(),
        },
        tmp_path / "a.pt",
    )
    with pytest.raises(StartupError, match="plain weights"):
        read_scorer(tmp_path / "a.pt", HIDDEN_SIZE)
    assert not (tmp_path / "created").exists()


def test_metadata_is_read_and_newer_format_is_rejected(tmp_path):
    path = tmp_path / "a.safetensors"
    tiny.save_scorer(path, HIDDEN_SIZE, format_version="1", typical_length="900")
    assert read_scorer(path, HIDDEN_SIZE).typical_length == 900
    tiny.save_scorer(path, HIDDEN_SIZE, format_version="2")
    with pytest.raises(StartupError, match="version 2"):
        read_scorer(path, HIDDEN_SIZE)


@requires_gpu
def test_scorer_waits_for_input_without_blocking_host(tiny_scorer, device):
    scorer = ScorerRunner(read_scorer(tiny_scorer, tiny.HIDDEN_SIZE).network, device)
    source = torch.randn(64, tiny.HIDDEN_SIZE, device=device)
    expected = scorer.start_scoring(source).read().copy()
    scorer.start_scoring(source * 0).read()  # This leaves different scores in the reused host memory.
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(500_000_000)
        scores = scorer.start_scoring(source.clone())
        torch.zeros_like(source)  # This would overwrite the input if its memory had been freed.
        assert not torch.cuda.current_stream().query()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    np.testing.assert_array_equal(scores.read(), expected)
