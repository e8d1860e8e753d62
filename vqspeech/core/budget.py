"""The byte budget of each segment at a bit rate.

A segment's budget depends only on its position, not on the sizes of other segments. Segments can
therefore be encoded in any order, and the output does not depend on the thread count or the input's
chunk sizes.
"""

import math

from vqspeech.core.layout import (
    Framing,
    LayoutTables,
    SegmentLayout,
    compute_max_packet_overhead,
    compute_overhead,
    compute_total_overhead,
    count_blocks,
    count_segments,
    find_segment_end,
)
from vqspeech.core.limits import (
    DEFAULT_BITRATE,
    KEEP_NOISE_BITRATE,
    MAX_BITRATE,
    MAX_PARAMETRIC_BITRATE,
    MIN_BITRATE,
)
from vqspeech.core.status import Status
from vqspeech.kernels import kernel
from vqspeech.quantization.bit_allocation import quality_to_bitrate

# The bit rate is a guaranteed maximum for recordings of at least this duration.
MIN_RATE_LIMITED_SECONDS = 2
# Below this payload bit rate, the output is not intelligible speech.
MIN_PAYLOAD_BITRATE = 150
# A shorter clip's payload may use this rate plus these bytes, even if framing then exceeds the
# requested bit rate.
_SHORT_CLIP_BITRATE, _SHORT_CLIP_EXTRA_BYTES = 600, 4
# These bytes are reserved so that a last segment of one sample can hold its framing and one block.
_RESERVE_BYTES = 14
# The packet with this sequence number has typical framing overhead.
_TYPICAL_SEQUENCE_NUMBER = 100
# The maximum bit rate sets the length of segments and packets. So that a low mean bit rate does not
# pay for needlessly short ones, the maximum is limited to this multiple of it.
_PEAK_BITRATE_RATIO = 2


@kernel
def select_bitrate(tables: LayoutTables, bitrate: int, quality: float, size_bitrate: int) -> int:
    """Return the maximum bit rate, given the caller's `bitrate` and `quality`, or 0 if omitted.

    `size_bitrate` is the mean bit rate that a byte budget or a packet count allows, or 0.
    """
    if tables.is_fixed_rate:
        return bitrate
    if not (bitrate or quality or size_bitrate):
        return DEFAULT_BITRATE
    limit = MAX_PARAMETRIC_BITRATE
    if tables.has_waveform_layer:
        mean_bitrate = size_bitrate or MAX_BITRATE
        if quality:
            mean_bitrate = min(mean_bitrate, int(quality_to_bitrate(quality, True)))
        limit = max(limit, _PEAK_BITRATE_RATIO * mean_bitrate)
    return min(bitrate or MAX_BITRATE, limit)


@kernel
def compute_size_bitrate(tables: LayoutTables, max_bytes: int, sample_count: int) -> int:
    """Return the `size_bitrate` of `max_bytes` for `sample_count` samples: 0 only for 0 bytes."""
    bitrate = 8.0 * max_bytes * tables.sample_rate / max(sample_count, 1)
    return math.ceil(min(bitrate, MAX_BITRATE))


@kernel
def should_keep_noise(tables: LayoutTables, layout: SegmentLayout, quality: float) -> bool:
    """Return whether a waveform layer has enough bits for the background. `quality` may be 0."""
    if not tables.has_waveform_layer or layout.framing == Framing.BARE_FRAME:
        return False
    if quality and quality_to_bitrate(quality, True) < KEEP_NOISE_BITRATE:
        return False
    return layout.mean_bitrate >= KEEP_NOISE_BITRATE


@kernel
def compute_byte_budget(tables: LayoutTables, sample_count: int, bitrate: int) -> int:
    """Return the number of bytes that `sample_count` samples may use at `bitrate`."""
    # Half a sample is subtracted, because resampling can lengthen a recording by that much.
    return bitrate * max(2 * sample_count - 1, 0) // (16 * tables.sample_rate)


