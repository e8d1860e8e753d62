"""The segment boundaries of a file, a message or a stream of frames, and their framing overhead.

Positions and lengths are in samples at the codebook's rate. An option of 0 is one that was omitted.
"""

from enum import IntEnum

import numpy as np

from vqspeech.arrays import Int32_1D
from vqspeech.codebook import Codebook
from vqspeech.container.constants import (
    MAX_PACKET_BLOCKS,
    MAX_PACKET_BYTES,
    MAX_PACKETS,
    MAX_RECORD_PAYLOAD_BYTES,
    MAX_RECORD_SAMPLES,
)
from vqspeech.container.framing import (
    NOT_LAST,
    compute_even_boundary,
    compute_packet_overhead,
    compute_record_overhead,
    is_short_packet,
)
from vqspeech.core.status import Status
from vqspeech.kernels import Struct, inline, kernel

# Framing costs 8 bit/s at this duration. Longer segments would limit parallelism and salvage.
FILE_SEGMENT_MS = 10_000
# Each segment resets the predictor, so a shorter one would spend most of its bits on start-up.
MIN_SEGMENT_MS = 200
MAX_SEGMENT_MS = 3_600_000
MIN_PACKET_BYTES = 8
# A value of `SegmentLayout.message_samples` for segments of constant length.
UNKNOWN_LENGTH = -1
# A packet's redundancy has no waveform layer, and so takes about this bit rate at most.
_REDUNDANCY_BITRATE = 1500


class Framing(IntEnum):
    """What surrounds each payload."""

    NONE = 0
    RECORD = 1
    PACKET = 2
    BARE_FRAME = 3


class LayoutTables(Struct):
    """The properties of a codebook that segment lengths and byte budgets depend on.

    `fixed_payload_bytes` is the payload size by block count, and is empty at a variable rate.
    """

    sample_rate: int
    block_samples: int
    is_fixed_rate: bool
    has_waveform_layer: bool
    fixed_payload_bytes: Int32_1D


class SegmentLayout(Struct):
    """How a recording is split into segments.

    Attributes:
        segment_samples: the length of every segment but the last.
        tail_samples: the minimum length after a boundary. A shorter tail joins the last segment.
        overlap_samples: the length of earlier input that is analysed with each segment.
        message_samples: the length of an evenly split message, whose final segments may be one
            block shorter than `segment_samples`. Otherwise it is `UNKNOWN_LENGTH`.
        framing: a `Framing`.
        packet_version: the version of packets.
        max_bytes: the maximum size of a segment with its framing.
        bitrate: the maximum bit rate with framing. It is 0 if a fixed rate has no limit.
        mean_bitrate: the part of `bitrate` that size limits, parity and redundancy leave.
    """

    segment_samples: int = 0
    tail_samples: int = 1
    overlap_samples: int = 0
    message_samples: int = UNKNOWN_LENGTH
    framing: int = Framing.NONE
    packet_version: int = 0
    max_bytes: int = 0
    bitrate: int = 0
    mean_bitrate: int = 0


def build_layout_tables(codebook: Codebook) -> LayoutTables:
    """Return the `LayoutTables` of `codebook`."""
    config = codebook.config
    max_blocks = max(config.count_blocks(MAX_RECORD_SAMPLES), MAX_PACKET_BLOCKS)
    block_counts = range(max_blocks + 1 if config.fixed_rate else 0)
    sizes = np.fromiter(map(codebook.payload_model.get_min_bytes, block_counts), np.int32)
    has_waveform_layer = codebook.waveform_model is not None
    return LayoutTables(
        config.sample_rate, config.block_samples, config.fixed_rate, has_waveform_layer, sizes
    )


