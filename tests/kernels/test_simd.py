import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Int8_1D
from vqspeech.kernels import kernel
from vqspeech.kernels.simd import (
    LANES,
    absolute,
    add_byte_products,
    add_pair_products,
    approximate_exp,
    cos_cycles,
    exp,
    load,
    load_integers,
    log,
    maximum,
    minimum,
    shuffle,
    store,
    store_int8,
    store_int16,
)

INTERLEAVED_LANES = tuple(lane // 2 + lane % 2 * LANES for lane in range(LANES))


@kernel
def apply_functions(values: Float32_1D, out: Float32_2D) -> None:
    for k in range(0, len(values), LANES):
        x = load(values, k)
        store(out, (0, k), exp(x))
        store(out, (1, k), cos_cycles(x))
        store(out, (2, k), log(absolute(x * x * x)))
        store(out, (4, k), approximate_exp(x))
        x += 1
        store(out, (3, k), minimum(maximum(x, -2), 3))


@kernel
def move_lanes(integers: Int8_1D, out: Float32_2D) -> None:
    low, high = load_integers(integers, 0), load_integers(integers, LANES)
    store(out, (0, 0), shuffle(low, high, INTERLEAVED_LANES))
    store_int16(out, (1, 0), low * 100.5)
    store_int8(out, (1, LANES // 2), high * 0.5)


@kernel
def multiply_integers(operands: Float32_2D, out: Float32_2D) -> None:
    left, right = load(operands, (0, 0)), load(operands, (1, 0))
    store(out, (0, 0), add_pair_products(load(out, (0, 0)), left, right))
    store(out, (1, 0), add_byte_products(load(out, (1, 0)), left, right))


def test_integer_products_match_numpy():
    generator = np.random.default_rng(0)
    unsigned, signed = generator.integers(0, 256, 64, "u1"), generator.integers(-63, 64, 64, "i1")
    out = np.ones((2, LANES), "i4")
    multiply_integers(np.stack([unsigned.view("f4"), signed.view("f4")]), out.view("f4"))
    pair_products = unsigned.view("i2").astype(int) * signed.view("i2")
    np.testing.assert_array_equal(out[0], 1 + pair_products.reshape(-1, 2).sum(axis=1))
    byte_products = (unsigned.astype(int) * signed).reshape(-1, 2).sum(axis=1)
    np.testing.assert_array_equal(out[1].view("i2"), byte_products + [1, 0] * LANES)


def test_functions_match_numpy():
    values, out = np.linspace(-30, 30, 1600, dtype="f4"), np.empty((5, 1600), "f4")
    apply_functions(values, out)
    exact = values.astype(float)
    np.testing.assert_allclose(out[0], np.exp(exact), rtol=2e-5)
    np.testing.assert_allclose(out[1], np.cos(2 * np.pi * exact), atol=1e-4)
    np.testing.assert_allclose(out[2], np.log(np.abs(exact**3)), rtol=2e-7, atol=3e-7)
    np.testing.assert_array_equal(out[3], np.clip(values + 1, -2, 3))
    for limit, tolerance in (1, 4e-6), (4, 4e-3):
        is_inside = np.abs(exact) < limit
        np.testing.assert_allclose(out[4, is_inside], np.exp(exact[is_inside]), rtol=tolerance)
    np.testing.assert_allclose(out[4, exact < -4], np.exp(exact[exact < -4]), atol=1e-4)


def test_integer_loads_shuffles_and_rounding_match_numpy():
    integers = np.random.default_rng(0).integers(-128, 128, 2 * LANES, np.int8)
    out = np.zeros((2, LANES), "f4")
    move_lanes(integers, out)
    np.testing.assert_array_equal(out[0], integers[list(INTERLEAVED_LANES)])
    np.testing.assert_array_equal(out[1].view("i2")[:LANES], np.rint(integers[:LANES] * 100.5))
    np.testing.assert_array_equal(out[1].view("i1")[32:48], np.rint(integers[LANES:] * 0.5))
