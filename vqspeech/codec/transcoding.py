"""The waveform layer of a trimmed segment.

The layer predicts from its own past and from the base layer. A trim changes both, so the layer's
indices cannot be copied, and it is coded again from the decoded samples.
"""

from collections.abc import Callable

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.codebook import Codebook
from vqspeech.container.constants import MAX_RECORD_PAYLOAD_BYTES
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.payload.coding import write_payload
from vqspeech.payload.reconstruction import reconstruct_base_layer
from vqspeech.payload.symbols import SymbolBuffer
from vqspeech.waveform.buffers import WaveformBlocks
from vqspeech.waveform.search import WaveformSearch, encode_waveform


def transcode_waveform(
    codebook: Codebook,
    symbols: SymbolBuffer,
    layer: WaveformBlocks,
    kept_blocks: range,
    decode_samples: Callable[[range], Float32],
) -> bytes | None:
    """Return a record's payload of the trimmed `symbols`, with the `kept_blocks` of `layer`.

    `decode_samples` returns the decoded signal in a range that counts from the segment's start. The
    result is None if no kept block has the layer, or if the layer does not fit.
    """
    model, tables = codebook.payload_model, codebook.waveform_tables
    step_indices = layer.step_indices[kept_blocks][layer.is_coded[kept_blocks] > 0]
    if tables is None or not len(step_indices):
        return None
    # A finer step would take more bytes, and scores no better.
    step_index = int(np.median(step_indices))
    # The layer's first and last frame extend past the segment, by less than a block.
    block_count, margin = symbols.block_count, model.config.block_samples
    samples = decode_samples(range(-margin, (block_count + 1) * margin))
    search, blocks = (
        WaveformSearch.allocate(tables, block_count),
        BlockBuffer.allocate(model.config, block_count),
    )
    payload = np.empty(MAX_RECORD_PAYLOAD_BYTES, np.uint8)
    with model.acquire_workspace() as workspace:
        reconstruct_base_layer(model.tables, symbols, workspace, blocks, 0)
        write_payload(model.tables, symbols, workspace, payload)
        size = encode_waveform(
            tables,
            search,
            blocks,
            kept_blocks.start,
            block_count,
            samples,
            margin,
            step_index,
            workspace.coder,
            payload,
        )
    return payload[:size].tobytes() if size > 0 else None
