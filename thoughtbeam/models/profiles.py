"""What is known about particular models: their sampling parameters, trace lengths and scorers."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from thoughtbeam.errors import StartupError

DEFAULT_GPU_MODEL = "Qwen/Qwen3-4B-Thinking-2507"
DEFAULT_CPU_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MODELS = {"cuda": DEFAULT_GPU_MODEL, "cpu": DEFAULT_CPU_MODEL}

_GAMBIT_SCORERS_URL = (
    "https://raw.githubusercontent.com/Dao-AILab/gambit-parallel-reasoning/"
    "7d4d42f18446e0c76f77726eca060ff8d8b5b047/gambit/step_scorer_checkpoint/"
)
_GREEDY_EPSILON = 1e-5  # vLLM also treats a lower temperature as 0.


class SamplingDefaults(NamedTuple):
    temperature: float = 0.6
    top_k: int = 20
    top_p: float = 0.95
    min_p: float = 0.0


# What transformers uses for the parameters that a generation_config.json omits.
_TRANSFORMERS_SAMPLING = SamplingDefaults(temperature=1.0, top_k=50, top_p=1.0)


@dataclass(frozen=True)
class PublishedScorer:
    url: str
    git_blob_id: str


class WeightsFile(NamedTuple):
    """One file of a model's weights, by which a local copy is recognised."""

    hidden_size: int
    name: str
    sha256: str


@dataclass(frozen=True)
class Profile:
    name: str | None = None
    """The model's name on the hub, or None for a model that has no profile."""
    sampling: SamplingDefaults = field(default_factory=SamplingDefaults)
    max_tokens: int | None = None
    typical_length: int | None = None
    scorer: PublishedScorer | Path | None = None
    tuning: Path | None = None
    """A tuning that was fitted with `scorer`."""
    instruction_role: Literal["user", "system"] = "user"
    """Which message carries the instruction. It must be the one with which the scorer was trained."""
    weights_file: WeightsFile | None = None


_PROFILES = [
    Profile(
        DEFAULT_GPU_MODEL,
        max_tokens=60_000,
        typical_length=30_000,
        scorer=PublishedScorer(
            _GAMBIT_SCORERS_URL + "Qwen3-4B_step_scorer.pt", "cff04f1cb70df80064d231ceec69e120e2bdcf60"
        ),
        instruction_role="system",
        weights_file=WeightsFile(
            2560,
            "model-00001-of-00003.safetensors",
            "98178c1cddbca8ad76102afdbf76e4df79b64b82377ad4dca34c755cac00571a",
        ),
    ),
    Profile(
        "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B",
        max_tokens=60_000,
        typical_length=30_000,
        scorer=PublishedScorer(
            _GAMBIT_SCORERS_URL + "DeepSeek-R1-0528-Qwen3-8B_step_scorer.pt",
            "0b9efbe34f044df5a3cbc2cb1518f18cd8a6d297",
        ),
        instruction_role="system",
    ),
    Profile(
        "microsoft/Phi-4-reasoning-plus",
        SamplingDefaults(temperature=0.8, top_k=50),
        max_tokens=32_000,
        typical_length=20_000,
        scorer=PublishedScorer(
            _GAMBIT_SCORERS_URL + "Phi-4-reasoning-plus_step_scorer.pt",
            "9d44d6e91119bbb173bc1ab9dd9c67408d001a70",
        ),
        instruction_role="system",
    ),
    Profile(
        DEFAULT_CPU_MODEL,
        max_tokens=512,
        typical_length=150,
        scorer=Path(__file__).with_name("scorers") / "SmolLM2-360M-Instruct.safetensors",
        tuning=Path(__file__).with_name("scorers") / "SmolLM2-360M-Instruct.tuning.json",
        weights_file=WeightsFile(
            960, "model.safetensors", "e6bffe7435d7ddc10fd3b9a9efd429dafbacb1cb17015fb5562664e7532bf86e"
        ),
    ),
]


def is_greedy(temperature: float, top_k: int, top_p: float, min_p: float) -> bool:
    """Return whether these sampling parameters always select the likeliest token."""
    return temperature < _GREEDY_EPSILON or top_k == 1 or top_p < _GREEDY_EPSILON or min_p == 1


def get_model_profile(name: str) -> Profile:
    """Return the profile for a name on the hub, in any letter case, or else an empty profile."""
    return next((profile for profile in _PROFILES if str(profile.name).lower() == name.lower()), Profile())


def recognize_model(directory: Path, hidden_size: int | None) -> Profile:
    """Return the profile of the model in `directory`, or else one made from its generation_config.json.

    A fine-tuned model has its base's configuration, so only weights or the hub's cache identify a model.
    """
    for profile in _PROFILES:
        if directory.parent.parent.name.lower() == f"models--{profile.name}".replace("/", "--").lower():
            return profile
        weights = profile.weights_file
        if weights and weights.hidden_size == hidden_size and (directory / weights.name).is_file():
            with (directory / weights.name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == weights.sha256:
                    return profile
    return Profile(sampling=_read_sampling(directory / "generation_config.json"))


def _read_sampling(path: Path) -> SamplingDefaults:
    """A search needs traces that differ, so a file that samples greedily or not at all is not followed."""
    try:
        config = json.loads(path.read_bytes()) if path.is_file() else {}
        values = {name: config[name] for name in SamplingDefaults._fields if config.get(name) is not None}
        sampling = _TRANSFORMERS_SAMPLING._replace(**values)
        sampling = sampling._replace(top_k=max(0, sampling.top_k))
        return sampling if values and not is_greedy(*sampling) else SamplingDefaults()
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise StartupError(f"cannot read the sampling parameters in {path}: {error}") from None
