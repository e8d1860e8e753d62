"""The vocoder: minimum-phase harmonics plus spectrally shaped noise.

Each frame yields one *hop*, the samples from the previous frame's centre to its own. Amplitudes and
pitch are interpolated linearly over a hop.
"""

import math

import numpy as np

from vqspeech.arrays import Array, Float32, Float32_1D, Float32_2D, Float32_3D
from vqspeech.config import Config
from vqspeech.dsp.bands import (
    VOICING_BAND_COUNT,
    compute_interpolation_matrix,
    compute_preemphasis_response,
    get_band_grid,
    get_voicing_bands,
)
from vqspeech.dsp.scales import LEVEL_COUNT, LOG_PER_DB, MIN_PITCH_HZ, level_to_db
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import PANEL_COLUMNS, allocate_aligned, matmul_into, pack_matrix
from vqspeech.kernels.memory import copy_array
from vqspeech.kernels.simd import (
    LANES,
    cos_cycles,
    exp,
    iota,
    load,
    load_partial,
    log,
    maximum,
    minimum,
    reduce_sum,
    round_up,
    select_less,
    splat,
    store,
    store_partial,
)
from vqspeech.synthesis.excitation import (
    NOISE_BAND_COUNT,
    NOISE_PERIOD,
    PHASE_STEPS_PER_CYCLE,
    UNVOICED_CORRELATION,
    VOICED_CORRELATION,
    DispersionTables,
    NoiseTables,
    build_dispersion_tables,
    clamp_log_pitch,
    compute_normalized_pitch,
    get_noise_bands,
    get_noise_tables,
)
from vqspeech.synthesis.frames import FrameBuffer

# Widely spaced harmonics fall on the envelope's peaks more often, which would make high voices too
# loud. Normalizing each frame's power instead causes audible fluctuation.
_PITCH_GAIN_EXPONENT = -0.13
# A lower bound on densities and voicing fractions, which keeps their logarithms finite.
_MIN_POWER_RATIO = 1e-4
# The spacing of the uniform frequency grid from which the harmonics are interpolated.
_GRID_STEP_HZ = 31.25
# A bound on the enhancer's output, which keeps the exponentials finite.
_MAX_DB_OVER_LEVEL = 60
# The frames that share one pass over the matrices.
_BATCH_FRAMES = 8


class VocoderTables(Struct):
    """The vocoder's constants. Vectors over bands are padded with zeros, and matrices are packed.

    Attributes:
        grid_size: the number of points of the uniform frequency grid, below the Nyquist frequency.
        level_gains: the amplitude of the spectral floor at each level.
    """

    sample_rate: int
    hop: int
    grid_size: int
    power: float
    sharpen: float
    floor_removed: float
    max_log_density: float
    level_gains: Float32_1D
    band_widths: Float32_1D
    log_deemphasis: Float32_1D
    voicing_to_bands: Float32_2D
    bands_to_log_amplitude: Float32_3D
    bands_to_phase: Float32_3D
    bands_to_noise: Float32_3D
    dispersion: DispersionTables
    noise: NoiseTables


class FrameAmplitudes(Struct):
    """The signal at one frame's centre.

    Attributes:
        harmonics: [2, capacity], the real and imaginary amplitudes, and zeros after the count.
        pitch: in cycles per sample, or 0 before the first frame.
    """

    harmonics: Float32_2D
    noise_gains: Float32_1D
    harmonic_count: int = 0
    pitch: float = 0.0


class VocoderState(Struct):
    """The amplitudes at both ends of a hop, and scratch rows for a batch of frames.

    Attributes:
        ramps: [harmonics, 4], the real amplitude and its change over the hop, then the imaginary.
        position: the index in the recording of the next sample, which selects noise and jitter.
    """

    previous: FrameAmplitudes
    current: FrameAmplitudes
    log_densities: Float32_2D
    harmonic_log_densities: Float32_2D
    noise_log_densities: Float32_2D
    log_amplitudes: Float32_2D
    phases: Float32_2D
    noise_log_gains: Float32_2D
    dispersed_phases: Float32_1D
    ramps: Float32_2D
    noise: Float32_1D
    position: int = 0


