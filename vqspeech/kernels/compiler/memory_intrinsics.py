"""The LLVM IR of the loads and stores in `kernels/simd.py`, and of `kernels/memory.py`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from vqspeech.kernels import memory, simd
from vqspeech.kernels.compiler.backend import (
    FLOAT32_VECTOR,
    INT32_VECTOR,
    emit_call,
    emit_shuffle,
)
from vqspeech.kernels.compiler.bounds_checks import emit_bounds_check
from vqspeech.kernels.compiler.vector_type import (
    INT32,
    INT64,
    VECTOR,
    broadcast_all,
    define_intrinsic,
)
from vqspeech.kernels.memory import CACHE_LINE_BYTES
from vqspeech.kernels.simd import LANES, QUAD_LANES

_FLOAT32, _FLOAT32_BYTES = ir.FloatType(), 4
_QUAD = ir.VectorType(ir.FloatType(), QUAD_LANES)
MANTISSA_BITS, _BFLOAT16_BITS = 23, 16
# Adding this rounds a float32 to an integer, which then occupies the low bits of its mantissa.
_ROUNDING_OFFSET = 1.5 * 2**MANTISSA_BITS
# The arguments of `llvm.prefetch` for a read, into every level of the data cache.
_PREFETCH_DATA_READ = INT32(0), INT32(3), INT32(1)


def _is_contiguous(array: Any, element_class: Any = types.Type) -> bool:
    is_array = isinstance(array, types.Array)
    return is_array and array.layout == "C" and isinstance(array.dtype, element_class)


def _infer_access(result_type: Any) -> Callable[..., Any]:
    """Return the type inference of a load or store, whose first argument is a float32 array."""
    return lambda array, *_: (
        result_type if _is_contiguous(array) and array.dtype == types.float32 else None
    )


def _emit_pointer(
    context: Any,
    builder: Any,
    numba_types: Any,
    array_value: Any,
    index: Any,
    vector_type: Any,
    element_count: Any = None,
) -> Any:
    """Emit a pointer to a `vector_type` at `array[index]`, which may extend over later rows.

    The bounds check covers `element_count` elements, or by default one `vector_type`.
    """
    array_type, index_type = numba_types[:2]
    array = context.make_array(array_type)(context, builder, array_value)
    if isinstance(index_type, types.Tuple | types.UniTuple):
        pairs = list(zip(cgutils.unpack_tuple(builder, index), index_type, strict=True))
    else:
        pairs = [(index, index_type)]
    flat_index = INT64(0)
    for length, pair in zip(cgutils.unpack_tuple(builder, array.shape), pairs, strict=True):
        axis_index = context.cast(builder, *pair, types.int64)
        flat_index = builder.add(builder.mul(flat_index, length), axis_index)
    if element_count is None:
        element_count = INT64(context.get_abi_sizeof(vector_type) * 8 // array_type.dtype.bitwidth)
    for accessed in (flat_index, builder.add(flat_index, builder.sub(element_count, INT64(1)))):
        emit_bounds_check(context, builder, accessed, array.nitems)
    return builder.bitcast(builder.gep(array.data, [flat_index]), vector_type.as_pointer())


@define_intrinsic(simd.load, _infer_access(VECTOR))
def _emit_load(context: Any, builder: Any, numba_types: Any, array: Any, index: Any) -> Any:
    pointer = _emit_pointer(context, builder, numba_types, array, index, FLOAT32_VECTOR)
    return builder.load(pointer, align=4, typ=FLOAT32_VECTOR)


@define_intrinsic(
    simd.load_integers, lambda array, _: VECTOR if _is_contiguous(array, types.Integer) else None
)
def _emit_load_integers(
    context: Any, builder: Any, numba_types: Any, array: Any, index: Any
) -> Any:
    element_type = numba_types[0].dtype
    vector_type = ir.VectorType(ir.IntType(element_type.bitwidth), LANES)
    pointer = _emit_pointer(context, builder, numba_types, array, index, vector_type)
    convert = builder.sitofp if element_type.signed else builder.uitofp
    return convert(builder.load(pointer, align=1, typ=vector_type), FLOAT32_VECTOR)


@define_intrinsic(
    simd.load_bfloat16_pairs,
    lambda array, _: (
        types.UniTuple(VECTOR, 2) if _is_contiguous(array) and array.dtype == types.int32 else None
    ),
)
def _emit_load_bfloat16_pairs(
    context: Any, builder: Any, numba_types: Any, array: Any, index: Any
) -> Any:
    pointer = _emit_pointer(context, builder, numba_types, array, index, INT32_VECTOR)
    words = builder.load(pointer, align=4, typ=INT32_VECTOR)
    high = builder.and_(words, INT32_VECTOR([-1 << _BFLOAT16_BITS] * LANES))
    low = builder.shl(words, INT32_VECTOR([_BFLOAT16_BITS] * LANES))
    return cgutils.pack_array(
        builder, [builder.bitcast(half, FLOAT32_VECTOR) for half in (high, low)]
    )


@define_intrinsic(simd.load_quads, _infer_access(VECTOR))
def _emit_load_quads(
    context: Any, builder: Any, numba_types: Any, array: Any, *indices: Any
) -> Any:
    quads = []
    for index_type, index in zip(numba_types[1:], indices, strict=True):
        pointer = _emit_pointer(context, builder, (numba_types[0], index_type), array, index, _QUAD)
        quads.append(builder.load(pointer, align=4, typ=_QUAD))
    low, high = (emit_shuffle(builder, quads[n], quads[n + 1], range(LANES // 2)) for n in (0, 2))
    return emit_shuffle(builder, low, high, range(LANES))


@define_intrinsic(simd.store_quad, _infer_access(types.none))
def _emit_store_quad(
    context: Any, builder: Any, numba_types: Any, array: Any, index: Any, vector: Any, quad: Any
) -> None:
    # These selections vanish once LLVM has found `quad` constant.
    selected = _QUAD(None)
    for number, start in enumerate(range(0, LANES, QUAD_LANES)):
        candidate = emit_shuffle(builder, vector, vector, range(start, start + QUAD_LANES))
        is_selected = builder.icmp_signed("==", quad, quad.type(number))
        selected = builder.select(is_selected, candidate, selected)
    pointer = _emit_pointer(context, builder, numba_types, array, index, _QUAD)
    builder.store(selected, pointer, align=4)


@define_intrinsic(simd.store, _infer_access(types.none))
def _emit_store(
    context: Any, builder: Any, numba_types: Any, array: Any, index: Any, value: Any
) -> None:
    (vector,) = broadcast_all(context, builder, numba_types[2:], [value])
    pointer = _emit_pointer(context, builder, numba_types, array, index, FLOAT32_VECTOR)
    builder.store(vector, pointer, align=4)


def _emit_partial_access(
    context: Any, builder: Any, numba_types: Any, values: Any, vector: Any, *, is_store: bool
) -> Any:
    """Emit a load or store of up to `LANES` elements. `values` are its array, index and count.

    An incomplete vector is copied through the stack, which is compact code on every target. A load
    takes its other lanes from `vector`.
    """
    array, index, count = values
    count = context.cast(builder, count, numba_types[2], types.int64)
    result, buffer = (cgutils.alloca_once(builder, FLOAT32_VECTOR) for _ in range(2))
    is_complete = builder.icmp_signed(">=", count, INT64(LANES))
    with builder.if_else(is_complete, likely=True) as (if_complete, if_incomplete):
        with if_complete:
            pointer = _emit_pointer(context, builder, numba_types, array, index, FLOAT32_VECTOR)
            if is_store:
                builder.store(vector, pointer, align=4)
            else:
                builder.store(builder.load(pointer, align=4, typ=FLOAT32_VECTOR), result)
        with if_incomplete:
            pointer = _emit_pointer(context, builder, numba_types, array, index, _FLOAT32, count)
            builder.store(vector, buffer)
            operands = (pointer, buffer) if is_store else (buffer, pointer)
            cgutils.raw_memmove(builder, *operands, count, _FLOAT32_BYTES)
            builder.store(builder.load(buffer, typ=FLOAT32_VECTOR), result)
    return builder.load(result, typ=FLOAT32_VECTOR)


@define_intrinsic(simd.load_partial, _infer_access(VECTOR))
def _emit_load_partial(context: Any, builder: Any, numba_types: Any, *values: Any) -> Any:
    zeros = FLOAT32_VECTOR(None)
    return _emit_partial_access(context, builder, numba_types, values, zeros, is_store=False)


@define_intrinsic(simd.store_partial, _infer_access(types.none))
def _emit_store_partial(context: Any, builder: Any, numba_types: Any, *values: Any) -> None:
    (vector,) = broadcast_all(context, builder, numba_types[3:], values[3:])
    _emit_partial_access(context, builder, numba_types, values[:3], vector, is_store=True)


def _define_integer_store(function: Any, bit_count: int) -> None:
    @define_intrinsic(function, _infer_access(types.none))
    def _emit(
        context: Any, builder: Any, numba_types: Any, array: Any, index: Any, vector: Any
    ) -> None:
        # An explicit flag keeps numba from adding those that would let LLVM reorder the sum.
        shifted = builder.fadd(vector, FLOAT32_VECTOR([_ROUNDING_OFFSET] * LANES), flags=["nsz"])
        vector_type = ir.VectorType(ir.IntType(bit_count), LANES)
        rounded = builder.trunc(builder.bitcast(shifted, INT32_VECTOR), vector_type)
        pointer = _emit_pointer(context, builder, numba_types, array, index, vector_type)
        builder.store(rounded, pointer, align=4)


_define_integer_store(simd.store_int16, 16)
_define_integer_store(simd.store_int8, 8)


def _infer_copy(destination: Any, source: Any) -> Any:
    are_contiguous = _is_contiguous(destination) and _is_contiguous(source)
    return types.none if are_contiguous and destination.dtype == source.dtype else None


@define_intrinsic(memory.copy_array, _infer_copy)
def _emit_copy_array(context: Any, builder: Any, numba_types: Any, *values: Any) -> None:
    destination, source = (
        context.make_array(numba_type)(context, builder, value)
        for numba_type, value in zip(numba_types, values, strict=True)
    )
    emit_bounds_check(context, builder, source.nitems, builder.add(destination.nitems, INT64(1)))
    cgutils.raw_memmove(builder, destination.data, source.data, source.nitems, source.itemsize)


@define_intrinsic(memory.clear_array, lambda array: types.none if _is_contiguous(array) else None)
def _emit_clear_array(context: Any, builder: Any, numba_types: Any, value: Any) -> None:
    array = context.make_array(numba_types[0])(context, builder, value)
    cgutils.memset(builder, array.data, builder.mul(array.nitems, array.itemsize), 0)


@define_intrinsic(
    memory.prefetch_array, lambda array: types.none if _is_contiguous(array) else None
)
def _emit_prefetch_array(context: Any, builder: Any, numba_types: Any, value: Any) -> None:
    array = context.make_array(numba_types[0])(context, builder, value)
    data, size = (
        builder.bitcast(array.data, cgutils.voidptr_t),
        builder.mul(array.nitems, array.itemsize),
    )
    with cgutils.for_range_slice(builder, INT64(0), size, INT64(CACHE_LINE_BYTES)) as (offset, _):
        address = builder.gep(data, [offset])
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *_PREFETCH_DATA_READ)


@define_intrinsic(
    memory.flatten_array, lambda array: array.copy(ndim=1) if _is_contiguous(array) else None
)
def _emit_flatten_array(context: Any, builder: Any, numba_types: Any, value: Any) -> Any:
    array = context.make_array(numba_types[0])(context, builder, value)
    view = context.make_array(numba_types[0].copy(ndim=1))(context, builder)
    layout = {"shape": [array.nitems], "strides": [array.itemsize], "itemsize": array.itemsize}
    context.populate_array(view, data=array.data, meminfo=None, **layout)
    return view._getvalue()
