from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from vqspeech.kernels.matmul import matmul, pack_matrix
from vqspeech.kernels.nn import Layer, Network, PerceptronWorkspace, apply_perceptron


def apply_network(network, inputs, *, use_int16):
    tables = network.build_tables(use_int16=use_int16)
    outputs = np.empty((len(inputs), len(tables.layers[-1].biases)), np.float32)
    workspace = PerceptronWorkspace.allocate(max(network.widths), len(inputs))
    apply_perceptron(tables, inputs.astype(np.float32), len(inputs), workspace, outputs)
    return outputs[:, : network.widths[-1]]


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 17, 33), (64, 130, 96), (0, 3, 2)], ids=str)
def test_matmul_matches_numpy(shape):
    row_count, inner_dimension, column_count = shape
    generator = np.random.default_rng(0)
    rows, matrix = (
        generator.normal(size=(row_count, inner_dimension)),
        generator.normal(size=(inner_dimension, column_count)),
    )
    np.testing.assert_allclose(
        matmul(rows, pack_matrix(matrix))[:, :column_count], rows @ matrix, atol=1e-4
    )


@pytest.mark.parametrize("row_count", [8, 9, 10, 11])
def test_matmul_row_is_independent_of_batch(row_count):
    generator = np.random.default_rng(0)
    rows, panels = (
        generator.normal(size=(row_count, 70)),
        pack_matrix(generator.normal(size=(70, 75))),
    )
    single_row_results = np.concatenate([matmul(row[None], panels) for row in rows])
    np.testing.assert_array_equal(single_row_results, matmul(rows, panels))


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 97, 256), (5, 17, 33), (130, 770, 96)], ids=str)
def test_int16_network_is_accurate_to_three_digits_at_any_scale(shape):
    row_count, inner_dimension, column_count = shape
    generator = np.random.default_rng(0)
    layer = Layer.from_float(
        generator.normal(size=(inner_dimension, column_count)), np.zeros(column_count)
    )
    network = replace(Network.create_zeroed([inner_dimension, column_count]), layers=(layer,))
    rows = generator.normal(size=(row_count, inner_dimension)) * 10 ** generator.uniform(
        -6, 6, (row_count, 1)
    )
    # A row parallel to a column gives the largest possible accumulator value.
    rows[0] = layer.matrix[:, 0]
    errors = np.abs(apply_network(network, rows, use_int16=True) - rows @ layer.matrix)
    assert (
        errors < 1e-3 * np.linalg.norm(rows, axis=1, keepdims=True) * inner_dimension**0.5
    ).all()
    np.testing.assert_array_equal(
        apply_network(network, rows[-1:], use_int16=True),
        apply_network(network, rows, use_int16=True)[-1:],
    )


@pytest.mark.parametrize(("use_int16", "tolerance"), [(False, 1e-5), (True, 1e-3)])
@pytest.mark.parametrize("widths", [[3, 2], [19, 32, 4], [33, 70, 17, 65]], ids=str)
def test_perceptron_matches_numpy_in_any_batch(widths, use_int16, tolerance):
    generator = np.random.default_rng(0)
    layers = [
        Layer.from_float(generator.normal(size=shape), generator.normal(size=shape[1]))
        for shape in pairwise(widths)
    ]
    network = Network(*generator.random((2, widths[0]), np.float32), tuple(layers))
    inputs = generator.normal(size=(101, widths[0]))
    activations = (inputs - network.input_means) * network.input_scales
    for layer in layers:
        expected = activations @ layer.matrix + layer.biases
        activations = np.maximum(expected, 0)
    outputs = apply_network(network, inputs, use_int16=use_int16)
    np.testing.assert_allclose(outputs, expected, atol=tolerance * expected.std())
    np.testing.assert_array_equal(
        apply_network(network, inputs[50:53], use_int16=use_int16), outputs[50:53]
    )
