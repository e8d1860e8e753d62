"""The LLVM IR of the operators and functions on the vectors of `kernels/simd.py`."""

import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin

from vqspeech.kernels import simd
from vqspeech.kernels.compiler.backend import (
    BYTE_PRODUCTS,
    FLOAT32_VECTOR,
    INT16_PAIR_VECTOR,
    INT32_VECTOR,
    PAIR_PRODUCTS,
    TILE_VECTOR_COUNT,
    emit_call,
    emit_shuffle,
)
from vqspeech.kernels.compiler.memory_intrinsics import MANTISSA_BITS
from vqspeech.kernels.compiler.vector_type import (
    INT32,
    INT64,
    VECTOR,
    broadcast_all,
    define_intrinsic,
    define_on_vectors,
    define_typing,
)
from vqspeech.kernels.simd import LANES

(_SQRT_HALF_BITS,) = struct.unpack("i", struct.pack("f", math.sqrt(0.5)))


def _define_operator(operations: tuple[Any, ...], instruction: str) -> None:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = broadcast_all(context, builder, signature.args, values)
        return getattr(builder, instruction)(*operands, flags=["contract"])

    for operation in operations:
        define_typing(operation, lambda *operands: VECTOR if VECTOR in operands else None)
        for operands in [(VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)]:
            lower_builtin(operation, *operands)(emit)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv, operator.itruediv), "fdiv")


@define_intrinsic(simd.shuffle, lambda *_: VECTOR)
def _emit_shuffle(
    context: Any, builder: Any, numba_types: Any, left: Any, right: Any, lane_indices: Any
) -> Any:
    # LLVM combines these element moves into a shuffle, once it has found the indices constant.
    both, result = emit_shuffle(builder, left, right, range(2 * LANES)), FLOAT32_VECTOR(None)
    for lane, index in enumerate(cgutils.unpack_tuple(builder, lane_indices, LANES)):
        result = builder.insert_element(result, builder.extract_element(both, index), INT32(lane))
    return result


@define_intrinsic(simd.find_first_lane, lambda _: types.int64)
def _emit_find_first_lane(context: Any, builder: Any, numba_types: Any, mask: Any) -> Any:
    return builder.cttz(context.cast(builder, mask, numba_types[0], types.int64), ir.IntType(1)(0))


@define_on_vectors(simd.get_tile_vector_count, types.int64)
def _emit_tile_vector_count(builder: Any) -> Any:
    return emit_call(builder, TILE_VECTOR_COUNT, INT64)


@define_on_vectors(simd.splat)
def _emit_splat(builder: Any, vector: Any) -> Any:
    return vector


@define_on_vectors(simd.iota)
def _emit_iota(builder: Any) -> Any:
    return FLOAT32_VECTOR(list(range(LANES)))


@define_on_vectors(simd.select_less)
def _emit_select_less(builder: Any, left: Any, right: Any, if_true: Any, if_false: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", left, right), if_true, if_false)


@define_on_vectors(simd.compare_less, types.int64)
def _emit_compare_less(builder: Any, left: Any, right: Any) -> Any:
    mask = builder.bitcast(builder.fcmp_ordered("<", left, right), ir.IntType(LANES))
    return builder.zext(mask, INT64)


@define_on_vectors(simd.truncate)
def _emit_truncate(builder: Any, vector: Any) -> Any:
    return builder.sitofp(builder.fptosi(vector, INT32_VECTOR), FLOAT32_VECTOR)


@define_on_vectors(simd.sqrt)
def _emit_sqrt(builder: Any, vector: Any) -> Any:
    return emit_call(builder, f"llvm.sqrt.v{LANES}f32", FLOAT32_VECTOR, vector)


@define_on_vectors(simd.absolute)
def _emit_absolute(builder: Any, vector: Any) -> Any:
    return emit_call(builder, f"llvm.fabs.v{LANES}f32", FLOAT32_VECTOR, vector)


@define_on_vectors(simd.reinterpret_as_float)
def _emit_reinterpret_as_float(builder: Any, vector: Any) -> Any:
    return builder.bitcast(builder.fptosi(vector, INT32_VECTOR), FLOAT32_VECTOR)


@define_on_vectors(simd.convert_int32_to_float)
def _emit_convert_int32_to_float(builder: Any, sums: Any) -> Any:
    return builder.sitofp(builder.bitcast(sums, INT32_VECTOR), FLOAT32_VECTOR)


@define_on_vectors(simd._extract_exponent)
def _emit_extract_exponent(builder: Any, vector: Any) -> Any:
    bits = builder.sub(
        builder.bitcast(vector, INT32_VECTOR), INT32_VECTOR([_SQRT_HALF_BITS] * LANES)
    )
    return builder.sitofp(builder.ashr(bits, INT32_VECTOR([MANTISSA_BITS] * LANES)), FLOAT32_VECTOR)


@define_on_vectors(simd.add_pair_products)
def _emit_add_pair_products(builder: Any, sums: Any, *operands: Any) -> Any:
    pairs = (builder.bitcast(each, INT16_PAIR_VECTOR) for each in operands)
    products = emit_call(builder, PAIR_PRODUCTS, INT32_VECTOR, *pairs)
    total = builder.add(builder.bitcast(sums, INT32_VECTOR), products)
    return builder.bitcast(total, FLOAT32_VECTOR)


@define_on_vectors(simd.add_byte_products)
def _emit_add_byte_products(builder: Any, *vectors: Any) -> Any:
    sums, *operands = (builder.bitcast(each, INT16_PAIR_VECTOR) for each in vectors)
    products = emit_call(builder, BYTE_PRODUCTS, INT16_PAIR_VECTOR, *operands)
    return builder.bitcast(builder.add(sums, products), FLOAT32_VECTOR)


def _define_reduction(function: Any, combine: Callable[..., Any]) -> None:
    @define_on_vectors(function, types.float32)
    def _emit(builder: Any, vector: Any) -> Any:
        for step in (8, 4, 2, 1):
            partner = emit_shuffle(builder, vector, vector, [lane ^ step for lane in range(LANES)])
            vector = combine(builder, vector, partner)
        return builder.extract_element(vector, INT32(0))


_define_reduction(simd.reduce_sum, lambda builder, a, b: builder.fadd(a, b))
_define_reduction(
    simd.reduce_min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
