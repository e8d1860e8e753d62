import re
import subprocess
import sys
from pathlib import Path

import pytest

from vqspeech import mce

THEORY = (Path(__file__).parents[2] / "docs" / "theory.md").read_text("utf-8")


@pytest.mark.parametrize("name", mce.__all__)
def test_export_is_callable_and_documented(name):
    assert callable(getattr(mce, name))
    assert re.search(rf"\b{name}\b", THEORY)


def test_codec_modules_do_not_import_scipy_solvers():
    script = "import sys, vqspeech.mce.lpc, vqspeech.mce.search; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split()
    assert "vqspeech.mce.search" in loaded
    assert not {"scipy.optimize", "scipy.special", "scipy.fft"} & set(loaded)
