"""The post-filter's band gains: the network's estimate, the formant post-filter and the limits.

Spectra and gains are in the log units of the STFT band spectrum.
"""

import math

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Float32_3D
from vqspeech.config import Config
from vqspeech.dsp.bands import create_warped_bands
from vqspeech.dsp.parameters import VoicingMode
from vqspeech.dsp.scales import LOG_PER_DB
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned, matmul_into, pack_matrix
from vqspeech.kernels.nn import ResidualConvNet, compute_receptive_field
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    exp,
    load,
    maximum,
    minimum,
    reduce_sum,
    splat,
    store,
)
from vqspeech.kernels.sparse import allocate_activations
from vqspeech.synthesis.frames import FrameBuffer, write_scalar_features
from vqspeech.synthesis.postfilter_network import (
    PostfilterNetwork,
    PostfilterNetworkState,
    apply_postfilter_network,
    build_postfilter_network,
    count_postfilter_inputs,
    create_network_state,
    get_postfilter_taps,
)

# The limits on a band's gain in one pass.
_GAIN_RANGE_DB = (-30.0, 18.0)
# The limit on a voiced frame's total gain, since a prediction can overestimate tones.
_MAX_VOICED_GAIN_DB = 4.0
# A valley's depth is measured from a Gaussian-weighted mean, whose standard deviation is this
# fraction of the band count.
_SMOOTHING_FRACTION = 3 / 64
# Smaller smoothing weights are set to zero, since their products would be slow denormal numbers.
_MIN_SMOOTHING_WEIGHT = 1e-12
# The formant post-filter fades in over this range. Lower bands resolve single harmonics, whose
# valleys are already correct.
_FORMANT_ONSET_HZ = (1100.0, 1600.0)
# Bands within this distance of the floor are also attenuated, with this relative weight. There the
# peaks are lowered instead of the valleys, which would turn hiss into musical noise.
_LOW_LEVEL_DB, _LOW_LEVEL_WEIGHT = 20.0, 0.18
# The expander attenuates the bands that are less than this far above the floor.
_EXPANDER_THRESHOLD_DB = 45.0


class GainTables(Struct):
    """The constants of the band gains. Without a `network`, the target is the decoded spectrum.

    Attributes:
        lookahead_frames: the network's look-ahead.
        valleys, floor_valleys: the formant post-filter's strength far from the floor, and at it.
        smoothing: the packed matrix of the Gaussian-weighted mean.
        valley_weights: the formant post-filter's weight in each band.
    """

    lookahead_frames: int
    power: float
    valleys: float
    floor_valleys: float
    expansion: float
    keeps_voiced_power: bool
    min_log_gain: float
    max_log_gain: float
    band_widths: Float32_1D
    smoothing: Float32_3D
    valley_weights: Float32_1D
    network: PostfilterNetwork | None


class GainState(Struct):
    """The network's state, and scratch rows for a batch of frames."""

    network: PostfilterNetworkState | None
    inputs: Float32_2D
    outputs: Float32_2D
    estimates: Float32_2D
    smoothed: Float32_2D


def get_log_gain_range(config: Config) -> tuple[float, float]:
    """Return the minimum and maximum gain of one pass."""
    low, high = (decibels * LOG_PER_DB * config.power for decibels in _GAIN_RANGE_DB)
    return low, high


def build_gain_tables(config: Config, network: ResidualConvNet | None) -> GainTables:
    bands = create_warped_bands(config.detail_bands, config.warp)
    distances = np.subtract.outer(np.arange(bands.count), np.arange(bands.count))
    weights = np.exp(-np.square(distances / (_SMOOTHING_FRACTION * bands.count)) / 2)
    weights[weights < _MIN_SMOOTHING_WEIGHT] = 0
    return GainTables(
        compute_receptive_field(get_postfilter_taps(config))[1],
        config.power,
        config.valleys,
        config.valleys * config.floor_attenuation,
        config.expansion,
        config.keep_voiced_power,
        *get_log_gain_range(config),
        bands.width_fractions.astype(np.float32),
        pack_matrix(weights / weights.sum(axis=0)),
        np.interp(bands.centres * config.sample_rate, _FORMANT_ONSET_HZ, (0, 1)).astype(np.float32),
        build_postfilter_network(network) if network else None,
    )


def create_gain_state(tables: GainTables, batch_frames: int) -> GainState:
    band_count = len(tables.band_widths)
    return GainState(
        create_network_state(tables.network, batch_frames) if tables.network else None,
        allocate_aligned(batch_frames, count_postfilter_inputs(band_count)),
        allocate_activations(batch_frames, 2 * band_count),
        allocate_aligned(batch_frames, band_count),
        allocate_activations(batch_frames, band_count),
    )


@kernel
def build_postfilter_inputs(
    frames: FrameBuffer, start: int, measured_spectra: Float32_2D, inputs: Float32_2D
) -> None:
    """Write a row of the network's `inputs` for each row of `measured_spectra`.

    Those are the spectra of the vocoder's output at the frames from `start`. A row of `inputs`
    starts with the error of each band.
    """
    band_count = measured_spectra.shape[1]
    for row in range(len(measured_spectra)):
        frame = start + row
        for k in range(0, band_count, LANES):
            decoded = load(frames.stft_spectra, (frame, k))
            store(inputs, (row, k), decoded - load(measured_spectra, (row, k)))
            store(inputs, (row, band_count + k), decoded)
        write_scalar_features(frames, frame, inputs[row][2 * band_count :])


