"""Computes each token's final attention output, by merging its partial outputs with its own tail.

The tail is read in place from the KV cache. Attention scores are in base 2.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from thoughtbeam.kernels.cpu.simd import DTYPE_BYTES, FLOAT, INT32, MASK_VALUE, VectorBuilder
from thoughtbeam.kernels.cpu.threads import WORKER_SIGNATURE, cast_to_pointer, claim_work

_PAGE_SIZE = 16  # The scores of one page fill one vector. The block size is a multiple of this.


@numba.njit(error_model="numpy")
def get_cache_offset(
    block_table: np.ndarray, position: int, head: int, num_kv_heads: int, block_size: int
) -> int:
    """Return the index of the key at `position` among all the keys in the KV cache."""
    return (block_table[position // block_size] * num_kv_heads + head) * block_size + position % block_size


@intrinsic(prefer_literal=True)
def _accumulate_page(_: Any, group_size: Any, head_size: Any, dtype: Any, job: Any) -> Any:
    """Add the first tokens of a page to the online softmax of one KV head's query group.

    `job` holds the addresses of the queries, the page, the next page, the accumulators, the row maxima and
    the row sums, and then the token count.
    """
    signature = numba.void(group_size, head_size, dtype, numba.types.UniTuple(numba.int64, 7))
    group_size, head_size, dtype = (constant.literal_value for constant in signature.args[:3])
    token_bytes = 2 * head_size * DTYPE_BYTES[dtype]

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        queries, page, next_page, accumulators, row_max, row_sum, token_count = cgutils.unpack_tuple(
            builder, arguments[3]
        )
        head_simd, page_simd = VectorBuilder(builder, head_size), VectorBuilder(builder, _PAGE_SIZE)
        scores, accumulator = (
            cgutils.alloca_once(builder, page_simd.type),
            cgutils.alloca_once(builder, head_simd.type),
        )
        score_pointer = builder.bitcast(scores, FLOAT.as_pointer())
        for group_index in range(group_size):
            query = head_simd.load(queries, group_index)
            builder.store(page_simd.broadcast(MASK_VALUE), scores)
            with cgutils.for_range(builder, token_count) as loop:
                key = head_simd.load(head_simd.offset_address(page, loop.index, token_bytes), 0, dtype)
                products = builder.fmul(query, key, flags=("reassoc", "contract"))
                builder.store(head_simd.sum(products), builder.gep(score_pointer, [loop.index]))

            max_pointer, sum_pointer = (
                page_simd.get_pointer(row_max, FLOAT, group_index),
                page_simd.get_pointer(row_sum, FLOAT, group_index),
            )
            old_max = page_simd.broadcast(builder.load(max_pointer))
            lane_max = page_simd.max(builder.load(scores), old_max)
            new_max = page_simd.call_intrinsic(
                f"llvm.vector.reduce.fmax.v{_PAGE_SIZE}f32", FLOAT, lane_max, flags=("nnan",)
            )
            builder.store(new_max, max_pointer)
            weights, rescale_factors = (
                page_simd.exp2(builder.fsub(exponents, page_simd.broadcast(new_max)))
                for exponents in (builder.load(scores), old_max)
            )
            rescale_factor = builder.extract_element(rescale_factors, INT32(0))
            builder.store(weights, scores)
            builder.store(
                builder.fadd(builder.fmul(builder.load(sum_pointer), rescale_factor), page_simd.sum(weights)),
                sum_pointer,
            )

            builder.store(
                builder.fmul(head_simd.load(accumulators, group_index), head_simd.broadcast(rescale_factor)),
                accumulator,
            )
            with cgutils.for_range(builder, token_count) as loop:
                for cache_line in range(group_index, token_bytes // 64, group_size):
                    head_simd.prefetch(
                        head_simd.offset_address(
                            head_simd.offset_address(next_page, loop.index, token_bytes), cache_line, 64
                        )
                    )
                value = head_simd.load(head_simd.offset_address(page, loop.index, token_bytes), 1, dtype)
                weight = head_simd.broadcast(builder.load(builder.gep(score_pointer, [loop.index])))
                builder.store(head_simd.fma(weight, value, builder.load(accumulator)), accumulator)
            head_simd.store(builder.load(accumulator), accumulators, group_index)

    return signature, generate_code


@cache
def compile_tails_kernel(
    num_kv_heads: int, group_size: int, head_size: int, block_size: int, dtype: str
) -> Any:
    """Compile a worker for `run_on_threads`. `CpuAttention.__call__` builds its job."""
    token_bytes = 2 * head_size * DTYPE_BYTES[dtype]

    @numba.cfunc(WORKER_SIGNATURE, cache=True, error_model="numpy")
    def run_worker(job: Any) -> None:
        token_count, pair_count, row_count, table_width = job[5], job[6], job[7], job[8]
        partial_outputs = numba.carray(
            cast_to_pointer(job[3]), (pair_count, num_kv_heads, group_size, head_size + 1), np.float32
        )
        block_tables = numba.carray(cast_to_pointer(job[4]), (row_count, table_width), np.int64)
        tails = numba.carray(cast_to_pointer(job[9]), (token_count, 5), np.int64)
        token_pairs = numba.carray(cast_to_pointer(job[10]), pair_count, np.int64)
        output = numba.carray(
            cast_to_pointer(job[11]), (token_count, num_kv_heads, group_size, head_size), np.float32
        )
        row_max, row_sum = np.empty(group_size, np.float32), np.empty(group_size, np.float32)

        work_index = claim_work(job, 1)
        while work_index < token_count * num_kv_heads:
            token, head = divmod(work_index, num_kv_heads)
            first_pair, end_pair, row, start, stop = tails[token]
            accumulators = output[token, head]
            accumulators[:], row_max[:], row_sum[:] = 0, MASK_VALUE, 0
            for group_index in range(group_size):
                for pair in token_pairs[first_pair:end_pair]:
                    row_max[group_index] = max(
                        row_max[group_index], partial_outputs[pair, head, group_index, head_size]
                    )
                for pair in token_pairs[first_pair:end_pair]:
                    weight = np.exp2(
                        partial_outputs[pair, head, group_index, head_size] - row_max[group_index]
                    )
                    row_sum[group_index] += weight
                    for feature in range(head_size):
                        accumulators[group_index, feature] += (
                            weight * partial_outputs[pair, head, group_index, feature]
                        )
            for page_start in range(start, stop, _PAGE_SIZE):
                prefetch_position = min(page_start + _PAGE_SIZE, stop - 1)
                page_job = (
                    job[1] + work_index * group_size * head_size * 4,
                    job[2]
                    + get_cache_offset(block_tables[row], page_start, head, num_kv_heads, block_size)
                    * token_bytes,
                    job[2]
                    + get_cache_offset(block_tables[row], prefetch_position, head, num_kv_heads, block_size)
                    * token_bytes,
                    np.int64(accumulators.ctypes.data),
                    np.int64(row_max.ctypes.data),
                    np.int64(row_sum.ctypes.data),
                    min(_PAGE_SIZE, stop - page_start),
                )
                _accumulate_page(group_size, head_size, dtype, page_job)
            for group_index in range(group_size):
                inverse_sum = np.float32(1) / row_sum[group_index]
                for feature in range(head_size):
                    accumulators[group_index, feature] *= inverse_sum
            work_index = claim_work(job, 1)

    return run_worker
