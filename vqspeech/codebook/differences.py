"""The range coding of a table's quantized differences from another table, and their application.

A value becomes base + step × difference, where the difference is an integer. That is computed in
float64 and rounded once to the table's type, so every machine reconstructs the same bits.
"""

import math
from enum import IntEnum

import numpy as np

from vqspeech.arrays import Int32_1D, UInt8_1D
from vqspeech.entropy.range_coder import (
    RangeCoder,
    code_interval,
    code_uniform,
    finish_encoding,
    peek_frequency,
    start_decoding,
    start_encoding,
)
from vqspeech.kernels import Struct, inline, kernel, strict_kernel
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.payload.codewords import decode_float16

MAX_DIFFERENCE_BITS = 24
# A symbol is the bit length of a difference's magnitude. Its context is the bit length of the
# squared mean magnitude, in units of 1 / `_MAGNITUDE_SCALE`, of recent values and of its column.
_SYMBOL_COUNT, _CONTEXT_COUNT = MAX_DIFFERENCE_BITS + 1, 32
_MAGNITUDE_SCALE, _MAX_MAGNITUDE, _MEAN_LENGTH = 8, 1 << 11, 16
# Each symbol's frequency starts at 1, and grows by this much when it occurs.
_FREQUENCY_INCREMENT = 16
# Wider tables share their column statistics.
_MAX_COLUMNS = 512
# The scratch array has each context's frequency increments and their sum, then the running sum of
# each column's magnitudes, then that of the recent magnitudes.
_COLUMNS_OFFSET = _CONTEXT_COUNT * (_SYMBOL_COUNT + 1)
DIFFERENCE_SCRATCH_VALUES = _COLUMNS_OFFSET + _MAX_COLUMNS + 1
_FLOAT16_STEPS_PER_UNIT, _FLOAT16_MANTISSA_BITS = 2.0**24, 10


class ValueType(IntEnum):
    """The type of a table's little-endian values. Each name is NumPy's, in upper case."""

    INT8 = 0
    INT16 = 1
    FLOAT16 = 2
    INT32 = 3
    FLOAT32 = 4


class TableChange(Struct):
    """How one table differs from its base.

    Attributes:
        value_type: a `ValueType`.
        step: the unit of the differences, or 0 if the data is the values themselves.
        min_value, max_value: the range that the result must be in.
    """

    value_type: int = 0
    value_count: int = 0
    column_count: int = 0
    step: float = 0.0
    min_value: float = 0.0
    max_value: float = 0.0


@inline
def get_value_size(value_type: int) -> int:
    return 1 if value_type == ValueType.INT8 else 2 if value_type <= ValueType.FLOAT16 else 4


@inline
def _count_bits(value: int) -> int:
    bit_count = 0
    while value >> bit_count:
        bit_count += 1
    return bit_count


@inline
def _code_bit_length(coder: RangeCoder, data: UInt8_1D, increments: Int32_1D, symbol: int) -> int:
    """Code `symbol` with the adaptive frequencies 1 + `increments`, and update those."""
    total, start = increments[_SYMBOL_COUNT] + _SYMBOL_COUNT, 0
    if coder.is_decoding:
        target, symbol = peek_frequency(coder, total), 0
        while start + increments[symbol] < target:
            start, symbol = start + increments[symbol] + 1, symbol + 1
    else:
        for earlier in range(symbol):
            start += increments[earlier] + 1
    code_interval(coder, data, start, increments[symbol] + 1, total)
    increments[symbol] += _FREQUENCY_INCREMENT
    increments[_SYMBOL_COUNT] += _FREQUENCY_INCREMENT
    return symbol


