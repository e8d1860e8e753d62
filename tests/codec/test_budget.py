import re

import numpy as np
import pytest

from vqspeech.codec import encode, encode_packets
from vqspeech.codec.budget import create_file_layout, create_live_packet_layout
from vqspeech.codec.options import EncoderSettings
from vqspeech.core.budget import compute_payload_bytes
from vqspeech.core.layout import compute_overhead
from vqspeech.core.packet_planning import MessageLimits
from vqspeech.errors import VQSpeechError

from ..core.layouts import list_sample_ranges


def create_settings(**options):
    return EncoderSettings.from_options(options, 8000)


def list_lengths_near_boundaries(layout):
    boundaries = [count * layout.segment_samples for count in (*range(1, 14), 101)]
    extras = (-1, 0, 1, 321, layout.tail_samples - 1, layout.tail_samples)
    return [
        16000,
        16001,
        *(
            boundary + extra
            for boundary in boundaries
            for extra in extras
            if boundary + extra > 16000
        ),
    ]


def create_packet_layout(settings, packet_bytes, packet_ms=None):
    limits = MessageLimits(0, settings.bitrate, packet_bytes, packet_ms or 0, packet_version=2)
    return create_live_packet_layout(settings, limits)


def list_sizes(settings, layout, length):
    """Return the payload budget of each segment, and each budget with its framing."""
    tables = settings.tables.layout
    sample_ranges = list_sample_ranges(tables, layout, length)
    payload_sizes = [compute_payload_bytes(tables, layout, *each) for each in sample_ranges]
    overheads = [compute_overhead(layout, *each) for each in sample_ranges]
    return payload_sizes, np.add(payload_sizes, overheads)


def assert_within_bitrate(settings, layout):
    for length in list_lengths_near_boundaries(layout):
        payload_sizes, sizes = list_sizes(settings, layout, length)
        assert 8 * sum(sizes) <= settings.bitrate * length / 8000
        assert max(sizes) <= layout.max_bytes
        assert min(payload_sizes) >= 2


@pytest.mark.parametrize("bitrate", [250, 351, 600, 1200, 3200])
@pytest.mark.parametrize("segment_ms", [None, 1000, 2040])
def test_file_budget_meets_bitrate_at_every_length(bitrate, segment_ms):
    settings = create_settings(bitrate=bitrate)
    assert_within_bitrate(settings, create_file_layout(settings, segment_ms))


@pytest.mark.parametrize(
    ("bitrate", "packet_bytes", "packet_ms"),
    [(250, 340, None), (300, 20, None), (600, 50, None), (450, 200, 200), (2000, 12, None)],
)
def test_packet_budget_meets_bitrate_at_every_length(bitrate, packet_bytes, packet_ms):
    settings = create_settings(bitrate=bitrate)
    assert_within_bitrate(settings, create_packet_layout(settings, packet_bytes, packet_ms))


def test_file_budget_allocates_entire_bitrate():
    settings = create_settings(bitrate=350)
    for seconds in (2, 6, 14, 61):
        total = sum(list_sizes(settings, create_file_layout(settings), 8000 * seconds)[1])
        assert total == 350 * seconds // 8


@pytest.mark.parametrize("packet_bytes", [None, 50])
def test_fixed_rate_error_reports_exact_minimum_bitrate(fixed_rate_codebook, packet_bytes):
    def create_budget(bitrate):
        settings = create_settings(codebook=fixed_rate_codebook, bitrate=bitrate)
        if packet_bytes:
            return settings, create_packet_layout(settings, packet_bytes)
        return settings, create_file_layout(settings)

    with pytest.raises(VQSpeechError, match="fixed rate") as error:
        create_budget(300)
    minimum = int(re.search(r"needs (\d+)", str(error.value))[1])
    assert_within_bitrate(*create_budget(minimum))
    with pytest.raises(VQSpeechError, match="fixed rate"):
        create_budget(minimum - 1)


@pytest.mark.parametrize("bitrate", [16_001, 0, -1, 1.2, float("nan"), "1200", True])
def test_invalid_bitrate_error_states_range_and_unit(bitrate):
    with pytest.raises(VQSpeechError, match="from 250 to 16000 bit/s"):
        encode(np.zeros(100), 8000, bitrate=bitrate)


@pytest.mark.parametrize(
    ("options", "key"),
    [({"bitrate": 250, "packet_ms": 200}, "bitrate"), ({"packet_bytes": 8}, "packet_bytes")],
)
def test_excessive_overhead_error_reports_feasible_limit(talk, options, key):
    with pytest.raises(VQSpeechError, match="no room for speech") as error:
        encode_packets(talk[:8000], 8000, **options)
    minimum = int(re.search(r"at least (\d+)", str(error.value))[1])
    assert encode_packets(talk[:8000], 8000, **options | {key: minimum})
