from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import vqspeech
from vqspeech.analysis.prefilters import (
    apply_prefilters,
    build_prefilter_tables,
    equalize_samples,
)
from vqspeech.dsp.filters import LOW_CUT_COUNT, design_low_cut_filter
from vqspeech.kernels.simd import LANES


def run_prefilters(samples, rate, low_cut):
    """Return the pre-emphasized signal and the pitch band of `samples`."""
    tables = build_prefilter_tables(replace(vqspeech.load_config("classic"), sample_rate=rate))
    length = len(samples)
    output, pitch_band, scratch = np.zeros((3, length + LANES + 1), np.float32)
    output[:length] = samples
    equalize_samples(tables, low_cut, False, output, length, scratch)
    apply_prefilters(tables, low_cut > 0, output, length, pitch_band, scratch)
    return output[:length], pitch_band[:length]


@pytest.mark.parametrize("rate", [8000, 48000])
@pytest.mark.parametrize("low_cut", range(LOW_CUT_COUNT))
def test_prefilters_match_scipy_after_settling(low_cut, rate):
    samples = np.random.default_rng(0).normal(0.5, 0.1, rate + 5).astype(np.float32)
    expected = samples.astype(float) - 0.5
    for b0, b1, b2, a1, a2 in design_low_cut_filter(low_cut, rate, inverse=True):
        expected = signal.lfilter([b0, b1, b2], [1, a1, a2], expected)
    expected = signal.lfilter(*signal.butter(2, 45, "high", fs=rate), expected)
    pitch_band = expected + 3 * np.abs(expected) * (low_cut > 0)
    for corner_hz, kind in (80, "high"), (900, "low"):
        pitch_band = signal.lfilter(*signal.butter(2, corner_hz, kind, fs=rate), pitch_band)
    references = signal.lfilter([1, -0.9], 1, expected), pitch_band
    for actual, reference in zip(run_prefilters(samples, rate, low_cut), references, strict=True):
        assert np.std((actual - reference)[rate // 2 :]) < 1e-4 * reference.std()


def test_response_decays_to_exact_zero():
    samples = np.zeros(8000)
    samples[1000] = 1
    for output in run_prefilters(samples, 8000, 0):
        assert output.any() and not output[6000:].any()
