"""Forward error correction for packets: a systematic Reed–Solomon erasure code over GF(2¹⁶).

A shard is a zero-padded payload, or the symbols of a parity packet. At each index, the 16-bit
symbols of shards 0, 1, 2 ... are the values at 0, 1, 2 ... of one polynomial of degree less than
k, the number of speech packets. Computing parity and recovering a loss are therefore the same
interpolation from any k shards. In this field, addition and subtraction are both XOR.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from vqspeech.arrays import Int32_1D, UInt8_1D, UInt8_2D
from vqspeech.container.checksums import update_crc32
from vqspeech.container.constants import DIGEST_BYTES
from vqspeech.container.framing import compute_even_boundary, count_even_packets
from vqspeech.container.packet_format import Packet, Parity
from vqspeech.container.segment import Segment
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.memory import clear_array

# A symbol is big-endian.
SYMBOL_BYTES = 2
_SYMBOL_BITS = 8 * SYMBOL_BYTES
# This is x¹⁶ + x¹² + x³ + x + 1.
_FIELD_POLYNOMIAL = 0x1100B


@inline
def _multiply_by_x(symbol: int) -> int:
    return symbol << 1 ^ _FIELD_POLYNOMIAL & -(symbol >> _SYMBOL_BITS - 1)


@kernel
def _multiply_symbols(first: int, second: int) -> int:
    product = 0
    for bit in range(_SYMBOL_BITS - 1, -1, -1):
        product = _multiply_by_x(product) ^ first & -(second >> bit & 1)
    return product


@kernel
def _invert_symbol(symbol: int) -> int:
    """Return the inverse of a nonzero `symbol`, which is its power 2¹⁶ − 2 = 2 + 4 + ... + 2¹⁵."""
    inverse = 1
    for _ in range(_SYMBOL_BITS - 1):
        symbol = _multiply_symbols(symbol, symbol)
        inverse = _multiply_symbols(inverse, symbol)
    return inverse


@kernel
def compute_shard_weights(sequences: Int32_1D, weights: Int32_1D) -> None:
    """Write the barycentric weight of each of `sequences`, which are distinct, to `weights`."""
    for row in range(len(sequences)):
        weights[row] = 1
    for other in sequences:
        for row in range(len(sequences)):
            weights[row] = _multiply_symbols(weights[row], max(sequences[row] ^ other, 1))
    for row in range(len(sequences)):
        weights[row] = _invert_symbol(weights[row])


@kernel
def _evaluate_lagrange_basis(
    sequences: Int32_1D, weights: Int32_1D, sequence: int, coefficients: Int32_1D
) -> None:
    """Write the value at `sequence` of the Lagrange polynomial of each of `sequences`."""
    prefix_product = suffix_product = 1
    for row in range(len(sequences)):
        coefficients[row] = _multiply_symbols(weights[row], prefix_product)
        prefix_product = _multiply_symbols(prefix_product, sequences[row] ^ sequence)
    for row in range(len(sequences) - 1, -1, -1):
        coefficients[row] = _multiply_symbols(coefficients[row], suffix_product)
        suffix_product = _multiply_symbols(suffix_product, sequences[row] ^ sequence)


@kernel
def interpolate_shard(
    shards: UInt8_2D,
    sequences: Int32_1D,
    weights: Int32_1D,
    scratch: Int32_1D,
    sequence: int,
    output: UInt8_1D,
) -> None:
    """Write shard `sequence` to `output`, whose length is the shard size.

    The first k rows of `shards` are the shards numbered `sequences` [k]. `weights` [k] is from
    `compute_shard_weights`, and `scratch` has at least k elements.
    """
    coefficients = scratch
    _evaluate_lagrange_basis(sequences, weights, sequence, coefficients)
    clear_array(output)
    # Horner's rule over the bits of the coefficients needs only XORs of whole rows, and no tables.
    for bit in range(_SYMBOL_BITS - 1, -1, -1):
        for index in range(0, len(output), SYMBOL_BYTES):
            symbol = _multiply_by_x(np.int64(output[index]) << 8 | np.int64(output[index + 1]))
            output[index], output[index + 1] = symbol >> 8, symbol & 0xFF
        for row in range(len(sequences)):
            if coefficients[row] >> bit & 1:
                shard = shards[row]
                for index in range(len(output)):
                    output[index] ^= shard[index]


@kernel
def compute_digest(shards: UInt8_2D, shard_bytes: int) -> int:
    """Return the digest of a message whose speech shards start the rows of `shards`, in order."""
    crc = 0
    for row in range(len(shards)):
        crc = update_crc32(crc, shards[row][:shard_bytes])
    return crc & (1 << 8 * DIGEST_BYTES) - 1


def interpolate_shards(known_shards: Mapping[int, bytes], sequences: Iterable[int]) -> list[bytes]:
    """Return the shards numbered `sequences`, from k `known_shards` of one even length."""
    rows = _stack_shards(known_shards.values())
    known_sequences = np.fromiter(known_shards, np.int32)
    weights, scratch = np.empty((2, len(rows)), np.int32)
    compute_shard_weights(known_sequences, weights)
    output, shards = np.empty(rows.shape[1], np.uint8), []
    for sequence in sequences:
        interpolate_shard(rows, known_sequences, weights, scratch, sequence, output)
        shards.append(output.tobytes())
    return shards


def recover_packets(
    packets: Collection[Packet],
    parity: Sequence[Parity],
    block_samples: int,
    get_min_bytes: Callable[[int], int],
) -> list[Packet] | None:
    """Return the speech packets that `packets` lacks, given at least as many `parity` packets.

    `get_min_bytes` maps a block count to the minimum payload size. The result is None if the digest
    shows that the packets are not all from one message.
    """
    first, shard_bytes = parity[0], len(parity[0].symbols)
    split = first.sample_count, first.blocks_per_packet, block_samples
    sequences = range(count_even_packets(*split))
    # The range decoder reads zeros past the end of a payload, so its length need not be stored.
    shards = {each.sequence: each.segment.payload.ljust(shard_bytes, b"\0") for each in packets}
    if lost := [sequence for sequence in sequences if sequence not in shards]:
        known_shards = shards | {each.sequence: each.symbols for each in parity[: len(lost)]}
        shards.update(zip(lost, interpolate_shards(known_shards, lost), strict=True))
    rows = _stack_shards([shards[sequence] for sequence in sequences])
    if compute_digest(rows, shard_bytes) != first.digest:
        return None

    def build_packet(sequence: int) -> Packet:
        start, end = (compute_even_boundary(*split, each) for each in (sequence, sequence + 1))
        min_bytes = get_min_bytes(-(-(end - start) // block_samples))
        payload = shards[sequence].rstrip(b"\0").ljust(min_bytes, b"\0")
        segment = Segment(start // block_samples, end - start, end == first.sample_count, payload)
        return Packet(first.tag, first.blocks_per_packet, segment, first.version, first.message_id)

    return list(map(build_packet, lost))


def _stack_shards(shards: Collection[bytes]) -> UInt8_2D:
    return np.array([np.frombuffer(shard, np.uint8) for shard in shards])
