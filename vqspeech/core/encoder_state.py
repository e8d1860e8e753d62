"""The state of an encoder, which serves files, packets and bare frames."""

from enum import IntEnum

import numpy as np

from vqspeech.arrays import Int32_2D
from vqspeech.codebook import Codebook
from vqspeech.container.constants import (
    MAX_PACKETS_WITH_PARITY,
)
from vqspeech.container.framing import PacketHeader
from vqspeech.core.budget import select_bitrate
from vqspeech.core.frame_coder import FrameCoder, create_frame_coder
from vqspeech.core.limits import MAX_BITRATE, MIN_BITRATE
from vqspeech.core.packet_planning import MessageLimits, PacketPlan
from vqspeech.core.segment_encoder import (
    Denoising,
    EncoderTables,
    Segmenter,
    SegmentInput,
    SegmentWorkspace,
    create_segment_input,
    create_segment_workspace,
    create_segmenter,
)
from vqspeech.core.size_allocation import SizeAllocation, create_size_allocation
from vqspeech.core.status import Status
from vqspeech.kernels import Struct, kernel
from vqspeech.payload.symbols import get_max_payload_blocks
from vqspeech.quantization.bit_allocation import MAX_QUALITY, MIN_QUALITY

# `encode_file` accepts this many segments, which last 12 hours or more. A stream has no such limit.
MAX_FILE_SEGMENTS = 1 << 14


class EncoderMode(IntEnum):
    """Which kernels may be called next."""

    IDLE = 0
    STREAM = 1
    PLANNED_MESSAGE = 2


class EncoderState(Struct):
    """Everything that an encoder changes.

    Attributes:
        header: the tag, the version and the message ID of packets.
        parity_scratch: the memory that `pack_message` needs.
        requested_bitrate: the caller's `bitrate`, or 0.
        quality: the constant quality, or 0.
        redundancy_weight: the weight of distortion in a live packet's redundant blocks.
        mode: an `EncoderMode`.
    """

    segmenter: Segmenter
    segment: SegmentInput
    workspace: SegmentWorkspace
    allocation: SizeAllocation
    limits: MessageLimits
    plan: PacketPlan
    header: PacketHeader
    parity_scratch: Int32_2D
    frames: FrameCoder
    requested_bitrate: int = 0
    quality: float = 0.0
    redundancy_weight: float = 0.0
    mode: int = EncoderMode.IDLE


def create_parity_scratch(speech_count: int) -> Int32_2D:
    """Return the memory that `pack_message` needs for up to `speech_count` speech packets."""
    return np.zeros((3, speech_count), np.int32)


def create_encoder_state(codebook: Codebook, max_blocks: int | None = None) -> EncoderState:
    """Return a state with the default options, for the longest segments of `codebook`.

    With `max_blocks`, the state is smaller, and must only be used for segments of at most that many
    blocks, including their overlap or tail.
    """
    config = codebook.config
    max_blocks = max_blocks or get_max_payload_blocks(config)
    workspace = create_segment_workspace(codebook, max_blocks)
    return EncoderState(
        create_segmenter(codebook, max_blocks),
        create_segment_input(codebook, max_blocks),
        workspace,
        create_size_allocation(MAX_FILE_SEGMENTS),
        MessageLimits(),
        PacketPlan(),
        PacketHeader(),
        create_parity_scratch(MAX_PACKETS_WITH_PARITY),
        create_frame_coder(config, workspace.quantizer),
    )


@kernel
def configure_encoder(
    tables: EncoderTables, state: EncoderState, bitrate: int, quality: float, denoising: int
) -> int:
    """End any stream, set the options of later recordings, and return a `Status`.

    `bitrate` is a maximum in bit/s, and `quality` is from 1 to 10. Either may be 0, to omit it.
    `denoising` is a `Denoising`.
    """
    if bitrate != 0 and not MIN_BITRATE <= bitrate <= MAX_BITRATE:
        return Status.INVALID_ARGUMENT
    if not (quality == 0 or MIN_QUALITY <= quality <= MAX_QUALITY):
        return Status.INVALID_ARGUMENT
    if not Denoising.OFF <= denoising <= Denoising.AUTOMATIC:
        return Status.INVALID_ARGUMENT
    if quality != 0 and tables.layout.is_fixed_rate:
        return Status.FIXED_RATE_MODEL
    state.requested_bitrate, state.quality, state.mode = bitrate, quality, EncoderMode.IDLE
    state.segmenter.denoising = denoising
    return Status.OK


@kernel
def select_encoder_bitrate(tables: EncoderTables, state: EncoderState, size_bitrate: int) -> int:
    """Return `select_bitrate` for the options of `state`."""
    return select_bitrate(tables.layout, state.requested_bitrate, state.quality, size_bitrate)
