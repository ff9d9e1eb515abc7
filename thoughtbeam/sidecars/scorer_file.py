"""Reads scorer files: safetensors, and the `torch.save` checkpoints that Gambit's authors publish."""

import json
import re
from collections import OrderedDict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import nn

from thoughtbeam.errors import StartupError
from thoughtbeam.sidecars.history import HistoryScorer

FORMAT_VERSION = "1"
_MIN_VALIDATION_QUESTIONS = 5  # A bootstrap interval over fewer questions is too narrow.

# Published checkpoints keep metrics as NumPy scalars, under the names of NumPy 1 or 2.
_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [
    (_SCALAR, "numpy.core.multiarray.scalar"),
    (_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilBHILefd"},
]


@dataclass(frozen=True)
class ScorerFile:
    network: nn.Module
    """This is STEP's MLP with its sigmoid, or a `HistoryScorer`, in float32."""
    typical_length: int | None
    scores_endings: bool
    """Whether it was also trained on the last token of each trace."""
    uses_mean_pooling: bool
    """Whether it was trained on every token, so that a thought's score is the mean over its tokens."""
    is_validated: bool
    """It is false if the file records a validation whose AUC is not significantly above 0.5."""


def read_scorer(path: Path, hidden_size: int) -> ScorerFile:
    """Load the scorer at `path`. Raise `StartupError` if it is invalid or does not match `hidden_size`."""
    try:
        tensors, metadata = (
            _read_safetensors(path) if path.suffix == ".safetensors" else _read_checkpoint(path)
        )
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        expected_format = (
            "a safetensors file" if path.suffix == ".safetensors" else "a PyTorch checkpoint of plain weights"
        )
        cause = (
            error.strerror
            if isinstance(error, OSError) and error.strerror
            else f"it is not {expected_format}"
        )
        raise StartupError(f"cannot read the scorer {path}: {cause}") from None
    try:
        if (version := metadata.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ValueError(f"its format is version {version}, and this release reads {FORMAT_VERSION}")
        length_text = metadata.get("typical_length")
        if length_text is not None and not re.fullmatch(r"[1-9]\d{0,7}", length_text):
            raise ValueError(f"its typical_length, {length_text!r}, is not a number of tokens")
        scores_endings, uses_mean_pooling = (
            metadata.get(name) == "true" for name in ("scores_endings", "pools")
        )
        network, typical_length = (
            _load_network(tensors, hidden_size),
            int(length_text) if length_text else None,
        )
        return ScorerFile(
            network,
            typical_length,
            scores_endings,
            uses_mean_pooling,
            _is_validated(metadata.get("validation")),
        )
    except ValueError as error:
        raise StartupError(f"cannot use the scorer {path}: {error}") from None


def _is_validated(validation_json: str | None) -> bool:
    """Return whether a recorded AUC is significantly above 0.5. A file with no record is trusted."""
    if validation_json is None:
        return True
    try:
        return any(
            validation["questions"] >= _MIN_VALIDATION_QUESTIONS
            and validation["auc"]["scorer"]["100%"]["interval"][0] > 0.5
            for _, validation in json.loads(validation_json)
            if validation
        )
    except (ValueError, LookupError, TypeError):
        return False


def _read_safetensors(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def _read_checkpoint(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    with torch.serialization.safe_globals(_NUMPY_SCALARS):
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    return dict(checkpoint.get("model_state_dict", checkpoint)), {}


def _load_network(tensors: dict[str, Any], hidden_size: int) -> nn.Module:
    input_weight = tensors.get("embed.1.weight", tensors.get("net.0.weight"))
    if not all(map(torch.is_tensor, tensors.values())) or input_weight is None or input_weight.dim() != 2:
        tensor_names = ", ".join(map(str, list(tensors)[:4])) or "nothing"
        raise ValueError(
            f"expected the tensors net.0.weight, net.0.bias and so on, but it holds {tensor_names}"
        )
    if input_weight.shape[1] != hidden_size:
        raise ValueError(
            f"it is for a model of hidden size {input_weight.shape[1]}, and this model's is {hidden_size}"
        )
    network = (
        HistoryScorer(hidden_size)
        if "embed.1.weight" in tensors
        else _build_matching_mlp(tensors, hidden_size)
    )
    expected_tensors = network.state_dict()
    for name in sorted(tensors.keys() | expected_tensors.keys(), key=str):
        if name not in expected_tensors or name not in tensors:
            raise ValueError(f"{name} is {'missing' if name in expected_tensors else 'no part of a scorer'}")
        if tensors[name].shape != expected_tensors[name].shape:
            raise ValueError(
                f"{name} has the shape {list(tensors[name].shape)}, not {list(expected_tensors[name].shape)}"
            )
        if not tensors[name].isfinite().all():
            raise ValueError(f"{name} holds values that are not finite")
    network.load_state_dict(tensors)
    return network.requires_grad_(False)


def _build_matching_mlp(tensors: dict[str, Any], hidden_size: int) -> nn.Module:
    """Build an MLP with the layer count and widths of `tensors`."""
    widths = [hidden_size]
    while f"net.{2 * len(widths)}.weight" in tensors:
        widths.append(tensors.get(f"net.{2 * len(widths) - 2}.bias", torch.ones(1)).numel())
    return build_step_mlp(widths)


def build_step_mlp(widths: list[int]) -> nn.Sequential:
    """Build STEP's MLP. `widths` lists the sizes of the input and of each hidden layer."""
    layers = [layer for sizes in pairwise([*widths, 1]) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return nn.Sequential(OrderedDict(net=nn.Sequential(*layers[:-1], nn.Sigmoid())))