@inline
def count_blocks(tables: LayoutTables, sample_count: int) -> int:
    """Return the number of blocks that code `sample_count` samples. The last may be partial."""
    return -(-sample_count // tables.block_samples)


@kernel
def count_blocks_in_ms(tables: LayoutTables, milliseconds: int) -> int:
    """Return the number of complete blocks in `milliseconds`, but at least 1."""
    return max(1, milliseconds * tables.sample_rate // (1000 * tables.block_samples))


@kernel
def count_fitting_blocks(tables: LayoutTables, payload_bytes: int, max_blocks: int) -> int:
    """Return the most blocks, up to `max_blocks`, whose minimum payload fits `payload_bytes`."""
    block_count = max_blocks
    if tables.is_fixed_rate:
        while block_count > 0 and tables.fixed_payload_bytes[block_count] > payload_bytes:
            block_count -= 1
    return block_count


@kernel
def count_max_packet_blocks(tables: LayoutTables, packet_ms: int) -> int:
    """Return the maximum number of blocks per packet that `packet_ms` and the format allow."""
    if packet_ms == 0:
        return MAX_PACKET_BLOCKS
    return min(count_blocks_in_ms(tables, packet_ms), MAX_PACKET_BLOCKS)


@kernel
def compute_max_packet_overhead(tables: LayoutTables, version: int) -> int:
    """Return the framing bytes of a full last packet with the highest sequence number."""
    sample_count = MAX_PACKET_BLOCKS * tables.block_samples
    return compute_packet_overhead(version, MAX_PACKETS - 1, False, sample_count)


@inline
def _is_valid_duration(milliseconds: int) -> bool:
    return milliseconds == 0 or MIN_SEGMENT_MS <= milliseconds <= MAX_SEGMENT_MS


@kernel
def has_valid_packet_limits(packet_bytes: int, packet_ms: int) -> bool:
    """Return whether `packet_bytes` and `packet_ms` are in the supported ranges."""
    return MIN_PACKET_BYTES <= packet_bytes <= MAX_PACKET_BYTES and _is_valid_duration(packet_ms)


@kernel
def reset_layout(
    layout: SegmentLayout, framing: int, segment_samples: int, max_bytes: int, bitrate: int
) -> None:
    """Assign these four fields of `layout`, and give the others their defaults."""
    layout.framing, layout.segment_samples = framing, segment_samples
    layout.max_bytes, layout.bitrate, layout.mean_bitrate = max_bytes, bitrate, bitrate
    layout.tail_samples, layout.overlap_samples = 1, 0
    layout.message_samples, layout.packet_version = UNKNOWN_LENGTH, 0


@kernel
def limit_mean_bitrate(
    tables: LayoutTables, layout: SegmentLayout, byte_count: int, sample_count: int
) -> None:
    """Lower `layout.mean_bitrate` to at most `byte_count` bytes in `sample_count` samples."""
    bitrate = 8.0 * byte_count * tables.sample_rate / max(sample_count, 1)
    layout.mean_bitrate = int(min(bitrate, layout.mean_bitrate))


@kernel
def set_file_layout(
    tables: LayoutTables, layout: SegmentLayout, bitrate: int, segment_ms: int
) -> int:
    """Set `layout` for a file whose segments last at most `segment_ms`, and return a `Status`.

    Without `segment_ms`, a short tail is merged into the last segment to save its framing.
    At high bit rates, segments are shorter, so that each payload fits a record.
    """
    if not _is_valid_duration(segment_ms):
        return Status.INVALID_ARGUMENT
    block_samples = tables.block_samples
    max_blocks = MAX_RECORD_SAMPLES // block_samples
    max_blocks = count_fitting_blocks(tables, MAX_RECORD_PAYLOAD_BYTES, max_blocks)
    if tables.has_waveform_layer:
        record_samples = 8 * MAX_RECORD_PAYLOAD_BYTES * tables.sample_rate // bitrate
        max_blocks = min(max_blocks, record_samples // block_samples)
    if segment_ms:
        block_count = min(count_blocks_in_ms(tables, segment_ms), max_blocks)
    else:
        block_count = min(count_blocks_in_ms(tables, FILE_SEGMENT_MS), max_blocks * 2 // 3)
    segment_samples = block_count * block_samples
    reset_layout(layout, Framing.RECORD, segment_samples, MAX_RECORD_PAYLOAD_BYTES, bitrate)
    if not segment_ms:
        layout.tail_samples = block_count // 2 * block_samples
    return Status.OK


@kernel
def set_live_packet_layout(
    tables: LayoutTables,
    layout: SegmentLayout,
    bitrate: int,
    packet_bytes: int,
    packet_ms: int,
    version: int,
    has_redundancy: bool,
) -> int:
    """Set `layout` for the longest packets within the limits, and return a `Status`.

    With `has_redundancy`, each packet also codes the previous segment.
    """
    if not has_valid_packet_limits(packet_bytes, packet_ms):
        return Status.INVALID_ARGUMENT
    max_blocks = count_max_packet_blocks(tables, packet_ms)
    if not tables.is_fixed_rate:
        block_count = 8 * packet_bytes * tables.sample_rate // (bitrate * tables.block_samples)
        block_count = min(max(block_count, count_blocks_in_ms(tables, MIN_SEGMENT_MS)), max_blocks)
    elif has_redundancy:
        return Status.FIXED_RATE_MODEL
    else:
        payload_bytes = packet_bytes - compute_max_packet_overhead(tables, version)
        block_count = max(count_fitting_blocks(tables, payload_bytes, max_blocks), 1)
    reset_layout(layout, Framing.PACKET, block_count * tables.block_samples, packet_bytes, bitrate)
    layout.packet_version = version
    layout.overlap_samples = layout.segment_samples * has_redundancy
    limit_mean_bitrate(tables, layout, packet_bytes, layout.segment_samples)
    if has_redundancy:
        layout.mean_bitrate = max(layout.mean_bitrate - _REDUNDANCY_BITRATE, 0)
    return Status.OK


@kernel
def find_segment_end(
    tables: LayoutTables, layout: SegmentLayout, start: int, sample_count: int
) -> int:
    """Return the end of the segment at `start`, in a recording of `sample_count` samples.

    Only the last segment ends at `sample_count`.
    """
    end = start + layout.segment_samples
    if layout.message_samples != UNKNOWN_LENGTH:
        block_count = count_blocks(tables, layout.segment_samples)
        sequence = -(-start // layout.segment_samples)
        end = compute_even_boundary(
            layout.message_samples, block_count, tables.block_samples, sequence + 1
        )
    return end if end + layout.tail_samples <= sample_count else sample_count


@kernel
def count_segments(layout: SegmentLayout, sample_count: int) -> int:
    """Return the number of segments in a recording of `sample_count` samples, which is positive."""
    return max(sample_count - layout.tail_samples, 0) // layout.segment_samples + 1


@kernel
def compute_overhead(layout: SegmentLayout, start: int, end: int, is_last: bool) -> int:
    """Return the framing bytes of the segment from `start` to `end`."""
    if layout.framing == Framing.RECORD:
        return compute_record_overhead(start == 0)
    if layout.framing != Framing.PACKET:
        return 0
    sequence = -(-start // layout.segment_samples)
    is_short = is_short_packet(start, end - start, is_last, layout.segment_samples)
    last_sample_count = end - start if is_last else NOT_LAST
    return compute_packet_overhead(layout.packet_version, sequence, is_short, last_sample_count)


@kernel
def compute_total_overhead(tables: LayoutTables, layout: SegmentLayout, sample_count: int) -> int:
    """Return the framing bytes of all segments in a recording of `sample_count` samples."""
    overhead = end = 0
    for _ in range(count_segments(layout, sample_count)):
        start, end = end, find_segment_end(tables, layout, end, sample_count)
        overhead += compute_overhead(layout, start, end, end == sample_count)
    return overhead
