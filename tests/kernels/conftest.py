import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

import vqspeech

TINY_MODULES = {
    "constants.py": "STEP = 1",
    "steps/__init__.py": "from vqspeech.constants import STEP",
    "tiny.py": """
        from vqspeech.kernels import kernel
        from vqspeech.steps import STEP

        @kernel
        def advance(x: int) -> int:
            return x + STEP
        """,
}


class TinyPackage:
    """A copy of the package's compilation support, with one kernel that compiles quickly."""

    def __init__(self, directory):
        self.source, self.cache = directory / "vqspeech", directory / "cache"
        package_directory = Path(vqspeech.__file__).parent
        ignore_generated = shutil.ignore_patterns("__pycache__", "objects")
        for name in ("kernels", "utils"):
            shutil.copytree(package_directory / name, self.source / name, ignore=ignore_generated)
        for path in (
            *package_directory.glob("__init__.py*"),
            package_directory / "arrays.py",
            package_directory / "errors.py",
        ):
            shutil.copy(path, self.source)
        for name, text in TINY_MODULES.items():
            self.write_module(name, text)

    def write_module(self, name, text):
        (self.source / name).parent.mkdir(exist_ok=True)
        (self.source / name).write_text(dedent(text))

    def run_scripts(self, *scripts):
        """Run `scripts` in a new process and return its output. It must succeed with no stderr."""
        result = subprocess.run(
            [sys.executable, "-B", "-W", "ignore::DeprecationWarning"],
            input="\n".join(map(dedent, scripts)),
            cwd=self.source.parent,
            env=os.environ | {"VQSPEECH_KERNEL_DIRECTORY": str(self.cache)},
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout.strip()


@pytest.fixture
def package(tmp_path):
    return TinyPackage(tmp_path)
