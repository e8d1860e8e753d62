"""The `PayloadModel` of a variable-rate codebook."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Int32
from vqspeech.config import Config, ModelConfig
from vqspeech.dsp.parameters import BASE_STREAM_COUNT, BlockBuffer, DecodedParameters
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.coding import PITCH_CONDITIONING_BLOCKS
from vqspeech.payload.enhancement import EnhancementModel, build_enhancement_tables
from vqspeech.payload.entropy_model import get_token_offsets
from vqspeech.payload.protocol import PayloadModel, SegmentContents
from vqspeech.payload.reconstruction import reconstruct_base_layer, reconstruct_enhancement_layer
from vqspeech.payload.side_info import RATE_CLASS_COUNT, SideInfo, count_voicing_modes
from vqspeech.payload.stream import StreamLayout, StreamModel
from vqspeech.payload.symbols import STREAM_COUNT, Field, Stream, SymbolBuffer
from vqspeech.payload.tables import PayloadTables
from vqspeech.payload.transform import get_envelope_shape, get_envelope_transform, get_pitch_shape

_PITCH_PREDICTOR_WIDTH, _PITCH_ENTROPY_MODEL_RANK = 32, 15


class PayloadSymbols(NamedTuple):
    """The symbols of a variable-rate payload."""

    side_info: SideInfo
    # For each of the model's streams: [blocks, stages], with −1 where a stage is not sent.
    indices: Sequence[Int32]
    enhancement_class: int = 0

    def to_buffer(self) -> SymbolBuffer:
        """Return these symbols for the kernels. A missing stream or stage is not sent."""
        side_info = self.side_info
        buffer = _create_index_buffer(len(side_info.levels), self.indices, Stream.ENVELOPE)
        buffer.levels[:], buffer.voicing_modes[:] = side_info.levels, side_info.voicing_modes
        buffer.low_shelf, buffer.rate_class = side_info.low_shelf, side_info.rate_class
        buffer.enhancement_class = self.enhancement_class
        return buffer


def _create_index_buffer(
    block_count: int, indices: Sequence[Int32], first_stream: Stream
) -> SymbolBuffer:
    """Return a buffer with the `indices` of consecutive streams, starting with `first_stream`."""
    buffer = SymbolBuffer.allocate(block_count)
    buffer.block_count = block_count
    buffer.indices[...] = -1
    for stream, stream_indices in enumerate(indices, first_stream):
        buffer.indices[stream, :, : stream_indices.shape[1]] = stream_indices
    return buffer


def build_base_layouts(
    config: ModelConfig, envelope_sizes: Sequence[int], pitch_sizes: Sequence[int]
) -> tuple[StreamLayout, StreamLayout]:
    """Return the layouts of the envelope and pitch streams, given each one's stage sizes."""
    envelope = StreamLayout(
        get_envelope_shape(config),
        config.order,
        np.array(envelope_sizes, np.int32),
        config.prior_width,
        config.context_rank,
        RATE_CLASS_COUNT,
    )
    token_count = int(get_token_offsets(envelope.stage_sizes)[-1])
    pitch = StreamLayout(
        get_pitch_shape(config),
        0,
        np.array(pitch_sizes, np.int32),
        _PITCH_PREDICTOR_WIDTH,
        _PITCH_ENTROPY_MODEL_RANK,
        RATE_CLASS_COUNT + PITCH_CONDITIONING_BLOCKS * token_count,
    )
    if not config.prediction:
        return envelope.remove_prediction(), pitch.remove_prediction()
    return envelope, pitch


