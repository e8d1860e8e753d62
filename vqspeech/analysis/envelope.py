"""Pitch-adaptive estimation of each frame's spectral envelope, free of harmonic structure.

Frames with the same FFT size are processed together, one in each SIMD lane.
"""

import math

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer
from vqspeech.arrays import Float32_1D, Float32_2D, Float64_1D, Float64_2D, Int32_1D
from vqspeech.config import Config
from vqspeech.dsp.bands import VOICING_BAND_COUNT, get_band_grid, get_voicing_bands
from vqspeech.dsp.scales import LOG_PER_DB, MAX_PITCH_HZ, MIN_PITCH_HZ
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.fft import (
    FftPlan,
    FftWorkspace,
    compute_lane_powers,
    create_fft_workspace,
    get_fft_plan,
    transform_lanes,
)
from vqspeech.kernels.lanes import copy_rows_to_lanes
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import (
    LANES,
    cos_cycles,
    iota,
    load,
    log,
    maximum,
    minimum,
    reduce_min,
    select_less,
    splat,
    store,
)

# Under a Hann window of three pitch periods, the power does not depend on the pulse positions.
_WINDOW_PERIODS = 3.1
# Smoothing over this fraction of the harmonic spacing fills the valleys between harmonics.
_SMOOTHING_WIDTH_RATIO = 0.6
# This is the window's own normalized autocorrelation at a lag of one pitch period.
_WINDOW_CORRELATION = 0.49
_MIN_FFT_SIZE = 256
# A raised-cosine window is α + (1 − α) cos(2πt).
_HAMMING_ALPHA, _HANN_ALPHA = 0.54, 0.5
_POWER_EPSILON, _ENERGY_EPSILON = 1e-16, 1e-30


class EnvelopeTables(Struct):
    """The transforms and bands of the envelope.

    Attributes:
        plans: the FFTs, in ascending size. A frame uses the first that contains its window.
        band_edges, voicing_edges: the edges of the bands in cycles per sample. Without
            `band_edges`, each odd FFT bin is a band.
        bandwidths: each band's fraction of the spectrum.
        window_length: the length of a Hamming window in samples, or 0 for a pitch-adaptive one.
    """

    plans: tuple[FftPlan, ...]
    band_edges: Float64_1D
    voicing_edges: Float64_1D
    bandwidths: Float32_1D
    window_length: float
    sample_rate: int
    hop: int


class EnvelopeWorkspace(Struct):
    """The batch of frames that is being measured, and the results for a segment.

    Attributes:
        windowed: the batch's windowed samples [LANES, FFT size].
        frames, pitch_bins: the row of each lane's frame, and its pitch in FFT bins.
        lane_results: the batch's measurements [bands, LANES].
        densities: the power densities [frames, bands].
        band_voicing, autocorrelations: optional results, which have no rows unless requested.
        cosines: one cycle at the largest FFT size, if `autocorrelations` are requested.
        lag_sums: each lane's autocorrelation at one lag, while it is accumulated.
    """

    fft: FftWorkspace
    windowed: Float32_2D
    frames: Int32_1D
    pitch_bins: Float32_1D
    lane_results: Float32_2D
    densities: Float32_2D
    band_voicing: Float32_2D
    autocorrelations: Float64_2D
    cosines: Float64_1D
    lag_sums: Float64_1D


def build_envelope_tables(config: Config) -> EnvelopeTables:
    """Return the tables for the window and the bands of `config`."""
    grid, window_length = get_band_grid(config), config.sample_rate * config.window_ms / 1000
    shortest, longest = (
        int(window_length or _WINDOW_PERIODS * config.sample_rate / pitch_hz).bit_length()
        for pitch_hz in (MAX_PITCH_HZ, MIN_PITCH_HZ)
    )
    sizes = {max(1 << exponent, _MIN_FFT_SIZE) for exponent in range(shortest, longest + 1)}
    return EnvelopeTables(
        plans=tuple(map(get_fft_plan, sorted(sizes) if config.bands else [4 * grid.count])),
        band_edges=grid.edges.copy() if config.bands else np.zeros(0),
        voicing_edges=get_voicing_bands().edges.copy(),
        bandwidths=grid.width_fractions.astype(np.float32),
        window_length=window_length,
        sample_rate=config.sample_rate,
        hop=config.frame_samples,
    )


