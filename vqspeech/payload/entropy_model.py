"""The entropy model of a stream's indices: a low-rank log-linear model in integer arithmetic.

A block is coded as alternating continuation flags and codeword indices: alphabet 2s is the flag of
stage s, and alphabet 2s + 1 its index. A block's *tokens* are its first few indices and its stage
count. Each token adds an embedding to the context vectors of its own block and the next two, and a
symbol's logit is the dot product of its output embedding with the context. All these values are
integers below 2²⁴, which float32 represents exactly, so every machine gets the same frequencies.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from vqspeech.arrays import (
    Array,
    Derived,
    Float32,
    Float32_2D,
    Float32_3D,
    Int8_2D,
    Int16_1D,
    Int32,
    Int32_1D,
    Int32_2D,
)
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import (
    PANEL_COLUMNS,
    allocate_aligned,
    allocate_panels,
    matmul_int16_into,
    pack_int16_pair,
    quantize_row,
)
from vqspeech.kernels.memory import clear_array
from vqspeech.kernels.simd import (
    LANES,
    load,
    round_up,
    splat,
    store,
)
from vqspeech.payload.symbols import count_block_stages

LOGITS_PER_BIT = 2048
BIAS_SCALE = 16
LAG_COUNT = 3
# Later stages are close to noise, and do not help to predict the following symbols.
TOKEN_STAGE_COUNT = 4
# The bias of the columns that pad an alphabet to a full panel, which makes them improbable.
_PADDING_BIAS = -(2**15)


def get_alphabet_sizes(stage_sizes: Array) -> list[int]:
    """Return the size of each alphabet: 2 for a stage's flag, then its codeword count."""
    return [count for size in stage_sizes.tolist() for count in (2, size)]


def get_token_offsets(stage_sizes: Array) -> Int32:
    """Return the first token of each token stage, the first stage-count token, and the total."""
    sizes = 0, *stage_sizes[:TOKEN_STAGE_COUNT].tolist(), len(stage_sizes) + 1
    return np.array(list(accumulate(sizes)), np.int32)


@kernel
def write_tokens(
    token_offsets: Int32_1D, indices: Int32_1D, first_feature: int, out: Int32_1D
) -> None:
    """Write `first_feature` + each token of one block's `indices` to `out`, −1 if unsent."""
    stage_count, token_stage_count = count_block_stages(indices), len(token_offsets) - 2
    for stage in range(token_stage_count):
        is_sent = stage < stage_count
        out[stage] = first_feature + token_offsets[stage] + indices[stage] if is_sent else -1
    out[token_stage_count] = first_feature + token_offsets[token_stage_count] + stage_count


@kernel
def _write_stream_tokens(token_offsets: Int32_1D, indices: Int32_2D, out: Int32_2D) -> None:
    for block in range(len(indices)):
        write_tokens(token_offsets, indices[block], 0, out[block])


def compute_tokens(indices: Int32, stage_sizes: Array) -> Int32:
    """Return the tokens [blocks, tokens] of `indices` [blocks, stages], −1 for unsent stages."""
    offsets = get_token_offsets(stage_sizes)
    tokens = np.empty((len(indices), len(offsets) - 1), np.int32)
    _write_stream_tokens(offsets, np.ascontiguousarray(indices, np.int32), tokens)
    return tokens


class EntropyTables(Struct):
    """An `EntropyModel`, and its weights in the memory layout that the kernels read."""

    features: Int8_2D
    outcomes: Int8_2D
    biases: Int16_1D
    token_offsets: Int32_1D
    alphabet_sizes: Int32_1D
    panel_offsets: Int32_1D  # the first panel of each alphabet
    token_embeddings: Derived[Float32_2D]  # [tokens, lags × padded rank]
    # The int16 output embeddings of every alphabet, with the biases as one more row.
    panels: Derived[Float32_3D]


@inline
def _get_output_weight(tables: EntropyTables, symbol: int, k: int) -> int:
    """Return row `k` of the output matrix for `symbol`, which is −1 in a padding column."""
    rank = tables.outcomes.shape[1]
    if k == rank:
        return int(tables.biases[symbol]) if symbol >= 0 else _PADDING_BIAS
    return int(tables.outcomes[symbol, k]) if k < rank and symbol >= 0 else 0


