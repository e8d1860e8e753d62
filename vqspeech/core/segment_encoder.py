"""The encoder's tables, and the two phases that turn samples into payloads.

The first phase is sequential: a `Segmenter` preprocesses the input and splits it into
`SegmentInput`s. The second phase analyses and quantizes one input. It can run on any thread that
has a `SegmentWorkspace`, and more than once.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer, create_feature_buffer
from vqspeech.analysis.frontend import AnalysisWorkspace, analyse_signal, create_analysis_workspace
from vqspeech.analysis.preprocessing import (
    Preprocessor,
    SegmentSignal,
    create_preprocessor,
    create_segment_signal,
    extract_segment,
    push_samples,
    reset_preprocessor,
)
from vqspeech.analysis.tables import AnalysisTables, get_analysis_tables, prepare_analysis_tables
from vqspeech.arrays import Float32_1D, UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.core.budget import should_keep_noise
from vqspeech.core.layout import (
    Framing,
    LayoutTables,
    SegmentLayout,
    build_layout_tables,
    count_blocks,
    find_segment_end,
)
from vqspeech.core.waveform_encoder import (
    WaveformEncoderWorkspace,
    append_waveform_layer,
    create_waveform_workspace,
)
from vqspeech.kernels import Struct, kernel
from vqspeech.payload.tables import PayloadTables, prepare_payload_tables
from vqspeech.quantization.segment import allows_enhancement, encode_segment
from vqspeech.quantization.tables import (
    QuantizerTables,
    QuantizerWorkspace,
    create_quantizer_workspace,
    prepare_quantizer_tables,
)
from vqspeech.waveform.tables import WaveformTables, prepare_waveform_tables

# A last segment shorter than this fraction of the previous one has too few bytes for redundancy.
_MIN_REDUNDANCY_LENGTH_RATIO = 0.5
_UNLIMITED_SAMPLES = 1 << 62


class Denoising(IntEnum):
    """Whether noise is removed. `AUTOMATIC` removes it unless `should_keep_noise` is true."""

    OFF = 0
    ON = 1
    AUTOMATIC = 2


class SampleRange(NamedTuple):
    """A segment's half-open range of sample positions, and whether it ends the recording."""

    start: int
    end: int
    is_last: bool

    @property
    def sample_count(self) -> int:
        return self.end - self.start


class EncoderTables(Struct):
    """The constant data of one codebook's encoder, which threads share."""

    identity: UInt8_1D
    block_frames: int
    layout: LayoutTables
    analysis: AnalysisTables
    payload: PayloadTables
    quantizer: QuantizerTables
    waveform: WaveformTables | None


class Segmenter(Struct):
    """The state of the sequential phase.

    Attributes:
        denoising: a `Denoising`, which takes effect at `reset_segmenter`.
        look_ahead_samples: the input after a segment that its analysis waits for.
        next_start: the position of the next segment.
        has_ended: whether the preprocessor has received the whole recording.
        is_finished: whether the last segment has been extracted.
    """

    layout: SegmentLayout
    preprocessor: Preprocessor
    denoising: int = Denoising.AUTOMATIC
    look_ahead_samples: int = 0
    next_start: int = 0
    has_ended: bool = False
    is_finished: bool = False


class SegmentInput(Struct):
    """The segment from `start` to `end`. Its `signal` starts `overlap_blocks` earlier."""

    signal: SegmentSignal
    start: int = 0
    end: int = 0
    is_last: bool = False
    overlap_blocks: int = 0

    @property
    def sample_range(self) -> SampleRange:
        return SampleRange(self.start, self.end, self.is_last)


class SegmentWorkspace(Struct):
    """One thread's memory for the second phase. `importance` has an element per frame."""

    analysis: AnalysisWorkspace
    features: FeatureBuffer
    importance: Float32_1D
    quantizer: QuantizerWorkspace
    waveform: WaveformEncoderWorkspace | None


def build_encoder_tables(codebook: Codebook) -> EncoderTables:
    """Return the prepared tables of `codebook`."""
    return EncoderTables(
        np.frombuffer(codebook.identity, np.uint8),
        codebook.config.block_frames,
        build_layout_tables(codebook),
        get_analysis_tables(codebook.config),
        codebook.payload_model.tables,
        codebook.quantizer.tables,
        codebook.waveform_tables,
    )


