"""The C calling convention of kernels, for their entry points and for calls between them."""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, errors
from numba.core.typing.templates import AbstractTemplate
from numba.core.typing.typeof import typeof_impl
from numba.extending import lower_builtin

from vqspeech.kernels.compiler.struct_types import SCALAR_TYPES, create_array, get_numba_type
from vqspeech.kernels.decorators import Kernel
from vqspeech.kernels.structs import Kind

_INT64 = ir.IntType(64)
_LLVM_TYPES = {
    None: ir.VoidType(),
    ctypes.c_int64: _INT64,
    ctypes.c_double: ir.DoubleType(),
    ctypes.c_float: ir.FloatType(),
    ctypes.c_void_p: cgutils.voidptr_t,
}
_INTEGER_TYPES = (types.Integer, types.Boolean, types.IntEnumMember)


def get_signature(kernel: Kernel) -> Any:
    result_type = SCALAR_TYPES.get(kernel.result_code, types.none)
    return result_type(*map(get_numba_type, kernel.parameters.values()))


def get_function_type(kernel: Kernel) -> Any:
    result_type, *argument_types = map(_LLVM_TYPES.get, kernel.list_c_types())
    return ir.FunctionType(result_type, argument_types)


def unpack_arguments(
    context: Any, builder: Any, kernel: Kernel, values: Sequence[Any]
) -> list[Any]:
    """Return the numba value of each parameter of `kernel`, given its C arguments `values`."""
    arguments, remaining = [], iter(values)
    for value_type in kernel.parameters.values():
        value = next(remaining)
        if value_type.kind is Kind.ARRAY:
            shape = [next(remaining) for _ in range(value_type.dimension_count)]
            value = create_array(context, builder, get_numba_type(value_type), value, shape)
        elif value_type.element == "?":
            value = builder.icmp_unsigned("!=", value, _INT64(0))
        arguments.append(value)
    return arguments


def pack_result(builder: Any, kernel: Kernel, value: Any) -> Any:
    return builder.zext(value, _INT64) if kernel.result_code == "?" else value


def _is_convertible(actual: Any, expected: Any) -> bool:
    """Return whether an argument of type `actual` may be passed for a parameter of `expected`."""
    if isinstance(expected, types.Array):
        return isinstance(actual, types.Array) and actual.copy(readonly=False) == expected
    if isinstance(expected, types.Float):
        return isinstance(actual, types.Float | types.Integer | types.Boolean)
    if isinstance(expected, _INTEGER_TYPES):
        return isinstance(actual, _INTEGER_TYPES)
    return actual in (expected, types.Optional(expected))


@typeof_impl.register(Kernel)
def _get_kernel_type(kernel: Kernel, _: Any) -> Any:
    return _define_call(kernel)


@cache
def _define_call(kernel: Kernel) -> Any:
    """Return the numba type of `kernel`, whose calls are resolved when the objects are linked."""
    signature = get_signature(kernel)

    class CallTemplate(AbstractTemplate):
        key = kernel.symbol

        def generic(self, actual_types: Any, keywords: Any) -> Any:
            if keywords or len(actual_types) != len(signature.args):
                raise errors.TypingError(f"it takes {len(signature.args)} positional arguments")
            pairs = list(zip(actual_types, signature.args, strict=True))
            for name, (actual, expected) in zip(kernel.parameters, pairs, strict=True):
                if not _is_convertible(actual, expected):
                    raise errors.TypingError(f"{name} must be {expected}, not {actual}")
            return signature.return_type(
                *(a if isinstance(a, types.Array) else e for a, e in pairs)
            )

    @lower_builtin(kernel.symbol, types.VarArg(types.Any))
    def _emit_call(context: Any, builder: Any, call_signature: Any, arguments: Any) -> Any:
        values = []
        for numba_type, value in zip(call_signature.args, arguments, strict=True):
            if isinstance(numba_type, types.Array):
                array = context.make_array(numba_type)(context, builder, value)
                values.append(builder.bitcast(array.data, cgutils.voidptr_t))
                values += cgutils.unpack_tuple(builder, array.shape)
            else:
                values.append(builder.zext(value, _INT64) if numba_type == types.bool_ else value)
        function_type = get_function_type(kernel)
        callee = cgutils.get_or_insert_function(builder.module, function_type, kernel.symbol)
        result = builder.call(callee, values)
        if kernel.result_code == "?":
            return builder.icmp_unsigned("!=", result, _INT64(0))
        return result if kernel.result_code else context.get_dummy_value()

    return types.Function(CallTemplate)
