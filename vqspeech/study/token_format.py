"""The mapping between a payload model's symbols and the fields of `Tokens`.

`get_token_format` is the package's one dispatch on fixed versus variable rate.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from vqspeech.arrays import Array, Int32
from vqspeech.codebook import Codebook, CodebookSource, resolve_codebook
from vqspeech.config import Config
from vqspeech.dsp.filters import LOW_CUT_COUNT
from vqspeech.dsp.parameters import DecodedParameters
from vqspeech.dsp.scales import LEVEL_COUNT
from vqspeech.errors import VQSpeechError
from vqspeech.payload.fixed_rate import FixedRateModel, FixedRateSymbols
from vqspeech.payload.fixed_rate_coding import MAX_GAIN_INDEX, PITCH_INDEX_COUNT
from vqspeech.payload.side_info import RATE_CLASS_COUNT, SideInfo, count_voicing_modes
from vqspeech.payload.transform import get_max_log_spectrum
from vqspeech.payload.variable_rate import VariableRateModel

SIDE_INFO_FIELDS = ("starts", "levels", "marks", "low_cuts")
# The first four are in the order of a variable-rate payload.
STREAM_FIELDS = ("envelope", "pitch", "low_detail", "high_detail", "gain")
# The bundled codebook without prediction.
TOKEN_CODEBOOK = "tokens-1"


class TokenFormat(Protocol):
    """The operations on tokens that differ between fixed and variable rate."""

    # This is true if a block may omit stages, which then have the index −1.
    has_optional_stages: ClassVar[bool]

    def get_alphabet_sizes(self) -> dict[str, list[int]]:
        """Return the alphabet size of each stage, for the fields that the payload codes."""

    def read_fields(self, payload: bytes, block_count: int) -> dict[str, Any]:
        """Return the symbols of `payload`, keyed by field name."""

    def reconstruct_parameters(self, fields: Mapping[str, Int32]) -> DecodedParameters:
        """Decode one segment from valid `fields`, in which every stream has at least one column."""

    def group_frames(self, frames: DecodedParameters) -> DecodedParameters:
        """Convert unquantized `frames`, one per row, to the blocks that the decoder expects."""

    def compute_saved_bits(self, envelope: Array) -> float:
        """Return the bits that entropy coding of `envelope` [blocks, stages] saves over uniform."""


def get_token_format(codebook: Codebook) -> TokenFormat:
    model = codebook.payload_model
    if isinstance(model, FixedRateModel):
        return _FixedRateFormat(model)
    assert isinstance(model, VariableRateModel)
    return _VariableRateFormat(model, codebook.config)


def get_alphabet_sizes_by_field(codebook: Codebook) -> dict[str, list[int]]:
    """Return the alphabet size of each stage of every field of `Tokens`, in column order."""
    sizes = {"starts": [2], "levels": [LEVEL_COUNT], "marks": [1], "low_cuts": [1]}
    sizes |= {name: [] for name in STREAM_FIELDS}
    return sizes | get_token_format(codebook).get_alphabet_sizes()


def resolve_token_codebook(source: CodebookSource) -> Codebook:
    """Return the codebook for `source`, which is `TOKEN_CODEBOOK` if it is None."""
    return resolve_codebook(TOKEN_CODEBOOK if source is None else source)


def get_code_fields(codebook: Codebook) -> list[str]:
    """Return the field of `Tokens` that each row of a `codes` array is the next stage of.

    Each row refines the rows before it, so a smaller depth is a prefix of a larger one.
    """
    if codebook.config.prediction:
        raise VQSpeechError(
            "codes need a codebook that was trained with prediction = false, such as "
            f"{TOKEN_CODEBOOK}"
        )
    counts = {name: len(sizes) for name, sizes in get_alphabet_sizes_by_field(codebook).items()}
    enhancement = ["low_detail", "high_detail"] * min(counts["low_detail"], counts["high_detail"])
    return ["envelope", "pitch", *["envelope"] * (counts["envelope"] - 1), *enhancement]


def pad_to_one_stage(indices: Int32) -> Int32:
    """Return `indices` as contiguous int32 with a first column, which kernels read unchecked."""
    if not indices.shape[1]:
        return np.full((len(indices), 1), -1, np.int32)
    return np.require(indices, np.int32, ["C", "W"])


@dataclass(frozen=True)
class _FixedRateFormat:
    model: FixedRateModel
    has_optional_stages: ClassVar[bool] = False

    def get_alphabet_sizes(self) -> dict[str, list[int]]:
        return {
            "envelope": [len(self.model.codewords)],
            "pitch": [PITCH_INDEX_COUNT],
            "gain": [MAX_GAIN_INDEX + 1],
        }

    def read_fields(self, payload: bytes, block_count: int) -> dict[str, Any]:
        levels, envelope, gain, pitch = self.model.read_symbols(payload, block_count)
        return {
            "levels": levels,
            "envelope": envelope[:, None],
            "pitch": pitch[:, None],
            "gain": gain[:, None],
        }

    def reconstruct_parameters(self, fields: Mapping[str, Int32]) -> DecodedParameters:
        envelope, gain, pitch = (fields[name][:, 0] for name in ("envelope", "gain", "pitch"))
        symbols = FixedRateSymbols(fields["levels"] * (gain > 0), envelope, gain, pitch)
        return self.model.reconstruct_parameters(symbols)

    def group_frames(self, frames: DecodedParameters) -> DecodedParameters:
        return frames

    def compute_saved_bits(self, envelope: Array) -> float:
        return 0.0


@dataclass(frozen=True)
class _VariableRateFormat:
    model: VariableRateModel
    config: Config
    has_optional_stages: ClassVar[bool] = True

    def get_alphabet_sizes(self) -> dict[str, list[int]]:
        model = self.model
        streams = (
            model.envelope,
            model.pitch,
            *(model.enhancement.streams if model.enhancement else ()),
        )
        sizes = {"marks": [count_voicing_modes(self.config)], "low_cuts": [LOW_CUT_COUNT]}
        for name, stream in zip(STREAM_FIELDS, streams, strict=False):
            sizes[name] = stream.stage_sizes.tolist()
        return sizes

    def read_fields(self, payload: bytes, block_count: int) -> dict[str, Any]:
        contents = self.model.read_contents(payload, block_count)
        indices = contents.envelope_indices, contents.pitch_indices, *contents.enhancement_indices
        return {
            "levels": contents.levels,
            "marks": contents.voicing_modes,
            "low_cuts": contents.low_shelf,
            **dict(zip(STREAM_FIELDS, indices, strict=False)),
        }

    def reconstruct_parameters(self, fields: Mapping[str, Int32]) -> DecodedParameters:
        side_info = SideInfo(fields["levels"], fields["marks"], low_shelf=0, rate_class=0)
        blocks = self.model.reconstruct_base_layer(side_info, fields["envelope"], fields["pitch"])
        blocks = replace(blocks, low_cuts=fields["low_cuts"])
        if self.model.enhancement is None:
            return blocks
        indices = [fields["low_detail"], fields["high_detail"]]
        return self.model.add_band_spectra(blocks, indices)

    def group_frames(self, frames: DecodedParameters) -> DecodedParameters:
        """Return complete blocks, marked as having transmitted every base-layer stage."""
        model, block_frames = self.model, self.config.block_frames
        frames = frames.pad_to_multiple(block_frames)
        block_count = len(frames) // block_frames
        is_voiced = frames.voicing_modes.reshape(block_count, -1).any(axis=1)
        envelope_stages = np.full(block_count, len(model.stages))
        pitch_stages = is_voiced * len(model.pitch.stage_sizes)
        max_log_spectrum = np.float32(get_max_log_spectrum(self.config))
        blocks = DecodedParameters(
            np.minimum(frames.log_spectra, max_log_spectrum).reshape(block_count, -1),
            frames.log_pitch.reshape(block_count, -1),
            frames.levels[::block_frames],
            frames.low_cuts[::block_frames],
            np.column_stack([envelope_stages, pitch_stages]).astype(np.int32),
            np.zeros(block_count, np.int32),
        )
        return model.add_band_spectra(blocks)

    def compute_saved_bits(self, envelope: Array) -> float:
        """Return the saving in bits, or −inf if `envelope` is not valid for the model."""
        sizes, is_sent = self.model.envelope.stage_sizes, envelope >= 0
        block_count, stage_count = envelope.shape
        if (envelope >= sizes[:stage_count]).any() or (is_sent[:, 1:] > is_sent[:, :-1]).any():
            return -np.inf
        indices = np.full((block_count, len(sizes)), -1, np.int32)
        indices[:, :stage_count][is_sent] = envelope[is_sent]
        rate_classes = np.full((block_count, 1), RATE_CLASS_COUNT // 2, np.int32)
        bits = self.model.envelope.compute_code_lengths(rate_classes, indices)
        uniform_bits = (is_sent * np.log2(sizes[:stage_count])).sum()
        return float(uniform_bits - bits[:, 1::2].sum())
