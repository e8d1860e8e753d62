"""The kernels that parse the headers and the metadata entries of a .vqs file.

docs/formats.md specifies the layouts. Any bytes are valid input, and an `offset` must not be
negative.
"""

from enum import IntEnum

from vqspeech.arrays import UInt8_1D
from vqspeech.container.checksums import has_file_checksum, read_uint
from vqspeech.container.constants import (
    CHECKSUM_BYTES,
    CODEBOOK_LENGTH_BYTES,
    HEADER_BYTES,
    IDENTITY_PREFIX_BYTES,
    MAGIC_BYTES,
    MAGIC_VALUE,
    METADATA_PREFIX_BYTES,
    METADATA_VERSION,
    PREROLL_FIELD_BYTES,
    TAG_LENGTH_BYTES,
)
from vqspeech.kernels import Struct, inline, kernel

_MAX_DIGITS = 12
_SPACE, _PLUS, _ZERO, _NINE, _EQUALS, _DELETE = b" +09=\x7f"
# These entries have an empty key, so a reader that does not know them ignores them.
_CHAPTER_CODE, _FOLLOWING_CODE, _PRECEDING_CODE = map(int.from_bytes, (b"=c", b"=f", b"=p"))
_CODE_BYTES = 2


class PartHeader(Struct):
    """The fields of a chained stream's metadata prefix and file header. Offsets are in the file.

    Attributes:
        tag_bytes: the length of the tags, without the checksum that follows them.
        following_count: the parts that follow, if this one starts a join.
        preceding_count: the parts that precede, if this one ends a join.
        identity_prefix: the first bytes of the codebook's identity, as a big-endian integer.
        records_offset: the offset of the first record.
        sample_count: the total of all records, including the pre-roll. `measure_records` sets it.
    """

    preroll_blocks: int = 0
    tags_offset: int = 0
    tag_bytes: int = 0
    codebook_offset: int = 0
    codebook_bytes: int = 0
    following_count: int = 0
    preceding_count: int = 0
    version: int = 0
    identity_prefix: int = 0
    records_offset: int = 0
    record_count: int = 0
    sample_count: int = 0


class EntryKind(IntEnum):
    """The kinds of metadata entry. An `OTHER` one is a part count, or is unknown and ignored."""

    OTHER = 0
    TAG = 1
    CHAPTER = 2


class MetadataEntry(Struct):
    """One entry of the tags. Offsets count from the start of the tags.

    Attributes:
        kind: an `EntryKind`, which determines the other fields that are valid.
        value_offset: the start of a tag's value, or of a chapter's title.
        start_ms: the start of a chapter, from the end of the pre-roll.
    """

    kind: int = 0
    key_offset: int = 0
    key_bytes: int = 0
    value_offset: int = 0
    value_bytes: int = 0
    start_ms: int = 0
    end_ms: int = 0


@kernel
def matches_file_magic(data: UInt8_1D, offset: int) -> bool:
    """Return whether the bytes at `offset` equal the magic, as far as `data` extends."""
    missing_bits = 8 * min(max(offset + MAGIC_BYTES - len(data), 0), MAGIC_BYTES)
    return (read_uint(data, offset, MAGIC_BYTES) ^ MAGIC_VALUE) >> missing_bits == 0


@kernel
def matches_metadata_magic(data: UInt8_1D, offset: int) -> bool:
    """Return whether the magic and the version of a metadata header are at `offset`."""
    return read_uint(data, offset, MAGIC_BYTES + 1) == MAGIC_VALUE << 8 | METADATA_VERSION


@kernel
def parse_metadata_prefix(data: UInt8_1D, offset: int, part: PartHeader) -> bool:
    """Parse the fixed-size start of a metadata header, or return False if it is not valid.

    Its own checksum isolates it from damage to the tags, which may extend past the end of `data`.
    """
    end = offset + METADATA_PREFIX_BYTES
    if not (matches_metadata_magic(data, offset) and has_file_checksum(0, data, offset, end)):
        return False
    offset += MAGIC_BYTES + 1
    part.preroll_blocks = read_uint(data, offset, PREROLL_FIELD_BYTES)
    offset += PREROLL_FIELD_BYTES
    part.tag_bytes = read_uint(data, offset, TAG_LENGTH_BYTES)
    part.codebook_bytes = read_uint(data, offset + TAG_LENGTH_BYTES, CODEBOOK_LENGTH_BYTES)
    part.tags_offset = end
    part.codebook_offset = end + part.tag_bytes + (CHECKSUM_BYTES if part.tag_bytes else 0)
    return True


