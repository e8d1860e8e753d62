"""Shore's rule (12) with a rate term: the cost of every codeword of a stage, for several paths.

A codeword changes a block's distortion by λ + β·F, where F holds the weighted autocorrelations of
each frame's residual. Lag 0 carries the gain, which dominates and nearly cancels λ, so it is
multiplied in float32. The other lags and the entropy model's logits are multiplied in 8 bits. That
is enough to rank the codewords, and the beam search then measures the best ones exactly.

Codewords are smooth, above all in the first stages. The other lags are therefore rotated by a DCT
across the block's frames, and each stage drops the high lags in which its β has almost no energy.
"""

import numpy as np

from vqspeech.arrays import (
    Derived,
    Float32_1D,
    Float32_2D,
    Float32_3D,
    Int8_2D,
    Int16_1D,
    Int16_2D,
    Int32_1D,
    Int32_2D,
)
from vqspeech.dsp.bands import compute_cosine_basis
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import PANEL_COLUMNS, allocate_aligned, matmul_into, pack_matrix
from vqspeech.kernels.matmul_int8 import (
    TILE_COLUMNS,
    Tile,
    add_int8_product,
    allocate_int8_panels,
    allocate_int8_rows,
    load_tile,
    pack_int8_column,
    quantize_int8_row,
)
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import (
    LANES,
    Vector,
    exp,
    iota,
    load,
    load_integers,
    maximum,
    minimum,
    reduce_sum,
    reinterpret_as_float,
    round_up,
    select_less,
    splat,
    store,
)
from vqspeech.mce.search import SENTINEL_SCORE
from vqspeech.payload.entropy_model import BIAS_SCALE, LOGITS_PER_BIT
from vqspeech.payload.stream import StreamModel
from vqspeech.payload.symbols import fill_values

# The beam holds one path in each lane of a vector.
MAX_BEAM_WIDTH = LANES
# A higher cost marks a candidate as invalid.
MAX_COST = 1e20

# A lag is kept if it has this fraction of a stage's energy, measured on every nth codeword.
_MIN_LAG_ENERGY, _ENERGY_STRIDE = 1e-3, 7
# The logit of the columns that pad a stage, in bits. At any λ, it costs more than `MAX_COST`.
_PADDING_LOGIT = -1e30
_MAX_LOGIT = 100
_MANTISSA_SCALE = 2**23
# The exponent bias of float32, less the mean error in bits of a linear mantissa.
_EXPONENT_BIAS = 127 - 0.0573


class ScoreWorkspace(Struct):
    """The inputs and results of `score_codewords`, for up to `MAX_BEAM_WIDTH` paths."""

    # Each path's weighted ratios of target to reconstruction, [paths, frames + padding, bands].
    ratios: Derived[Float32_3D]
    autocorrelations: Derived[Float32_2D]  # of one path, [frames + 1, padded lags]
    lags: Derived[Float32_2D]  # one row, before it is quantized
    quantized_lags: Derived[Float32_2D]
    quantized_contexts: Derived[Float32_2D]
    gains: Derived[Float32_2D]  # F₀ of each frame
    # Over the codewords whose index modulo `LANES` is the column: the minimum of distortion change
    # − λ × logit, the index of that codeword, and the sum of 2^logit.
    min_costs: Derived[Float32_2D]
    min_codewords: Derived[Float32_2D]
    partitions: Derived[Float32_2D]


class ScoreTables(Struct):
    """A stream's codewords and output embeddings, as one column for each codeword."""

    frame_count: int
    band_count: int
    order: int
    stage_offsets: Int32_1D
    panel_offsets: Int32_1D  # the first panel of each stage, then the panel count
    cosine_basis: Float32_3D  # packed; maps bands to lags 1 to `order`, and then lag 0
    frame_basis: Float32_2D  # the orthonormal DCT across frames, [coefficients, frames]
    outcomes: Int8_2D  # as in `EntropyModel`
    biases: Int16_1D
    embeddings: Derived[Int16_2D]  # `outcomes` and then `biases`, as [symbols, context width]
    lag_counts: Derived[Int32_2D]  # the lags that are kept, [stages, DCT coefficients]
    lag_energies: Derived[Float32_1D]  # only for `prepare_score_tables`
    lag_panels: Derived[Float32_3D]  # β of those lags
    logit_panels: Derived[Float32_3D]  # `outcomes`, in bits
    # Rows: each frame's β₀ − 1, each frame's mean log spectrum, and the bias of the logit in bits.
    gain_panels: Derived[Float32_3D]
    scratch: ScoreWorkspace  # only for `prepare_score_tables`