@inline
def clamp_log_gains(tables: GainTables, log_gains: Vector) -> Vector:
    return minimum(maximum(log_gains, tables.min_log_gain), tables.max_log_gain)


@inline
def _compute_formant_attenuation(
    tables: GainTables, spectrum: Vector, smoothed: Vector, band: int
) -> Vector:
    """Return the values to subtract from `spectrum`, which starts at `band`, to deepen valleys.

    A minimum-error estimate has valleys that are too shallow. Peaks are not raised, because that
    changes the timbre.
    """
    threshold = _LOW_LEVEL_DB * LOG_PER_DB * tables.power
    deficit = minimum(maximum(threshold - smoothed, 0), threshold)
    valley_depths = maximum(smoothed - spectrum, 0) * load(tables.valley_weights, band)
    peak_heights = maximum(spectrum - smoothed, 0)
    floor_weights = deficit * (1 / threshold)
    expander_threshold = _EXPANDER_THRESHOLD_DB * LOG_PER_DB * tables.power
    return (
        tables.valleys * valley_depths * (1 - floor_weights)
        + tables.floor_valleys * (peak_heights * 0.5 * floor_weights + _LOW_LEVEL_WEIGHT * deficit)
        + tables.expansion * maximum(expander_threshold - spectrum, 0)
    )


@kernel
def _compute_log_power(tables: GainTables, spectrum: Float32_1D) -> float:
    """Return the total power of `spectrum`, in its own log units."""
    total = splat(0)
    for k in range(0, len(spectrum), LANES):
        total = total + exp(load(spectrum, k) * (1 / tables.power)) * load(tables.band_widths, k)
    return math.log(reduce_sum(total)) * tables.power


@kernel
def _constrain_power(
    tables: GainTables,
    measured: Float32_1D,
    decoded: Float32_1D,
    target: Float32_1D,
    log_gains: Float32_1D,
) -> None:
    """Shift all `log_gains` of a frame that is coded as voiced. `target` is scratch.

    The networks are trained on speech, and misjudge the power of a sustained note. With
    `keeps_voiced_power`, the frame gets the higher of its `measured` and `decoded` powers, since
    both underestimate a narrow peak. Otherwise it only may not gain power.
    """
    for k in range(0, len(target), LANES):
        store(target, k, load(measured, k) + load(log_gains, k))
    target_power, power = _compute_log_power(tables, target), _compute_log_power(tables, measured)
    if tables.keeps_voiced_power:
        max_power = power + _MAX_VOICED_GAIN_DB * LOG_PER_DB * tables.power
        shift = min(max(power, _compute_log_power(tables, decoded)), max_power) - target_power
    else:
        shift = min(power - target_power, 0.0)
    for k in range(0, len(target), LANES):
        store(log_gains, k, load(log_gains, k) + shift)


@kernel
def compute_log_gains(
    tables: GainTables,
    state: GainState,
    frames: FrameBuffer,
    start: int,
    spectra: Float32_2D,
    log_gains: Float32_2D,
) -> None:
    """Write the `log_gains` of the frames from `start`, which must follow the last call's.

    `spectra` are the measured spectra of those frames, and of `tables.lookahead_frames` more.
    """
    frame_count, band_count = log_gains.shape
    network, network_state, lookahead = tables.network, state.network, tables.lookahead_frames
    if network is not None and network_state is not None:
        newest_spectra = spectra[lookahead : lookahead + frame_count]
        build_postfilter_inputs(frames, start + lookahead, newest_spectra, state.inputs)
        apply_postfilter_network(network, network_state, state.inputs, frame_count, state.outputs)
    for row in range(frame_count):
        for k in range(0, band_count, LANES):
            measured = load(spectra, (row, k))
            gains = load(frames.stft_spectra, (start + row, k)) - measured
            if network is not None:
                offsets = load(state.outputs, (row, band_count + k))
                gains = load(state.outputs, (row, k)) * gains + offsets
            store(log_gains, (row, k), gains)
            store(state.estimates, (row, k), measured + gains)
    matmul_into(state.estimates, frame_count, tables.smoothing, state.smoothed)
    for row in range(frame_count):
        for k in range(0, band_count, LANES):
            estimate, smoothed = load(state.estimates, (row, k)), load(state.smoothed, (row, k))
            attenuation = _compute_formant_attenuation(tables, estimate, smoothed, k)
            gains = clamp_log_gains(tables, load(log_gains, (row, k)) - attenuation)
            store(log_gains, (row, k), gains)
        if frames.voicing_modes[start + row] == VoicingMode.VOICED:
            decoded, scratch = frames.stft_spectra[start + row], state.estimates[row]
            _constrain_power(tables, spectra[row], decoded, scratch, log_gains[row])
