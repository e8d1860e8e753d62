"""The streaming denoiser: an STFT, the network's band gains, and overlap-add."""

from functools import lru_cache

import numpy as np

from vqspeech.analysis.denoising.features import (
    BAND_COUNT,
    MIN_LEVEL,
    TRAINING_HOP,
    TRAINING_RATE,
    FeatureState,
    compute_band_weights,
    create_feature_state,
    extract_features,
)
from vqspeech.analysis.denoising.network import (
    DenoiserNetwork,
    NetworkState,
    compute_gains,
    create_network_state,
    load_bundled_network,
    prepare_network,
)
from vqspeech.arrays import Float32_1D, Float32_2D
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.fft import (
    FftPlan,
    FftWorkspace,
    create_fft_workspace,
    get_fft_plan,
    overlap_add_frames,
    transform_frames,
)
from vqspeech.kernels.lanes import BandedMatrix, multiply_banded, pack_banded_matrix
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import LANES, exp, iota, load, splat, store

# Noise is attenuated to this power (−63 dBFS) and no further, so that a pause holds a steady
# background and not isolated bursts. In a quiet recording the limit is this fraction of the peak.
MAX_RESIDUAL_POWER, MAX_RESIDUAL_RATIO = 5e-7, 1e-5
# At the start of a stream, a whisper or a clean recording's background resembles noise. So the
# gains' logits are raised, and the residual is −50 dBFS. Both decay as a Gaussian 0.8 s wide.
INITIAL_LOGIT_BOOST, INITIAL_RESIDUAL_POWER, INITIAL_FRAMES = 1.0, 1e-5, 53
# The peak frame power decays by this factor a frame: 0.1 dB/s, which spans a long pause.
PEAK_DECAY = 10 ** (-0.0015 / 10)
# The network was trained without DC. The offset is a moving average over this many hops: 0.24 s.
DC_HOPS = 16
# In digital silence its sum decays. Under these limits the float32 output and the float64 state
# take it as zero, since denormals are slow.
_MIN_DC_SUM, _MIN_DC_STATE = 1e-9, 1e-100


class DenoiserTables(Struct):
    """The constants for one sample rate. A frame is two hops long.

    Attributes:
        band_filters: sums bins into bands.
        interpolation: spreads band gains over all bins.
        delay_samples: the delay of `denoise_samples`, which is under 30 ms.
    """

    network: DenoiserNetwork
    plan: FftPlan
    window: Float32_1D
    band_filters: BandedMatrix
    interpolation: BandedMatrix
    hop: int
    delay_samples: int


class DenoiserState(Struct):
    """The state of one stream, and a workspace for LANES frames.

    Attributes:
        initial_decays: each frame's weight of the settings for the start of a stream.
        last_gains: the band gains of the latest frame.
        input_samples: the last complete hop of input, then `pending_count` further samples.
        output_samples: the last complete hop of output, then the tail of the last frame.
    """

    features: FeatureState
    network: NetworkState
    fft: FftWorkspace
    band_gains: Float32_2D
    bin_gains: Float32_2D
    initial_decays: Float32_1D
    logit_offsets: Float32_1D
    last_gains: Float32_1D
    input_samples: Float32_1D
    output_samples: Float32_1D
    pending_count: int = 0
    peak_power: float = 0.0
    dc_sum: float = 0.0
    dc_sample_count: int = 0


def _choose_hop(sample_rate: int) -> int:
    """Return the longest hop of at most 15 ms whose only prime factors are 2, 3 and 5."""
    max_hop = sample_rate * TRAINING_HOP // TRAINING_RATE
    return next(hop for hop in range(max_hop, 0, -1) if (2 * 3 * 5) ** hop.bit_length() % hop == 0)


@lru_cache(maxsize=8)
def create_denoiser_tables(sample_rate: int) -> DenoiserTables:
    hop = _choose_hop(sample_rate)
    weights = compute_band_weights()[: hop + 1]
    # The scale makes the two windows and the unnormalized inverse FFT an identity.
    window = np.sin(np.pi * (np.arange(2 * hop) + 0.5) / (2 * hop)) / np.sqrt(2 * hop)
    bin_weights = np.pad(weights, ((0, hop + 1 - len(weights)), (0, 0)), mode="edge")
    return DenoiserTables(
        network=load_bundled_network(),
        plan=get_fft_plan(2 * hop),
        window=window.astype(np.float32),
        band_filters=pack_banded_matrix(weights),
        interpolation=pack_banded_matrix(bin_weights.T),
        hop=hop,
        delay_samples=2 * hop - 1,
    )


def create_denoiser_state(tables: DenoiserTables) -> DenoiserState:
    return DenoiserState(
        features=create_feature_state(tables.hop),
        network=create_network_state(tables.network),
        fft=create_fft_workspace(2 * tables.hop),
        band_gains=allocate_aligned(BAND_COUNT, LANES),
        bin_gains=allocate_aligned(tables.hop + 1, LANES),
        initial_decays=allocate_aligned(LANES),
        logit_offsets=allocate_aligned(LANES),
        last_gains=allocate_aligned(BAND_COUNT),
        input_samples=allocate_aligned((LANES + 1) * tables.hop),
        output_samples=allocate_aligned((LANES + 2) * tables.hop),
    )


@kernel
def prepare_denoiser_tables(tables: DenoiserTables) -> None:
    prepare_network(tables.network)


@kernel
def reset_denoiser(state: DenoiserState) -> None:
    """Return `state` to the start of a stream."""
    features = state.features
    features.level, features.frame_count, state.peak_power, state.pending_count = 0.0, 0, 0.0, 0
    state.dc_sum, state.dc_sample_count = 0.0, 0
    for array in features.last_spectrum, features.slow_means, features.fast_means:
        clear_array(array)
    clear_array(state.network.subband.means)
    clear_array(state.network.full_band.means)
    for array in state.last_gains, state.input_samples, state.output_samples:
        clear_array(array)


