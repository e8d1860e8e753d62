"""The orthonormal MDCT, as a windowed fold of 2N samples to N, followed by a DCT-IV.

Frame j of a recording has its window from sample (j − ½)N to (j + 1½)N.
"""

import math
from typing import Self

import numpy as np

from vqspeech.arrays import Derived, Float32_1D, Float32_3D
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.matmul import PANEL_COLUMNS, allocate_panels
from vqspeech.kernels.simd import LANES, cos_cycles, iota, store, truncate

# The window lies between the sine window (0) and that of Vorbis (1).
_WINDOW_STEEPNESS = 0.5


class MdctTables(Struct):
    """The `window` [2N], and the DCT-IV's matrix, which is its own inverse, as `panels`."""

    window: Float32_1D
    panels: Derived[Float32_3D]

    @classmethod
    def allocate(cls, hop: int) -> Self:
        """Return the tables for N = `hop`, which `prepare_mdct_tables` completes."""
        return cls(compute_window(hop), allocate_panels(hop, hop, use_int16=False))


def compute_window(hop: int) -> Float32_1D:
    """Return the window of 2 × `hop` samples, whose overlapping squares add up to 1."""
    ramp = (np.arange(hop) + 0.5) / hop
    ramp += _WINDOW_STEEPNESS * (np.sin(np.pi / 2 * ramp) ** 2 - ramp)
    return np.sin(np.pi / 2 * np.concatenate([ramp, ramp[::-1]])).astype(np.float32)


@kernel
def prepare_mdct_tables(tables: MdctTables) -> None:
    """Fill `tables.panels`."""
    hop = tables.panels.shape[1]
    period, scale = 8 * hop, math.sqrt(2 / hop)
    for row in range(hop):
        for column in range(0, hop, LANES):
            phases = (2 * (iota() + column) + 1) * (2 * row + 1)
            cycles = (phases - truncate(phases / period) * period) / period
            index = column // PANEL_COLUMNS, row, column % PANEL_COLUMNS
            store(tables.panels, index, cos_cycles(cycles) * scale)


@kernel
def fold_frame(window: Float32_1D, samples: Float32_1D, folded: Float32_1D) -> None:
    """Write the DCT-IV's input for the frame of 2N `samples` to `folded` [N]."""
    hop, half = len(window) // 2, len(window) // 4
    for n in range(half):
        inner, outer = window[half + n], window[half - 1 - n]
        folded[n] = -inner * samples[hop + half - 1 - n] - outer * samples[hop + half + n]
        folded[hop - 1 - n] = outer * samples[half - 1 - n] - inner * samples[half + n]


@kernel
def add_unfolded_frame(window: Float32_1D, folded: Float32_1D, samples: Float32_1D) -> None:
    """Add the transpose of `fold_frame` to 2N `samples`."""
    hop, half = len(window) // 2, len(window) // 4
    for n in range(half):
        inner, outer = window[half + n], window[half - 1 - n]
        samples[hop + half - 1 - n] -= inner * folded[n]
        samples[hop + half + n] -= outer * folded[n]
        samples[half - 1 - n] += outer * folded[hop - 1 - n]
        samples[half + n] -= inner * folded[hop - 1 - n]
