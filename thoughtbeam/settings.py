"""The settings of a service: what it runs, its limits, and where it listens."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from platformdirs import user_cache_path, user_data_path
from pydantic import Field, SecretStr, field_validator, model_validator

from thoughtbeam.errors import InvalidInput
from thoughtbeam.schema.base import StrictModel, declare_setting
from thoughtbeam.schema.options import MAX_TRACES, Options

DEFAULT_CALLER = "default"
"""The name of `api_key`. Callers of a service without keys have it too, as do those that use a Ray handle."""

_DATABASE_URL = re.compile(
    r"sqlite:///[^:?][^?]*|postgres(ql)?(\+psycopg)?://([^@/]*@)?([^@/:?]*|\[[\w:.]+\])(:\d+)?([/?][^@]*)?"
)
# These vLLM arguments change only how many traces fit an engine.
_CAPACITY_ARGUMENTS = (
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_seqs",
    "max_num_batched_tokens",
)
_SECRET_ARGUMENTS = "hf_token", "model_loader_extra_config"
_SEARCH_DEFAULT_SETTINGS = {"default_options", "max_traces", "max_budget", "typical_length"}
_SCALAR_VALUE = re.compile(r"true|false|-?(0|[1-9]\d*)(\.\d+)?", re.IGNORECASE)
_TEXT_ARGUMENT = re.compile(r"_(name|revision|token|dir|path)$")
_PARALLELISM_ARGUMENTS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "distributed_executor_backend",
)
_REFUSED_VLLM_ARGUMENTS = {
    **dict.fromkeys(_PARALLELISM_ARGUMENTS, "each engine has one GPU; raise 'engines' instead"),
    **dict.fromkeys(
        ("worker_cls", "scheduler_cls", "skip_tokenizer_init", "runner", "convert"), "thoughtbeam sets it"
    ),
    **dict.fromkeys(("model", "tokenizer"), "name a model or its directory in 'model'"),
    "revision": "use the setting 'revision'",
    **dict.fromkeys(("logits_processors", "watermark_config"), "thoughtbeam has its own sampler"),
    "enable_prefix_caching": "forks need the prefix cache",
    "enable_lora": "requests cannot choose an adapter",
    "kv_transfer_config": "each engine keeps its own KV cache",
}


class Settings(StrictModel):
    version: Literal[1] = 1
    """The format version of a settings file."""
    model: str | None = declare_setting(
        "Qwen/Qwen3-4B-Thinking-2507 on a GPU; else HuggingFaceTB/SmolLM2-360M-Instruct", min_length=1
    )
    """A Hugging Face model name or a directory, with safetensors weights and a tokenizer.json."""
    revision: str | None = declare_setting("The cached copy; else `main`", pattern=r"^\w[\w./-]*$")
    """The commit, tag or branch of the model on Hugging Face. Only a full commit hash pins it."""
    reasoning_format: str = Field("auto", min_length=1)
    """How the model delimits its thinking: 'auto', 'none', or the name of a vLLM reasoning parser."""
    scorer: str | None = declare_setting("[The model's](methods.md#scores); else `confidence`", min_length=1)
    """A scorer file, or 'confidence' to score by token confidence."""
    tuning: str | None = declare_setting("[The scorer's](methods.md#tuning), if it has one", min_length=1)
    """A file from `thoughtbeam tune`, which fits auto and the confidence to the model, or 'none'."""
    engines: int | None = declare_setting("One for each visible GPU; 1 on a CPU or with `max_engines`", ge=1)
    """The number of engines to run."""
    max_engines: int | None = Field(None, ge=1)
    """Add engines, up to this many, while searches need more KV memory or batch slots than there are."""
    scale_down_seconds: float = Field(300, ge=0)
    """The seconds for which an added engine must be unneeded before it is stopped."""
    max_queue: int = Field(128, ge=0)
    """The most searches that may wait. More are refused with status 429."""
    max_deadline: float | None = Field(None, gt=0, le=1e7)
    """The deadline of a search that gives none, and the longest that a search may give."""
    max_budget: int | None = Field(None, ge=1, lt=2**53)
    """The token budget of a search that gives none, and the largest that a search may give."""
    max_traces: int = Field(MAX_TRACES, ge=1, le=MAX_TRACES)
    """The most traces that a search may request. Defaults are lowered to it."""
    default_options: Options = declare_setting("None", Options())
    """The options of a search that omits them, such as {method: majority, traces: 16}."""
    typical_length: int | None = declare_setting(
        "[The scorer's or the model's](methods.md#model-defaults)", ge=1, lt=2**30
    )
    """The typical tokens in a trace, L, which sizes searches."""
    stall_seconds: float = Field(120, gt=0)
    """An engine whose step takes longer than this is replaced."""
    attention: Literal["shared-prefix", "vllm"] = "shared-prefix"
    """The attention backend on a GPU."""
    speculation: Literal["auto", "off"] = "auto"
    """With 'auto', an engine verifies draft tokens where that is faster. The output does not change."""
    distillers: int = Field(8, ge=0, le=256)
    """ESamp's slots on each engine. Each takes 29,696 bytes times the hidden size: 76 MB for Qwen3-4B."""
    distiller_interval: int = Field(16, ge=1, le=256)
    """The most decode steps between a distiller's updates, after its first 256. With 1, every step trains."""
    embedder: str = "sentence-transformers/all-mpnet-base-v2"
    """Slim-SC's sentence embedder, which is downloaded and loaded on first use."""
    policies: dict[str, str] = declare_setting("None", {})
    """Your own methods: each name with the import path of its class, as 'module:Class'."""
    verifiers: dict[str, str] = declare_setting("None", {})
    """The verifiers that a request may pick: each name with 'module:function', or a built-in's name."""
    verifier_timeout: float = Field(60, gt=0, le=86_400)
    """The seconds after which a verifier's call is killed, and its trace fails."""
    vllm: dict[str, Any] = declare_setting(
        "The longest context that fits; 256 sequences; on a CPU, a KV cache of at most 2 GiB", {}
    )
    """vLLM's engine arguments, by their Python names. Tensor parallelism and a few others are refused."""
    host: str = "127.0.0.1"
    """The address to listen on. Any address but loopback needs an API key."""
    port: int = Field(8000, ge=1, le=65535)
    """The HTTP port."""
    grpc_port: int | None = Field(None, ge=1, le=65535)
    """The gRPC port. Without it, gRPC is off."""
    api_key: SecretStr | None = declare_setting("`THOUGHTBEAM_API_KEY`", min_length=1)
    """The key that HTTP and gRPC callers must send. Its name is 'default'."""
    api_keys: dict[str, Annotated[SecretStr, Field(min_length=1)]] = declare_setting(
        "`THOUGHTBEAM_API_KEYS`, as NAME=KEY,NAME=KEY", {}
    )
    """Further keys, by name. Each has its own searches, prefix cache and usage metrics."""
    database_url: SecretStr | None = declare_setting(
        "`THOUGHTBEAM_DATABASE_URL`; else [a SQLite file](deployment.md#the-database)"
    )
    """The database of background searches: sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE."""
    retention_days: float = Field(7, gt=0, le=36_500)
    """The days for which a background search is kept after it ends."""
    drain_seconds: float = Field(60, ge=0, le=1e7)
    """The seconds for which `serve` lets foreground searches finish after SIGTERM."""

    @field_validator("database_url")
    @classmethod
    def _validate_database_url(cls, url: SecretStr | None) -> SecretStr | None:
        # In a malformed URL, a part of the password would be read as the host or port, and appear in the log.
        if url is not None and not _DATABASE_URL.fullmatch(url.get_secret_value()):
            raise ValueError(
                "must be sqlite:///PATH or postgresql://USER:PASSWORD@HOST/DATABASE, "
                "with an @ or / in the password written as %40 or %2F"
            )
        return url

    @field_validator("speculation", mode="before")
    @classmethod
    def _convert_yaml_boolean(cls, value: Any) -> Any:
        """YAML reads an unquoted `off` as false."""
        return "off" if value is False else value

    @field_validator("vllm")
    @classmethod
    def _validate_vllm_arguments(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Refuse what cannot work. Convert quoted numbers and booleans: vLLM would take "false" as true."""
        converted = {
            name: yaml.safe_load(value.lower())
            if isinstance(value, str) and _SCALAR_VALUE.fullmatch(value) and not _TEXT_ARGUMENT.search(name)
            else value
            for name, value in arguments.items()
        }
        for name, value in converted.items():
            if name in _REFUSED_VLLM_ARGUMENTS and not (name.endswith("_size") and value == 1):
                raise ValueError(f"'{name}' cannot be set: {_REFUSED_VLLM_ARGUMENTS[name]}")
        return converted

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        keys = self.get_api_keys()
        if not all(re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) for name in keys):
            raise ValueError(
                "a name in api_keys must have 1 to 64 letters, digits, dots, hyphens or underscores"
            )
        if len(set(keys.values())) < len(self.api_keys) + bool(self.api_key):
            raise ValueError(
                f"each key must differ from the others, and api_key has the name '{DEFAULT_CALLER}'"
            )
        if not keys and not is_loopback(self.host):
            raise ValueError(f"listening on {self.host} needs a key: set THOUGHTBEAM_API_KEY")
        if self.max_engines and self.max_engines < (self.engines or 1):
            raise ValueError(f"max_engines is less than engines: {self.max_engines} against {self.engines}")
        for name in ("traces", "budget", "deadline"):
            default, limit = getattr(self.default_options, name), getattr(self, f"max_{name}")
            if default and limit and default > limit:
                raise ValueError(f"default_options.{name} is {default}, which exceeds max_{name}={limit}")
        if (verifier := self.default_options.verifier) and verifier not in self.verifiers:
            raise ValueError(f"default_options.verifier is '{verifier}', which is not among the verifiers")
        if self.speculation == "off" and self.vllm.get("speculative_config"):
            raise ValueError("vllm.speculative_config is set, but speculation is 'off'")
        if self.grpc_port == self.port:
            raise ValueError(f"gRPC needs a port of its own, but grpc_port and port are both {self.port}")
        return self

    def get_api_keys(self) -> dict[str, SecretStr]:
        """Return `api_key` and `api_keys` by name."""
        return ({DEFAULT_CALLER: self.api_key} if self.api_key else {}) | self.api_keys

    def get_result_affecting_settings(self) -> dict[str, str]:
        """Return the settings that affect results, except `model`, `scorer` and `_SECRET_ARGUMENTS`."""
        values = {
            "embedder": self.embedder,
            **self.model_dump(
                include={*_SEARCH_DEFAULT_SETTINGS, "distiller_interval", "revision", "reasoning_format"},
                exclude_defaults=True,
            ),
            **{f"policies.{name}": path for name, path in self.policies.items()},
            **{f"verifiers.{name}": path for name, path in self.verifiers.items()},
            **{f"vllm.{name}": value for name, value in self.vllm.items() if name not in _SECRET_ARGUMENTS},
        }
        return {name: str(value) for name, value in values.items()}


def select_resume_setup(setup: dict[str, str]) -> dict[str, str]:
    """Return the part of a status's `setup` that a service must share with a stored search to run it."""
    ignored_names = {*_SEARCH_DEFAULT_SETTINGS, *(f"vllm.{name}" for name in _CAPACITY_ARGUMENTS)}
    return {name: value for name, value in setup.items() if name not in ignored_names}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def load_settings(config: str | Path | None = None, **overrides: Any) -> Settings:
    """Take each setting from `overrides`, else from the YAML file `config`, else from its default."""
    file_values: Any = {}
    if config is not None:
        try:
            with Path(config).open("rb") as file:  # An error in a stream quotes no line, and so no secret.
                file_values = yaml.safe_load(file) or {}
        except (OSError, yaml.YAMLError) as error:
            cause = " ".join(str(error).split())
            raise InvalidInput(f"cannot read the settings in {config}: {cause}") from None
        if not isinstance(file_values, dict):
            raise InvalidInput(f"{config} must hold settings as 'name: value' lines")
    overrides = {
        name: str(value) if isinstance(value, Path) else value
        for name, value in overrides.items()
        if value is not None
    }
    return Settings.parse({**read_secrets_from_environment(), **file_values, **overrides})


def read_secrets_from_environment() -> dict[str, Any]:
    """Return those of the settings `api_key`, `api_keys` and `database_url` that the environment has."""
    entries = os.environ.get("THOUGHTBEAM_API_KEYS", "").split(",")
    pairs = [entry.strip().partition("=") for entry in entries if entry.strip()]
    api_keys = {name: key for name, _, key in pairs if key.strip("=")}
    if len(api_keys) < len(pairs):
        raise InvalidInput("THOUGHTBEAM_API_KEYS must be NAME=KEY,NAME=KEY, with no name repeated")
    secrets = {
        "api_key": read_api_key_from_environment(),
        "api_keys": api_keys,
        "database_url": os.environ.get("THOUGHTBEAM_DATABASE_URL"),
    }
    return {name: value for name, value in secrets.items() if value}


def read_api_key_from_environment() -> str | None:
    return os.environ.get("THOUGHTBEAM_API_KEY") or None


def get_default_database_url() -> SecretStr:
    return SecretStr(f"sqlite:///{user_data_path('thoughtbeam') / 'searches.sqlite'}")


def get_cache_directory() -> Path:
    return user_cache_path("thoughtbeam")
