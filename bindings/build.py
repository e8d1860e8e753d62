"""Build the C library or the web directory from the package's kernels.

    python bindings/build.py native [--platform linux-arm64] [--output DIRECTORY]
    python bindings/build.py web [--output DIRECTORY]

Both link with `zig cc`, which the extra `native` installs.
"""

import argparse
import importlib.util
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from generated_sources import (
    BINDINGS_DIRECTORY,
    LIBRARY_SOURCES,
    find_entry_kernels,
    write_template,
)

from vqspeech.codebook import BUNDLED_IDENTITIES, resolve_codebook
from vqspeech.core.model_file import export_model
from vqspeech.kernels.object_files import Variant, build_objects
from vqspeech.kernels.targets import TARGETS

PROJECT_DIRECTORY = BINDINGS_DIRECTORY.parent
EXAMPLE_DIRECTORY = BINDINGS_DIRECTORY / "c" / "examples"
EXAMPLE_NAMES = ("vqs_decode", "vqs_encode")
COMPILER_FLAGS = ("-std=c11", "-O2", "-s", "-Wall", "-Wextra", "-Werror")

# Android's libc.so and libm.so define these. The link fails if the library needs any other.
_MATH_FUNCTIONS = "acos asin atan atan2 cos exp exp2 hypot log log10 log2 pow sin sincos tan tanh"
ANDROID_FUNCTIONS = {
    "c": ["free", "malloc", "memcmp", "memcpy", "memmove", "memset"],
    "m": [name + suffix for name in _MATH_FUNCTIONS.split() for suffix in ("", "f")],
}


class Platform(NamedTuple):
    """A system, as LLVM names its `triple` and Zig its `zig_target`."""

    triple: str
    zig_target: str
    library_name: str
    library_flags: tuple[str, ...] = ()
    example_flags: tuple[str, ...] = ()
    executable_suffix: str = ""


_ELF_FLAGS = ("-shared", "-Wl,-soname,libvqspeech.so", "-Wl,-z,defs", "-Wl,--gc-sections")
_LINUX = ("libvqspeech.so", _ELF_FLAGS, ("-Wl,-rpath,$ORIGIN",))
_MACOS = (
    "libvqspeech.dylib",
    ("-shared", "-Wl,-install_name,@rpath/libvqspeech.dylib"),
    ("-Wl,-rpath,@loader_path",),
)
NATIVE_PLATFORMS = {
    "linux-x86-64": Platform("x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.27", *_LINUX),
    "linux-arm64": Platform("aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.27", *_LINUX),
    "android-arm64": Platform(
        "aarch64-unknown-linux-android",
        "aarch64-linux-android",
        "libvqspeech.so",
        (*_ELF_FLAGS, "-Wl,-z,max-page-size=16384"),
    ),
    "windows-x86-64": Platform(
        "x86_64-w64-windows-gnu", "x86_64-windows-gnu", "vqspeech.dll", ("-shared",), (), ".exe"
    ),
    "macos-x86-64": Platform("x86_64-apple-macosx11.0", "x86_64-macos.11.0", *_MACOS),
    "macos-arm64": Platform("arm64-apple-macosx11.0", "aarch64-macos.11.0", *_MACOS),
}
WEBASSEMBLY = Platform(
    "wasm32-unknown-wasi", "wasm32-wasi", "vqspeech.wasm", ("-mexec-model=reactor",)
)


def get_host_platform_name() -> str:
    system = {"darwin": "macos", "win32": "windows"}.get(sys.platform, sys.platform)
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    return f"{system}-{'arm64' if is_arm else 'x86-64'}"


def run_compiler(system: Platform, arguments: Iterable[object], work_directory: Path) -> None:
    """Run `zig cc` for `system`. The arguments exceed the command line limit of Windows."""
    response_file = work_directory / "arguments.txt"
    texts = (each.as_posix() if isinstance(each, Path) else each for each in arguments)
    response_file.write_text("\n".join(f'"{text}"' for text in texts), "utf-8")
    command = [sys.executable, "-m", "ziglang", "cc", "-target", system.zig_target]
    if subprocess.run([*command, f"@{response_file}"]).returncode:
        sys.exit(f"error: zig cc failed for {system.zig_target}")


def link_library(system: Platform, extra_flags: Iterable[object], work_directory: Path) -> Path:
    """Compile the kernels and the C sources for `system`, and return the library's path."""
    architecture = system.zig_target.partition("-")[0]
    targets = [each for each in TARGETS.values() if each.architecture == architecture]
    objects = build_objects(find_entry_kernels(), [Variant(x, system.triple) for x in targets])
    write_template("c/src/kernels.h.in", work_directory)
    sources = [*LIBRARY_SOURCES, write_template("c/src/kernels.c.in", work_directory, targets)]
    path = work_directory / system.library_name
    flags = [*COMPILER_FLAGS, "-fvisibility=hidden", *system.library_flags, *extra_flags]
    arguments = [*flags, "-I", work_directory, *sources, *objects, "-o", path]
    run_compiler(system, arguments, work_directory)
    return path


