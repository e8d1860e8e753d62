"""The search of a fixed-rate segment, for the nearest codeword, gain and pitch of every frame."""

import math

import numpy as np

from vqspeech.analysis.feature_buffer import FeatureBuffer
from vqspeech.arrays import Array, Float32_1D, Float32_2D, Float64_1D, Float64_2D, Int32_1D
from vqspeech.config import Config
from vqspeech.dsp.bands import compute_cosine_basis, get_band_grid
from vqspeech.dsp.scales import LEVEL_COUNT, LEVEL_STEP_DB, LOWEST_LEVEL_DB, NEUTRAL_PITCH_HZ
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import clear_array
from vqspeech.mce.distortion_names import CEPSTRAL, WEIGHTED_LSF
from vqspeech.mce.distortions import MIN_LSF_SPACING
from vqspeech.mce.lpc import MAX_REFLECTION
from vqspeech.mce.lpc_conversions import find_lsf_cosines
from vqspeech.mce.search import allocate_tiles, classify_tiles, pad_classes
from vqspeech.payload.fixed_rate_coding import (
    GAIN_STEP_DB,
    MAX_GAIN_INDEX,
    MIN_LOG_PITCH,
    PITCH_INDEX_COUNT,
    PITCH_STEP,
)
from vqspeech.payload.symbols import Stream, SymbolBuffer


class NearestTables(Struct):
    """The multipliers of rule (12) for a distortion measure of `mce/distortions.py`."""

    is_cepstral: bool
    is_weighted_lsf: bool  # with neither flag, the features are autocorrelations
    cosine_basis: Float64_2D  # [bands, order + 1]
    offsets: Float32_1D
    multipliers: Float32_2D


class NearestWorkspace(Struct):
    autocorrelations: Float64_1D
    lpc: Float64_2D  # [1, order + 1]
    coefficients: Float64_2D  # [1, order]: the cepstrum times its index, or the cosines of the LSFs
    series: Float64_2D
    rows: Float32_2D  # of every frame, as `Distortion.compute_rows` defines them
    tile: Float32_2D
    minima: Float32_2D
    indices: Int32_1D  # the result of `find_nearest_codewords`


def build_nearest_tables(config: Config, multipliers: Array) -> NearestTables:
    """Return the tables for codewords with the `multipliers` of `config.distortion`."""
    return NearestTables(
        config.distortion == CEPSTRAL,
        config.distortion == WEIGHTED_LSF,
        compute_cosine_basis(get_band_grid(config).count, config.order),
        *pad_classes(np.zeros(len(multipliers)), multipliers),
    )


