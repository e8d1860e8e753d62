"""Short-time Fourier transforms: an invertible one, and a filter bank that resolves harmonics.

Data augmentation uses the invertible transform, whose windows overlap by half.

The filter bank gives the *STFT band spectrum*, which the enhancement layer codes and the
post-filter measures. It has the log units of the spectral envelope, but its bands are narrow enough
to show the harmonics that the envelope smooths out.
"""

import math
from functools import lru_cache

import numpy as np

from vqspeech.arrays import Array, Float32, Float32_1D, Float32_2D, Float64, Int32, Int32_1D
from vqspeech.config import ModelConfig
from vqspeech.dsp.bands import create_warped_bands
from vqspeech.dsp.scales import LEVEL_STEP_DB, LOG_PER_DB, LOWEST_LEVEL_DB, level_to_db
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.fft import (
    FftPlan,
    FftWorkspace,
    compute_lane_powers,
    get_fft_plan,
    transform_frames,
)
from vqspeech.kernels.lanes import (
    BandedMatrix,
    copy_lanes_to_rows,
    multiply_banded,
    pack_banded_matrix,
)
from vqspeech.kernels.simd import LANES, load_partial, log, store_partial

# The invertible transform's window is two hops long.
HOP_SECONDS = 0.016
# A Hann window of this many frames resolves the harmonics of a male voice, and is still short
# enough to track a consonant.
_FILTER_BANK_WINDOW_FRAMES = 3.2
# That window ends before the centre of the frame at this distance on each side.
WINDOW_RADIUS_FRAMES = 2


def get_hop_length(sample_rate: int) -> int:
    """Return the hop of `compute_stft` in samples."""
    return round(HOP_SECONDS * sample_rate)


def compute_rfft_float32(
    frames: Float32, window: Array | float = 1, size: int | None = None
) -> Array:
    """Return the unnormalized real FFT of `frames * window`, computed in single precision."""
    size = size or frames.shape[-1]
    # NumPy only stays in float32, which is several times faster, when it is asked to normalize.
    return np.fft.rfft(frames * (window * size), size, norm="forward")


@lru_cache(maxsize=8)
def _get_sine_window(hop: int) -> Float32:
    return np.sin(np.pi * (np.arange(2 * hop) + 0.5) / (2 * hop)).astype(np.float32)


