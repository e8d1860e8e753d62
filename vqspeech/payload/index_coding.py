"""The range coding of a stream's indices with the frequencies of its entropy model."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from vqspeech.arrays import (
    Float32_1D,
    Float32_2D,
    Float64,
    Float64_1D,
    Float64_2D,
    Int32,
    Int32_1D,
    Int32_2D,
    UInt8_1D,
)
from vqspeech.config import MAX_STAGES
from vqspeech.entropy.range_coder import RangeCoder, code_interval, peek_frequency, start_encoding
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import PANEL_COLUMNS, allocate_aligned, allocate_quantization_scratch
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import round_up
from vqspeech.payload.entropy_model import (
    EntropyTables,
    add_codeword_token,
    add_stage_count_token,
    advance_context,
    compute_logits,
    embed_conditioning,
    get_context_width,
)
from vqspeech.payload.symbols import count_block_stages, fill_values

# The search for a symbol skips this many frequencies at a time, which SIMD instructions add up.
_SEARCH_STRIDE = 32


class EntropyWorkspace(Struct):
    """The scratch memory of `code_indices`. Its two-dimensional arrays have one row."""

    contexts: Float32_2D
    initial_contexts: Float32_2D
    quantized: Float32_2D
    logits: Float32_2D
    frequencies: Int32_1D
    probabilities: Float64_1D  # of the last symbol that was coded in each alphabet

    @classmethod
    def allocate(cls, models: Sequence[EntropyTables]) -> Self:
        """Return a workspace that serves each of `models`."""
        width = max((model.token_embeddings.shape[1] for model in models), default=0)
        size = max((int(model.alphabet_sizes.max()) for model in models), default=0)
        return cls(
            allocate_aligned(1, width),
            allocate_aligned(1, width),
            allocate_quantization_scratch(width, 1),
            allocate_aligned(1, round_up(size, PANEL_COLUMNS)),
            np.zeros(size, np.int32),
            np.zeros(2 * MAX_STAGES),
        )


@kernel
def _compute_frequencies(logits: Float32_1D, out: Int32_1D) -> int:
    """Write 1 + about 65536 × 2^(logit − max logit, in bits) to `out`, and return the sum.

    numba widens integer arithmetic to 64 bits. The conversions keep it in 32-bit SIMD lanes.
    """
    max_logit = np.int32(logits[0])
    for k in range(len(out)):
        max_logit = max(max_logit, np.int32(logits[k]))
    total = np.int32(0)
    for k in range(len(out)):
        exponent = np.uint32(max_logit - np.int32(logits[k])) >> 3
        fraction = exponent & 255
        mantissa = np.uint32(65536 - fraction * (172 - (fraction * 44 >> 8)))
        frequency = np.int32((mantissa >> min(np.uint32(exponent >> 8), np.uint32(31))) + 1)
        out[k], total = frequency, np.int32(total + frequency)
    return int(total)


@inline
def _sum_frequencies(frequencies: Int32_1D, count: int) -> int:
    total = np.int32(0)
    for k in range(count):
        total = np.int32(total + frequencies[k])
    return int(total)


@inline
def _find_symbol(frequencies: Int32_1D, target: int) -> tuple[int, int]:
    """Return the symbol whose interval contains `target`, and the start of that interval."""
    symbol, start = 0, 0
    while symbol + _SEARCH_STRIDE < len(frequencies):
        end = start + _sum_frequencies(frequencies[symbol:], _SEARCH_STRIDE)
        if end > target:
            break
        symbol, start = symbol + _SEARCH_STRIDE, end
    while start + frequencies[symbol] <= target:
        symbol, start = symbol + 1, start + frequencies[symbol]
    return symbol, start


@kernel
def _code_symbol(
    tables: EntropyTables,
    alphabet: int,
    coder: RangeCoder,
    data: UInt8_1D,
    workspace: EntropyWorkspace,
    symbol: int,
) -> int:
    """Code one symbol of `alphabet` in the context of `workspace`, and return it."""
    compute_logits(tables, alphabet, workspace.contexts, workspace.quantized, workspace.logits)
    frequencies = workspace.frequencies[: tables.alphabet_sizes[alphabet]]
    total = _compute_frequencies(workspace.logits[0], frequencies)
    if coder.is_decoding:
        symbol, start = _find_symbol(frequencies, peek_frequency(coder, total))
    else:
        start = _sum_frequencies(frequencies, symbol)
    code_interval(coder, data, start, frequencies[symbol], total)
    workspace.probabilities[alphabet] = frequencies[symbol] / total
    return symbol


@kernel
def _code_block(
    tables: EntropyTables,
    conditioning: Int32_2D,
    indices: Int32_1D,
    coder: RangeCoder,
    data: UInt8_1D,
    workspace: EntropyWorkspace,
) -> None:
    """Code one block's `indices`, given its `conditioning` [1, features]."""
    contexts, stage = workspace.contexts, 0
    embed_conditioning(tables, conditioning, workspace.initial_contexts)
    advance_context(contexts, 0, workspace.initial_contexts[0, : get_context_width(tables)])
    while 2 * stage < len(tables.alphabet_sizes):
        if not _code_symbol(tables, 2 * stage, coder, data, workspace, int(indices[stage] >= 0)):
            break
        indices[stage] = _code_symbol(tables, 2 * stage + 1, coder, data, workspace, indices[stage])
        add_codeword_token(tables, stage, indices[stage], contexts, 0)
        stage += 1
    fill_values(indices[stage:], -1)
    add_stage_count_token(tables, stage, contexts, 0)


@kernel
def code_indices(
    tables: EntropyTables,
    conditioning: Int32_2D,
    indices: Int32_2D,
    coder: RangeCoder,
    data: UInt8_1D,
    workspace: EntropyWorkspace,
) -> None:
    """Code a stream's `indices` [blocks, stages], given its `conditioning` [blocks, features]."""
    clear_array(workspace.contexts)
    for block in range(len(indices)):
        _code_block(tables, conditioning[block : block + 1], indices[block], coder, data, workspace)


@kernel
def _measure_code_lengths(
    tables: EntropyTables,
    conditioning: Int32_2D,
    indices: Int32_2D,
    coder: RangeCoder,
    data: UInt8_1D,
    workspace: EntropyWorkspace,
    out: Float64_2D,
) -> None:
    start_encoding(coder)
    for block in range(len(indices)):
        _code_block(tables, conditioning[block : block + 1], indices[block], coder, data, workspace)
        for alphabet in range(min(2 * count_block_stages(indices[block]) + 1, out.shape[1])):
            out[block, alphabet] = -math.log2(workspace.probabilities[alphabet])


def compute_code_lengths(tables: EntropyTables, conditioning: Int32, indices: Int32) -> Float64:
    """Return the bits [blocks, alphabets] of each symbol of `indices`, or 0 if it is not sent."""
    bits = np.zeros((len(indices), len(tables.alphabet_sizes)))
    _measure_code_lengths(
        tables,
        np.ascontiguousarray(conditioning, np.int32),
        np.array(indices, np.int32, order="C"),
        RangeCoder(),
        np.empty(0, np.uint8),
        EntropyWorkspace.allocate([tables]),
        bits,
    )
    return bits
