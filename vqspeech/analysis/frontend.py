"""The per-segment phase of the front end, and the functions that turn samples into `Features`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.analysis.envelope import (
    EnvelopeWorkspace,
    compute_envelopes,
    create_envelope_workspace,
)
from vqspeech.analysis.feature_buffer import FeatureBuffer, create_feature_buffer
from vqspeech.analysis.level import LevelWorkspace, create_level_workspace, track_level
from vqspeech.analysis.pitch import (
    PitchWorkspace,
    create_pitch_workspace,
    keep_pitch_states,
    track_pitch,
)
from vqspeech.analysis.prefilters import apply_prefilters, equalize_samples
from vqspeech.analysis.preprocessing import (
    SegmentSignal,
    create_preprocessor,
    create_segment_signal,
    extract_segment,
    push_samples,
    reset_preprocessor,
)
from vqspeech.analysis.tables import AnalysisTables, get_analysis_tables
from vqspeech.arrays import Float32, Float32_1D, Float32_2D, Float64
from vqspeech.audio import check_sample_rate, convert_to_mono, resample
from vqspeech.config import Config, ConfigSource, load_config
from vqspeech.dsp.parameters import EncoderFeatures, Features
from vqspeech.dsp.scales import LOG_PER_DB, level_to_db
from vqspeech.dsp.stft import convert_densities, measure_band_densities
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.fft import FftWorkspace, create_fft_workspace
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.utils.pools import borrow_workspace
from vqspeech.utils.threads import map_ordered

# These fields of `Features` have one value per frame.
SCALAR_FEATURE_NAMES = ("power_db", "levels", "pitch_hz", "voicing", "voiced", "low_cuts")


class AnalysisWorkspace(Struct):
    """One thread's buffers for `analyse_signal`, which keep the measurements of the last segment.

    Attributes:
        samples, pitch_band: the prefiltered signals. Each starts `look_back_samples` before the
            first frame that was measured.
        scratch: the intermediate signal of those filters.
        stft_fft, stft_densities: the filter bank's workspace and its result, if the config has one.
        skip_stft: whether to omit the STFT band spectrum, even if the features have rows for it.
        start, end, low_cut: those of the last segment's `SegmentSignal`.
    """

    samples: Float32_1D
    pitch_band: Float32_1D
    scratch: Float32_1D
    pitch: PitchWorkspace
    envelope: EnvelopeWorkspace
    level: LevelWorkspace
    stft_fft: FftWorkspace | None
    stft_densities: Float32_2D
    skip_stft: bool = False
    start: int = 0
    end: int = 0
    low_cut: int = 0


def create_analysis_workspace(
    config: Config, max_frames: int, *, band_voicing: bool = False, autocorrelations: bool = False
) -> AnalysisWorkspace:
    """Return a workspace for segments of up to `max_frames` frames.

    Each option makes `analyse_signal` fill the field of that name in `workspace.envelope`.
    """
    tables = get_analysis_tables(config)
    sample_count = max_frames * config.frame_samples + 2 * tables.look_back_samples
    lag_count, filter_bank = (config.order + 1) * autocorrelations, tables.filter_bank
    return AnalysisWorkspace(
        samples=np.zeros(sample_count, np.float32),
        pitch_band=np.zeros(sample_count, np.float32),
        scratch=np.zeros(sample_count, np.float32),
        pitch=create_pitch_workspace(max_frames),
        envelope=create_envelope_workspace(
            tables.envelope, max_frames, band_voicing=band_voicing, lag_count=lag_count
        ),
        level=create_level_workspace(max_frames // config.block_frames),
        stft_fft=create_fft_workspace(filter_bank.plan.size) if filter_bank else None,
        stft_densities=np.zeros((max_frames, config.detail_bands), np.float32),
    )


@kernel
def _keep_frames(workspace: AnalysisWorkspace, features: FeatureBuffer, start: int) -> int:
    """Move the measurements from row `start` on to the first rows, and return their count."""
    end = features.frame_count
    keep_pitch_states(workspace.pitch, end - 1, end - 1 - start)
    copy_array(workspace.envelope.densities, workspace.envelope.densities[start:end])
    copy_array(workspace.stft_densities, workspace.stft_densities[start:end])
    copy_array(features.power_db, features.power_db[start:end])
    copy_array(features.pitch_hz, features.pitch_hz[start:end])
    copy_array(features.voicing, features.voicing[start:end])
    copy_array(features.voiced, features.voiced[start:end])
    return end - start


@kernel
def _filter_signal(
    tables: AnalysisTables,
    workspace: AnalysisWorkspace,
    signal: SegmentSignal,
    start: int,
    end: int,
) -> None:
    """Prefilter positions `start` to `end` into `workspace`, with zeros where `signal` has none."""
    samples, pitch_band = workspace.samples[: end - start], workspace.pitch_band[: end - start]
    source = signal.samples[max(start - signal.offset, 0) : signal.length]
    first = max(signal.offset - start, 0)
    length, low_cut, scratch = len(source), signal.low_cut, workspace.scratch
    copy_array(samples[first:], source)
    fades_in = signal.needs_fade_in and start <= signal.offset
    equalize_samples(tables.prefilters, low_cut, fades_in, samples[first:], length, scratch)
    apply_prefilters(
        tables.prefilters, low_cut > 0, samples[first:], length, pitch_band[first:], scratch
    )
    for filtered in samples, pitch_band:
        clear_array(filtered[:first])
        clear_array(filtered[first + length :])


@kernel
def _convert_spectra(
    tables: AnalysisTables, densities: Float32_2D, features: FeatureBuffer, spectra: Float32_2D
) -> None:
    """Write `densities` to `spectra` in log units, relative to `features.levels`."""
    copy_array(spectra, densities[: features.frame_count])
    convert_densities(spectra, features.levels, features.frame_count, tables.floor_db, tables.power)


@kernel
def analyse_signal(
    tables: AnalysisTables,
    workspace: AnalysisWorkspace,
    signal: SegmentSignal,
    reuse_overlap: bool,
    features: FeatureBuffer,
) -> int:
    """Fill `features` for the segment in `signal`, in at least one block, and return the row count.

    Without `reuse_overlap`, the result depends only on `signal`. With it, the frames that the
    stream's previous segment shares with this one are not measured again. That segment must have
    been the last that was analysed with `workspace` and `features`.
    """
    hop, block_samples = tables.frame_samples, tables.frame_samples * tables.block_frames
    frame_count = max(-((signal.start - signal.end) // block_samples), 1) * tables.block_frames
    shift, first_frame = signal.start - workspace.start, 0
    is_continuation = workspace.end == signal.previous_end and workspace.low_cut == signal.low_cut
    is_overlapping = shift >= 0 and shift % hop == 0 and signal.start < workspace.end < signal.end
    if reuse_overlap and is_continuation and is_overlapping:
        first_frame = _keep_frames(workspace, features, shift // hop)
    workspace.start, workspace.end, workspace.low_cut = signal.start, signal.end, signal.low_cut
    features.frame_count = frame_count

    margin = tables.look_back_samples
    start, end = signal.start + first_frame * hop, signal.start + frame_count * hop
    _filter_signal(tables, workspace, signal, start - margin, end + margin)
    samples, centre = workspace.samples, margin + hop // 2
    pitch_band = workspace.pitch_band[: end - start + 2 * margin]
    track_pitch(workspace.pitch, pitch_band, tables.sample_rate, hop, centre, first_frame, features)
    compute_envelopes(tables.envelope, workspace.envelope, samples, centre, first_frame, features)
    track_level(workspace.level, features, tables.block_frames, block_samples / tables.sample_rate)
    _convert_spectra(tables, workspace.envelope.densities, features, features.log_spectra)
    for frame in range(frame_count):
        features.low_cuts[frame] = signal.low_cut

    bank, fft = tables.filter_bank, workspace.stft_fft
    needs_stft = len(features.stft_spectra) > 0 and not workspace.skip_stft
    if needs_stft and bank is not None and fft is not None:
        samples = samples[centre - len(bank.window) // 2 :]
        densities = workspace.stft_densities
        measure_band_densities(
            bank, fft, samples, frame_count - first_frame, densities[first_frame:]
        )
        _convert_spectra(tables, densities, features, features.stft_spectra)
    return frame_count


@dataclass(frozen=True, eq=False, repr=False)
class EditableFeatures(Features):
    """The result of `features`. A scalar in a per-frame field is broadcast to all frames.

    Attributes:
        original_autocorrelations: the autocorrelations that correspond to `log_spectra`. Both
            fields describe the envelope, and `synthesize` uses this copy to detect edits.
    """

    original_autocorrelations: Float64 | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if np.ndim(self.log_spectra) == 2:
            for name in SCALAR_FEATURE_NAMES:
                values = np.asarray(getattr(self, name))
                column = values if values.ndim else np.full(len(self.log_spectra), values)
                object.__setattr__(self, name, column)


def features(
    samples: ArrayLike,
    sample_rate: int,
    *,
    config: ConfigSource = "default",
    threads: int | None = None,
) -> Features:
    """Return each frame's autocorrelations, LPC, level and pitch, at the sample rate of `config`.

    `synthesize` turns the result back into samples. `vqspeech.study` edits it, and converts it to
    other representations.

    >>> frames = features(samples, 16000, config="classic")
    >>> frames.autocorrelations.shape, frames.lpc.shape  # (frames, 11) each
    """
    sample_rate = check_sample_rate(sample_rate)
    loaded_config = load_config(config, sample_rate)
    mono = resample(convert_to_mono(samples), sample_rate, loaded_config.sample_rate)
    analysis = analyse_recording(
        mono, loaded_config, threads, autocorrelations=True, keep_samples=True
    )
    return EditableFeatures(
        **{each.name: getattr(analysis, each.name) for each in fields(Features)},
        original_autocorrelations=np.array(analysis.autocorrelations),
    )


def compute_features(
    signal: SegmentSignal,
    config: Config,
    *,
    band_voicing: bool = False,
    autocorrelations: bool = False,
    stft_spectra: bool = False,
    keep_samples: bool = False,
) -> EncoderFeatures:
    """Return the features of the segment in `signal`, in at least one block.

    Each option fills in the optional field of the same name, and `keep_samples` fills in `samples`.
    """
    tables, hop = get_analysis_tables(config), config.frame_samples
    frame_count = max(config.count_blocks(signal.end - signal.start), 1) * config.block_frames
    buffer = create_feature_buffer(config, frame_count, stft_spectra=stft_spectra)
    workspace = create_analysis_workspace(
        config, frame_count, band_voicing=band_voicing, autocorrelations=autocorrelations
    )
    analyse_signal(tables, workspace, signal, False, buffer)
    if autocorrelations:
        floors_db = level_to_db(buffer.levels) - config.floor_db
        workspace.envelope.autocorrelations[:, 0] += np.exp(floors_db * LOG_PER_DB, dtype=float)
    frames = workspace.samples[tables.look_back_samples :][: frame_count * hop].reshape(-1, hop)
    return EncoderFeatures(
        config,
        log_spectra=buffer.log_spectra,
        **{name: getattr(buffer, name) for name in SCALAR_FEATURE_NAMES},
        autocorrelations=workspace.envelope.autocorrelations if autocorrelations else None,
        samples=frames if keep_samples else None,
        band_voicing=workspace.envelope.band_voicing if band_voicing else None,
        stft_spectra=buffer.stft_spectra if stft_spectra else None,
    )


def preprocess_segment(
    samples: Float32, start: int, end: int, config: Config, *, equalize: bool
) -> SegmentSignal:
    """Return the preprocessed `samples[start:end]`, independently of the other segments.

    With `equalize`, a channel low shelf is detected. A short segment has more look-back, for that
    and for the estimate of the hum.
    """
    tables = get_analysis_tables(config)
    look_back = max(tables.look_back_samples, tables.warm_up_samples - (end - start))
    origin, look_ahead = max(start - look_back, 0), tables.look_ahead_samples
    signal = create_segment_signal(config, end - start)
    capacity = max(end - start, config.segment_blocks * config.block_samples) + look_ahead
    with borrow_workspace(create_preprocessor, config, capacity) as state:
        state.denoise, state.equalize = False, equalize
        reset_preprocessor(tables, state, origin)
        push_samples(state, np.ascontiguousarray(samples[origin : end + look_ahead], np.float32))
        extract_segment(tables, state, start, end, look_ahead, end, signal)
    return signal


def analyse_segment(
    samples: Float32,
    start: int,
    sample_count: int,
    config: Config,
    *,
    equalize: bool = False,
    **options: bool,
) -> EncoderFeatures:
    """Return the features of `samples[start : start + sample_count]`, without denoising.

    With `equalize`, a channel low shelf is detected and inverted. `options` are those of
    `compute_features`.
    """
    signal = preprocess_segment(samples, start, start + sample_count, config, equalize=equalize)
    return compute_features(signal, config, **options)


def analyse_recording(
    samples: Float32, config: Config, threads: int | None = None, **options: bool
) -> EncoderFeatures:
    """Return the features of mono `samples` at `config.sample_rate`, without denoising.

    Segments are analysed independently. `options` are those of `analyse_segment`.
    """
    segment_samples = config.segment_blocks * config.block_samples

    def analyse_from(start: int) -> EncoderFeatures:
        sample_count = min(segment_samples, len(samples) - start)
        return analyse_segment(samples, start, sample_count, config, **options)

    starts = range(0, max(len(samples), 1), segment_samples)
    segments = list(map_ordered(analyse_from, starts, threads))
    return EncoderFeatures.join(segments) if len(samples) else segments[0][:0]


def extract_active_frames(chunks: Iterable[Float32], config: Config) -> Float32:
    """Return the normalized warped autocorrelations [frames, order + 1] of the speech frames.

    A frame counts as speech if it is within `config.gate_db` of the highest level in any of
    `chunks`. The local level is not enough, because in a long pause it drops to the noise.
    """
    candidates, max_level_db = [], -np.inf
    for chunk in chunks:
        analysis = analyse_segment(chunk, 0, len(chunk), config)
        active = analysis.active
        frames = analysis.normalized_warped_autocorrelations[active].astype(np.float32)
        candidates.append((frames, analysis.power_db[active]))
        max_level_db = max(max_level_db, analysis.level_db.max())
    threshold_db = max_level_db - config.gate_db
    return np.concatenate([frames[power_db > threshold_db] for frames, power_db in candidates])
