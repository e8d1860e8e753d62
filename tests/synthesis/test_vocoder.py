from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import vqspeech
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.scales import NEUTRAL_PITCH_HZ
from vqspeech.synthesis.excitation import (
    NOISE_BAND_COUNT,
    NOISE_PERIOD,
    PhaseAccumulator,
    accumulate_phase,
    get_noise_tables,
)
from vqspeech.synthesis.frames import FrameBuffer
from vqspeech.synthesis.vocoder import build_vocoder_tables, create_vocoder_state, vocode_frames

CONFIG = replace(vqspeech.load_config("narrowband"), sharpen=1.0)
FRAME_COUNT, PITCH_HZ = 401, 160
LEVEL, LEVEL_DB = 35, -15


def compute_density_db(frequencies_hz):
    """Return a spectral tilt with one broad peak, in dB relative to the level."""
    return -frequencies_hz / 250 + 10 * np.exp(-(((frequencies_hz - 1500) / 600) ** 2))


def synthesize_steady_signal(correlation):
    relative_density = 10 ** (
        (compute_density_db(8000 * get_band_grid(CONFIG).centres) + CONFIG.floor_db) / 10
    )
    frames, hop = FrameBuffer.allocate(FRAME_COUNT, CONFIG.bands, 0), CONFIG.frame_samples
    frames.log_spectra[:] = CONFIG.power * np.log1p(relative_density)
    frames.log_pitch[:] = np.log(PITCH_HZ / NEUTRAL_PITCH_HZ)
    frames.levels[:], frames.band_voicing[:] = LEVEL, correlation
    accumulate_phase(PhaseAccumulator(8000, hop, has_restarts=False), frames, FRAME_COUNT)
    tables, samples = build_vocoder_tables(CONFIG), np.empty(FRAME_COUNT * hop, np.float32)
    vocode_frames(tables, create_vocoder_state(tables), frames, 0, FRAME_COUNT, samples)
    return samples


@pytest.mark.parametrize("correlation", [0, 0.45, 1])
def test_output_spectrum_matches_the_envelope_at_any_voicing(correlation):
    frequencies_hz, density = signal.welch(
        synthesize_steady_signal(correlation), 8000, nperseg=50, detrend=False
    )
    error = 10 * np.log10(4000 * density) - compute_density_db(frequencies_hz) - LEVEL_DB
    assert np.abs(error[3:-3]).max() < 1.5


def test_only_voiced_output_is_periodic():
    period = 8000 // PITCH_HZ
    voiced, unvoiced = (
        np.corrcoef(samples[period:], samples[:-period])[0, 1]
        for samples in (synthesize_steady_signal(1), synthesize_steady_signal(0))
    )
    assert voiced > 0.85
    assert abs(unvoiced) < 0.1


def test_noise_table_is_the_inverse_fft_of_each_band():
    tables = get_noise_tables()
    bands = np.searchsorted(tables.edges, np.arange(NOISE_PERIOD // 2), "right") - 1
    spectra = tables.spectrum.view(np.complex64).T * (bands == np.arange(NOISE_BAND_COUNT)[:, None])
    expected = NOISE_PERIOD * np.fft.irfft(spectra.astype(complex), NOISE_PERIOD)
    np.testing.assert_allclose(np.hstack(tables.samples), expected, atol=1e-5)
    assert np.sum(expected**2) / NOISE_PERIOD == pytest.approx(1, abs=1e-4)
