"""Streaming synthesis: the parameter enhancer, the vocoder, the post-filter and the low shelves.

The phase and the networks' context carry across calls, so segment boundaries are inaudible.
`synthesize_blocks` runs four steps, which threads may also call separately:

- `enhance_blocks` and `render_frames` have finite receptive fields, so they can start anywhere.
- `accumulate_phase` and `finish_samples` are recursive, and take little time.
"""

from vqspeech.arrays import Float32_1D
from vqspeech.config import Config
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import copy_array
from vqspeech.kernels.nn import Network
from vqspeech.synthesis.enhancer import (
    BATCH_BLOCKS,
    ENHANCER_CONTEXT_BLOCKS,
    EnhancerState,
    EnhancerTables,
    allocate_frames,
    build_enhancer_tables,
    create_enhancer_state,
    enhance_blocks,
    prepare_enhancer_tables,
    repeat_last_block,
)
from vqspeech.synthesis.excitation import (
    PHASE_STEPS_PER_CYCLE,
    PhaseAccumulator,
    accumulate_phase,
    prepare_dispersion_tables,
    prepare_noise_tables,
)
from vqspeech.synthesis.frames import FrameBuffer
from vqspeech.synthesis.low_shelves import (
    LowShelfState,
    LowShelfTables,
    apply_low_shelves,
    build_low_shelf_tables,
    create_low_shelf_state,
    reset_low_shelves,
)
from vqspeech.synthesis.postfilter import (
    PostfilterState,
    PostfilterTables,
    apply_postfilter,
    build_postfilter_tables,
    create_postfilter_state,
)
from vqspeech.synthesis.postfilter_network import PostfilterWeights, prepare_postfilter_network
from vqspeech.synthesis.vocoder import (
    VocoderState,
    VocoderTables,
    build_vocoder_tables,
    create_vocoder_state,
    reset_vocoder,
    vocode_frames,
)


class SynthesisTables(Struct):
    """The constants of all stages. There is a `postfilter` if there is an enhancement layer.

    Attributes:
        flush_samples: the most samples that `flush_synthesis` writes.
    """

    enhancer: EnhancerTables
    vocoder: VocoderTables
    postfilter: PostfilterTables | None
    low_shelves: LowShelfTables
    has_phase_restarts: bool
    flush_samples: int


class RendererState(Struct):
    """The state of the vocoder, and of the post-filter, which runs only with `use_postfilter`."""

    vocoder: VocoderState
    postfilter: PostfilterState | None
    use_postfilter: bool = False


class SynthesisState(Struct):
    """The state of one stream. `reset_synthesis` initializes it.

    Attributes:
        frames: scratch for one batch of enhanced frames.
        discard_count: the samples from before the first block that have yet to be dropped.
    """

    enhancer: EnhancerState
    phase: PhaseAccumulator
    renderer: RendererState
    low_shelves: LowShelfState
    frames: FrameBuffer
    lookahead_blocks: int = ENHANCER_CONTEXT_BLOCKS
    discard_count: int = 0


