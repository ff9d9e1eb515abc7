"""Fits a scorer to graded traces, which it reads from disk in bounded chunks."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from thoughtbeam.sidecars.history import HistoryScorer
from thoughtbeam.sidecars.scorer_file import build_step_mlp
from thoughtbeam.training import ScorerKind
from thoughtbeam.training.features import Example
from thoughtbeam.training.validation import ScoredTrace

_WIDTHS = {"mlp": 512, "pooled": 64}
_BATCH_SIZE, _EPOCHS = 256, 8
_MIN_STEPS, _MAX_EPOCHS = 1000, 40  # A small data set gets more epochs.
_LEARNING_RATE, _HISTORY_LEARNING_RATE, _WEIGHT_DECAY = 1e-3, 1e-4, 0.1
_SHUFFLE_BUFFER_BYTES = 256 << 20


class _Batch(NamedTuple):
    hidden: Tensor
    """[rows, size]"""
    labels: Tensor
    prior: Tensor
    """The log-odds of a correct trace for the row's question."""


def train_network(
    kind: ScorerKind,
    examples: Sequence[Example],
    seed: int,
    on_progress: Callable[[int, int], None],
) -> nn.Module:
    """Train on each state with its trace's label. `on_progress` gets the finished and total epoch counts.

    The loss is given each question's difficulty, so the network only has to rank traces within a question.
    """
    torch.manual_seed(seed)
    rng = random.Random(seed)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    mean, std = (moment.to(device) for moment in _compute_moments(examples))
    priors, is_history = _compute_priors(examples), kind == "history"
    network: Any = (
        HistoryScorer(len(mean)) if is_history else build_step_mlp([len(mean), _WIDTHS[kind]])
    ).to(device)
    compute_logits = (
        network if is_history else lambda hidden: network.net[:-1]((hidden - mean) / std).squeeze(1)
    )

    steps_per_epoch = (
        len(examples)
        if is_history
        else math.ceil(sum(example.state_count for example in examples) / _BATCH_SIZE)
    )
    epoch_count = min(max(_EPOCHS, _MIN_STEPS // steps_per_epoch), _MAX_EPOCHS)
    learning_rate = _HISTORY_LEARNING_RATE if is_history else _LEARNING_RATE
    optimizer = torch.optim.AdamW(network.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epoch_count * steps_per_epoch)
    for epoch in range(epoch_count):
        on_progress(epoch, epoch_count)
        traces = (
            _build_batch(example, priors[example.question_position])
            for example in rng.sample(examples, len(examples))
        )
        for batch in traces if is_history else _shuffle_rows(traces):
            hidden, labels, prior = (part.to(device).float() for part in batch)
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(compute_logits(hidden) + prior, labels).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
            schedule.step()

    network.requires_grad_(False)
    if not is_history:  # The file format has no field for standardization, so fold it into the first layer.
        first_layer = network.net[0]
        first_layer.weight /= std
        first_layer.bias -= first_layer.weight @ mean
    return network


def score_example(network: nn.Module, example: Example) -> ScoredTrace:
    """Return the scores of the example's thoughts, as an engine would compute them."""
    states = example.load_states()
    outputs = network(_to_hidden_tensor(states).to(next(network.parameters()).device).float())
    scores = (outputs.sigmoid() if isinstance(network, HistoryScorer) else outputs.squeeze(1)).cpu().numpy()
    ends, first_rows, row_counts = np.unique(states["end"], return_index=True, return_counts=True)
    signals = {
        "scorer": np.add.reduceat(scores, first_rows) / row_counts,
        "confidence": states["confidence"][first_rows],
    }
    return ScoredTrace(example.question_position, example.is_correct, example.token_count, ends, signals)


def _to_hidden_tensor(states: np.ndarray) -> Tensor:
    return torch.from_numpy(states["hidden"].copy()).nan_to_num_()


def _build_batch(example: Example, prior: float) -> _Batch:
    columns = (torch.full((example.state_count,), float(value)) for value in (example.is_correct, prior))
    return _Batch(_to_hidden_tensor(example.load_states()), *columns)


def _shuffle_rows(traces: Iterator[_Batch]) -> Iterator[_Batch]:
    for first_trace in traces:
        buffer, byte_count = [first_trace], 0
        while byte_count < _SHUFFLE_BUFFER_BYTES and (trace := next(traces, None)):
            buffer.append(trace)
            byte_count += trace.hidden.nbytes
        parts = [torch.cat(part) for part in zip(*buffer, strict=True)]
        for rows in torch.randperm(len(parts[0])).split(_BATCH_SIZE):
            yield _Batch(*(part[rows] for part in parts))


def _compute_priors(examples: Sequence[Example]) -> dict[int, float]:
    counts = Counter((example.question_position, example.is_correct) for example in examples)
    return {
        question: math.log((counts[question, True] + 0.5) / (counts[question, False] + 0.5))
        for question, _ in counts
    }


def _compute_moments(examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation of each feature."""
    states = (_to_hidden_tensor(example.load_states()).double() for example in examples)
    sums = sum(torch.stack([hidden.sum(0), hidden.square().sum(0)]) for hidden in states)
    mean, square = torch.as_tensor(sums) / sum(example.state_count for example in examples)
    return mean.float(), (square - mean**2).clamp(min=1e-4).sqrt().float()