@kernel
def prepare_entropy_tables(tables: EntropyTables) -> None:
    """Fill `tables.token_embeddings` and `tables.panels`."""
    token_count, width = len(tables.token_embeddings), get_context_width(tables)
    for token in range(token_count):
        for lag in range(LAG_COUNT):
            embedding = tables.features[lag * token_count + token]
            out = tables.token_embeddings[token, lag * width :]
            for k in range(len(embedding)):
                out[k] = embedding[k]
    first_symbol = 0
    for alphabet, size in enumerate(tables.alphabet_sizes):
        panels = tables.panels[tables.panel_offsets[alphabet] : tables.panel_offsets[alphabet + 1]]
        for column in range(len(panels) * PANEL_COLUMNS):
            symbol = first_symbol + column if column < size else -1
            for pair in range(panels.shape[1]):
                panels[column // PANEL_COLUMNS, pair, column % PANEL_COLUMNS] = pack_int16_pair(
                    _get_output_weight(tables, symbol, 2 * pair),
                    _get_output_weight(tables, symbol, 2 * pair + 1),
                )
        first_symbol += size


@dataclass(frozen=True, eq=False, repr=False)
class EntropyModel:
    """The stored model. `features` has the tokens at each lag, then the conditioning features."""

    features: Array  # int8 [features, rank]
    outcomes: Array  # int8 [symbols of all alphabets, rank]
    biases: Array  # int16 [symbols of all alphabets]

    def build_tables(self, stage_sizes: Array) -> EntropyTables:
        """Return the prepared tables of this model, for a stream with `stage_sizes`."""
        token_offsets, sizes = get_token_offsets(stage_sizes), get_alphabet_sizes(stage_sizes)
        panel_offsets = [0, *accumulate(-(-size // PANEL_COLUMNS) for size in sizes)]
        width = self.features.shape[1] + 1
        tables = EntropyTables(
            np.ascontiguousarray(self.features),
            np.ascontiguousarray(self.outcomes),
            self.biases,
            token_offsets,
            np.array(sizes, np.int32),
            np.array(panel_offsets, np.int32),
            allocate_aligned(int(token_offsets[-1]), LAG_COUNT * round_up(width)),
            allocate_panels(width, panel_offsets[-1] * PANEL_COLUMNS, use_int16=True),
        )
        prepare_entropy_tables(tables)
        return tables


@inline
def get_context_width(tables: EntropyTables) -> int:
    """Return the padded length of a context vector at one lag."""
    return tables.token_embeddings.shape[1] // LAG_COUNT


@kernel
def embed_conditioning(tables: EntropyTables, conditioning: Int32_2D, contexts: Float32_2D) -> None:
    """Write each block's initial context vector to `contexts` [blocks, context width].

    `conditioning` [blocks, features] numbers the conditioning features, with −1 for none.
    """
    embeddings = tables.features[LAG_COUNT * len(tables.token_embeddings) :]
    for block in range(len(conditioning)):
        context = contexts[block]
        clear_array(context)
        for feature in conditioning[block]:
            for k in range(embeddings.shape[1] if feature >= 0 else 0):
                context[k] += np.float32(embeddings[feature, k])
        context[embeddings.shape[1]] = BIAS_SCALE


@inline
def advance_context(contexts: Float32, row: int, initial_context: Float32) -> None:
    """Shift the lags of `contexts[row]` by one block, and add the vector `initial_context`."""
    width = len(initial_context)
    for k in range(0, width, LANES):
        store(contexts, (row, k), load(contexts, (row, width + k)) + load(initial_context, k))
        store(contexts, (row, width + k), load(contexts, (row, 2 * width + k)))
        store(contexts, (row, 2 * width + k), splat(0))


@inline
def _add_token(embeddings: Float32, token: int, contexts: Float32, row: int) -> None:
    for k in range(0, embeddings.shape[1], LANES):
        store(contexts, (row, k), load(contexts, (row, k)) + load(embeddings, (token, k)))


@inline
def add_codeword_token(
    tables: EntropyTables, stage: int, codeword: int, contexts: Float32, row: int
) -> None:
    """Add the token of `codeword` to `contexts[row]`, if `stage` has tokens."""
    if stage < TOKEN_STAGE_COUNT:
        _add_token(tables.token_embeddings, tables.token_offsets[stage] + codeword, contexts, row)


@inline
def add_stage_count_token(
    tables: EntropyTables, stage_count: int, contexts: Float32, row: int
) -> None:
    """Add the token of a finished block's `stage_count` to `contexts[row]`."""
    _add_token(tables.token_embeddings, tables.token_offsets[-2] + stage_count, contexts, row)


@inline
def compute_logits(
    tables: EntropyTables, alphabet: int, contexts: Float32, scratch: Float32, out: Float32
) -> None:
    """Write to `out[0]` the logits of `alphabet` in the context `contexts[0]`."""
    quantize_row(contexts, 0, get_context_width(tables), np.float32(1), scratch)
    panels = tables.panels[tables.panel_offsets[alphabet] : tables.panel_offsets[alphabet + 1]]
    matmul_int16_into(scratch, 1, panels, out)
