"""The features of one segment, in the form in which the analysis and the quantizers share them."""

import numpy as np

from vqspeech.arrays import Bool_1D, Float32_1D, Float32_2D, Int32_1D
from vqspeech.config import Config
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.parameters import Features
from vqspeech.kernels import Struct


class FeatureBuffer(Struct):
    """The fields of `EncoderFeatures` that the quantizers read, with one row per frame.

    Rows 0 to `frame_count` are valid, and make up complete blocks. `stft_spectra` has no rows if
    the STFT band spectrum is not needed.
    """

    log_spectra: Float32_2D
    stft_spectra: Float32_2D
    power_db: Float32_1D
    levels: Int32_1D
    pitch_hz: Float32_1D
    voicing: Float32_1D
    voiced: Bool_1D
    low_cuts: Int32_1D
    frame_count: int = 0


def create_feature_buffer(config: Config, max_frames: int, *, stft_spectra: bool) -> FeatureBuffer:
    """Return an empty buffer for up to `max_frames` frames."""
    return FeatureBuffer(
        log_spectra=np.zeros((max_frames, get_band_grid(config).count), np.float32),
        stft_spectra=np.zeros((max_frames * stft_spectra, config.detail_bands), np.float32),
        power_db=np.zeros(max_frames, np.float32),
        levels=np.zeros(max_frames, np.int32),
        pitch_hz=np.zeros(max_frames, np.float32),
        voicing=np.zeros(max_frames, np.float32),
        voiced=np.zeros(max_frames, bool),
        low_cuts=np.zeros(max_frames, np.int32),
    )


def convert_to_feature_buffer(features: Features) -> FeatureBuffer:
    """Return `features` as a buffer, which shares each array that has the right type and layout."""
    if (stft_spectra := getattr(features, "stft_spectra", None)) is None:
        stft_spectra = np.zeros((0, features.config.detail_bands))
    return FeatureBuffer(
        log_spectra=np.ascontiguousarray(features.log_spectra, np.float32),
        stft_spectra=np.ascontiguousarray(stft_spectra, np.float32),
        power_db=np.ascontiguousarray(features.power_db, np.float32),
        levels=np.ascontiguousarray(features.levels, np.int32),
        pitch_hz=np.ascontiguousarray(features.pitch_hz, np.float32),
        voicing=np.ascontiguousarray(features.voicing, np.float32),
        voiced=np.ascontiguousarray(features.voiced, bool),
        low_cuts=np.ascontiguousarray(features.low_cuts, np.int32),
        frame_count=len(features),
    )
