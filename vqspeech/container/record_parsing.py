"""The kernels that parse and verify the records of a .vqs file, as specified in docs/formats.md.

Any bytes are valid input, and an `offset` must not be negative. A `seed` is the result of
`compute_record_seed`.
"""

from vqspeech.arrays import UInt8_1D
from vqspeech.container.checksums import has_file_checksum, read_uint
from vqspeech.container.constants import (
    AT_START_FLAG,
    CHECKSUM_BYTES,
    DESCRIPTOR_BYTES,
    LAST_FLAG,
    MAX_RECORD_PAYLOAD_BYTES,
    MAX_RECORD_SAMPLES,
    POSITION_BYTES,
    SAMPLE_COUNT_BITS,
)
from vqspeech.container.file_parsing import PartHeader, matches_file_magic
from vqspeech.kernels import Struct, inline, kernel


class RecordHeader(Struct):
    """The unverified fields of a record. If it is truncated, `end` exceeds the data's length."""

    start_block: int = 0
    sample_count: int = 0
    is_last: bool = False
    offset: int = 0
    payload_offset: int = 0
    payload_end: int = 0
    end: int = 0


@inline
def _read_descriptor(data: UInt8_1D, offset: int) -> tuple[int, bool, int, int]:
    """Return a record's sample count, whether it is last, and the start and end of its payload."""
    descriptor = read_uint(data, offset, DESCRIPTOR_BYTES)
    start = offset + DESCRIPTOR_BYTES + (0 if descriptor & AT_START_FLAG else POSITION_BYTES)
    end = start + (descriptor >> SAMPLE_COUNT_BITS & MAX_RECORD_PAYLOAD_BYTES)
    return descriptor & MAX_RECORD_SAMPLES, descriptor >= LAST_FLAG, start, end


@kernel
def parse_record(data: UInt8_1D, offset: int, record: RecordHeader) -> None:
    """Parse the record at `offset`, without verifying it."""
    record.sample_count, record.is_last, start, end = _read_descriptor(data, offset)
    position_offset = offset + DESCRIPTOR_BYTES
    record.start_block = read_uint(data, position_offset, start - position_offset)
    record.offset, record.end = offset, end + CHECKSUM_BYTES
    record.payload_offset, record.payload_end = start, end


@kernel
def measure_records(data: UInt8_1D, part: PartHeader) -> int:
    """Count the records and samples of `part` without verifying them, and return its end offset.

    The result exceeds `len(data)` if the part is truncated.
    """
    offset, is_last = part.records_offset, False
    part.record_count = part.sample_count = 0
    while not is_last and offset <= len(data):
        sample_count, is_last, _, payload_end = _read_descriptor(data, offset)
        part.record_count += 1
        part.sample_count += sample_count
        offset = payload_end + CHECKSUM_BYTES
    return offset


@kernel
def has_valid_length(record: RecordHeader, block_samples: int) -> bool:
    """Return whether `record` is the last, or holds a positive number of complete blocks."""
    return record.is_last or (record.sample_count > 0 and record.sample_count % block_samples == 0)


@kernel
def is_valid_record(
    data: UInt8_1D, record: RecordHeader, seed: int, block_samples: int, start_sample: int
) -> bool:
    """Return whether `record` starts at `start_sample`, and has a valid length and checksum."""
    return (
        record.start_block * block_samples == start_sample
        and has_valid_length(record, block_samples)
        and has_file_checksum(seed, data, record.offset, record.end)
    )


@kernel
def skip_records(
    data: UInt8_1D,
    record: RecordHeader,
    seed: int,
    block_samples: int,
    start_sample: int,
    stop_sample: int,
) -> int:
    """Advance `record`, expected at `start_sample`, past valid ones that end before `stop_sample`.

    It stops at a last record. Return the sample at which `record` is then expected to start.
    """
    while (
        not record.is_last
        and start_sample + record.sample_count < stop_sample
        and is_valid_record(data, record, seed, block_samples, start_sample)
    ):
        start_sample += record.sample_count
        parse_record(data, record.end, record)
    return start_sample


@kernel
def find_sync_offset(
    data: UInt8_1D, offset: int, record: RecordHeader, seed: int, block_samples: int, is_final: bool
) -> int:
    """Return the first offset from `offset` on at which a header or a valid record may start.

    Unless `is_final`, more bytes follow `data`, so an incomplete record may also be valid.
    `record` is scratch.
    """
    while offset < len(data) and not matches_file_magic(data, offset):
        parse_record(data, offset, record)
        if record.end > len(data) and not is_final:
            break
        if is_valid_record(data, record, seed, block_samples, record.start_block * block_samples):
            break
        offset += 1
    return offset
