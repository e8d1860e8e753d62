"""The CRC-32 of files and the CRC-16 of packets, and the big-endian integers that store them."""

import numpy as np

from vqspeech.arrays import Array, UInt8_1D
from vqspeech.container.constants import CHECKSUM_BYTES, PACKET_CHECKSUM_BYTES
from vqspeech.kernels import inline, kernel

_CRC32_REFLECTED_POLYNOMIAL = 0xEDB88320
_CRC32_MASK, _CRC16_MASK = (1 << 32) - 1, (1 << 16) - 1
_FILE_CHECKSUM_MASK = (1 << 8 * CHECKSUM_BYTES) - 1
# The CRC-32 consumes this many bytes per step, since it dominates the time to open a long file.
_SLICE_BYTES = 8


def _build_crc32_tables() -> Array:
    """Return [`_SLICE_BYTES`, 256]: row n is the remainder of each byte followed by n zeros."""
    remainders, rows = np.arange(256), []
    for _ in range(_SLICE_BYTES):
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * _CRC32_REFLECTED_POLYNOMIAL
        rows.append(remainders)
    return np.array(rows, np.uint32)


_CRC32_TABLES = _build_crc32_tables()


@kernel
def read_uint(data: UInt8_1D, offset: int, byte_count: int) -> int:
    """Return the big-endian integer at `offset` >= 0. Bytes past the end of `data` read as 0."""
    value = 0
    for index in range(offset, offset + byte_count):
        value <<= 8
        if index < len(data):
            value |= data[index]
    return value


@inline
def _update_crc32_register(register: int, byte: int) -> int:
    return register >> 8 ^ _CRC32_TABLES[0, (register ^ byte) & 255]


@kernel
def update_crc32(crc: int, data: UInt8_1D) -> int:
    """Return zlib's CRC-32 of `data`, continued from `crc`, which is 0 at the start."""
    register = ~crc & _CRC32_MASK
    sliced_bytes = len(data) - len(data) % _SLICE_BYTES
    for offset in range(0, sliced_bytes, _SLICE_BYTES):
        previous, register = register, 0
        for index in range(_SLICE_BYTES):
            byte = (previous >> 8 * index ^ data[offset + index]) & 255
            register ^= _CRC32_TABLES[_SLICE_BYTES - 1 - index, byte]
    for offset in range(sliced_bytes, len(data)):
        register = _update_crc32_register(register, data[offset])
    return register ^ _CRC32_MASK


@kernel
def compute_record_seed(identity: UInt8_1D, version: int) -> int:
    """Return the CRC-32 of a codebook's `identity` and `version`, which seeds every record's."""
    register = update_crc32(0, identity) ^ _CRC32_MASK
    return _update_crc32_register(register, version) ^ _CRC32_MASK


@kernel
def compute_file_checksum(seed: int, data: UInt8_1D) -> int:
    """Return the low 24 bits of the CRC-32 of `data`. `seed` is 0 in a metadata header."""
    return update_crc32(seed, data) & _FILE_CHECKSUM_MASK


@kernel
def has_file_checksum(seed: int, data: UInt8_1D, offset: int, end: int) -> bool:
    """Return whether `data[offset:end]` is complete, and ends with the checksum of its rest."""
    checksum_offset = end - CHECKSUM_BYTES
    if checksum_offset < offset or end > len(data):
        return False
    expected = compute_file_checksum(seed, data[offset:checksum_offset])
    return read_uint(data, checksum_offset, CHECKSUM_BYTES) == expected


@inline
def _update_crc16_register(register: int, byte: int) -> int:
    # This divides by x¹⁶ + x¹² + x⁵ + 1, eight bits at a time.
    quotient = (register >> 8 ^ byte) & 255
    quotient ^= quotient >> 4
    return (register << 8 ^ quotient << 12 ^ quotient << 5 ^ quotient) & _CRC16_MASK


@kernel
def compute_packet_checksum(identity: UInt8_1D, version: int, body: UInt8_1D) -> int:
    """Return the CRC-16/GENIBUS of `identity`, `version` and `body`. Only `body` is transmitted."""
    register = _CRC16_MASK
    for index in range(len(identity)):
        register = _update_crc16_register(register, identity[index])
    register = _update_crc16_register(register, version)
    for index in range(len(body)):
        register = _update_crc16_register(register, body[index])
    # Without the inversion, a packet padded with zero bytes would pass as a longer one.
    return register ^ _CRC16_MASK


@kernel
def has_packet_checksum(identity: UInt8_1D, version: int, data: UInt8_1D) -> bool:
    """Return whether `data` ends with the packet checksum of its preceding bytes."""
    body_bytes = len(data) - PACKET_CHECKSUM_BYTES
    if body_bytes < 0:
        return False
    expected = compute_packet_checksum(identity, version, data[:body_bytes])
    return read_uint(data, body_bytes, PACKET_CHECKSUM_BYTES) == expected
