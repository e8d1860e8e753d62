"""Loading of the kernels' object files into this process, with LLVM's run-time linker."""

import threading
from functools import cache
from typing import Any

from llvmlite import binding as llvm

from vqspeech.kernels.decorators import KERNELS, Kernel
from vqspeech.kernels.object_files import Variant, build_objects
from vqspeech.kernels.targets import get_host_target

LOADER_LOCK = threading.RLock()
_loaded_paths: set[str] = set()


def load_kernel(kernel: Kernel) -> int:
    """Load `kernel` and the kernels that it calls, and return the address of its code."""
    with LOADER_LOCK:
        engine, target = _get_engine(), get_host_target()
        for path in build_objects([kernel], [Variant(target)], list(KERNELS.values())):
            if path not in _loaded_paths:
                with open(path, "rb", buffering=0) as file:
                    engine.add_object_file(llvm.ObjectFileRef.from_data(file.read()))
                _loaded_paths.add(path)
        engine.finalize_object()
        return int(engine.get_function_address(target.qualify_symbol(kernel.symbol)))


@cache
def _get_engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Daemon threads may still run the code while the interpreter exits, so it is never freed.
    engine._owned = True
    return engine
