"""The enhancement layer: the residual of the STFT band spectrum, in a low and a high stream.

A network predicts the STFT band spectrum from the decoded envelope and pitch. It approximates the
synthesizer's output spectrum, which would take a full decode to compute and would tie the payload
to one decoder. The streams apply Shore's rule again, with that prediction as the prior. They code
what an envelope cannot: individual low harmonics, the noise between them, and fast transients.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from vqspeech.arrays import Float32, Float32_1D, Float32_2D, Float32_3D, Int32
from vqspeech.config import MAX_STAGES, ModelConfig
from vqspeech.dsp.bands import (
    compute_cosine_basis,
    compute_interpolation_matrix,
    create_warped_bands,
)
from vqspeech.dsp.parameters import (
    ENHANCEMENT_STREAM_COUNT,
    BlockBuffer,
    DecodedParameters,
    VoicingMode,
)
from vqspeech.dsp.scales import NEUTRAL_PITCH_HZ
from vqspeech.dsp.stft import create_band_weights, get_filter_bank_size
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.matmul import (
    BATCH_ROWS,
    PANEL_COLUMNS,
    allocate_aligned,
    matmul,
    matmul_into,
    pack_matrix,
)
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.nn import Network, Perceptron, PerceptronWorkspace, apply_perceptron
from vqspeech.kernels.simd import LANES, load, maximum, minimum, store
from vqspeech.kernels.sparse import (
    ActiveInputs,
    SparseLayer,
    allocate_activations,
    allocate_active_inputs,
    apply_sparse_layer,
    build_sparse_layer,
)
from vqspeech.payload.entropy_model import get_token_offsets
from vqspeech.payload.predictor import BlockShape
from vqspeech.payload.stream import StreamLayout, StreamModel
from vqspeech.payload.transform import (
    EnvelopeTransform,
    get_band_spectrum_transform,
    get_max_log_spectrum,
    get_pitch_shape,
)

# The enhancement class is the layer's quantized bit rate in a segment. Class 0 has no streams.
ENHANCEMENT_CLASS_COUNT = 8
_STREAM_PREDICTOR_WIDTH, _ENTROPY_MODEL_RANK = 128, 15

# The frames that the enhancement predictor reads, relative to the current frame.
_FRAME_OFFSETS = (0, -1, 1, -2, 2, -4, 4)
_MARGIN_FRAMES = max(_FRAME_OFFSETS)
_HIDDEN_WIDTH = 256
# The log pitch, two stage counts, and the voicing mode (1 if voiced, −1 if whisper or background).
_SCALAR_INPUT_COUNT = 4
_COMB_PITCH_COUNT = 512
# The floor between a harmonic comb's peaks, as a fraction of its mean.
_COMB_FLOOR = 0.03
# The equivalent noise bandwidth of a Hann window.
_HANN_BANDWIDTH_BINS = 1.5


class InputTables(Struct):
    """The tables from which the enhancement predictor's inputs are computed."""

    # The packed matrix from a log spectrum to its STFT band values, then its cepstrum.
    envelope_projection: Float32_3D
    cepstrum_length: int
    # The log band spectra [pitches, bands] of equal-power harmonics with a mean of 1.
    combs: Float32_2D
    pitch_shape: BlockShape


class EnhancementTables(Struct):
    """The enhancement predictor in the memory layout that the kernels read."""

    input_tables: InputTables
    hidden_layers: Perceptron
    output_layer: SparseLayer  # about a tenth of its inputs are positive
    transform: EnvelopeTransform


class InputBatch(Struct):
    """The enhancement predictor's `inputs` for consecutive frames, and their intermediate values.

    The other arrays have `_MARGIN_FRAMES` more frames on each side.
    """

    inputs: Float32_2D
    log_spectra: Float32_2D
    log_pitch: Float32_1D
    projections: Float32_2D

    @classmethod
    def allocate(cls, tables: InputTables, input_width: int, frame_count: int) -> Self:
        panel_count, band_count, _ = tables.envelope_projection.shape
        row_count = frame_count + 2 * _MARGIN_FRAMES
        return cls(
            allocate_aligned(frame_count, input_width),
            allocate_aligned(row_count, band_count),
            allocate_aligned(row_count),
            allocate_aligned(row_count, panel_count * PANEL_COLUMNS),
        )


