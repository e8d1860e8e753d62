"""The application of a delta file to the expanded tables of its base's `.vqm` file.

A model's *table directory* tells where the codebook's stored tables are. It has the checksum of the
`.vqb` file, and an entry for each copy of a table or of the identity. Its offsets count from the
start of the decoder's tables, which the encoder's follow.
"""

import struct
from collections import Counter

from vqspeech.arrays import Int32_1D, UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.codebook.delta import (
    BASE_CHECKSUM_OFFSET,
    BASE_IDENTITY_OFFSET,
    DELTA_HEADER_BYTES,
    IDENTITY_OFFSET,
    LAYOUT_FLAG_OFFSET,
    DeltaRecord,
    check_delta,
    parse_delta_record,
)
from vqspeech.codebook.differences import (
    TableChange,
    ValueType,
    apply_table_change,
    decode_float32,
)
from vqspeech.codebook.serialization import get_table_range
from vqspeech.codebook.vqb import CODEBOOK_MAGIC, DIGEST_BYTES, VERSIONS
from vqspeech.container.checksums import read_uint
from vqspeech.container.constants import IDENTITY_PREFIX_BYTES
from vqspeech.core.status import Status
from vqspeech.entropy.range_coder import RangeCoder
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.kernels.packing import NUMBER_BYTES, list_stored_arrays, read_number

# A table's index, offset, value type and value count, and the range of its values.
_ENTRY = struct.Struct("<IIIIff")
_ENTRY_BYTES = _ENTRY.size
_IDENTITY_INDEX = 0xFFFFFFFE
# A model has these parts only in a converted form.
_CONVERTED_PARTS = ("band_network.", "waveform.")
_CODEBOOK_MAGIC_NUMBER = int.from_bytes(CODEBOOK_MAGIC)
_LATEST_VERSION = max(VERSIONS)


def build_table_directory(
    codebook: Codebook, decoder_tables: Struct, encoder_tables: Struct
) -> bytes:
    """Return the directory of the tables of `codebook` that the two structs hold unchanged."""
    # Arrays are matched by content, since a struct may hold a copy that is padded with zeros.
    offsets: dict[bytes, set[int]] = {}
    for offset, array in list_stored_arrays(encoder_tables, base=decoder_tables):
        offsets.setdefault(array.tobytes().rstrip(b"\0"), set()).add(offset)
    entries = [
        _ENTRY.pack(_IDENTITY_INDEX, offset, 0, 0, 0, 0)
        for offset in sorted(offsets[codebook.identity.rstrip(b"\0")])
    ]
    tables = codebook.list_tables()
    contents = [table.tobytes().rstrip(b"\0") for table in tables.values()]
    counts = Counter(contents)
    for index, ((name, table), content) in enumerate(zip(tables.items(), contents, strict=True)):
        if content and counts[content] == 1 and not name.startswith(_CONVERTED_PARTS):
            value_type = ValueType[table.dtype.name.upper()]
            limits = get_table_range(name, table.dtype)
            for offset in sorted(offsets.get(content, ())):
                entries.append(_ENTRY.pack(index, offset, value_type, table.size, *limits))
    return codebook.file_checksum + b"".join(entries)


@kernel
def read_base_prefix(delta: UInt8_1D) -> int:
    """Verify `delta`, and return the first bytes of its base's identity, or a negative `Status`."""
    if check_delta(delta):
        if not delta[LAYOUT_FLAG_OFFSET]:
            return Status.EXPORT_NEEDED
        return read_uint(delta, BASE_IDENTITY_OFFSET, IDENTITY_PREFIX_BYTES)
    is_codebook = read_uint(delta, 0, NUMBER_BYTES) == _CODEBOOK_MAGIC_NUMBER
    is_complete = is_codebook and 1 <= read_uint(delta, NUMBER_BYTES, 1) <= _LATEST_VERSION
    return Status.EXPORT_NEEDED if is_complete else Status.INVALID_CODEBOOK


@kernel
def _apply_record(
    directory: UInt8_1D,
    base_index: int,
    change: TableChange,
    data: UInt8_1D,
    coder: RangeCoder,
    scratch: Int32_1D,
    tables: UInt8_1D,
) -> int:
    """Apply `change` to each copy in `tables` of the table `base_index`, and return a `Status`."""
    status = Status.EXPORT_NEEDED.value
    for entry in range(DIGEST_BYTES, len(directory), _ENTRY_BYTES):
        if read_number(directory, entry) != base_index or base_index == _IDENTITY_INDEX:
            continue
        status, offset = Status.OK.value, read_number(directory, entry + NUMBER_BYTES)
        if change.value_type != read_number(directory, entry + 2 * NUMBER_BYTES):
            return Status.INVALID_CODEBOOK
        if change.value_count != read_number(directory, entry + 3 * NUMBER_BYTES):
            return Status.INVALID_CODEBOOK
        change.min_value = decode_float32(read_number(directory, entry + 4 * NUMBER_BYTES))
        change.max_value = decode_float32(read_number(directory, entry + 5 * NUMBER_BYTES))
        is_expanded = offset < len(tables)
        if is_expanded and not apply_table_change(change, data, coder, scratch, tables[offset:]):
            return Status.INVALID_CODEBOOK
    return status


@kernel
def apply_delta(
    directory: UInt8_1D,
    delta: UInt8_1D,
    record: DeltaRecord,
    change: TableChange,
    coder: RangeCoder,
    scratch: Int32_1D,
    tables: UInt8_1D,
    identity: UInt8_1D,
) -> int:
    """Make the unprepared `tables` and the `identity` those of `delta`, and return a `Status`.

    `tables` may omit the encoder's. `record`, `change`, `coder` and `scratch` are workspace.
    """
    prefix = read_base_prefix(delta)
    if prefix < 0:
        return prefix
    for index in range(DIGEST_BYTES):
        if delta[BASE_CHECKSUM_OFFSET + index] != directory[index]:
            return Status.WRONG_BASE
    record.end, previous_index = DELTA_HEADER_BYTES, -1
    while record.end < len(delta) - NUMBER_BYTES:
        if not parse_delta_record(delta, record, change):
            return Status.INVALID_CODEBOOK
        data = delta[record.data_offset : record.end]
        if len(data):
            # Repeated records would make a small delta decode a large table thousands of times.
            if record.base_index <= previous_index:
                return Status.INVALID_CODEBOOK
            index = previous_index = record.base_index
            status = _apply_record(directory, index, change, data, coder, scratch, tables)
            if status < 0:
                return status
    copy_array(identity, delta[IDENTITY_OFFSET : IDENTITY_OFFSET + DIGEST_BYTES])
    for entry in range(DIGEST_BYTES, len(directory), _ENTRY_BYTES):
        offset = read_number(directory, entry + NUMBER_BYTES)
        if read_number(directory, entry) == _IDENTITY_INDEX and offset < len(tables):
            copy_array(tables[offset:], identity)
    return Status.OK
