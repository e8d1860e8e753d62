"""The spectral post-filter, which scales each STFT band towards the decoded band spectrum.

The vocoder's output does not have exactly the spectrum of its input. Correcting the magnitudes is
sufficient, so the phase is kept. A network, trained with a perceptual loss, sets the gains from
the measured and the decoded spectra, and a formant post-filter then deepens the valleys. A second
pass applies the part of those gains that overlap-add has cancelled.

Every step has a finite receptive field. The output is therefore independent of all state from
before the last `lookback_frames + lookahead_frames` hops of input.
"""

import numpy as np

from vqspeech.arrays import Float32, Float32_1D, Float32_2D, Float64, Int32, Int32_1D
from vqspeech.config import Config
from vqspeech.dsp.bands import compute_preemphasis_response, create_warped_bands
from vqspeech.dsp.parameters import VoicingMode
from vqspeech.dsp.stft import (
    WINDOW_RADIUS_FRAMES,
    StftFilterBank,
    convert_densities,
    create_band_weights,
    get_stft_filter_bank,
    measure_band_densities,
    reduce_to_bands,
)
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.fft import (
    FftWorkspace,
    create_fft_workspace,
    overlap_add_frames,
    transform_frames,
)
from vqspeech.kernels.lanes import (
    BandedMatrix,
    copy_rows_to_lanes,
    multiply_banded,
    pack_banded_matrix,
)
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.nn import compute_receptive_field
from vqspeech.kernels.simd import LANES, exp, load, minimum, store
from vqspeech.payload.transform import get_max_log_spectrum
from vqspeech.synthesis.band_network import (
    BandNetwork,
    BandWorkspace,
    build_band_network,
    correct_log_gains,
    create_band_workspace,
)
from vqspeech.synthesis.frames import FrameBuffer, copy_frames
from vqspeech.synthesis.postfilter_gains import (
    GainState,
    GainTables,
    build_gain_tables,
    clamp_log_gains,
    compute_log_gains,
    create_gain_state,
)
from vqspeech.synthesis.postfilter_network import PostfilterWeights, get_postfilter_taps

# Each pass consumes this many frames at each end.
PASS_MARGIN_FRAMES = 2 * WINDOW_RADIUS_FRAMES - 1
# The frames that share one pass over the network's weights.
_BATCH_FRAMES = 64
# The row in the state's buffers of the first frame that the last pass processes in a batch.
_LAST_PASS_ROW = PASS_MARGIN_FRAMES - WINDOW_RADIUS_FRAMES


class PostfilterTables(Struct):
    """The post-filter's constants.

    Attributes:
        lookback_frames, lookahead_frames: the frames read before and after those that are output.
        bands_to_bins: interpolates band gains to FFT bins.
        synthesis_window: `compute_synthesis_window`, divided by the FFT size.
        preemphasis: [bands], the power response of the pre-emphasis filter.
    """

    pass_count: int
    lookback_frames: int
    lookahead_frames: int
    floor_db: float
    max_log_spectrum: float
    filter_bank: StftFilterBank
    bands_to_bins: BandedMatrix
    synthesis_window: Float32_1D
    preemphasis: Float32_1D
    gains: GainTables
    band_network: BandNetwork | None


class PostfilterState(Struct):
    """A history of `lookahead_frames` frames, and one batch. Hop r ends at the centre of frame r.

    Attributes:
        spectra: each frame's measured log band spectrum, which the first pass replaces with its
            target.
        first_gains: each frame's log gains in the first pass.
        second_gains: scratch for those of `LANES` frames in the second pass.
        signals: the input, and the overlap-added output of each pass.
    """

    frames: FrameBuffer
    spectra: Float32_2D
    first_gains: Float32_2D
    signals: Float32_2D
    gains: GainState
    band_workspace: BandWorkspace | None
    second_gains: Float32_2D
    band_lanes: Float32_2D
    workspace: FftWorkspace
    has_started: bool = False


def get_pass_count(config: Config) -> int:
    """Return the number of passes. With `config.realtime` there is no time for a second."""
    return 1 if config.realtime else 2


def compute_postfilter_context(config: Config) -> tuple[int, int]:
    """Return the number of frames that are read before and after those that are output."""
    lookback, lookahead = compute_receptive_field(get_postfilter_taps(config))
    margin = get_pass_count(config) * PASS_MARGIN_FRAMES
    return lookback + margin, lookahead + margin


def compute_synthesis_window(config: Config) -> Float32:
    """Return the window whose products with the analysis window overlap-add to 1."""
    window = get_stft_filter_bank(config).window
    hop_offsets = np.arange(len(window)) % config.frame_samples
    return (window / np.bincount(hop_offsets, window**2)[hop_offsets]).astype(np.float32)


