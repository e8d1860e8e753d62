import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CALL = "from vqspeech.tiny import advance; print(advance(10))"
LIBRARY = """
    from vqspeech.arrays import Int64_1D
    from vqspeech.kernels import Struct, inline, kernel

    class Step(Struct):
        {padding}
        size: int = 1

    FACTOR = {factor}

    @inline
    def scale(x):
        return FACTOR {operator} x

    @kernel
    def add(x: int, step: Step) -> int:
        return scale(x) + step.size

    @kernel
    def get_element(values: Int64_1D, index: int) -> int:
        return values[index]
    """
CALLER = """
    from vqspeech import library
    from vqspeech.kernels import kernel

    @kernel
    def add_twice(x: int, step: library.Step) -> int:
        return library.add(library.add(x, step), step)
    """
CALL_TWICE = "from vqspeech.caller import *; print(add_twice(10, library.Step()))"


def write_library(package, padding="", operator="*", factor=2):
    text = LIBRARY.format(padding=padding, operator=operator, factor=factor)
    package.write_module("library.py", text)
    package.write_module("caller.py", CALLER)


def list_objects(package):
    return {path.name for path in package.cache.glob("*.o")}


def test_edited_constant_of_another_module_is_compiled(package):
    assert package.run_scripts(CALL, "import sys; print('numba' in sys.modules)") == "11\nFalse"
    package.write_module("constants.py", "STEP = 20")
    assert package.run_scripts(CALL) == "30"


def test_only_affected_kernels_are_compiled_after_an_edit(package):
    def run_after_edit(**edits):
        before = list_objects(package)
        write_library(package, **edits)
        result = package.run_scripts(CALL_TWICE)
        return int(result), sorted(name.split(".")[0] for name in list_objects(package) - before)

    assert run_after_edit()[0] == 43
    assert run_after_edit() == (43, [])
    assert run_after_edit(operator="+") == (16, ["vqs_vqspeech_library_add"])
    assert run_after_edit(factor=3) == (94, ["vqs_vqspeech_library_add"])
    assert run_after_edit(padding="unused: int = 5") == (
        43,
        ["vqs_vqspeech_caller_add_twice", "vqs_vqspeech_library_add"],
    )


def test_compiler_error_names_the_kernel_and_the_cause(package):
    package.write_module("constants.py", "STEP = None")
    script = f"""
        try:
            {CALL}
        except RuntimeError as error:
            print(error)
    """
    assert re.search(r"tiny\.advance: .*add\(int64, none\)", package.run_scripts(script), re.DOTALL)


def test_checked_target_reports_an_index_out_of_bounds(package, monkeypatch):
    monkeypatch.setenv("VQSPEECH_TARGET", "checked")
    write_library(package)
    script = "import numpy; from vqspeech.library import *; print(get_element(numpy.arange(3), {}))"
    assert package.run_scripts(script.format(-1)) == "2"
    with pytest.raises(AssertionError, match="index 3 is outside length 3 in get_element"):
        package.run_scripts(script.format(3))


def test_kernels_import_with_only_the_build_requirements():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    runtime_packages, build_packages = (
        {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requirements}
        for requirements in (
            project["project"]["dependencies"],
            project["build-system"]["requires"],
        )
    )
    missing = sorted(runtime_packages - build_packages - {"llvmlite", "numpy"} | {"torch"})
    script = f"""
import sys
sys.modules.update(dict.fromkeys({missing}))
from vqspeech.kernels.object_files import import_all_kernels
print(len(import_all_kernels()))
"""
    assert int(subprocess.check_output([sys.executable, "-c", script], timeout=120)) > 0
