import numpy as np
import pytest

from vqspeech.codec.encoder import check_packet_size
from vqspeech.container.framing import PacketHeader, compute_parity_overhead, pack_packet
from vqspeech.container.packet_format import (
    Packet,
    Parity,
    RetransmissionRequest,
    pack_request,
    unpack_packet,
    unpack_request,
)
from vqspeech.container.segment import Segment, StreamInfo
from vqspeech.core.layout import Framing, SegmentLayout, compute_overhead
from vqspeech.core.status import Status
from vqspeech.errors import VQSpeechError

from .packing import serialize_packet

STREAM = StreamInfo(bytes(range(16)), 8000, 320)


def create_packet(
    sequence, sample_count=1600, is_last=False, payload=b"speech", short_count=0, blocks_before=0
):
    return Packet(
        9, 5, Segment(5 * sequence - short_count, sample_count, is_last, payload, blocks_before)
    )


def append_checksum(body, version):
    """Return `body` with the specification's checksum, computed bit by bit."""
    register = 0xFFFF
    for byte in STREAM.identity + bytes([version]) + body:
        register ^= byte << 8
        for _ in range(8):
            register = register << 1 ^ (0x11021 if register & 0x8000 else 0)
    return body + (register ^ 0xFFFF).to_bytes(2)


@pytest.mark.parametrize(
    ("packet", "header"),
    [
        (create_packet(258), "09 05 000102"),
        (create_packet(2**22 - 1), "09 05 3fffff"),
        (create_packet(0, 0, True), "09 05 800000"),
        (create_packet(2, 7, True), "09 05 800c87"),
        (create_packet(3, 1600, True), "09 05 801900"),
        (create_packet(6000, 7, True), "09 05 401770 000007"),
    ],
)
def test_version_1_is_parsed_as_specified(packet, header):
    assert unpack_packet(append_checksum(bytes.fromhex(header) + b"speech", 1), STREAM) == packet


@pytest.mark.parametrize(
    ("packet", "header"),
    [
        (create_packet(2), "0009 05 10"),
        (create_packet(258), "0009 05 9010"),
        (create_packet(0, 0, True), "0009 05 01 00"),
        (create_packet(2**22 - 1, 1600, True), "0009 05 f9ffff0f c00c"),
        (create_packet(3, 1280), "0009 05 1a 00"),
        (create_packet(3, 1280, short_count=2), "0009 05 1a 02"),
        (create_packet(4, 1000, True, short_count=3), "0009 05 23 03 e807"),
        (create_packet(1, blocks_before=5), "0009 05 0c"),
        (create_packet(1, 900, True, blocks_before=5), "0009 05 0d 8407"),
        (Parity(0x1234, 5, 4, 6400, 0xABCD, b"speech"), "1234 05 26 8032 abcd"),
    ],
)
def test_version_2_is_packed_and_parsed_as_specified(packet, header):
    data = append_checksum(bytes.fromhex(header) + b"speech", 2)
    assert serialize_packet(packet, STREAM) == data
    assert unpack_packet(data, STREAM) == packet
    if isinstance(packet, Parity):
        overhead = compute_parity_overhead(2, packet.sequence, packet.sample_count)
    else:
        segment = packet.segment
        layout = SegmentLayout(1600, framing=Framing.PACKET, packet_version=2)
        start = 320 * segment.start_block
        overhead = compute_overhead(layout, start, start + segment.sample_count, segment.is_last)
    assert overhead == len(data) - len(b"speech")


def test_checksum_detects_bit_flips_truncation_and_padding():
    data = serialize_packet(create_packet(4, payload=bytes(range(194))), STREAM)
    damaged = [(int.from_bytes(data) ^ 1 << bit).to_bytes(200) for bit in range(1600)]
    damaged += [data[:length] for length in range(200)]
    damaged += [data + bytes(length) for length in range(1, 60)]
    assert not any(unpack_packet(each, STREAM) for each in damaged)


def test_checksum_detects_another_codebook():
    data = serialize_packet(create_packet(0), STREAM)
    assert unpack_packet(data, StreamInfo(bytes(16), 8000, 320)) is None


@pytest.mark.parametrize(
    ("version", "body"),
    [
        (1, "0900000001"),
        (1, "0905400001"),
        (1, "0905400001 000641"),
        (2, "0009 00 08"),  # no blocks
        (2, "0009 05 0f"),  # undefined kind
        (2, "0009 05 80"),  # truncated varint
        (2, "0009 05 80808010"),  # sequence number too large
        (2, "0009 05 04"),  # redundancy before the first block
        (2, "0009 05 0a 02"),  # more short packets than packets
        (2, "0009 05 4a 04"),  # short count too large for the packet length
        (2, "0009 05 09 c10c"),  # too many samples
        (2, "0009 05 09 00"),  # no samples in a non-empty message
        (2, "0009 05 1e 8032 abcd 0000"),  # parity with a speech packet's sequence number
        (2, "0009 05 26 8032 abcd 00"),  # half a symbol
        (2, "0009 05 868004 8032 abcd 0000"),  # parity sequence number too large
        (2, "0009 ff 26 01 abcd 0000"),  # not split evenly
    ],
)
def test_invalid_fields_are_rejected_despite_a_valid_checksum(version, body):
    assert unpack_packet(append_checksum(bytes.fromhex(body), version), STREAM) is None


def test_sequence_number_overflow_raises():
    header, output = PacketHeader(2, blocks_per_packet=5, sequence=2**22), np.zeros(99, np.uint8)
    with pytest.raises(VQSpeechError, match="at most 4194304 packets"):
        check_packet_size(pack_packet(STREAM.identity, 320, header, b"speech", output))


def test_packet_is_not_written_to_a_small_buffer():
    header = PacketHeader(2, blocks_per_packet=5, sample_count=1600)
    output = np.zeros(11, np.uint8)
    assert pack_packet(STREAM.identity, 320, header, b"speech", output) == Status.BUFFER_TOO_SMALL
    assert not output.any()


@pytest.mark.parametrize(
    ("sequences", "open_run_start", "runs"),
    [([], None, ""), ([], 0, "80"), ([1, 2, 7], None, "4890"), ([0, 4], 5, "d8")],
)
def test_request_is_packed_and_parsed_as_specified(sequences, open_run_start, runs):
    request = RetransmissionRequest.from_sequences(9, sequences, open_run_start)
    data = append_checksum(bytes.fromhex("0009" + runs), 0x81)
    assert pack_request(request, STREAM.identity, 16) == data
    assert unpack_request(data, STREAM.identity) == request
    assert unpack_packet(data, STREAM) is None