@kernel
def _compute_bitrate(tables: LayoutTables, byte_count: int, sample_count: int) -> int:
    """Return the minimum bit rate that gives `sample_count` samples `byte_count` bytes."""
    return -(-16 * byte_count * tables.sample_rate // (2 * sample_count - 1))


@kernel
def compute_short_clip_budget(tables: LayoutTables, sample_count: int, bitrate: int) -> int:
    """Return the payload budget in bytes for a clip shorter than `MIN_RATE_LIMITED_SECONDS`."""
    payload_bitrate = min(bitrate, _SHORT_CLIP_BITRATE)
    return compute_byte_budget(tables, sample_count, payload_bitrate) + _SHORT_CLIP_EXTRA_BYTES


@kernel
def _compute_reserve(tables: LayoutTables, layout: SegmentLayout, position: int) -> int:
    """Return the bytes reserved at `position`. They ramp up to protect the first segments."""
    tail_bytes = compute_byte_budget(tables, layout.tail_samples, MIN_BITRATE)
    ramp_samples = MIN_RATE_LIMITED_SECONDS * tables.sample_rate
    return max(_RESERVE_BYTES - tail_bytes, 0) * min(position, ramp_samples) // ramp_samples


@kernel
def compute_payload_bytes(
    tables: LayoutTables, layout: SegmentLayout, start: int, end: int, is_last: bool
) -> int:
    """Return the maximum payload size of the segment from `start` to `end`.

    At a variable rate, a segment gets the increase in the cumulative budget over its range.
    """
    if tables.is_fixed_rate:
        return tables.fixed_payload_bytes[count_blocks(tables, end - start)]
    bitrate, overhead = layout.bitrate, compute_overhead(layout, start, end, is_last)
    bytes_at_start = compute_byte_budget(tables, start, bitrate)
    bytes_at_start -= _compute_reserve(tables, layout, start)
    bytes_at_end = compute_byte_budget(tables, end, bitrate)
    rate_limited_samples = MIN_RATE_LIMITED_SECONDS * tables.sample_rate
    if not is_last:
        bytes_at_end -= _compute_reserve(tables, layout, end)
    elif end < rate_limited_samples:
        clip_bytes = compute_short_clip_budget(tables, end - start, bitrate)
        max_bytes = compute_byte_budget(tables, rate_limited_samples, bitrate)
        bytes_at_end = min(max(bytes_at_end, bytes_at_start + overhead + clip_bytes), max_bytes)
    return max(min(bytes_at_end - bytes_at_start, layout.max_bytes) - overhead, 0)


@kernel
def compute_max_total_bytes(tables: LayoutTables, layout: SegmentLayout, sample_count: int) -> int:
    """Return the maximum size of a recording of `sample_count` samples, with its framing."""
    total_bytes, end = compute_total_overhead(tables, layout, sample_count), 0
    for _ in range(count_segments(layout, sample_count)):
        start, end = end, find_segment_end(tables, layout, end, sample_count)
        total_bytes += compute_payload_bytes(tables, layout, start, end, end == sample_count)
    return total_bytes


@kernel
def compute_min_total_bytes(tables: LayoutTables, layout: SegmentLayout, sample_count: int) -> int:
    """Return the minimum size at which a recording of `sample_count` samples is intelligible."""
    if tables.is_fixed_rate:
        return compute_max_total_bytes(tables, layout, sample_count)
    overhead = compute_total_overhead(tables, layout, sample_count)
    return max(
        MIN_BITRATE * sample_count // (8 * tables.sample_rate),
        overhead + _SHORT_CLIP_EXTRA_BYTES * (sample_count > 0),
    )


@kernel
def _compute_typical_overhead(layout: SegmentLayout) -> int:
    start = _TYPICAL_SEQUENCE_NUMBER * layout.segment_samples
    return compute_overhead(layout, start, start + layout.segment_samples, False)


@kernel
def _get_min_payload_bitrate(layout: SegmentLayout) -> int:
    return MIN_PAYLOAD_BITRATE * (2 if layout.overlap_samples else 1)


@kernel
def compute_min_packet_bytes(tables: LayoutTables, layout: SegmentLayout) -> int:
    """Return the minimum `layout.max_bytes` at which a packet has enough bytes for speech."""
    if tables.is_fixed_rate:
        overhead = compute_max_packet_overhead(tables, layout.packet_version)
        return overhead + tables.fixed_payload_bytes[1]
    bitrate = _get_min_payload_bitrate(layout)
    payload_bytes = compute_byte_budget(tables, layout.segment_samples, bitrate) + 1
    return _compute_typical_overhead(layout) + payload_bytes


@kernel
def compute_min_bitrate(tables: LayoutTables, layout: SegmentLayout) -> int:
    """Return the minimum `layout.bitrate` at which the segments have enough bytes for speech."""
    segment_samples, overhead = layout.segment_samples, _compute_typical_overhead(layout)
    if not tables.is_fixed_rate:
        framing_bitrate = _compute_bitrate(tables, overhead, segment_samples)
        return framing_bitrate + _get_min_payload_bitrate(layout)
    payload_bytes = tables.fixed_payload_bytes[count_blocks(tables, segment_samples)]
    min_bitrate = _compute_bitrate(tables, overhead + payload_bytes, segment_samples)
    # The bit rate peaks for lengths just past a block or segment boundary. The peaks converge to a
    # typical segment's rate, so checking the first few segments is sufficient.
    min_length, step = MIN_RATE_LIMITED_SECONDS * tables.sample_rate, tables.block_samples
    max_length = min_length + 2 * segment_samples + layout.tail_samples
    for boundary in range(min_length - min_length % step, max_length, step):
        for extra_samples in range(2):
            length = max(boundary + extra_samples, min_length)
            total_bytes = compute_max_total_bytes(tables, layout, length)
            min_bitrate = max(min_bitrate, _compute_bitrate(tables, total_bytes, length))
    return min_bitrate


@kernel
def check_budget(tables: LayoutTables, layout: SegmentLayout) -> int:
    """Return `Status.OK` if the limits of `layout` leave enough bytes for speech."""
    if layout.max_bytes < compute_min_packet_bytes(tables, layout):
        return Status.BUDGET_TOO_SMALL
    if layout.bitrate and layout.bitrate < compute_min_bitrate(tables, layout):
        return Status.BUDGET_TOO_SMALL
    return Status.OK
