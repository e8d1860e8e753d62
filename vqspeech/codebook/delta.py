"""The reading of delta files, which store a `.vqb` file as its difference from a bundled codebook.

The format is specified in `docs/codebook-format.md`.
"""

import struct
from collections.abc import Callable, Sequence

import numpy as np

from vqspeech.arrays import Array, UInt8_1D
from vqspeech.codebook import vqb
from vqspeech.codebook.differences import (
    DIFFERENCE_SCRATCH_VALUES,
    TableChange,
    ValueType,
    apply_table_change,
    decode_float32,
    get_value_size,
)
from vqspeech.codebook.serialization import get_type_range, serialize_arrays
from vqspeech.container.checksums import update_crc32
from vqspeech.entropy.range_coder import RangeCoder
from vqspeech.errors import VQSpeechError
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.packing import NUMBER_BYTES, read_number

# 128 takes the place of the format version, and is far above any real one.
DELTA_PREFIX = vqb.CODEBOOK_MAGIC + bytes([128])
_PREFIX_VALUES = tuple(DELTA_PREFIX)
# The header continues with a flag, and three digests.
LAYOUT_FLAG_OFFSET = len(DELTA_PREFIX)
BASE_IDENTITY_OFFSET, BASE_CHECKSUM_OFFSET, IDENTITY_OFFSET, DELTA_HEADER_BYTES = (
    LAYOUT_FLAG_OFFSET + 1 + index * vqb.DIGEST_BYTES for index in range(4)
)
# The literal length, base index, value type, value count, column count, step and data length.
RECORD_HEADER = struct.Struct("<IIIIIfI")
_RECORD_HEADER_BYTES = RECORD_HEADER.size
# The base index of a table whose base values are zero.
NO_BASE_TABLE = 0xFFFFFFFF

Buffer = bytes | memoryview


class DeltaRecord(Struct):
    """The offsets in a delta of a record's literal bytes, of its table's data, and of its end."""

    base_index: int = 0
    literal_offset: int = 0
    data_offset: int = 0
    end: int = 0


@kernel
def parse_delta_record(delta: UInt8_1D, record: DeltaRecord, change: TableChange) -> bool:
    """Parse the record at `record.end`, and return whether it is valid and precedes the CRC."""
    offset, limit = record.end, len(delta) - NUMBER_BYTES
    record.literal_offset = offset + _RECORD_HEADER_BYTES
    if record.literal_offset > limit:
        return False
    record.data_offset = record.literal_offset + read_number(delta, offset)
    record.base_index = read_number(delta, offset + NUMBER_BYTES)
    change.value_type = read_number(delta, offset + 2 * NUMBER_BYTES)
    change.value_count = read_number(delta, offset + 3 * NUMBER_BYTES)
    change.column_count = read_number(delta, offset + 4 * NUMBER_BYTES)
    change.step = decode_float32(read_number(delta, offset + 5 * NUMBER_BYTES))
    data_bytes = read_number(delta, offset + 6 * NUMBER_BYTES)
    record.end = record.data_offset + data_bytes
    if record.end > limit or change.value_type > ValueType.FLOAT32 or not change.column_count:
        return False
    table_bytes = change.value_count * get_value_size(change.value_type)
    return change.step != 0 or data_bytes == 0 or data_bytes == table_bytes


@kernel
def check_delta(delta: UInt8_1D) -> bool:
    """Return whether `delta` has the prefix of a delta file and a correct CRC."""
    checksum_offset = len(delta) - NUMBER_BYTES
    if checksum_offset < DELTA_HEADER_BYTES:
        return False
    for index, value in enumerate(_PREFIX_VALUES):
        if delta[index] != value:
            return False
    return update_crc32(0, delta[:checksum_offset]) == read_number(delta, checksum_offset)


def is_delta(data: Buffer) -> bool:
    return data[: len(DELTA_PREFIX)] == DELTA_PREFIX


def get_delta_digest(delta: Buffer, offset: int) -> bytes:
    return bytes(delta[offset : offset + vqb.DIGEST_BYTES])


def reconstruct_table(change: TableChange, data: Buffer, base: Array | None) -> bytes:
    """Return the bytes of the table that `change` and its `data` make of `base`, or of zeros."""
    dtype, count = np.dtype(ValueType(change.value_type).name.lower()), change.value_count
    if base is None:
        base = np.zeros(count, dtype)
    if base.dtype != dtype or base.size < count:
        raise ValueError("a table does not match its base")
    table = serialize_arrays([base.ravel()[:count]])
    if not data:
        return table
    values = np.frombuffer(bytearray(table), np.uint8)
    change.min_value, change.max_value = get_type_range(dtype)
    scratch = np.empty(DIFFERENCE_SCRATCH_VALUES, np.int32)
    if not apply_table_change(change, np.frombuffer(data, np.uint8), RangeCoder(), scratch, values):
        raise ValueError("a table value is out of range")
    return values.tobytes()


def expand_delta(delta: Buffer, read_base: Callable[[bytes], Buffer]) -> bytes:
    """Return the complete file of `delta`. `read_base` returns the file that has an identity."""
    if not check_delta(np.frombuffer(delta, np.uint8)):
        raise VQSpeechError("the codebook is damaged or truncated: copy it again")
    base = read_base(get_delta_digest(delta, BASE_IDENTITY_OFFSET))
    if base[-vqb.DIGEST_BYTES :] != get_delta_digest(delta, BASE_CHECKSUM_OFFSET):
        raise VQSpeechError(
            "the codebook is derived from another revision of a bundled codebook: "
            "use the release of vqspeech that trained it"
        )
    base_tables = list(vqb.list_tables(vqb.parse_contents(base)).values())
    try:
        return _apply_records(memoryview(delta), base_tables)
    except ValueError as error:
        raise VQSpeechError(
            f"the codebook is malformed, or from a later release ({error}): "
            "upgrade vqspeech, or train it again"
        ) from None


def _apply_records(delta: memoryview, base_tables: Sequence[Array]) -> bytes:
    record, change, output = DeltaRecord(end=DELTA_HEADER_BYTES), TableChange(), bytearray()
    while record.end < len(delta) - NUMBER_BYTES:
        if not parse_delta_record(np.frombuffer(delta, np.uint8), record, change):
            raise ValueError("a record is invalid")
        table_bytes = change.value_count * get_value_size(change.value_type)
        if len(output) + table_bytes > vqb.MAX_FILE_BYTES:
            raise ValueError(f"it expands to more than {vqb.MAX_FILE_BYTES} bytes")
        if len(base_tables) <= record.base_index != NO_BASE_TABLE:
            raise ValueError(f"the base has no table {record.base_index}")
        base = None if record.base_index == NO_BASE_TABLE else base_tables[record.base_index]
        output += delta[record.literal_offset : record.data_offset]
        output += reconstruct_table(change, delta[record.data_offset : record.end], base)
    return bytes(output)
