"""The denoiser's frequency bands, and the causal features that its network reads.

Each band has eight features, none of which depends on the signal's scale:

- 0: its log power, relative to a peak detector on the frame power;
- 1 to 3: its loudness (power to the ¼), relative to a slow moving average, to a fast one, and to
  the recent minimum of the fast one, which estimates the noise floor;
- 4 and 5: the normalized cross-spectrum with the previous frame, whose phase locates a harmonic
  within its bin;
- 6 and 7: the normalized cross-spectrum with the next bin, whose phase locates a transient within
  its frame.

`training/denoising/model.py` computes the same in torch.
"""

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Float32_3D, Float64
from vqspeech.dsp.bands import create_warped_bands
from vqspeech.dsp.stft import create_triangular_filters
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.lanes import BandedMatrix, copy_lanes_to_rows, multiply_banded
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.simd import LANES, Vector, load, log, minimum, reduce_sum, splat, sqrt, store

# The bands cover the same bins at every sample rate. Any further bins take the last band's gain.
TRAINING_RATE, TRAINING_HOP = 16000, 240
BIN_COUNT = TRAINING_HOP + 1
BAND_COUNT, _BAND_WARP = 64, 0.58
FEATURE_COUNT = 8
# A row of features has this many zeros before its first band, and at least as many after its last.
BAND_PADDING = 2
# The level is a peak detector on the frame power, and decays by this factor a frame: 5 dB/s.
LEVEL_DECAY, MIN_LEVEL = 10 ** (-0.075 / 10), 1e-20
# This fraction of the level is added to each band power.
POWER_FLOOR = 1e-9
# The time constants of the moving averages, and the window of the minimum (a power of 2).
SLOW_FRAMES, FAST_FRAMES, MINIMUM_FRAMES = 64, 4, 128

# The products that are summed in each band. A cross-spectrum has a real and an imaginary part, and
# then the power of its other factor.
_POWER, _FRAME_CROSS_SPECTRUM, _BIN_CROSS_SPECTRUM, _PRODUCT_COUNT = 0, 1, 4, 7


def compute_band_weights() -> Float64:
    """Return triangular weights [BIN_COUNT, BAND_COUNT], which sum to 1 in each bin."""
    centre_bins = create_warped_bands(BAND_COUNT, _BAND_WARP).centres * 2 * TRAINING_HOP
    weights = create_triangular_filters(centre_bins, 2 * TRAINING_HOP)
    return weights / weights.sum(axis=1, keepdims=True)


class FeatureState(Struct):
    """The history of one signal, and a workspace for LANES frames.

    Attributes:
        last_spectrum: the latest frame's interleaved spectrum.
        slow_means, fast_means: the moving averages of each band's loudness.
        recent_means: a ring buffer of `fast_means`, [MINIMUM_FRAMES, BAND_COUNT]. Each row that
            remains from the previous pass holds the minimum of itself and the later rows.
        minimum_means: the minimum of the rows of the current pass.
        features: the result, [frames, FEATURE_COUNT, padded bands].
        frame_powers: the sum of each frame's band powers.
    """

    last_spectrum: Float32_1D
    slow_means: Float32_1D
    fast_means: Float32_1D
    recent_means: Float32_2D
    minimum_means: Float32_1D
    previous_spectra: Float32_2D
    bin_products: Float32_3D
    band_lanes: Float32_2D
    band_products: Float32_3D
    features: Float32_3D
    frame_powers: Float32_1D
    level: float = 0.0
    frame_count: int = 0


def create_feature_state(hop: int) -> FeatureState:
    """Return the state before the first frame, for frames of 2 × `hop` samples."""
    bin_count = min(hop + 1, BIN_COUNT)
    return FeatureState(
        last_spectrum=allocate_aligned(2 * bin_count),
        slow_means=allocate_aligned(BAND_COUNT),
        fast_means=allocate_aligned(BAND_COUNT),
        recent_means=allocate_aligned(MINIMUM_FRAMES, BAND_COUNT),
        minimum_means=allocate_aligned(BAND_COUNT),
        previous_spectra=allocate_aligned(2 * bin_count + 1, LANES),
        bin_products=allocate_aligned(_PRODUCT_COUNT, bin_count, LANES),
        band_lanes=allocate_aligned(BAND_COUNT, LANES),
        band_products=allocate_aligned(_PRODUCT_COUNT, LANES, BAND_COUNT),
        features=allocate_aligned(LANES, FEATURE_COUNT, BAND_COUNT + LANES),
        frame_powers=allocate_aligned(LANES),
    )


@inline
def _load_bin(spectra: Float32_2D, k: int, gain: float) -> tuple[Vector, Vector]:
    return load(spectra, (2 * k, 0)) * gain, load(spectra, (2 * k + 1, 0)) * gain


