"""Bit error correction for bare frames: shortened binary BCH codes over GF(2⁸).

A frame is split evenly into codewords. Each has its part of the payload, and then one parity byte
for each bit error that it corrects. Its first bit is the coefficient of the highest power of x.
A shortened code also detects most of the errors that it cannot correct.
"""

import math
from itertools import accumulate

import numpy as np

from vqspeech.arrays import Int32_2D, UInt8_1D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import clear_array, copy_array

# This is x⁸ + x⁴ + x³ + x² + 1, whose root α has the order 255.
_FIELD_POLYNOMIAL, _FIELD_ORDER = 0x11D, 255
_MAX_CODEWORD_BYTES = _FIELD_ORDER // 8
# The generator polynomial then fits in an int64.
_MAX_PARITY_BYTES = 7
# Losing 1% of the frames costs about as much quality as 8% of the bit rate.
_LOSS_COST = 8.0
# The rows of `BchCode.polynomials`.
_SYNDROMES, _LOCATOR, _PREVIOUS_LOCATOR, _SAVED_LOCATOR, _ROW_COUNT = range(5)

_POWERS = np.fromiter(
    accumulate(
        range(_FIELD_ORDER - 1), lambda x, _: x << 1 ^ _FIELD_POLYNOMIAL * (x >> 7), initial=1
    ),
    np.int32,
)
_LOGARITHMS = np.append(0, np.argsort(_POWERS)).astype(np.int32)
# The minimal polynomials of α, α³ ... α¹³.
_MINIMAL_POLYNOMIALS = (0x11D, 0x177, 0x1F3, 0x169, 0x1BD, 0x1E7, 0x12B)


class BchCode(Struct):
    """The code of a frame, with `parity_bytes` in each of `codeword_count` codewords.

    Attributes:
        polynomials: the decoder's scratch memory.
        generator: the generator polynomial, with the coefficient of xⁿ in bit n.
    """

    polynomials: Int32_2D
    codeword_count: int = 1
    parity_bytes: int = 0
    generator: int = 1


def create_bch_code() -> BchCode:
    """Return a code with no parity."""
    return BchCode(np.zeros((_ROW_COUNT, 2 * _MAX_PARITY_BYTES + 1), np.int32))


@kernel
def _compute_success_probability(bit_count: int, max_errors: int, bit_error_rate: float) -> float:
    """Return the probability of at most `max_errors` independent errors in `bit_count` bits."""
    total = term = (1 - bit_error_rate) ** bit_count
    for count in range(max_errors):
        term *= (bit_count - count) / (count + 1) * bit_error_rate / (1 - bit_error_rate)
        total += term
    return total


@inline
def _get_codeword_offset(byte_count: int, codeword_count: int, codeword: int) -> int:
    return byte_count * codeword // codeword_count


