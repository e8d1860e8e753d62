"""A range coder that terminates a message in the fewest possible bytes.

A message is a number in [0, 1), written in base 256 without its trailing zeros. Each symbol narrows
the coding interval to the fraction [start, start + size) of `total`.

Every `code_…` kernel works in both directions, so that a format is stated once. An encoder writes
the `symbol` argument to `data`, and a decoder ignores it and reads from `data`. Both return the
symbol. Any byte string is a valid message.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Int32, Int32_1D, Int64_1D, UInt8_1D
from vqspeech.errors import VQSpeechError
from vqspeech.kernels import Struct, inline, kernel

MAX_TOTAL = 1 << 30
# No symbol adds more to a message, because its probability is at least 1 / `MAX_TOTAL`.
MAX_SYMBOL_BYTES = 4

_WINDOW_BYTES = 6
_WINDOW_BITS = 8 * _WINDOW_BYTES
_FULL_RANGE = 1 << _WINDOW_BITS
# The coder renormalizes by one byte while its range is below this.
_MIN_RANGE = _FULL_RANGE >> 8


class RangeCoder(Struct):
    """The state of an encoder or a decoder, which `start_encoding` or `start_decoding` sets."""

    is_decoding: bool = False
    # In the encoder, this is the interval's lower bound; in the decoder, it is the message's offset
    # from that bound.
    value: int = 0
    width: int = 0
    # The number of bytes that have left the window.
    position: int = 0
    # A carry can still change the bytes from `pending_start` to `position`, so they are not yet
    # written. The first is `pending_byte`, and the others are 255.
    pending_start: int = 0
    pending_byte: int = 0
    # The end of the last nonzero byte before `pending_start`.
    length: int = 0


@kernel
def start_encoding(coder: RangeCoder) -> None:
    """Reset `coder` to write a new message."""
    coder.is_decoding, coder.value, coder.width, coder.position = False, 0, _FULL_RANGE, 0
    # The byte at index −1 is the message's integer part, which is always 0.
    coder.pending_start, coder.pending_byte, coder.length = -1, 0, 0


@kernel
def start_decoding(coder: RangeCoder, data: UInt8_1D) -> None:
    """Reset `coder` to read the message `data`."""
    coder.is_decoding, coder.value, coder.width, coder.position = True, 0, _FULL_RANGE, 0
    for index in range(_WINDOW_BYTES):
        coder.value = coder.value << 8 | _read_byte(data, index)


@kernel
def copy_coder(destination: RangeCoder, source: RangeCoder) -> None:
    """Copy the state of `source`. Written bytes never change, so coding can resume from a copy."""
    destination.is_decoding, destination.position = source.is_decoding, source.position
    destination.value, destination.width = source.value, source.width
    destination.pending_start, destination.pending_byte = source.pending_start, source.pending_byte
    destination.length = source.length


@kernel
def count_coded_bits(coder: RangeCoder) -> float:
    """Return the code length in bits of all the symbols so far."""
    return 8 * coder.position + _WINDOW_BITS - math.log2(coder.width)


@inline
def _read_byte(data: UInt8_1D, index: int) -> int:
    return int(data[index]) if index < len(data) else 0


@kernel
def _write_pending_bytes(coder: RangeCoder, data: UInt8_1D, carry: int) -> int:
    """Write the pending bytes plus `carry` that fit in `data`, and return the new `length`."""
    length = coder.length
    for index in range(max(coder.pending_start, 0), coder.position):
        byte = ((coder.pending_byte if index == coder.pending_start else 255) + carry) & 255
        if index < len(data):
            data[index] = byte
        if byte:
            length = index + 1
    return length


@kernel
def finish_encoding(coder: RangeCoder, data: UInt8_1D) -> int:
    """Terminate the message in `data` and return its length, which may exceed that of `data`.

    `coder` is not modified, so more symbols can follow.
    """
    # The interval spans at least 1/256 of the window, so one more byte always falls inside it.
    alignment = _FULL_RANGE if -coder.value % _FULL_RANGE < coder.width else _MIN_RANGE
    top = (coder.value + -coder.value % alignment) // _MIN_RANGE
    length = _write_pending_bytes(coder, data, top >> 8)
    if not top & 255:
        return length
    if coder.position < len(data):
        data[coder.position] = top & 255
    return coder.position + 1


@inline
def peek_frequency(coder: RangeCoder, total: int) -> int:
    """Return a cumulative frequency in [0, `total`) that lies in a decoder's next interval."""
    return min(coder.value // (coder.width // total), total - 1)


@kernel
def code_interval(coder: RangeCoder, data: UInt8_1D, start: int, size: int, total: int) -> None:
    """Advance past a symbol's interval, which in a decoder contains `peek_frequency`'s result."""
    step = coder.width // total
    coder.width = step * size
    if coder.is_decoding:
        # The value exceeds the interval only for bytes that no encoder wrote.
        coder.value = min(coder.value - step * start, coder.width - 1)
    else:
        coder.value += step * start
    while coder.width < _MIN_RANGE:
        if coder.is_decoding:
            coder.value = coder.value << 8 | _read_byte(data, coder.position + _WINDOW_BYTES)
        else:
            top = coder.value // _MIN_RANGE
            if top != 255:
                coder.length = _write_pending_bytes(coder, data, top >> 8)
                coder.pending_start, coder.pending_byte = coder.position, top & 255
            coder.value = coder.value % _MIN_RANGE << 8
        coder.width <<= 8
        coder.position += 1


@kernel
def code_uniform(coder: RangeCoder, data: UInt8_1D, count: int, symbol: int) -> int:
    """Code one of `count` equally likely symbols."""
    if coder.is_decoding:
        symbol = peek_frequency(coder, count)
    code_interval(coder, data, symbol, 1, count)
    return symbol


@kernel
def code_symbol(coder: RangeCoder, data: UInt8_1D, cumulative: Int64_1D, symbol: int) -> int:
    """Code one symbol with the `cumulative` frequencies from `accumulate_frequencies`."""
    total = cumulative[-1]
    if coder.is_decoding:
        target, symbol, end = peek_frequency(coder, total), 0, len(cumulative) - 1
        while end - symbol > 1:
            middle = (symbol + end) // 2
            symbol, end = (middle, end) if cumulative[middle] <= target else (symbol, middle)
    start = cumulative[symbol]
    code_interval(coder, data, start, cumulative[symbol + 1] - start, total)
    return symbol


@kernel
def _code_symbols(
    coder: RangeCoder, data: UInt8_1D, cumulative: Int64_1D, symbols: Int32_1D
) -> None:
    for index in range(len(symbols)):
        symbols[index] = code_symbol(coder, data, cumulative, symbols[index])


def accumulate_frequencies(frequencies: ArrayLike) -> Int64_1D:
    """Validate `frequencies`, and return their cumulative sums with a leading 0."""
    table = np.asarray(frequencies)
    if table.ndim != 1 or table.dtype.kind not in "iu" or not table.size or table.min() < 0:
        raise VQSpeechError("frequencies must be a list of non-negative integers")
    if not 0 < table.sum(dtype=np.float64) <= MAX_TOTAL:
        raise VQSpeechError(f"the sum of frequencies must be from 1 to {MAX_TOTAL}: rescale them")
    return np.concatenate([[0], np.cumsum(table, dtype=np.int64)])


def encode_symbols(symbols: ArrayLike, frequencies: ArrayLike) -> bytes:
    """Range-code `symbols`, whose probabilities are proportional to the integer `frequencies`."""
    cumulative = accumulate_frequencies(frequencies)
    indices = np.asarray(symbols, np.int64).ravel()
    if ((indices < 0) | (indices >= len(cumulative) - 1)).any():
        raise VQSpeechError(
            f"symbols must be from 0 to {len(cumulative) - 2}, since they index frequencies"
        )
    if not np.diff(cumulative)[indices].all():
        raise VQSpeechError(
            "a symbol of frequency 0 cannot be coded: set its frequency to 1 or more"
        )
    coder, data = RangeCoder(), np.empty(MAX_SYMBOL_BYTES * len(indices) + 1, np.uint8)
    start_encoding(coder)
    _code_symbols(coder, data, cumulative, indices.astype(np.int32))
    return data[: finish_encoding(coder, data)].tobytes()


def decode_symbols(data: bytes, count: int, frequencies: ArrayLike) -> Int32:
    """Return the `count` symbols that `encode_symbols` coded with the same `frequencies`."""
    coder, message, symbols = RangeCoder(), np.frombuffer(data, np.uint8), np.zeros(count, np.int32)
    start_decoding(coder, message)
    _code_symbols(coder, message, accumulate_frequencies(frequencies), symbols)
    return symbols
