"""The fields of a payload, and the buffer in which kernels exchange its symbols."""

from enum import IntEnum
from typing import Self

import numpy as np

from vqspeech.arrays import Float64_1D, Int32_1D, Int32_2D, Int32_3D
from vqspeech.config import MAX_STAGES, ModelConfig
from vqspeech.kernels import Struct, inline

# The pitch stream has the most: the rate class, and five envelope tokens of each of three blocks.
MAX_CONDITIONING_FEATURES = 16
# The longest file record, and the longest packet together with its redundancy.
_MAX_RECORD_SAMPLES, _MAX_PACKET_BLOCKS = (1 << 17) - 1, 2 * 255


class Field(IntEnum):
    """The fields of a variable-rate payload. Reading and writing take their order from here."""

    SIDE_INFO = 0
    ENVELOPE = 1
    PITCH = 2
    ENHANCEMENT_CLASS = 3
    LOW_BAND = 4
    HIGH_BAND = 5


class Stream(IntEnum):
    """The index of each parameter stream, among a model's streams and in `SymbolBuffer.indices`."""

    ENVELOPE = 0
    PITCH = 1
    LOW_BAND = 2
    HIGH_BAND = 3


FIELD_COUNT, STREAM_COUNT = len(Field), len(Stream)


class SymbolBuffer(Struct):
    """The symbols of one payload of `block_count` blocks, with room for `len(levels)` blocks.

    At a fixed rate, the first stage of the envelope and pitch streams holds each frame's codeword
    and pitch index, and `levels[0]` is the level that is written.
    """

    levels: Int32_1D
    voicing_modes: Int32_1D
    indices: Int32_3D  # [streams, blocks, stages], with −1 from the first stage that is not sent
    gains: Int32_1D  # only at a fixed rate
    conditioning: Int32_2D  # [blocks, features], of the stream last given to `build_conditioning`
    field_bits: Float64_1D  # the code length of each `Field`, when it was last read or written
    block_count: int = 0
    low_shelf: int = 0
    rate_class: int = 0
    enhancement_class: int = 0
    # Whether the waveform layer follows the last field. It then replaces `Field.LOW_BAND`.
    has_waveform: bool = False
    # The size of a bare frame, or 0 for a segment.
    frame_bytes: int = 0
    # Whether a bare frame sends its level and low shelf. If not, they keep their previous values.
    has_level: bool = True

    @classmethod
    def allocate(cls, capacity: int) -> Self:
        """Return a zeroed buffer for up to `capacity` blocks."""
        return cls(
            np.zeros(capacity, np.int32),
            np.zeros(capacity, np.int32),
            np.zeros((STREAM_COUNT, capacity, MAX_STAGES), np.int32),
            np.zeros(capacity, np.int32),
            np.zeros((capacity, MAX_CONDITIONING_FEATURES), np.int32),
            np.zeros(FIELD_COUNT),
        )


def get_max_payload_blocks(config: ModelConfig) -> int:
    """Return the maximum number of blocks that the payload of a file record or a packet codes."""
    return max(config.count_blocks(_MAX_RECORD_SAMPLES), _MAX_PACKET_BLOCKS)


@inline
def count_block_stages(indices: Int32_1D) -> int:
    """Return the number of stages sent in one block's `indices`."""
    count = 0
    while count < len(indices) and indices[count] >= 0:
        count += 1
    return count


@inline
def fill_values(values: Int32_1D, value: int) -> None:
    for index in range(len(values)):
        values[index] = value
