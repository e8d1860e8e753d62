"""Tests of the lazily imported names of the top-level package."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import vqspeech

TIMEOUT_SECONDS = 600


def test_public_names_resolve_and_unknown_names_do_not():
    assert {"encode", "Codebook", "VQSpeechError"} <= set(vqspeech.__all__)
    assert all(callable(getattr(vqspeech, name)) for name in vqspeech.__all__)
    assert {*vqspeech.__all__, "mce", "study"} <= set(dir(vqspeech))
    assert vqspeech.__version__ == version("vqspeech")
    assert not hasattr(vqspeech, "unknown_name")


def test_import_does_not_load_numpy():
    program = "import sys, vqspeech; print('numpy' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", program], timeout=TIMEOUT_SECONDS)
    assert output.strip() == b"False"


@pytest.mark.slow
def test_mypy_infers_the_types_of_the_public_api():
    pytest.importorskip("mypy")
    expressions = ["vqspeech.encode([0.0], 8000)", "vqspeech.__version__"]
    expressions += [f"vqspeech.{name}" for name in vqspeech.__all__]
    lines = ["import vqspeech", *(f"reveal_type({each})" for each in expressions)]
    Path("program.py").write_text("\n".join([*lines, "vqspeech.unknown_name"]))
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"],
        env=os.environ | {"MYPYPATH": str(Path(vqspeech.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    types = re.findall(r'Revealed type is "(.*)"', process.stdout.replace("builtins.", ""))
    assert len(types) == len(expressions), process.stdout + process.stderr
    assert types[:2] == ["bytes", "str"]
    assert all(each.startswith(("def ", "Overload(")) for each in types[2:]), types
    assert 'has no attribute "unknown_name"' in process.stdout
