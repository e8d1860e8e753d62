import numpy as np
import pytest

from vqspeech.entropy.range_coder import (
    RangeCoder,
    code_uniform,
    copy_coder,
    decode_symbols,
    encode_symbols,
    finish_encoding,
    start_encoding,
)
from vqspeech.errors import VQSpeechError


def test_symbols_round_trip_within_one_byte_of_ideal_code_length():
    generator = np.random.default_rng(0)
    for _ in range(300):
        table = np.ceil(generator.random(generator.integers(1, 40)) ** 8 * 1e6).astype(int)
        probabilities = table / table.sum()
        symbols = generator.choice(
            len(table),
            generator.integers(200),
            p=probabilities if generator.random() < 0.5 else None,
        )
        data = encode_symbols(symbols, table)
        np.testing.assert_array_equal(decode_symbols(data, len(symbols), table), symbols)
        assert 8 * len(data) <= -np.log2(probabilities[symbols]).sum() + 8.1


def test_carry_propagates_through_many_bytes():
    # The lower bound converges to 1/2 from below, and the last symbol takes it past 1/2.
    symbols = [1] * 400 + [2]
    np.testing.assert_array_equal(
        decode_symbols(encode_symbols(symbols, [1, 1, 1]), 401, [1, 1, 1]), symbols
    )


def encode_with_big_integers(symbols, count):
    """Return the shortest message for uniform `symbols`, in unbounded integer arithmetic."""
    low, width, byte_count = 0, 1 << 48, 6
    for symbol in symbols:
        width //= count
        low += width * symbol
        while width < 1 << 40:
            low, width, byte_count = low << 8, width << 8, byte_count + 1
    alignment = 1 << 48 if -low % (1 << 48) < width else 1 << 40
    return (low + -low % alignment).to_bytes(byte_count).rstrip(b"\0")


@pytest.mark.parametrize("count", [3, 255, 256, 257])
def test_encoder_matches_big_integers_after_restoring_checkpoint(count):
    generator = np.random.default_rng(count)
    coder, checkpoint, data = RangeCoder(), RangeCoder(), np.empty(100, np.uint8)
    for _ in range(200):
        # These symbols give long runs of the bytes 0 and 255.
        symbols = generator.choice([0, count // 2, count - 1], 4).repeat(8).tolist()
        start_encoding(coder)
        for symbol in symbols:
            copy_coder(checkpoint, coder)
            code_uniform(coder, data, count, count - 1 - symbol)
            finish_encoding(coder, data)
            copy_coder(coder, checkpoint)
            code_uniform(coder, data, count, symbol)
        expected = encode_with_big_integers(symbols, count)
        assert data[: finish_encoding(coder, data)].tobytes() == expected


def test_arbitrary_bytes_decode_to_symbols_of_nonzero_frequency():
    for data in (b"", b"\xff" * 9, np.random.default_rng(0).bytes(50)):
        assert set(decode_symbols(data, 500, [3, 0, 4]).tolist()) <= {0, 2}


@pytest.mark.parametrize(
    ("symbols", "table", "message"),
    [([2], [1, 1], "from 0 to 1"), ([0], [0, 1], "frequency 0"), ([0], [0.5], "integers")],
)
def test_invalid_symbols_or_frequencies_are_rejected(symbols, table, message):
    with pytest.raises(VQSpeechError, match=message):
        encode_symbols(symbols, table)