class EnhancementWorkspace(Struct):
    """The scratch memory of the enhancement layer's reconstruction."""

    batch: InputBatch
    network: PerceptronWorkspace
    hidden: Float32_2D
    active_hidden: ActiveInputs
    outputs: Float32_2D
    residual: Float32_1D  # one block of one stream

    @classmethod
    def allocate(cls, tables: EnhancementTables) -> Self:
        input_tables, input_width = tables.input_tables, len(tables.hidden_layers.input_means)
        band_count = input_tables.combs.shape[1]
        return cls(
            InputBatch.allocate(input_tables, input_width, BATCH_ROWS),
            PerceptronWorkspace.allocate(max(input_width, _HIDDEN_WIDTH)),
            allocate_activations(BATCH_ROWS, _HIDDEN_WIDTH),
            allocate_active_inputs(BATCH_ROWS, _HIDDEN_WIDTH),
            allocate_activations(BATCH_ROWS, band_count),
            allocate_aligned(
                input_tables.pitch_shape.size * band_count // ENHANCEMENT_STREAM_COUNT
            ),
        )


@dataclass(frozen=True, eq=False, repr=False)
class EnhancementModel:
    """The enhancement predictor, and the models of the low-band and high-band streams."""

    config: ModelConfig
    predictor: Network
    streams: tuple[StreamModel, ...]


def build_enhancement_tables(predictor: Network, config: ModelConfig) -> EnhancementTables:
    """Return the prepared tables of the enhancement `predictor`."""
    return EnhancementTables(
        _get_input_tables(config),
        replace(predictor, layers=predictor.layers[:-1]).build_tables(use_int16=True),
        build_sparse_layer(predictor.layers[-1]),
        get_band_spectrum_transform(config),
    )


def build_enhancement_layouts(
    config: ModelConfig, envelope_sizes: Int32, stage_sizes: Sequence[Sequence[int]]
) -> list[StreamLayout]:
    """Return the layouts of the low-band and high-band streams, given each one's `stage_sizes`."""
    band_count = config.detail_bands // ENHANCEMENT_STREAM_COUNT
    max_value = get_max_log_spectrum(config)
    # The decay spans the range, so that a block with no stages has a residual of 0.
    shape = BlockShape(config.block_frames, band_count, -max_value, max_value, max_value)
    token_count = int(get_token_offsets(envelope_sizes)[-1])
    conditioning_count = ENHANCEMENT_CLASS_COUNT + token_count + MAX_STAGES + 1
    low_band_sizes, high_band_sizes = (np.array(sizes, np.int32) for sizes in stage_sizes)
    layouts = [
        StreamLayout(
            shape,
            band_count - 1,
            sizes,
            _STREAM_PREDICTOR_WIDTH,
            _ENTROPY_MODEL_RANK,
            conditioning_count,
            config.compact_detail,
        )
        for sizes in (low_band_sizes, high_band_sizes)
    ]
    return layouts if config.prediction else [layout.remove_prediction() for layout in layouts]


def get_enhancement_predictor_widths(config: ModelConfig) -> list[int]:
    """Return the input width of the enhancement predictor, then each layer's output width."""
    context_width = len(_FRAME_OFFSETS) * (config.order + 2) - 1
    input_width = context_width + config.detail_bands + _SCALAR_INPUT_COUNT
    return [input_width, _HIDDEN_WIDTH, _HIDDEN_WIDTH, config.detail_bands]