@kernel
def _synthesize_frames(
    tables: DenoiserTables, state: DenoiserState, frame_count: int, output: Float32_1D
) -> None:
    """Apply `band_gains` to the spectra, and overlap-add them after the first hop of `output`."""
    hop, spectra, band_gains = tables.hop, state.fft.spectrum, state.band_gains
    multiply_banded(tables.interpolation, band_gains, state.bin_gains)
    for row in range(2 * (hop + 1)):
        store(spectra, (row, 0), load(spectra, (row, 0)) * load(state.bin_gains, (row // 2, 0)))
    clear_array(output[2 * hop : (frame_count + 2) * hop])
    overlap_add_frames(tables.plan, state.fft, tables.window, hop, frame_count, output[hop:])


@kernel
def _limit_attenuation(state: DenoiserState, frame_count: int, hop: int) -> None:
    """Raise `band_gains` to the gain that scales each frame to the residual power."""
    for frame in range(frame_count):
        power = state.features.frame_powers[frame] * (2 / hop) + MIN_LEVEL
        state.peak_power = max(state.peak_power * PEAK_DECAY, power)
        residual_power = min(MAX_RESIDUAL_POWER, MAX_RESIDUAL_RATIO * state.peak_power)
        residual_power = max(residual_power, INITIAL_RESIDUAL_POWER * state.initial_decays[frame])
        min_gain = np.float32(np.sqrt(min(residual_power / power, 1.0)))
        for band in range(BAND_COUNT):
            state.band_gains[band, frame] = max(state.band_gains[band, frame], min_gain)


@kernel
def _denoise_frames(tables: DenoiserTables, state: DenoiserState, frame_count: int) -> None:
    """Add the first `frame_count` denoised frames of `input_samples` to `output_samples`."""
    fft, band_gains, offsets = state.fft, state.band_gains, state.logit_offsets
    times = (iota() + state.features.frame_count) / INITIAL_FRAMES
    store(state.initial_decays, 0, exp(0 - times * times))
    store(offsets, 0, INITIAL_LOGIT_BOOST * load(state.initial_decays, 0))
    transform_frames(tables.plan, fft, state.input_samples, tables.hop, frame_count, tables.window)
    extract_features(tables.band_filters, state.features, fft.spectrum, frame_count)
    features = state.features.features
    compute_gains(tables.network, state.network, features, frame_count, offsets, band_gains)
    _limit_attenuation(state, frame_count, tables.hop)
    for band in range(BAND_COUNT):
        state.last_gains[band] = band_gains[band, frame_count - 1]
    _synthesize_frames(tables, state, frame_count, state.output_samples)


@kernel
def _remove_dc(state: DenoiserState, hop: int, samples: Float32_1D, output: Float32_1D) -> None:
    """Write `samples` minus their moving average, which starts as the mean of all samples."""
    total, count = state.dc_sum, state.dc_sample_count
    weight = 1 / max(count, 1)
    for n in range(len(samples)):
        decay = 1 - weight
        if count < DC_HOPS * hop:
            count += 1
            weight, decay = 1 / count, 1.0
        total = total * decay + samples[n]
        output[n] = samples[n] - (total * weight if abs(total) > _MIN_DC_SUM else 0.0)
    # Clearing the sum inside the loop would double the latency of each iteration.
    state.dc_sum, state.dc_sample_count = total if abs(total) > _MIN_DC_STATE else 0.0, count


@kernel
def denoise_samples(
    tables: DenoiserTables, state: DenoiserState, samples: Float32_1D, output: Float32_1D
) -> None:
    """Append `samples` to the stream, and write as many denoised samples to `output`.

    The output is delayed by `tables.delay_samples`, and does not depend on how the stream is
    divided among calls. `output` may be `samples`.
    """
    hop, start, inputs, outputs = tables.hop, 0, state.input_samples, state.output_samples
    while start < len(samples):
        pending_count = state.pending_count
        count = min(len(samples) - start, LANES * hop - pending_count)
        _remove_dc(state, hop, samples[start : start + count], inputs[hop + pending_count :])
        frame_count, state.pending_count = divmod(pending_count + count, hop)
        if frame_count:
            _denoise_frames(tables, state, frame_count)
        copy_array(output[start:], outputs[pending_count + 1 :][:count])
        if frame_count:
            copy_array(inputs, inputs[frame_count * hop :][: hop + state.pending_count])
            copy_array(outputs, outputs[frame_count * hop :][: 2 * hop])
        start += count


@kernel
def preview_samples(tables: DenoiserTables, state: DenoiserState, output: Float32_1D) -> None:
    """Estimate the `tables.delay_samples` pending samples, without advancing the stream.

    The two incomplete frames are zero-padded, and take the gains of the latest complete frame.
    """
    hop, inputs, frame_count = tables.hop, state.input_samples, 2
    clear_array(inputs[hop + state.pending_count : (frame_count + 1) * hop])
    transform_frames(tables.plan, state.fft, inputs, hop, frame_count, tables.window)
    for band in range(BAND_COUNT):
        store(state.band_gains, (band, 0), splat(state.last_gains[band]))
    # Only the first two hops of `output_samples` are state, so the others serve as a workspace.
    outputs = state.output_samples[2 * hop :]
    copy_array(outputs, state.output_samples[: 2 * hop])
    _synthesize_frames(tables, state, frame_count, outputs)
    copy_array(output, outputs[state.pending_count + 1 :][: tables.delay_samples])
