"""The reconstruction of a payload's parameters from its symbols."""

import numpy as np

from vqspeech.dsp.parameters import BASE_STREAM_COUNT, BlockBuffer, VoicingMode
from vqspeech.kernels import kernel, strict_kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import LANES, load_partial, store_partial
from vqspeech.payload.enhancement import apply_enhancement_predictor
from vqspeech.payload.fixed_rate_coding import reconstruct_fixed_rate_frames
from vqspeech.payload.predictor import reconstruct_block, reconstruct_stream
from vqspeech.payload.side_info import COMFORT_NOISE_CODED_BLOCKS, find_run_end
from vqspeech.payload.symbols import STREAM_COUNT, Stream, SymbolBuffer, count_block_stages
from vqspeech.payload.tables import PayloadTables, PayloadWorkspace
from vqspeech.payload.transform import apply_envelope_transform, invert_envelope_transform


@strict_kernel
def _fill_background_run(blocks: BlockBuffer, start: int, end: int) -> None:
    """Set every frame from block `start` to `end` to the mean spectrum of the last coded block."""
    last_coded = min(start + COMFORT_NOISE_CODED_BLOCKS, end) - 1
    spectra, frame_count = blocks.log_spectra[last_coded], blocks.log_pitch.shape[1]
    band_count = len(spectra) // frame_count
    for band in range(band_count):
        total = np.float32(0)
        for frame in range(frame_count):
            total += spectra[frame * band_count + band]
        for frame in range(frame_count):
            spectra[frame * band_count + band] = total / np.float32(frame_count)
    for block in range(start, end):
        copy_array(blocks.log_spectra[block], spectra)
        copy_array(blocks.stage_counts[block], blocks.stage_counts[last_coded, :BASE_STREAM_COUNT])


@strict_kernel
def apply_comfort_noise(blocks: BlockBuffer, start: int, count: int) -> None:
    """Replace each background run among `count` blocks from `start` with a constant spectrum."""
    modes = blocks.voicing_modes[: start + count]
    while start < len(modes):
        end = find_run_end(modes, start, modes[start])
        if modes[start] == VoicingMode.BACKGROUND:
            _fill_background_run(blocks, start, end)
        start = end


@strict_kernel
def reconstruct_base_layer(
    tables: PayloadTables,
    symbols: SymbolBuffer,
    workspace: PayloadWorkspace,
    blocks: BlockBuffer,
    start: int,
) -> None:
    """Write the side information, envelope and pitch of variable-rate `symbols` to `blocks`.

    The first block has the index `start`. Envelope and pitch are clipped to their ranges.
    """
    envelope = tables.streams[Stream.ENVELOPE.value].predictor
    indices = symbols.indices[Stream.ENVELOPE.value, : symbols.block_count]
    reconstruct_stream(envelope, indices, workspace.predictor, blocks.log_spectra[start:])
    complete_base_layer(tables, symbols, workspace, blocks, start)


@strict_kernel
def complete_base_layer(
    tables: PayloadTables,
    symbols: SymbolBuffer,
    workspace: PayloadWorkspace,
    blocks: BlockBuffer,
    start: int,
) -> None:
    """Finish `reconstruct_base_layer`, given the envelope stream's values in `log_spectra`."""
    pitch = tables.streams[Stream.PITCH.value].predictor
    indices = symbols.indices[Stream.PITCH.value, : symbols.block_count]
    reconstruct_stream(pitch, indices, workspace.predictor, blocks.log_pitch[start:])
    convert_stream_values(tables, symbols, blocks, start)


@strict_kernel
def convert_stream_values(
    tables: PayloadTables, symbols: SymbolBuffer, blocks: BlockBuffer, start: int
) -> None:
    """Finish the base layer, given the streams' values in `log_spectra` and `log_pitch`."""
    count, end = symbols.block_count, start + symbols.block_count
    pitch = tables.streams[Stream.PITCH.value].predictor
    envelope_indices = symbols.indices[Stream.ENVELOPE.value, :count]
    pitch_indices = symbols.indices[Stream.PITCH.value, :count]
    invert_envelope_transform(tables.transform, blocks.log_spectra[start:end])
    for index in range(count):
        block, log_pitch = start + index, blocks.log_pitch[start + index]
        for frame in range(len(log_pitch)):
            clipped = min(max(log_pitch[frame], pitch.shape.min_value), pitch.shape.max_value)
            log_pitch[frame] = clipped
        blocks.levels[block], blocks.low_cuts[block] = symbols.levels[index], symbols.low_shelf
        blocks.voicing_modes[block] = symbols.voicing_modes[index]
        stage_count = count_block_stages(envelope_indices[index])
        # In a bare frame, one envelope stage only compensates for the predictor's reset, so the
        # parameter enhancer is given one fewer as its measure of the envelope's accuracy.
        if symbols.frame_bytes and not tables.is_realtime and stage_count > 1:
            stage_count -= 1
        blocks.stage_counts[block, Stream.ENVELOPE.value] = stage_count
        blocks.stage_counts[block, Stream.PITCH.value] = count_block_stages(pitch_indices[index])
    apply_comfort_noise(blocks, start, count)


