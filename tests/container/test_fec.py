from functools import reduce
from itertools import combinations

import numpy as np

from vqspeech.container.fec import interpolate_shards


def multiply_in_field(a, b):
    """Return the product of `a` and `b` in GF(2¹⁶), by shift and add, without tables."""
    product = 0
    for bit in reversed(range(16)):
        product = product << 1 ^ (0x1100B if product & 0x8000 else 0) ^ (a if b >> bit & 1 else 0)
    return product


def test_shards_are_polynomial_evaluations():
    polynomials = [*np.random.default_rng(0).integers(0, 65536, (3, 5)).tolist(), [0] * 5]

    def compute_shard(point):
        values = (
            reduce(lambda total, c: multiply_in_field(total, point) ^ c, each)
            for each in polynomials
        )
        return b"".join(value.to_bytes(2) for value in values)

    sequences = [5, 6, 300, 8191]
    known_shards = {n: compute_shard(n) for n in range(5)}
    assert interpolate_shards(known_shards, sequences) == list(map(compute_shard, sequences))


def test_any_k_shards_recover_the_others():
    rng = np.random.default_rng(1)
    shards = [rng.bytes(10) for _ in range(3)] + [bytes(10)]
    shards += interpolate_shards(dict(enumerate(shards)), range(4, 8))
    for received in combinations(range(8), 4):
        lost = [n for n in range(8) if n not in received]
        assert interpolate_shards({n: shards[n] for n in received}, lost) == [
            shards[n] for n in lost
        ]