@kernel
def _code_difference(
    coder: RangeCoder, data: UInt8_1D, scratch: Int32_1D, column: int, difference: int
) -> int:
    """Code the bit length of `difference`, and then its remaining bits and its sign."""
    column_index, recent_index = _COLUMNS_OFFSET + column % _MAX_COLUMNS, len(scratch) - 1
    mean = (scratch[column_index] + scratch[recent_index]) // (2 * _MEAN_LENGTH)
    increments = scratch[_count_bits(mean * mean) * (_SYMBOL_COUNT + 1) :]
    magnitude, is_negative = abs(difference), int(difference < 0)
    bit_count = _code_bit_length(coder, data, increments, _count_bits(magnitude))
    if bit_count:
        count = 1 << bit_count
        rest = code_uniform(coder, data, count, 2 * magnitude + is_negative - count)
        magnitude, is_negative = (rest + count) >> 1, rest & 1
    for index in (column_index, recent_index):
        scaled = _MAGNITUDE_SCALE * min(magnitude, _MAX_MAGNITUDE)
        scratch[index] += scaled - scratch[index] // _MEAN_LENGTH
    return -magnitude if is_negative else magnitude


@kernel
def encode_differences(
    differences: Int32_1D, column_count: int, coder: RangeCoder, scratch: Int32_1D, data: UInt8_1D
) -> int:
    """Write `differences` to `data`, and return their size, which may exceed that of `data`."""
    clear_array(scratch)
    start_encoding(coder)
    for index, difference in enumerate(differences):
        _code_difference(coder, data, scratch, index % column_count, difference)
    return finish_encoding(coder, data)


@strict_kernel
def decode_float32(bits: int) -> float:
    """Return the float32 whose bit pattern is `bits`."""
    return float(np.int32(bits).view(np.float32))


@strict_kernel
def _encode_float32(value: float) -> int:
    return int(np.float32(value).view(np.int32))


@strict_kernel
def _read_value(table: UInt8_1D, value_type: int, index: int) -> float:
    size, bits = get_value_size(value_type), 0
    for byte in range(size):
        bits |= np.int64(table[index * size + byte]) << 8 * byte  # type: ignore[assignment]
    if value_type == ValueType.FLOAT16:
        return float(decode_float16(bits))
    if value_type == ValueType.FLOAT32:
        return decode_float32(bits)
    return float(bits - (bits >> 8 * size - 1 << 8 * size))


@inline
def _encode_float16(value: float) -> int:
    """Return the bits of the float16 nearest to `value`. A tie rounds away from 0."""
    magnitude = abs(value) * _FLOAT16_STEPS_PER_UNIT
    exponent = _count_bits(int(magnitude) >> _FLOAT16_MANTISSA_BITS + 1)
    mantissa = int(magnitude / (1 << exponent) + 0.5)
    return (0x8000 if value < 0 else 0) | (exponent << _FLOAT16_MANTISSA_BITS) + mantissa


@inline
def _write_value(table: UInt8_1D, value_type: int, index: int, value: float) -> None:
    if value_type == ValueType.FLOAT16:
        bits = _encode_float16(value)
    elif value_type == ValueType.FLOAT32:
        bits = _encode_float32(value)
    else:
        bits = math.floor(value + 0.5)
    size = get_value_size(value_type)
    for byte in range(size):
        table[index * size + byte] = bits >> 8 * byte & 255


@strict_kernel
def apply_table_change(
    change: TableChange, data: UInt8_1D, coder: RangeCoder, scratch: Int32_1D, table: UInt8_1D
) -> bool:
    """Apply `data` to the base values in `table`, and return whether all results are in range.

    `table`, and `data` if `change.step` is 0, must hold `change.value_count` values.
    """
    value_type = change.value_type
    if not change.step:
        copy_array(table, data)
        for index in range(change.value_count):
            if not change.min_value <= _read_value(table, value_type, index) <= change.max_value:
                return False
        return True
    clear_array(scratch)
    start_decoding(coder, data)
    for index in range(change.value_count):
        difference = _code_difference(coder, data, scratch, index % change.column_count, 0)
        if difference != 0:
            value = _read_value(table, value_type, index) + change.step * difference
            if not change.min_value <= value <= change.max_value:
                return False
            _write_value(table, value_type, index, value)
    return True