def compute_band_to_bin_weights(config: Config) -> Float64:
    """Return the matrix [bands, bins] that interpolates band gains to FFT bins."""
    weights = create_band_weights(config)
    return weights.T / weights.sum(axis=1)


def build_postfilter_tables(config: Config, weights: PostfilterWeights | None) -> PostfilterTables:
    filter_bank = get_stft_filter_bank(config)
    centres = create_warped_bands(config.detail_bands, config.warp).centres
    band_network = weights.band_network if weights else None
    return PostfilterTables(
        get_pass_count(config),
        *compute_postfilter_context(config),
        config.floor_db,
        get_max_log_spectrum(config),
        filter_bank,
        pack_banded_matrix(compute_band_to_bin_weights(config)),
        compute_synthesis_window(config) / np.float32(filter_bank.plan.size),
        compute_preemphasis_response(config, centres).astype(np.float32),
        build_gain_tables(config, weights.frame_network if weights else None),
        build_band_network(band_network, config.detail_bands) if band_network else None,
    )


def create_postfilter_state(tables: PostfilterTables, envelope_bands: int) -> PostfilterState:
    """Return the initial state, for frames whose `log_spectra` have `envelope_bands` bands."""
    bank, capacity = tables.filter_bank, tables.lookahead_frames + _BATCH_FRAMES
    return PostfilterState(
        FrameBuffer.allocate(capacity, envelope_bands, bank.band_count),
        allocate_aligned(capacity, bank.band_count),
        allocate_aligned(capacity, bank.band_count),
        allocate_aligned(1 + tables.pass_count, capacity * bank.hop),
        create_gain_state(tables.gains, _BATCH_FRAMES),
        create_band_workspace(tables.band_network) if tables.band_network else None,
        allocate_aligned(LANES, bank.band_count),
        allocate_aligned(bank.band_count, LANES),
        create_fft_workspace(bank.plan.size),
    )


