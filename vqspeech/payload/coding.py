"""The conversion between a payload's bytes and its symbols. Any byte string is a valid payload.

One kernel codes each field in both directions, so the reader and the writer cannot disagree about
the fields' order or their conditioning on one another.
"""

from vqspeech.arrays import UInt8_1D
from vqspeech.entropy.range_coder import (
    RangeCoder,
    accumulate_frequencies,
    code_symbol,
    count_coded_bits,
    finish_encoding,
    start_decoding,
    start_encoding,
)
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.memory import clear_array
from vqspeech.payload.enhancement import ENHANCEMENT_CLASS_COUNT
from vqspeech.payload.entropy_model import write_tokens
from vqspeech.payload.fixed_rate_coding import code_fixed_rate_symbols, count_fixed_rate_bytes
from vqspeech.payload.index_coding import code_indices
from vqspeech.payload.side_info import (
    RATE_CLASS_COUNT,
    code_frame_side_info,
    code_segment_side_info,
)
from vqspeech.payload.symbols import (
    FIELD_COUNT,
    Field,
    Stream,
    SymbolBuffer,
    count_block_stages,
    fill_values,
)
from vqspeech.payload.tables import PayloadTables, PayloadWorkspace

# The pitch is conditioned on the envelope's tokens in the previous, current and next block.
PITCH_CONDITIONING_BLOCKS = 3
_ENHANCEMENT_CLASS_TABLE = accumulate_frequencies([25] + [1] * (ENHANCEMENT_CLASS_COUNT - 1))
_WAVEFORM_FLAG_TABLE = accumulate_frequencies([31, 1])
# The stream that each field codes, or −1.
_FIELD_STREAMS = tuple(int(Stream.__members__.get(field.name, -1)) for field in Field)


@kernel
def build_conditioning(tables: PayloadTables, symbols: SymbolBuffer, stream: int) -> None:
    """Fill `symbols.conditioning` for `stream`, from the fields that precede it.

    The envelope has the rate class. The pitch also has the adjacent envelope tokens, which predict
    where pitch is sent. An enhancement stream has the enhancement class, the block's envelope
    tokens, and its stage count in the preceding stream. Unused columns are −1.
    """
    offsets = tables.streams[Stream.ENVELOPE.value].entropy.token_offsets
    envelope, block_tokens = symbols.indices[Stream.ENVELOPE.value], len(offsets) - 1
    for block in range(symbols.block_count):
        features = symbols.conditioning[block]
        fill_values(features, -1)
        features[0] = symbols.rate_class
        if stream == Stream.PITCH:
            for position in range(PITCH_CONDITIONING_BLOCKS):
                neighbour = block + position - 1
                if 0 <= neighbour < symbols.block_count:
                    first_feature = RATE_CLASS_COUNT + position * offsets[-1]
                    out = features[1 + position * block_tokens :]
                    write_tokens(offsets, envelope[neighbour], first_feature, out)
        elif stream >= Stream.LOW_BAND:
            features[0] = symbols.enhancement_class
            write_tokens(offsets, envelope[block], ENHANCEMENT_CLASS_COUNT, features[1:])
            stage_count = count_block_stages(symbols.indices[stream - 1, block])
            features[1 + block_tokens] = ENHANCEMENT_CLASS_COUNT + offsets[-1] + stage_count


@inline
def _has_field(tables: PayloadTables, symbols: SymbolBuffer, field: int) -> bool:
    """Return whether the payload of `symbols` contains `field`, given the fields before it."""
    if field < Field.ENHANCEMENT_CLASS:
        return True
    if tables.enhancement is None or symbols.frame_bytes:
        return False
    if field == Field.LOW_BAND and symbols.has_waveform:
        return False
    return field == Field.ENHANCEMENT_CLASS or symbols.enhancement_class > 0


