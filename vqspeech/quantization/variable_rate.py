"""The variable-rate quantizer: its streams, and the interface to their search for Python."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vqspeech.analysis.feature_buffer import convert_to_feature_buffer
from vqspeech.arrays import Array, Float32, Float64, Int32
from vqspeech.config import Config
from vqspeech.dsp.parameters import Features
from vqspeech.errors import VQSpeechError
from vqspeech.payload.coding import build_conditioning
from vqspeech.payload.enhancement import EnhancementModel
from vqspeech.payload.predictor import reconstruct_blocks
from vqspeech.payload.side_info import SideInfo
from vqspeech.payload.symbols import Stream
from vqspeech.payload.transform import inverse_transform_envelope
from vqspeech.payload.variable_rate import VariableRateModel
from vqspeech.quantization.enhancement import EnhancementQuantizer
from vqspeech.quantization.layers import MAX_ATTEMPTS, load_segment, quantize_layers
from vqspeech.quantization.segment import encode_features
from vqspeech.quantization.stream import QuantizedStream, StreamQuantizer
from vqspeech.quantization.tables import (
    QuantizerTables,
    QuantizerWorkspace,
    build_quantizer_tables,
    create_quantizer_workspace,
)
from vqspeech.quantization.targets import compute_itakura_saito, get_stage_contribution
from vqspeech.utils.fork_safety import cached_property
from vqspeech.utils.validation import check_number

# No codebook can use more bit/s than this, so it bounds the buffer for a payload.
_SATURATION_BITRATE = 1e6


class QuantizedSegment(NamedTuple):
    """A segment's payload, and the search result of each stream in it."""

    payload: bytes | None  # None if every attempt exceeded the budget
    side_info: SideInfo
    envelope: QuantizedStream
    pitch: QuantizedStream
    enhancement: Sequence[QuantizedStream] = ()