def build_vocoder_tables(config: Config) -> VocoderTables:
    bands, grid_size = get_band_grid(config), round(config.sample_rate / 2 / _GRID_STEP_HZ)
    centres = bands.centres
    log_amplitude = compute_interpolation_matrix(centres, np.linspace(0, 0.5, grid_size + 1)) / 2
    # The minimum phase is the Hilbert transform of the log amplitude: fold its cepstrum.
    cepstrum = np.fft.irfft(log_amplitude)
    phase = np.fft.rfft(2 * cepstrum[:, :grid_size], 2 * grid_size).imag / (2 * np.pi)
    level_gains = np.exp((level_to_db(np.arange(LEVEL_COUNT)) - config.floor_db) * (LOG_PER_DB / 2))
    level_gains[0] = 0
    return VocoderTables(
        config.sample_rate,
        config.frame_samples,
        grid_size,
        config.power,
        config.sharpen,
        config.floor_removed,
        (config.floor_db + _MAX_DB_OVER_LEVEL) * LOG_PER_DB,
        level_gains,
        _pad_bands(bands.width_fractions),
        _pad_bands(-np.log(compute_preemphasis_response(config, centres))),
        _pad_bands(compute_interpolation_matrix(get_voicing_bands().centres, centres)),
        pack_matrix(log_amplitude[:, :grid_size]),
        pack_matrix(phase[:, :grid_size]),
        pack_matrix(compute_interpolation_matrix(centres, get_noise_bands().centres) / 2),
        build_dispersion_tables(grid_size, _GRID_STEP_HZ, config.phase_scatter),
        get_noise_tables(),
    )


def _pad_bands(values: Array) -> Float32:
    padded = allocate_aligned(*values.shape[:-1], round_up(values.shape[-1]))
    padded[..., : values.shape[-1]] = values
    return padded


def create_vocoder_state(tables: VocoderTables) -> VocoderState:
    max_harmonics = round_up(int(tables.sample_rate / 2 / MIN_PITCH_HZ) + 1)
    previous, current = (
        FrameAmplitudes(allocate_aligned(2, max_harmonics), allocate_aligned(NOISE_BAND_COUNT))
        for _ in range(2)
    )
    band_width, grid_width = len(tables.band_widths), round_up(tables.grid_size, PANEL_COLUMNS)
    return VocoderState(
        previous,
        current,
        log_densities=allocate_aligned(_BATCH_FRAMES, band_width),
        harmonic_log_densities=allocate_aligned(_BATCH_FRAMES, band_width),
        noise_log_densities=allocate_aligned(_BATCH_FRAMES, band_width),
        log_amplitudes=allocate_aligned(_BATCH_FRAMES, grid_width),
        phases=allocate_aligned(_BATCH_FRAMES, grid_width),
        noise_log_gains=allocate_aligned(_BATCH_FRAMES, NOISE_BAND_COUNT),
        dispersed_phases=allocate_aligned(grid_width),
        ramps=allocate_aligned(max_harmonics, 4),
        noise=allocate_aligned(tables.hop + 2 * LANES),
    )


@kernel
def reset_vocoder(state: VocoderState, position: int) -> None:
    """Start a signal at the sample index `position`. Its first hop holds its first frame steady."""
    state.position, state.current.pitch = position, 0.0