@kernel
def code_field(
    tables: PayloadTables,
    symbols: SymbolBuffer,
    field: int,
    coder: RangeCoder,
    data: UInt8_1D,
    workspace: PayloadWorkspace,
) -> float:
    """Code one `Field` of a variable-rate payload, and return its code length in bits.

    That is 0 if the payload has no such field.
    """
    if not _has_field(tables, symbols, field):
        symbols.field_bits[field] = 0
        return 0.0
    bits_before, stream = count_coded_bits(coder), _FIELD_STREAMS[field]
    if stream >= 0:
        build_conditioning(tables, symbols, stream)
        entropy = tables.streams[stream].entropy
        indices = symbols.indices[stream, : symbols.block_count]
        code_indices(entropy, symbols.conditioning, indices, coder, data, workspace.entropy)
    elif field == Field.ENHANCEMENT_CLASS:
        symbols.enhancement_class = code_symbol(
            coder, data, _ENHANCEMENT_CLASS_TABLE, symbols.enhancement_class
        )
    elif symbols.frame_bytes:
        code_frame_side_info(coder, data, tables.is_realtime, symbols)
    else:
        code_segment_side_info(coder, data, tables.voicing_mode_count, symbols)
        if tables.has_waveform_flag:
            flag = code_symbol(coder, data, _WAVEFORM_FLAG_TABLE, int(symbols.has_waveform))
            symbols.has_waveform = flag > 0
    symbols.field_bits[field] = count_coded_bits(coder) - bits_before
    return symbols.field_bits[field]


@kernel
def _code_payload(
    tables: PayloadTables, symbols: SymbolBuffer, data: UInt8_1D, workspace: PayloadWorkspace
) -> None:
    if tables.fixed_rate is not None:
        code_fixed_rate_symbols(tables.fixed_rate, symbols, workspace.coder, data)
    else:
        for field in range(FIELD_COUNT):
            code_field(tables, symbols, field, workspace.coder, data, workspace)


@kernel
def _read_symbols(
    tables: PayloadTables,
    data: UInt8_1D,
    block_count: int,
    frame_bytes: int,
    workspace: PayloadWorkspace,
    symbols: SymbolBuffer,
) -> bool:
    if not 0 <= block_count <= len(symbols.levels):
        return False
    symbols.block_count, symbols.frame_bytes = block_count, frame_bytes
    symbols.enhancement_class, symbols.has_waveform = 0, False
    for stream in range(len(symbols.indices)):
        for block in range(block_count):
            fill_values(symbols.indices[stream, block], -1)
    start_decoding(workspace.coder, data)
    _code_payload(tables, symbols, data, workspace)
    return True


@kernel
def read_payload(
    tables: PayloadTables,
    payload: UInt8_1D,
    block_count: int,
    workspace: PayloadWorkspace,
    symbols: SymbolBuffer,
) -> bool:
    """Read a segment's `payload` into `symbols`. Return False if `block_count` does not fit."""
    return _read_symbols(tables, payload, block_count, 0, workspace, symbols)


@kernel
def read_frame(
    tables: PayloadTables,
    frame: UInt8_1D,
    block_count: int,
    workspace: PayloadWorkspace,
    symbols: SymbolBuffer,
) -> bool:
    """Read a bare `frame` into `symbols`.

    Return False if the model has a fixed rate, `frame` is empty, or `block_count` is not from 1 to
    the capacity of `symbols`.
    """
    if tables.fixed_rate is not None or not len(frame) or block_count < 1:
        return False
    return _read_symbols(tables, frame, block_count, len(frame), workspace, symbols)


@kernel
def get_min_payload_bytes(tables: PayloadTables, block_count: int) -> int:
    """Return the size of the smallest payload that can code `block_count` blocks."""
    if tables.fixed_rate is None:
        return 0
    return count_fixed_rate_bytes(tables.fixed_rate, block_count)


@kernel
def write_payload(
    tables: PayloadTables, symbols: SymbolBuffer, workspace: PayloadWorkspace, data: UInt8_1D
) -> int:
    """Write the payload of `symbols` to `data`, and return its length.

    If that exceeds the length of `data`, the payload is truncated.
    """
    start_encoding(workspace.coder)
    _code_payload(tables, symbols, data, workspace)
    length = finish_encoding(workspace.coder, data)
    min_length = get_min_payload_bytes(tables, symbols.block_count)
    clear_array(data[length:min_length])
    return max(length, min_length)