@kernel
def _interpolate_comb(tables: InputTables, log_pitch: float, out: Float32_1D) -> None:
    """Write the harmonic comb at `log_pitch` to the start of `out`."""
    combs, shape = tables.combs, tables.pitch_shape
    position = (
        (log_pitch - shape.min_value) * (len(combs) - 1) / (shape.max_value - shape.min_value)
    )
    index = min(max(int(position), 0), len(combs) - 2)
    for k in range(0, combs.shape[1], LANES):
        lower = load(combs, (index, k))
        store(out, k, lower + (position - index) * (load(combs, (index + 1, k)) - lower))


@kernel
def _write_frame_inputs(
    tables: InputTables, blocks: BlockBuffer, block: int, batch: InputBatch, row: int
) -> None:
    """Fill `batch.inputs[row]`, for a frame of `block`."""
    inputs, centre, column = batch.inputs[row], row + _MARGIN_FRAMES, 0
    band_count, length = tables.combs.shape[1], tables.cepstrum_length
    for offset in _FRAME_OFFSETS:
        cepstrum = batch.projections[centre + offset, band_count : band_count + length]
        copy_array(inputs[column:], cepstrum)
        column += length
    for offset in _FRAME_OFFSETS[1:]:
        inputs[column] = batch.log_pitch[centre + offset] - batch.log_pitch[centre]
        column += 1
    mode = blocks.voicing_modes[block]
    has_harmonics = mode <= VoicingMode.VOICED.value
    if has_harmonics:
        _interpolate_comb(tables, batch.log_pitch[centre], inputs[column:])
    else:
        clear_array(inputs[column : column + band_count])
    scalars = inputs[column + band_count :]
    scalars[0], scalars[3] = batch.log_pitch[centre], mode if has_harmonics else -1
    scalars[1], scalars[2] = blocks.stage_counts[block, 0], blocks.stage_counts[block, 1]


