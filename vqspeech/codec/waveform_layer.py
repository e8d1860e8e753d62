"""The waveform layer in the threaded decoder: reading it from payloads, and mixing it in."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.codebook import Codebook
from vqspeech.dsp.parameters import BlockBuffer, DecodedParameters
from vqspeech.payload.coding import read_payload
from vqspeech.payload.reconstruction import reconstruct_payload
from vqspeech.payload.symbols import SymbolBuffer
from vqspeech.utils.threads import map_ordered, resolve_thread_count
from vqspeech.waveform.buffers import WaveformBlocks, WaveformWorkspace
from vqspeech.waveform.coding import read_waveform
from vqspeech.waveform.mixer import (
    MixerState,
    mix_samples,
    push_uncoded_blocks,
    push_waveform_blocks,
    reset_mixer,
)
from vqspeech.waveform.tables import WaveformTables

# The mixer takes this many blocks at a time, which bounds its memory.
_MIXER_BLOCKS = 128
# In a shorter task, the warm-up would take too much of the time.
_MIN_TASK_BLOCKS = 100
# After this much input, a new state's output equals that of one that has run from the start. That
# includes the samples which a state holds back.
_WARM_UP_BLOCKS = 8


class WaveformRun(NamedTuple):
    """The `blocks` of a segment's `layer`, which is None for a gap or a payload without one."""

    layer: WaveformBlocks | None
    blocks: range


def decode_payload(
    codebook: Codebook, payload: bytes, block_count: int
) -> tuple[DecodedParameters, WaveformBlocks | None]:
    """Return the parameters that `payload` codes, and its waveform layer if it has one."""
    model, layer = codebook.payload_model, None
    symbols, blocks = (
        SymbolBuffer.allocate(block_count),
        BlockBuffer.allocate(model.config, block_count),
    )
    with model.acquire_workspace() as workspace:
        read_payload(model.tables, payload, block_count, workspace, symbols)
        reconstruct_payload(model.tables, symbols, workspace, blocks, 0)
        if symbols.has_waveform and (tables := codebook.waveform_tables):
            layer, scratch = (
                WaveformBlocks.allocate(tables, block_count),
                WaveformWorkspace.allocate(tables),
            )
            read_waveform(tables, scratch, blocks, block_count, workspace.coder, payload, layer)
    return blocks.to_parameters(), layer


def _slice_runs(runs: Iterable[WaveformRun], start: int, stop: int) -> Iterator[WaveformRun]:
    """Yield the blocks `start` to `stop` of `runs`, at most `_MIXER_BLOCKS` at a time."""
    for layer, blocks in runs:
        selected = blocks[max(start, 0) : max(stop, 0)]
        for index in range(0, len(selected), _MIXER_BLOCKS):
            yield WaveformRun(layer, selected[index : index + _MIXER_BLOCKS])
        start, stop = start - len(blocks), stop - len(blocks)


class _SerialMixer:
    """One `MixerState`.

    Attributes:
        lag_samples: the samples that the vocoder has yet to give for the blocks so far.
        held_samples: the samples that were received and not yet returned.
    """

    def __init__(self, tables: WaveformTables) -> None:
        self._tables, self._state = tables, MixerState.allocate(tables, _MIXER_BLOCKS)
        self.lag_samples = self.held_samples = 0
        reset_mixer(self._state)

    def mix(self, runs: Iterable[WaveformRun], samples: Float32, is_final: bool) -> Float32:
        """Consume `runs` from `_slice_runs` and `samples`, and return the output they complete."""
        tables, output_count = self._tables, 0
        output = np.empty(len(samples) + tables.mixer_delay_samples, np.float32)
        for layer, blocks in runs:
            if layer is None:
                push_uncoded_blocks(tables, self._state, len(blocks))
            else:
                push_waveform_blocks(tables, self._state, layer, blocks.start, blocks.stop)
            self.lag_samples += len(blocks) * tables.block_frames * tables.bin_count
            chunk, samples = samples[: self.lag_samples], samples[self.lag_samples :]
            output_count += self._mix_chunk(chunk, output[output_count:], False)
        return output[: output_count + self._mix_chunk(samples, output[output_count:], is_final)]

    def _mix_chunk(self, chunk: Float32, output: Float32, is_final: bool) -> int:
        output[: len(chunk)] = chunk
        count = mix_samples(self._tables, self._state, output, len(chunk), is_final)
        self.lag_samples -= len(chunk)
        self.held_samples += len(chunk) - count
        return count


class WaveformMixer:
    """Mixes one stream's runs into the vocoder's samples. `threads` does not change the output."""

    def __init__(self, tables: WaveformTables, threads: int | None) -> None:
        self._tables, self._thread_count = tables, resolve_thread_count(threads)
        self._mixer = _SerialMixer(tables)

    def push(self, runs: Sequence[WaveformRun], samples: Float32) -> Float32:
        """Return the output that `runs` complete, given the vocoder's next `samples`."""
        block_count = sum(len(run.blocks) for run in runs)
        coded_count = sum(len(run.blocks) for run in runs if run.layer)
        task_count = min(self._thread_count, coded_count // _MIN_TASK_BLOCKS)
        if task_count < 2:
            return self._mixer.mix(_slice_runs(runs, 0, block_count), samples, False)
        boundaries = [block_count * task // task_count for task in range(task_count + 1)]
        return self._mix_in_parallel(runs, samples, boundaries)

    def flush(self, samples: Float32) -> Float32:
        """Return all the remaining output, given the vocoder's last `samples`."""
        return self._mixer.mix((), samples, True)

    def _mix_in_parallel(
        self, runs: Sequence[WaveformRun], samples: Float32, boundaries: list[int]
    ) -> Float32:
        """Mix the blocks between each two `boundaries` with a state of their own."""
        mixers = [self._mixer, *(_SerialMixer(self._tables) for _ in boundaries[2:])]
        block_samples = self._tables.block_frames * self._tables.bin_count
        origin, warm_up_samples = self._mixer.lag_samples, _WARM_UP_BLOCKS * block_samples

        def mix_range(task: int) -> Float32:
            start, stop = max(boundaries[task] - _WARM_UP_BLOCKS, 0), boundaries[task + 1]
            first_sample = origin + start * block_samples if task else 0
            chunk = samples[first_sample : origin + stop * block_samples]
            return mixers[task].mix(_slice_runs(runs, start, stop), chunk, False)

        first, *others = map_ordered(mix_range, range(len(mixers)), self._thread_count)
        self._mixer = mixers[-1]
        # Each task's output takes over with the samples that the previous task held back.
        tails = (
            output[warm_up_samples - previous.held_samples :]
            for previous, output in zip(mixers, others, strict=False)
        )
        return np.concatenate([first, *tails])
