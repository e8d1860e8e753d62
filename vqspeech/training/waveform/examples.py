"""The waveform layer's training examples, which its own kernels compute from coded clips."""

from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.dsp.parameters import BlockBuffer, DecodedParameters
from vqspeech.entropy.range_coder import RangeCoder, start_decoding, start_encoding
from vqspeech.kernels.simd import LANES
from vqspeech.waveform.buffers import WaveformBlocks
from vqspeech.waveform.coding import read_waveform
from vqspeech.waveform.mixer import (
    BATCH_FRAMES,
    LEAD_FRAMES,
    MixerState,
    analyse_batch,
    push_waveform_blocks,
    reset_mixer,
)
from vqspeech.waveform.model import SYMBOL_COUNT
from vqspeech.waveform.planes import CODER_TAPS, MARGIN_BINS, MIXER_OUTPUTS, CoderPlane
from vqspeech.waveform.search import FILL_BUDGET, WaveformSearch, encode_waveform
from vqspeech.waveform.tables import WaveformTables

# The columns of a context example that follow the network's inputs and precede its weight.
SIGNAL_TAPS = (
    (CoderPlane.TARGET, 0),
    (CoderPlane.PREDICTION, 0),
    (CoderPlane.QUADRATURE, 0),
    (CoderPlane.RESIDUAL, -1),
    (CoderPlane.RESIDUAL, -2),
)
# Most bins are far below their step, so they are sampled with at least this probability.
_MIN_SAMPLING_PROBABILITY = 0.02


class Clip(NamedTuple):
    """A segment's `samples`, decoded `parameters` and `vocoded` sound, and the layer's budget."""

    samples: Float32
    parameters: DecodedParameters
    vocoded: Float32
    byte_count: int


class MixerExample(NamedTuple):
    """A batch of the mixer's frames. The signals are relative to its level.

    Attributes:
        planes: the network's input planes, as float16 [planes, bins with margins, `LANES`].
        signals: the original, the decoded and the vocoded signal under the inner frames' windows.
    """

    planes: Array
    signals: Float32


def _encode_clip(tables: WaveformTables, search: WaveformSearch, clip: Clip) -> Array:
    blocks, count = BlockBuffer.from_parameters(clip.parameters), len(clip.parameters)
    coder, data = RangeCoder(), np.zeros(clip.byte_count, np.uint8)
    start_encoding(coder)
    size = encode_waveform(
        tables, search, blocks, 0, count, clip.samples, 0, FILL_BUDGET, coder, data
    )
    return data[: max(size, 0)]


def collect_context_examples(
    tables: WaveformTables, clip: Clip, generator: np.random.Generator
) -> tuple[Float32, Array]:
    """Encode `clip`, and return a weighted sample of its bins, and its symbols' counts by context.

    A bin's row has its `CODER_TAPS`, its `SIGNAL_TAPS` and its weight.
    """
    search, length = WaveformSearch.allocate(tables, len(clip.parameters)), tables.plane_length
    trace = np.zeros((len(search.coefficients), *search.workspace.planes.shape), np.float32)
    _encode_clip(tables, search.replace(trace=trace), clip)
    bins = trace[:, :, MARGIN_BINS:-MARGIN_BINS]
    is_coded = bins[:, CoderPlane.STEP] > 0
    sizes = np.maximum(bins[:, CoderPlane.SCALE], np.abs(bins[:, CoderPlane.TARGET]) / 2)
    probabilities = np.clip(2 * sizes**2, _MIN_SAMPLING_PROBABILITY, 1)
    frames, columns = np.nonzero(generator.random(sizes.shape) < probabilities * is_coded)
    offsets = [plane * length + MARGIN_BINS + offset for plane, offset in CODER_TAPS + SIGNAL_TAPS]
    rows = trace.ravel()[np.add.outer(frames * trace[0].size + columns, offsets)]
    symbols = bins[:, CoderPlane.CONTEXT] * SYMBOL_COUNT + bins[:, CoderPlane.SYMBOL]
    symbol_count = len(tables.cumulative_frequencies) * SYMBOL_COUNT
    counts = np.bincount(symbols[is_coded].astype(np.int64), minlength=symbol_count)
    weights = 1 / probabilities[frames, columns]
    return np.column_stack([rows, weights]), counts.reshape(-1, SYMBOL_COUNT)


def collect_mixer_examples(tables: WaveformTables, clip: Clip) -> list[MixerExample]:
    """Encode and decode `clip`, and return each batch in which every frame is coded."""
    block_count, hop = len(clip.parameters), tables.bin_count
    search = WaveformSearch.allocate(tables, block_count)
    layer, coder = WaveformBlocks.allocate(tables, block_count), RangeCoder()
    data, blocks = _encode_clip(tables, search, clip), BlockBuffer.from_parameters(clip.parameters)
    start_decoding(coder, data)
    read_waveform(tables, search.workspace, blocks, block_count, coder, data, layer)
    state = MixerState.allocate(tables, block_count)
    reset_mixer(state)
    push_waveform_blocks(tables, state, layer, 0, block_count)
    original, examples = np.zeros_like(state.vocoded), []
    original[state.input_count :][: len(clip.samples)] = clip.samples
    state.vocoded[state.input_count :][: len(clip.vocoded)] = clip.vocoded
    for first in range(LEAD_FRAMES, state.frame_count - BATCH_FRAMES, BATCH_FRAMES):
        if state.levels[first : first + BATCH_FRAMES].all():
            analyse_batch(tables, state, first, BATCH_FRAMES)
            span = slice(first * hop, (first + BATCH_FRAMES + 1) * hop)
            signals = np.stack([original[span], state.decoded[span], state.vocoded[span]])
            signals *= state.batch.scales[1 : LANES - 1].min() * hop**0.5
            planes = state.batch.planes[: MIXER_OUTPUTS.start].astype(np.float16)
            examples.append(MixerExample(planes, signals))
    return examples
