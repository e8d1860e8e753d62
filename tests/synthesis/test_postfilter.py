from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import vqspeech
from vqspeech.analysis.frontend import analyse_segment
from vqspeech.dsp.bands import create_warped_bands
from vqspeech.dsp.parameters import VoicingMode
from vqspeech.dsp.stft import compute_inverse_floors
from vqspeech.kernels.nn import Layer, Network
from vqspeech.synthesis.band_network import get_band_network_widths
from vqspeech.synthesis.frames import FrameBuffer
from vqspeech.synthesis.postfilter import (
    apply_postfilter,
    build_postfilter_tables,
    compute_band_spectra,
    compute_postfilter_context,
    create_postfilter_state,
)
from vqspeech.synthesis.postfilter_gains import build_postfilter_inputs
from vqspeech.synthesis.postfilter_network import PostfilterWeights, count_postfilter_inputs

CONFIG = replace(vqspeech.load_config(), valleys=0)
HOP, FRAME_COUNT = 160, 150
OUTPUT_SAMPLES = slice(21 * HOP, -8 * HOP)
CENTRES_HZ = create_warped_bands(64, CONFIG.warp).centres * 16000


def create_frames(stft_spectra):
    frames = FrameBuffer.allocate(FRAME_COUNT, CONFIG.bands, CONFIG.detail_bands)
    frames.levels[:], frames.stft_spectra[:] = 33, stft_spectra
    return frames


def filter_samples(frames, samples, network, config):
    """Return the filtered `samples`, which start at the first centre, without their context."""
    tables, output = build_postfilter_tables(config, network), samples.copy()
    state = create_postfilter_state(tables, config.bands)
    apply_postfilter(tables, state, frames, 1, FRAME_COUNT, output)
    return output[(tables.lookback_frames + tables.lookahead_frames) * HOP :]


def measure_spectra(samples):
    """Return the log band spectrum of every frame, as the post-filter measures it."""
    return np.pad(
        compute_band_spectra(samples, np.full(FRAME_COUNT - 4, 33, np.int32), CONFIG),
        ((2, 2), (0, 0)),
    )


@pytest.fixture
def noise():
    return np.random.default_rng(0).normal(0, 0.05, (FRAME_COUNT - 1) * HOP).astype(np.float32)


def test_band_spectrum_matches_the_welch_estimate():
    coloured = signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(0, 0.01, 160000))
    features = analyse_segment(coloured.astype(np.float32), 0, 160000, CONFIG, stft_spectra=True)
    floors = 10 ** ((features.level_db[:, None] - CONFIG.floor_db) / 10)
    actual = np.mean(np.expm1(features.stft_spectra / CONFIG.power) * floors, axis=0)
    expected = np.interp(CENTRES_HZ, *signal.welch(coloured, 16000, nperseg=512)) * 8000
    np.testing.assert_allclose(actual[3:], expected[3:], rtol=0.1)


def test_signal_that_has_the_target_spectrum_is_unchanged(noise):
    filtered = filter_samples(create_frames(measure_spectra(noise)), noise, None, CONFIG)
    np.testing.assert_allclose(filtered, noise[OUTPUT_SAMPLES], atol=1e-5)


def test_output_has_the_decoded_spectrum(noise):
    target = signal.filtfilt([1], [1, -0.4], noise).astype(np.float32)
    filtered = filter_samples(create_frames(measure_spectra(target)), noise, None, CONFIG)
    assert np.std(filtered - target[OUTPUT_SAMPLES]) < 0.03 * np.std(target)


def test_formant_postfilter_deepens_only_high_frequency_valleys(noise):
    flat = np.full((FRAME_COUNT, 64), measure_spectra(noise)[2:-2].mean(), np.float32)
    low, high, peak = (
        np.abs(CENTRES_HZ - frequency_hz).argmin() for frequency_hz in (500, 2500, 5000)
    )
    for band, decibels in ((low, -4), (high, -4), (peak, 4)):
        flat[:, band - 1 : band + 2] += decibels * CONFIG.power * np.log(10) / 10
    outputs = (
        filter_samples(create_frames(flat), noise, None, replace(CONFIG, valleys=strength))
        for strength in (0, 2)
    )
    frequency_hz, (plain, deepened) = signal.welch(np.array(list(outputs)), 16000, nperseg=512)
    gains = np.interp(CENTRES_HZ[[low, high, peak]], frequency_hz, 10 * np.log10(deepened / plain))
    np.testing.assert_allclose(gains, [0, -4.5, 0], atol=1)


