"""The power of a log spectrum that is relative to a level, and changes of its gain.

A log spectrum is `config.power` × log(1 + density / floor), with the floor `config.floor_db` below
the level.
"""

import math

import numpy as np

from vqspeech.arrays import Float32_1D, Float64_1D
from vqspeech.config import Config
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.scales import LEVEL_STEP_DB, LOG_PER_DB
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import clear_array

_POWER_EPSILON = 1e-10


class SpectrumScale(Struct):
    """The units of a config's log spectra. `width_fractions` is that of its `BandGrid`."""

    width_fractions: Float64_1D
    power: float
    floor_db: float


def build_spectrum_scale(config: Config) -> SpectrumScale:
    """Return the units of the spectral envelopes of `config`."""
    return SpectrumScale(get_band_grid(config).width_fractions, config.power, config.floor_db)


@inline
def _compute_density_ratio(log_value: np.float32, power: float) -> float:
    return max(math.exp(log_value / power) - 1, 0.0)


@kernel
def apply_spectral_gain(log_spectrum: Float32_1D, gain_db: float, power: float) -> None:
    """Scale the density above the floor of `log_spectrum` by `gain_db`, in place."""
    if gain_db != 0:
        gain = math.exp(LOG_PER_DB * gain_db)
        for band in range(len(log_spectrum)):
            density_ratio = gain * _compute_density_ratio(log_spectrum[band], power)
            log_spectrum[band] = power * math.log(1 + density_ratio)


@kernel
def convert_to_level(
    log_spectrum: Float32_1D, from_level: int, to_level: int, power: float
) -> None:
    """Make `log_spectrum` relative to `to_level` at the same absolute power. Level 0 is silence."""
    if from_level > 0:
        apply_spectral_gain(log_spectrum, LEVEL_STEP_DB * (from_level - to_level), power)
    else:
        clear_array(log_spectrum)


@kernel
def compute_relative_power_db(scale: SpectrumScale, log_spectrum: Float32_1D) -> float:
    """Return the power of one frame's `log_spectrum` [bands], in dB relative to its level."""
    total = _POWER_EPSILON
    for band, width in enumerate(scale.width_fractions):
        total += width * _compute_density_ratio(log_spectrum[band], scale.power)
    return math.log(total) / LOG_PER_DB - scale.floor_db
