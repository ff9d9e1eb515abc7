"""Computes attention of many queries over the same keys, for a shared segment or a prefill.

Each SIMD lane holds one query, and a *panel* is up to three vectors of queries. Keys and values are only
broadcast, so they need no transposing, and the softmax never sums across lanes. Scores are in base 2.
"""

import math
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from thoughtbeam.kernels.cpu.simd import DTYPE_BYTES, FLOAT, INT64, MASK_VALUE, VectorBuilder
from thoughtbeam.kernels.cpu.tails import get_cache_offset
from thoughtbeam.kernels.cpu.threads import WORKER_SIGNATURE, cast_to_pointer, claim_work

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8

_MAX_PANEL_VECTORS = 3  # 4 x 3 accumulators and 4 operands fill AVX2's 16 registers.
_CHUNK_SIZE = 128  # This many keys stay in the CPU cache while every panel reads them.
_ROW_PADDING = 16  # Without padding, a chunk's rows would map to only a few CPU cache sets.
# After its queries and accumulators, a panel has rows for the maxima, sums, key limits and rescale factors.
_STATE_ROW_COUNT = 4


@intrinsic(prefer_literal=True)
def _copy_token(_: Any, size: Any, dtype: Any, source: Any, target: Any) -> Any:
    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        token = VectorBuilder(builder, size.literal_value)
        token.store(token.load(arguments[2], dtype=dtype.literal_value), arguments[3])

    return numba.void(size, dtype, numba.int64, numba.int64), generate_code


