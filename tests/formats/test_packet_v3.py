"""Frozen packets of version 3."""

from pathlib import Path

import numpy as np

import vqspeech

PACKETS = list(map(bytes.fromhex, (Path(__file__).parent / "v3/parity.hex").read_text().split()))


def test_version_3_headers_are_read():
    keys = "format_version", "tag", "message_id", "number"
    headers = [[vqspeech.describe_packet(packet)[key] for key in keys] for packet in PACKETS]
    assert headers == [[3, 7, "df91", number] for number in range(6)]


def test_version_3_parity_restores_the_speech():
    samples, sample_rate = vqspeech.decode_packets(PACKETS[3:])
    assert len(samples) == sample_rate == 8000
    np.testing.assert_array_equal(samples, vqspeech.decode_packets(PACKETS[:3])[0])
