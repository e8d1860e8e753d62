"""Synthesis from Python, which divides long runs of blocks among threads."""

from itertools import accumulate, pairwise

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.dsp.parameters import BlockBuffer, DecodedParameters
from vqspeech.synthesis.enhancer import (
    ENHANCER_CONTEXT_BLOCKS,
    allocate_frames,
    create_enhancer_state,
    enhance_blocks,
)
from vqspeech.synthesis.excitation import accumulate_phase
from vqspeech.synthesis.frames import FrameBuffer
from vqspeech.synthesis.pipeline import (
    SynthesisTables,
    create_renderer_state,
    create_synthesis_state,
    finish_samples,
    flush_synthesis,
    render_frames,
    reset_renderer,
    reset_synthesis,
    synthesize_blocks,
)
from vqspeech.utils.threads import map_ordered, resolve_thread_count

# In a shorter task, the warm-up would take too much of the time.
_MIN_TASK_BLOCKS = 100
# After this much input, a new state gives exactly the output of one that has run from the start.
_ENHANCER_WARM_UP_BLOCKS = 2 * ENHANCER_CONTEXT_BLOCKS


class Synthesizer:
    """Synthesizes one stream. The samples equal those of `synthesize_blocks` for any `threads`."""

    def __init__(
        self,
        tables: SynthesisTables,
        threads: int | None,
        start_sample: int = 0,
        use_postfilter: bool = True,
    ) -> None:
        """`start_sample` is the first block's position in the recording, which indexes noise."""
        self._tables, self._state = tables, create_synthesis_state(tables, use_postfilter)
        self._thread_count = resolve_thread_count(threads)
        self._block_samples = tables.enhancer.block_frames * tables.vocoder.hop
        reset_synthesis(
            tables, self._state, start_sample, 0, ENHANCER_CONTEXT_BLOCKS, use_postfilter
        )

    def push(self, parts: list[DecodedParameters]) -> Float32:
        """Return the samples that `parts`, which are consecutive runs of blocks, complete."""
        block_count = sum(map(len, parts))
        samples = np.empty(block_count * self._block_samples, np.float32)
        task_count = min(self._thread_count, block_count // _MIN_TASK_BLOCKS)
        if task_count < 2:
            return self._synthesize_in_series(parts, samples)
        blocks = BlockBuffer.from_parameters(DecodedParameters.join(parts))
        boundaries = [block_count * task // task_count for task in range(task_count + 1)]
        runs = self._enhance_in_parallel(blocks, list(pairwise(boundaries)))
        for frames in runs:
            accumulate_phase(self._state.phase, frames, len(frames.levels))
        return self._render_in_parallel(runs, samples)

    def flush(self) -> Float32:
        """Return the remaining samples, which extend slightly past the end of the last block."""
        samples = np.empty(self._tables.flush_samples, np.float32)
        return samples[: flush_synthesis(self._tables, self._state, samples)]

    def _synthesize_in_series(self, parts: list[DecodedParameters], samples: Float32) -> Float32:
        count = 0
        for part in parts:
            blocks, output = BlockBuffer.from_parameters(part), samples[count:]
            count += synthesize_blocks(self._tables, self._state, blocks, 0, len(part), output)
        return samples[:count]

    def _enhance_in_parallel(
        self, blocks: BlockBuffer, ranges: list[tuple[int, int]]
    ) -> list[FrameBuffer]:
        """Return the frames that each of the `ranges` of `blocks` completes."""
        tables, lookahead = self._tables.enhancer, ENHANCER_CONTEXT_BLOCKS
        states = [self._state.enhancer, *(create_enhancer_state(tables) for _ in ranges[1:])]

        def enhance_range(task: int) -> FrameBuffer:
            (start, stop), state = ranges[task], states[task]
            frames = allocate_frames(tables, stop - start)
            warm_up_start = max(start - _ENHANCER_WARM_UP_BLOCKS, 0)
            enhance_blocks(tables, state, blocks, warm_up_start, start, lookahead, frames)
            count = enhance_blocks(tables, state, blocks, start, stop, lookahead, frames)
            return frames.slice_frames(0, count)

        self._state = self._state.replace(enhancer=states[-1])
        return list(map_ordered(enhance_range, range(len(ranges)), self._thread_count))

    def _render_in_parallel(self, runs: list[FrameBuffer], samples: Float32) -> Float32:
        """Render the consecutive `runs` into `samples`, and return the part that is output."""
        tables, renderer, hop = self._tables, self._state.renderer, self._tables.vocoder.hop
        position, use_postfilter = renderer.vocoder.position, renderer.use_postfilter
        states = [renderer, *(create_renderer_state(tables, use_postfilter) for _ in runs[1:])]
        offsets = [0, *accumulate(len(frames.levels) * hop for frames in runs)]
        warm_up_frames = 1
        if postfilter := tables.postfilter:
            warm_up_frames += postfilter.lookback_frames + postfilter.lookahead_frames

        def render_run(task: int) -> Float32:
            state, output = states[task], samples[offsets[task] : offsets[task + 1]]
            if task:
                start_position = position + offsets[task] - warm_up_frames * hop
                reset_renderer(state, start_position, use_postfilter)
                previous, end = runs[task - 1], len(runs[task - 1].levels)
                render_frames(tables, state, previous, end - warm_up_frames, end, output)
            render_frames(tables, state, runs[task], 0, len(runs[task].levels), output)
            return output

        self._state = self._state.replace(renderer=states[-1])
        # The low shelves run here in order, while later tasks are still rendering.
        outputs = map_ordered(render_run, range(len(runs)), self._thread_count)
        counts = [
            finish_samples(tables, self._state, frames, len(frames.levels), output)
            for frames, output in zip(runs, outputs, strict=True)
        ]
        # Only the first run can have lost samples, which leaves a gap before the second.
        start = offsets[1] - counts[0]
        samples[start : offsets[1]] = samples[: counts[0]]
        return samples[start : offsets[-1]]
