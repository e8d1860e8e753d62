"""The encoder of a complete recording as a .vqs file, at a bit rate, a quality or a byte budget.

Each kernel returns a size or a negative `Status`. A `max_bytes` of 0 means no byte budget.
"""

from vqspeech.arrays import Float32_1D, UInt8_1D
from vqspeech.container.framing import compute_record_overhead, pack_record
from vqspeech.core.budget import (
    check_budget,
    compute_max_total_bytes,
    compute_min_total_bytes,
    compute_payload_bytes,
    compute_size_bitrate,
)
from vqspeech.core.encoder_state import EncoderMode, EncoderState, select_encoder_bitrate
from vqspeech.core.layout import (
    compute_total_overhead,
    count_segments,
    find_segment_end,
    limit_mean_bitrate,
    set_file_layout,
)
from vqspeech.core.segment_encoder import (
    EncoderTables,
    encode_payload,
    extract_from_recording,
    reset_segmenter,
)
from vqspeech.core.size_allocation import start_first_pass, start_next_pass
from vqspeech.core.status import Status
from vqspeech.kernels import kernel


@kernel
def compute_file_capacity(
    tables: EncoderTables, state: EncoderState, sample_count: int, max_bytes: int
) -> int:
    """End any stream, and return the size that `encode_file` needs for its output.

    That is the size at the maximum bit rate, which can exceed `max_bytes`.
    """
    state.mode, layout = EncoderMode.IDLE, state.segmenter.layout
    if sample_count < 0 or max_bytes < 0:
        return Status.INVALID_ARGUMENT
    size_bitrate = compute_size_bitrate(tables.layout, max_bytes, sample_count)
    set_file_layout(tables.layout, layout, select_encoder_bitrate(tables, state, size_bitrate), 0)
    if max_bytes:
        limit_mean_bitrate(tables.layout, layout, max_bytes, sample_count)
    if count_segments(layout, sample_count) > len(state.allocation.limits):
        return Status.TOO_LONG
    if 0 < max_bytes < compute_min_total_bytes(tables.layout, layout, sample_count):
        return Status.BUDGET_TOO_SMALL
    status = check_budget(tables.layout, layout)
    return status or compute_max_total_bytes(tables.layout, layout, sample_count)


@kernel
def _start_allocation(
    tables: EncoderTables, state: EncoderState, sample_count: int, total_bytes: int
) -> None:
    """Allocate `total_bytes`, which include the framing, for the first pass."""
    layout, end = state.segmenter.layout, 0
    segment_count = count_segments(layout, sample_count)
    for index in range(segment_count):
        start, end = end, find_segment_end(tables.layout, layout, end, sample_count)
        limit = compute_payload_bytes(tables.layout, layout, start, end, end == sample_count)
        state.allocation.limits[index] = limit
    overhead = compute_total_overhead(tables.layout, layout, sample_count)
    start_first_pass(state.allocation, segment_count, total_bytes - overhead)


@kernel
def _encode_pending_segments(
    tables: EncoderTables, state: EncoderState, samples: Float32_1D, output: UInt8_1D
) -> None:
    """Run one pass. Each payload is written where its record starts at the maximum bit rate."""
    allocation, offset = state.allocation, 0
    reset_segmenter(tables, state.segmenter, state.quality)
    for index in range(allocation.segment_count):
        extract_from_recording(tables, state.segmenter, samples, state.segment)
        if allocation.is_pending[index]:
            payload = output[offset : offset + allocation.budgets[index]]
            allocation.sizes[index] = encode_payload(
                tables, state.workspace, state.segment, state.quality, 0.0, payload
            )
        offset += compute_record_overhead(index == 0) + allocation.limits[index]


@kernel
def _pack_records(
    tables: EncoderTables, state: EncoderState, sample_count: int, output: UInt8_1D
) -> int:
    """Convert the payloads in `output` to consecutive records, and return their total size."""
    allocation, layout = state.allocation, state.segmenter.layout
    file_bytes = offset = end = 0
    for index in range(allocation.segment_count):
        start, end = end, find_segment_end(tables.layout, layout, end, sample_count)
        file_bytes += pack_record(
            tables.identity,
            start // tables.layout.block_samples,
            end - start,
            end == sample_count,
            output[offset : offset + allocation.sizes[index]],
            output[file_bytes:],
        )
        offset += compute_record_overhead(index == 0) + allocation.limits[index]
    return file_bytes


@kernel
def encode_file(
    tables: EncoderTables,
    state: EncoderState,
    samples: Float32_1D,
    max_bytes: int,
    output: UInt8_1D,
) -> int:
    """Encode mono `samples` at the codebook's rate, and return the size of the file in `output`."""
    capacity = compute_file_capacity(tables, state, len(samples), max_bytes)
    if capacity < 0:
        return capacity
    if len(output) < capacity:
        return Status.BUFFER_TOO_SMALL
    _start_allocation(tables, state, len(samples), max_bytes or capacity)
    _encode_pending_segments(tables, state, samples, output)
    while start_next_pass(state.allocation):
        _encode_pending_segments(tables, state, samples, output)
    return _pack_records(tables, state, len(samples), output)
