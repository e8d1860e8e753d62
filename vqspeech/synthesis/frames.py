"""The per-frame parameters that the stages of synthesis exchange."""

from typing import Self

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Int32_1D, Int32_2D, Int64_1D
from vqspeech.dsp.bands import VOICING_BAND_COUNT
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.payload.enhancement import ENHANCEMENT_STREAM_COUNT

# The envelope and the pitch come before the enhancement layer's streams.
BASE_STREAM_COUNT = 2
STREAM_COUNT = BASE_STREAM_COUNT + ENHANCEMENT_STREAM_COUNT
# The post-filter's networks read each frame's pitch, voicing and stage counts.
SCALAR_FEATURE_COUNT = 1 + VOICING_BAND_COUNT + STREAM_COUNT


class FrameBuffer(Struct):
    """The fields of `DecodedParameters` with one row per frame, and two that synthesis adds.

    Attributes:
        band_voicing: [frames, `VOICING_BAND_COUNT`], the correlation at the pitch lag.
        start_phases: the fundamental's phase at the previous frame's centre, in 2⁻³² cycles.
    """

    log_spectra: Float32_2D
    log_pitch: Float32_1D
    levels: Int32_1D
    low_cuts: Int32_1D
    voicing_modes: Int32_1D
    stage_counts: Int32_2D
    stft_spectra: Float32_2D
    band_voicing: Float32_2D
    start_phases: Int64_1D

    @classmethod
    def allocate(cls, capacity: int, band_count: int, stft_band_count: int) -> Self:
        """Return `capacity` frames of zeros."""
        return cls(
            np.zeros((capacity, band_count), np.float32),
            np.zeros(capacity, np.float32),
            np.zeros(capacity, np.int32),
            np.zeros(capacity, np.int32),
            np.zeros(capacity, np.int32),
            np.zeros((capacity, STREAM_COUNT), np.int32),
            np.zeros((capacity, stft_band_count), np.float32),
            np.zeros((capacity, VOICING_BAND_COUNT), np.float32),
            np.zeros(capacity, np.int64),
        )

    def slice_frames(self, start: int, stop: int) -> Self:
        """Return a buffer that shares the memory of frames `start` to `stop`."""
        names = FrameBuffer.__annotations__
        return type(self)(*(getattr(self, name)[start:stop] for name in names))


@kernel
def copy_frames(
    destination: FrameBuffer, offset: int, source: FrameBuffer, start: int, count: int
) -> None:
    """Copy `count` frames from `start` in `source` to `offset` in `destination`, or within one."""
    stop = start + count
    copy_array(destination.log_spectra[offset:], source.log_spectra[start:stop])
    copy_array(destination.log_pitch[offset:], source.log_pitch[start:stop])
    copy_array(destination.levels[offset:], source.levels[start:stop])
    copy_array(destination.low_cuts[offset:], source.low_cuts[start:stop])
    copy_array(destination.voicing_modes[offset:], source.voicing_modes[start:stop])
    copy_array(destination.stage_counts[offset:], source.stage_counts[start:stop])
    copy_array(destination.stft_spectra[offset:], source.stft_spectra[start:stop])
    copy_array(destination.band_voicing[offset:], source.band_voicing[start:stop])
    copy_array(destination.start_phases[offset:], source.start_phases[start:stop])


@kernel
def write_scalar_features(frames: FrameBuffer, frame: int, features: Float32_1D) -> None:
    """Write the `SCALAR_FEATURE_COUNT` values of `frame` to the start of `features`."""
    features[0] = frames.log_pitch[frame]
    copy_array(features[1:], frames.band_voicing[frame])
    for stream in range(STREAM_COUNT):
        features[1 + VOICING_BAND_COUNT + stream] = frames.stage_counts[frame, stream]
