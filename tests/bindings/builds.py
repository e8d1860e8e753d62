"""The products of bindings/build.py, which the tests build once and reuse from build/."""

import fcntl
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

PROJECT_DIRECTORY = Path(__file__).parents[2]
BUILD_DIRECTORY = PROJECT_DIRECTORY / "build"
TEST_DIRECTORY = Path(__file__).parent
COMMAND_TIMEOUT_SECONDS = 900


def find_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run_command(*command, **options):
    """Run `command`, and return its standard output. Fail the test if its status is not 0."""
    result = run_unchecked(*command, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout


def run_unchecked(*command, **options):
    arguments = list(map(str, command))
    return subprocess.run(
        arguments, capture_output=True, timeout=COMMAND_TIMEOUT_SECONDS, **options
    )


def update_directory(directory, sources, command):
    """Run `command`, unless it has run for `directory` since `sources` last changed."""
    BUILD_DIRECTORY.mkdir(exist_ok=True)
    stamp = str(max(path.stat().st_mtime_ns for path in sources))
    # Several test processes may need the same directory.
    with open(BUILD_DIRECTORY / f".{directory.name}.stamp", "a+") as stamp_file:
        fcntl.flock(stamp_file, fcntl.LOCK_EX)
        stamp_file.seek(0)
        if stamp_file.read() != stamp or not directory.exists():
            stamp_file.truncate(0)
            run_command(*command)
            stamp_file.write(stamp)
    return directory


@cache
def build_product(name):
    """Return build/`name`, where `name` is native, web or a platform of the build script."""
    pytest.importorskip("ziglang")
    sources = [
        path
        for directory in ("bindings", "vqspeech")
        for path in (PROJECT_DIRECTORY / directory).rglob("*.*")
        if path.suffix not in (".pyc", ".o", ".bc")
    ]
    arguments = [name] if name in ("native", "web") else ["native", "--platform", name]
    command = [sys.executable, PROJECT_DIRECTORY / "bindings" / "build.py", *arguments]
    return update_directory(BUILD_DIRECTORY / name, sources, command)


@cache
def install_node_packages():
    """Return a directory in which Node finds the packages of this directory's package.json."""
    directory, manifest = BUILD_DIRECTORY / "node", TEST_DIRECTORY / "package.json"
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(manifest, directory / manifest.name)
    command = [find_program("npm"), "install", "--no-audit", "--no-fund", "--prefix", directory]
    return update_directory(directory / "node_modules", [manifest], command).parent