def compute_band_spectra(samples: Float32, levels: Int32, config: Config) -> Float32:
    """Return the log band spectra [frames, bands] of `samples`, as the post-filter measures them.

    `levels` has one entry for each frame, and `samples` start `WINDOW_RADIUS_FRAMES` frames before
    the centre of the first.
    """
    tables = build_postfilter_tables(config, None)
    bank, spectra = tables.filter_bank, np.empty((len(levels), config.detail_bands), np.float32)
    windows = samples[WINDOW_RADIUS_FRAMES * bank.hop - bank.plan.size // 2 :]
    measure_band_densities(
        bank, create_fft_workspace(bank.plan.size), windows, len(levels), spectra
    )
    _convert_to_spectra(tables, levels, spectra)
    return spectra


@kernel
def _convert_to_spectra(tables: PostfilterTables, levels: Int32_1D, rows: Float32_2D) -> None:
    """Convert `rows` in place from band densities to log spectra relative to `levels`."""
    for row in range(len(rows)):
        for k in range(0, rows.shape[1], LANES):
            store(rows, (row, k), load(rows, (row, k)) * load(tables.preemphasis, k))
    convert_densities(rows, levels, len(rows), tables.floor_db, tables.gains.power)
    for row in range(len(rows)):
        for k in range(0, rows.shape[1], LANES):
            store(rows, (row, k), minimum(load(rows, (row, k)), tables.max_log_spectrum))


@inline
def _get_window_start(bank: StftFilterBank, row: int) -> int:
    """Return the index in the state's signals at which the window of the frame in `row` starts."""
    return (row + 1) * bank.hop - len(bank.window) // 2


@kernel
def _apply_band_gains(
    tables: PostfilterTables, state: PostfilterState, log_gains: Float32_2D, windows: Float32_1D
) -> None:
    """Scale the frames in `state.workspace` by `log_gains`, and overlap-add them to `windows`."""
    bank, workspace, band_gains = tables.filter_bank, state.workspace, state.band_lanes
    copy_rows_to_lanes(log_gains, len(log_gains), len(band_gains), band_gains)
    for band in range(len(band_gains)):
        store(band_gains, (band, 0), exp(load(band_gains, (band, 0)) * (0.5 / tables.gains.power)))
    spectrum, bin_gains = workspace.spectrum, workspace.signal
    multiply_banded(tables.bands_to_bins, band_gains, bin_gains)
    for row in range(bank.plan.size + 2):
        store(spectrum, (row, 0), load(spectrum, (row, 0)) * load(bin_gains, (row // 2, 0)))
    overlap_add_frames(
        bank.plan, workspace, tables.synthesis_window, bank.hop, len(log_gains), windows
    )


@kernel
def _run_first_pass(
    tables: PostfilterTables, state: PostfilterState, row: int, log_gains: Float32_2D
) -> None:
    """Apply `log_gains` to up to `LANES` frames from `row`, and store their target spectra."""
    bank, spectra = tables.filter_bank, state.spectra[row:]
    windows = state.signals[0][_get_window_start(bank, row) :]
    transform_frames(bank.plan, state.workspace, windows, bank.hop, len(log_gains), bank.window)
    _apply_band_gains(tables, state, log_gains, state.signals[1][_get_window_start(bank, row) :])
    for frame in range(len(log_gains)):
        for k in range(0, bank.band_count, LANES):
            store(spectra, (frame, k), load(spectra, (frame, k)) + load(log_gains, (frame, k)))


@kernel
def _run_second_pass(
    tables: PostfilterTables, state: PostfilterState, row: int, frame_count: int
) -> None:
    """Scale up to `LANES` frames from `row` of the first pass's output to their targets."""
    bank, frames, targets = tables.filter_bank, state.frames, state.spectra
    log_gains, start = state.second_gains[:frame_count], _get_window_start(bank, row)
    windows = state.signals[1][start:]
    transform_frames(bank.plan, state.workspace, windows, bank.hop, frame_count, bank.window)
    reduce_to_bands(bank, state.workspace, state.band_lanes, frame_count, log_gains)
    _convert_to_spectra(tables, frames.levels[row:], log_gains)
    network, workspace = tables.band_network, state.band_workspace
    for frame in range(row, row + frame_count):
        gains = log_gains[frame - row]
        for k in range(0, bank.band_count, LANES):
            store(gains, k, load(targets, (frame, k)) - load(gains, k))
        # The network is trained on speech, and would attenuate a tone by as much as 11 dB.
        is_sustained = frames.voicing_modes[frame] == VoicingMode.VOICED
        if network is not None and workspace is not None and not is_sustained:
            correct_log_gains(network, workspace, frames, frame, targets, state.first_gains, gains)
        for k in range(0, bank.band_count, LANES):
            store(gains, k, clamp_log_gains(tables.gains, load(gains, k)))
    _apply_band_gains(tables, state, log_gains, state.signals[2][start:])


@kernel
def _filter_batch(
    tables: PostfilterTables, state: PostfilterState, frame_count: int, out: Float32_1D
) -> None:
    """Filter the `frame_count` frames after the history, fill `out`, and update the history."""
    bank, frames, history = tables.filter_bank, state.frames, tables.lookahead_frames
    measurement_row = history - WINDOW_RADIUS_FRAMES
    first_pass_row = measurement_row - tables.gains.lookahead_frames
    spectra = state.spectra[measurement_row : measurement_row + frame_count]
    windows = state.signals[0][_get_window_start(bank, measurement_row) :]
    measure_band_densities(bank, state.workspace, windows, frame_count, spectra)
    _convert_to_spectra(tables, frames.levels[measurement_row:], spectra)
    spectra = state.spectra[first_pass_row:]
    log_gains = state.first_gains[first_pass_row : first_pass_row + frame_count]
    compute_log_gains(tables.gains, state.gains, frames, first_pass_row, spectra, log_gains)
    for start in range(0, frame_count, LANES):
        _run_first_pass(tables, state, first_pass_row + start, log_gains[start : start + LANES])
        if tables.pass_count > 1:
            _run_second_pass(tables, state, _LAST_PASS_ROW + start, min(frame_count - start, LANES))
    copy_array(out, state.signals[tables.pass_count][: len(out)])

    copy_frames(frames, 0, frames, frame_count, history)
    copy_array(state.spectra, state.spectra[frame_count : frame_count + history])
    copy_array(state.first_gains, state.first_gains[frame_count : frame_count + history])
    shift, kept = frame_count * bank.hop, history * bank.hop
    for index in range(len(state.signals)):
        signal = state.signals[index]
        copy_array(signal, signal[shift : shift + kept])
        clear_array(signal[kept : shift + kept])


@kernel
def apply_postfilter(
    tables: PostfilterTables,
    state: PostfilterState,
    frames: FrameBuffer,
    start: int,
    stop: int,
    samples: Float32_1D,
) -> None:
    """Filter in place the vocoder's `samples`, one hop for each of the frames `start` to `stop`.

    The output is late by `tables.lookahead_frames` hops, so that many are undefined at first.
    Before the start, the input is taken to be silent, and the first frame to be repeated.
    """
    hop, history = tables.filter_bank.hop, tables.lookahead_frames
    if start < stop and not state.has_started:
        for row in range(history + tables.lookback_frames):
            copy_frames(state.frames, row, frames, start, 1)
        _filter_batch(tables, state, tables.lookback_frames, samples[:0])
        state.has_started = True
    for first in range(start, stop, _BATCH_FRAMES):
        count = min(stop - first, _BATCH_FRAMES)
        batch = samples[(first - start) * hop : (first - start + count) * hop]
        copy_frames(state.frames, history, frames, first, count)
        copy_array(state.signals[0][history * hop :], batch)
        _filter_batch(tables, state, count, batch)
