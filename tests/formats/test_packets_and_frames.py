"""Frozen packets of version 2, a retransmission request, and fixed-size frames."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import soundfile

import vqspeech

from . import frozen

LINKS = Path(__file__).parent / "links"
EXPECTED = json.loads((LINKS / "expected.json").read_text())


def read_hex_lines(name):
    return list(map(bytes.fromhex, (LINKS / f"{name}.hex").read_text().split()))


def check_spectrum(name, samples):
    expected = soundfile.read(LINKS / f"{name}.flac")[0]
    assert len(samples) == len(expected)
    error = frozen.compute_spectrum_error_db(samples, expected, frozen.QUANTIZATION_ERROR[".flac"])
    assert error <= frozen.SPECTRUM_TOLERANCE_DB


@pytest.mark.parametrize("name", ["parity", "copies"])
def test_packet_descriptions_match_reference(name):
    assert list(map(vqspeech.describe_packet, read_hex_lines(name))) == EXPECTED[name]


def test_sufficient_subsets_of_parity_message_match_reference():
    packets = read_hex_lines("parity")
    for subset in list(combinations(packets, EXPECTED["parity"][-1]["packets_needed"]))[::9]:
        check_spectrum("parity", vqspeech.decode_packets(subset)[0])


def test_redundant_packets_match_reference():
    check_spectrum("copies", vqspeech.decode_packets(read_hex_lines("copies")[::2])[0])


def test_retransmission_request_selects_reference_packets():
    packets = read_hex_lines("parity")
    assert vqspeech.packets_to_resend(packets, read_hex_lines("request")[0]) == [
        packets[0],
        *packets[2:4],
    ]


@pytest.mark.parametrize(("bitrate", "frame_ms"), [(700, 80), (1600, 80), (1600, 40)])
def test_decoded_frames_match_reference(bitrate, frame_ms):
    name, decoder = f"frames-{bitrate}-{frame_ms}", vqspeech.FrameDecoder(8000, bitrate, frame_ms)
    check_spectrum(
        name, np.concatenate([*map(decoder.push, read_hex_lines(name)), decoder.flush()])
    )


def test_decoded_realtime_frames_match_reference():
    decoder = vqspeech.FrameDecoder(16000, frame_ms=40, codebook="realtime-1", variable_size=True)
    chunks = map(decoder.push, read_hex_lines("frames-realtime"))
    check_spectrum("frames-realtime", np.concatenate([*chunks, decoder.flush()]))
