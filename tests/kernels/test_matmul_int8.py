import numpy as np
import pytest

from vqspeech.arrays import Float32_2D, Float32_3D
from vqspeech.kernels import kernel
from vqspeech.kernels.matmul_int8 import (
    TILE_COLUMNS,
    add_int8_product,
    allocate_int8_panels,
    allocate_int8_rows,
    pack_int8_column,
    quantize_int8_row,
)
from vqspeech.kernels.simd import LANES, splat, store


@kernel
def multiply_rows(
    rows: Float32_2D, count: int, panels: Float32_3D, quantized: Float32_2D, out: Float32_2D
) -> None:
    for row in range(len(rows)):
        quantize_int8_row(rows, row, count, quantized, 0)
        for panel in range(len(panels)):
            zeros = splat(0), splat(0), splat(0), splat(0)
            tile = add_int8_product(zeros, quantized, 0, count, panels, panel)
            for index, sums in enumerate(tile):
                store(out, (row, panel * TILE_COLUMNS + index * LANES), sums)


@pytest.mark.parametrize("inner_dimension", [0, 1, 15, 88, 384])
def test_products_match_numpy_relative_to_norms(inner_dimension):
    """The vectors are multiplied by themselves too, which gives the largest possible sums."""
    generator = np.random.default_rng(0)
    vectors = generator.standard_normal((2 * TILE_COLUMNS, inner_dimension))
    vectors *= np.exp(3 * generator.standard_normal((len(vectors), 1)))
    vectors[0], vectors[1], vectors[2], vectors[3, 2:], vectors[4, 2::4] = 0, 1, -1, 0, 0
    rows = np.pad(vectors, ((0, 0), (0, LANES)), constant_values=7).astype(np.float32)
    panels = allocate_int8_panels(inner_dimension, 2)
    for column, row in enumerate(rows):
        pack_int8_column(row[None].copy(), inner_dimension, panels, column)
    actual = np.empty((len(rows), len(rows)), np.float32)
    multiply_rows(rows, inner_dimension, panels, allocate_int8_rows(1, inner_dimension), actual)
    norms = np.linalg.norm(vectors, axis=1)
    errors = (actual - vectors @ vectors.T) / (np.outer(norms, norms) + 1e-20)
    assert np.abs(errors).max() < 0.08 and errors.std() < 0.004
