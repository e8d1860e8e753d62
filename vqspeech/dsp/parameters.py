"""The per-frame and per-block parameters that analysis, quantization and synthesis exchange."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, Self

import numpy as np

from vqspeech.arrays import Array, Float32, Float32_2D, Float64, Int32, Int32_1D, Int32_2D
from vqspeech.config import Config
from vqspeech.dsp.bands import compute_cosine_basis, get_band_grid
from vqspeech.dsp.scales import LOG_PER_DB, level_to_db
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.mce.lpc import levinson, reflections_to_lpc
from vqspeech.utils.fork_safety import cached_property

# The envelope and the pitch, and the low and the high band of the enhancement layer.
BASE_STREAM_COUNT, ENHANCEMENT_STREAM_COUNT = 2, 2
# Processing in batches bounds the temporary arrays of a long recording.
_BATCH_FRAMES = 4096


class RowArrays:
    """A base for dataclasses whose array fields are indexed and concatenated along axis 0.

    Fields that are not arrays are copied unchanged.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __len__(self) -> int:
        for value in vars(self).values():
            if isinstance(value, np.ndarray):
                return len(value)
        return 0

    def __getitem__(self, rows: slice | Array) -> Self:
        return self._replace_arrays({name: array[rows] for name, array in self._get_arrays()})

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Return the concatenation of `parts`, with the non-array fields of the first."""
        names = (name for name, _ in parts[0]._get_arrays())
        arrays = {name: np.concatenate([vars(part)[name] for part in parts]) for name in names}
        return parts[0]._replace_arrays(arrays)

    def pad_to_multiple(self, row_count: int) -> Self:
        """Return these rows, with the last repeated up to a multiple of `row_count`."""
        padded_count = -(-len(self) // row_count) * row_count
        return self[np.minimum(np.arange(padded_count), len(self) - 1)]

    def _get_arrays(self) -> list[tuple[str, Array]]:
        values = vars(self)
        names = self.__dataclass_fields__
        return [(name, values[name]) for name in names if isinstance(values[name], np.ndarray)]

    def _replace_arrays(self, arrays: dict[str, Array]) -> Self:
        """Return a copy with `arrays` replaced. `dataclasses.replace` is too slow for live use."""
        values, copy = vars(self), object.__new__(type(self))
        vars(copy).update({name: values[name] for name in self.__dataclass_fields__}, **arrays)
        return copy


@dataclass(frozen=True, eq=False)
class Features(RowArrays):
    """The analysis of a recording, with one row per frame. Frame t is centred on t + ½ frames.

    Attributes:
        config: the settings of the analysis.
        log_spectra: the spectral envelope [frames, bands], as `config.power` × log(1 + density /
            floor), so that silence is 0.
        power_db: the frame's power after pre-emphasis, in dBFS.
        levels: the speech level as an index in 3 dB steps. `level_db` gives it in dBFS.
        pitch_hz: the fundamental frequency where `voiced` is true, and 160 Hz elsewhere.
        voicing: the normalized correlation at the pitch lag, from 0 to 1.
        voiced: the voicing decision, as booleans.
        low_cuts: the index of the channel low shelf that was inverted, or 0. Only encoding and
            training invert one.
        autocorrelations: r[0..order] of the windowed signal after pre-emphasis, with the floor
            added to r[0]. `vqspeech.features` computes them; the encoder does not.
        samples: the signal [frames, frame length] after preprocessing and pre-emphasis.
            `vqspeech.features` keeps it; the encoder does not.
    """

    config: Config
    log_spectra: Float32
    power_db: Float32
    levels: Int32
    pitch_hz: Float32
    voicing: Float32
    voiced: Array
    low_cuts: Int32
    autocorrelations: Float64 | None = None
    samples: Float32 | None = None

    def split_segments(self) -> Iterator[Self]:
        """Yield the segments of `config.segment_blocks` blocks, which were analysed separately."""
        frame_count = self.config.segment_blocks * self.config.block_frames
        return (self[start : start + frame_count] for start in range(0, len(self), frame_count))

    @property
    def level_db(self) -> Float32:
        """The speech level of each frame, in dBFS."""
        return level_to_db(self.levels)

    @property
    def active(self) -> Array:
        """A mask of the frames whose power is within `config.gate_db` of the speech level."""
        return (self.power_db > self.level_db - self.config.gate_db) & (self.levels > 0)

    @cached_property
    def normalized_autocorrelations(self) -> Float64:
        """The `autocorrelations` divided by each frame's LPC residual energy, to remove gain."""
        assert self.autocorrelations is not None
        return _normalize_gain(self.autocorrelations)

    @cached_property
    def lpc(self) -> Float64:
        """The coefficients [frames, order + 1] of each frame's inverse filter A, with a[0] = 1."""
        assert self.autocorrelations is not None
        return reflections_to_lpc(levinson(self.autocorrelations)[0])

    @cached_property
    def warped_autocorrelations(self) -> Float64:
        """The r[0..order] of the spectrum after `config.warp` and `config.power` are applied.

        The codec quantizes these. Their LPC filter does not model the signal itself.
        """
        config, band_count = self.config, self.log_spectra.shape[1]
        log_floors = (self.level_db - config.floor_db).astype(np.float64) * LOG_PER_DB
        basis = compute_cosine_basis(band_count, config.order) / band_count
        autocorrelations = np.empty((len(self), config.order + 1))
        for start in range(0, len(self), _BATCH_FRAMES):
            batch = slice(start, start + _BATCH_FRAMES)
            spectra = np.exp(self.log_spectra[batch] + config.power * log_floors[batch, None])
            autocorrelations[batch] = np.einsum("nb,kb->nk", spectra, np.ascontiguousarray(basis.T))
        return autocorrelations

    @cached_property
    def normalized_warped_autocorrelations(self) -> Float64:
        """The `warped_autocorrelations` divided by each frame's LPC residual energy."""
        return _normalize_gain(self.warped_autocorrelations)


