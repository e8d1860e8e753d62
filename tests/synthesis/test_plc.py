"""Concealment and the burst limiter, compared with their definitions in NumPy."""

import numpy as np
import pytest

import vqspeech
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.parameters import BlockBuffer, VoicingMode
from vqspeech.dsp.spectral_gain import build_spectrum_scale
from vqspeech.synthesis.burst_limiter import limit_burst_power
from vqspeech.synthesis.plc import conceal_blocks, create_concealment_state, update_history

CONFIG = vqspeech.load_config("narrowband")
SCALE = build_spectrum_scale(CONFIG)


def create_blocks(count, level, max_log_spectrum=1.0):
    rng, blocks = np.random.default_rng(count), BlockBuffer.allocate(CONFIG, count)
    blocks.log_spectra[:] = rng.uniform(0, max_log_spectrum, blocks.log_spectra.shape)
    blocks.log_pitch[:] = rng.uniform(-1, 1, blocks.log_pitch.shape)
    blocks.levels[:], blocks.stage_counts[:] = level, 5
    return blocks


def get_densities(blocks):
    """Return the absolute power densities [frames, bands] above the floor."""
    floors_db = -120 + 3.0 * blocks.levels[:, None] - CONFIG.floor_db
    densities = np.expm1(blocks.log_spectra / CONFIG.power) * 10 ** (floors_db / 10)
    return densities.reshape(-1, CONFIG.bands)


def compute_power_db(blocks):
    return 10 * np.log10(get_densities(blocks) @ get_band_grid(CONFIG).width_fractions)


def compute_conditional_mean(edges, mean, frame_count, time_constant):
    """Return the mean of a Gaussian process with exponential covariance, between its `edges`."""
    times = 0.01 * np.arange(frame_count + 2)
    covariance = np.exp(-np.abs(times[:, None] - times[[0, -1]]) / time_constant)
    return mean + covariance[1:-1] @ np.linalg.solve(covariance[[0, -1]], edges - mean)


def test_gap_is_the_conditional_mean_faded_to_the_background():
    state, gap = create_concealment_state(CONFIG), BlockBuffer.allocate(CONFIG, 20)
    past, following = create_blocks(100, 30, 0.2), create_blocks(1, 32)
    past.low_cuts[:], past.voicing_modes[:] = 3, VoicingMode.VOICED
    update_history(state, past, 0, 60)
    update_history(state, past, 60, 100)
    conceal_blocks(SCALE, state, following, 0, gap, 20)

    floor = 10 ** ((-120 + 3 * 32 - CONFIG.floor_db) / 10)
    history, end = (CONFIG.power * np.log1p(get_densities(x) / floor) for x in (past, following))
    history = history[-300:]
    speech = compute_conditional_mean(np.stack([history[-1], end[0]]), history.mean(0), 80, 0.1)
    background = history[np.argsort(history.sum(axis=1))[:30]].mean(axis=0)
    weights = np.exp(-np.square(0.01 * np.minimum(np.r_[1:81], np.r_[80:0:-1]) / 0.2))[:, None]
    expected = background + weights * (speech - background)
    np.testing.assert_allclose(gap.log_spectra.reshape(80, -1), expected, atol=1e-5)
    edges = np.array([past.log_pitch[-1, -1], following.log_pitch[0, 0]])
    expected = compute_conditional_mean(edges, edges.mean(), 80, 0.15)
    np.testing.assert_allclose(gap.log_pitch.ravel(), expected, atol=1e-6)
    assert gap.levels.tolist() == [32] * 20
    assert gap.low_cuts.tolist() == [3] * 10 + [0] * 10
    assert gap.voicing_modes.tolist() == [VoicingMode.VOICED] * 4 + [VoicingMode.NONE] * 16
    assert gap.stage_counts[:, 0].tolist() == [1] * 4 + [0] * 12 + [1] * 4


def test_open_gap_holds_the_pitch_and_fades_to_30_db_under_the_level():
    state, gap = create_concealment_state(CONFIG), BlockBuffer.allocate(CONFIG, 15)
    past = create_blocks(10, 30, 3.0)
    update_history(state, past, 0, 10)
    for _ in range(2):
        conceal_blocks(SCALE, state, past, -1, gap, 15)
    np.testing.assert_array_equal(gap.log_pitch, past.log_pitch[-1, -1])
    np.testing.assert_allclose(compute_power_db(gap), -120 + 3 * 30 - 30, atol=0.01)


@pytest.mark.parametrize(("peak_db", "threshold_db"), [(-60, -27), (-20, -16), (0, -6)])
def test_limiter_attenuates_only_the_frames_over_its_threshold(peak_db, threshold_db):
    blocks = create_blocks(2, 37, 4.0)
    blocks.log_spectra[0] /= 4
    original_db = compute_power_db(blocks)
    assert original_db.min() < threshold_db < original_db.max()
    assert limit_burst_power(SCALE, blocks, 2, peak_db) == pytest.approx(
        max(threshold_db, peak_db - 1.5)
    )
    expected = np.minimum(original_db, threshold_db)
    np.testing.assert_allclose(compute_power_db(blocks), expected, atol=1e-3)