def allocate_score_tables(model: StreamModel) -> ScoreTables:
    """Return the tables of `model`, for `prepare_score_tables` to complete."""
    frame_count, band_count = model.shape.frame_count, model.shape.band_count
    order, entropy_model = model.codewords.reflections.shape[-1], model.entropy_model
    symbol_count, rank = entropy_model.outcomes.shape
    panel_offsets = np.cumsum([0, *-(-model.stage_sizes // TILE_COLUMNS)], dtype=np.int32)
    panel_count = int(panel_offsets[-1])
    frame_basis = compute_cosine_basis(frame_count, frame_count - 1).T
    frame_basis /= np.linalg.norm(frame_basis, axis=1, keepdims=True)
    return ScoreTables(
        frame_count,
        band_count,
        order,
        model.stage_offsets,
        panel_offsets,
        pack_matrix(np.roll(compute_cosine_basis(band_count, order), -1, axis=1)),
        np.ascontiguousarray(frame_basis, np.float32),
        np.ascontiguousarray(entropy_model.outcomes),
        np.ascontiguousarray(entropy_model.biases),
        np.zeros((symbol_count, round_up(rank + 1)), np.int16),
        np.zeros((len(model.stage_sizes), frame_count), np.int32),
        np.zeros(frame_count * order, np.float32),
        allocate_int8_panels(frame_count * order, panel_count),
        allocate_int8_panels(rank, panel_count),
        allocate_aligned(panel_count, 2 * frame_count + 1, TILE_COLUMNS),
        create_score_workspace(model),
    )


def create_score_workspace(model: StreamModel) -> ScoreWorkspace:
    frame_count, band_count = model.shape.frame_count, model.shape.band_count
    order, rank = model.codewords.reflections.shape[-1], model.entropy_model.outcomes.shape[1]
    lag_count = frame_count * order
    return ScoreWorkspace(
        allocate_aligned(MAX_BEAM_WIDTH, frame_count - (-LANES // band_count), band_count),
        allocate_aligned(frame_count + 1, round_up(order + 1, PANEL_COLUMNS)),
        allocate_aligned(1, max(lag_count, rank) + LANES),
        allocate_int8_rows(MAX_BEAM_WIDTH, lag_count),
        allocate_int8_rows(MAX_BEAM_WIDTH, rank),
        allocate_aligned(MAX_BEAM_WIDTH, frame_count),
        *allocate_aligned(3, MAX_BEAM_WIDTH, LANES),
    )


@inline
def get_flag_symbol(tables: ScoreTables, stage: int) -> int:
    """Return the row of `embeddings` that ends a block before `stage`.

    The next row continues the block, and the codewords of `stage` follow.
    """
    return tables.stage_offsets[stage] + 2 * stage


@inline
def compute_logit(tables: ScoreTables, symbol: int, contexts: Float32_2D, row: int) -> np.float32:
    """Return the exact logit of `symbol` given `contexts[row]`, in bits."""
    sums = splat(0)
    for k in range(0, tables.embeddings.shape[1], LANES):
        sums = sums + load_integers(tables.embeddings, (symbol, k)) * load(contexts, (row, k))
    return reduce_sum(sums) / np.float32(LOGITS_PER_BIT)


@kernel
def _transform_ratios(tables: ScoreTables, workspace: ScoreWorkspace, stage: int, row: int) -> int:
    """Write the cosine transform of `ratios[row]` to `gains[row]` and `lags`.

    Return the number of values in `lags`, which are those that `stage` keeps.
    """
    autocorrelations, frame_basis, start = workspace.autocorrelations, tables.frame_basis, 0
    matmul_into(workspace.ratios[row], tables.frame_count, tables.cosine_basis, autocorrelations)
    for index, count in enumerate(tables.lag_counts[stage]):
        workspace.gains[row, index] = autocorrelations[index, tables.order]
        for k in range(0, count, LANES):
            sums = splat(0)
            for frame, weight in enumerate(frame_basis[index]):
                sums = sums + load(autocorrelations, (frame, k)) * weight
            store(workspace.lags, (0, start + k), sums)
        start += count
    return start


@kernel
def _compute_multipliers(tables: ScoreTables, log_spectra: Float32_1D, stage: int) -> int:
    """Apply `_transform_ratios` in `scratch` to a codeword's inverse spectra, which gives its β."""
    for k in range(0, len(log_spectra), LANES):
        inverse_spectra = exp(0 - load(log_spectra, k))
        store(tables.scratch.ratios, (0, 0, k), inverse_spectra * (2 / tables.band_count))
    return _transform_ratios(tables, tables.scratch, stage, 0)


@kernel
def _select_lag_counts(tables: ScoreTables, log_spectra: Float32_2D, stage: int) -> None:
    """Fill `lag_counts[stage]`, given the `log_spectra` of that stage's codewords."""
    counts, energies, order = tables.lag_counts[stage], tables.lag_energies, tables.order
    fill_values(counts, order)
    clear_array(energies)
    min_energy = 0.0
    for codeword in range(0, len(log_spectra), _ENERGY_STRIDE):
        lags = tables.scratch.lags[0, : _compute_multipliers(tables, log_spectra[codeword], stage)]
        total = np.float32(1e-20)
        for value in lags:
            total += value * value
        for k, value in enumerate(lags):
            energies[k] += value * value / total
        min_energy += _MIN_LAG_ENERGY
    for index in range(len(counts)):
        while counts[index] and energies[index * order + counts[index] - 1] < min_energy:
            counts[index] -= 1


@kernel
def _pack_codeword(tables: ScoreTables, log_spectra: Float32_1D, stage: int, column: int) -> None:
    """Store the multipliers of a codeword of `stage` in `column`."""
    frame_count, band_count, workspace = tables.frame_count, tables.band_count, tables.scratch
    lag_count = _compute_multipliers(tables, log_spectra, stage)
    pack_int8_column(workspace.lags, lag_count, tables.lag_panels, column)
    gains, lane = tables.gain_panels[column // TILE_COLUMNS], column % TILE_COLUMNS
    for frame in range(frame_count):
        # Using the mean over the bands in place of log g makes the score exact on this band grid.
        total = np.float32(0)
        for value in log_spectra[frame * band_count : (frame + 1) * band_count]:
            total += value
        gains[frame, lane] = workspace.gains[0, frame] / 2 - 1
        gains[frame_count + frame, lane] = total / band_count


@kernel
def prepare_score_tables(tables: ScoreTables, log_spectra: Float32_2D) -> None:
    """Fill the derived tables, given the codewords' `log_spectra` [codewords, padded size]."""
    embeddings, rank, workspace = tables.embeddings, tables.outcomes.shape[1], tables.scratch
    for symbol in range(len(embeddings)):
        for k in range(rank):
            embeddings[symbol, k] = tables.outcomes[symbol, k]
        embeddings[symbol, rank] = tables.biases[symbol]
    for stage in range(len(tables.stage_offsets) - 1):
        start, end = tables.stage_offsets[stage], tables.stage_offsets[stage + 1]
        _select_lag_counts(tables, log_spectra[start:end], stage)
        for codeword in range(round_up(end - start, TILE_COLUMNS)):
            column, bias = tables.panel_offsets[stage] * TILE_COLUMNS + codeword, _PADDING_LOGIT
            if codeword < end - start:
                _pack_codeword(tables, log_spectra[start + codeword], stage, column)
                symbol = get_flag_symbol(tables, stage) + 2 + codeword
                for k in range(0, rank, LANES):
                    values = load_integers(embeddings, (symbol, k)) * (1 / LOGITS_PER_BIT)
                    store(workspace.lags, (0, k), values)
                pack_int8_column(workspace.lags, rank, tables.logit_panels, column)
                bias = tables.biases[symbol] * BIAS_SCALE / LOGITS_PER_BIT
            tables.gain_panels[column // TILE_COLUMNS, -1, column % TILE_COLUMNS] = bias


@kernel
def load_path(
    tables: ScoreTables, workspace: ScoreWorkspace, stage: int, contexts: Float32_2D, row: int
) -> None:
    """Prepare the path with `ratios[row]` and `contexts[row]` for `score_codewords`."""
    lag_count, rank = _transform_ratios(tables, workspace, stage, row), tables.outcomes.shape[1]
    quantize_int8_row(contexts, row, rank, workspace.quantized_contexts, row)
    quantize_int8_row(workspace.lags, 0, lag_count, workspace.quantized_lags, row)
    store(workspace.min_costs, (row, 0), SENTINEL_SCORE)
    store(workspace.min_codewords, (row, 0), 0)
    store(workspace.partitions, (row, 0), 0)


@inline
def _add_scaled(tile: Tile, scale: np.float32, other: Tile) -> Tile:
    (a, b, c, d), (w, x, y, z) = tile, other
    return a + w * scale, b + x * scale, c + y * scale, d + z * scale


@inline
def _approximate_exp2(x: Vector) -> Vector:
    """Return 2^x within 0.06 bits, by linear interpolation between powers of two."""
    clipped = minimum(maximum(x, -_MAX_LOGIT), _MAX_LOGIT)
    return reinterpret_as_float(clipped * _MANTISSA_SCALE + _EXPONENT_BIAS * _MANTISSA_SCALE)


@inline
def _update_minima(workspace: ScoreWorkspace, row: int, costs: Tile, first_codeword: int) -> None:
    """Merge the `costs` of the codewords from `first_codeword` on into the minima of `row`."""
    a, b, c, d = costs
    low, high, previous = minimum(a, b), minimum(c, d), load(workspace.min_costs, (row, 0))
    low_offsets, high_offsets = select_less(a, b, 0, LANES), select_less(c, d, 2 * LANES, 3 * LANES)
    codewords = select_less(low, high, low_offsets, high_offsets) + (iota() + first_codeword)
    best, old_codewords = minimum(low, high), load(workspace.min_codewords, (row, 0))
    # Selecting between the two indices would compile to a masked store, which is slow on AMD.
    change = select_less(best, previous, codewords - old_codewords, 0)
    store(workspace.min_codewords, (row, 0), old_codewords + change)
    store(workspace.min_costs, (row, 0), minimum(best, previous))


@kernel
def score_codewords(
    tables: ScoreTables,
    stage: int,
    weights: Float32_1D,
    rd_lambda: float,
    workspace: ScoreWorkspace,
    row_count: int,
) -> None:
    """Score `stage` for the first `row_count` paths, given the frames' `weights`."""
    frame_count, gain_panels, start = len(weights), tables.gain_panels, tables.panel_offsets[stage]
    lag_count, rank = 0, tables.outcomes.shape[1]
    for count in tables.lag_counts[stage]:
        lag_count += count
    for panel in range(start, tables.panel_offsets[stage + 1]):
        offsets = splat(0), splat(0), splat(0), splat(0)
        for frame, weight in enumerate(weights):
            offsets = _add_scaled(
                offsets, weight, load_tile(gain_panels, panel, frame_count + frame)
            )
        for row in range(row_count):
            logits = load_tile(gain_panels, panel, 2 * frame_count)
            logits = add_int8_product(
                logits, workspace.quantized_contexts, row, rank, tables.logit_panels, panel
            )
            low = _approximate_exp2(logits[0]) + _approximate_exp2(logits[1])
            high = _approximate_exp2(logits[2]) + _approximate_exp2(logits[3])
            store(workspace.partitions, (row, 0), load(workspace.partitions, (row, 0)) + low + high)
            costs = _add_scaled(offsets, np.float32(-rd_lambda), logits)
            for frame, gain in enumerate(workspace.gains[row]):
                costs = _add_scaled(costs, gain, load_tile(gain_panels, panel, frame))
            costs = add_int8_product(
                costs, workspace.quantized_lags, row, lag_count, tables.lag_panels, panel
            )
            _update_minima(workspace, row, costs, (panel - start) * TILE_COLUMNS)
