"""The side information that precedes the streams of a variable-rate payload.

Levels and voicing modes are run-length coded. The parameter enhancer infers voicing from the
envelope's dynamics at no cost in bits, but it would classify a sustained vowel as noise and a
whisper as voiced. Such runs are rare or long, so signalling their mode takes few bits.

A bare frame has about three bits of side information, which apply to all its blocks. With a
realtime codebook it has about one, because most frames omit the level.
"""

from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Int32, Int32_1D, UInt8_1D
from vqspeech.config import ModelConfig
from vqspeech.dsp.parameters import VoicingMode
from vqspeech.dsp.scales import LEVEL_COUNT
from vqspeech.entropy.range_coder import (
    RangeCoder,
    accumulate_frequencies,
    code_symbol,
    code_uniform,
)
from vqspeech.kernels import inline, kernel
from vqspeech.payload.symbols import SymbolBuffer, fill_values

# The rate class is a segment's quantized bit rate. The entropy model predicts stage counts from it.
RATE_CLASS_COUNT = 8
# Only this many blocks at the start of a background run are coded, to converge on its spectrum.
COMFORT_NOISE_CODED_BLOCKS = 2

# The most probable levels are silence and 27 to 38, which are −39 to −6 dB.
_LEVEL_FREQUENCIES = np.ones(LEVEL_COUNT, np.int64)
_LEVEL_FREQUENCIES[18:41] = 8
_LEVEL_FREQUENCIES[0] = _LEVEL_FREQUENCIES[27:39] = 48
_LEVEL_TABLE = accumulate_frequencies(_LEVEL_FREQUENCIES)
_LEVEL_CHANGE_TABLE = accumulate_frequencies([7, 1])
_MODE_RUN_TABLE = accumulate_frequencies([15, 1])
_LOW_SHELF_TABLE = accumulate_frequencies([44, 8, 3, 3, 2, 1, 1, 2])

# Silence, then −63 to −9 dB. The first codeword's gain compensates for the coarse steps.
FRAME_LEVELS = (0, 19, 22, 25, 28, 31, 34, 37)
_FRAME_LEVEL_TABLE = accumulate_frequencies([1, 1, 1, 2, 5, 10, 14, 5])
_FRAME_VOICED_TABLE = accumulate_frequencies([31, 1])
_FRAME_LOW_SHELF_TABLE = accumulate_frequencies([112, 6, 3, 3, 2, 1, 1, 2])
# A frame's rate class is not sent. It follows from the bits per block that remain after the cost of
# starting from a reset predictor.
_PREDICTOR_RESET_BITS = 28
_RATE_CLASS_THRESHOLDS = (13, 17, 22, 29, 38, 52, 72)
# A realtime frame of one block has a class for each of the usual sizes. The entropy model then
# spends few bits on the stage count, which the frame's size almost determines.
_REALTIME_CLASS_THRESHOLDS = (12, 20, 28, 36, 44, 56, 72)
# This is full scale. Above it, a corrupted level could make even the spectral floor loud.
MAX_REALTIME_LEVEL = 40
_LEVEL_OMITTED_TABLE = accumulate_frequencies([1, 7])


class SideInfo(NamedTuple):
    """Each block's level and voicing mode, and the segment's low shelf index and rate class."""

    levels: Int32
    voicing_modes: Int32
    low_shelf: int
    rate_class: int


def count_voicing_modes(config: ModelConfig) -> int:
    """Return the number of voicing modes that `config` can signal, including `NONE`."""
    return len(VoicingMode) if config.unvoiced_runs else VoicingMode.VOICED + 1


@inline
def find_run_end(values: Int32_1D, start: int, value: int) -> int:
    """Return the first index from `start` at which `values` is not `value`, or its length."""
    while start < len(values) and values[start] == value:
        start += 1
    return start


@kernel
def _code_levels(coder: RangeCoder, data: UInt8_1D, levels: Int32_1D) -> None:
    """Code each run's level, change flag and length."""
    start = 0
    while start < len(levels):
        end, remaining = find_run_end(levels, start, levels[start]), len(levels) - start - 1
        level = code_symbol(coder, data, _LEVEL_TABLE, levels[start])
        if remaining and code_symbol(coder, data, _LEVEL_CHANGE_TABLE, int(end < len(levels))):
            end = start + 1 + code_uniform(coder, data, remaining, end - start - 1)
        else:
            end = len(levels)
        fill_values(levels[start:end], level)
        start = end


