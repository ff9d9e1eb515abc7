"""The checks that run before any download. A stand-in for the driver's library supplies the GPUs."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest

import thoughtbeam
from tests.support import tiny
from thoughtbeam.doctor import preflight
from thoughtbeam.models import download
from thoughtbeam.settings import Settings


@pytest.fixture
def driver(monkeypatch):
    """Two H100s, whose properties a test may change."""
    state = SimpleNamespace(cuda_version=13_000, capability=(9, 0), free_bytes=79 << 30)
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{handle}abc",
        "nvmlDeviceGetName": lambda handle: f"H100 #{handle}",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: state.capability,
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(total=80 << 30, free=state.free_bytes),
        "nvmlSystemGetCudaDriverVersion": lambda: state.cuda_version,
        "nvmlSystemGetDriverVersion": lambda: "570.1",
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CC", raising=False)
    return state


@pytest.mark.parametrize(("visible", "expected"), [("", []), ("-1", []), ("1", [1]), ("GPU-0a, 1", [0, 1])])
def test_only_visible_gpus_are_listed(driver, monkeypatch, visible, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.name for gpu in preflight.list_gpus()] == [f"H100 #{index}" for index in expected]


def test_a_working_gpu_host_passes(driver):
    assert {check.status for check in preflight.check_host(preflight.list_gpus())} == {"ok"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cuda_version": 12_080}, r"supports CUDA 12\.8, .* Install driver 580"),
        ({"capability": (7, 0)}, r"compute capability 7\.0\. CUDA 13 needs 7\.5"),
        ({"free_bytes": 1 << 29}, r"0\.5 of 80\.0 GiB of GPU memory is free\. Stop"),
        ({"compiler": "no-such-compiler"}, r"a C compiler \(no-such-compiler\), .* apt-get install gcc"),
        ({"include_directory": "/no/such/directory"}, r"needs /no/such/directory/Python\.h"),
    ],
)
def test_a_start_fails_with_advice_before_any_download(driver, monkeypatch, change, message):
    vars(driver).update(change)
    if "compiler" in change:
        monkeypatch.setenv("CC", change["compiler"])
    if "include_directory" in change:
        monkeypatch.setattr("sysconfig.get_config_var", lambda name: change["include_directory"])
    monkeypatch.setattr(download, "fetch_model_files", fetch := Mock())
    with pytest.raises(thoughtbeam.StartupError, match=message):
        thoughtbeam.start("a/b")
    assert not fetch.called


def test_a_start_says_what_a_model_runs_without(tiny_model, caplog):
    preflight.log_model_warnings(download.fetch_model_files(str(tiny_model), None), Settings())
    assert "matches no profile" in caplog.text and "thoughtbeam train-scorer" in caplog.text


@pytest.mark.parametrize(
    ("question_count", "interval", "status"),
    [(24, [0.62, 0.82], "ok"), (24, [0.45, 0.7], "warning"), (1, [1, 1], "warning")],
)
def test_a_scorer_must_have_beaten_chance_in_its_own_validation(
    tiny_model, tmp_path, question_count, interval, status
):
    validation = {"questions": question_count, "auc": {"scorer": {"100%": {"interval": interval}}}}
    path = tmp_path / "scorer.safetensors"
    tiny.save_scorer(path, tiny.HIDDEN_SIZE, validation=json.dumps([["a.csv", None], ["b.csv", validation]]))
    assert preflight.check_scorer(download.fetch_model_files(str(tiny_model), str(path))).status == status
