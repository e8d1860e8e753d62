"""Compile the kernels that `object_files.build_objects` names on standard input."""

import os
import pickle
import sys
import tempfile
import traceback
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from vqspeech.kernels.compiler.backend import generate_object
from vqspeech.kernels.decorators import Kernel
from vqspeech.kernels.fingerprint import compute_fingerprint
from vqspeech.kernels.object_files import Variant, find_file, get_output_directory


@cache
def _import_source(module_name: str, path: str) -> ModuleType:
    if module_name.startswith("vqspeech."):
        return import_module(module_name)
    if module_name == "__main__":
        raise ImportError(f"a kernel must be defined in a module, not in the script {path}")
    # A test module is not importable by its name.
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = path
    SourceFileLoader(module_name, path).exec_module(module)
    return module


def _write_file(name: str, data: bytes) -> None:
    """Write the file `name` atomically, since another process may be about to load it."""
    directory = get_output_directory()
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=directory, delete=False) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    os.chmod(file.name, 0o644)
    os.replace(file.name, directory / name)


def _get_bitcode(kernel: Kernel, checks_bounds: bool) -> bytes:
    """Return the LLVM bitcode of `kernel`, which is stored because it serves every target."""
    name = f"{kernel.symbol}.{compute_fingerprint(kernel)}{'.checked' * checks_bounds}.bc"
    if path := find_file(name):
        return Path(path).read_bytes()
    from vqspeech.kernels.compiler.frontend import generate_bitcode

    _write_file(name, bitcode := generate_bitcode(kernel, checks_bounds))
    return bitcode


def _compile_kernel(kernel: Kernel, variants: list[Variant]) -> None:
    for variant in variants:
        if not find_file(name := variant.get_file_name(kernel)):
            bitcode = _get_bitcode(kernel, variant.target.checks_bounds)
            _write_file(name, generate_object(bitcode, kernel.symbol, variant))


def main() -> None:
    sources, variants = pickle.load(sys.stdin.buffer)
    for module_name, path, function_name in sources:
        try:
            _compile_kernel(getattr(_import_source(module_name, path), function_name), variants)
        except Exception as error:
            message = "".join(traceback.format_exception_only(error))
            print(f"{module_name}.{function_name}: {message}", file=sys.stderr)


if __name__ == "__main__":
    main()
