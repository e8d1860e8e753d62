"""The core's packet decoder, compared with the frozen packets and with Python's decoders."""

from itertools import combinations

import numpy as np
import pytest

import vqspeech
from vqspeech.core.status import Status

from ..formats import frozen
from .fuzzing import append_packet_checksum, read_hex_lines
from .host import get_packet_decoder

PARITY, COPIES = read_hex_lines("links/parity.hex"), read_hex_lines("links/copies.hex")
PACKET_CASES = {name: case for name, case in frozen.EXPECTED["cases"].items() if "tag" in case}
SPEECH_1 = vqspeech.Codebook.load("speech-1")


@pytest.fixture
def decoder():
    decoder = get_packet_decoder(SPEECH_1)
    decoder.reset()
    return decoder


def create_packet(sequence, payload=b"\xc5\x17\x80", blocks_per_packet=255):
    """Return a version 2 packet that is not the last, for a `sequence` under 16."""
    body = bytes([0, 1, blocks_per_packet, 8 * sequence]) + payload
    return append_packet_checksum(SPEECH_1.identity, 2, body)


@pytest.mark.parametrize("name", PACKET_CASES)
def test_frozen_message_matches_reference_and_python(name):
    case = PACKET_CASES[name]
    codebook, packets = frozen.load_codebook(case["codebook"]), frozen.read_chunks(case)
    samples = get_packet_decoder(codebook).decode_message(packets, case["tag"])
    assert len(samples) == case["sample_count"]
    for _, error, tolerance in frozen.compute_range_errors(case, samples):
        assert error <= tolerance
    expected, _ = vqspeech.decode_packets(packets, codebook=codebook, tag=case["tag"])
    np.testing.assert_array_equal(samples, expected)


@pytest.mark.parametrize("name", ["links/parity.hex", "v3/parity.hex"])
def test_parity_recovers_any_sufficient_subset(decoder, name):
    packets = read_hex_lines(name)
    required_count = vqspeech.describe_packet(packets[-1])["packets_needed"]
    expected, _ = vqspeech.decode_packets(packets[:required_count])
    for subset in list(combinations(packets, required_count))[::-4]:
        received = [*subset[::-1], subset[0], b"damaged", b""]
        np.testing.assert_array_equal(decoder.decode_message(received), expected)


def test_insufficient_parity_leaves_gaps_to_conceal(decoder):
    received = [PARITY[-1], PARITY[1]]
    expected, _ = vqspeech.decode_packets(received)
    np.testing.assert_array_equal(decoder.decode_message(received), expected)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_redundancy_and_concealment_match_python(decoder, step):
    packets = COPIES[step - 1 :: step]
    samples = decoder.decode_in_order(packets, chunk_size=777)
    np.testing.assert_array_equal(samples, vqspeech.decode_packets(packets)[0])


def test_concealment_with_an_enhancement_layer_matches_python(sample):
    speech, sample_rate = vqspeech.read_audio(sample / "reader" / "0880.wav")
    packets = vqspeech.encode_packets(speech, sample_rate, bitrate=2000, packet_ms=400)
    del packets[2:4]
    samples = get_packet_decoder(vqspeech.Codebook.load("default")).decode_message(packets)
    np.testing.assert_array_equal(samples, vqspeech.decode_packets(packets)[0])


def test_long_gap_is_shortened_as_in_the_live_decoder(decoder):
    packets, live_decoder = [create_packet(0), create_packet(8)], vqspeech.Decoder(reorder=0)
    expected = np.concatenate([*map(live_decoder.push, packets), live_decoder.flush()])
    assert len(expected) == 2 * 255 * 320 + 60 * 8000
    np.testing.assert_array_equal(decoder.decode_in_order(packets), expected)


@pytest.mark.parametrize(("sequence", "packet_count"), [(4, 5), (5, 1)])
def test_late_listener_starts_at_the_first_packet(decoder, sequence, packet_count):
    packet = create_packet(sequence, blocks_per_packet=5)
    assert len(decoder.decode_in_order([packet])) == packet_count * 5 * 320
    assert len(decoder.decode_message([packet])) == (sequence + 1) * 5 * 320


def test_rejected_packets_leave_the_state_usable(decoder):
    assert decoder.push(PARITY[1]) == 1
    assert decoder.push(PARITY[2]) == Status.INVALID_STATE
    first = decoder.read()
    assert decoder.push(PARITY[2][:-1]) == Status.INVALID_PACKET
    assert decoder.push(create_packet(5)) == Status.OTHER_MESSAGE
    assert [decoder.push(PARITY[index]) for index in (0, 1, -1)] == [0, 0, 0]
    samples = np.concatenate([first, decoder.decode_in_order(PARITY[2:3])])
    np.testing.assert_array_equal(samples, vqspeech.decode_packets(PARITY[1:3])[0])
    assert decoder.state.has_ended and decoder.push(PARITY[3]) == 0


def test_reassembly_error_names_the_cause(decoder):
    altered = append_packet_checksum(SPEECH_1.identity, 2, PARITY[0][:-4] + b"\x55\x55")
    distant = append_packet_checksum(SPEECH_1.identity, 2, bytes.fromhex("0001 ff 8010"))
    for packets, expected in [
        ([], Status.INVALID_PACKET),
        ([b"damaged"], Status.INVALID_PACKET),
        ([PARITY[0], create_packet(1)], Status.OTHER_MESSAGE),
        ([PARITY[0], altered], Status.OTHER_MESSAGE),
        ([altered, *PARITY[1:]], Status.OTHER_MESSAGE),
        (PARITY[-1:], Status.TOO_FEW_PACKETS),
        ([distant], Status.TOO_FEW_PACKETS),
    ]:
        assert decoder.reassemble(packets)[0] == expected
