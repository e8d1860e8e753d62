from dataclasses import replace

import numpy as np
import pytest
from scipy import signal

import vqspeech
from vqspeech.analysis import channel, prefilters
from vqspeech.dsp.filters import (
    LOW_CUT_COUNT,
    apply_biquads,
    compute_low_cut_responses,
    design_low_cut_filter,
)
from vqspeech.kernels.simd import LANES
from vqspeech.synthesis.low_shelves import (
    apply_low_shelves,
    build_low_shelf_tables,
    create_low_shelf_state,
)

SAMPLE_RATE, HOP = 8000, 80
# These are the (order, attenuation in dB, corner in Hz) that docs/payload.md specifies.
SPECIFIED_SHELVES = dict(
    enumerate(
        [
            (4, 10, 300),
            (4, 20, 300),
            (8, 20, 300),
            (8, 30, 300),
            (8, 40, 300),
            (12, 30, 320),
            (12, 40, 320),
        ],
        start=1,
    )
)


def design_reference_shelf(low_cut, rate=SAMPLE_RATE):
    """Return the ratio of Butterworth high-pass filters at the shelf's upper and lower corners."""
    order, attenuation_db, corner_hz = SPECIFIED_SHELVES[low_cut]
    (_, zeros, lower_gain), (_, poles, gain) = (
        signal.butter(order, frequency_hz, "high", fs=rate, output="zpk")
        for frequency_hz in (corner_hz / 10 ** (attenuation_db / 20 / order), corner_hz)
    )
    return signal.zpk2sos(zeros, poles, gain / lower_gain)


def detect_low_cut(samples, rate):
    tables = channel.build_channel_tables(rate)
    state = channel.create_channel_estimator(tables)
    channel.measure_channel(tables, state, np.array(samples, np.float32))
    return channel.detect_low_cut(tables, state)


def invert_low_cut(samples, rate, low_cut):
    config = replace(vqspeech.load_config("narrowband"), sample_rate=rate)
    tables, padded = prefilters.build_prefilter_tables(config), np.pad(samples, (0, LANES))
    prefilters.equalize_samples(tables, low_cut, False, padded, len(samples), np.zeros_like(padded))
    return padded[: len(samples)]


def generate_noise(length):
    return np.random.default_rng(0).standard_normal(length).astype(np.float32)


def apply_high_pass(samples, order):
    sections = signal.butter(order, 300, "high", fs=SAMPLE_RATE, output="sos")
    return signal.sosfilt(sections, samples).astype(np.float32)


def test_specification_covers_every_shelf():
    assert list(SPECIFIED_SHELVES) == list(range(1, LOW_CUT_COUNT))


@pytest.mark.parametrize("rate", [8000, 48000])
@pytest.mark.parametrize("low_cut", SPECIFIED_SHELVES)
def test_shelf_matches_scipy_design(low_cut, rate):
    samples, sections = generate_noise(4000), design_low_cut_filter(low_cut, rate)
    apply_biquads(sections, np.zeros((len(sections), 2)), samples)
    np.testing.assert_allclose(
        samples,
        signal.sosfilt(design_reference_shelf(low_cut, rate), generate_noise(4000)),
        atol=1e-5,
    )

    frequency_hz = np.array([0.0, 100, 250, 300, 1000])
    response = signal.sosfreqz(design_reference_shelf(low_cut, rate), frequency_hz, fs=rate)[1]
    np.testing.assert_allclose(
        compute_low_cut_responses(frequency_hz, rate)[low_cut], np.abs(response) ** 2, rtol=1e-6
    )
    assert 20 * np.log10(abs(response[0])) == pytest.approx(-SPECIFIED_SHELVES[low_cut][1], abs=0.3)


@pytest.mark.parametrize("low_cut", SPECIFIED_SHELVES)
def test_inverse_shelf_restores_signal(talk, low_cut):
    speech = talk[:16000] - talk[:16000].mean()
    restored = invert_low_cut(
        signal.sosfilt(design_reference_shelf(low_cut), speech).astype(np.float32),
        SAMPLE_RATE,
        low_cut,
    )
    assert np.std((restored - speech)[1600:]) < 1e-3 * speech.std()