@pytest.mark.parametrize(("level_db", "expected_db"), [(50, 0), (35, -2), (25, -4)])
def test_expander_attenuates_bands_below_its_threshold(noise, level_db, expected_db):
    log_per_db = CONFIG.power * np.log(10) / 10
    noise *= np.exp(
        (level_db * log_per_db - measure_spectra(noise)[2:-2].mean()) / CONFIG.power / 2
    )
    frames = create_frames(level_db * log_per_db)
    plain, expanded = (
        filter_samples(frames, noise, None, replace(CONFIG, expansion=expansion))
        for expansion in (0, 0.2)
    )
    assert 20 * np.log10(expanded.std() / plain.std()) == pytest.approx(expected_db, abs=0.1)


@pytest.mark.parametrize(
    ("keep_power", "decoded_db", "expected_db"),
    [(False, -6, -6), (False, 6, 0), (True, -6, 0), (True, 2, 2), (True, 6, 4)],
)
def test_power_of_a_voiced_run_is_constrained(noise, keep_power, decoded_db, expected_db):
    frames = create_frames(measure_spectra(noise * np.float32(10 ** (decoded_db / 20))))
    frames.voicing_modes[:] = VoicingMode.VOICED
    filtered = filter_samples(frames, noise, None, replace(CONFIG, keep_voiced_power=keep_power))
    gain_db = 20 * np.log10(filtered.std() / noise[OUTPUT_SAMPLES].std())
    assert gain_db == pytest.approx(expected_db, abs=0.05)


def generate_band_layers(config):
    generator = np.random.default_rng(2)
    for index, (rows, columns) in enumerate(get_band_network_widths(config)):
        matrix = generator.normal(0, 0.3 / rows**0.5, (rows, columns))
        layer = Layer.from_float(matrix, generator.normal(0, 0.1, columns))
        scaling = generator.uniform(0, 1, (2, rows)) if index == 0 else [[0] * rows, [1] * rows]
        yield Network(*np.float32(scaling), (layer,))


@pytest.mark.parametrize("is_voiced", [False, True])
def test_band_network_applies_only_outside_voiced_runs(noise, is_voiced):
    config = replace(CONFIG, corrector_width=256, corrector_channels=8)
    layers = vqspeech.Codebook.load("wideband-1").postfilter_network.layers
    frames = create_frames(measure_spectra(noise))
    frames.voicing_modes[:] = VoicingMode.VOICED * is_voiced
    plain, corrected = (
        filter_samples(frames, noise, PostfilterWeights.from_layers(each, config), config)
        for each in (layers, [*layers, *generate_band_layers(config)])
    )
    assert np.array_equal(corrected, plain) == is_voiced


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"corrector_channels": 8}, {"realtime": True}])
def test_torch_postfilter_matches_the_decoder(noise, settings):
    torch = pytest.importorskip("torch")
    from vqspeech.training.perceptual.torch_postfilter import TorchPostfilter

    codebook = vqspeech.Codebook.load("wideband-1")
    config = replace(codebook.config, valleys=0, **settings)
    layers = [*codebook.postfilter_network.layers, *generate_band_layers(config)]
    weights = PostfilterWeights.from_layers(layers, config)
    frames = create_frames(
        measure_spectra(signal.lfilter([1], [1, -0.7], noise[::-1]).astype(np.float32))
    )
    frames.stage_counts[:] = np.random.default_rng(1).integers(6, size=(FRAME_COUNT, 4))
    inputs = np.empty((FRAME_COUNT, count_postfilter_inputs(64)), np.float32)
    build_postfilter_inputs(frames, 0, measure_spectra(noise), inputs)
    expected = filter_samples(frames, noise, weights, config)
    model = TorchPostfilter(weights, config)
    arguments = inputs[2:-2], noise[2 * HOP :], compute_inverse_floors(frames.levels[2:-2], config)
    with torch.no_grad():
        actual = model(*(torch.tensor(values[None]) for values in arguments))[0].numpy()
    assert compute_postfilter_context(config)[0] == model.pre_roll_frames + 2
    assert np.std(expected - filter_samples(frames, noise, None, config)) > 0.05 * np.std(expected)
    # Without look-ahead in its network, the torch version omits the last frame.
    expected = expected[:-HOP] if config.realtime else expected
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.std(expected))
