"""A decoder with seeking, for a .vqs file that is in memory. Each call takes the same `data`.

A state decodes one *run*: the consecutive parts that use its model. Nearly every file is one run.
For any other, the caller opens the next run at `end_offset` with its own model, and applies the
crossfade from `read_file_continuation`.
"""

from enum import IntEnum

import numpy as np

from vqspeech.arrays import Float32_1D, UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.container.checksums import compute_record_seed, read_uint
from vqspeech.container.constants import IDENTITY_PREFIX_BYTES, RECORD_VERSION
from vqspeech.container.file_parsing import PartHeader
from vqspeech.container.record_parsing import (
    RecordHeader,
    is_valid_record,
    parse_record,
    skip_records,
)
from vqspeech.core.decoder_tables import DecoderTables
from vqspeech.core.file_inspection import inspect_file, inspect_part, parse_part_headers
from vqspeech.core.seeking import compute_context_start
from vqspeech.core.segment_decoder import (
    SegmentDecoderState,
    create_segment_decoder,
    decode_segment,
    flush_segment_decoder,
    is_queue_empty,
    reset_segment_decoder,
    synthesize_chunk,
    take_samples,
)
from vqspeech.core.status import Status
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.synthesis.crossfade import apply_crossfade, count_crossfade_samples

_NO_SAMPLE_LIMIT = 1 << 62


class _Step(IntEnum):
    """What the decoder does next, once its queue of blocks is empty."""

    START_PART = 0
    DECODE_RECORD = 1
    FLUSH_PART = 2


class FileDecoderState(Struct):
    """An open run of parts, and the position in it.

    Attributes:
        continuation: its first `continuation_count` samples are the previous part's synthesis past
            its end.
        start_offset: the run's offset in the file, which ends at `end_offset`.
        start_seconds: the run's time in the file.
        sample_count: the length of the run's output.
        position: the index in the run's output of the next sample that `read_file` returns.
        seek_position: `position` after the latest seek. Earlier samples are discarded.
        step: a `_Step`.
        offset: the offset of the next part or record.
        part_origin: the index in the run's output of the part's sample 0, which is before the
            part's output if it has a pre-roll.
        parts_end: the index in the run's output at which the parts so far end.
        record_start: the part's sample at which the next record starts.
        synthesis_position: the part's sample that synthesis outputs next.
    """

    segment: SegmentDecoderState
    part: PartHeader
    record: RecordHeader
    continuation: Float32_1D
    continuation_count: int = 0
    start_offset: int = 0
    end_offset: int = 0
    start_seconds: float = 0.0
    sample_count: int = 0
    position: int = 0
    seek_position: int = 0
    step: int = 0
    offset: int = 0
    part_origin: int = 0
    parts_end: int = 0
    record_start: int = 0
    synthesis_position: int = 0


def create_file_decoder(codebook: Codebook) -> FileDecoderState:
    """Return a state for `open_file` with the tables of `codebook`."""
    continuation = np.zeros(count_crossfade_samples(codebook.config.sample_rate), np.float32)
    return FileDecoderState(
        create_segment_decoder(codebook), PartHeader(), RecordHeader(), continuation
    )


@inline
def _count_output_samples(part: PartHeader, block_samples: int) -> int:
    return max(part.sample_count - part.preroll_blocks * block_samples, 0)


@kernel
def _verify_part(
    tables: DecoderTables, data: UInt8_1D, offset: int, part: PartHeader, record: RecordHeader
) -> int:
    """Verify every record of the part at `offset`, and return its end or a negative `Status`."""
    status = parse_part_headers(data, offset, part)
    if status < 0:
        return status
    seed, block_samples = compute_record_seed(tables.identity, RECORD_VERSION), tables.block_samples
    parse_record(data, part.records_offset, record)
    if part.identity_prefix != read_uint(tables.identity, 0, IDENTITY_PREFIX_BYTES):
        # A checksum that matches shows that the model is right, and so the header is not.
        if is_valid_record(data, record, seed, block_samples, 0):
            return Status.DAMAGED
        return Status.WRONG_MODEL
    start_sample = skip_records(data, record, seed, block_samples, 0, _NO_SAMPLE_LIMIT)
    if record.end > len(data):
        return Status.TRUNCATED
    if not is_valid_record(data, record, seed, block_samples, start_sample):
        return Status.DAMAGED
    part.sample_count = start_sample + record.sample_count
    return record.end


@kernel
def open_file(
    tables: DecoderTables,
    state: FileDecoderState,
    data: UInt8_1D,
    offset: int,
    start_seconds: float,
) -> int:
    """Open the run at `offset`, and return its length in samples or a negative `Status`.

    `start_seconds` is the run's time in the file, so both are 0 for the first run. This verifies
    every checksum of the run and, with the first run, the structure of the whole file.
    """
    state.start_offset = state.end_offset = state.sample_count = 0
    seek_file(tables, state, data, 0)
    end_offset, sample_count = offset, 0
    while end_offset < len(data) or end_offset == offset:
        part_end = _verify_part(tables, data, end_offset, state.part, state.record)
        if part_end == Status.WRONG_MODEL and end_offset > offset:
            break
        if part_end < 0:
            return part_end
        sample_count += _count_output_samples(state.part, tables.block_samples)
        end_offset = part_end
    # Repeating this for each run would take quadratic time.
    if offset == 0:
        status = inspect_file(data, state.part)
        if status < 0:
            return status
    state.start_offset, state.end_offset, state.offset = offset, end_offset, offset
    state.start_seconds, state.sample_count = start_seconds, sample_count
    return sample_count