@kernel
def _compute_log_densities(
    tables: VocoderTables, state: VocoderState, frames: FrameBuffer, frame: int, row: int
) -> None:
    """Write the log power densities of `frame`, relative to the floor, to `row` of `state`.

    The floor is subtracted, and the spectral contrast is sharpened at constant power. The result is
    de-emphasized, and divided between harmonics and noise by the voicing.
    """
    spectrum, log_densities = frames.log_spectra[frame], state.log_densities[row]
    power = sharpened_power = splat(0)
    for k in range(0, len(spectrum), LANES):
        log_density = load_partial(spectrum, k, len(spectrum) - k) * (1 / tables.power)
        density = exp(minimum(maximum(log_density, 0), tables.max_log_density))
        density = maximum(density - tables.floor_removed, _MIN_POWER_RATIO)
        sharpened, widths = log(density) * tables.sharpen, load(tables.band_widths, k)
        power, sharpened_power = power + density * widths, sharpened_power + exp(sharpened) * widths
        store(log_densities, k, sharpened)
    log_gain = log(splat(reduce_sum(power) / reduce_sum(sharpened_power)))
    for k in range(0, len(spectrum), LANES):
        log_density = load(log_densities, k) + log_gain + load(tables.log_deemphasis, k)
        voicing = splat(0)
        for band in range(VOICING_BAND_COUNT):
            excess = frames.band_voicing[frame, band] - np.float32(UNVOICED_CORRELATION)
            voicing = voicing + excess * load(tables.voicing_to_bands, (band, k))
        voicing = voicing * (1 / (VOICED_CORRELATION - UNVOICED_CORRELATION))
        voicing = minimum(maximum(voicing, _MIN_POWER_RATIO), 1 - _MIN_POWER_RATIO)
        store(log_densities, k, log_density)
        store(state.harmonic_log_densities, (row, k), log_density + log(voicing))
        store(state.noise_log_densities, (row, k), log_density + log(1 - voicing))


@inline
def _interpolate_grid(values: Float32_1D, position: float) -> float:
    low = np.uint32(position)
    return values[low] + (position - np.float32(low)) * (values[np.uint32(low + 1)] - values[low])


@kernel
def _advance_amplitudes(
    tables: VocoderTables,
    state: VocoderState,
    frames: FrameBuffer,
    frame: int,
    row: int,
    centre: int,
) -> None:
    """Move `state.current` to `previous`, and replace it with `frame` at the sample `centre`."""
    previous, current = state.previous, state.current
    copy_array(previous.harmonics, current.harmonics)
    copy_array(previous.noise_gains, current.noise_gains)
    previous.harmonic_count, previous.pitch = current.harmonic_count, current.pitch

    gain, log_pitch = tables.level_gains[frames.levels[frame]], frames.log_pitch[frame]
    for k in range(0, NOISE_BAND_COUNT, LANES):
        store(current.noise_gains, k, exp(load(state.noise_log_gains, (row, k))) * gain)
    current.pitch = compute_normalized_pitch(log_pitch, tables.sample_rate)
    step = np.float32(2 * current.pitch * tables.grid_size)
    count = current.harmonic_count = int((tables.grid_size - 1.001) / step) if gain else 0
    offsets, harmonics = tables.dispersion.offsets, current.harmonics
    log_amplitudes, phases = state.log_amplitudes[row], state.dispersed_phases
    offset_row = centre // tables.hop % len(offsets)
    for k in range(0, tables.grid_size, LANES):
        store(phases, k, load(state.phases, (row, k)) + load(offsets, (offset_row, k)))
    for k in range(count):
        harmonics[0, k] = _interpolate_grid(log_amplitudes, np.float32(k + 1) * step)
        harmonics[1, k] = _interpolate_grid(phases, np.float32(k + 1) * step)
    # A harmonic carries the power of the band around it, whose width is the pitch.
    scale = 2 * math.sqrt(current.pitch) * gain
    log_pitch_gain = _PITCH_GAIN_EXPONENT * clamp_log_pitch(log_pitch)
    for k in range(0, harmonics.shape[1], LANES):
        real = imaginary = splat(0)
        if k < count:
            amplitude = exp(load(harmonics, (0, k)) + log_pitch_gain) * scale
            cycles, index = load(harmonics, (1, k)), iota() + k
            real = select_less(index, count, amplitude * cos_cycles(cycles), 0)
            imaginary = select_less(index, count, amplitude * cos_cycles(cycles - 0.25), 0)
        store(harmonics, (0, k), real)
        store(harmonics, (1, k), imaginary)