@dataclass(frozen=True, eq=False, repr=False)
class EncoderFeatures(Features):
    """`Features` with the optional measurements that only encoding and training use.

    Attributes:
        band_voicing: `voicing` in each voicing band, the parameter enhancer's training target.
        stft_spectra: the STFT band spectrum in the units of `log_spectra`, which the enhancement
            layer codes.
    """

    band_voicing: Float32 | None = None
    stft_spectra: Float32 | None = None


class VoicingMode(IntEnum):
    """A block's coded voicing mode. With `NONE`, the parameter enhancer predicts the voicing."""

    NONE = 0
    VOICED = 1
    WHISPERED = 2
    BACKGROUND = 3


@dataclass(frozen=True, eq=False, repr=False)
class DecodedParameters(RowArrays):
    """The parameters decoded from a payload, with one row per block.

    Attributes:
        log_spectra: the envelope [blocks, frames × bands], in the units of `Features.log_spectra`.
        log_pitch: log(pitch / `NEUTRAL_PITCH_HZ`), as [blocks, frames].
        levels: the speech level index.
        low_cuts: the index of the channel low shelf to apply, or 0 for none.
        stage_counts: the number of coded stages [blocks, streams] for the envelope, the pitch and
            any enhancement streams.
        voicing_modes: each block's `VoicingMode`.
        stft_spectra: the STFT band spectrum [blocks, frames × `config.detail_bands`], if the
            model has an enhancement layer.
    """

    log_spectra: Float32
    log_pitch: Float32
    levels: Int32
    low_cuts: Int32
    stage_counts: Int32
    voicing_modes: Int32
    stft_spectra: Float32 | None = None


class BlockBuffer(Struct):
    """The fields of `DecodedParameters` for kernels, with room for `len(levels)` blocks.

    Without an enhancement layer, `stft_spectra` has no columns.
    """

    log_spectra: Float32_2D
    log_pitch: Float32_2D
    levels: Int32_1D
    low_cuts: Int32_1D
    stage_counts: Int32_2D
    voicing_modes: Int32_1D
    stft_spectra: Float32_2D

    @classmethod
    def allocate(cls, config: Config, capacity: int) -> Self:
        """Return a zeroed buffer for `capacity` blocks of a codebook with `config`."""
        frame_count = config.block_frames
        stream_count = BASE_STREAM_COUNT + ENHANCEMENT_STREAM_COUNT * bool(config.detail_bands)
        return cls(
            np.zeros((capacity, frame_count * get_band_grid(config).count), np.float32),
            np.zeros((capacity, frame_count), np.float32),
            np.zeros(capacity, np.int32),
            np.zeros(capacity, np.int32),
            np.zeros((capacity, stream_count), np.int32),
            np.zeros(capacity, np.int32),
            np.zeros((capacity, frame_count * config.detail_bands), np.float32),
        )

    @classmethod
    def from_parameters(cls, parameters: DecodedParameters) -> Self:
        """Return a buffer that shares the contiguous arrays of `parameters`, and copies others."""
        stft_spectra = parameters.stft_spectra
        if stft_spectra is None:
            stft_spectra = np.zeros((len(parameters), 0), np.float32)
        return cls(
            np.ascontiguousarray(parameters.log_spectra, np.float32),
            np.ascontiguousarray(parameters.log_pitch, np.float32),
            np.ascontiguousarray(parameters.levels, np.int32),
            np.ascontiguousarray(parameters.low_cuts, np.int32),
            np.ascontiguousarray(parameters.stage_counts, np.int32),
            np.ascontiguousarray(parameters.voicing_modes, np.int32),
            np.ascontiguousarray(stft_spectra, np.float32),
        )

    def to_parameters(self, start: int = 0, end: int | None = None) -> DecodedParameters:
        """Return views of the blocks from `start` to `end`."""
        return DecodedParameters(
            self.log_spectra[start:end],
            self.log_pitch[start:end],
            self.levels[start:end],
            self.low_cuts[start:end],
            self.stage_counts[start:end],
            self.voicing_modes[start:end],
            self.stft_spectra[start:end] if self.stft_spectra.shape[1] else None,
        )


@kernel
def copy_blocks(
    destination: BlockBuffer,
    destination_start: int,
    source: BlockBuffer,
    source_start: int,
    count: int,
) -> None:
    """Copy `count` blocks between buffers of equal widths. The two ranges may overlap."""
    offset, start, end = destination_start, source_start, source_start + count
    copy_array(destination.log_spectra[offset:], source.log_spectra[start:end])
    copy_array(destination.log_pitch[offset:], source.log_pitch[start:end])
    copy_array(destination.levels[offset:], source.levels[start:end])
    copy_array(destination.low_cuts[offset:], source.low_cuts[start:end])
    copy_array(destination.stage_counts[offset:], source.stage_counts[start:end])
    copy_array(destination.voicing_modes[offset:], source.voicing_modes[start:end])
    copy_array(destination.stft_spectra[offset:], source.stft_spectra[start:end])


def _normalize_gain(autocorrelations: Float64) -> Float64:
    return autocorrelations / levinson(autocorrelations)[1][:, None]
