"""The constant tables and the workspace of the kernels that turn features into a payload."""

from collections.abc import Sequence

import numpy as np

from vqspeech.arrays import Float32_1D, Float64_1D
from vqspeech.config import Config
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.entropy.range_coder import RangeCoder
from vqspeech.kernels import Struct, kernel
from vqspeech.payload.symbols import Stream, SymbolBuffer
from vqspeech.payload.tables import PayloadTables, PayloadWorkspace
from vqspeech.quantization.beam_search import (
    SearchSettings,
    SearchTables,
    SearchWorkspace,
    create_search_workspace,
    prepare_search_tables,
)
from vqspeech.quantization.bit_allocation import (
    MAX_ENVELOPE_SURVIVORS,
    BitAllocation,
    create_bit_allocation,
)
from vqspeech.quantization.fixed_rate_search import (
    NearestTables,
    NearestWorkspace,
    create_nearest_workspace,
)
from vqspeech.quantization.mode_decision import (
    ModeTables,
    ModeWorkspace,
    build_mode_tables,
    create_mode_workspace,
)
from vqspeech.quantization.protocol import Quantizer
from vqspeech.quantization.rate_control import LAMBDA_COUNT
from vqspeech.quantization.targets import TargetTables, build_target_tables


class QuantizerTables(Struct):
    """What the search needs of a codebook, beside its `PayloadTables`."""

    block_frames: int
    frame_seconds: float
    min_enhancement_bitrate: int
    modes: ModeTables
    targets: TargetTables
    streams: tuple[SearchTables, ...]  # indexed by `Stream`; empty at a fixed rate
    fixed_rate: NearestTables | None


class QuantizerWorkspace(Struct):
    """The buffers of one thread's search. No result depends on what they held before."""

    symbols: SymbolBuffer
    payload: PayloadWorkspace
    modes: ModeWorkspace
    streams: tuple[SearchWorkspace, ...]
    fixed_rate: NearestWorkspace | None
    loudness: Float32_1D  # each frame's weight, with 0 where no envelope is to be sent
    blocks: BlockBuffer  # the decoded base layer, if there is an enhancement layer
    total_bits: Float64_1D  # for `allocate_at_equal_lambda`
    allocation: BitAllocation
    greedy_settings: SearchSettings
    coder: RangeCoder
    checkpoints: tuple[RangeCoder, ...]  # `coder` before a layer's first and second stream


def build_quantizer_tables(
    config: Config, streams: Sequence[SearchTables] = (), fixed_rate: NearestTables | None = None
) -> QuantizerTables:
    """Return the tables of a quantizer with the prepared `streams`, or with `fixed_rate`."""
    return QuantizerTables(
        config.block_frames,
        config.frame_seconds,
        config.detail_min_bitrate,
        build_mode_tables(config),
        build_target_tables(config),
        tuple(streams),
        fixed_rate,
    )


@kernel
def prepare_quantizer_tables(tables: QuantizerTables, payload_tables: PayloadTables) -> None:
    """Fill the derived arrays of `tables`, given the prepared `payload_tables`."""
    for stream in range(len(tables.streams)):
        prepare_search_tables(tables.streams[stream], payload_tables.streams[stream])


def create_quantizer_workspace(quantizer: Quantizer, max_blocks: int) -> QuantizerWorkspace:
    """Return a workspace for segments of up to `max_blocks` blocks."""
    config, fixed_rate = quantizer.config, quantizer.tables.fixed_rate
    symbols = SymbolBuffer.allocate(max_blocks)
    # The enhancement layer is predicted from the envelope that the search has reconstructed.
    saved_count = MAX_ENVELOPE_SURVIVORS if config.detail_bands else 0
    return QuantizerWorkspace(
        symbols,
        PayloadWorkspace.allocate(quantizer.model.tables),
        create_mode_workspace(config, max_blocks),
        tuple(
            create_search_workspace(
                stream.model, max_blocks, saved_count * (index == Stream.ENVELOPE)
            )
            for index, stream in enumerate(quantizer.streams)
        ),
        create_nearest_workspace(fixed_rate, max_blocks) if fixed_rate else None,
        np.zeros(max_blocks * config.block_frames, np.float32),
        BlockBuffer.allocate(config, max_blocks if config.detail_bands else 0),
        np.zeros(LAMBDA_COUNT),
        create_bit_allocation(),
        SearchSettings(use_look_ahead=True),
        RangeCoder(),
        (RangeCoder(), RangeCoder()),
    )
