"""The search of a variable-rate segment, whose streams are quantized in turn within a budget.

Each layer has two streams. The first gets its part of the layer's bits, and the second gets the
bits that the first leaves. Any bits of the waveform layer are left unused, for the caller.
"""

from vqspeech.analysis.feature_buffer import FeatureBuffer
from vqspeech.arrays import Float32_1D, Float32_2D, UInt8_1D
from vqspeech.entropy.range_coder import (
    copy_coder,
    count_coded_bits,
    finish_encoding,
    start_encoding,
)
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.payload.coding import build_conditioning, code_field
from vqspeech.payload.reconstruction import complete_base_layer, predict_band_spectra
from vqspeech.payload.symbols import Field, Stream, fill_values
from vqspeech.payload.tables import PayloadTables
from vqspeech.payload.transform import apply_envelope_transform
from vqspeech.quantization.beam_search import (
    UNLIMITED_BITS,
    SearchSettings,
    plan_rate,
    search_stream,
)
from vqspeech.quantization.bit_allocation import (
    MIN_WAVEFORM_BITRATE,
    allocate_bits,
    compute_active_seconds,
    quality_to_bitrate,
)
from vqspeech.quantization.enhancement import compute_residual_target
from vqspeech.quantization.mode_decision import select_side_info
from vqspeech.quantization.rate_control import (
    allocate_at_equal_lambda,
    calibrate_remaining_bits,
    column_to_lambda,
    find_lambda_column,
)
from vqspeech.quantization.tables import QuantizerTables, QuantizerWorkspace
from vqspeech.quantization.targets import (
    clip_spectra,
    compute_weights,
    interpolate_log_pitch,
    mask_targets,
)

# After an overrun, the budget is reduced by the excess plus a margin, with exponential backoff.
MAX_ATTEMPTS, _RETRY_MARGIN_BITS, _RETRY_BACKOFF = 8, 3, 1.5
# A short segment's pitch bits cannot absorb a jump. If its distortion exceeds this ratio of the
# envelope's, the base layer is searched once more, with about two more pitch codewords.
_MAX_PITCH_DISTORTION_RATIO, _EXTRA_PITCH_BITS, _MAX_BASE_LAYER_PASSES = 0.02, 12, 2
# The waveform layer also codes pauses, so for it at least this fraction of a segment is active.
_MIN_WAVEFORM_ACTIVITY = 0.8
# The base layer may take this fraction of the waveform layer's bits.
_BASE_OVERRUN_FRACTION = 0.5


@kernel
def compute_base_targets(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    features: FeatureBuffer,
    first_frame: int,
    spectra: Float32_2D,
) -> None:
    """Set the envelope and pitch targets, for the log `spectra` that start at `first_frame`."""
    envelope, pitch = (
        workspace.streams[Stream.ENVELOPE.value],
        workspace.streams[Stream.PITCH.value],
    )
    values, voicing = envelope.values[: len(spectra)], features.voicing[first_frame:]
    clip_spectra(tables.targets, spectra, values)
    compute_weights(
        tables.targets, values, voicing, workspace.loudness, envelope.weights, pitch.weights
    )
    apply_envelope_transform(payload_tables.transform, values)
    interpolate_log_pitch(features, first_frame, pitch.values[: len(spectra)])


@kernel
def load_segment(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    features: FeatureBuffer,
    first_frame: int,
    frame_count: int,
    importance: Float32_1D,
) -> None:
    """Set the side information and the targets that do not depend on a segment's budget."""
    symbols, block_count = workspace.symbols, frame_count // tables.block_frames
    symbols.block_count, symbols.frame_bytes = block_count, 0
    symbols.low_shelf = features.low_cuts[first_frame]
    levels, modes = symbols.levels[:block_count], symbols.voicing_modes[:block_count]
    select_side_info(tables.modes, workspace.modes, features, first_frame, levels, modes)
    spectra = features.log_spectra[first_frame : first_frame + frame_count]
    compute_base_targets(tables, payload_tables, workspace, features, first_frame, spectra)
    envelope, pitch = (
        workspace.streams[Stream.ENVELOPE.value],
        workspace.streams[Stream.PITCH.value],
    )
    mask_targets(modes, envelope.values[:frame_count], envelope.weights, pitch.weights)
    for frame in range(frame_count):
        scale = importance[frame] if len(importance) else 1.0
        workspace.loudness[frame] *= scale * (envelope.weights[frame] > 0)
        envelope.weights[frame] *= scale
        pitch.weights[frame] *= scale


@kernel
def search_symbols(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    stream: int,
    settings: SearchSettings,
) -> float:
    """Search `stream` for its indices in `workspace.symbols`, and return its distortion."""
    symbols, block_count = workspace.symbols, workspace.symbols.block_count
    build_conditioning(payload_tables, symbols, stream)
    return search_stream(
        tables.streams[stream],
        payload_tables.streams[stream],
        settings,
        workspace.streams[stream],
        symbols.conditioning[:block_count],
        symbols.indices[stream, :block_count],
    )


