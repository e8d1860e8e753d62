import numpy as np
import pytest

from vqspeech.dsp.resampling import (
    LowLatencyResampler,
    configure_resampler,
    count_resampled_samples,
    create_resampler_state,
    resample_chunk,
)

RATE_PAIRS = [
    (8000, 44100),
    (44100, 16000),
    (48000, 8000),
    (16000, 11025),
    (16000, 44101),
    (44101, 8000),
    (767_999, 4000),
    (4000, 768_000),
]


def generate_tone(frequency_hz, rate, seconds=0.25):
    return np.sin(2 * np.pi * frequency_hz * np.arange(round(seconds * rate)) / rate + 1)


def trim_edges(samples):
    return samples[len(samples) // 8 : -len(samples) // 8]


@pytest.mark.parametrize(("delay_ms", "band_fraction"), [(20, 0.01), (20, 0.9), (4, 0.7)])
@pytest.mark.parametrize(("from_rate", "to_rate"), RATE_PAIRS)
def test_pass_band_tone_keeps_amplitude_and_phase(from_rate, to_rate, delay_ms, band_fraction):
    frequency_hz = band_fraction * min(from_rate, to_rate) / 2
    resampler = LowLatencyResampler(from_rate, to_rate, delay_ms)
    output = resampler.push(generate_tone(frequency_hz, from_rate), is_last=True)
    assert np.abs(trim_edges(output - generate_tone(frequency_hz, to_rate))).max() < 2e-4


@pytest.mark.parametrize("band_fraction", [1.01, 1.3, 2.5])
@pytest.mark.parametrize("from_rate", [44100, 44101, 48000])
def test_aliases_are_attenuated_by_80_db(from_rate, band_fraction):
    tone = generate_tone(band_fraction * 8000, from_rate)
    assert np.abs(trim_edges(LowLatencyResampler(from_rate, 16000).push(tone))).max() < 1e-4


@pytest.mark.parametrize(("from_rate", "to_rate"), [(8000, 8000), *RATE_PAIRS])
def test_output_is_independent_of_chunks_and_delayed_by_10_ms(from_rate, to_rate):
    samples = np.random.default_rng(0).uniform(-1, 1, from_rate + 17).astype(np.float32)
    resampler = LowLatencyResampler(from_rate, to_rate)
    outputs = [resampler.push(chunk) for chunk in np.split(samples, [0, 3, 700, 700, 3000])]
    remainder = resampler.push(samples[:0], is_last=True)
    assert len(remainder) == pytest.approx(0.01 * to_rate * (from_rate != to_rate), abs=1)
    expected = LowLatencyResampler(from_rate, to_rate).push(samples, is_last=True)
    assert len(expected) == round(len(samples) * to_rate / from_rate)
    np.testing.assert_array_equal(np.concatenate([*outputs, remainder]), expected)


@pytest.mark.parametrize("to_rate", [8000, 11025])
def test_short_output_is_rejected_without_changing_state(to_rate):
    state, samples = create_resampler_state(), np.ones(800, np.float32)
    assert configure_resampler(state, 8000, to_rate, 10) == 0
    output = np.empty(count_resampled_samples(state, len(samples), True), np.float32)
    assert resample_chunk(state, samples, True, output[:-1]) == -1
    assert resample_chunk(state, samples, True, output) == len(output)
    np.testing.assert_allclose(trim_edges(output), 1, atol=1e-4)


@pytest.mark.parametrize(
    "arguments", [(3999, 8000, 10), (8000, 768_001, 10), (8000, 9000, 0), (8000, 9000, np.nan)]
)
def test_argument_out_of_range_is_rejected(arguments):
    assert configure_resampler(create_resampler_state(), *arguments) == -1
