import zlib

import numpy as np
import pytest

from vqspeech.codec.file_headers import check_file_header
from vqspeech.codec.record_parser import RecordParser
from vqspeech.container import constants
from vqspeech.container.checksums import compute_file_checksum
from vqspeech.container.file_format import serialize_record
from vqspeech.container.framing import compute_record_overhead
from vqspeech.container.segment import BASE_GAP_LIMIT_SECONDS, Segment, StreamInfo
from vqspeech.errors import VQSpeechError

INFO = StreamInfo(bytes(range(16)), 8000, 320)
SEGMENTS = [
    Segment(0, 3200, False, b"first payload"),
    Segment(10, 3200, False, b""),
    Segment(20, 6400, False, bytes(range(200, 240))),
    Segment(40, 77, True, b"end"),
]
RECORDS = [serialize_record(segment, INFO) for segment in SEGMENTS]
DATA = b"".join(RECORDS)


def parse_segments(data, *, salvage=False, chunk_size=None, info=INFO):
    parser = RecordParser(info, salvage=salvage)
    chunk_size = chunk_size or len(data) or 1
    segments = [
        segment
        for offset in range(0, len(data), chunk_size)
        for segment in parser.push(data[offset : offset + chunk_size])
    ]
    return segments + parser.push(b"", final=True)


def flip_bit(data, bit):
    return (int.from_bytes(data) ^ 1 << bit).to_bytes(len(data))


def pack_segments(*segments):
    return b"".join(serialize_record(segment, INFO) for segment in segments)


def test_packed_bytes_match_the_specification():
    bodies = [bytes.fromhex("40040c80") + b"ab", bytes.fromhex("8002004d 00000a") + b"c"]
    checksums = [zlib.crc32(INFO.identity + b"\x01" + body) % 2**24 for body in bodies]
    records = b"".join(body + crc.to_bytes(3) for body, crc in zip(bodies, checksums, strict=True))
    actual = pack_segments(Segment(0, 3200, False, b"ab"), Segment(10, 77, True, b"c"))
    assert actual == bytes.fromhex("d653 01 0001") + records


def test_overhead_is_12_bytes_for_the_first_record_and_10_for_others():
    assert len(pack_segments(Segment(0, 48000, True, b""))) == compute_record_overhead(True) == 12
    assert len(RECORDS[1]) == compute_record_overhead(False) == 10


@pytest.mark.parametrize("chunk_size", [1, 2, 7, 1000])
@pytest.mark.parametrize("salvage", [False, True])
def test_segments_round_trip_for_any_chunk_size(chunk_size, salvage):
    assert parse_segments(DATA, chunk_size=chunk_size, salvage=salvage) == SEGMENTS


def test_maximum_field_values_round_trip():
    segment = Segment(
        0, constants.MAX_RECORD_SAMPLES, True, b"\xff" * constants.MAX_RECORD_PAYLOAD_BYTES
    )
    assert parse_segments(pack_segments(segment)) == [segment]


def test_start_block_overflow_is_rejected():
    with pytest.raises(VQSpeechError, match="at most 186 hours"):
        pack_segments(Segment(constants.MAX_START_BLOCK + 1, 1, True, b""))


def test_every_truncation_is_rejected():
    for length in range(len(DATA)):
        with pytest.raises(VQSpeechError):
            parse_segments(DATA[:length])


def test_every_bit_flip_is_rejected():
    for bit in range(8 * len(DATA)):
        with pytest.raises(VQSpeechError):
            parse_segments(flip_bit(DATA, bit))


def test_checksum_detects_any_single_bit_error_at_any_length():
    # A CRC is linear: a flip's effect depends only on its distance from the end. So the longest
    # record covers every shorter one, for any content and seed.
    body = np.zeros(
        constants.DESCRIPTOR_BYTES + constants.POSITION_BYTES + constants.MAX_RECORD_PAYLOAD_BYTES,
        np.uint8,
    )
    original_checksum = compute_file_checksum(0, body)
    for bit in range(8 * len(body)):
        body[bit // 8] = 1 << bit % 8
        assert compute_file_checksum(0, body) != original_checksum
        body[bit // 8] = 0


def test_codebook_with_the_same_identity_prefix_is_rejected():
    with pytest.raises(VQSpeechError, match="damaged"):
        parse_segments(DATA, info=StreamInfo(INFO.identity[:-1] + b"\xff", 8000, 320))


@pytest.mark.parametrize("order", [(0, 2, 3), (0, 2, 1, 3), (0, 1, 1, 2, 3), (1, 2, 3)])
def test_valid_records_out_of_sequence_are_rejected(order):
    with pytest.raises(VQSpeechError, match="damaged"):
        parse_segments(b"".join(RECORDS[index] for index in order))


@pytest.mark.parametrize("sample_count", [0, 321])
def test_only_the_last_segment_may_hold_a_partial_block(sample_count):
    with pytest.raises(VQSpeechError, match="damaged"):
        parse_segments(
            pack_segments(Segment(0, sample_count, False, b""), Segment(1, 5, True, b""))
        )


@pytest.mark.parametrize("salvage", [False, True])
def test_bytes_after_the_last_segment_are_left_unread(salvage):
    parser = RecordParser(INFO, salvage=salvage)
    assert (parser.push(DATA + DATA), parser.unread) == (SEGMENTS, DATA)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"RIFF....", "not a .vqs"),
        (DATA[:3], "truncated"),
        (DATA[:2] + b"\x03" + DATA[3:], "newer format"),
    ],
)
def test_invalid_header_error_names_the_cause(data, message):
    with pytest.raises(VQSpeechError, match=message):
        check_file_header(data)


def test_salvage_drops_only_the_record_with_a_bit_flip():
    record_indices = [index for index, record in enumerate(RECORDS) for _ in record]
    record_indices[: constants.HEADER_BYTES] = [None] * constants.HEADER_BYTES
    for bit in range(8 * len(DATA)):
        damaged_index = record_indices[-1 - bit // 8]
        expected = [segment for index, segment in enumerate(SEGMENTS) if index != damaged_index]
        assert parse_segments(flip_bit(DATA, bit), salvage=True) == expected


def test_salvage_resynchronizes_after_inserted_or_deleted_bytes():
    noise = np.random.default_rng(0).bytes(20_000)
    data = RECORDS[0] + noise + RECORDS[1] + RECORDS[2][:-9] + RECORDS[3]
    for chunk_size in (13, None):
        assert parse_segments(data, salvage=True, chunk_size=chunk_size) == [
            *SEGMENTS[:2],
            SEGMENTS[3],
        ]


def test_salvage_limits_the_total_gap_length():
    max_gap_blocks = BASE_GAP_LIMIT_SECONDS * 25
    near, far = (
        Segment(max_gap_blocks, 320, False, b""),
        Segment(2 * max_gap_blocks, 320, True, b""),
    )
    assert parse_segments(pack_segments(near, far), salvage=True) == [near]