@kernel
def select_bch_code(code: BchCode, frame_bytes: int, bit_error_rate: float) -> int:
    """Make `code` the best trade of payload for lost frames, and return the payload's size."""
    code.codeword_count, code.parity_bytes, code.generator = 1, 0, 1
    min_count, max_utility = -(-frame_bytes // _MAX_CODEWORD_BYTES), -math.inf
    for count in range(min_count, frame_bytes if bit_error_rate else 0):
        bit_count = 8 * -(-frame_bytes // count)
        for parity_bytes in range(1, min(frame_bytes // count - 1, _MAX_PARITY_BYTES) + 1):
            success = _compute_success_probability(bit_count, parity_bytes, bit_error_rate) ** count
            utility = math.log(frame_bytes - count * parity_bytes) + _LOSS_COST * success
            if utility > max_utility:
                code.codeword_count, code.parity_bytes, max_utility = count, parity_bytes, utility
    for index in range(code.parity_bytes):
        product = 0
        for bit in range(9):
            product ^= (code.generator << bit) * (_MINIMAL_POLYNOMIALS[index] >> bit & 1)
        code.generator = product
    return frame_bytes - code.codeword_count * code.parity_bytes


@kernel
def _write_parity(code: BchCode, codeword: UInt8_1D) -> None:
    """Set the last bytes of `codeword`, so that it is a multiple of the generator."""
    remainder, degree = 0, 8 * code.parity_bytes
    clear_array(codeword[len(codeword) - code.parity_bytes :])
    for bit in range(8 * len(codeword)):
        remainder = remainder << 1 | int(codeword[bit >> 3]) >> (7 - bit % 8) & 1
        remainder ^= code.generator * (remainder >> degree)
    for index in range(code.parity_bytes):
        codeword[len(codeword) - 1 - index] = remainder >> 8 * index & 255


@kernel
def add_parity(code: BchCode, frame: UInt8_1D) -> None:
    """Replace the payload at the start of `frame` with its codewords."""
    for index in range(code.codeword_count - 1, -1, -1):
        start = _get_codeword_offset(len(frame), code.codeword_count, index)
        codeword = frame[start : _get_codeword_offset(len(frame), code.codeword_count, index + 1)]
        payload = frame[start - index * code.parity_bytes :]
        copy_array(codeword, payload[: len(codeword) - code.parity_bytes])
        _write_parity(code, codeword)


@inline
def _scale_element(element: int, exponent: int) -> int:
    """Return `element` × α to the power `exponent`."""
    return int(_POWERS[(_LOGARITHMS[element] + exponent) % _FIELD_ORDER]) if element else 0


@kernel
def _find_error_locator(code: BchCode) -> int:
    """Run the Berlekamp–Massey algorithm on the syndromes, and return the locator's degree."""
    syndromes, locator = code.polynomials[_SYNDROMES], code.polynomials[_LOCATOR]
    previous, saved = code.polynomials[_PREVIOUS_LOCATOR], code.polynomials[_SAVED_LOCATOR]
    locator[0] = previous[0] = 1
    degree, shift, previous_exponent = 0, 0, 0
    for step in range(2 * code.parity_bytes):
        discrepancy, shift = 0, shift + 1
        for k in range(degree + 1):
            if locator[k]:
                discrepancy ^= _scale_element(syndromes[step - k], _LOGARITHMS[locator[k]])
        if discrepancy:
            exponent = int(_LOGARITHMS[discrepancy])
            copy_array(saved, locator)
            for k in range(shift, len(locator)):
                locator[k] ^= _scale_element(previous[k - shift], exponent - previous_exponent)
            if 2 * degree <= step:
                copy_array(previous, saved)
                degree, shift, previous_exponent = step + 1 - degree, 0, exponent
    return degree


@kernel
def _correct_codeword(code: BchCode, codeword: UInt8_1D) -> bool:
    """Correct `codeword` in place, or return False if it has too many errors."""
    syndromes, locator = code.polynomials[_SYNDROMES], code.polynomials[_LOCATOR]
    clear_array(code.polynomials)
    for power in range(8 * len(codeword)):
        if codeword[len(codeword) - 1 - (power >> 3)] >> power % 8 & 1:
            for index in range(2 * code.parity_bytes):
                syndromes[index] ^= _POWERS[power * (index + 1) % _FIELD_ORDER]
    error_count, root_count = _find_error_locator(code), 0
    for power in range(8 * len(codeword) if error_count else 0):
        value = 0
        for k in range(error_count + 1):
            value ^= _scale_element(locator[k], -power * k)
        if not value:
            codeword[len(codeword) - 1 - (power >> 3)] ^= 1 << power % 8
            root_count += 1
    return root_count == error_count <= code.parity_bytes


@kernel
def correct_errors(code: BchCode, frame: UInt8_1D) -> int:
    """Move the corrected payload to the start of `frame`. Return its size, or 0 on failure."""
    size = 0
    for index in range(code.codeword_count):
        start = _get_codeword_offset(len(frame), code.codeword_count, index)
        codeword = frame[start : _get_codeword_offset(len(frame), code.codeword_count, index + 1)]
        if code.parity_bytes and not _correct_codeword(code, codeword):
            return 0
        copy_array(frame[size:], codeword[: len(codeword) - code.parity_bytes])
        size += len(codeword) - code.parity_bytes
    return size
