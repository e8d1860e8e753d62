from itertools import chain

import numpy as np
import pytest

import vqspeech
from vqspeech import Encoder
from vqspeech.codec.arguments import get_stream_info
from vqspeech.codec.budget import create_file_layout
from vqspeech.codec.encoder import SegmentEncoder
from vqspeech.codec.options import EncoderSettings
from vqspeech.container.packet_format import unpack_packet
from vqspeech.core.layout import SegmentLayout
from vqspeech.dsp.resampling import LowLatencyResampler
from vqspeech.utils import pools


@pytest.fixture(scope="module")
def settings():
    return EncoderSettings.from_options({"codebook": "speech-1", "denoise": False}, 8000)


@pytest.mark.parametrize("rate", [4000, 8000, 11025, 16000, 44100, 44101, 48000])
def test_resampled_segments_match_resampled_recording(settings, rate, split_randomly):
    # At this length, the look-back of most segments starts after the first sample.
    noise = np.random.default_rng(rate).uniform(-1, 1, 7 * rate + 17).astype(np.float32)
    resampled = LowLatencyResampler(rate, 8000).push(noise, is_last=True)
    encoder = SegmentEncoder(settings, rate, create_file_layout(settings, 440))
    inputs = list(chain.from_iterable(encoder.split_stream(split_randomly(noise, 50))))
    expected_ranges = [(start, start + 3520, False) for start in range(0, 52800, 3520)]
    expected_ranges.append((52800, len(resampled), True))
    assert [each.sample_range for each in inputs] == expected_ranges
    for signal in (each.signal for each in inputs):
        expected = resampled[signal.offset :][: signal.length]
        np.testing.assert_allclose(signal.samples[: signal.length], expected, atol=1e-5)


def test_payloads_are_independent_of_chunk_sizes_and_order(settings, talk, split_randomly):
    def encode_payloads(chunks, step):
        encoder = SegmentEncoder(settings, 8000, SegmentLayout(8000))
        inputs = list(chain.from_iterable(encoder.split_stream(chunks)))[::step]
        return [payload for _, payload in encoder.encode_payloads((each, 100) for each in inputs)]

    payloads = encode_payloads(split_randomly(talk[:30000], 20), 1)
    assert payloads == encode_payloads([talk[:30000]], -1)[::-1]
    assert [90 <= len(payload) <= 100 for payload in payloads] == [True] * 4


@pytest.mark.parametrize(("loss", "expected"), [(0, [0, 0, 0, 0]), (0.2, [0, 10, 10, 0])])
def test_redundancy_skips_first_and_short_last_segment(settings, talk, loss, expected):
    encoder = Encoder(8000, packet_ms=400, loss=loss, codebook=settings.codebook)
    packets, info = encoder.push(talk[:10000]) + encoder.flush(), get_stream_info(settings.codebook)
    assert [unpack_packet(each, info).segment.blocks_before for each in packets] == expected


def test_reused_workspace_does_not_affect_the_output(talk):
    samples = talk[4000:20000]
    hum = talk[:90000] + 0.1 * np.sin(2 * np.pi * 50 / 16000 * np.arange(90000))
    calls = [
        lambda: vqspeech.encode(samples, 16000, bitrate=2400),
        lambda: vqspeech.encode(talk[:90000], 16000, bitrate=300),
        lambda: vqspeech.encode(samples[::-1], 16000, quality=9),
        lambda: vqspeech.encode(samples[:3000], 16000, max_bytes=40),
        lambda: vqspeech.encode(1e9 * hum, 16000, denoise=False),
        lambda: vqspeech.features(1e9 * hum, 16000).log_spectra.tobytes(),
        lambda: vqspeech.features(samples[:3001], 16000).log_spectra.tobytes(),
    ]
    expected = []
    for call in calls:
        pools._get_pool.cache_clear()
        expected.append(call())
    assert [call() for call in calls * 2] == expected * 2
