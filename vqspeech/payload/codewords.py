"""The stored representation of codewords, and their log spectra."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from vqspeech.arrays import (
    Array,
    Derived,
    Float32,
    Float32_1D,
    Float32_2D,
    Int8_1D,
    Int8_3D,
    UInt16_2D,
    UInt16_3D,
)
from vqspeech.kernels import Struct, inline, strict_kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.simd import LANES, load, log, maximum, round_up, splat, store_partial
from vqspeech.mce.lpc import levinson
from vqspeech.utils.fork_safety import cached_property

# The largest float16 below 1, so that a filter stays stable after rounding.
MAX_STORED_REFLECTION = 1 - 2**-11
# This limits a spectral peak to 120 dB, where |A|² would otherwise round to 0.
_MIN_INVERSE_SPECTRUM = 1e-12
# The exponent bias of float32 exceeds that of float16 by 112.
_FLOAT16_EXPONENT_SCALE = 2.0**112
_FLOAT16_MIN_STEP = 2.0**-24
# A compact codeword's reflection coefficients are int8 multiples of 2^−shift, which float16 holds.
COMPACT_SHIFT_RANGE, MAX_COMPACT_MANTISSA = (7, 14), 127


class CodewordTables(Struct):
    """`Codewords` as float16 bit patterns, and their log spectra in `band_count` bands.

    Compact codewords have `mantissas` and `shifts`, and others `reflections`. The rest are empty.
    """

    reflections: UInt16_3D
    mantissas: Int8_3D
    shifts: Int8_1D
    log_gains: UInt16_2D
    band_count: int
    half_angle_phasors: Float32_2D  # cos(ω/2) and sin(ω/2) of each band, padded to full vectors
    # The phasors' rounded magnitudes scale every codeword's |A|² alike, which the predictor would
    # accumulate. This is the log of that factor in each band.
    log_phasor_gains: Float32_1D
    log_spectra: Derived[Float32_2D]  # [codewords, frames × bands], zero-padded to full vectors


@inline
def decode_float16(bits: int) -> np.float32:
    """Return the finite float16 whose bit pattern is `bits`."""
    if not bits & 0x7C00:
        # The product below would have a denormal operand, which a host may flush to zero.
        return np.float32((-1.0 if bits & 0x8000 else 1.0) * (bits & 0x3FF) * _FLOAT16_MIN_STEP)
    pattern = np.int32((bits & 0x8000) << 16 | (bits & 0x7FFF) << 13)
    return pattern.view(np.float32) * np.float32(_FLOAT16_EXPONENT_SCALE)


@strict_kernel
def prepare_codewords(tables: CodewordTables) -> None:
    """Fill `tables.log_spectra` with log(g / |A|²) for every frame of every codeword.

    With C = A·e^(jmω/2) at order m, the step-up recursion rotates C by ω/2, then scales its real
    part by 1 + k and its imaginary part by 1 − k. Unlike a sum over the coefficients of A, this
    stays accurate in float32 at a sharp resonance.
    """
    band_count, phasors, one = tables.band_count, tables.half_angle_phasors, np.float32(1)
    is_compact, order = len(tables.shifts) > 0, tables.reflections.shape[2]
    for codeword in range(len(tables.log_gains)):
        scale = one / np.float32(1 << tables.shifts[codeword]) if is_compact else one
        for frame in range(tables.log_gains.shape[1]):
            log_gain = decode_float16(tables.log_gains[codeword, frame])
            for band in range(0, band_count, LANES):
                cosine, sine = load(phasors, (0, band)), load(phasors, (1, band))
                real, imaginary = splat(1), splat(0)
                for m in range(order):
                    if is_compact:
                        k = np.float32(tables.mantissas[codeword, frame, m]) * scale
                    else:
                        k = decode_float16(tables.reflections[codeword, frame, m])
                    real, imaginary = (
                        (real * cosine - imaginary * sine) * (one + k),
                        (real * sine + imaginary * cosine) * (one - k),
                    )
                inverse = maximum(real * real + imaginary * imaginary, _MIN_INVERSE_SPECTRUM)
                index = codeword, frame * band_count + band
                values = log_gain + (load(tables.log_phasor_gains, band) - log(inverse))
                store_partial(tables.log_spectra, index, band_count - band, values)


@dataclass(frozen=True, eq=False, repr=False)
class Codewords:
    """A set of codewords, each of which is one all-pole spectrum per frame of a block."""

    reflections: Array  # float16 [codewords, frames, order]
    log_gains: Array  # float16 [codewords, frames]

    @classmethod
    def from_autocorrelations(cls, autocorrelations: Array) -> Self:
        """Fit all-pole models to `autocorrelations` [codewords, frames, order + 1]."""
        reflections, energies = levinson(autocorrelations)
        reflections = np.clip(reflections, -MAX_STORED_REFLECTION, MAX_STORED_REFLECTION)
        return cls(reflections.astype(np.float16), np.log(energies).astype(np.float16))

    @classmethod
    def from_compact(cls, mantissas: Array, shifts: Array, log_gains: Array) -> Self:
        """Return the codewords whose reflection coefficients are `mantissas` × 2^−`shifts`."""
        # Scaling a normal float16 by a power of two subtracts from its exponent field. That is
        # several times faster than NumPy's conversion to float16.
        bits = np.arange(256).astype(np.int8).astype(np.float16).view(np.uint16)
        bits = bits.take(mantissas.view(np.uint8))
        bits -= (mantissas != 0) * (shifts.astype(np.uint16) << 10)[:, None, None]
        codewords = cls(bits.view(np.float16), log_gains)
        vars(codewords)["_compact_form"] = mantissas, shifts
        return codewords

    def to_compact(self) -> tuple[Array, Array]:
        """Return the rounded int8 mantissas of `reflections`, and each codeword's int8 shift."""
        return self._compact_form

    @cached_property
    def _compact_form(self) -> tuple[Array, Array]:
        reflections, limit = self.reflections.astype(np.float32), MAX_COMPACT_MANTISSA
        peaks = np.abs(reflections).max(axis=(1, 2), initial=1e-9)
        shifts = np.clip(np.floor(np.log2(limit / peaks)), *COMPACT_SHIFT_RANGE).astype(np.int8)
        mantissas = np.rint(np.ldexp(reflections, shifts[:, None, None]))
        return np.clip(mantissas, -limit, limit).astype(np.int8), shifts

    def round_to_compact(self) -> Self:
        """Return the nearest codewords that `to_compact` represents exactly."""
        return self.from_compact(*self.to_compact(), self.log_gains)

    def __len__(self) -> int:
        return len(self.log_gains)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.reflections[rows], self.log_gains[rows])

    def build_tables(self, band_count: int, is_compact: bool = False) -> CodewordTables:
        """Return the prepared tables of these codewords in `band_count` bands."""
        half_angles = np.pi / 2 * (np.arange(round_up(band_count)) + 0.5) / band_count
        phasors = np.array([np.cos(half_angles), np.sin(half_angles)], np.float32)
        log_step_gains = np.log(np.square(phasors, dtype=np.float64).sum(axis=0))
        reflections = self.reflections[:0] if is_compact else self.reflections
        mantissas, shifts = (self if is_compact else self[:0]).to_compact()
        tables = CodewordTables(
            np.ascontiguousarray(reflections, np.float16).view(np.uint16),
            np.ascontiguousarray(mantissas),
            np.ascontiguousarray(shifts),
            np.ascontiguousarray(self.log_gains, np.float16).view(np.uint16),
            band_count,
            phasors,
            (self.reflections.shape[-1] * log_step_gains).astype(np.float32),
            allocate_aligned(len(self), round_up(self.log_gains.shape[1] * band_count)),
        )
        prepare_codewords(tables)
        return tables

    def compute_log_spectra(self, band_count: int) -> Float32:
        """Return the log spectra [codewords, frames, `band_count`]."""
        shape = *self.log_gains.shape, band_count
        return self.build_tables(band_count).log_spectra[:, : shape[1] * band_count].reshape(shape)
