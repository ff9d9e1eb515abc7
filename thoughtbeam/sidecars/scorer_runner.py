"""Runs the device part of a scorer, which reads hidden states, on a side stream."""

import copy

import torch
from torch import Tensor, nn

from thoughtbeam.sidecars.history import HistoryScorer
from thoughtbeam.sidecars.streams import AsyncHostCopy, SideStream


class ScorerRunner:
    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self._network = copy.deepcopy(network.embed if isinstance(network, HistoryScorer) else network).to(
            device
        )
        self._stream = SideStream(device)

    def start_scoring(self, hidden_states: Tensor) -> AsyncHostCopy:
        """Launch the network on `hidden_states` [rows, hidden_size].

        STEP's MLP outputs scores, and the history-aware scorer outputs embeddings. Every row is scored,
        because selecting only the thought boundaries would need a GPU-to-host sync.
        """
        return self._stream.launch(lambda rows: self._network(rows.float()).squeeze(1), hidden_states)
