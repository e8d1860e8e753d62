import os
import subprocess
import sys
from pathlib import Path

import pytest

from .fuzzing import FUZZERS


@pytest.mark.slow
@pytest.mark.parametrize("name", FUZZERS)
def test_mutated_input_stays_in_bounds_and_terminates(name):
    """An access that is out of bounds aborts the process. The timeout includes compilation."""
    subprocess.run(
        [sys.executable, "-m", "tests.core.fuzzing", name, "0", "1"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"VQSPEECH_TARGET": "checked"},
        check=True,
        timeout=900,
    )
