"""Regression tests of each analysis stage against stored outputs, without denoising.

Rounding differs between processors, and can change a Viterbi decision that is nearly tied. A small
fraction of the frames may therefore exceed the tolerances. After an intended change to the
analysis, run this file as a script to regenerate the reference.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

import vqspeech
from vqspeech.analysis.frontend import analyse_recording

REFERENCE_PATH = Path(__file__).with_name("reference_outputs.npz")
SPEECH_PATH = Path(__file__).parents[2] / "corpora" / "sample" / "reader" / "0880.wav"
# Each case is (config, order of the high-pass difference filter that is applied to the input).
CASES = {"wideband": ("default", 0), "telephone": ("narrowband", 3), "classic": ("classic", 0)}
ABSOLUTE_TOLERANCES = {
    "low_cuts": 0,
    "levels": 0,
    "power_db": 0.02,
    "voiced": 0,
    "voicing": 1e-3,
    "pitch_hz": 0.1,
    "log_spectra": 5e-3,
    "band_voicing": 5e-3,
}
MIN_MATCHING_FRACTION = 0.97
# Only every fourth frame is stored, to keep the file small.
FRAME_STEP = 4


@cache
def compute_outputs(case):
    config_name, filter_order = CASES[case]
    config = vqspeech.load_config(config_name)
    speech = np.diff(vqspeech.read_audio(SPEECH_PATH, config.sample_rate)[0], filter_order)
    # The repetition is 26 dB quieter, so that the level has a step to track.
    samples = np.concatenate([speech, 0.05 * speech])
    features = analyse_recording(samples, config, equalize=True, band_voicing=True)[::FRAME_STEP]
    outputs = {name: getattr(features, name) for name in ABSOLUTE_TOLERANCES}
    # A config without `bands` has hundreds of FFT bins, of which a subset is sufficient.
    outputs["log_spectra"] = features.log_spectra[:, :: 1 if config.bands else 8]
    return outputs


@pytest.mark.parametrize("name", ABSOLUTE_TOLERANCES)
@pytest.mark.parametrize("case", CASES)
def test_analysis_matches_reference(case, name):
    with np.load(REFERENCE_PATH) as reference:
        expected = reference[f"{case}.{name}"]
    actual = compute_outputs(case)[name]
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    errors = np.abs(actual.astype(float) - expected).reshape(len(expected), -1).max(axis=1)
    assert np.mean(errors <= ABSOLUTE_TOLERANCES[name]) >= MIN_MATCHING_FRACTION


if __name__ == "__main__":
    np.savez_compressed(
        REFERENCE_PATH,
        **{
            f"{case}.{key}": value for case in CASES for key, value in compute_outputs(case).items()
        },
    )