def link_android_stubs(system: Platform, work_directory: Path) -> list[Path]:
    """Return stubs of Android's libraries, so that the link records them as dependencies."""
    paths = []
    for name, functions in ANDROID_FUNCTIONS.items():
        source, path = work_directory / f"stub_{name}.c", work_directory / f"stub_{name}.so"
        source.write_text("".join(f"void {function}(void) {{}}\n" for function in functions))
        flags = ["-shared", "-nostdlib", "-fno-builtin", f"-Wl,-soname,lib{name}.so"]
        run_compiler(system, [*flags, source, "-o", path], work_directory)
        paths.append(path)
    return paths


def build_native(platform_name: str, work_directory: Path) -> list[Path]:
    """Return the library, its header and the examples, which are built in `work_directory`."""
    system = NATIVE_PLATFORMS[platform_name]
    header = write_template("c/vqspeech.h.in", work_directory)
    if platform_name.startswith("android"):
        # A program would need the start-up code of Android's C library, so there are no examples.
        flags = ["-nostdlib", "-ffreestanding", *link_android_stubs(system, work_directory)]
        return [header, link_library(system, flags, work_directory)]
    paths, flags = [header], ["-lm"]
    if platform_name.startswith("windows"):
        paths.append(work_directory / "vqspeech.lib")
        flags.append(f"-Wl,--out-implib,{paths[-1].as_posix()}")
    paths.append(link_library(system, flags, work_directory))
    for name in EXAMPLE_NAMES:
        sources = [EXAMPLE_DIRECTORY / f"{stem}.c" for stem in (name, "files", "wav")]
        paths.append(work_directory / (name + system.executable_suffix))
        flags = [*COMPILER_FLAGS, *system.example_flags, "-I", work_directory, "-L", work_directory]
        run_compiler(system, [*flags, *sources, "-lvqspeech", "-o", paths[-1]], work_directory)
    return paths


def build_web(work_directory: Path) -> list[Path]:
    """Return the files and directories of the web directory, other than the models."""
    header = write_template("c/vqspeech.h.in", work_directory)
    functions = re.findall(r"^VQS_API .*?(vqs_\w+)\(", header.read_text("utf-8"), re.MULTILINE)
    flags = [f"-Wl,--export={name}" for name in (*functions, "malloc", "free")]
    web_directory, sample_directory = (
        BINDINGS_DIRECTORY / "web",
        PROJECT_DIRECTORY / "corpora/sample",
    )
    page_directory = shutil.copytree(web_directory / "page", work_directory / "page")
    shutil.copyfile(sample_directory / "reader/0870.wav", page_directory / "sample.wav")
    shutil.copyfile(sample_directory / "LICENSE.txt", page_directory / "sample-license.txt")
    return [
        link_library(WEBASSEMBLY, flags, work_directory),
        page_directory,
        *(
            write_template(f"web/{each.name}", work_directory)
            for each in web_directory.glob("*.in")
        ),
        *(each for each in web_directory.glob("*.*") if each.suffix != ".in"),
    ]


def export_bundled_models(work_directory: Path) -> list[Path]:
    paths = [work_directory / f"{name}.vqm" for name in BUNDLED_IDENTITIES]
    for path in paths:
        path.write_bytes(export_model(resolve_codebook(path.stem)))
    return paths


def install_files(paths: Iterable[Path], output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in paths:
        destination = output_directory / path.name
        if path.is_dir():
            shutil.copytree(path, destination, dirs_exist_ok=True)
        else:
            # Writing over a library would crash a process that has it loaded.
            destination.unlink(missing_ok=True)
            shutil.copy(path, destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("product", choices=["native", "web"])
    parser.add_argument("--platform", choices=NATIVE_PLATFORMS, help="default: this machine's")
    parser.add_argument("--output", type=Path, help="default: build/PRODUCT or build/PLATFORM")
    arguments = parser.parse_args()
    platform_name = arguments.platform or get_host_platform_name()
    if arguments.product == "web" and arguments.platform:
        parser.error("--platform applies only to native")
    if arguments.product == "native" and platform_name not in NATIVE_PLATFORMS:
        parser.error(f"{platform_name} is not supported: pass --platform")
    if not importlib.util.find_spec("ziglang"):
        sys.exit('error: the linker is missing: run pip install ".[native]"')
    default_directory = PROJECT_DIRECTORY / "build" / (arguments.platform or arguments.product)
    with tempfile.TemporaryDirectory() as name:
        work_directory = Path(name)
        if arguments.product == "web":
            paths = build_web(work_directory)
        else:
            paths = build_native(platform_name, work_directory)
        paths += export_bundled_models(work_directory)
        install_files(paths, arguments.output or default_directory)
    print(f"Built {arguments.output or default_directory}")


if __name__ == "__main__":
    main()