@dataclass(frozen=True, eq=False, repr=False)
class VariableRateModel(PayloadModel):
    """A codebook with envelope and pitch streams, and optionally an enhancement layer."""

    config: Config
    envelope: StreamModel
    pitch: StreamModel
    enhancement: EnhancementModel | None = None

    @property
    def stages(self) -> list[Codewords]:
        return self.envelope.stages

    @property
    def streams(self) -> tuple[StreamModel, ...]:
        """The model of each stream, in the order of `Stream`."""
        return self.envelope, self.pitch, *(self.enhancement.streams if self.enhancement else ())

    def build_tables(self) -> PayloadTables:
        layer = self.enhancement
        return PayloadTables(
            streams=tuple(stream.tables for stream in self.streams),
            transform=get_envelope_transform(self.config),
            enhancement=build_enhancement_tables(layer.predictor, self.config) if layer else None,
            voicing_mode_count=count_voicing_modes(self.config),
            has_waveform_flag=self.config.waveform_layer,
            is_realtime=self.config.realtime,
        )

    def read_symbols(self, payload: bytes, block_count: int) -> PayloadSymbols:
        """Return the symbols of `payload`, for a segment of `block_count` blocks."""
        return self._unpack_buffer(self.read_buffer(payload, block_count))

    def write_symbols(self, symbols: PayloadSymbols) -> bytes:
        """Return the payload from which `read_symbols` recovers `symbols`."""
        return self.write_buffer(symbols.to_buffer())

    def read_contents(self, payload: bytes, block_count: int) -> SegmentContents:
        buffer = self.read_buffer(payload, block_count)
        side_info, (envelope, pitch, *enhancement), _ = self._unpack_buffer(buffer)
        bits = (buffer.field_bits * bool(payload)).tolist()
        return SegmentContents(
            side_info.levels,
            envelope,
            pitch,
            side_info.voicing_modes,
            side_info.low_shelf,
            side_info_bits=bits[Field.SIDE_INFO],
            envelope_bits=bits[Field.ENVELOPE],
            pitch_bits=bits[Field.PITCH],
            enhancement_bits=sum(bits[Field.ENHANCEMENT_CLASS :]),
            enhancement_indices=tuple(enhancement),
            waveform_bits=max(8 * len(payload) - sum(bits), 0) * buffer.has_waveform,
        )

    def trim_payload(
        self,
        payload: bytes,
        block_count: int,
        kept_blocks: range,
        priming_indices: Sequence[Int32] = (),
    ) -> tuple[bytes, int]:
        buffer = self.trim_symbols(payload, block_count, kept_blocks, priming_indices)
        buffer.has_waveform = False
        return self.write_buffer(buffer), kept_blocks.start

    def trim_symbols(
        self, payload: bytes, block_count: int, kept_blocks: range, priming_indices: Sequence[Int32]
    ) -> SymbolBuffer:
        """Mute the blocks before `kept_blocks`, which the predictor needs, and drop those after."""
        buffer = self.read_buffer(payload, block_count)
        for stream, priming in enumerate(priming_indices):
            buffer.indices[stream, : len(priming), : priming.shape[1]] = priming
        buffer.levels[: kept_blocks.start] = 0
        buffer.block_count = min(kept_blocks.stop, block_count)
        return buffer

    def reconstruct_base_layer(
        self, side_info: SideInfo, envelope_indices: Int32, pitch_indices: Int32
    ) -> DecodedParameters:
        """Return the decoded envelope and pitch, clipped to their ranges."""
        symbols = PayloadSymbols(side_info, [envelope_indices, pitch_indices]).to_buffer()
        blocks = BlockBuffer.allocate(self.config, symbols.block_count)
        with self.acquire_workspace() as workspace:
            reconstruct_base_layer(self.tables, symbols, workspace, blocks, 0)
        stage_counts = blocks.stage_counts[:, :BASE_STREAM_COUNT].copy()
        return replace(blocks.to_parameters(), stage_counts=stage_counts, stft_spectra=None)

    def add_band_spectra(
        self, parameters: DecodedParameters, indices: Sequence[Int32] = ()
    ) -> DecodedParameters:
        """Return the base layer's `parameters` with the STFT band spectra, if the model has them.

        `indices` has an array [blocks, stages] for each enhancement stream. Without it, the
        spectra are the prediction alone.
        """
        if self.enhancement is None:
            return parameters
        count, width = len(parameters), self.config.block_frames * self.config.detail_bands
        stage_counts = np.zeros((count, STREAM_COUNT), np.int32)
        stage_counts[:, :BASE_STREAM_COUNT] = parameters.stage_counts[:, :BASE_STREAM_COUNT]
        spectra = np.empty((count, width), np.float32)
        blocks = BlockBuffer.from_parameters(
            replace(parameters, stage_counts=stage_counts, stft_spectra=spectra)
        )
        symbols = _create_index_buffer(count, indices, Stream.LOW_BAND)
        # Reconstruction depends only on whether the class is 0.
        symbols.enhancement_class = int(len(indices) > 0)
        with self.acquire_workspace() as workspace:
            reconstruct_enhancement_layer(self.tables, symbols, workspace, blocks, 0)
        return blocks.to_parameters()

    def _unpack_buffer(self, buffer: SymbolBuffer) -> PayloadSymbols:
        side_info = SideInfo(
            buffer.levels, buffer.voicing_modes, buffer.low_shelf, buffer.rate_class
        )
        indices = [
            buffer.indices[number, :, : len(stream.stage_sizes)].copy()
            for number, stream in enumerate(self.streams)
        ]
        return PayloadSymbols(side_info, indices, buffer.enhancement_class)