def create_envelope_workspace(
    tables: EnvelopeTables, max_frames: int, *, band_voicing: bool, lag_count: int
) -> EnvelopeWorkspace:
    """Return a workspace for `max_frames` frames, with `lag_count` autocorrelations for each."""
    fft_size, band_count = tables.plans[-1].size, len(tables.bandwidths)
    return EnvelopeWorkspace(
        fft=create_fft_workspace(fft_size),
        # Rows whose length is a power of two would all compete for the same cache sets.
        windowed=allocate_aligned(LANES, fft_size + LANES),
        frames=np.zeros(LANES, np.int32),
        pitch_bins=np.zeros(LANES, np.float32),
        lane_results=allocate_aligned(band_count, LANES),
        densities=np.zeros((max_frames, band_count), np.float32),
        band_voicing=np.zeros((max_frames * band_voicing, VOICING_BAND_COUNT), np.float32),
        autocorrelations=np.zeros((max_frames if lag_count else 0, lag_count)),
        cosines=np.cos(2 * np.pi / fft_size * np.arange(fft_size if lag_count else 0)),
        lag_sums=np.zeros(LANES),
    )


@kernel
def _apply_window(
    signal: Float32_1D, centre: int, length: float, alpha: float, frame: Float32_1D
) -> None:
    """Write a raised-cosine `frame`, scaled so that its energy equals the signal's power."""
    half_length = int(length) // 2
    scale = 1 / math.sqrt(length * (alpha * alpha + (1 - alpha) * (1 - alpha) / 2))
    for n in range(0, len(frame), LANES):
        values = splat(0)
        if n <= length:
            phase = (iota() + (n - half_length + 0.5)) * (1 / length)
            window = (alpha * scale) + ((1 - alpha) * scale) * cos_cycles(phase)
            samples = load(signal, centre - half_length + n)
            values = select_less(phase * phase, 0.25, window * samples, 0)
        store(frame, n, values)


@kernel
def _smooth_into_bands(workspace: EnvelopeWorkspace, edges: Float64_1D, fft_size: int) -> None:
    """Smooth the power spectra in proportion to the pitch, and average them between `edges`.

    A bin's weight is the overlap of the band with the smoothing interval around the bin. The
    spectrum is reflected at both ends.
    """
    powers, last_bin = workspace.fft.signal, fft_size // 2
    radii = load(workspace.pitch_bins, 0) * (_SMOOTHING_WIDTH_RATIO / 2)
    max_radius = -reduce_min(0 - radii)
    for band in range(len(edges) - 1):
        low, high = edges[band] * fft_size, edges[band + 1] * fft_size
        max_overlaps, sums = minimum(radii + radii, high - low), splat(0)
        for k in range(math.ceil(low - max_radius), math.ceil(high + max_radius)):
            overlaps = maximum(minimum(radii + min(k - low, high - k), max_overlaps), 0)
            sums = sums + overlaps * load(powers, (last_bin - abs(last_bin - abs(k)), 0))
        store(workspace.lane_results, (band, 0), sums / (radii * (2 * (high - low))))


