"""The SIMD vector as a numba type, and the decorators that define intrinsics on it."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model

from vqspeech.kernels.compiler.backend import (
    FLOAT32_VECTOR,
    emit_shuffle,
)
from vqspeech.kernels.simd import LANES

INT32, INT64 = ir.IntType(32), ir.IntType(64)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOAT32_VECTOR)


def define_typing(function: Any, infer_result_type: Callable[..., Any]) -> None:
    """Declare `function`. `infer_result_type` returns None for unsupported argument types."""

    @templates.infer_global(function)
    class _Template(templates.AbstractTemplate):
        def generic(self, arguments: Any, keywords: Any) -> Any:
            result_type = infer_result_type(*arguments)
            return None if result_type is None else templates.signature(result_type, *arguments)


def define_intrinsic(function: Any, infer_result_type: Callable[..., Any]) -> Callable[..., Any]:
    """Return a decorator that defines `function` as `emit(context, builder, types, *values)`."""

    def register(emit: Callable[..., Any]) -> None:
        define_typing(function, infer_result_type)

        @lower_builtin(function, types.VarArg(types.Any))
        def _lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(context, builder, signature.args, *values)
            return context.get_dummy_value() if signature.return_type == types.none else result

    return register


def broadcast_all(context: Any, builder: Any, numba_types: Any, values: Any) -> list[Any]:
    """Return `values` as vectors, with each scalar broadcast to every lane."""
    vectors = []
    for numba_type, value in zip(numba_types, values, strict=True):
        if numba_type != VECTOR:
            scalar = context.cast(builder, value, numba_type, types.float32)
            value = builder.insert_element(FLOAT32_VECTOR(None), scalar, INT32(0))
            value = emit_shuffle(builder, value, value, [0] * LANES)
        vectors.append(value)
    return vectors


def define_on_vectors(function: Any, result_type: Any = VECTOR) -> Callable[..., Any]:
    """Return a decorator that defines `function` as `emit(builder, *vectors)`."""

    def register(emit: Callable[..., Any]) -> None:
        @define_intrinsic(function, lambda *_: result_type)
        def _emit(context: Any, builder: Any, numba_types: Any, *values: Any) -> Any:
            return emit(builder, *broadcast_all(context, builder, numba_types, values))

    return register
