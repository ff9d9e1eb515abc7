import pytest
import yaml

from thoughtbeam.errors import InvalidInput
from thoughtbeam.settings import load_settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overrides_take_precedence_over_settings_file(tmp_path, encoding):
    path = tmp_path / "settings.yaml"
    path.write_text("version: 1\r\nmodel: a/b\r\nengines: 2\r\nvllm:\r\n  kv_cache_dtype: fp8\r\n", encoding)
    settings = load_settings(path, engines=3, scorer=None)
    assert (settings.model, settings.engines, settings.vllm) == ("a/b", 3, {"kv_cache_dtype": "fp8"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("vllm: {tensor_parallel_size: 2}", "'tensor_parallel_size' cannot be set: each engine has one GPU"),
        ("modle: a/b", "unknown option 'modle'"),
        ("version: 2", "version"),
        ("model = 'a/b'", "'name: value' lines"),
        ("model: [", "cannot read the settings"),
    ],
)
def test_invalid_settings_file_error_names_cause(tmp_path, content, message):
    (tmp_path / "settings.yaml").write_text(content)
    with pytest.raises(InvalidInput, match=message):
        load_settings(tmp_path / "settings.yaml")


def test_non_loopback_host_requires_api_key(monkeypatch):
    monkeypatch.delenv("THOUGHTBEAM_API_KEY", raising=False)
    with pytest.raises(InvalidInput, match="needs a key"):
        load_settings(host="0.0.0.0")
    monkeypatch.setenv("THOUGHTBEAM_API_KEY", "sesame")
    settings = load_settings(host="0.0.0.0")
    assert settings.api_key.get_secret_value() == "sesame" and "sesame" not in repr(settings)


def test_quoted_vllm_values_are_converted():
    quoted = {"max_model_len": "4096", "enforce_eager": "False", "swap_space": "0.5", "code_revision": "12"}
    expected = {"max_model_len": 4096, "enforce_eager": False, "swap_space": 0.5, "code_revision": "12"}
    assert load_settings(vllm=quoted | {"dtype": "auto"}).vllm == expected | {"dtype": "auto"}


RELEASE_0_1_SETTINGS = """
version: 1
model: Qwen/Qwen3-4B-Thinking-2507
scorer: confidence
engines: 2
max_engines: 4
scale_down_seconds: 60
max_queue: 16
max_deadline: 900
stall_seconds: 30
attention: vllm
distillers: 0
embedder: a/b
policies:
  first-to-three: examples.first_to_three:FirstToThree
vllm:
  gpu_memory_utilization: 0.8
  max_model_len: 65536
host: 0.0.0.0
port: 8001
grpc_port: 9000
api_key: sesame
"""


def test_every_setting_of_release_0_1_loads(tmp_path):
    (tmp_path / "settings.yaml").write_text(RELEASE_0_1_SETTINGS)
    settings = load_settings(tmp_path / "settings.yaml")
    loaded = settings.model_dump(exclude_unset=True) | {"api_key": settings.api_key.get_secret_value()}
    assert loaded == yaml.safe_load(RELEASE_0_1_SETTINGS)
