from dataclasses import replace

import numpy as np
import pytest

from vqspeech.dsp.parameters import Features, VoicingMode
from vqspeech.dsp.scales import LOG_PER_DB, NEUTRAL_PITCH_HZ
from vqspeech.payload.side_info import COMFORT_NOISE_CODED_BLOCKS
from vqspeech.quantization.mode_decision import select_levels_and_modes
from vqspeech.quantization.targets import compute_loudness_weights, compute_targets, mask_targets

LEVEL, LEVEL_DB = 32, -24


@pytest.fixture
def speech(quantizer):
    """100 blocks of periodic frames whose spectra change quickly, so that they need no mode."""
    config = replace(quantizer.config, unvoiced_runs=True)
    return Features(
        config,
        log_spectra=np.random.default_rng(0).uniform(1, 3, (400, config.bands)).astype(np.float32),
        power_db=np.full(400, LEVEL_DB, np.float32),
        levels=np.full(400, LEVEL, np.int32),
        pitch_hz=np.full(400, 120, np.float32),
        voicing=np.full(400, 0.9, np.float32),
        voiced=np.ones(400, bool),
        low_cuts=np.zeros(400, np.int32),
    )


def make_unvoiced(features, start_block, end_block):
    frames = slice(4 * start_block, 4 * end_block)
    features.voicing[frames], features.voiced[frames] = 0, False
    return frames


def find_blocks(features, mode):
    return np.flatnonzero(select_levels_and_modes(features)[1] == mode).tolist()


def test_only_silence_of_half_a_second_gets_level_0(speech):
    speech.log_spectra[40:88] = speech.log_spectra[200:252] = 0.01
    expected = np.where((np.arange(100) >= 50) & (np.arange(100) < 63), 0, LEVEL)
    np.testing.assert_array_equal(select_levels_and_modes(speech)[0], expected)


def test_long_stationary_or_extreme_runs_are_voiced(speech):
    speech.log_spectra[40:60] = speech.log_spectra[100:116] = 2
    speech.pitch_hz[200:220] = speech.pitch_hz[300:316] = 500
    assert find_blocks(speech, VoicingMode.VOICED) == [*range(10, 15), *range(50, 55)]


@pytest.mark.parametrize(
    ("length", "gain_db", "is_whisper"), [(50, 0, True), (49, 0, False), (50, -21, False)]
)
def test_whisper_is_long_and_loud(speech, length, gain_db, is_whisper):
    frames = make_unvoiced(speech, 10, 10 + length)
    speech.power_db[frames] += gain_db
    speech.log_spectra[frames] += np.arange(4 * length)[:, None] // 20 % 2
    assert find_blocks(speech, VoicingMode.WHISPERED) == list(range(10, 10 + length * is_whisper))


def test_background_runs_end_at_step_in_spectrum(speech):
    frames = make_unvoiced(speech, 10, 90)
    speech.power_db[frames], speech.log_spectra[frames] = LEVEL_DB - 30, 1
    speech.log_spectra[200:360] += 6 * LOG_PER_DB * speech.config.power
    assert find_blocks(speech, VoicingMode.BACKGROUND) == [*range(10, 50), *range(51, 90)]


def test_weights_and_pitch_match_numpy(features):
    config, (envelope, pitch) = features.config, compute_targets(features)
    power = np.exp(features.log_spectra).mean(axis=1) ** (1 / config.power)
    power = np.minimum(power / 10 ** (config.floor_db / 10), 1)
    np.testing.assert_allclose(compute_loudness_weights(features).ravel(), power**0.12, rtol=1e-4)
    np.testing.assert_allclose(envelope.weights.ravel(), power**0.12, rtol=1e-4)
    np.testing.assert_allclose(pitch.weights.ravel(), power**0.3 * features.voicing**2, rtol=1e-4)
    voiced = np.flatnonzero(features.voiced)
    log_pitch = np.log(features.pitch_hz[voiced] / NEUTRAL_PITCH_HZ)
    expected = np.interp(np.arange(len(features)), voiced, log_pitch)
    np.testing.assert_allclose(pitch.values.ravel(), expected, atol=1e-6)


def test_modes_mask_values_that_are_not_decoded():
    modes = np.int32([0, 1, 2, 3, 3, 3, 3, 0])
    values, (envelope, pitch) = (
        np.arange(16, dtype=np.float32)[:, None],
        np.ones((2, 16), np.float32),
    )
    mask_targets(modes, values, envelope, pitch)
    np.testing.assert_array_equal(pitch[::2], modes <= VoicingMode.VOICED)
    assert np.flatnonzero(envelope[::2] == 0).tolist() == [
        *range(3 + COMFORT_NOISE_CODED_BLOCKS, 7)
    ]
    np.testing.assert_array_equal(values[:, 0], [*range(6), *[9.5] * 8, 14, 15])
