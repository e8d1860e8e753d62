"""The directories of compiled kernels, and the subprocesses that fill them."""

import os
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vqspeech.kernels.decorators import KERNELS, Kernel
from vqspeech.kernels.fingerprint import compute_fingerprint, list_dependencies
from vqspeech.kernels.targets import Target

PACKAGE_OBJECT_DIRECTORY = Path(__file__).with_name("objects")
# Starting the compiler takes about as long as compiling this many kernels.
_MIN_KERNELS_PER_PROCESS = 8


class Variant(NamedTuple):
    """A kind of object file: for a linker on the system `triple`, or with None for this Python."""

    target: Target
    triple: str | None = None

    def get_file_name(self, kernel: Kernel) -> str:
        system = self.triple or f"python-{sys.platform}"
        return f"{kernel.symbol}.{compute_fingerprint(kernel)}.{self.target.name}.{system}.o"


@cache
def get_output_directory() -> Path:
    return Path(os.environ.get("VQSPEECH_KERNEL_DIRECTORY") or PACKAGE_OBJECT_DIRECTORY)


def find_file(name: str) -> str | None:
    for directory in (PACKAGE_OBJECT_DIRECTORY, get_output_directory()):
        if os.path.exists(path := f"{directory}{os.sep}{name}"):
            return path
    return None


def import_all_kernels() -> list[Kernel]:
    """Import every module of the package that defines a kernel, and return those kernels."""
    from importlib import import_module

    package_directory = Path(__file__).parents[1]
    for path in sorted(package_directory.rglob("*.py")):
        if b"kernel\ndef " in path.read_bytes():
            import_module(
                ".".join(path.relative_to(package_directory.parent).with_suffix("").parts)
            )
    return [each for each in KERNELS.values() if each.function.__module__.startswith("vqspeech.")]


def build_objects(
    kernels: Iterable[Kernel], variants: Sequence[Variant], optional_kernels: Iterable[Kernel] = ()
) -> list[str]:
    """Return the object files of `kernels` and of all that they call, and compile missing ones.

    If the compiler has to start, it also compiles those of `optional_kernels` that are missing.
    """
    required = list_dependencies(kernels)
    names = [variant.get_file_name(kernel) for variant in variants for kernel in required]
    if len(paths := list(filter(None, map(find_file, names)))) == len(names):
        return paths
    missing = [
        kernel
        for kernel in dict.fromkeys([*required, *optional_kernels])
        if not all(find_file(variant.get_file_name(kernel)) for variant in variants)
    ]
    diagnostics = _run_compilers(missing, variants)
    if len(paths := list(filter(None, map(find_file, names)))) < len(names):
        raise RuntimeError(
            f"the kernels could not be compiled into {get_output_directory()}: "
            + (diagnostics or "their source has changed since it was imported, so start again")
        )
    return paths


def _run_compilers(kernels: list[Kernel], variants: Sequence[Variant]) -> str:
    """Compile `kernels` on all cores, and return the compilers' error messages.

    The compiler modifies numba, so it must not share a process with other users of numba.
    """
    import pickle
    import random
    import subprocess

    from vqspeech.utils.threads import map_ordered, resolve_thread_count

    if sys.stderr and sys.stderr.isatty():
        print(f"vqspeech: compiling {len(kernels)} kernel(s)", file=sys.stderr)
    functions = [kernel.function for kernel in kernels]
    sources = [(each.__module__, each.__code__.co_filename, each.__name__) for each in functions]
    # A random order balances the load, and concurrent builds then rarely repeat each other's work.
    random.Random().shuffle(sources)
    process_count = min(resolve_thread_count(None), len(sources) // _MIN_KERNELS_PER_PROCESS + 1)
    # numba's settings, such as NUMBA_DISABLE_JIT, are meant for the user's own functions.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])

    def run_compiler(index: int) -> str:
        result = subprocess.run(
            [sys.executable, "-P", "-m", "vqspeech.kernels.compiler"],
            input=pickle.dumps((sources[index::process_count], list(variants))),
            capture_output=True,
            env=environment,
        )
        return result.stderr.decode(errors="replace")

    return "".join(map_ordered(run_compiler, range(process_count), process_count))