@kernel
def prepare_encoder_tables(tables: EncoderTables) -> None:
    """Fill the derived arrays of `tables`, which a model file does not store."""
    prepare_analysis_tables(tables.analysis)
    prepare_payload_tables(tables.payload)
    prepare_quantizer_tables(tables.quantizer, tables.payload)
    if tables.waveform is not None:
        prepare_waveform_tables(tables.waveform)


def create_segmenter(codebook: Codebook, max_blocks: int) -> Segmenter:
    """Return a segmenter for segments of up to `max_blocks`, with their overlap or tail."""
    config = codebook.config
    max_samples = max_blocks * config.block_samples + get_analysis_tables(config).look_ahead_samples
    return Segmenter(SegmentLayout(), create_preprocessor(config, max_samples))


def create_segment_input(codebook: Codebook, max_blocks: int) -> SegmentInput:
    """Return an input for a segment of up to `max_blocks`, including its overlap."""
    config = codebook.config
    return SegmentInput(create_segment_signal(config, max_blocks * config.block_samples))


def create_segment_workspace(codebook: Codebook, max_blocks: int) -> SegmentWorkspace:
    """Return a workspace for segments of up to `max_blocks`, including their overlap."""
    config = codebook.config
    max_frames = max_blocks * config.block_frames
    has_stft_spectra = codebook.quantizer.analysis_options.get("stft_spectra", False)
    return SegmentWorkspace(
        create_analysis_workspace(config, max_frames),
        create_feature_buffer(config, max_frames, stft_spectra=has_stft_spectra),
        np.zeros(max_frames, np.float32),
        create_quantizer_workspace(codebook.quantizer, max_blocks),
        create_waveform_workspace(codebook, max_blocks),
    )


@kernel
def reset_segmenter(tables: EncoderTables, segmenter: Segmenter, quality: float) -> None:
    """Start a new recording with `segmenter.layout`, at the constant `quality` unless it is 0."""
    denoise = segmenter.denoising == Denoising.ON
    if segmenter.denoising == Denoising.AUTOMATIC:
        denoise = not should_keep_noise(tables.layout, segmenter.layout, quality)
    segmenter.preprocessor.denoise = denoise
    reset_preprocessor(tables.analysis, segmenter.preprocessor, 0)
    segmenter.look_ahead_samples = tables.analysis.look_ahead_samples
    segmenter.next_start, segmenter.has_ended, segmenter.is_finished = 0, False, False


@kernel
def count_missing_samples(tables: EncoderTables, segmenter: Segmenter) -> int:
    """Return the input that the next segment still needs, unless the recording ends sooner."""
    layout = segmenter.layout
    end = find_segment_end(tables.layout, layout, segmenter.next_start, _UNLIMITED_SAMPLES)
    margin = max(segmenter.look_ahead_samples, layout.tail_samples)
    return max(end + margin - segmenter.preprocessor.input_count, 0)


@kernel
def has_complete_segment(tables: EncoderTables, segmenter: Segmenter) -> bool:
    """Return whether the input so far completes the next segment and its look-ahead."""
    if not segmenter.has_ended:
        return count_missing_samples(tables, segmenter) == 0
    # An empty recording has one empty record or packet, but no frame.
    if segmenter.layout.framing == Framing.BARE_FRAME and not segmenter.preprocessor.input_count:
        return False
    return not segmenter.is_finished


@kernel
def extract_segment_input(
    tables: EncoderTables, segmenter: Segmenter, segment: SegmentInput
) -> None:
    """Move the next segment, which must be complete, from `segmenter` to `segment`."""
    layout, sample_count = segmenter.layout, segmenter.preprocessor.input_count
    start = segmenter.next_start
    signal_end = end = find_segment_end(tables.layout, layout, start, sample_count)
    overlap = min(layout.overlap_samples, start)
    if layout.framing == Framing.BARE_FRAME:
        signal_end = start + layout.segment_samples
    elif end - start < _MIN_REDUNDANCY_LENGTH_RATIO * overlap:
        overlap = 0
    extract_segment(
        tables.analysis,
        segmenter.preprocessor,
        start - overlap,
        signal_end,
        segmenter.look_ahead_samples,
        max(end - layout.overlap_samples, 0),
        segment.signal,
    )
    segment.start, segment.end, segment.is_last = start, end, end == sample_count
    segment.overlap_blocks = count_blocks(tables.layout, overlap)
    segmenter.next_start, segmenter.is_finished = end, segment.is_last


