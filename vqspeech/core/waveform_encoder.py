"""The step of the segment encoder that appends the waveform layer to a payload."""

import numpy as np

from vqspeech.analysis.preprocessing import SegmentSignal, create_segment_signal
from vqspeech.analysis.statistics import compute_mean
from vqspeech.arrays import Float32_1D, UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.kernels import Struct, kernel
from vqspeech.payload.reconstruction import reconstruct_base_layer
from vqspeech.payload.tables import PayloadTables
from vqspeech.quantization.tables import QuantizerWorkspace
from vqspeech.waveform.search import FILL_BUDGET, WaveformSearch, encode_waveform
from vqspeech.waveform.tables import WaveformTables


class WaveformEncoderWorkspace(Struct):
    """One thread's memory for the layer.

    Attributes:
        blocks: the base layer, exactly as a decoder reconstructs it.
        samples: the segment's signal without its DC offset.
    """

    search: WaveformSearch
    blocks: BlockBuffer
    samples: Float32_1D


def create_waveform_workspace(
    codebook: Codebook, max_blocks: int
) -> WaveformEncoderWorkspace | None:
    """Return a workspace for up to `max_blocks`, or None if `codebook` has no waveform layer."""
    config, tables = codebook.config, codebook.waveform_tables
    if tables is None:
        return None
    return WaveformEncoderWorkspace(
        WaveformSearch.allocate(tables, max_blocks),
        BlockBuffer.allocate(config.drop_enhancement_layer(), max_blocks),
        create_segment_signal(config, max_blocks * config.block_samples).samples,
    )


@kernel
def append_waveform_layer(
    tables: WaveformTables,
    payload_tables: PayloadTables,
    workspace: WaveformEncoderWorkspace,
    quantizer: QuantizerWorkspace,
    signal: SegmentSignal,
    first_block: int,
    is_constant_quality: bool,
    payload: UInt8_1D,
) -> int:
    """Continue the `payload` that `quantizer` wrote, and return its size, or −1 if nothing fits.

    The layer codes `signal` from `first_block` on. That is the signal which the other layers were
    measured from, after the removal of hum and noise, and before the inverse low shelf.
    """
    symbols, blocks = quantizer.symbols, workspace.blocks
    reconstruct_base_layer(payload_tables, symbols, quantizer.payload, blocks, 0)
    # The envelope has no DC, so the layer's variances would not expect it.
    samples = workspace.samples[: signal.length]
    mean = np.float32(compute_mean(signal.samples[: signal.length]))
    for n in range(len(samples)):
        samples[n] = signal.samples[n] - mean
    step_index = quantizer.allocation.waveform_step_index if is_constant_quality else FILL_BUDGET
    return encode_waveform(
        tables,
        workspace.search,
        blocks,
        first_block,
        symbols.block_count,
        samples,
        signal.start - signal.offset,
        step_index,
        quantizer.coder,
        payload,
    )
