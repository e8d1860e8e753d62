"""Translation of a kernel to LLVM bitcode that suits every target, with numba."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.core.typing.typeof import typeof_impl

import vqspeech.kernels.compiler.arithmetic_intrinsics
import vqspeech.kernels.compiler.memory_intrinsics  # noqa: F401
from vqspeech.kernels.compiler.backend import make_internal
from vqspeech.kernels.compiler.bounds_checks import emit_failure, enable_bounds_checks
from vqspeech.kernels.compiler.calls import (
    get_function_type,
    get_signature,
    pack_result,
    unpack_arguments,
)
from vqspeech.kernels.decorators import INLINE_FUNCTIONS, Kernel

# Kernels never allocate, so numba's reference counting (`_nrt`) is disabled.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "fastmath": {"contract", "reassoc", "nsz", "arcp"},
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
}
_FAST_MATH_FLAGS = re.compile(f" (?:{'|'.join(_OPTIONS['fastmath'])})(?= )")


class _UnoptimizedLibrary(codegen.JITCodeLibrary):
    """Collects a function's LLVM module. numba would also optimize it, link it and load it."""

    def add_llvm_module(self, ll_module: Any) -> None:
        self._final_module.link_in(ll_module)

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def iterate_dependencies(self) -> Iterator[Any]:
        """Yield this library and all that it calls, some of them more than once."""
        yield self
        for library in set(self._linking_libraries):
            if library.name != "nrt":
                yield from library.iterate_dependencies()


codegen.JITCPUCodegen._library_class = _UnoptimizedLibrary
codegen.JITCPUCodegen.set_env = lambda *_: None  # type: ignore[method-assign]


@cache
def _get_dispatcher(function: Callable[..., Any]) -> Any:
    return numba.njit(**_OPTIONS)(function)


@typeof_impl.register(FunctionType)
def _get_inline_function_type(function: FunctionType, _: Any) -> Any:
    return types.Dispatcher(_get_dispatcher(function)) if function in INLINE_FUNCTIONS else None


def generate_bitcode(kernel: Kernel, checks_bounds: bool) -> bytes:
    """Return the bitcode that defines `kernel.symbol`. `checks_bounds` is fixed for a process."""
    if checks_bounds:
        enable_bounds_checks()
    dispatcher = _get_dispatcher(kernel.function)
    dispatcher.compile(get_signature(kernel))
    (result,) = dispatcher.overloads.values()
    module = llvm.parse_assembly(str(_generate_entry_point(kernel, result)))
    for library in dict.fromkeys(result.library.iterate_dependencies()):
        module.link_in(library._final_module, preserve=True)
    if kernel.is_strict:
        module = llvm.parse_assembly(_FAST_MATH_FLAGS.sub("", str(module)))
    make_internal(module, kernel.symbol)
    _simplify_module(module)
    return bytes(module.as_bitcode())


def _generate_entry_point(kernel: Kernel, result: Any) -> Any:
    """Return a module with the C function that calls the function in numba's `result`."""
    context, signature = result.target_context, result.signature
    module = context.create_module(kernel.symbol)
    function = ir.Function(module, get_function_type(kernel), kernel.symbol)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    status, value = context.call_conv.call_function(
        builder,
        context.declare_function(module, result.fndesc),
        signature.return_type,
        signature.args,
        unpack_arguments(context, builder, kernel, function.args),
    )
    if context.enable_boundscheck:
        with cgutils.if_unlikely(builder, status.is_error):
            emit_failure(context, builder, f"{kernel.symbol} raised an exception")
    if kernel.result_code:
        builder.ret(pack_result(builder, kernel, value))
    else:
        builder.ret_void()
    return module


def _simplify_module(module: Any) -> None:
    """Do the part of optimization that is independent of the target, which saves repeating it."""
    machine = llvm.Target.from_default_triple().create_target_machine()
    pass_builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.run(module, pass_builder)
