"""The structure of a .vqs file in memory, as far as it can be checked without a model.

A *part* is one chained stream: an optional metadata header, a file header, and records.
"""

from vqspeech.arrays import UInt8_1D
from vqspeech.container.checksums import has_file_checksum
from vqspeech.container.constants import METADATA_PREFIX_BYTES, METADATA_VERSION, RECORD_VERSION
from vqspeech.container.file_parsing import (
    PartHeader,
    count_remaining_parts,
    is_expected_part,
    matches_file_magic,
    matches_metadata_magic,
    parse_file_header,
    parse_metadata_prefix,
    parse_part_counts,
)
from vqspeech.container.record_parsing import measure_records
from vqspeech.core.status import Status
from vqspeech.kernels import kernel


@kernel
def _parse_metadata(data: UInt8_1D, offset: int, part: PartHeader) -> int:
    """Parse the metadata header at `offset`, if any, and return its end or a negative `Status`.

    An embedded codebook is skipped without being verified.
    """
    part.tags_offset = part.codebook_offset = offset
    part.preroll_blocks = part.tag_bytes = part.codebook_bytes = 0
    if matches_metadata_magic(data, offset):
        if offset + METADATA_PREFIX_BYTES > len(data):
            return Status.TRUNCATED
        if not parse_metadata_prefix(data, offset, part):
            return Status.DAMAGED
    if part.codebook_offset + part.codebook_bytes >= len(data):
        return Status.TRUNCATED
    if part.tag_bytes and not has_file_checksum(0, data, part.tags_offset, part.codebook_offset):
        return Status.DAMAGED
    parse_part_counts(data[part.tags_offset : part.tags_offset + part.tag_bytes], part)
    return part.codebook_offset + part.codebook_bytes


@kernel
def parse_part_headers(data: UInt8_1D, offset: int, part: PartHeader) -> int:
    """Parse the headers of the part at `offset`, and return a `Status`."""
    if not 0 <= offset <= len(data):
        return Status.INVALID_ARGUMENT
    if len(data) == 0 or not matches_file_magic(data, 0):
        return Status.NOT_A_VQS_FILE
    header_offset = _parse_metadata(data, offset, part)
    if header_offset < 0:
        return header_offset
    if not matches_file_magic(data, header_offset):
        return Status.DAMAGED
    if not parse_file_header(data, header_offset, part):
        return Status.TRUNCATED
    if part.version > METADATA_VERSION:
        return Status.UNSUPPORTED_VERSION
    return Status.OK if part.version == RECORD_VERSION else Status.DAMAGED


@kernel
def inspect_part(data: UInt8_1D, offset: int, part: PartHeader) -> int:
    """Describe the part at `offset`, and return the offset of its end or a negative `Status`.

    The checksums of its records need the codebook's identity, and are not verified.
    """
    status = parse_part_headers(data, offset, part)
    if status < 0:
        return status
    end = measure_records(data, part)
    if end > len(data):
        return Status.TRUNCATED
    return end


@kernel
def inspect_file(data: UInt8_1D, part: PartHeader) -> int:
    """Inspect every part, check the counts of each join, and return the part count or a `Status`.

    `part` is scratch.
    """
    offset = part_count = remaining_count = 0
    while offset < len(data) or part_count == 0:
        offset = inspect_part(data, offset, part)
        if offset < 0:
            return offset
        following_count, preceding_count = part.following_count, part.preceding_count
        if not is_expected_part(remaining_count, following_count, preceding_count):
            return Status.MISSING_PARTS
        remaining_count = count_remaining_parts(remaining_count, following_count, preceding_count)
        part_count += 1
    if remaining_count > 0:
        return Status.MISSING_PARTS
    return part_count
