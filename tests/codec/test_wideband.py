"""Tests of the default codebook for input above 8 kHz."""

import numpy as np
import pytest
from pystoi import stoi
from scipy import signal

import vqspeech
from vqspeech.audio import resample
from vqspeech.codec.arguments import get_stream_info
from vqspeech.container.file_format import serialize_record
from vqspeech.container.segment import Segment

SAMPLE_RATE = 16000


@pytest.fixture(scope="module")
def speech(sample):
    return np.concatenate([vqspeech.read_audio(path)[0] for path in sorted(sample.glob("*/*.wav"))])


def measure_band_power_db(samples, low_hz, high_hz):
    frequencies_hz, densities = signal.welch(samples, SAMPLE_RATE)
    return 10 * np.log10(densities[(frequencies_hz >= low_hz) & (frequencies_hz < high_hz)].sum())


@pytest.mark.parametrize(
    ("rate", "expected_rate"),
    [(4000, 8000), (8000, 8000), (11025, SAMPLE_RATE), (48000, SAMPLE_RATE)],
)
@pytest.mark.parametrize("codebook", [None, "default"])
def test_input_rate_selects_output_rate(rate, expected_rate, codebook):
    silence, options = np.zeros(rate), {"codebook": codebook}
    assert vqspeech.decode(vqspeech.encode(silence, rate, **options), **options)[1] == expected_rate
    decoder = vqspeech.Decoder(**options)
    outputs = [decoder.push(packet) for packet in vqspeech.encode_packets(silence, rate, **options)]
    assert decoder.sample_rate == sum(map(len, outputs)) == expected_rate
    assert vqspeech.features(silence, rate).config.sample_rate == expected_rate


def test_live_decoder_keeps_first_output_rate():
    packets = [
        each
        for rate in (8000, SAMPLE_RATE)
        for each in vqspeech.encode_packets(np.zeros(rate), rate)
    ]
    decoder = vqspeech.Decoder()
    assert sum(len(decoder.push(packet)) for packet in packets) == 2 * decoder.sample_rate == 16000


@pytest.mark.slow
def test_quality_increases_with_bitrate_and_budget_is_used(speech):
    scores = []
    for bitrate in (250, 400, 550, 800, 1100, 1600, 2200, 3200, 4800):
        data = vqspeech.encode(speech, SAMPLE_RATE, bitrate=bitrate)
        assert 0.95 * bitrate < 8 * len(data) * SAMPLE_RATE / len(speech) <= bitrate
        scores.append(stoi(speech, vqspeech.decode(data)[0], SAMPLE_RATE, extended=True))
    assert (np.diff(scores) > 0).all()
    assert scores[0] > 0.6 and scores[-1] > 0.88


@pytest.mark.slow
@pytest.mark.parametrize("bitrate", [400, 2200])
def test_octave_band_power_is_preserved(speech, bitrate):
    decoded = vqspeech.decode(vqspeech.encode(speech, SAMPLE_RATE, bitrate=bitrate))[0]
    for low in (125, 250, 500, 1000, 2000, 4000):
        assert measure_band_power_db(decoded, low, 2 * low) == pytest.approx(
            measure_band_power_db(speech, low, 2 * low), abs=3
        )


@pytest.mark.parametrize("bitrate", [400, 1200, 4800])
@pytest.mark.parametrize("band", [[1, 3900], [300, 3400]])
def test_upsampled_narrowband_input_gains_no_high_band(talk, bitrate, band):
    telephone_speech = signal.sosfilt(
        signal.butter(8, band, "bandpass", fs=8000, output="sos"), talk
    )
    data = vqspeech.encode(resample(telephone_speech, 8000, 48000), 48000, bitrate=bitrate)
    decoded = vqspeech.decode(data)[0]
    assert measure_band_power_db(decoded, 4500, 8000) < measure_band_power_db(decoded, 0, 4000) - 50


def test_output_is_independent_of_threads_and_chunks(speech, split_randomly):
    data = vqspeech.encode(speech, SAMPLE_RATE, bitrate=2200, threads=1)
    assert (
        b"".join(
            vqspeech.encode_stream(split_randomly(speech, 20), SAMPLE_RATE, bitrate=2200, threads=3)
        )
        == data
    )
    streamed = np.concatenate(list(vqspeech.decode_stream(split_randomly(data, 20), threads=3)))
    np.testing.assert_array_equal(streamed, vqspeech.decode(data, threads=1)[0])


def test_live_decoding_with_loss_matches_batch_decoding(speech):
    packets = vqspeech.encode_packets(speech[:50000], SAMPLE_RATE, bitrate=2400, packet_ms=200)
    received, decoder = packets[:4] + packets[6:], vqspeech.Decoder(reorder=0)
    outputs = list(map(decoder.push, received))
    assert len(outputs[0]) >= 3200 - 0.165 * SAMPLE_RATE
    expected = vqspeech.decode_packets(received)[0]
    np.testing.assert_array_equal(np.concatenate(outputs), expected)
    assert 0 < expected[4 * 3200 + 800 : 6 * 3200 - 800].std() < expected.std()


@pytest.mark.parametrize("length", [1, 639, 640, 641, 1500])
@pytest.mark.parametrize("bitrate", [250, 4800])
def test_short_clip_preserves_length(speech, length, bitrate):
    assert (
        len(
            vqspeech.decode(vqspeech.encode(speech[9000:][:length], SAMPLE_RATE, bitrate=bitrate))[
                0
            ]
        )
        == length
    )


def test_random_payload_decodes_to_finite_samples():
    generator, stream_info = (
        np.random.default_rng(0),
        get_stream_info(vqspeech.Codebook.load("default")),
    )
    for _ in range(40):
        payload = generator.bytes(generator.integers(300))
        samples, _ = vqspeech.decode(serialize_record(Segment(0, 6000, True, payload), stream_info))
        assert len(samples) == 6000 and np.isfinite(samples).all()
