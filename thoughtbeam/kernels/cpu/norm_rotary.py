"""Implements RMSNorm and rotary embedding as single loops, avoiding the overhead of many torch operators."""

import numba
import numpy as np
import torch
from torch import Tensor

_compile_kernel = numba.njit(cache=True, fastmath=True, error_model="numpy")


def apply_rms_norm(
    x: Tensor, residual: Tensor | None = None, *, weight: np.ndarray, epsilon: float
) -> Tensor | tuple[Tensor, Tensor]:
    """Normalize the last dimension. With `residual`, return the norm of `x + residual`, and that sum."""
    total = x if residual is None else x + residual
    normed = torch.from_numpy(
        _run_rms_norm(_to_float32_array(total).reshape(-1, len(weight)), weight, epsilon)
    )
    normed = normed.view(x.shape).to(x.dtype)
    return normed if residual is None else (normed, total)


def apply_rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor, *, cos_sin_cache: np.ndarray, head_size: int
) -> tuple[Tensor, ...]:
    """Apply NeoX-style rotary embedding. Each row of `cos_sin_cache` has cosines and then sines."""
    position_array = positions.numpy()
    return tuple(
        torch.from_numpy(
            _run_rotary_embedding(
                _to_float32_array(x).reshape(len(position_array), -1, head_size),
                position_array,
                cos_sin_cache,
            )
        )
        .view(x.shape)
        .to(x.dtype)
        for x in (query, key)
    )


def _to_float32_array(x: Tensor) -> np.ndarray:
    return np.ascontiguousarray(x.float().numpy())


@_compile_kernel
def _run_rms_norm(rows: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    normed = np.empty_like(rows)
    for row in range(len(rows)):
        sum_of_squares = np.float32(0)
        for index in range(len(weight)):
            sum_of_squares += rows[row, index] * rows[row, index]
        scale = np.float32(1 / np.sqrt(sum_of_squares / len(weight) + epsilon))
        for index in range(len(weight)):
            normed[row, index] = rows[row, index] * scale * weight[index]
    return normed


@_compile_kernel
def _run_rotary_embedding(heads: np.ndarray, positions: np.ndarray, cos_sin_cache: np.ndarray) -> np.ndarray:
    rotated, half = heads.copy(), cos_sin_cache.shape[1] // 2
    for token in range(len(heads)):
        cos, sin = cos_sin_cache[positions[token], :half], cos_sin_cache[positions[token], half:]
        for head in range(heads.shape[1]):
            first, second = heads[token, head, :half], heads[token, head, half:]
            new_first, new_second = rotated[token, head, :half], rotated[token, head, half:]
            for index in range(half):
                new_first[index] = first[index] * cos[index] - second[index] * sin[index]
                new_second[index] = second[index] * cos[index] + first[index] * sin[index]
    return rotated
