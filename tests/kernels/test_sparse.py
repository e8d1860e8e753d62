import numpy as np
import pytest

from vqspeech.kernels.nn import Layer
from vqspeech.kernels.sparse import (
    allocate_activations,
    allocate_active_inputs,
    apply_sparse_layer,
    build_sparse_layer,
)


@pytest.mark.parametrize(("input_count", "output_count"), [(1, 1), (64, 64), (70, 37), (200, 148)])
def test_sparse_layer_matches_a_dense_product(input_count, output_count):
    generator = np.random.default_rng(0)
    layer = Layer.from_float(
        generator.normal(size=(input_count, output_count)), generator.normal(size=output_count)
    )
    rows, out = allocate_activations(6, input_count), allocate_activations(6, output_count)
    rows[:] = generator.normal(size=rows.shape)
    rows[1], rows[2] = -1, 1
    tables, active = build_sparse_layer(layer), allocate_active_inputs(5, input_count)
    apply_sparse_layer(tables, rows, 5, active, out)
    expected = np.maximum(rows[:5, :input_count], 0).astype(float) @ layer.matrix + layer.biases
    np.testing.assert_allclose(out[:5, :output_count], expected, atol=3e-5)
    assert not out[5].any()
    for row in range(5):
        apply_sparse_layer(tables, rows[row:], 1, active, out[5:])
        np.testing.assert_array_equal(out[5], out[row])