@kernel
def plan_stream_rate(
    tables: QuantizerTables, workspace: QuantizerWorkspace, stream: int, is_short: bool
) -> None:
    """Run `plan_rate` for the target of `stream`."""
    block_count = workspace.symbols.block_count
    plan_rate(tables.streams[stream], workspace.streams[stream], block_count, is_short)


@kernel
def write_field(
    payload_tables: PayloadTables, workspace: QuantizerWorkspace, field: int, payload: UInt8_1D
) -> float:
    """Append `field` to `payload` with `workspace.coder`, and return its code length in bits."""
    symbols, coder = workspace.symbols, workspace.coder
    return code_field(payload_tables, symbols, field, coder, payload, workspace.payload)


@kernel
def _plan_pitch_rate(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    budget: float,
) -> None:
    """Predict the pitch's bits from a greedy search at a constant λ.

    The rate model alone misjudges pitch jumps, and the flags of unvoiced blocks. A voiced onset
    near the end of the segment could then be left with no bits.
    """
    pitch, settings = workspace.streams[Stream.PITCH.value], workspace.greedy_settings
    plan_stream_rate(tables, workspace, Stream.PITCH, False)
    column = find_lambda_column(pitch.remaining_bits[0], budget)
    settings.rd_lambda = column_to_lambda(column)
    search_symbols(tables, payload_tables, workspace, Stream.PITCH, settings)
    block_bits = pitch.block_bits[: workspace.symbols.block_count]
    calibrate_remaining_bits(pitch.remaining_bits, column, block_bits)


@kernel
def _quantize_layer(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    stream: int,
    budget: float,
    max_attempts: int,
    payload: UInt8_1D,
) -> int:
    """Append `stream` and the next to `payload` in `budget` bits, and return the payload's size.

    The settings of both streams must have their budgets. If the first has a constant λ, the second
    keeps its own budget, and `budget` is not used.
    """
    coder, checkpoints = workspace.coder, workspace.checkpoints
    first, second = workspace.allocation.settings[stream], workspace.allocation.settings[stream + 1]
    is_base_layer, size, backoff = stream == Stream.ENVELOPE, 0, 1.0
    field = Field.ENVELOPE.value if is_base_layer else Field.LOW_BAND.value
    copy_coder(checkpoints[0], coder)
    for attempt in range(max_attempts):
        # Every other retry repeats only the second stream, which takes less time.
        copy_coder(coder, checkpoints[attempt % 2])
        if attempt % 2 == 0:
            search_symbols(tables, payload_tables, workspace, stream, first)
            bits = write_field(payload_tables, workspace, field, payload)
            second.budget = second.budget if first.rd_lambda else budget - bits
            copy_coder(checkpoints[1], coder)
            if is_base_layer:
                _plan_pitch_rate(tables, payload_tables, workspace, second.budget)
        search_symbols(tables, payload_tables, workspace, stream + 1, second)
        write_field(payload_tables, workspace, field + 1, payload)
        if is_base_layer:
            write_field(payload_tables, workspace, Field.ENHANCEMENT_CLASS, payload)
        size = finish_encoding(coder, payload)
        if size <= len(payload):
            break
        excess_bits = max(count_coded_bits(coder) - 8 * len(payload), 0.0)
        reduction, backoff = (excess_bits + _RETRY_MARGIN_BITS) * backoff, backoff * _RETRY_BACKOFF
        first.budget, second.budget = first.budget - reduction, second.budget - reduction
    return size


@kernel
def _quantize_base_layer(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    is_constant_quality: bool,
    max_attempts: int,
    payload: UInt8_1D,
) -> int:
    """Write the fields up to the enhancement class to `payload`, and return its size."""
    allocation, symbols = workspace.allocation, workspace.symbols
    symbols.rate_class = allocation.rate_class
    symbols.enhancement_class = allocation.enhancement_class
    symbols.has_waveform = allocation.waveform_bits > 0
    budget = 8 * len(payload) - allocation.enhancement_bits - allocation.waveform_bits
    # The enhancement class follows the streams, so here it is only measured.
    for field in (Field.ENHANCEMENT_CLASS, Field.SIDE_INFO):
        start_encoding(workspace.coder)
        budget -= write_field(payload_tables, workspace, field, payload)
    envelope = allocation.settings[Stream.ENVELOPE.value]
    # The waveform layer takes what is left, so beside it the envelope needs only a loose limit.
    has_constant_lambda = is_constant_quality or symbols.has_waveform
    budget += _BASE_OVERRUN_FRACTION * allocation.waveform_bits
    envelope.rd_lambda = allocation.rd_lambda if has_constant_lambda else 0.0
    envelope.budget = UNLIMITED_BITS if is_constant_quality else budget - allocation.pitch_bits
    allocation.settings[Stream.PITCH.value].budget = allocation.pitch_bits
    plan_stream_rate(tables, workspace, Stream.ENVELOPE, allocation.is_short)
    max_attempts = 1 if allocation.enhancement_class or symbols.has_waveform else max_attempts
    return _quantize_layer(
        tables, payload_tables, workspace, Stream.ENVELOPE, budget, max_attempts, payload
    )


