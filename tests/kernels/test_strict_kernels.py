import numpy as np

from vqspeech.arrays import Float32_1D
from vqspeech.kernels import inline, strict_kernel
from vqspeech.kernels.fingerprint import list_dependencies
from vqspeech.kernels.simd import LANES, load, store
from vqspeech.payload.codewords import prepare_codewords
from vqspeech.payload.reconstruction import reconstruct_base_layer


@inline
def multiply_and_add(x, y, z):
    return x * y + z


@strict_kernel
def evaluate_expressions(x: Float32_1D, y: Float32_1D, out: Float32_1D) -> float:
    for k in range(0, len(x), LANES):
        store(out, k, multiply_and_add(load(x, k), load(y, k), load(out, k)))
    total = np.float32(0)
    for k in range(len(x)):
        total += multiply_and_add(x[k], y[k], x[k] / np.float32(3))
    return total


def test_strict_kernel_rounds_each_operation_in_order():
    x, y, z = np.random.default_rng(0).standard_normal((3, 1024), np.float32)
    out = z.copy()
    total = evaluate_expressions(x, y, out)
    np.testing.assert_array_equal(out, x * y + z)
    assert total == np.cumsum(x * y + x / np.float32(3))[-1]


def test_base_layer_reconstruction_calls_only_strict_kernels():
    kernels = list_dependencies([prepare_codewords, reconstruct_base_layer])
    assert [kernel.symbol for kernel in kernels if not kernel.is_strict] == []