@kernel
def _code_voicing_modes(
    coder: RangeCoder, data: UInt8_1D, mode_count: int, modes: Int32_1D
) -> None:
    """Code each run's flag, start, length and mode, then the end flag."""
    position = 0
    while position < len(modes):
        start = find_run_end(modes, position, VoicingMode.NONE.value)
        if not code_symbol(coder, data, _MODE_RUN_TABLE, int(start < len(modes))):
            start = len(modes)
        else:
            start = position + code_uniform(coder, data, len(modes) - position, start - position)
        fill_values(modes[position:start], VoicingMode.NONE.value)
        if start == len(modes):
            return
        end = find_run_end(modes, start, modes[start])
        position = start + 1 + code_uniform(coder, data, len(modes) - start, end - start - 1)
        mode = 1 + code_uniform(coder, data, mode_count - 1, modes[start] - 1)
        fill_values(modes[start:position], mode)


@kernel
def code_segment_side_info(
    coder: RangeCoder, data: UInt8_1D, mode_count: int, symbols: SymbolBuffer
) -> None:
    """Code the side information of a segment, for a model with `mode_count` voicing modes."""
    _code_levels(coder, data, symbols.levels[: symbols.block_count])
    _code_voicing_modes(coder, data, mode_count, symbols.voicing_modes[: symbols.block_count])
    symbols.low_shelf = code_symbol(coder, data, _LOW_SHELF_TABLE, symbols.low_shelf)
    symbols.rate_class = code_uniform(coder, data, RATE_CLASS_COUNT, symbols.rate_class)


@kernel
def set_frame_side_info(
    symbols: SymbolBuffer, block_count: int, level: int, is_voiced: bool, low_shelf: int
) -> None:
    """Give `symbols` the side information of a bare frame."""
    symbols.block_count, symbols.low_shelf, symbols.enhancement_class = block_count, low_shelf, 0
    fill_values(symbols.levels[:block_count], level)
    fill_values(symbols.voicing_modes[:block_count], int(is_voiced))


@kernel
def set_frame_size(symbols: SymbolBuffer, frame_bytes: int, is_realtime: bool) -> None:
    """Set the size of the bare frame in `symbols`, and the rate class that it implies."""
    bits = 8 * frame_bytes - (0 if is_realtime else _PREDICTOR_RESET_BITS)
    symbols.frame_bytes, symbols.rate_class = frame_bytes, 0
    for threshold in _REALTIME_CLASS_THRESHOLDS if is_realtime else _RATE_CLASS_THRESHOLDS:
        symbols.rate_class += threshold * symbols.block_count < bits


@kernel
def code_frame_side_info(
    coder: RangeCoder, data: UInt8_1D, is_realtime: bool, symbols: SymbolBuffer
) -> None:
    """Code the level, the voiced flag and the low shelf index of a bare frame.

    Unless `is_realtime`, the level is one of `FRAME_LEVELS`, and every frame has it.
    """
    level, low_shelf = int(symbols.levels[0]), symbols.low_shelf
    if not is_realtime:
        level_index = 0
        for frame_level in FRAME_LEVELS:
            level_index += int(frame_level < level)
        level = FRAME_LEVELS[code_symbol(coder, data, _FRAME_LEVEL_TABLE, level_index)]
    else:
        is_omitted = code_symbol(coder, data, _LEVEL_OMITTED_TABLE, int(not symbols.has_level))
        symbols.has_level = not is_omitted
        if symbols.has_level:
            level = min(code_symbol(coder, data, _LEVEL_TABLE, level), MAX_REALTIME_LEVEL)
    is_voiced = code_symbol(coder, data, _FRAME_VOICED_TABLE, symbols.voicing_modes[0]) > 0
    if symbols.has_level:
        low_shelf = code_symbol(coder, data, _FRAME_LOW_SHELF_TABLE, low_shelf)
    set_frame_side_info(symbols, symbols.block_count, level, is_voiced, low_shelf)
    set_frame_size(symbols, symbols.frame_bytes, is_realtime)
