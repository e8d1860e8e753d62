"""The vocoder's excitation: the fundamental's phase, the harmonics' phase offsets, and noise."""

import hashlib
import math
from functools import lru_cache

import numpy as np

from vqspeech.arrays import (
    Array,
    Derived,
    Float32_1D,
    Float32_2D,
    Float32_3D,
    Int32_1D,
    UInt8_2D,
)
from vqspeech.dsp.bands import VOICING_BAND_COUNT, BandGrid, create_warped_bands
from vqspeech.dsp.scales import MAX_PITCH_HZ, MIN_PITCH_HZ, NEUTRAL_PITCH_HZ
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.fft import (
    FftPlan,
    FftWorkspace,
    create_fft_workspace,
    get_fft_plan,
    invert_lanes,
)
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import LANES, cos_cycles, iota, load, round_up, store
from vqspeech.synthesis.frames import FrameBuffer

# The phase accumulator is an integer, so that its value does not depend on the chunking.
PHASE_STEPS_PER_CYCLE = 1 << 32
# A band is all noise at the first correlation, and all harmonics at the second.
UNVOICED_CORRELATION, VOICED_CORRELATION = 0.2, 0.7
_MIN_LOG_PITCH = math.log(MIN_PITCH_HZ / NEUTRAL_PITCH_HZ)
_MAX_LOG_PITCH = math.log(MAX_PITCH_HZ / NEUTRAL_PITCH_HZ)

# Two seconds at 8 kHz, which is too long for the repetition to be audible under speech.
NOISE_PERIOD = 1 << 14
NOISE_BAND_COUNT, _NOISE_WARP = 32, 0.35
# The FFT size for flattening a noise band's envelope. It exceeds the bin count of the widest band.
_ENVELOPE_FFT_SIZE = 2048
_POLYPHASE_FFT_SIZE = NOISE_PERIOD // LANES

# Harmonics in pure minimum phase sound buzzy, so two random offsets are added. Each pair is the
# maximum offset in cycles, and the frequency in Hz from which that maximum applies.
_DISPERSION, _JITTER = (0.45, 800.0), (0.25, 3000.0)
_DISPERSION_STEP_HZ = 250.0
_JITTER_PERIOD_FRAMES = 251
_BYTE_VALUE_COUNT = 256


class PhaseAccumulator(Struct):
    """The fundamental's `phase` at the last frame's centre, and its `pitch` in cycles per sample.

    `pitch` is 0 before the first frame. With `has_restarts`, each unvoiced frame resets the phase,
    which makes it independent of where decoding began.
    """

    sample_rate: int
    hop: int
    has_restarts: bool
    phase: int = 0
    pitch: float = 0.0


class NoiseTables(Struct):
    """Periodic noise of unit power density in each of `NOISE_BAND_COUNT` bands.

    Attributes:
        spectrum: [bins, 2], the complex spectrum of all bands, which do not overlap.
        edges: the first bin of each band, and the end of the last.
        samples: [`NOISE_PERIOD` / `LANES`, bands, `LANES`], the order in which the vocoder reads.
    """

    spectrum: Float32_2D
    edges: Int32_1D
    plan: FftPlan
    workspace: FftWorkspace
    samples: Derived[Float32_3D]


class DispersionTables(Struct):
    """Offsets in cycles for the harmonics' phases, on a uniform frequency grid.

    A constant term spreads each pitch pulse in time, as reverberation does. A jitter that changes
    with each frame makes the high harmonics less periodic.

    Attributes:
        offsets: [frames, grid points], periodic, equal to `constants + jitter * jitter_scales`.
    """

    constants: Float32_1D
    jitter: UInt8_2D
    jitter_scales: Float32_1D
    offsets: Derived[Float32_2D]


@inline
def clamp_log_pitch(log_pitch: float) -> float:
    """Return `log_pitch` as float64 within the vocoder's range. NaN gives the minimum."""
    return min(log_pitch, _MAX_LOG_PITCH) if log_pitch > _MIN_LOG_PITCH else _MIN_LOG_PITCH


@inline
def compute_normalized_pitch(log_pitch: float, sample_rate: int) -> float:
    """Convert `log_pitch`, which is relative to the neutral pitch, to cycles per sample."""
    return NEUTRAL_PITCH_HZ * math.exp(clamp_log_pitch(log_pitch)) / sample_rate