@kernel
def predict_band_spectra(
    tables: PayloadTables, blocks: BlockBuffer, start: int, count: int, workspace: PayloadWorkspace
) -> None:
    """Give a segment of `count` blocks from `start` the enhancement layer that has no stages.

    This does nothing if `tables` or `blocks` has no enhancement layer.
    """
    if tables.enhancement is None or not blocks.stft_spectra.shape[1]:
        return
    apply_enhancement_predictor(tables.enhancement, blocks, start, count, workspace.enhancement)
    for block in range(start, start + count):
        clear_array(blocks.stage_counts[block, BASE_STREAM_COUNT:])


@kernel
def _add_enhancement_stream(
    tables: PayloadTables,
    symbols: SymbolBuffer,
    stream: int,
    workspace: PayloadWorkspace,
    blocks: BlockBuffer,
    start: int,
) -> None:
    """Add the residual that `stream` codes to its half of the companded `blocks.stft_spectra`."""
    if tables.enhancement is None or workspace.enhancement is None:
        return
    predictor, residual = tables.streams[stream].predictor, workspace.enhancement.residual
    band_count, frame_count = predictor.shape.band_count, predictor.shape.frame_count
    frame_width = blocks.stft_spectra.shape[1] // frame_count
    clear_array(workspace.predictor.states)
    for index in range(symbols.block_count):
        indices = symbols.indices[stream, index]
        reconstruct_block(predictor, indices, workspace.predictor, residual)
        blocks.stage_counts[start + index, stream] = count_block_stages(indices)
        subband = blocks.stft_spectra[start + index, (stream - BASE_STREAM_COUNT) * band_count :]
        for frame in range(frame_count):
            for k in range(0, band_count, LANES):
                count, column = band_count - k, frame * frame_width + k
                values = load_partial(subband, column, count)
                values = values + load_partial(residual, frame * band_count + k, count)
                store_partial(subband, column, count, values)


@kernel
def _has_enhancement_stages(symbols: SymbolBuffer) -> bool:
    if symbols.enhancement_class:
        for stream in range(BASE_STREAM_COUNT, STREAM_COUNT):
            for block in range(symbols.block_count):
                if symbols.indices[stream, block, 0] >= 0:
                    return True
    return False


@kernel
def reconstruct_enhancement_layer(
    tables: PayloadTables,
    symbols: SymbolBuffer,
    workspace: PayloadWorkspace,
    blocks: BlockBuffer,
    start: int,
) -> None:
    """Write the enhancement layer of `symbols` to `blocks`, which already has the base layer."""
    predict_band_spectra(tables, blocks, start, symbols.block_count, workspace)
    layer, spectra = tables.enhancement, blocks.stft_spectra[start : start + symbols.block_count]
    # Companding rounds the spectra, so it is skipped unless a stage is sent, whatever the class.
    if layer is not None and spectra.shape[1] and _has_enhancement_stages(symbols):
        apply_envelope_transform(layer.transform, spectra)
        for stream in range(BASE_STREAM_COUNT, STREAM_COUNT):
            _add_enhancement_stream(tables, symbols, stream, workspace, blocks, start)
        invert_envelope_transform(layer.transform, spectra)


@kernel
def reconstruct_payload(
    tables: PayloadTables,
    symbols: SymbolBuffer,
    workspace: PayloadWorkspace,
    blocks: BlockBuffer,
    start: int,
) -> None:
    """Write the parameters of `symbols` to `blocks`, which must have room for them from `start`.

    The enhancement layer is skipped if `blocks` has none.
    """
    if tables.fixed_rate is not None:
        reconstruct_fixed_rate_frames(tables.fixed_rate, symbols, blocks, start)
    else:
        reconstruct_base_layer(tables, symbols, workspace, blocks, start)
        reconstruct_enhancement_layer(tables, symbols, workspace, blocks, start)