@kernel
def _mix_noise(noise: NoiseTables, state: VocoderState, hop: int) -> None:
    """Write one hop of shaped noise to `state.noise`, from the index `state.position` % `LANES`."""
    table, old_gains, new_gains = (
        noise.samples,
        state.previous.noise_gains,
        state.current.noise_gains,
    )
    first_row, offset = divmod(state.position, LANES)
    for n in range(0, offset + hop, LANES):
        row, old, new = (first_row + n // LANES) % (NOISE_PERIOD // LANES), splat(0), splat(0)
        for band in range(NOISE_BAND_COUNT):
            values = load(table, (row, band, 0))
            old, new = old + values * old_gains[band], new + values * new_gains[band]
        store(state.noise, n, old + (iota() + (n - offset)) * (1 / hop) * (new - old))


@kernel
def _add_harmonics(state: VocoderState, start_phase: int, samples: Float32_1D) -> None:
    """Write one hop of `samples`: the harmonics plus the result of `_mix_noise`."""
    old, new, ramps = state.previous.harmonics, state.current.harmonics, state.ramps
    harmonic_count = max(state.previous.harmonic_count, state.current.harmonic_count)
    for k in range(harmonic_count):
        ramps[k, 0], ramps[k, 1] = old[0, k], new[0, k] - old[0, k]
        ramps[k, 2], ramps[k, 3] = old[1, k], new[1, k] - old[1, k]
    hop, pitch, noise = len(samples), state.previous.pitch, state.noise[state.position % LANES :]
    half_chirp_rate = (state.current.pitch - pitch) / (2 * hop)
    for n in range(0, hop, LANES):
        time = iota() + n
        fraction = time * (1 / hop)
        phase = start_phase / PHASE_STEPS_PER_CYCLE + time * (pitch + time * half_chirp_rate)
        cosine, sine = cos_cycles(phase), cos_cycles(phase - 0.25)
        # Horner's rule in e^(iφ) sums all the harmonics with one sine and one cosine.
        real = imaginary = splat(0)
        for k in range(harmonic_count - 1, -1, -1):
            j = np.uint64(k)
            a, b = ramps[j, 0] + fraction * ramps[j, 1], ramps[j, 2] + fraction * ramps[j, 3]
            real, imaginary = (
                a + real * cosine - imaginary * sine,
                b + real * sine + imaginary * cosine,
            )
        store_partial(samples, n, hop - n, load(noise, n) + real * cosine - imaginary * sine)


@kernel
def vocode_frames(
    tables: VocoderTables,
    state: VocoderState,
    frames: FrameBuffer,
    start: int,
    stop: int,
    samples: Float32_1D,
) -> None:
    """Write one hop to `samples` for each of the frames `start` to `stop`."""
    hop = tables.hop
    for first in range(start, stop, _BATCH_FRAMES):
        count = min(stop - first, _BATCH_FRAMES)
        for row in range(count):
            _compute_log_densities(tables, state, frames, first + row, row)
        matmul_into(state.log_densities, count, tables.bands_to_phase, state.phases)
        matmul_into(
            state.harmonic_log_densities, count, tables.bands_to_log_amplitude, state.log_amplitudes
        )
        matmul_into(state.noise_log_densities, count, tables.bands_to_noise, state.noise_log_gains)
        for row in range(count):
            frame = first + row
            if not state.current.pitch:
                _advance_amplitudes(tables, state, frames, frame, row, state.position)
            _advance_amplitudes(tables, state, frames, frame, row, state.position + hop)
            _mix_noise(tables.noise, state, hop)
            _add_harmonics(
                state, frames.start_phases[frame], samples[(frame - start) * hop :][:hop]
            )
            state.position += hop
