import binascii
import zlib

import numpy as np
import pytest

from vqspeech.container.checksums import (
    compute_packet_checksum,
    compute_record_seed,
    has_file_checksum,
    has_packet_checksum,
    read_uint,
    update_crc32,
)

IDENTITY = bytes(range(200, 216))
DATA = np.random.default_rng(0).bytes(5000)
LENGTHS = [*range(18), len(DATA)]


@pytest.mark.parametrize("crc", [0, 1, 2**32 - 1])
def test_crc32_matches_zlib(crc):
    for length in LENGTHS:
        assert update_crc32(crc, DATA[:length]) == zlib.crc32(DATA[:length], crc)


def test_record_seed_covers_the_identity_and_the_version():
    assert compute_record_seed(IDENTITY, 1) == zlib.crc32(IDENTITY + b"\1")


def test_packet_checksum_matches_binascii():
    for length in LENGTHS:
        expected = binascii.crc_hqx(IDENTITY + b"\x81" + DATA[:length], 0xFFFF) ^ 0xFFFF
        assert compute_packet_checksum(IDENTITY, 0x81, DATA[:length]) == expected
        assert has_packet_checksum(IDENTITY, 0x81, DATA[:length] + expected.to_bytes(2))


def test_incomplete_checksums_do_not_match():
    # The checksum of no bytes is 0, which is also what bytes past the end read as.
    assert has_file_checksum(0, bytes(3), 0, 3)
    assert not has_file_checksum(0, bytes(2), 0, 3)
    assert not has_file_checksum(0, bytes(3), 1, 3)
    assert not has_packet_checksum(IDENTITY, 2, bytes(1))


def test_integers_are_big_endian_and_zero_past_the_end():
    assert [read_uint(b"\xfe\xdc\xba", offset, 2) for offset in range(4)] == [
        0xFEDC,
        0xDCBA,
        0xBA00,
        0,
    ]
