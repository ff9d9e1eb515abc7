"""Implements Gambit's history-aware scorer: one causal transformer layer over a trace's thoughts."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

EMBEDDING_SIZE = 256
_NUM_HEADS = 4
_INTERMEDIATE_SIZE = 1024
_ROTARY_BASE = 10_000


class HistoryScorer(nn.Module):
    """Scores a thought given the earlier ones. In an engine, only `embed` runs on the model's device."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.LayerNorm(hidden_size), nn.Linear(hidden_size, EMBEDDING_SIZE), nn.GELU()
        )
        self.attention_norm = nn.LayerNorm(EMBEDDING_SIZE)
        self.query_key_value = nn.Linear(EMBEDDING_SIZE, 3 * EMBEDDING_SIZE)
        self.attention_output = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE)
        self.mlp_norm = nn.LayerNorm(EMBEDDING_SIZE)
        self.gate_and_up = nn.Linear(EMBEDDING_SIZE, 2 * _INTERMEDIATE_SIZE)
        self.down = nn.Linear(_INTERMEDIATE_SIZE, EMBEDDING_SIZE)
        self.head = nn.Sequential(nn.LayerNorm(EMBEDDING_SIZE), nn.Linear(EMBEDDING_SIZE, 1))

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Return the logit after each thought, from a trace's `hidden_states` [thoughts, hidden_size]."""
        thoughts = self.embed(hidden_states)
        queries, keys_and_values = self._project_qkv(thoughts, start_position=0)
        return self._compute_logits(thoughts, queries, keys_and_values)

    def score_next_thought(self, embedding: np.ndarray, scorer_state: bytearray) -> float:
        """Score one thought, and append its float16 key and value to the KV cache in `scorer_state`."""
        thought = torch.tensor(embedding)[None]
        query, new_kv = self._project_qkv(
            thought, start_position=len(scorer_state) // (2 * EMBEDDING_SIZE * 2)
        )
        scorer_state += new_kv.half().numpy().tobytes()
        cached_kv = (
            torch.frombuffer(scorer_state, dtype=torch.float16)
            .float()
            .view(-1, 2, _NUM_HEADS, EMBEDDING_SIZE // _NUM_HEADS)
        )
        return float(self._compute_logits(thought, query, cached_kv).sigmoid().nan_to_num())

    def _project_qkv(self, thoughts: Tensor, start_position: int) -> tuple[Tensor, Tensor]:
        """Return queries [thoughts, heads, size], and stacked keys and values [thoughts, 2, heads, size]."""
        query, key, value = (
            self.query_key_value(self.attention_norm(thoughts))
            .view(len(thoughts), 3, _NUM_HEADS, -1)
            .unbind(1)
        )
        half_size = query.shape[2] // 2
        positions = torch.arange(start_position, start_position + len(thoughts), device=thoughts.device)
        angles = positions[:, None, None] * _ROTARY_BASE ** -(
            torch.arange(half_size, device=thoughts.device) / half_size
        )
        cos, sin = angles.cos(), angles.sin()

        def apply_rotary_embedding(x: Tensor) -> Tensor:
            first_half, second_half = x.chunk(2, -1)
            return torch.cat([first_half * cos - second_half * sin, second_half * cos + first_half * sin], -1)

        return apply_rotary_embedding(query), torch.stack([apply_rotary_embedding(key), value], 1)

    def _compute_logits(self, thoughts: Tensor, queries: Tensor, keys_and_values: Tensor) -> Tensor:
        """Return one logit for each row of `thoughts`, which holds all of a trace's thoughts or its last."""
        keys, values = keys_and_values.permute(1, 2, 0, 3)
        attended = scaled_dot_product_attention(
            queries.transpose(0, 1), keys, values, is_causal=len(thoughts) > 1
        )
        thoughts = thoughts + self.attention_output(attended.transpose(0, 1).flatten(1))
        gate, up = self.gate_and_up(self.mlp_norm(thoughts)).chunk(2, -1)
        return self.head(thoughts + self.down(silu(gate) * up)).squeeze(1)
