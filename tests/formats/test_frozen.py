"""Frozen files must always decode. Never regenerate those of a released version."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from vqspeech.kernels.targets import list_supported_targets

from . import frozen


@pytest.mark.parametrize("name", frozen.CHECKS)
def test_frozen_file_matches_reference(name):
    frozen.CHECKS[name]()


def test_every_stored_file_is_checked():
    checked_names = {"expected.json", *(f"{name}.vqb" for name in frozen.EXPECTED["identities"])}
    for name, case in frozen.EXPECTED["cases"].items():
        checked_names |= {case["stream"], case["sound"], f"{name}.symbols"}
    assert {path.name for path in frozen.V1.iterdir()} <= checked_names


def test_waveform_check_detects_error_in_near_silence():
    case = frozen.EXPECTED["cases"]["near-silence"]
    samples = frozen.decode_case(case, frozen.load_codebook(case["codebook"]))[0]
    changed = np.where(np.abs(samples) < 1e-5, 1.01 * samples, samples)
    assert any(
        error > tolerance for _, error, tolerance in frozen.compute_range_errors(case, changed)
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", list_supported_targets()[:-1], ids=lambda target: target.name)
def test_every_check_passes_on_older_processors(target):
    output = subprocess.check_output(
        [sys.executable, frozen.__file__],
        env=os.environ | {"VQSPEECH_TARGET": target.name},
        timeout=1800,
    )
    assert json.loads(output) == dict.fromkeys(frozen.CHECKS, "passed")
