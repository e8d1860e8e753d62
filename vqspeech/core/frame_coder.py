"""The encoding of one bare frame from its features: level, rate control, search and parity."""

import math

from vqspeech.analysis.feature_buffer import FeatureBuffer
from vqspeech.arrays import UInt8_1D
from vqspeech.config import Config
from vqspeech.container.bch import add_parity
from vqspeech.core.frame_format import FrameFormat, create_frame_format
from vqspeech.core.frame_level import (
    FrameLevelTracker,
    create_frame_level_tracker,
    reset_frame_level_tracker,
    select_frame_level,
)
from vqspeech.core.limits import MAX_FRAME_BYTES, count_max_frame_blocks
from vqspeech.core.segment_encoder import EncoderTables
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.kernels import Struct, kernel
from vqspeech.kernels.memory import clear_array
from vqspeech.payload.coding import read_frame
from vqspeech.payload.frames import reconstruct_frame
from vqspeech.quantization.frame_search import (
    FrameSearch,
    create_frame_search,
    load_frame,
    search_frame,
)
from vqspeech.quantization.tables import QuantizerWorkspace

# A realtime frame repeats an unchanged level at this interval, for a receiver that joins late.
_LEVEL_REFRESH_MS = 480
# The λ at which typical speech takes the reference bit rate, and the exponent of that power law.
_REFERENCE_LAMBDA, _REFERENCE_BITRATE, _LAMBDA_EXPONENT = 0.0009, 1000, -1.8
# λ grows by a factor of e for each such duration of bits that were spent in excess of the bit rate.
_FEEDBACK_SECONDS = 0.5
# A pause saves at most this duration of bits, which limits the bit rate of the speech after it.
_MAX_SAVED_SECONDS = 0.5
# If even the smallest frames exceed the bit rate, the excess is limited to this duration.
_MAX_EXCESS_SECONDS = 3.0


class FrameCoder(Struct):
    """The state that an encoder carries from one bare frame to the next.

    Attributes:
        blocks: the decoded parameters of the latest frame, if the codebook is realtime.
        level, low_shelf: those that the decoder has.
        level_age: the number of frames since either changed.
        excess_seconds: the bits that were spent in excess of the bit rate, divided by it.
    """

    format: FrameFormat
    level_tracker: FrameLevelTracker
    search: FrameSearch
    blocks: BlockBuffer
    level: int = 0
    low_shelf: int = 0
    level_age: int = 0
    excess_seconds: float = 0.0


def create_frame_coder(config: Config, workspace: QuantizerWorkspace) -> FrameCoder:
    """Return a state whose `format` is to be configured, before `reset_frame_coder`."""
    return FrameCoder(
        create_frame_format(),
        create_frame_level_tracker(config),
        create_frame_search(workspace, MAX_FRAME_BYTES, is_realtime=config.realtime),
        BlockBuffer.allocate(config, count_max_frame_blocks(config) * config.realtime),
    )


@kernel
def reset_frame_coder(coder: FrameCoder) -> None:
    """Start a new stream in `coder.format`."""
    reset_frame_level_tracker(coder.level_tracker, coder.format.options.frame_ms)
    clear_array(coder.search.predictor_states)
    coder.level, coder.low_shelf, coder.level_age, coder.excess_seconds = 0, 0, 0, 0.0


@kernel
def _is_level_due(coder: FrameCoder, level: int, low_shelf: int) -> bool:
    """Return whether a realtime frame sends its `level` and `low_shelf`.

    A change is repeated 1, 3 and 7 frames later, so that a lost frame does not hide it for long.
    """
    age = coder.level_age + 1 if level == coder.level and low_shelf == coder.low_shelf else 0
    coder.level_age, interval = age, _LEVEL_REFRESH_MS // coder.format.options.frame_ms
    return age % interval == 0 if age >= interval else age & age + 1 == 0


@kernel
def encode_frame_features(
    tables: EncoderTables,
    workspace: QuantizerWorkspace,
    coder: FrameCoder,
    features: FeatureBuffer,
    first_row: int,
    output: UInt8_1D,
) -> int:
    """Encode the frame at `first_row` of `features`, and return its size in `output`.

    With a realtime codebook, `workspace.symbols` then has the symbols of that frame.
    """
    frame_format, search, symbols = coder.format, coder.search, workspace.symbols
    options, block_count = frame_format.options, frame_format.block_count
    is_realtime, end_row = tables.payload.is_realtime, first_row + block_count * tables.block_frames
    level = select_frame_level(coder.level_tracker, features, first_row, end_row, is_realtime)
    load_frame(tables.quantizer, tables.payload, workspace, features, first_row, block_count, level)
    symbols.has_level = not is_realtime or _is_level_due(coder, level, symbols.low_shelf)
    search.rd_lambda = 0.0
    if options.variable_size:
        scale = _REFERENCE_LAMBDA * (options.bitrate / _REFERENCE_BITRATE) ** _LAMBDA_EXPONENT
        search.rd_lambda = scale * math.exp(coder.excess_seconds / _FEEDBACK_SECONDS)
    payload = output[: frame_format.payload_bytes]
    size = search_frame(tables.quantizer, tables.payload, workspace, search, payload)
    if is_realtime:
        # The states follow from the bytes, so they are the decoder's whatever the search did.
        read_frame(tables.payload, payload[:size], block_count, workspace.payload, symbols)
        states = search.predictor_states
        reconstruct_frame(tables.payload, symbols, states, workspace.payload, coder.blocks)
        coder.level, coder.low_shelf = symbols.levels[0], symbols.low_shelf
    if not options.variable_size:
        add_parity(frame_format.code, output[: frame_format.frame_bytes])
        return frame_format.frame_bytes
    excess_seconds = coder.excess_seconds + 8 * size / options.bitrate - options.frame_ms / 1000
    coder.excess_seconds = min(max(excess_seconds, -_MAX_SAVED_SECONDS), _MAX_EXCESS_SECONDS)
    return size
