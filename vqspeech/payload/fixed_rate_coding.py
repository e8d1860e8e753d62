"""The fixed-rate payload: a gain-normalised codeword, a gain and a pitch for every frame."""

import math

import numpy as np

from vqspeech.arrays import Derived, Float32_1D, Int32_2D, UInt8_1D
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.dsp.scales import (
    LEVEL_COUNT,
    LOG_PER_DB,
    MAX_PITCH_HZ,
    MIN_PITCH_HZ,
    NEUTRAL_PITCH_HZ,
)
from vqspeech.entropy.range_coder import RangeCoder, code_uniform
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.simd import (
    LANES,
    exp,
    load,
    load_partial,
    log,
    reduce_sum,
    splat,
    store_partial,
)
from vqspeech.payload.codewords import CodewordTables
from vqspeech.payload.symbols import Stream, SymbolBuffer, fill_values

LEVEL_BITS, GAIN_BITS, PITCH_BITS = 7, 5, 7
# The maximum gain index is the level of the segment's loudest frame, and index 0 is silence.
GAIN_STEP_DB, MAX_GAIN_INDEX = 2.25, 2**GAIN_BITS - 1
# Pitch index 0 is unvoiced, and the others are log-spaced.
PITCH_INDEX_COUNT = 2**PITCH_BITS
MIN_LOG_PITCH = math.log(MIN_PITCH_HZ / NEUTRAL_PITCH_HZ)
PITCH_STEP = math.log(MAX_PITCH_HZ / MIN_PITCH_HZ) / (PITCH_INDEX_COUNT - 2)


class FixedRateTables(Struct):
    """A fixed-rate model in the memory layout that the kernels read."""

    codewords: CodewordTables
    index_bits: int
    power: float
    floor_db: float
    width_fractions: Float32_1D  # of each band
    log_powers: Derived[Float32_1D]  # of each codeword's spectral density


@kernel
def compute_codeword_powers(tables: FixedRateTables) -> None:
    """Fill `tables.log_powers` from the prepared `tables.codewords`."""
    spectra, widths = tables.codewords.log_spectra, tables.width_fractions
    for codeword in range(len(spectra)):
        peak, powers = spectra[codeword, 0], splat(0)
        for band in range(len(widths)):
            peak = max(peak, spectra[codeword, band])
        for k in range(0, len(widths), LANES):
            densities = exp((load(spectra, (codeword, k)) - peak) * (1 / tables.power))
            powers = powers + densities * load_partial(widths, k, len(widths) - k)
        tables.log_powers[codeword] = peak / tables.power + math.log(reduce_sum(powers))


@inline
def count_fixed_rate_bytes(tables: FixedRateTables, frame_count: int) -> int:
    """Return the size of a payload of `frame_count` frames."""
    bits = LEVEL_BITS + frame_count * (tables.index_bits + GAIN_BITS + PITCH_BITS)
    return (bits + 7) // 8 if frame_count else 0


@kernel
def _code_frame_indices(
    coder: RangeCoder, data: UInt8_1D, bits: int, count: int, indices: Int32_2D
) -> None:
    """Code each frame's one index in `bits`. An index of `count` or more is read as the last."""
    for frame in range(len(indices)):
        indices[frame, 0] = min(code_uniform(coder, data, 1 << bits, indices[frame, 0]), count - 1)


@kernel
def code_fixed_rate_symbols(
    tables: FixedRateTables, symbols: SymbolBuffer, coder: RangeCoder, data: UInt8_1D
) -> None:
    """Code the segment's level, then every frame's codeword, every gain, and every pitch."""
    frame_count = symbols.block_count
    if not frame_count:
        return
    level = code_uniform(coder, data, 1 << LEVEL_BITS, symbols.levels[0])
    fill_values(symbols.levels[:frame_count], min(level, LEVEL_COUNT - 1))
    codewords = symbols.indices[Stream.ENVELOPE.value, :frame_count]
    _code_frame_indices(coder, data, tables.index_bits, len(tables.log_powers), codewords)
    for frame in range(frame_count):
        symbols.gains[frame] = code_uniform(coder, data, 1 << GAIN_BITS, symbols.gains[frame])
    pitches = symbols.indices[Stream.PITCH.value, :frame_count]
    _code_frame_indices(coder, data, PITCH_BITS, PITCH_INDEX_COUNT, pitches)


@inline
def _get_pitch_index(pitches: Int32_2D, frame: int) -> int:
    """Return the pitch index of `frame`, or if it is unvoiced, that of an adjacent frame.

    Voicing then fades without a glide.
    """
    if pitches[frame, 0]:
        return pitches[frame, 0]
    return max(pitches[max(frame - 1, 0), 0], pitches[min(frame + 1, len(pitches) - 1), 0])


@kernel
def reconstruct_fixed_rate_frames(
    tables: FixedRateTables, symbols: SymbolBuffer, blocks: BlockBuffer, start: int
) -> None:
    """Write the parameters of `symbols` to `blocks`, from the index `start`."""
    spectra, band_count = tables.codewords.log_spectra, len(tables.width_fractions)
    pitches = symbols.indices[Stream.PITCH.value, : symbols.block_count]
    for frame in range(symbols.block_count):
        block, gain = start + frame, symbols.gains[frame]
        codeword = symbols.indices[Stream.ENVELOPE.value, frame, 0]
        log_gain = (tables.floor_db + (gain - MAX_GAIN_INDEX) * GAIN_STEP_DB) * LOG_PER_DB
        offset = np.float32(log_gain - tables.log_powers[codeword])
        for k in range(0, band_count, LANES):
            densities = exp(load(spectra, (codeword, k)) * (1 / tables.power) + offset)
            log_spectrum = tables.power * log(densities + 1)
            store_partial(blocks.log_spectra, (block, k), band_count - k, log_spectrum)
        pitch = _get_pitch_index(pitches, frame)
        blocks.log_pitch[block, 0] = MIN_LOG_PITCH + PITCH_STEP * (pitch - 1)
        blocks.levels[block] = symbols.levels[frame] if gain else 0
        blocks.low_cuts[block], blocks.voicing_modes[block] = 0, int(pitches[frame, 0] > 0)
        fill_values(blocks.stage_counts[block], 1)