@dataclass(frozen=True, eq=False, repr=False)
class VariableRateQuantizer:
    """The `Quantizer` of a variable-rate codebook."""

    config: Config
    envelope: StreamQuantizer
    pitch: StreamQuantizer
    enhancement: EnhancementQuantizer | None = None

    @classmethod
    def from_model(
        cls, config: Config, model: VariableRateModel, rate_models: Sequence[Float32]
    ) -> Self:
        """Build the quantizer of `model`, given one of `rate_models` for each of its streams."""
        envelope, pitch, *streams = (
            StreamQuantizer(stream, rate_model)
            for stream, rate_model in zip(model.streams, rate_models, strict=True)
        )
        if model.enhancement is None:
            return cls(config, envelope, pitch)
        enhancement = EnhancementQuantizer(model.enhancement.predictor, tuple(streams))
        return cls(config, envelope, pitch, enhancement)

    @cached_property
    def model(self) -> VariableRateModel:
        enhancement = None
        if self.enhancement:
            streams = tuple(stream.model for stream in self.enhancement.streams)
            enhancement = EnhancementModel(self.config, self.enhancement.predictor, streams)
        return VariableRateModel(self.config, self.envelope.model, self.pitch.model, enhancement)

    @cached_property
    def tables(self) -> QuantizerTables:
        return build_quantizer_tables(self.config, [stream.tables for stream in self.streams])

    @cached_property
    def base_layer(self) -> "VariableRateQuantizer":
        """This quantizer without its enhancement layer."""
        config = self.config.drop_enhancement_layer()
        return VariableRateQuantizer(config, self.envelope, self.pitch)

    @property
    def streams(self) -> tuple[StreamQuantizer, ...]:
        """The quantizer of each of `model.streams`."""
        return self.envelope, self.pitch, *(self.enhancement.streams if self.enhancement else ())

    @property
    def rate_models(self) -> tuple[Float32, ...]:
        return tuple(stream.rate_model for stream in self.streams)

    @property
    def analysis_options(self) -> dict[str, bool]:
        return {"equalize": True, "stft_spectra": self.enhancement is not None}

    def encode(
        self,
        features: Features,
        max_bytes: int,
        quality: float | None = None,
        importance: Float32 | None = None,
    ) -> bytes | None:
        return encode_features(self, features, max_bytes, quality, importance)

    def quantize_segment(
        self, features: Features, max_bytes: int, max_attempts: int = MAX_ATTEMPTS
    ) -> QuantizedSegment:
        """Quantize one segment in `max_bytes`, and return the result of each stream's search."""
        count = len(features) // self.config.block_frames
        buffer, payload = convert_to_feature_buffer(features), np.empty(max_bytes, np.uint8)
        with self._acquire_workspace(count) as workspace:
            arguments, symbols = (self.tables, self.model.tables, workspace), workspace.symbols
            load_segment(*arguments, buffer, 0, len(features), np.empty(0, np.float32))
            size = quantize_layers(*arguments, buffer.stft_spectra, False, 0, max_attempts, payload)
            results = []
            for index, stream in enumerate(self.streams):
                if index < Stream.LOW_BAND or symbols.enhancement_class:
                    build_conditioning(self.model.tables, symbols, index)
                    arrays = symbols.conditioning[:count].copy(), symbols.indices[index, :count]
                    results.append(stream.read_result(workspace.streams[index], *arrays))
            levels, modes = symbols.levels[:count].copy(), symbols.voicing_modes[:count].copy()
            side_info = SideInfo(levels, modes, symbols.low_shelf, symbols.rate_class)
        envelope, pitch, *enhancement = results
        data = payload[:size].tobytes() if size <= max_bytes else None
        return QuantizedSegment(data, side_info, envelope, pitch, enhancement)

    @cached_property
    def _idle_workspaces(self) -> list[QuantizerWorkspace]:
        return []

    @contextmanager
    def _acquire_workspace(self, block_count: int) -> Iterator[QuantizerWorkspace]:
        """Yield a workspace for `block_count` blocks that no other thread uses, and keep it."""
        workspace = None
        with suppress(IndexError):
            workspace = self._idle_workspaces.pop()
        if workspace is None or len(workspace.symbols.levels) < block_count:
            capacity = max(block_count, self.config.segment_blocks)
            workspace = create_quantizer_workspace(self, capacity)
        yield workspace
        self._idle_workspaces.append(workspace)

    def quantize_envelope(self, features: Features, bitrate: float) -> Int32:
        if check_number("bitrate", bitrate) <= 0:
            raise VQSpeechError(f"bitrate must be a positive number of bit/s, not {bitrate}")
        indices = [np.zeros((0, len(self.model.stages)), np.int32)]
        bitrate = min(bitrate, _SATURATION_BITRATE)
        for segment in features.pad_to_multiple(self.config.block_frames).split_segments():
            max_bytes = int(len(segment) * self.config.frame_seconds * bitrate / 8)
            indices.append(self.base_layer.quantize_segment(segment, max_bytes).envelope.indices)
        return np.concatenate(indices)

    def compute_stage_distortions(self, features: Features, indices: Int32) -> Float64:
        """Return the total distortion of the prediction alone, then after each stage."""
        model, config = self.envelope.model, features.config
        values = reconstruct_blocks(model.predictor_tables, indices)
        targets = features.log_spectra.reshape(len(indices), config.block_frames, -1)
        is_active = features.active.reshape(len(indices), -1)

        def compute_distortions(blocks: Array) -> Array:
            decoded = inverse_transform_envelope(values[blocks], config)
            log_ratios = targets[blocks] - decoded.reshape(-1, *targets.shape[1:])
            return (compute_itakura_saito(log_ratios) * is_active[blocks]).sum(axis=1)

        distortions = compute_distortions(np.arange(len(indices))).astype(np.float64)
        totals = [distortions.sum()]
        for stage in reversed(range(len(model.stage_sizes))):
            if len(blocks := np.flatnonzero(indices[:, stage] >= 0)):
                values[blocks] -= get_stage_contribution(model, indices[blocks], stage)
                distortions[blocks] = compute_distortions(blocks)
            totals.append(distortions.sum())
        return np.array(totals[::-1])
