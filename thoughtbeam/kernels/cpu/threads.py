"""Runs a numba function on torch's OpenMP threads, because a second thread pool would compete with them.

The function takes a *job*: an int64 array that holds the counter of `claim_work` and then the arguments.
"""

import ctypes
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor

WORKER_SIGNATURE = numba.void(numba.types.CPointer(numba.int64))

_gomp_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_gomp_parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
_gomp_parallel.restype = None


def run_on_threads(function: Any, *arguments: Tensor | int) -> None:
    """Call `function` on every thread. `arguments` start at job[1], with each tensor as its address."""
    values = [argument if isinstance(argument, int) else argument.data_ptr() for argument in arguments]
    _gomp_parallel(
        function.address, (ctypes.c_int64 * (len(values) + 1))(0, *values), torch.get_num_threads(), 0
    )


@intrinsic
def cast_to_pointer(_: Any, address: Any) -> Any:
    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())

    return numba.types.voidptr(numba.int64), generate_code


@intrinsic
def claim_work(_: Any, job: Any, count: Any) -> Any:
    """Atomically claim `count` work items for this thread, and return the index of the first."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.atomic_rmw("add", *arguments, "monotonic")

    return numba.int64(job, numba.int64), generate_code