@intrinsic(prefer_literal=True)
def _accumulate_chunk(_: Any, lanes: Any, width: Any, head_size: Any, job: Any) -> Any:
    """Add a chunk of keys and values to the online softmax of a panel of `width` vectors.

    `job` holds the addresses of the panel, the chunk, the score buffer and the memory to prefetch, and then
    the chunk's start position and length.
    """
    signature = numba.void(lanes, width, head_size, numba.types.UniTuple(numba.int64, 6))
    lanes, width, head_size = (constant.literal_value for constant in signature.args[:3])
    panel_row_bytes, chunk_row_bytes = 4 * lanes * _MAX_PANEL_VECTORS, 4 * (2 * head_size + _ROW_PADDING)
    tile_height = math.gcd(8 if width == 1 else 4, head_size)
    columns = range(width)

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        queries, keys, scores, prefetch_address, chunk_start, token_count = cgutils.unpack_tuple(
            builder, arguments[3]
        )
        simd = VectorBuilder(builder, lanes)
        offset_address, load, store = simd.offset_address, simd.load, simd.store
        accumulators, values = (
            offset_address(queries, head_size, panel_row_bytes),
            offset_address(keys, head_size, 4),
        )
        row_max, row_sum, key_limits, rescale_factors = (
            offset_address(accumulators, head_size + row, panel_row_bytes) for row in range(_STATE_ROW_COUNT)
        )

        def get_position(token: ir.Value) -> ir.Value:
            return builder.sitofp(builder.add(chunk_start, token), FLOAT)

        def emit_matmul(
            target: ir.Value,
            rescale_factors: Any,
            left: ir.Value,
            strides: tuple[int, int],
            right: ir.Value,
            depth: Any,
        ) -> None:
            """Emit `target = target * rescale_factors + left @ right` for `tile_height` rows.

            `strides` are those of `left`, in floats.
            """
            tile = {}
            for row, column in np.ndindex(tile_height, width):
                start = simd.broadcast(0.0)
                if rescale_factors is not None:
                    start = builder.fmul(
                        load(offset_address(target, row, panel_row_bytes), column),
                        load(rescale_factors, column),
                    )
                tile[row, column] = cgutils.alloca_once_value(builder, start)
            with cgutils.for_range(builder, depth) as loop:
                operands = [
                    load(offset_address(right, loop.index, panel_row_bytes), column) for column in columns
                ]
                for row in range(tile_height):
                    factor = simd.load_broadcast(
                        offset_address(left, loop.index, 4 * strides[1]), row * strides[0]
                    )
                    for column in columns:
                        total = tile[row, column]
                        builder.store(simd.fma(factor, operands[column], builder.load(total)), total)
            for (row, column), total in tile.items():
                store(builder.load(total), offset_address(target, row, panel_row_bytes), column)

        with cgutils.for_range_slice(builder, INT64(0), token_count, INT64(tile_height)) as (token, _):
            target, left = (
                offset_address(scores, token, panel_row_bytes),
                offset_address(keys, token, chunk_row_bytes),
            )
            emit_matmul(target, None, left, (chunk_row_bytes // 4, 1), queries, INT64(head_size))

        # One wide vector for a whole row lets the CPU overlap long dependency chains. Such a value must not
        # outlive its basic block, or LLVM scalarizes it.
        panel_simd = VectorBuilder(builder, lanes * width)
        needs_mask = builder.fcmp_ordered(
            "<", builder.load(panel_simd.get_pointer(key_limits, FLOAT)), get_position(token_count)
        )
        with builder.if_then(needs_mask), cgutils.for_range(builder, token_count) as loop:
            row = offset_address(scores, loop.index, panel_row_bytes)
            is_visible = builder.fcmp_ordered(
                "<", panel_simd.broadcast(get_position(loop.index)), panel_simd.load(key_limits)
            )
            panel_simd.store(
                builder.select(is_visible, panel_simd.load(row), panel_simd.broadcast(MASK_VALUE)), row
            )
        max_pointers = [cgutils.alloca_once_value(builder, load(row_max, column)) for column in columns]
        with cgutils.for_range(builder, token_count) as loop:
            for column, column_max in enumerate(max_pointers):
                score = load(offset_address(scores, loop.index, panel_row_bytes), column)
                builder.store(simd.max(builder.load(column_max), score), column_max)
        for column, column_max in enumerate(map(builder.load, max_pointers)):
            rescale_factor = simd.exp2(builder.fsub(load(row_max, column), column_max))
            store(builder.fmul(load(row_sum, column), rescale_factor), row_sum, column)
            store(rescale_factor, rescale_factors, column)
            store(column_max, row_max, column)
        with cgutils.for_range(builder, token_count) as loop:
            panel_simd.prefetch(offset_address(prefetch_address, loop.index, 64))
            row = offset_address(scores, loop.index, panel_row_bytes)
            weights = panel_simd.exp2(builder.fsub(panel_simd.load(row), panel_simd.load(row_max)))
            panel_simd.store(weights, row)
            panel_simd.store(builder.fadd(panel_simd.load(row_sum), weights), row_sum)

        with cgutils.for_range_slice(builder, INT64(0), INT64(head_size), INT64(tile_height)) as (feature, _):
            target, left = (
                offset_address(accumulators, feature, panel_row_bytes),
                offset_address(values, feature, 4),
            )
            emit_matmul(target, rescale_factors, left, (1, chunk_row_bytes // 4), scores, token_count)

    return signature, generate_code


@numba.njit
def _allocate_aligned_zeros(count: int) -> np.ndarray:
    """Allocate `count` float32 zeros that start on a cache line."""
    buffer = np.zeros(count + 16, np.float32)
    offset = -(np.int64(buffer.ctypes.data) // 4) % 16
    return buffer[offset : offset + count]


@cache
def compile_segments_kernel(
    num_kv_heads: int, group_size: int, head_size: int, block_size: int, dtype: str, lanes: int
) -> Any:
    """Compile a worker for `run_on_threads`. `CpuAttention.__call__` builds its job."""
    token_size, panel_size = 2 * head_size, lanes * _MAX_PANEL_VECTORS
    token_bytes, panel_rows = token_size * DTYPE_BYTES[dtype], token_size + _STATE_ROW_COUNT

    @numba.cfunc(WORKER_SIGNATURE, cache=True, error_model="numpy")
    def run_worker(job: Any) -> None:
        token_count, pair_count, row_count, table_width, item_count = job[5], job[6], job[7], job[8], job[9]
        query = numba.carray(
            cast_to_pointer(job[1]), (token_count, num_kv_heads, group_size, head_size), np.float32
        )
        partial_outputs = numba.carray(
            cast_to_pointer(job[3]), (pair_count, num_kv_heads, group_size, head_size + 1), np.float32
        )
        block_tables = numba.carray(cast_to_pointer(job[4]), (row_count, table_width), np.int64)
        work_items = numba.carray(cast_to_pointer(job[10]), (item_count, 5), np.int64)
        pairs = numba.carray(cast_to_pointer(job[11]), (pair_count, 2), np.int64)
        chunk = _allocate_aligned_zeros(_CHUNK_SIZE * (token_size + _ROW_PADDING)).reshape(_CHUNK_SIZE, -1)
        scores = _allocate_aligned_zeros(_CHUNK_SIZE * panel_size)

        work_index = claim_work(job, 1)
        while work_index < item_count * num_kv_heads:
            item, head = divmod(work_index, num_kv_heads)
            first_pair, end_pair, row, start, stop = work_items[item]
            query_count = (end_pair - first_pair) * group_size
            panels = _allocate_aligned_zeros(-(-query_count // panel_size) * panel_rows * panel_size).reshape(
                -1, panel_rows, panel_size
            )
            panels[:, token_size] = MASK_VALUE
            for index in range(query_count):
                (panel, lane), (pair, group_index) = divmod(index, panel_size), divmod(index, group_size)
                token, limit = pairs[first_pair + pair]
                for feature in range(head_size):
                    panels[panel, feature, lane] = query[token, head, group_index, feature]
                panels[panel, token_size + 2, lane] = limit

            for chunk_start in range(start, stop, _CHUNK_SIZE):
                length = min(_CHUNK_SIZE, stop - chunk_start)
                for token in range(length):
                    source = (
                        job[2]
                        + get_cache_offset(
                            block_tables[row], chunk_start + token, head, num_kv_heads, block_size
                        )
                        * token_bytes
                    )
                    _copy_token(token_size, dtype, source, np.int64(chunk[token].ctypes.data))
                for panel in range(len(panels)):
                    used_lanes = min(panel_size, query_count - panel * panel_size)
                    visible_key_count = min(
                        length,
                        pairs[first_pair + (panel * panel_size + used_lanes - 1) // group_size, 1]
                        - chunk_start,
                    )
                    prefetch_position = min(
                        chunk_start + _CHUNK_SIZE + panel * _CHUNK_SIZE * 64 // token_bytes, stop - 1
                    )
                    chunk_job = (
                        np.int64(panels[panel].ctypes.data),
                        np.int64(chunk.ctypes.data),
                        np.int64(scores.ctypes.data),
                        job[2]
                        + get_cache_offset(
                            block_tables[row], prefetch_position, head, num_kv_heads, block_size
                        )
                        * token_bytes,
                        chunk_start,
                        max(0, visible_key_count),
                    )
                    if used_lanes > 2 * lanes:
                        _accumulate_chunk(lanes, 3, head_size, chunk_job)
                    elif used_lanes > lanes:
                        _accumulate_chunk(lanes, 2, head_size, chunk_job)
                    else:
                        _accumulate_chunk(lanes, 1, head_size, chunk_job)

            for index in range(query_count):
                (panel, lane), (pair, group_index) = divmod(index, panel_size), divmod(index, group_size)
                part, total = (
                    partial_outputs[first_pair + pair, head, group_index],
                    panels[panel, token_size + 1, lane],
                )
                inverse_sum = np.float32(1) / total
                for feature in range(head_size):
                    part[feature] = panels[panel, head_size + feature, lane] * inverse_sum
                part[head_size] = panels[panel, token_size, lane] + np.log2(total)
            work_index = claim_work(job, 1)

    return run_worker