def compute_stft(samples: Float32, sample_rate: int) -> Array:
    """Return the complex spectra of `samples` as [frames, bins].

    Frame t is centred on t hops. Its power is 4 times the sum of its bins' squared magnitudes.
    """
    hop = get_hop_length(sample_rate)
    half_frames = np.zeros((-(-len(samples) // hop) + 2, hop), np.float32)
    half_frames[1:].ravel()[: len(samples)] = samples
    frames = np.hstack([half_frames[:-1], half_frames[1:]])
    return compute_rfft_float32(frames, _get_sine_window(hop) / (2 * hop))


def compute_istft(spectra: Array) -> Float32:
    """Invert `compute_stft`, returning the samples between the first and last frame centres."""
    hop = spectra.shape[1] - 1
    frames: Array = np.fft.irfft(spectra)
    frames *= _get_sine_window(hop) * (2 * hop)
    return (frames[:-1, hop:] + frames[1:, :hop]).ravel()


class StftFilterBank(Struct):
    """The window and triangular filters that measure the STFT band spectrum every `hop` samples.

    Attributes:
        window: a Hann window with unit norm, so that a bin's squared magnitude is a power density.
        band_filters: `create_band_weights`, with each filter normalized to unit sum.
    """

    hop: int
    band_count: int
    plan: FftPlan
    window: Float32_1D
    band_filters: BandedMatrix


def create_triangular_filters(centres: Float64, size: int) -> Float64:
    """Return filters [bins, bands] that peak at `centres`, in bins of an FFT of `size` points.

    Each falls to zero at the adjacent centres, or one bin away if that is further.
    """
    spacings = np.maximum(np.diff(centres), 1)
    offsets = np.arange(size // 2 + 1)[:, None] - centres
    distances = np.maximum(
        -offsets / np.append(np.inf, spacings), offsets / np.append(spacings, np.inf)
    )
    return np.maximum(1 - distances, 0)


def get_filter_bank_size(config: ModelConfig) -> int:
    """Return the length in samples of the filter bank's window and FFT."""
    return 2 * round(_FILTER_BANK_WINDOW_FRAMES * config.frame_samples / 2)


def create_band_weights(config: ModelConfig) -> Float64:
    """Return the triangular filters [bins, bands] of the `config.detail_bands` warped bands."""
    size, bands = (
        get_filter_bank_size(config),
        create_warped_bands(config.detail_bands, config.warp),
    )
    return create_triangular_filters(bands.centres * size, size)


@lru_cache(maxsize=8)
def get_stft_filter_bank(config: ModelConfig) -> StftFilterBank:
    size, weights = get_filter_bank_size(config), create_band_weights(config)
    window = np.sin(np.pi * (np.arange(size) + 0.5) / size) ** 2
    return StftFilterBank(
        config.frame_samples,
        config.detail_bands,
        get_fft_plan(size),
        (window / np.linalg.norm(window)).astype(np.float32),
        pack_banded_matrix(weights / weights.sum(axis=0)),
    )


@kernel
def reduce_to_bands(
    bank: StftFilterBank,
    workspace: FftWorkspace,
    band_lanes: Float32_2D,
    frame_count: int,
    densities: Float32_2D,
) -> None:
    """Write the mean power `densities` [frames, bands] of the frames in `workspace.spectrum`.

    `band_lanes` is a scratch lane array with a row for each band, and may be that spectrum.
    """
    compute_lane_powers(bank.plan, workspace, workspace.signal)
    multiply_banded(bank.band_filters, workspace.signal, band_lanes)
    copy_lanes_to_rows(band_lanes, frame_count, bank.band_count, densities)


@kernel
def measure_band_densities(
    bank: StftFilterBank,
    workspace: FftWorkspace,
    samples: Float32_1D,
    frame_count: int,
    densities: Float32_2D,
) -> None:
    """Write the mean power `densities` [frames, bands] of the windows at `samples[f * hop]`."""
    for start in range(0, frame_count, LANES):
        count, windows = min(frame_count - start, LANES), samples[start * bank.hop :]
        transform_frames(bank.plan, workspace, windows, bank.hop, count, bank.window)
        reduce_to_bands(bank, workspace, workspace.spectrum, count, densities[start:])


def compute_inverse_floors(levels: Int32, config: ModelConfig) -> Float32:
    """Return 1 / floor, where the floor is the density `config.floor_db` below each of `levels`."""
    return np.exp((config.floor_db - level_to_db(levels)) * LOG_PER_DB)


@kernel
def convert_densities(
    densities: Float32_2D, levels: Int32_1D, frame_count: int, floor_db: float, power: float
) -> None:
    """Convert `densities` [frames, bands] in place to `power` × log(1 + density / floor).

    A frame's floor is the density `floor_db` below its entry in `levels`.
    """
    for frame in range(frame_count):
        row, level_db = densities[frame], LOWEST_LEVEL_DB + LEVEL_STEP_DB * levels[frame]
        inverse_floor = math.exp((floor_db - level_db) * LOG_PER_DB)
        for k in range(0, len(row), LANES):
            ratios = load_partial(row, k, len(row) - k) * inverse_floor
            store_partial(row, k, len(row) - k, log(ratios + 1) * power)


def convert_to_log_spectra(densities: Float32, levels: Int32, config: ModelConfig) -> Float32:
    """Return the result of `convert_densities` for `config`. It may overwrite `densities`."""
    spectra = np.ascontiguousarray(densities, np.float32)
    levels = np.ascontiguousarray(levels, np.int32)
    convert_densities(spectra, levels, len(spectra), config.floor_db, config.power)
    return spectra
