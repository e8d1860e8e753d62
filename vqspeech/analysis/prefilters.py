"""The filters in front of a segment's analysis: inverse low shelf, high-pass and pitch band.

A recursive filter is slow sample by sample, because each output waits for the previous one. Here a
pair of biquads is one matrix of `LANES` × `LANES`. It maps the next 12 inputs and the pair's 4
states to the next 12 outputs and the new states.
"""

import numpy as np

from vqspeech.analysis.statistics import compute_mean
from vqspeech.arrays import (
    Float32,
    Float32_1D,
    Float32_2D,
    Float32_3D,
    Float32Scalar,
    Float64,
    Int32_1D,
)
from vqspeech.config import Config
from vqspeech.dsp.filters import (
    FILTER_STATE_THRESHOLD,
    LOW_CUT_COUNT,
    compute_butterworth_poles,
    create_biquads,
    design_low_cut_filter,
)
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.simd import LANES, Vector, absolute, load, select_less, store

# The high-pass removes DC and rumble, and attenuates the lowest voices' fundamental by 2 dB.
_DC_CUTOFF_HZ = 45.0
# This band has the harmonics that indicate pitch best, and excludes mains hum.
_PITCH_BAND_HZ = (80.0, 900.0)
# Adding the rectified signal with this gain regenerates a fundamental that the channel removed.
_RECTIFIER_GAIN = 3.0
# The mean of this many samples is subtracted first, so that a DC offset causes no transient.
_INITIAL_MEAN_SAMPLES = 256
# Without a fade-in, an abrupt start would be coded as a click, and the inverse shelf would turn it
# into a low-frequency transient.
_FADE_SECONDS = 0.01
_STATE_COUNT = 4
_STEP_SAMPLES = LANES - _STATE_COUNT


class PrefilterTables(Struct):
    """The filters, as matrices [inputs, outputs] of biquad pairs.

    Attributes:
        inverse_shelves: the pairs of every inverse low shelf. Those of shelf n are from
            `shelf_offsets[n]` to `shelf_offsets[n + 1]`.
        fade_in: the gains of the first samples.
    """

    high_pass: Float32_2D
    pitch_band_pass: Float32_2D
    inverse_shelves: Float32_3D
    shelf_offsets: Int32_1D
    fade_in: Float32_1D
    preemphasis: Float32Scalar