def create_nearest_workspace(tables: NearestTables, max_frames: int) -> NearestWorkspace:
    order, row_length = tables.cosine_basis.shape[1] - 1, tables.multipliers.shape[1]
    return NearestWorkspace(
        np.zeros(order + 1),
        np.zeros((1, order + 1)),
        np.zeros((1, order)),
        np.zeros((2, order // 2 + 2)),
        np.zeros((max_frames, row_length), np.float32),
        *allocate_tiles(row_length),
        np.zeros(max_frames, np.int32),
    )


@kernel
def _fit_all_pole_model(
    cosine_basis: Float64_2D, log_spectrum: Float32_1D, r: Float64_1D, lpc: Float64_1D
) -> float:
    """Write `log_spectrum`'s autocorrelations `r` and `lpc`, and return the residual energy."""
    clear_array(r)
    for band, value in enumerate(log_spectrum):
        density = math.exp(np.float64(value))
        for lag in range(len(r)):
            r[lag] += density * cosine_basis[band, lag]
    clear_array(lpc)
    lpc[0], energy = 1, r[0]
    for order in range(1, len(r)):
        total = 0.0
        for k in range(order):
            total += lpc[k] * r[order - k]
        reflection = min(max(-total / energy, -MAX_REFLECTION), MAX_REFLECTION)
        for k in range(order // 2 + 1):
            low, high = lpc[k], lpc[order - k]
            lpc[k], lpc[order - k] = low + reflection * high, high + reflection * low
        energy *= 1 - reflection * reflection
    return energy


@inline
def _write_cepstral_row(lpc: Float64_1D, weighted: Float64_1D, row: Float32_1D) -> None:
    for n in range(1, len(lpc)):
        total = n * lpc[n]
        for k in range(1, n):
            total += lpc[k] * weighted[n - k - 1]
        weighted[n - 1], row[n] = -total, -total / n


@inline
def _write_lsf_row(angles: Float64_1D, row: Float32_1D) -> None:
    """Write the row of the LSFs whose cosines are in `angles`, which receives the LSFs."""
    order = len(angles)
    for k in range(order):
        angles[k] = math.acos(min(max(angles[k], -1.0), 1.0))
    for k in range(order):
        below = angles[k] - (angles[k - 1] if k else 0.0)
        above = (angles[k + 1] if k + 1 < order else math.pi) - angles[k]
        weight = 1 / max(below, MIN_LSF_SPACING) + 1 / max(above, MIN_LSF_SPACING)
        row[k], row[order + k] = weight, weight * angles[k]


@kernel
def find_nearest_codewords(
    tables: NearestTables, workspace: NearestWorkspace, log_spectra: Float32_2D
) -> None:
    """Write to `workspace.indices` the codeword of each of `log_spectra` [frames, bands]."""
    r, lpc, rows = workspace.autocorrelations, workspace.lpc, workspace.rows[: len(log_spectra)]
    for frame in range(len(rows)):
        row = rows[frame]
        row[0], energy = 1, _fit_all_pole_model(tables.cosine_basis, log_spectra[frame], r, lpc[0])
        if tables.is_cepstral:
            _write_cepstral_row(lpc[0], workspace.coefficients[0], row)
        elif tables.is_weighted_lsf:
            find_lsf_cosines(lpc, workspace.series, workspace.coefficients)
            _write_lsf_row(workspace.coefficients[0], row)
        else:
            for lag in range(len(r)):
                row[1 + lag] = r[lag] / energy
    classify_tiles(
        rows,
        tables.offsets,
        tables.multipliers,
        workspace.tile,
        workspace.minima,
        workspace.indices,
    )


@inline
def _round_to_index(value: float, max_index: int) -> int:
    """Return the integer from 0 to `max_index` that is nearest to `value`, or 0 for NaN."""
    return int(min(value, max_index) + 0.5) if value > 0 else 0


@kernel
def select_fixed_rate_symbols(
    tables: NearestTables,
    workspace: NearestWorkspace,
    features: FeatureBuffer,
    first_frame: int,
    symbols: SymbolBuffer,
) -> None:
    """Fill `symbols` for its `block_count` frames, which start at `first_frame` of `features`."""
    end = first_frame + symbols.block_count
    find_nearest_codewords(tables, workspace, features.log_spectra[first_frame:end])
    power_db, level = features.power_db[first_frame:end], 0
    for value in power_db:
        while level < LEVEL_COUNT - 1 and LOWEST_LEVEL_DB + LEVEL_STEP_DB * level < value:
            level += 1
    for row in range(len(power_db)):
        gain = (power_db[row] - LOWEST_LEVEL_DB - LEVEL_STEP_DB * level) / GAIN_STEP_DB
        log_pitch = math.log(features.pitch_hz[first_frame + row] / NEUTRAL_PITCH_HZ)
        pitch = 1 + _round_to_index((log_pitch - MIN_LOG_PITCH) / PITCH_STEP, PITCH_INDEX_COUNT - 2)
        symbols.levels[row] = level
        symbols.gains[row] = _round_to_index(gain + MAX_GAIN_INDEX, MAX_GAIN_INDEX)
        symbols.indices[Stream.ENVELOPE.value, row, 0] = workspace.indices[row]
        symbols.indices[Stream.PITCH.value, row, 0] = pitch * features.voiced[first_frame + row]
