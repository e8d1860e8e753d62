"""The config keys, grouped by the component that uses them.

Field names are stored in codebook files, and those of `ModelConfig` are hashed into a codebook's
identity. A newly added key needs a default that reproduces the behavior of older codebooks.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from vqspeech.errors import VQSpeechError
from vqspeech.mce.distortion_names import ITAKURA_SAITO, check_distortion
from vqspeech.utils.validation import check_integer, check_number

MAX_CODEBOOK_SIZE, MAX_STAGES = 4096, 16
FRONT_END_KEYS = (
    *("sample_rate", "frame_ms", "window_ms", "preemphasis", "bands", "warp"),
    *("floor_db", "power", "order", "block_frames"),
)
_SEGMENT_SECONDS = 10.0
# With fewer hidden units the predictor cannot damp the error in every band, and it diverges.
_PREDICTOR_UNITS_PER_BAND = 4
_ENHANCEMENT_BAND_MULTIPLE, _CORRECTOR_CHANNEL_MULTIPLE = 16, 4


def _create_range_field(minimum: float, maximum: float, default: Any = dataclasses.MISSING) -> Any:
    """Return a dataclass field whose valid range is `minimum` to `maximum`, inclusive."""
    return field(default=default, metadata={"range": (minimum, maximum)})


# Only `Config` is instantiated, so its three base classes need no generated methods.
@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class ModelConfig:
    """The keys that determine how a payload is decoded. Sender and receiver must agree on all."""

    sample_rate: int = _create_range_field(8000, 48000)
    frame_ms: float = _create_range_field(5, 40)
    preemphasis: float = _create_range_field(0, 0.99)
    bands: int = _create_range_field(0, 96)
    warp: float = _create_range_field(0, 0.8)
    floor_db: float = _create_range_field(20, 80)
    power: float = _create_range_field(0.1, 1)
    order: int = _create_range_field(1, 48)
    fixed_rate: bool
    block_frames: int = _create_range_field(1, 8)
    gain_weight: float = _create_range_field(0.1, 1)
    tilt_weight: float = _create_range_field(0.1, 1)
    prior_width: int = _create_range_field(16, 1024)
    context_rank: int = _create_range_field(2, 47)
    detail_bands: int = _create_range_field(0, 96, default=0)
    unvoiced_runs: bool = False
    companding: float = _create_range_field(0, 0.45, default=0.0)
    compact_detail: bool = False
    detail_companding: float = _create_range_field(0, 0.45, default=0.0)
    waveform_layer: bool = False
    prediction: bool = True
    realtime: bool = False

    @property
    def frame_samples(self) -> int:
        return round(self.sample_rate * self.frame_ms / 1000)

    @property
    def block_samples(self) -> int:
        return self.frame_samples * self.block_frames

    @property
    def frame_seconds(self) -> float:
        return self.frame_samples / self.sample_rate

    @property
    def block_seconds(self) -> float:
        return self.block_samples / self.sample_rate

    @property
    def segment_blocks(self) -> int:
        """The default number of blocks in a segment, which is analyzed as one unit."""
        return round(_SEGMENT_SECONDS / self.block_seconds)

    def count_blocks(self, sample_count: int) -> int:
        """Return the number of blocks that code `sample_count` samples. The last may be partial."""
        return -(-sample_count // self.block_samples)


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class EncoderConfig:
    """The keys of the encoder's analysis. They may differ between encoders of one codebook."""

    window_ms: float = _create_range_field(0, 60)
    gate_db: float = _create_range_field(5, 100)
    distortion: str = ITAKURA_SAITO
    detail_min_bitrate: int = _create_range_field(0, 2400, default=0)


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class TrainingConfig:
    """The keys that control codebook training, including the components only the decoder uses."""

    size: int = _create_range_field(0, MAX_CODEBOOK_SIZE)
    stages: int = _create_range_field(1, MAX_STAGES)
    refiner_width: int = _create_range_field(16, 2048)
    sharpen: float = _create_range_field(1, 2)
    rounds: int = _create_range_field(1, 1000)
    augment: bool
    phase_scatter: float = _create_range_field(0, 1, default=1.0)
    phase_restarts: bool = False
    voicing_gain: float = _create_range_field(0.5, 2, default=1.0)
    floor_removed: float = _create_range_field(0, 2, default=1.3)
    valleys: float = _create_range_field(0, 4, default=0.0)
    floor_attenuation: float = _create_range_field(0, 2, default=1.0)
    expansion: float = _create_range_field(0, 0.5, default=0.0)
    keep_voiced_power: bool = False
    detail_stages: int = _create_range_field(1, MAX_STAGES, default=MAX_STAGES)
    detail_rounds: int = _create_range_field(1, 1000, default=4)
    corrector_width: int = _create_range_field(0, 1024, default=0)
    corrector_channels: int = _create_range_field(0, 64, default=0)
    corrector_steps: int = _create_range_field(0, 10**7, default=10_000)
    waveform_rounds: int = _create_range_field(0, 1000, default=0)
    networks_from: str = ""


