"""Mel filters with librosa's default conventions. librosa itself takes seconds to load."""

import math

import numpy as np

from vqspeech.arrays import Float32

# Slaney's mel scale is linear up to this frequency, and logarithmic above it.
_CORNER_HZ, _CORNER_MEL = 1000.0, 15.0
_LOG_RATIO_PER_MEL = math.log(6.4) / 27


def create_mel_filters(sample_rate: int, fft_size: int, band_count: int) -> Float32:
    """Return triangular filters [bins, bands] of unit area, from 0 Hz to the Nyquist frequency."""
    max_mel = _CORNER_MEL + math.log(sample_rate / 2 / _CORNER_HZ) / _LOG_RATIO_PER_MEL
    mels = np.linspace(0, max_mel, band_count + 2)
    ratios = np.exp((mels - _CORNER_MEL) * _LOG_RATIO_PER_MEL)
    edges_hz = _CORNER_HZ * np.where(mels < _CORNER_MEL, mels / _CORNER_MEL, ratios)
    lower, centre, upper = edges_hz[:-2], edges_hz[1:-1], edges_hz[2:]
    bin_hz = np.fft.rfftfreq(fft_size, 1 / sample_rate)[:, None]
    heights = np.minimum((bin_hz - lower) / (centre - lower), (upper - bin_hz) / (upper - centre))
    return (np.maximum(heights, 0) * 2 / (upper - lower)).astype(np.float32)
