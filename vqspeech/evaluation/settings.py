"""The settings that a report evaluates: codebooks at given bit rates, and baseline modes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Float32, Int32
from vqspeech.codebook import Codebook, CodebookSource, resolve_codebook
from vqspeech.codec import EncoderOptions, decode, encode, read_segments
from vqspeech.core.limits import DEFAULT_BITRATE
from vqspeech.errors import VQSpeechError
from vqspeech.evaluation import baselines
from vqspeech.evaluation.metrics import (
    BITRATE_COMPONENTS,
    NARROWBAND_RATE,
    Row,
    select_scoring_rate,
)

MAX_SETTINGS = 100
BASELINE_CODECS = ("codec2", "opus")


class SegmentIndices(NamedTuple):
    """A segment's start and length in samples, and its envelope indices: (blocks, stages)."""

    start: int
    length: int
    indices: Int32


@dataclass(frozen=True)
class CodecOutput:
    """Decoded `samples` and their coded size in `bits`. Baselines leave the other fields empty."""

    samples: Float32
    bits: float
    bits_by_component: dict[str, float] | None = None
    segments: Sequence[SegmentIndices] = ()


@dataclass(frozen=True)
class CodebookSetting:
    """A codebook at one `bitrate`, which is None for a fixed-rate codebook.

    `denoise` is off by default, because the noisy input is the reference for scoring.
    """

    name: str
    bitrate: int | None
    codebook: Codebook
    denoise: bool = False

    @property
    def label(self) -> str:
        return self.name if self.bitrate is None else f"{self.name} {self.bitrate}"

    @property
    def sample_rate(self) -> int:
        return self.codebook.config.sample_rate

    def round_trip(self, samples: Float32) -> CodecOutput:
        """Encode `samples` as a complete file, and decode it.

        This uses one thread, because a report already processes its recordings in parallel.
        """
        codebook, config = self.codebook, self.codebook.config
        options = EncoderOptions(
            bitrate=self.bitrate, codebook=codebook, denoise=self.denoise, threads=1
        )
        data = encode(samples, self.sample_rate, **options)
        decoded, _ = decode(data, codebook=codebook, threads=1)
        bits = dict.fromkeys(BITRATE_COMPONENTS, 0.0)
        segment_indices = []
        for segment in read_segments(data, codebook)[1]:
            block_count = config.count_blocks(segment.sample_count)
            contents = codebook.payload_model.read_contents(segment.payload, block_count)
            bits["envelope"] += contents.envelope_bits
            bits["detail"] += contents.enhancement_bits
            bits["waveform"] += contents.waveform_bits
            bits["pitch"] += contents.pitch_bits
            bits["level"] += contents.side_info_bits
            start = segment.start_block * config.block_samples
            segment_indices.append(
                SegmentIndices(start, segment.sample_count, contents.envelope_indices)
            )
        bits["overhead"] = 8 * len(data) - sum(bits.values())
        return CodecOutput(decoded, 8 * len(data), bits, segment_indices)


@dataclass(frozen=True)
class Codec2Setting:
    """Codec 2 in one `mode`."""

    mode: baselines.Codec2Mode
    name = "Codec 2"
    sample_rate = baselines.CODEC2_SAMPLE_RATE

    @property
    def bitrate(self) -> int:
        return self.mode.bitrate

    @property
    def label(self) -> str:
        return f"{self.name} {self.mode.name}"

    def round_trip(self, samples: Float32) -> CodecOutput:
        bits = self.bitrate * len(samples) / self.sample_rate
        return CodecOutput(baselines.round_trip_codec2(samples, self.mode), bits)


@dataclass(frozen=True)
class OpusSetting:
    """Opus at one requested `bitrate`."""

    bitrate: int
    sample_rate: int
    name = "Opus"

    @property
    def label(self) -> str:
        return f"{self.name} {self.bitrate}"

    def round_trip(self, samples: Float32) -> CodecOutput:
        return CodecOutput(*baselines.round_trip_opus(samples, self.sample_rate, self.bitrate))


Setting = CodebookSetting | Codec2Setting | OpusSetting


def get_setting_fields(setting: Setting) -> Row:
    """Return the row fields that identify `setting`."""
    return {"setting": setting.label, "codebook": setting.name, "bitrate": setting.bitrate}


def get_coded_sample_rate(setting: Setting) -> int:
    """Return the sample rate at which `setting` codes internally: twice its audio bandwidth."""
    if isinstance(setting, OpusSetting) and setting.bitrate < baselines.OPUS_MIN_WIDEBAND_BITRATE:
        return NARROWBAND_RATE
    return setting.sample_rate


def load_named_codebooks(
    sources: Sequence[CodebookSource], source_rate: int
) -> dict[str, Codebook]:
    """Return the codebooks keyed by display name, or the default one if `sources` is empty."""
    return {
        _get_codebook_name(source): resolve_codebook(source, source_rate)
        for source in sources or [None]
    }


def build_codebook_settings(
    codebooks: Mapping[str, Codebook], bitrates: Iterable[int]
) -> list[CodebookSetting]:
    """Return a setting for each codebook at each distinct bit rate, in the order given."""
    rates = list(dict.fromkeys(bitrates)) or [DEFAULT_BITRATE]
    settings = [
        CodebookSetting(name, bitrate, codebook)
        for name, codebook in codebooks.items()
        for bitrate in ([None] if codebook.config.fixed_rate else rates)
    ]
    if len(settings) > MAX_SETTINGS:
        raise VQSpeechError(
            f"{len(settings)} combinations of codebook and bit rate are too many for one report: "
            f"request at most {MAX_SETTINGS}"
        )
    for setting in settings:
        # An invalid bit rate raises here, instead of failing once for each file.
        setting.round_trip(np.zeros(setting.sample_rate, np.float32))
    return settings


def build_baseline_settings(against: Iterable[str], source_rate: int) -> list[Setting]:
    """Return a setting for each mode of each baseline codec named in `against`."""
    settings: list[Setting] = []
    for codec in dict.fromkeys(against):
        if codec == "codec2":
            settings += map(Codec2Setting, baselines.detect_codec2_modes())
        elif codec == "opus":
            settings += (
                OpusSetting(rate, select_scoring_rate([source_rate]))
                for rate in baselines.OPUS_BITRATES
            )
        else:
            raise VQSpeechError(
                f"cannot run against {codec!r}: choose {' or '.join(BASELINE_CODECS)}"
            )
    return settings


def _get_codebook_name(source: CodebookSource) -> str:
    if isinstance(source, Codebook):
        return source.identity.hex()[:8]
    return "default" if source is None else os.fspath(source)