def build_synthesis_tables(
    config: Config, enhancer: Network | None, postfilter_network: PostfilterWeights | None
) -> SynthesisTables:
    """Return the prepared tables for `config` and a codebook's decoder networks."""
    postfilter, flush_blocks = None, ENHANCER_CONTEXT_BLOCKS + 1
    if config.detail_bands and not config.fixed_rate:
        postfilter = build_postfilter_tables(config, postfilter_network)
        flush_blocks += -(-postfilter.lookahead_frames // config.block_frames)
    return SynthesisTables(
        build_enhancer_tables(config, enhancer),
        build_vocoder_tables(config),
        postfilter,
        build_low_shelf_tables(config.sample_rate),
        config.phase_restarts,
        flush_blocks * config.block_samples,
    )


@kernel
def prepare_synthesis_tables(tables: SynthesisTables) -> None:
    """Fill the derived arrays of `tables` that were read from a model file."""
    prepare_enhancer_tables(tables.enhancer)
    prepare_dispersion_tables(tables.vocoder.dispersion)
    prepare_noise_tables(tables.vocoder.noise)
    if tables.postfilter is not None and tables.postfilter.gains.network is not None:
        prepare_postfilter_network(tables.postfilter.gains.network)


def create_renderer_state(tables: SynthesisTables, has_postfilter: bool) -> RendererState:
    postfilter = None
    if has_postfilter and tables.postfilter:
        postfilter = create_postfilter_state(tables.postfilter, tables.enhancer.band_count)
    return RendererState(create_vocoder_state(tables.vocoder), postfilter)


def create_synthesis_state(tables: SynthesisTables, has_postfilter: bool = True) -> SynthesisState:
    """Return a state for `tables`. Without `has_postfilter`, it cannot run the post-filter."""
    vocoder = tables.vocoder
    return SynthesisState(
        create_enhancer_state(tables.enhancer),
        PhaseAccumulator(vocoder.sample_rate, vocoder.hop, tables.has_phase_restarts),
        create_renderer_state(tables, has_postfilter),
        create_low_shelf_state(tables.low_shelves, vocoder.hop),
        allocate_frames(tables.enhancer, BATCH_BLOCKS + ENHANCER_CONTEXT_BLOCKS),
    )


@kernel
def reset_renderer(state: RendererState, position: int, use_postfilter: bool) -> None:
    """Start rendering at the sample index `position`, which is the centre of a frame."""
    reset_vocoder(state.vocoder, position)
    state.use_postfilter = False
    if state.postfilter is not None:
        state.use_postfilter, state.postfilter.has_started = use_postfilter, False


@kernel
def reset_synthesis(
    tables: SynthesisTables,
    state: SynthesisState,
    start_sample: int,
    phase: int,
    lookahead_blocks: int,
    use_postfilter: bool,
) -> None:
    """Start a stream whose first block is at `start_sample` in the recording, which indexes noise.

    `phase` is the fundamental's, in 2⁻³² cycles. `lookahead_blocks` is `ENHANCER_CONTEXT_BLOCKS`,
    or fewer to trade quality for delay. `flush_synthesis` needs at least 1.
    """
    hop = tables.vocoder.hop
    state.enhancer.pending_block_count, state.enhancer.has_started = 0, False
    state.lookahead_blocks = min(max(lookahead_blocks, 0), ENHANCER_CONTEXT_BLOCKS)
    state.phase.phase, state.phase.pitch = phase % PHASE_STEPS_PER_CYCLE, 0.0
    # The first hop starts at the centre of frame −1.
    lead_samples = hop - hop // 2
    reset_renderer(state.renderer, start_sample - lead_samples, use_postfilter)
    delay_frames = 0
    if state.renderer.use_postfilter and tables.postfilter is not None:
        delay_frames = tables.postfilter.lookahead_frames
    reset_low_shelves(state.low_shelves, delay_frames)
    state.discard_count = delay_frames * hop + lead_samples


@kernel
def render_frames(
    tables: SynthesisTables,
    state: RendererState,
    frames: FrameBuffer,
    start: int,
    stop: int,
    samples: Float32_1D,
) -> None:
    """Vocode and post-filter the frames `start` to `stop`, with a hop of `samples` for each."""
    vocode_frames(tables.vocoder, state.vocoder, frames, start, stop, samples)
    if state.use_postfilter and tables.postfilter is not None and state.postfilter is not None:
        apply_postfilter(tables.postfilter, state.postfilter, frames, start, stop, samples)


@kernel
def finish_samples(
    tables: SynthesisTables,
    state: SynthesisState,
    frames: FrameBuffer,
    frame_count: int,
    samples: Float32_1D,
) -> int:
    """Apply the low shelves to the rendered `samples` of `frames`, and return the output count.

    Samples from before the first block are removed.
    """
    apply_low_shelves(tables.low_shelves, state.low_shelves, frames.low_cuts[:frame_count], samples)
    sample_count = frame_count * tables.vocoder.hop
    discard_count = min(state.discard_count, sample_count)
    if discard_count:
        copy_array(samples, samples[discard_count:sample_count])
        state.discard_count -= discard_count
    return sample_count - discard_count


@kernel
def _synthesize_frames(
    tables: SynthesisTables, state: SynthesisState, frame_count: int, samples: Float32_1D
) -> int:
    accumulate_phase(state.phase, state.frames, frame_count)
    render_frames(tables, state.renderer, state.frames, 0, frame_count, samples)
    return finish_samples(tables, state, state.frames, frame_count, samples)


@kernel
def synthesize_blocks(
    tables: SynthesisTables,
    state: SynthesisState,
    blocks: BlockBuffer,
    start: int,
    stop: int,
    samples: Float32_1D,
) -> int:
    """Consume blocks `start` to `stop`, write the `samples` that they complete, and count those.

    `samples` must be as long as the blocks. With less than the enhancer's full look-ahead, the last
    block of each call is repeated as context. Otherwise chunking does not change the output.
    """
    sample_count = 0
    for first in range(start, stop, BATCH_BLOCKS):
        end = min(first + BATCH_BLOCKS, stop)
        lookahead_blocks = state.lookahead_blocks if end == stop else ENHANCER_CONTEXT_BLOCKS
        frame_count = enhance_blocks(
            tables.enhancer, state.enhancer, blocks, first, end, lookahead_blocks, state.frames
        )
        sample_count += _synthesize_frames(tables, state, frame_count, samples[sample_count:])
    return sample_count


@kernel
def flush_synthesis(tables: SynthesisTables, state: SynthesisState, samples: Float32_1D) -> int:
    """Write the delayed `samples`, which extend slightly past the last block, and count them."""
    enhancer, block_count = tables.enhancer, ENHANCER_CONTEXT_BLOCKS + 1
    if state.renderer.use_postfilter:
        block_count = tables.flush_samples // (enhancer.block_frames * tables.vocoder.hop)
    frame_count = repeat_last_block(
        enhancer, state.enhancer, block_count, state.lookahead_blocks, state.frames
    )
    return _synthesize_frames(tables, state, frame_count, samples)