@kernel
def seek_file(tables: DecoderTables, state: FileDecoderState, data: UInt8_1D, sample: int) -> int:
    """Make `sample`, from 0 to `sample_count`, the next one that is read, and return a `Status`."""
    if not 0 <= sample <= state.sample_count or len(data) < state.end_offset:
        return Status.INVALID_ARGUMENT
    reset_segment_decoder(tables, state.segment, 0)
    state.position = state.seek_position = sample
    state.step, state.offset = _Step.START_PART.value, state.start_offset
    state.parts_end = state.continuation_count = 0
    return Status.OK


@kernel
def _start_part(tables: DecoderTables, state: FileDecoderState, data: UInt8_1D) -> int:
    """Start the part at `state.offset`, or skip it if the output does not depend on it."""
    part, block_samples, part_start = state.part, tables.block_samples, state.parts_end
    part_end_offset = inspect_part(data, state.offset, part)
    if part_end_offset < 0:
        return part_end_offset
    state.parts_end += _count_output_samples(part, block_samples)
    if state.parts_end + len(state.continuation) <= state.seek_position:
        state.offset = part_end_offset
        return Status.OK
    state.part_origin = part_start - part.preroll_blocks * block_samples
    state.synthesis_position = compute_context_start(
        state.seek_position - state.part_origin,
        block_samples,
        state.start_seconds + state.seek_position / tables.sample_rate,
        state.start_seconds + part_start / tables.sample_rate,
    )
    reset_segment_decoder(tables, state.segment, state.synthesis_position)
    state.step, state.offset, state.record_start = _Step.DECODE_RECORD.value, part.records_offset, 0
    return Status.OK


@kernel
def _decode_record(tables: DecoderTables, state: FileDecoderState, data: UInt8_1D) -> int:
    """Queue the blocks of the next record, except those before the context of a seek."""
    record = state.record
    parse_record(data, state.offset, record)
    if record.end > len(data):
        return Status.TRUNCATED
    first_block = max(state.synthesis_position - state.record_start, 0) // tables.block_samples
    payload = data[record.payload_offset : record.payload_end]
    decode_segment(tables, state.segment, payload, record.sample_count, first_block)
    state.offset = record.end
    state.record_start += record.sample_count
    if record.is_last:
        state.step = _Step.FLUSH_PART.value
    return Status.OK


@kernel
def _finish_samples(tables: DecoderTables, state: FileDecoderState) -> None:
    """Crossfade into the new output of synthesis, and drop its pre-roll and seek context."""
    segment, position = state.segment, state.synthesis_position
    output_index = position - state.part.preroll_blocks * tables.block_samples
    continuation = state.continuation[: state.continuation_count]
    apply_crossfade(segment.samples[: segment.sample_stop], output_index, continuation)
    discard_count = max(state.seek_position - state.part_origin - position, -output_index, 0)
    segment.sample_start = min(discard_count, segment.sample_stop)
    state.synthesis_position += segment.sample_stop


@kernel
def _flush_part(tables: DecoderTables, state: FileDecoderState) -> None:
    """Output the end of the part, and keep its continuation unless it is all pre-roll."""
    segment = state.segment
    synthesized_count = flush_segment_decoder(tables, segment)
    _finish_samples(tables, state)
    if _count_output_samples(state.part, tables.block_samples) > 0:
        stop = min(synthesized_count, segment.sample_stop + len(state.continuation))
        copy_array(state.continuation, segment.samples[segment.sample_stop : stop])
        state.continuation_count = stop - segment.sample_stop
    state.step = _Step.START_PART.value


@kernel
def read_file(
    tables: DecoderTables, state: FileDecoderState, data: UInt8_1D, output: Float32_1D
) -> int:
    """Decode the next samples to `output`, and return their count or a negative `Status`.

    The count is less than `len(output)` only at the end of the run.
    """
    segment, status = state.segment, Status.OK.value
    count = take_samples(segment, output)
    while count < len(output) and status == Status.OK:
        if not is_queue_empty(segment.queue):
            synthesize_chunk(tables, segment, segment.queue)
            _finish_samples(tables, state)
        elif state.step == _Step.DECODE_RECORD:
            status = _decode_record(tables, state, data)
        elif state.step == _Step.FLUSH_PART:
            _flush_part(tables, state)
        elif state.offset < state.end_offset:
            status = _start_part(tables, state, data)
        else:
            break
        count += take_samples(segment, output[count:])
    state.position += count
    return status if status < 0 else count


@kernel
def read_file_continuation(
    tables: DecoderTables, state: FileDecoderState, output: Float32_1D
) -> int:
    """Copy the up to 10 ms past the run's end to `output`, and return the count or a `Status`.

    `read_file` must have returned fewer samples than were requested.
    """
    if state.step != _Step.START_PART or state.offset < state.end_offset:
        return Status.INVALID_STATE
    if len(output) < state.continuation_count:
        return Status.BUFFER_TOO_SMALL
    copy_array(output, state.continuation[: state.continuation_count])
    return state.continuation_count
