"""Generates float32 SIMD code with LLVM's vector types, which numba does not expose."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
DTYPE_BYTES = {"torch.float32": 4, "torch.float16": 2, "torch.bfloat16": 2}
MASK_VALUE = -1e30  # This is a masked key's score. It is finite, so that subtracting it gives no NaN.

_FAST_MATH_FLAGS = ("contract", "nsz", "nnan")
_MIN_EXPONENT = -64.0  # Lower exponents add nothing to a softmax, and may produce slow denormals.
_ROUNDING_CONSTANT = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's last bits.
_EXP2_POLYNOMIAL = np.polynomial.Chebyshev.interpolate(np.exp2, 5, (-0.5, 0.5)).convert(
    kind=np.polynomial.Polynomial
)


class VectorBuilder:
    """Emits LLVM IR for vectors of `lanes` floats. Methods are named after the instructions they emit.

    Addresses are 64-bit integers.
    """

    def __init__(self, builder: ir.IRBuilder, lanes: int) -> None:
        self._builder = builder
        self.lanes = lanes
        self.type = ir.VectorType(FLOAT, lanes)
        self.int32_type = ir.VectorType(INT32, lanes)

    def offset_address(self, address: ir.Value, index: ir.Value | int, stride: ir.Value | int) -> ir.Value:
        index, stride = (INT64(value) if isinstance(value, int) else value for value in (index, stride))
        return self._builder.add(address, self._builder.mul(index, stride))

    def get_pointer(self, address: ir.Value, value_type: ir.Type, offset: int = 0) -> ir.Value:
        return self._builder.gep(self._builder.inttoptr(address, value_type.as_pointer()), [INT64(offset)])

    def load(self, address: ir.Value, offset: int = 0, dtype: str = "torch.float32") -> ir.Value:
        """Load the vector that is `offset` vectors past `address`, and convert it from `dtype` to float32."""
        builder = self._builder
        element_types = {
            "torch.float32": FLOAT,
            "torch.float16": ir.HalfType(),
            "torch.bfloat16": ir.IntType(16),
        }
        start = self.get_pointer(address, element_types[dtype], offset * self.lanes)
        value_type = ir.VectorType(element_types[dtype], self.lanes)
        values = builder.load(builder.bitcast(start, value_type.as_pointer()), align=2)
        if dtype == "torch.bfloat16":  # A bfloat16 is the upper half of a float32.
            bits = builder.shl(builder.zext(values, self.int32_type), self.int32_type([16] * self.lanes))
            return builder.bitcast(bits, self.type)
        return values if value_type == self.type else builder.fpext(values, self.type)

    def store(self, value: ir.Value, address: ir.Value, offset: int = 0) -> None:
        start = self.get_pointer(address, FLOAT, offset * self.lanes)
        self._builder.store(value, self._builder.bitcast(start, self.type.as_pointer()), align=4)

    def broadcast(self, value: ir.Value | float) -> ir.Value:
        if isinstance(value, float):
            return self.type([value] * self.lanes)
        first = self._builder.insert_element(self.type(None), value, INT32(0))
        return self._builder.shuffle_vector(first, first, self.int32_type(None))

    def load_broadcast(self, address: ir.Value, offset: int = 0) -> ir.Value:
        """Load the float that is `offset` floats past `address` into every lane."""
        return self.broadcast(self._builder.load(self.get_pointer(address, FLOAT, offset)))

    def fma(self, first: ir.Value, second: ir.Value, addend: ir.Value) -> ir.Value:
        return self.call_intrinsic(f"llvm.fmuladd.v{self.lanes}f32", self.type, first, second, addend)

    def max(self, first: ir.Value, second: ir.Value) -> ir.Value:
        return self._builder.select(self._builder.fcmp_ordered(">", first, second), first, second)

    def sum(self, vector: ir.Value) -> ir.Value:
        name = f"llvm.vector.reduce.fadd.v{self.lanes}f32"
        return self.call_intrinsic(name, FLOAT, FLOAT(0), vector, flags=("reassoc", *_FAST_MATH_FLAGS))

    def exp2(self, exponents: ir.Value) -> ir.Value:
        """Compute 2**x to within 3e-7, for `exponents` that are at most 0."""
        builder = self._builder
        exponents = self.max(self.broadcast(_MIN_EXPONENT), exponents)
        rounded = builder.fadd(exponents, self.broadcast(_ROUNDING_CONSTANT))
        fraction = builder.fsub(exponents, builder.fsub(rounded, self.broadcast(_ROUNDING_CONSTANT)))
        value, *coefficients = (
            self.broadcast(float(coefficient)) for coefficient in _EXP2_POLYNOMIAL.coef[::-1]
        )
        for coefficient in coefficients:
            value = self.fma(value, fraction, coefficient)
        exponent = builder.shl(builder.bitcast(rounded, self.int32_type), self.int32_type([23] * self.lanes))
        return builder.bitcast(builder.add(builder.bitcast(value, self.int32_type), exponent), self.type)

    def prefetch(self, address: ir.Value) -> None:
        line = self.get_pointer(address, ir.IntType(8))
        self.call_intrinsic("llvm.prefetch.p0", ir.VoidType(), line, INT32(0), INT32(3), INT32(1))

    def call_intrinsic(self, name: str, return_type: ir.Type, *values: ir.Value, flags: Any = ()) -> ir.Value:
        value_type = ir.FunctionType(return_type, [value.type for value in values])
        function = cgutils.get_or_insert_function(self._builder.module, value_type, name)
        return self._builder.call(function, values, fastmath=flags)
