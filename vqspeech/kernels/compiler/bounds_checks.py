"""The bounds checks of the `checked` target, which print their location and abort the process."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils

from vqspeech.kernels.compiler.backend import emit_call

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_STANDARD_ERROR = _INT32(2)


def enable_bounds_checks() -> None:
    """Check every array access in the functions that this process compiles from now on."""
    numba.config.BOUNDSCHECK = True  # type: ignore[attr-defined]
    cgutils.do_boundscheck = emit_bounds_check


def emit_bounds_check(
    context: Any, builder: Any, index: Any, length: Any, axis: Any = None
) -> None:
    """Emit a check that 0 <= `index` < `length`, if bounds checks are enabled."""
    if context.enable_boundscheck:
        with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, length)):
            message = f"index %lld is outside length %lld in {builder.module.name}"
            emit_failure(context, builder, message, index, length)


def emit_failure(context: Any, builder: Any, message: str, *values: Any) -> None:
    """Emit code that prints `message`, formatted with `values`, and aborts."""
    text = context.insert_const_string(builder.module, f"{message}\n")
    print_type = ir.FunctionType(_INT32, [_INT32, text.type], var_arg=True)
    print_function = cgutils.get_or_insert_function(builder.module, print_type, "dprintf")
    builder.call(print_function, [_STANDARD_ERROR, text, *values])
    emit_call(builder, "abort", ir.VoidType())
    builder.unreachable()