@kernel
def parse_file_header(data: UInt8_1D, offset: int, part: PartHeader) -> bool:
    """Parse the fields after the magic at `offset`, and return whether they are complete."""
    part.version = read_uint(data, offset + MAGIC_BYTES, 1)
    part.identity_prefix = read_uint(data, offset + MAGIC_BYTES + 1, IDENTITY_PREFIX_BYTES)
    part.records_offset = offset + HEADER_BYTES
    return part.records_offset <= len(data)


@kernel
def parse_metadata_entry(tags: UInt8_1D, offset: int, entry: MetadataEntry) -> int:
    """Parse the entry at `offset` in `tags`, and return the offset of the next one."""
    end = _find_byte(tags, 0, offset)
    key_end = _find_byte(tags[:end], _EQUALS, offset)
    entry.key_offset, entry.key_bytes = offset, key_end - offset
    entry.value_offset = min(key_end + 1, end)
    entry.kind = EntryKind.OTHER.value
    if key_end == offset:
        _parse_chapter(tags[:end], offset, entry)
    elif _is_valid_key(tags[offset:key_end]):
        entry.kind = EntryKind.TAG.value
    entry.value_bytes = end - entry.value_offset
    return end + 1


@kernel
def _find_byte(data: UInt8_1D, byte: int, offset: int) -> int:
    """Return the index of the first `byte` from `offset` on, or else the end of `data`."""
    while offset < len(data) and data[offset] != byte:
        offset += 1
    return offset


@inline
def _is_valid_key(key: UInt8_1D) -> bool:
    """Return whether `key` has no ASCII control character, and is not blank."""
    is_blank = True
    for index in range(len(key)):
        if key[index] < _SPACE or key[index] == _DELETE:
            return False
        is_blank &= key[index] == _SPACE
    return not is_blank


@inline
def _parse_decimal(text: UInt8_1D, offset: int) -> tuple[int, int]:
    """Return the number at `offset`, or −1 if there is no digit, and the offset after it."""
    value, end = 0, offset
    while end < min(len(text), offset + _MAX_DIGITS) and _ZERO <= text[end] <= _NINE:
        value = 10 * value + text[end] - _ZERO
        end += 1
    return value if end > offset else -1, end


@inline
def _parse_chapter(text: UInt8_1D, offset: int, entry: MetadataEntry) -> None:
    """Parse the entry from `offset` to the end of `text`, if it is a chapter."""
    code = read_uint(text, offset, _CODE_BYTES)
    start_ms, offset = _parse_decimal(text, offset + _CODE_BYTES)
    duration_ms = 0
    if read_uint(text, offset, 1) == _PLUS:
        duration_ms, offset = _parse_decimal(text, offset + 1)
    has_times = start_ms >= 0 and duration_ms >= 0
    if code == _CHAPTER_CODE and has_times and read_uint(text, offset, 1) == _SPACE:
        entry.kind, entry.value_offset = EntryKind.CHAPTER.value, offset + 1
        entry.start_ms, entry.end_ms = start_ms, start_ms + duration_ms


@kernel
def parse_part_counts(tags: UInt8_1D, part: PartHeader) -> None:
    """Set the counts of `part` that `join` wrote in its `tags`, or 0 where there is none."""
    part.following_count = part.preceding_count = offset = 0
    while offset < len(tags):
        code, end = read_uint(tags, offset, _CODE_BYTES), _find_byte(tags, 0, offset)
        count, count_end = _parse_decimal(tags, offset + _CODE_BYTES)
        if count >= 0 and count_end == end:
            if code == _FOLLOWING_CODE:
                part.following_count = count
            elif code == _PRECEDING_CODE:
                part.preceding_count = count
        offset = end + 1


@kernel
def is_expected_part(remaining_count: int, following_count: int, preceding_count: int) -> bool:
    """Return whether a part with these counts may come while a join lacks `remaining_count`."""
    interrupts_join = remaining_count > 0 and following_count > 0
    return not interrupts_join and (preceding_count > 0) == (remaining_count == 1)


@kernel
def count_remaining_parts(remaining_count: int, following_count: int, preceding_count: int) -> int:
    """Return the number of parts that a join lacks after one with these counts."""
    if preceding_count > 0:
        return 0
    return following_count if following_count > 0 else max(remaining_count - 1, 0)