def test_steeper_high_pass_selects_higher_shelf_index(talk):
    gentle, steep = (detect_low_cut(apply_high_pass(talk, order), SAMPLE_RATE) for order in (3, 12))
    assert detect_low_cut(talk, SAMPLE_RATE) == 0 < gentle < steep


def test_equalization_limits_stop_band_noise_gain(talk):
    telephone_speech = apply_high_pass(talk, 12)
    noisy = telephone_speech + 0.1 * telephone_speech.std() * generate_noise(len(telephone_speech))
    low_band = invert_low_cut(
        noisy.astype(np.float32), SAMPLE_RATE, detect_low_cut(noisy, SAMPLE_RATE)
    )
    low_band = signal.sosfilt(signal.butter(8, 200, fs=SAMPLE_RATE, output="sos"), low_band)
    assert low_band.std() < 0.3 * telephone_speech.std()


def test_noise_without_rumble_selects_no_shelf():
    frequency_hz = np.fft.rfftfreq(10 * SAMPLE_RATE, 1 / SAMPLE_RATE)
    shaped_noise = np.fft.irfft(
        np.fft.rfft(generate_noise(10 * SAMPLE_RATE))
        * (frequency_hz > 110)
        / (frequency_hz + 1) ** 0.25
    )
    assert detect_low_cut(shaped_noise.astype(np.float32), SAMPLE_RATE) == 0


def test_dc_offset_does_not_affect_detection(talk):
    telephone_speech = 0.01 * apply_high_pass(talk, 8)
    assert (
        detect_low_cut(telephone_speech + 0.3, SAMPLE_RATE)
        == detect_low_cut(telephone_speech, SAMPLE_RATE)
        > 0
    )


@pytest.mark.parametrize("seconds", [1, 4])
@pytest.mark.parametrize("sound", ["beep", "whistle", "hiss"])
def test_loud_interference_does_not_trigger_shelf(talk, sound, seconds):
    time = np.arange(seconds * SAMPLE_RATE) / SAMPLE_RATE
    loud = {
        "beep": np.sin(2 * np.pi * 1000 * time),
        "whistle": np.sin(2 * np.pi * 1500 * time + 150 * np.sin(4 * np.pi * time)),
        "hiss": apply_high_pass(generate_noise(len(time)), 12),
    }[sound]
    samples = 0.03 * talk[: 10 * SAMPLE_RATE]
    samples[SAMPLE_RATE : SAMPLE_RATE + len(loud)] = (
        0.3 * loud * signal.windows.tukey(len(loud), 0.1)
    )
    assert detect_low_cut(samples, SAMPLE_RATE) == 0


@pytest.mark.parametrize("frames_per_call", [1, 7, 200])
def test_filter_bank_crossfades_inputs_and_preserves_decay(frames_per_call):
    low_cuts = np.repeat([0, 7, 2, 0, 2, 0], [10, 20, 1, 3, 17, 150]).astype(np.int32)
    samples, tables = generate_noise(200 * HOP).copy(), build_low_shelf_tables(SAMPLE_RATE)
    state = create_low_shelf_state(tables, HOP)
    for start in range(0, 200, frames_per_call):
        apply_low_shelves(
            tables, state, low_cuts[1:][start:][:frames_per_call], samples[start * HOP :]
        )

    def extract_weighted_input(low_cut):
        return generate_noise(200 * HOP) * np.interp(
            np.arange(len(samples)) / HOP, np.arange(201), low_cuts == low_cut
        )

    expected = extract_weighted_input(0) + sum(
        signal.sosfilt(design_reference_shelf(low_cut), extract_weighted_input(low_cut))
        for low_cut in (2, 7)
    )
    np.testing.assert_allclose(samples, expected, atol=1e-5)
