"""The waveform layer's scratch memory, and its decoded frames."""

from typing import Self

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Float32_3D, Int32_1D, UInt8_1D
from vqspeech.kernels import Struct
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.simd import LANES
from vqspeech.waveform.network import allocate_activations
from vqspeech.waveform.pitch_prediction import allocate_predictor_state
from vqspeech.waveform.planes import CoderPlane
from vqspeech.waveform.tables import WaveformTables

# A frame's window spans the envelopes at four times, 10 ms apart.
ENVELOPE_KNOT_COUNT = 4


class WaveformWorkspace(Struct):
    """The state of the coder within a segment. It holds nothing between segments.

    Attributes:
        planes: [`CoderPlane`, bins with margins].
        envelopes: [`ENVELOPE_KNOT_COUNT`, bins], the log power relative to the block's level.
        pitch_knots: the log pitch around the frame, and later its periods.
        first_block: the segment's first block with the layer.
        step_index: the gain of the step sizes.
        trellis_state: the state before the frame's next bin.
    """

    planes: Float32_2D
    predictor: Float32_2D
    envelopes: Float32_2D
    pitch_knots: Float32_1D
    activations: Float32_3D
    first_block: int = 0
    step_index: int = 0
    trellis_state: int = 0

    @classmethod
    def allocate(cls, tables: WaveformTables) -> Self:
        return cls(
            allocate_aligned(len(CoderPlane), tables.plane_length),
            allocate_predictor_state(),
            allocate_aligned(ENVELOPE_KNOT_COUNT, tables.bin_count),
            allocate_aligned(LANES),
            allocate_activations(),
        )


class WaveformBlocks(Struct):
    """A segment's decoded layer. The other fields are valid only for blocks with `is_coded`.

    Attributes:
        is_coded, step_indices, levels: an element for each block.
        coefficients: the MDCT [frames, bins].
        relative_steps: [frames, bins], the log step size relative to the level.
        scales: [frames, bins], the expected size of the innovation, in steps.
    """

    is_coded: UInt8_1D
    step_indices: Int32_1D
    levels: Int32_1D
    coefficients: Float32_2D
    relative_steps: Float32_2D
    scales: Float32_2D

    @classmethod
    def allocate(cls, tables: WaveformTables, capacity: int) -> Self:
        """Return a buffer of `capacity` uncoded blocks."""
        return cls(
            np.zeros(capacity, np.uint8),
            *np.zeros((2, capacity), np.int32),
            *np.zeros((3, capacity * tables.block_frames, tables.bin_count), np.float32),
        )