@kernel
def _compute_band_voicing(workspace: EnvelopeWorkspace, edges: Float64_1D, fft_size: int) -> None:
    """Write each band's normalized autocorrelation at the pitch lag to `lane_results`."""
    lags = 1 / load(workspace.pitch_bins, 0)
    for band in range(VOICING_BAND_COUNT):
        correlations = energies = splat(0)
        end = min(math.ceil(edges[band + 1] * fft_size), fft_size // 2)
        for k in range(math.ceil(edges[band] * fft_size), end):
            powers = load(workspace.fft.signal, (k, 0))
            correlations, energies = correlations + powers * cos_cycles(lags * k), energies + powers
        norms = energies * _WINDOW_CORRELATION + _ENERGY_EPSILON
        store(workspace.lane_results, (band, 0), correlations / norms)


@kernel
def _compute_autocorrelations(workspace: EnvelopeWorkspace, lane_count: int, fft_size: int) -> None:
    """Write the inverse transform of each lane's power spectrum to its frame's autocorrelations."""
    powers, cosines, last_bin = workspace.fft.signal, workspace.cosines, fft_size // 2
    sums = workspace.lag_sums
    for lag in range(workspace.autocorrelations.shape[1]):
        step = lag * (len(cosines) // fft_size)
        clear_array(sums)
        for k in range(last_bin + 1):
            weight = (2.0 if 0 < k < last_bin else 1.0) * cosines[k * step & len(cosines) - 1]
            for lane in range(len(sums)):
                sums[lane] += weight * powers[k, lane]
        for lane in range(lane_count):
            workspace.autocorrelations[workspace.frames[lane], lag] = sums[lane] / fft_size


@inline
def _copy_lane_results(workspace: EnvelopeWorkspace, lane_count: int, rows: Float32_2D) -> None:
    lane_results = workspace.lane_results
    for lane in range(lane_count):
        row = rows[workspace.frames[lane]]
        for band in range(len(row)):
            row[band] = lane_results[band, lane]


@kernel
def _measure_batch(
    tables: EnvelopeTables,
    plan: FftPlan,
    workspace: EnvelopeWorkspace,
    lane_count: int,
    power_db: Float32_1D,
) -> None:
    """Transform the first `lane_count` windowed frames, and write their rows of the results."""
    fft, lane_results = workspace.fft, workspace.lane_results
    for lane in range(lane_count, LANES):
        workspace.pitch_bins[lane] = 1
    copy_rows_to_lanes(workspace.windowed, lane_count, plan.size, fft.signal)
    transform_lanes(plan, fft)
    compute_lane_powers(plan, fft, fft.signal)
    if len(tables.band_edges):
        _smooth_into_bands(workspace, tables.band_edges, plan.size)
    else:
        for band in range(len(lane_results)):
            store(lane_results, (band, 0), load(fft.signal, (2 * band + 1, 0)))
    _copy_lane_results(workspace, lane_count, workspace.densities)

    powers = splat(_POWER_EPSILON)
    for band in range(len(lane_results)):
        powers = powers + load(lane_results, (band, 0)) * tables.bandwidths[band]
    store(lane_results, (0, 0), log(powers) * (1 / LOG_PER_DB))
    for lane in range(lane_count):
        power_db[workspace.frames[lane]] = lane_results[0, lane]
    _compute_autocorrelations(workspace, lane_count, plan.size)
    if len(workspace.band_voicing):
        _compute_band_voicing(workspace, tables.voicing_edges, plan.size)
        _copy_lane_results(workspace, lane_count, workspace.band_voicing)


@kernel
def compute_envelopes(
    tables: EnvelopeTables,
    workspace: EnvelopeWorkspace,
    signal: Float32_1D,
    first_centre: int,
    first_frame: int,
    features: FeatureBuffer,
) -> None:
    """Fill the results in `workspace` and `features.power_db`, from row `first_frame` on.

    That frame is centred on `signal[first_centre]`. `features.pitch_hz` sets each frame's window.
    """
    alpha, min_length = _HAMMING_ALPHA if tables.window_length else _HANN_ALPHA, 0
    for plan_index in range(len(tables.plans)):
        plan, lane = tables.plans[plan_index], 0
        for frame in range(first_frame, features.frame_count):
            period = tables.sample_rate / features.pitch_hz[frame]
            length = tables.window_length if tables.window_length else _WINDOW_PERIODS * period
            if min_length <= length < plan.size:
                centre = first_centre + (frame - first_frame) * tables.hop
                _apply_window(signal, centre, length, alpha, workspace.windowed[lane][: plan.size])
                workspace.frames[lane], workspace.pitch_bins[lane] = frame, plan.size / period
                lane += 1
            if lane == LANES or (lane and frame == features.frame_count - 1):
                _measure_batch(tables, plan, workspace, lane, features.power_db)
                lane = 0
        min_length = plan.size
