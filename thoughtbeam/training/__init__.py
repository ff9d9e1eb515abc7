"""Trains a scorer: collects hidden states, fits a network and validates it."""

from typing import Literal

# Declared here so that the command line can list the values without importing torch.
ScorerKind = Literal["mlp", "pooled", "history"]

DEFAULT_TUNING_COST = 8.0
