"""Computes float32 matrix products with weights stored as bfloat16, on CPUs without BF16 support.

Decoding a few traces is bound by reading the weights. Most models are published in bfloat16, which
is the upper half of a float32, so this reads half the bytes and loses nothing.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from thoughtbeam.kernels.cpu.simd import FLOAT, INT32, INT64, VectorBuilder
from thoughtbeam.kernels.cpu.threads import WORKER_SIGNATURE, cast_to_pointer, claim_work, run_on_threads

_LANES = 8  # An AVX2 register holds 8 floats.
_PANEL_SIZE = 2 * _LANES  # A panel's outputs are computed together. Each 32-bit word packs two weights.
_MAX_TILE_ROWS = 6  # Six rows need 12 accumulators and 3 operands, of the 16 registers.
_BLOCK_ROWS = 66  # This many input rows stay in the CPU cache while every panel reads them.
_PANELS_PER_CLAIM = 6
_UNROLL = 4
_PREFETCH_WORDS = 256


def can_pack_weight(weight: Tensor) -> bool:
    """Return whether `PackedWeight` represents this float32 `weight` [outputs, inputs] exactly."""
    has_supported_shape = weight.shape[0] % _PANEL_SIZE == weight.shape[1] % _UNROLL == 0
    return has_supported_shape and not (weight.detach().contiguous().numpy().view(np.uint16)[:, ::2]).any()


class PackedWeight:
    def __init__(self, weight: Tensor) -> None:
        halves = weight.detach().bfloat16().view(-1, 2, _LANES, weight.shape[1])
        # [panels, inputs, lanes]: a word's lower half is for output `lane`, its upper for `lane + 8`.
        self._packed_weights = halves.permute(0, 3, 2, 1).contiguous()

    def multiply(self, rows: Tensor) -> Tensor:
        """Return `rows @ weight.T`, for float32 `rows` [..., input_size]."""
        panel_count, input_size = self._packed_weights.shape[:2]
        assert rows.dtype == torch.float32 and rows.shape[-1] == input_size
        rows = rows.contiguous()
        output = rows.new_empty((*rows.shape[:-1], panel_count * _PANEL_SIZE))
        run_on_threads(
            _run_worker,
            rows,
            self._packed_weights,
            output,
            rows.numel() // input_size,
            input_size,
            panel_count,
        )
        return output


def _build_tile_kernel(height: int) -> Callable[..., None]:
    """Build an intrinsic that multiplies `height` input rows by one panel of the weight."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        rows, packed_weights, output = (
            context.make_array(value_type)(context, builder, value)
            for value_type, value in zip(signature.args[:3], arguments[:3], strict=True)
        )
        first_row, panel = arguments[3:]
        input_size, output_size = (builder.extract_value(array.shape, 1) for array in (rows, output))
        simd = VectorBuilder(builder, _LANES)

        def get_row_address(array: Any, row_index: ir.Value, width: ir.Value) -> ir.Value:
            return builder.ptrtoint(builder.gep(array.data, [builder.mul(row_index, width)]), INT64)

        # Hide the mask from LLVM, which would emit a blend that competes with FMA for ports on some CPUs.
        mask = builder.asm(ir.FunctionType(INT32, [INT32]), "", "=r,0", [INT32(-65536)], side_effect=False)
        mask = builder.bitcast(simd.broadcast(builder.bitcast(mask, FLOAT)), simd.int32_type)
        row_indices = [builder.add(first_row, INT64(row)) for row in range(height)]
        accumulators = [
            [cgutils.alloca_once_value(builder, simd.broadcast(0.0)) for _ in range(2)] for _ in row_indices
        ]
        weights = get_row_address(packed_weights, builder.mul(panel, input_size), INT64(_LANES))
        with cgutils.for_range_slice(builder, INT64(0), input_size, INT64(_UNROLL)) as (column, _):
            source = simd.offset_address(weights, column, 4 * _LANES)
            for step in range(_UNROLL):
                if step % 2 == 0:
                    simd.prefetch(simd.offset_address(source, _PREFETCH_WORDS + step * _LANES, 4))
                pairs = builder.bitcast(simd.load(source, step), simd.int32_type)
                halves = builder.shl(pairs, simd.int32_type([16] * _LANES)), builder.and_(pairs, mask)
                for row_index, row_accumulators in zip(row_indices, accumulators, strict=True):
                    value = simd.load_broadcast(
                        simd.offset_address(get_row_address(rows, row_index, input_size), column, 4), step
                    )
                    for half, accumulator in zip(halves, row_accumulators, strict=True):
                        weight = builder.bitcast(half, simd.type)
                        builder.store(simd.fma(value, weight, builder.load(accumulator)), accumulator)
        for row_index, row_accumulators in zip(row_indices, accumulators, strict=True):
            for offset, accumulator in enumerate(row_accumulators):
                simd.store(
                    builder.load(accumulator),
                    simd.offset_address(
                        get_row_address(output, row_index, output_size), panel, 4 * _PANEL_SIZE
                    ),
                    offset,
                )

    @intrinsic
    def multiply_tile(_: Any, rows: Any, packed_weights: Any, output: Any, first_row: Any, panel: Any) -> Any:
        return numba.void(rows, packed_weights, output, numba.int64, numba.int64), generate_code

    return multiply_tile


_multiply_tile_1, _multiply_tile_2, _multiply_tile_3, _multiply_tile_4, _multiply_tile_5, _multiply_tile_6 = (
    _build_tile_kernel(height) for height in range(1, _MAX_TILE_ROWS + 1)
)


@numba.njit
def _multiply_panels(
    rows: np.ndarray, packed_weights: np.ndarray, output: np.ndarray, start: int, stop: int
) -> None:
    for block in range(0, len(rows), _BLOCK_ROWS):
        end = min(block + _BLOCK_ROWS, len(rows))
        for panel in range(start, stop):
            row = block
            for tiles_left in range(-((block - end) // _MAX_TILE_ROWS), 0, -1):
                # Balance the heights, because short tiles are the least efficient.
                height = (end - row) // tiles_left
                if height == 6:
                    _multiply_tile_6(rows, packed_weights, output, row, panel)
                elif height == 5:
                    _multiply_tile_5(rows, packed_weights, output, row, panel)
                elif height == 4:
                    _multiply_tile_4(rows, packed_weights, output, row, panel)
                elif height == 3:
                    _multiply_tile_3(rows, packed_weights, output, row, panel)
                elif height == 2:
                    _multiply_tile_2(rows, packed_weights, output, row, panel)
                else:
                    _multiply_tile_1(rows, packed_weights, output, row, panel)
                row += height


@numba.cfunc(WORKER_SIGNATURE, cache=True)
def _run_worker(job: Any) -> None:
    """Claim and multiply panels on this thread until none is left."""
    row_count, input_size, panel_count = job[4], job[5], job[6]
    rows = numba.carray(cast_to_pointer(job[1]), (row_count, input_size), np.float32)
    packed_weights = numba.carray(cast_to_pointer(job[2]), (panel_count, input_size, _LANES), np.float32)
    output = numba.carray(cast_to_pointer(job[3]), (row_count, panel_count * _PANEL_SIZE), np.float32)
    start = claim_work(job, _PANELS_PER_CLAIM)
    while start < panel_count:
        _multiply_panels(rows, packed_weights, output, start, min(start + _PANELS_PER_CLAIM, panel_count))
        start = claim_work(job, _PANELS_PER_CLAIM)