@inline
def _store_cross_spectrum(
    products: Float32_3D, k: int, left: tuple[Vector, Vector], right: tuple[Vector, Vector]
) -> None:
    store(products, (0, k, 0), left[0] * right[0] + left[1] * right[1])
    store(products, (1, k, 0), left[1] * right[0] - left[0] * right[1])
    store(products, (2, k, 0), right[0] * right[0] + right[1] * right[1])


@kernel
def _compute_bin_products(spectra: Float32_2D, frame_count: int, state: FeatureState) -> None:
    previous, products = state.previous_spectra, state.bin_products
    bin_count = products.shape[1]
    for row in range(2 * bin_count):
        # The last lane goes to the next row's first, which the next iteration overwrites.
        store(previous, (row, 1), load(spectra, (row, 0)))
        previous[row, 0] = state.last_spectrum[row]
        state.last_spectrum[row] = spectra[row, frame_count - 1]
    for k in range(bin_count):
        value = _load_bin(spectra, k, 1)
        store(products, (_POWER, k, 0), value[0] * value[0] + value[1] * value[1])
        # A hop of half the window advances the phase of bin k by kπ.
        advanced = _load_bin(previous, k, 1 - 2 * (k % 2))
        _store_cross_spectrum(products[_FRAME_CROSS_SPECTRUM:], k, value, advanced)
        next_bin = _load_bin(spectra, min(k + 1, bin_count - 1), min(bin_count - 1 - k, 1))
        _store_cross_spectrum(products[_BIN_CROSS_SPECTRUM:], k, value, next_bin)


@inline
def _update_mean(means: Float32_1D, band: int, value: Vector, frame_count: int) -> Vector:
    mean = load(means, band) + (value - load(means, band)) * (1 / frame_count)
    store(means, band, mean)
    return mean


@inline
def _update_minimum(state: FeatureState, band: int, value: Vector) -> Vector:
    """Append `value` to `recent_means`, and return the minimum of the latest MINIMUM_FRAMES."""
    recent, row = state.recent_means, (state.frame_count - 1) % MINIMUM_FRAMES
    result = minimum(value, load(state.minimum_means, band)) if row else value
    store(state.minimum_means, band, result)
    store(recent, (row, band), value)
    if row == MINIMUM_FRAMES - 1:
        for earlier_row in range(row - 1, 0, -1):
            value = minimum(value, load(recent, (earlier_row, band)))
            store(recent, (earlier_row, band), value)
    elif state.frame_count > MINIMUM_FRAMES:
        result = minimum(result, load(recent, (row + 1, band)))
    return result


@kernel
def _compute_frame_features(state: FeatureState, frame: int) -> None:
    products, features = state.band_products, state.features[frame]
    powers = splat(0)
    for band in range(0, BAND_COUNT, LANES):
        powers = powers + load(products, (_POWER, frame, band))
    state.frame_powers[frame] = reduce_sum(powers)
    state.level = max(state.level * LEVEL_DECAY, np.float64(state.frame_powers[frame]), MIN_LEVEL)
    state.frame_count += 1
    for band in range(0, BAND_COUNT, LANES):
        power = load(products, (_POWER, frame, band)) + POWER_FLOOR * state.level
        loudness, column = sqrt(sqrt(power)), BAND_PADDING + band
        slow = _update_mean(state.slow_means, band, loudness, min(state.frame_count, SLOW_FRAMES))
        fast = _update_mean(state.fast_means, band, loudness, min(state.frame_count, FAST_FRAMES))
        floor = _update_minimum(state, band, fast)
        store(features, (0, column), log(power / state.level) / 4 + 2)
        store(features, (1, column), 8 * loudness / (loudness + slow) - 4)
        store(features, (2, column), 8 * loudness / (loudness + fast) - 4)
        store(features, (3, column), 8 * loudness / (loudness + floor) - 4)
        for row, product in (4, _FRAME_CROSS_SPECTRUM), (6, _BIN_CROSS_SPECTRUM):
            scale = 4 / (power + load(products, (product + 2, frame, band)))
            store(features, (row, column), load(products, (product, frame, band)) * scale)
            store(features, (row + 1, column), load(products, (product + 1, frame, band)) * scale)


@kernel
def extract_features(
    band_filters: BandedMatrix, state: FeatureState, spectra: Float32_2D, frame_count: int
) -> None:
    """Fill `state.features` for the first `frame_count` lanes of the lane array `spectra`."""
    _compute_bin_products(spectra, frame_count, state)
    for product in range(_PRODUCT_COUNT):
        multiply_banded(band_filters, state.bin_products[product], state.band_lanes)
        copy_lanes_to_rows(state.band_lanes, frame_count, BAND_COUNT, state.band_products[product])
    for frame in range(frame_count):
        _compute_frame_features(state, frame)