def convert_biquad_pairs(sections: Float64) -> Float32:
    """Return a matrix for each consecutive pair of `sections`, whose poles must be complex.

    A section is realized as s ← pole · s + x, y = b0 · x + Re(residue · s). Unlike the direct
    forms, this stays accurate in float32 for a pole near 1.
    """
    b0, b1, b2, a1, a2 = sections.reshape(-1, 2, 5, 1).transpose(2, 1, 0, 3)
    poles = -a1 / 2 + 1j * np.sqrt(a2 - a1**2 / 4)
    residues = ((b1 - b0 * a1) * poles + b2 - b0 * a2) / (1j * poles.imag)
    # Each row of the result is the response to one unit input or state.
    units = np.eye(LANES)
    states = list(units[_STEP_SAMPLES::2] + 1j * units[_STEP_SAMPLES + 1 :: 2])
    columns = []
    for values in units[:_STEP_SAMPLES]:
        for k, state in enumerate(states):
            states[k] = poles[k] * state + values
            values = b0[k] * values + (residues[k] * state).real
        columns.append(values)
    columns += [part for state in states for part in (state.real, state.imag)]
    return np.stack(columns, axis=-1, out=allocate_aligned(len(sections) // 2, LANES, LANES))


def build_prefilter_tables(config: Config) -> PrefilterTables:
    """Return the filters for `config.sample_rate` and `config.preemphasis`."""
    sample_rate = config.sample_rate
    # The DC high-pass is one biquad, so it is paired with one whose zeros cancel its poles.
    corners_hz = _DC_CUTOFF_HZ, _DC_CUTOFF_HZ, *_PITCH_BAND_HZ
    poles = np.concatenate([compute_butterworth_poles(2, hz, sample_rate) for hz in corners_hz])
    high_pass, low_pass = [1, -2, 1], np.array([1, 2, 1]) * poles[-1].sum() / 4
    sections = create_biquads(np.array([high_pass, poles[1], high_pass, low_pass]), poles)
    shelves = [design_low_cut_filter(n, sample_rate, inverse=True) for n in range(LOW_CUT_COUNT)]
    matrices = convert_biquad_pairs(np.concatenate([sections, *shelves]))
    fade_length = round(_FADE_SECONDS * sample_rate)
    return PrefilterTables(
        high_pass=matrices[0],
        pitch_band_pass=matrices[1],
        inverse_shelves=matrices[2:],
        shelf_offsets=np.cumsum([0, *(len(shelf) // 2 for shelf in shelves)], dtype=np.int32),
        fade_in=np.hanning(2 * fade_length)[:fade_length].astype(np.float32),
        preemphasis=config.preemphasis,
    )


@inline
def _multiply_four_rows(matrix: Float32_2D, row: int, values: Float32_1D, index: int) -> Vector:
    """Return the product of the four `values` from `index` with the rows of `matrix` from `row`."""
    a, b = values[np.uint64(index)], values[np.uint64(index + 1)]
    c, d = values[np.uint64(index + 2)], values[np.uint64(index + 3)]
    first_half = a * load(matrix, (row, 0)) + b * load(matrix, (row + 1, 0))
    return first_half + (c * load(matrix, (row + 2, 0)) + d * load(matrix, (row + 3, 0)))


@kernel
def _apply_biquad_pair(
    matrix: Float32_2D, samples: Float32_1D, length: int, output: Float32_1D
) -> None:
    """Filter `samples[:length]` from a zero state. Both arrays need `LANES` further elements."""
    # Each step leaves its states in `output`, where the next step's samples go.
    clear_array(output[:_STATE_COUNT])
    for n in range(0, length, _STEP_SAMPLES):
        sums = _multiply_four_rows(matrix, 0, samples, n)
        for row in range(_STATE_COUNT, _STEP_SAMPLES, _STATE_COUNT):
            sums = sums + _multiply_four_rows(matrix, row, samples, n + row)
        sums = sums + _multiply_four_rows(matrix, _STEP_SAMPLES, output, n)
        store(output, n, select_less(absolute(sums), FILTER_STATE_THRESHOLD, 0, sums))


@kernel
def equalize_samples(
    tables: PrefilterTables,
    low_cut: int,
    fades_in: bool,
    samples: Float32_1D,
    length: int,
    scratch: Float32_1D,
) -> None:
    """Remove the DC offset from `samples[:length]`, and invert the shelf `low_cut` unless it is 0.

    The start is faded in with a shelf or `fades_in`. `samples` and `scratch` need `length`
    + `LANES` elements.
    """
    mean_length = length if low_cut else min(length, _INITIAL_MEAN_SAMPLES)
    mean = np.float32(compute_mean(samples[:mean_length]))
    for n in range(length):
        samples[n] -= mean
    if low_cut or fades_in:
        for n in range(min(len(tables.fade_in), length)):
            samples[n] *= tables.fade_in[n]
    for pair in range(tables.shelf_offsets[low_cut], tables.shelf_offsets[low_cut + 1]):
        _apply_biquad_pair(tables.inverse_shelves[pair], samples, length, scratch)
        copy_array(samples, scratch[:length])


@kernel
def apply_prefilters(
    tables: PrefilterTables,
    rectify: bool,
    samples: Float32_1D,
    length: int,
    pitch_band: Float32_1D,
    scratch: Float32_1D,
) -> None:
    """High-pass and pre-emphasize `samples[:length]` in place, and write their `pitch_band`.

    `rectify` regenerates a missing fundamental in the pitch band. Each array needs `length` +
    `LANES` + 1 elements, and those after `length` are overwritten.
    """
    rectifier_gain = np.float32(_RECTIFIER_GAIN if rectify else 0)
    scratch[0] = 0
    _apply_biquad_pair(tables.high_pass, samples, length, scratch[1:])
    for n in range(0, length, LANES):
        previous, current = load(scratch, n), load(scratch, n + 1)
        store(samples, n, current - previous * tables.preemphasis)
        store(scratch, n, current + absolute(current) * rectifier_gain)
    _apply_biquad_pair(tables.pitch_band_pass, scratch, length, pitch_band)