@kernel
def accumulate_phase(accumulator: PhaseAccumulator, frames: FrameBuffer, frame_count: int) -> None:
    """Integrate the pitch of the first `frame_count` of `frames`, and set their `start_phases`."""
    for frame in range(frame_count):
        pitch = compute_normalized_pitch(frames.log_pitch[frame], accumulator.sample_rate)
        previous_pitch = accumulator.pitch if accumulator.pitch else pitch
        steps = int((previous_pitch + pitch) * (accumulator.hop * PHASE_STEPS_PER_CYCLE // 2))
        frames.start_phases[frame], accumulator.pitch = accumulator.phase, pitch
        is_unvoiced = True
        for band in range(VOICING_BAND_COUNT):
            is_unvoiced &= frames.band_voicing[frame, band] <= np.float32(UNVOICED_CORRELATION)
        phase = (accumulator.phase + steps) % PHASE_STEPS_PER_CYCLE
        accumulator.phase = 0 if is_unvoiced and accumulator.has_restarts else phase


def _generate_bytes(seed: str, count: int) -> Array:
    """Return `count` pseudorandom bytes. Changing a `seed` changes decoded samples.

    A hash is used because, unlike a library's generator, it is the same in every version.
    """
    return np.frombuffer(bytearray(hashlib.shake_128(seed.encode()).digest(count)), np.uint8)


def get_noise_bands() -> BandGrid:
    return create_warped_bands(NOISE_BAND_COUNT, _NOISE_WARP)


@lru_cache(maxsize=1)
def get_noise_tables() -> NoiseTables:
    bands = get_noise_bands()
    edges = np.maximum(np.round(bands.edges * NOISE_PERIOD), 1).astype(np.int32)
    unit_circle = np.exp(2j * np.pi / _BYTE_VALUE_COUNT * np.arange(_BYTE_VALUE_COUNT))
    spectrum = unit_circle[_generate_bytes("vqspeech noise", NOISE_PERIOD // 2)]
    for band, width_fraction in enumerate(bands.width_fractions):
        bins = spectrum[edges[band] : edges[band + 1]]
        # Narrowband noise fluctuates. Flattening its temporal envelope leaves only the decoded one.
        analytic_signal = np.fft.ifft(bins, _ENVELOPE_FFT_SIZE)
        bins[:] = np.fft.fft(analytic_signal / np.abs(analytic_signal))[: len(bins)]
        bins *= math.sqrt(width_fraction / 2 / np.sum(np.abs(bins) ** 2))
    tables = NoiseTables(
        spectrum.astype(np.complex64).view(np.float32).reshape(-1, 2),
        edges,
        get_fft_plan(_POLYPHASE_FFT_SIZE),
        create_fft_workspace(_POLYPHASE_FFT_SIZE),
        allocate_aligned(_POLYPHASE_FFT_SIZE, NOISE_BAND_COUNT, LANES),
    )
    prepare_noise_tables(tables)
    return tables


@kernel
def prepare_noise_tables(tables: NoiseTables) -> None:
    """Fill `tables.samples` with the inverse FFT of each band.

    Lane l computes the samples l, l + `LANES` and so on. Its spectrum is the band's, advanced by l
    samples and aliased to the decimated rate. The resulting lane array is the signal in order.
    """
    size, aliased = _POLYPHASE_FFT_SIZE, tables.workspace.spectrum
    for band in range(NOISE_BAND_COUNT):
        clear_array(aliased)
        for k in range(tables.edges[band], tables.edges[band + 1]):
            cycles, a, b = iota() * (k / NOISE_PERIOD), tables.spectrum[k, 0], tables.spectrum[k, 1]
            cosine, sine = cos_cycles(cycles), cos_cycles(cycles - 0.25)
            real, imaginary = a * cosine - b * sine, a * sine + b * cosine
            for alias, sign in ((k % size, 1), (-k % size, -1)):
                if alias <= size // 2:
                    row = 2 * alias
                    store(aliased, (row, 0), load(aliased, (row, 0)) + real)
                    store(aliased, (row + 1, 0), load(aliased, (row + 1, 0)) + imaginary * sign)
        invert_lanes(tables.plan, tables.workspace)
        for row in range(size):
            store(tables.samples, (row, band, 0), load(tables.workspace.signal, (row, 0)))
    # Zeros take no space in a model file.
    clear_array(aliased)
    clear_array(tables.workspace.signal)


def build_dispersion_tables(grid_size: int, step_hz: float, scale: float) -> DispersionTables:
    """Return offsets times `scale` for `grid_size` frequencies that are `step_hz` apart."""
    grid_hz = step_hz * np.arange(grid_size)
    knots_hz = np.arange(0, grid_hz[-1] + _DISPERSION_STEP_HZ, _DISPERSION_STEP_HZ)
    knots = _generate_bytes("vqspeech dispersion", len(knots_hz)) * (2 / _BYTE_VALUE_COUNT) - 1
    constant_limits, jitter_limits = (
        scale * max_cycles * np.minimum(grid_hz / corner_hz, 1)
        for max_cycles, corner_hz in (_DISPERSION, _JITTER)
    )
    constants = np.interp(grid_hz, knots_hz, knots) * constant_limits - jitter_limits
    tables = DispersionTables(
        constants.astype(np.float32),
        _generate_bytes("vqspeech jitter", _JITTER_PERIOD_FRAMES * grid_size).reshape(
            -1, grid_size
        ),
        (jitter_limits * (2 / _BYTE_VALUE_COUNT)).astype(np.float32),
        allocate_aligned(_JITTER_PERIOD_FRAMES, round_up(grid_size)),
    )
    prepare_dispersion_tables(tables)
    return tables


@kernel
def prepare_dispersion_tables(tables: DispersionTables) -> None:
    constants, scales = tables.constants, tables.jitter_scales
    for frame in range(len(tables.jitter)):
        jitter, offsets = tables.jitter[frame], tables.offsets[frame]
        for point in range(len(jitter)):
            offsets[point] = constants[point] + np.float32(jitter[point]) * scales[point]
