import numpy as np
import pytest

from vqspeech.entropy.range_coder import RangeCoder, finish_encoding, start_decoding, start_encoding
from vqspeech.payload.coding import build_conditioning
from vqspeech.payload.entropy_model import compute_tokens
from vqspeech.payload.index_coding import EntropyWorkspace, code_indices

REFERENCE_MESSAGES = [
    "0a1a198fc717be6580fcf8944a54a804a9e090e2d05aa79caae26548526a76f7f6331bab8e",
    "cdead9ddeeafb04da5599c93b17d7a2f20f65f2b461d",
]


def compute_softmax_probabilities(stream, conditioning, indices):
    """Yield each coded symbol's probability and its alphabet's largest, computed in float64."""
    tables, sizes = stream.entropy_model, stream.stage_sizes.tolist()
    token_count = sum(sizes[:4]) + len(sizes) + 1
    history = [[], []]
    for features, block in zip(conditioning, indices, strict=True):
        rows = [lag * token_count + token for lag in (1, 2) for token in history[-lag]]
        rows += [3 * token_count + feature for feature in features if feature >= 0]
        tokens = []
        for stage, index in enumerate(block.tolist()):
            context = tables.features[rows + tokens].sum(axis=0, dtype=float)
            logits = (tables.outcomes @ context + 16.0 * tables.biases) / 2048
            start = sum(sizes[:stage]) + 2 * stage
            flags = np.exp2(logits[start : start + 2])
            yield flags[int(index >= 0)] / flags.sum(), flags.max() / flags.sum()
            if index < 0:
                break
            codewords = np.exp2(logits[start + 2 :][: sizes[stage]])
            yield codewords[index] / codewords.sum(), codewords.max() / codewords.sum()
            if stage < 4:
                tokens.append(sum(sizes[:stage]) + index)
        history.append([*tokens, sum(sizes[:4]) + (block >= 0).sum()])


def test_tokens_number_first_four_stages_then_stage_counts():
    indices = np.int32([[1, 2, 3, 4, 5], [0, -1, -1, -1, -1], [-1, -1, -1, -1, -1]])
    expected = [[1, 4, 8, 13, 19], [0, -1, -1, -1, 15], [-1, -1, -1, -1, 14]]
    assert compute_tokens(indices, np.int32([2, 3, 4, 5, 6])).tolist() == expected


def compute_conditioning(model, stream, symbols):
    buffer = symbols.to_buffer()
    build_conditioning(model.tables, buffer, stream)
    return buffer.conditioning


def encode_stream(tables, conditioning, indices):
    coder, data = RangeCoder(), np.empty(1000, np.uint8)
    start_encoding(coder)
    code_indices(tables, conditioning, indices, coder, data, EntropyWorkspace.allocate([tables]))
    return data[: finish_encoding(coder, data)].tobytes()


@pytest.mark.parametrize("number", [0, 1], ids=["envelope", "pitch"])
def test_stream_matches_reference_bytes(model, symbols, number):
    tables, indices = model.streams[number].entropy_tables, symbols.indices[number]
    message = encode_stream(tables, compute_conditioning(model, number, symbols), indices)
    assert message.hex() == REFERENCE_MESSAGES[number]


@pytest.mark.parametrize("number", range(4))
def test_integer_frequencies_approximate_softmax(model, symbols, number):
    stream, indices = model.streams[number], symbols.indices[number]
    conditioning = compute_conditioning(model, number, symbols)
    bits = stream.compute_code_lengths(conditioning, indices)
    is_coded = np.arange(bits.shape[1]) <= 2 * (indices >= 0).sum(axis=1, keepdims=True)
    expected, maxima = np.transpose(
        list(compute_softmax_probabilities(stream, conditioning, indices))
    )
    # The most probable symbol has a frequency of 65536. Each frequency is truncated and
    # incremented, so it may be off by one count.
    totals = 65536 / maxima
    np.testing.assert_allclose(
        np.exp2(-bits[is_coded]) * totals, expected * totals, rtol=0.01, atol=1
    )
    assert not bits[~is_coded].any()


@pytest.mark.parametrize("number", range(4))
def test_stream_round_trips(model, symbols, number):
    tables, indices = model.streams[number].entropy_tables, symbols.indices[number]
    conditioning = compute_conditioning(model, number, symbols)
    message = encode_stream(tables, conditioning, indices)
    coder, decoded = RangeCoder(), np.zeros_like(indices)
    start_decoding(coder, message)
    code_indices(tables, conditioning, decoded, coder, message, EntropyWorkspace.allocate([tables]))
    np.testing.assert_array_equal(decoded, indices)