@dataclass(frozen=True, kw_only=True)
class Config(TrainingConfig, EncoderConfig, ModelConfig):
    """All settings of a codebook. Create one with `load_config`."""

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            object.__setattr__(
                self, setting.name, _check_setting(setting, getattr(self, setting.name))
            )
        for is_violated, message in [
            (0 < self.window_ms < self.frame_ms, "window_ms must be 0, or at least frame_ms"),
            (0 < self.bands <= max(self.order, 7), "bands must be 0, or above both order and 7"),
            (not self.bands and self.warp, "warp needs bands: set bands, or warp = 0"),
            *(
                self._list_fixed_rate_constraints()
                if self.fixed_rate
                else self._list_variable_rate_constraints()
            ),
        ]:
            if is_violated:
                raise VQSpeechError(message)

    def _list_fixed_rate_constraints(self) -> list[tuple[bool, str]]:
        return [
            (self.block_frames > 1, "fixed_rate needs block_frames = 1"),
            (not self.prediction, "prediction = false needs fixed_rate = false"),
            (self.realtime, "realtime needs fixed_rate = false"),
        ]

    def _list_variable_rate_constraints(self) -> list[tuple[bool, str]]:
        return [
            (self.realtime and not self.prediction, "realtime needs prediction = true"),
            (not self.bands, "bands = 0 needs fixed_rate = true"),
            (
                self.distortion != ITAKURA_SAITO,
                "any distortion but itakura-saito needs a fixed rate, as in the classic config",
            ),
            (
                self.detail_bands % _ENHANCEMENT_BAND_MULTIPLE > 0,
                "detail_bands must be a multiple of 16",
            ),
            (self.corrector_width > 0 == self.detail_bands, "corrector_width needs detail_bands"),
            (self.corrector_width > 0 < self.preemphasis, "corrector_width needs preemphasis = 0"),
            (
                self.corrector_channels % _CORRECTOR_CHANNEL_MULTIPLE > 0,
                "corrector_channels must be a multiple of 4",
            ),
            (
                self.corrector_channels > 0 and self.realtime,
                "corrector_channels must be 0 with realtime = true, which has no second pass",
            ),
            (self.realtime and not self.prediction, "realtime needs prediction = true"),
            (self.compact_detail and not self.prediction, "compact_detail needs prediction = true"),
            (self.power > 0.5, "power must be at most 0.5 unless fixed_rate = true"),
            (
                self.prior_width < _PREDICTOR_UNITS_PER_BAND * self.bands,
                f"prior_width must be at least {_PREDICTOR_UNITS_PER_BAND} × bands",
            ),
        ]

    def drop_enhancement_layer(self) -> "Config":
        """Return a copy with no enhancement layer, and no post-filter network, which needs it."""
        return dataclasses.replace(self, detail_bands=0, corrector_width=0)

    def has_same_front_end(self, other: "Config") -> bool:
        """Return whether this config and `other` produce the same features."""
        return all(getattr(self, key) == getattr(other, key) for key in FRONT_END_KEYS)


def _check_setting(setting: dataclasses.Field[Any], value: Any) -> Any:
    if setting.name == "distortion":
        return check_distortion(value)
    if setting.type is str:
        if not isinstance(value, str):
            raise VQSpeechError(f"{setting.name} must be a string, not {value!r}")
        return value
    if setting.type is bool:
        if not isinstance(value, bool):
            raise VQSpeechError(f"{setting.name} must be true or false, not {value!r}")
        return value
    check_value = check_integer if setting.type is int else check_number
    return check_value(setting.name, value, *setting.metadata["range"])
