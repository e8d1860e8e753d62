from dataclasses import replace

import numpy as np
import pytest
from scipy import linalg, signal

import vqspeech

NO_PREEMPHASIS_CONFIG = replace(vqspeech.load_config("classic"), preemphasis=0.0)
POLES = np.array([0.95, 0.9, 0.9]) * np.exp(2j * np.pi * np.array([600, 1500, 2700]) / 8000)
FILTER = np.poly([*POLES, *POLES.conj()]).real


def generate_filtered_noise(seconds=8):
    return 0.01 * signal.lfilter([1], FILTER, np.random.default_rng(0).normal(size=8000 * seconds))


def test_autocorrelations_recover_known_all_pole_filter():
    r = vqspeech.features(
        generate_filtered_noise(), 8000, config=replace(NO_PREEMPHASIS_CONFIG, order=6)
    ).autocorrelations
    mean = r.mean(axis=0)
    np.testing.assert_allclose(-linalg.solve_toeplitz(mean[:-1], mean[1:]), FILTER[1:], atol=0.04)
    assert mean[0] == pytest.approx(generate_filtered_noise().var(), rel=0.05)


def test_classic_autocorrelations_match_direct_computation(talk):
    features = vqspeech.features(talk[:32000], 8000, config="classic")
    without_dc = signal.lfilter(*signal.butter(2, 45, "high", fs=8000), talk[:32000])
    emphasised = signal.lfilter([1, -0.9], [1], without_dc)
    window = 0.54 - 0.46 * np.cos(2 * np.pi * (np.arange(240) + 0.5) / 240)
    for frame in np.argsort(features.power_db)[-50:]:
        windowed = emphasised[160 * frame - 40 : 160 * frame + 200] * window
        r = np.correlate(windowed, windowed, "full")[239:250] / np.sum(window**2)
        np.testing.assert_allclose(features.autocorrelations[frame], r, atol=1e-3 * r[0])


def test_lpc_solves_normal_equations(talk):
    features = vqspeech.features(talk[:8000], 8000)
    for r, lpc, normalized in zip(
        features.autocorrelations, features.lpc, features.normalized_autocorrelations, strict=True
    ):
        np.testing.assert_allclose(lpc[1:], -linalg.solve_toeplitz(r[:-1], r[1:]), atol=1e-7)
        assert lpc @ normalized == pytest.approx(1)


@pytest.mark.parametrize("config", ["default", "classic", "speaker"])
def test_lpc_roots_match_vowel_formants(config):
    formants = np.array([500, 1500, 2500])
    poles = np.exp((2j * formants - 80) * np.pi / 8000)
    # The real pole models the spectral tilt of the glottal source.
    vocal_tract = np.poly([*poles, *poles.conj(), 0.9]).real
    vowel = signal.lfilter([0.05], vocal_tract, np.arange(8000) % 80 == 0)
    features = vqspeech.features(vowel, 8000, config=config)
    roots = np.roots(features.lpc[len(features) // 2])
    roots = roots[roots.imag > 0.1]
    sharpest = roots[np.argsort(np.abs(roots))[-3:]]
    frequencies_hz = np.angle(sharpest) * features.config.sample_rate / (2 * np.pi)
    np.testing.assert_allclose(np.sort(frequencies_hz), formants, rtol=0.03)


def test_default_envelope_matches_known_filter_response():
    features = vqspeech.features(generate_filtered_noise(), 8000)
    config = features.config
    density_ratios = np.expm1(features.log_spectra / config.power)
    measured = np.mean(
        density_ratios * 10 ** ((features.level_db[:, None] - config.floor_db) / 10), axis=0
    )
    # The band centres are mapped through the all-pass filter (z + a) / (1 + a z).
    z = np.exp(1j * np.pi * (np.arange(config.bands) + 0.5) / config.bands)
    centres = np.angle((z + config.warp) / (1 + config.warp * z))
    expected = np.abs(signal.freqz([0.01], FILTER, centres)[1]) ** 2
    assert np.abs(10 * np.log10(measured / expected))[2:].max() < 2.5


def test_pitch_tracks_glide_and_marks_noise_unvoiced():
    frequencies_hz = np.geomspace(90, 280, 16000)
    phase = 2 * np.pi * np.cumsum(frequencies_hz) / 8000
    voice = 0.05 * sum(np.cos(k * phase) / k for k in range(1, 12))
    noise = np.random.default_rng(0).normal(0, 0.02, 16000)
    features = vqspeech.features(np.concatenate([voice, noise]), 8000)
    np.testing.assert_allclose(features.pitch_hz[3:197], frequencies_hz[40::80][3:197], rtol=0.01)
    assert features.voiced[205:].mean() < 0.15


def test_level_tracks_gain_change_and_ignores_click(talk):
    samples = np.concatenate([talk[:32000], 0.03 * talk[:32000]])
    levels = vqspeech.features(samples, 8000).level_db
    assert np.median(levels[:400]) - np.median(levels[400:]) == pytest.approx(30, abs=4)
    samples[48000] = 1
    np.testing.assert_allclose(
        vqspeech.features(samples, 8000).level_db[500:], levels[500:], atol=3
    )