@kernel
def extract_from_recording(
    tables: EncoderTables, segmenter: Segmenter, samples: Float32_1D, segment: SegmentInput
) -> None:
    """Extract the next segment of the complete recording `samples`."""
    preprocessor = segmenter.preprocessor
    push_samples(preprocessor, samples[preprocessor.input_count :])
    segmenter.has_ended = preprocessor.input_count == len(samples)
    extract_segment_input(tables, segmenter, segment)


@kernel
def _set_importance(importance: Float32_1D, redundant_frames: int, weight: float) -> None:
    """Give the first `redundant_frames` the relative `weight`, with a mean of 1 over all frames."""
    scale = len(importance) / (len(importance) + (weight - 1) * redundant_frames)
    for frame in range(len(importance)):
        importance[frame] = scale * weight if frame < redundant_frames else scale


@kernel
def _encode_layers(
    tables: EncoderTables,
    workspace: SegmentWorkspace,
    segment: SegmentInput,
    use_waveform: bool,
    quality: float,
    importance: Float32_1D,
    payload: UInt8_1D,
) -> int:
    """Code the analysed `segment`, and return its size, which is negative if nothing fits."""
    features, quantizer = workspace.features, workspace.quantizer
    size = encode_segment(
        tables.quantizer,
        tables.payload,
        quantizer,
        features,
        0,
        features.frame_count,
        use_waveform,
        quality,
        importance,
        payload,
    )
    if tables.waveform is None or workspace.waveform is None or not quantizer.symbols.has_waveform:
        return size
    return append_waveform_layer(
        tables.waveform,
        tables.payload,
        workspace.waveform,
        quantizer,
        segment.signal,
        segment.overlap_blocks,
        quality != 0,
        payload,
    )


@kernel
def encode_payload(
    tables: EncoderTables,
    workspace: SegmentWorkspace,
    segment: SegmentInput,
    quality: float,
    redundancy_weight: float,
    payload: UInt8_1D,
) -> int:
    """Encode `segment` in at most `len(payload)` bytes, and return the size.

    A `quality` of 0 uses the whole budget. Distortion in the overlap has `redundancy_weight`,
    relative to 1 in the segment itself. If that weight is positive, consecutive segments must be
    encoded in order with one `workspace`, which keeps the analysis of the overlap. The overlap
    never has a waveform layer.
    """
    if segment.end == segment.start:
        return 0
    features, reuse_overlap = workspace.features, redundancy_weight > 0
    signal = segment.signal
    frame_count = count_blocks(tables.layout, signal.end - signal.start) * tables.block_frames
    # The next segment, which reuses the analysis of the overlap, may have a larger budget.
    needs_stft = reuse_overlap or allows_enhancement(tables.quantizer, frame_count, len(payload))
    workspace.analysis.skip_stft = not needs_stft
    analyse_signal(tables.analysis, workspace.analysis, signal, reuse_overlap, features)
    importance = workspace.importance[: frame_count if segment.overlap_blocks else 0]
    if segment.overlap_blocks:
        # The redundant blocks come first in the payload, and so also prime the predictor.
        _set_importance(importance, segment.overlap_blocks * tables.block_frames, redundancy_weight)
    use_waveform = tables.layout.has_waveform_layer
    size = _encode_layers(tables, workspace, segment, use_waveform, quality, importance, payload)
    if size < 0 and workspace.quantizer.symbols.has_waveform:
        size = _encode_layers(tables, workspace, segment, False, quality, importance, payload)
    # If no speech fits, the payload is silence, which has zero bytes.
    return max(size, 0)
