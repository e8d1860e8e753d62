from itertools import pairwise

import numpy as np
import pytest
from scipy.stats import binom

from vqspeech.container.bch import add_parity, correct_errors, create_bch_code, select_bch_code


def create_frame(frame_bytes, bit_error_rate, rng):
    """Return the code for `bit_error_rate`, a random payload, and its frame."""
    code = create_bch_code()
    payload = rng.bytes(select_bch_code(code, frame_bytes, bit_error_rate))
    frame = np.frombuffer(payload.ljust(frame_bytes, b"\xff"), np.uint8).copy()
    add_parity(code, frame)
    return code, payload, frame


def flip_bits(frame, bit_indices):
    bits = np.unpackbits(frame)
    bits[bit_indices] ^= 1
    return np.packbits(bits)


def test_frame_is_a_multiple_of_the_published_generator():
    """Lin and Costello list the generator of the (255, 223) code in octal."""
    code, payload, frame = create_frame(16, 0.01, np.random.default_rng(0))
    assert code.generator == 0o75626641375 and frame.tobytes().startswith(payload)
    remainder = int.from_bytes(frame.tobytes())
    while (shift := remainder.bit_length() - code.generator.bit_length()) >= 0:
        remainder ^= code.generator << shift
    assert len(payload) == 12 and remainder == 0


@pytest.mark.parametrize("frame_bytes", [4, 8, 16, 31, 32, 77, 240])
@pytest.mark.parametrize("bit_error_rate", [0, 1e-4, 0.01, 0.05])
def test_every_codeword_corrects_one_error_per_parity_byte(frame_bytes, bit_error_rate):
    rng = np.random.default_rng(frame_bytes)
    for _ in range(20):
        code, payload, frame = create_frame(frame_bytes, bit_error_rate, rng)
        edges = 8 * (frame_bytes * np.arange(code.codeword_count + 1) // code.codeword_count)
        for start, end in pairwise(edges):
            error_count = rng.integers(code.parity_bytes + 1)
            frame = flip_bits(frame, start + rng.choice(end - start, error_count, replace=False))
        assert frame[: correct_errors(code, frame)].tobytes() == payload
        assert 0 < len(payload) < frame_bytes or not bit_error_rate


def test_excess_errors_are_detected():
    rng = np.random.default_rng(1)
    code, _, frame = create_frame(16, 0.01, rng)
    assert binom.sf(code.parity_bytes, 128, 0.01) < 0.01
    damaged = (flip_bits(frame, rng.choice(128, rng.integers(5, 60), False)) for _ in range(2000))
    assert np.mean([correct_errors(code, each) > 0 for each in damaged]) < 0.01
