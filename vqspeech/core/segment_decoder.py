"""The stages that the file and packet decoders share: from a segment's payload to samples.

A payload is decoded at once, because it holds one parameter stream after another. Its blocks are
then synthesized in chunks, as the caller reads samples, and mixed with any waveform layer.
"""

import numpy as np

from vqspeech.arrays import Float32_1D, UInt8_1D
from vqspeech.codebook import Codebook
from vqspeech.core.decoder_tables import DecoderTables
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.payload.coding import read_payload
from vqspeech.payload.reconstruction import reconstruct_payload
from vqspeech.payload.symbols import SymbolBuffer, get_max_payload_blocks
from vqspeech.payload.tables import PayloadWorkspace
from vqspeech.synthesis.enhancer import ENHANCER_CONTEXT_BLOCKS
from vqspeech.synthesis.pipeline import (
    SynthesisState,
    create_synthesis_state,
    flush_synthesis,
    reset_synthesis,
    synthesize_blocks,
)
from vqspeech.waveform.buffers import WaveformBlocks, WaveformWorkspace
from vqspeech.waveform.coding import read_waveform
from vqspeech.waveform.mixer import (
    MixerState,
    mix_samples,
    push_uncoded_blocks,
    push_waveform_blocks,
    reset_mixer,
)

# Larger chunks use the networks more efficiently, and smaller ones give the first samples sooner.
_CHUNK_BLOCKS = 32


class BlockQueue(Struct):
    """The blocks of `blocks` from `start` to `stop`, which have not been synthesized.

    With `has_waveform`, they are those of the current segment, and have its waveform layer.
    """

    blocks: BlockBuffer
    start: int = 0
    stop: int = 0
    has_waveform: bool = False


class WaveformDecoderState(Struct):
    """The waveform `layer` of the current segment, and the state of its `mixer`."""

    workspace: WaveformWorkspace
    layer: WaveformBlocks
    mixer: MixerState


class SegmentDecoderState(Struct):
    """The state of one stream of segments.

    Attributes:
        queue: the blocks of the current segment.
        samples: the latest output of synthesis. The caller has not read those from `sample_start`
            to `sample_stop`.
        pending_sample_count: the samples that the input accounts for, and that synthesis has not
            output. It excludes the padding of the last block.
    """

    symbols: SymbolBuffer
    workspace: PayloadWorkspace
    queue: BlockQueue
    synthesis: SynthesisState
    waveform: WaveformDecoderState | None
    samples: Float32_1D
    sample_start: int = 0
    sample_stop: int = 0
    pending_sample_count: int = 0


def create_segment_decoder(codebook: Codebook) -> SegmentDecoderState:
    """Return a state with the capacity for any record or packet of `codebook`."""
    config, synthesis_tables = codebook.config, codebook.synthesis_tables
    max_blocks = get_max_payload_blocks(config)
    max_samples = max(_CHUNK_BLOCKS * config.block_samples, synthesis_tables.flush_samples)
    waveform = None
    if tables := codebook.waveform_tables:
        max_samples += tables.mixer_delay_samples
        waveform = WaveformDecoderState(
            WaveformWorkspace.allocate(tables),
            WaveformBlocks.allocate(tables, max_blocks),
            MixerState.allocate(tables, _CHUNK_BLOCKS),
        )
    return SegmentDecoderState(
        symbols=SymbolBuffer.allocate(max_blocks),
        workspace=PayloadWorkspace.allocate(codebook.payload_model.tables),
        queue=BlockQueue(BlockBuffer.allocate(config, max_blocks)),
        synthesis=create_synthesis_state(synthesis_tables),
        waveform=waveform,
        samples=np.zeros(max_samples, np.float32),
    )


@kernel
def reset_segment_decoder(
    tables: DecoderTables, state: SegmentDecoderState, start_sample: int
) -> None:
    """Start a stream whose first block is at `start_sample` in its recording."""
    state.queue.start = state.queue.stop = 0
    state.sample_start = state.sample_stop = state.pending_sample_count = 0
    reset_synthesis(
        tables.synthesis, state.synthesis, start_sample, 0, ENHANCER_CONTEXT_BLOCKS, True
    )
    if state.waveform is not None:
        reset_mixer(state.waveform.mixer)


@inline
def is_queue_empty(queue: BlockQueue) -> bool:
    return queue.start >= queue.stop


@kernel
def decode_segment(
    tables: DecoderTables,
    state: SegmentDecoderState,
    payload: UInt8_1D,
    sample_count: int,
    first_block: int,
) -> None:
    """Decode a `payload` that codes `sample_count` samples, and queue it from `first_block` on."""
    queue, block_count = state.queue, -(-sample_count // tables.block_samples)
    if first_block < block_count and read_payload(
        tables.payload, payload, block_count, state.workspace, state.symbols
    ):
        reconstruct_payload(tables.payload, state.symbols, state.workspace, queue.blocks, 0)
        queue.has_waveform, waveform = state.symbols.has_waveform, state.waveform
        if queue.has_waveform and tables.waveform is not None and waveform is not None:
            coder, layer = state.workspace.coder, waveform.layer
            read_waveform(
                tables.waveform,
                waveform.workspace,
                queue.blocks,
                block_count,
                coder,
                payload,
                layer,
            )
        queue.start, queue.stop = first_block, block_count
        state.pending_sample_count += sample_count - first_block * tables.block_samples


@inline
def _publish_samples(state: SegmentDecoderState, sample_count: int) -> None:
    """Offer the first `sample_count` of `samples` for reading, except any past the input's end."""
    state.sample_start, state.sample_stop = 0, min(sample_count, state.pending_sample_count)
    state.pending_sample_count -= state.sample_stop


@kernel
def synthesize_chunk(tables: DecoderTables, state: SegmentDecoderState, queue: BlockQueue) -> None:
    """Synthesize the next blocks of `queue` to `state.samples`, which must have been read."""
    stop = min(queue.start + _CHUNK_BLOCKS, queue.stop)
    sample_count = synthesize_blocks(
        tables.synthesis, state.synthesis, queue.blocks, queue.start, stop, state.samples
    )
    if tables.waveform is not None and state.waveform is not None:
        mixer = state.waveform.mixer
        if queue.has_waveform:
            push_waveform_blocks(tables.waveform, mixer, state.waveform.layer, queue.start, stop)
        else:
            push_uncoded_blocks(tables.waveform, mixer, stop - queue.start)
        sample_count = mix_samples(tables.waveform, mixer, state.samples, sample_count, False)
    queue.start = stop
    _publish_samples(state, sample_count)


@kernel
def flush_segment_decoder(tables: DecoderTables, state: SegmentDecoderState) -> int:
    """Synthesize the samples that were delayed for look-ahead to `state.samples`.

    Return the count of all that were written. Those from `sample_stop` on are past the end.
    """
    sample_count = flush_synthesis(tables.synthesis, state.synthesis, state.samples)
    if tables.waveform is not None and state.waveform is not None:
        mixer = state.waveform.mixer
        sample_count = mix_samples(tables.waveform, mixer, state.samples, sample_count, True)
    _publish_samples(state, sample_count)
    return sample_count


@kernel
def take_samples(state: SegmentDecoderState, output: Float32_1D) -> int:
    """Move as many unread samples to `output` as fit, and return their count."""
    count = min(state.sample_stop - state.sample_start, len(output))
    copy_array(output, state.samples[state.sample_start : state.sample_start + count])
    state.sample_start += count
    return count