@inline
def _lacks_pitch_bits(workspace: QuantizerWorkspace) -> bool:
    """Return whether the base layer's pitch has a gross error, which more bits would correct."""
    envelope, pitch = (
        workspace.streams[Stream.ENVELOPE.value],
        workspace.streams[Stream.PITCH.value],
    )
    return pitch.distortion > _MAX_PITCH_DISTORTION_RATIO * envelope.distortion


@kernel
def _quantize_high_band(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    budget: float,
    payload: UInt8_1D,
) -> int:
    """Append only the high-band stream to `payload` in about `budget` bits, and return its size."""
    for block in range(workspace.symbols.block_count):
        fill_values(workspace.symbols.indices[Stream.LOW_BAND.value, block], -1)
    settings = workspace.allocation.settings[Stream.HIGH_BAND.value]
    settings.budget = budget
    search_symbols(tables, payload_tables, workspace, Stream.HIGH_BAND, settings)
    write_field(payload_tables, workspace, Field.HIGH_BAND, payload)
    return finish_encoding(workspace.coder, payload)


@kernel
def _quantize_enhancement_layer(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    spectra: Float32_2D,
    budget: float,
    max_attempts: int,
    payload: UInt8_1D,
) -> int:
    """Append the residual of the STFT band `spectra` to `payload`, and return its size."""
    symbols, blocks, layer = workspace.symbols, workspace.blocks, payload_tables.enhancement
    if layer is None:
        return len(payload) + 1
    envelope = workspace.streams[Stream.ENVELOPE.value]
    copy_array(blocks.log_spectra, envelope.reconstructions[0, : symbols.block_count])
    complete_base_layer(payload_tables, symbols, workspace.payload, blocks, 0)
    predict_band_spectra(payload_tables, blocks, 0, symbols.block_count, workspace.payload)
    low, high = workspace.streams[Stream.LOW_BAND.value], workspace.streams[Stream.HIGH_BAND.value]
    for index, stream in enumerate((low, high)):
        compute_residual_target(
            layer.transform,
            spectra,
            blocks.stft_spectra,
            blocks.voicing_modes,
            workspace.loudness,
            index,
            stream.values,
            stream.weights,
        )
        plan_stream_rate(tables, workspace, Stream.LOW_BAND.value + index, False)
    if symbols.has_waveform:
        return _quantize_high_band(tables, payload_tables, workspace, budget, payload)
    low_bits, high_bits = low.remaining_bits[0], high.remaining_bits[0]
    fraction = allocate_at_equal_lambda(low_bits, high_bits, budget, workspace.total_bits)
    workspace.allocation.settings[Stream.LOW_BAND.value].budget = fraction * budget
    return _quantize_layer(
        tables, payload_tables, workspace, Stream.LOW_BAND, budget, max_attempts, payload
    )


@kernel
def quantize_layers(
    tables: QuantizerTables,
    payload_tables: PayloadTables,
    workspace: QuantizerWorkspace,
    stft_spectra: Float32_2D,
    use_waveform: bool,
    quality: float,
    max_attempts: int,
    payload: UInt8_1D,
) -> int:
    """Quantize the segment of `load_segment`, and return the size of its payload.

    The search fills `payload`, or if `quality` is nonzero, takes the bits which that needs. The
    enhancement layer is used only if `stft_spectra` [frames, bands] has rows. With
    `use_waveform`, bits may be left for that layer, as `symbols.has_waveform` then shows. The size
    exceeds `len(payload)` if all of `max_attempts` overrun.
    """
    allocation, bits = workspace.allocation, 8.0 * len(payload)
    loudness = workspace.loudness[: workspace.symbols.block_count * tables.block_frames]
    seconds = compute_active_seconds(loudness, tables.frame_seconds)
    waveform_seconds = max(seconds, _MIN_WAVEFORM_ACTIVITY * len(loudness) * tables.frame_seconds)
    use_waveform = use_waveform and bits > MIN_WAVEFORM_BITRATE * waveform_seconds
    if quality:
        bits = quality_to_bitrate(quality, use_waveform) * seconds
    pitch_weights = workspace.streams[Stream.PITCH.value].weights
    use_enhancement = len(stft_spectra) > 0 and len(tables.streams) > Stream.LOW_BAND
    allocate_bits(
        bits,
        loudness,
        pitch_weights,
        tables.frame_seconds,
        use_enhancement,
        use_waveform,
        allocation,
    )
    for _ in range(_MAX_BASE_LAYER_PASSES):
        size = _quantize_base_layer(
            tables, payload_tables, workspace, quality != 0, max_attempts, payload
        )
        if not (allocation.is_short and _lacks_pitch_bits(workspace)):
            break
        allocation.pitch_bits += _EXTRA_PITCH_BITS
    if not allocation.enhancement_class:
        return size
    bits -= count_coded_bits(workspace.coder) + allocation.waveform_bits
    bits = allocation.enhancement_bits if quality or allocation.waveform_bits > 0 else bits
    return _quantize_enhancement_layer(
        tables, payload_tables, workspace, stft_spectra, bits, max_attempts, payload
    )
