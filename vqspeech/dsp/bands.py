"""The warped frequency grids on which spectra are sampled."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from vqspeech.arrays import Float64
from vqspeech.config import Config, ModelConfig

# Voicing is measured and predicted in this many wide bands.
VOICING_BAND_COUNT = 4
_VOICING_WARP = 0.35
# The longest analysis window covers three periods of the lowest pitch.
_MAX_WINDOW_MS = 60


@dataclass(frozen=True, eq=False, repr=False)
class BandGrid:
    """Bands of equal width in warped frequency. `edges` and `centres` are in cycles per sample."""

    edges: Float64
    centres: Float64

    @property
    def count(self) -> int:
        return len(self.centres)

    @property
    def width_fractions(self) -> Float64:
        """Each bandwidth as a fraction of the spectrum: power = density · width_fractions."""
        return 2 * np.diff(self.edges)


@lru_cache(maxsize=32)
def create_warped_bands(count: int, warp: float) -> BandGrid:
    """Return `count` bands up to the Nyquist frequency, warped by a first-order all-pass filter."""
    angles = np.linspace(0, np.pi, 2 * count + 1)
    angles = angles - 2 * np.arctan2(warp * np.sin(angles), 1 + warp * np.cos(angles))
    return BandGrid(edges=angles[::2] / (2 * np.pi), centres=angles[1::2] / (2 * np.pi))


def get_band_grid(config: Config) -> BandGrid:
    """Return the grid of `config`. If `config.bands` is 0, it gives exact autocorrelations."""
    window_length = round(config.sample_rate * (config.window_ms or _MAX_WINDOW_MS) / 1000)
    exact_band_count = 1 << ((window_length + config.order) // 2).bit_length()
    return create_warped_bands(config.bands or exact_band_count, config.warp)


def get_voicing_bands() -> BandGrid:
    """Return the grid on which voicing is measured."""
    return create_warped_bands(VOICING_BAND_COUNT, _VOICING_WARP)


def compute_cosine_basis(band_count: int, order: int) -> Float64:
    """Return cos(kω) as [bands, order + 1]: autocorrelations = spectrum @ basis / band_count."""
    angles = np.pi * (np.arange(band_count) + 0.5) / band_count
    return np.cos(np.outer(angles, np.arange(order + 1)))


def compute_interpolation_matrix(source: Float64, target: Float64) -> Float64:
    """Return the [source, target] matrix that interpolates linearly between two frequency grids."""
    return np.array([np.interp(target, source, impulse) for impulse in np.eye(len(source))])


def compute_preemphasis_response(config: ModelConfig, frequencies: Float64) -> Float64:
    """Return the pre-emphasis filter's power response at `frequencies` in cycles per sample."""
    return np.abs(1 - config.preemphasis * np.exp(2j * np.pi * frequencies)) ** 2