@kernel
def _fill_input_batch(
    tables: InputTables,
    blocks: BlockBuffer,
    segment_start: int,
    segment_end: int,
    start: int,
    batch: InputBatch,
) -> int:
    """Fill `batch` from the frame `start` of `blocks`, and return the number of frames in it.

    The segment's bounds are also frame indices. Its first and last frames repeat past them.
    """
    block_frames, band_count = blocks.log_pitch.shape[1], batch.log_spectra.shape[1]
    frame_count = min(segment_end - start, len(batch.inputs))
    row_count = frame_count + 2 * _MARGIN_FRAMES
    for row in range(row_count):
        source = min(max(start + row - _MARGIN_FRAMES, segment_start), segment_end - 1)
        block, frame = divmod(source, block_frames)
        spectrum = blocks.log_spectra[block, frame * band_count : (frame + 1) * band_count]
        copy_array(batch.log_spectra[row], spectrum)
        batch.log_pitch[row] = blocks.log_pitch[block, frame]
    matmul_into(batch.log_spectra, row_count, tables.envelope_projection, batch.projections)
    for row in range(frame_count):
        _write_frame_inputs(tables, blocks, (start + row) // block_frames, batch, row)
    return frame_count


@kernel
def apply_enhancement_predictor(
    tables: EnhancementTables,
    blocks: BlockBuffer,
    start: int,
    count: int,
    workspace: EnhancementWorkspace,
) -> None:
    """Predict `blocks.stft_spectra` from the base layer, in a segment of `count` from `start`."""
    block_frames, band_count = blocks.log_pitch.shape[1], tables.input_tables.combs.shape[1]
    first_frame, end_frame = start * block_frames, (start + count) * block_frames
    batch, hidden, outputs = workspace.batch, workspace.hidden, workspace.outputs
    for batch_start in range(first_frame, end_frame, len(batch.inputs)):
        frame_count = _fill_input_batch(
            tables.input_tables, blocks, first_frame, end_frame, batch_start, batch
        )
        apply_perceptron(tables.hidden_layers, batch.inputs, frame_count, workspace.network, hidden)
        apply_sparse_layer(
            tables.output_layer, hidden, frame_count, workspace.active_hidden, outputs
        )
        for row in range(frame_count):
            block, frame = divmod(batch_start + row, block_frames)
            for k in range(0, band_count, LANES):
                values = load(batch.projections, (row + _MARGIN_FRAMES, k)) + load(
                    outputs, (row, k)
                )
                values = minimum(maximum(values, 0), tables.transform.max_log_spectrum)
                store(blocks.stft_spectra, (block, frame * band_count + k), values)


def compute_enhancement_predictor_inputs(
    parameters: DecodedParameters, config: ModelConfig
) -> tuple[Float32, Float32]:
    """Return the network's inputs [frames, inputs], and the envelope [frames, bands] it adds to."""
    tables, frame_count = _get_input_tables(config), parameters.log_pitch.size
    batch = InputBatch.allocate(tables, get_enhancement_predictor_widths(config)[0], frame_count)
    _fill_input_batch(tables, BlockBuffer.from_parameters(parameters), 0, frame_count, 0, batch)
    return batch.inputs, batch.projections[_MARGIN_FRAMES:-_MARGIN_FRAMES, : config.detail_bands]


def compute_predicted_spectra(
    parameters: DecodedParameters, predictor: Network, config: ModelConfig
) -> Float32:
    """Return the log STFT band spectra [blocks, frames, bands] predicted from the base layer."""
    tables, count = build_enhancement_tables(predictor, config), len(parameters)
    spectra = np.empty((count, config.block_frames * config.detail_bands), np.float32)
    blocks = BlockBuffer.from_parameters(replace(parameters, stft_spectra=spectra))
    apply_enhancement_predictor(tables, blocks, 0, count, EnhancementWorkspace.allocate(tables))
    return spectra.reshape(count, config.block_frames, config.detail_bands)


@lru_cache(maxsize=8)
def _get_input_tables(config: ModelConfig) -> InputTables:
    envelope_bands = create_warped_bands(config.bands, config.warp)
    stft_bands = create_warped_bands(config.detail_bands, config.warp)
    interpolation = compute_interpolation_matrix(envelope_bands.centres, stft_bands.centres)
    cepstrum = compute_cosine_basis(config.bands, config.order) / config.bands
    projection = pack_matrix(np.hstack([interpolation, cepstrum]))
    return InputTables(
        projection, config.order + 1, _compute_combs(config), get_pitch_shape(config)
    )


def _compute_combs(config: ModelConfig) -> Float32:
    """Return `InputTables.combs`. Small float32 batches stay in the cache and shorten start-up."""
    band_weights, shape = create_band_weights(config), get_pitch_shape(config)
    band_filters = pack_matrix(band_weights / band_weights.sum(axis=0))
    log_pitches = np.linspace(shape.min_value, shape.max_value, _COMB_PITCH_COUNT)[:, None]
    bins_per_hz = get_filter_bank_size(config) / config.sample_rate
    pitch_bins = (NEUTRAL_PITCH_HZ * np.exp(log_pitches) * bins_per_hz).astype(np.float32)
    bins, batches = np.arange(len(band_weights), dtype=np.float32), []
    for start in range(0, _COMB_PITCH_COUNT, BATCH_ROWS):
        spacings = pitch_bins[start : start + BATCH_ROWS]
        lower_harmonics = np.floor(bins / spacings) * spacings
        powers = _compute_hann_power(bins - lower_harmonics) * (lower_harmonics > 0)
        powers += _compute_hann_power(lower_harmonics + spacings - bins)
        batches.append(matmul(powers, band_filters)[:, : config.detail_bands])
    combs = np.concatenate(batches) * pitch_bins / _HANN_BANDWIDTH_BINS
    return np.multiply(config.power, np.log(combs + _COMB_FLOOR), dtype=np.float32)


def _compute_hann_power(distances: Float32) -> Float32:
    """Return a Hann window's power response at `distances` ≥ 0 bins from its peak of 1.

    The amplitude is sinc(x) / (1 − x²), which equals sinc(1 − x) / (x (1 + x)). Each form is used
    away from its pole.
    """
    arguments = np.minimum(distances, 1 - distances)
    return np.square(np.sinc(arguments) / ((1 - arguments) * (1 + distances)))
