"""`Tokens`, the symbols of coded speech as integer arrays, and their validation."""

import warnings
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Int32, Int64
from vqspeech.codebook import BUNDLED_CODEBOOKS, Codebook, CodebookSource
from vqspeech.codec.arguments import get_candidate_codebooks
from vqspeech.container.segment import Segment
from vqspeech.dsp.parameters import RowArrays
from vqspeech.errors import VQSpeechError
from vqspeech.payload.entropy_model import TOKEN_STAGE_COUNT
from vqspeech.quantization.memoryless import NOMINAL_LEVEL
from vqspeech.study.token_format import (
    SIDE_INFO_FIELDS,
    STREAM_FIELDS,
    get_alphabet_sizes_by_field,
    get_code_fields,
    get_token_format,
    resolve_token_codebook,
)

_ARRAY_FIELDS = SIDE_INFO_FIELDS + STREAM_FIELDS
_RAGGED_STAGES_HINT = "fill the stages that are not sent with −1"

# This many blocks identify a codebook, at a cost that does not grow with the array.
_MAX_EVIDENCE_BLOCKS = 250
# This log-likelihood ratio identifies a codebook. Speech gives about 4 bits per block.
_MIN_EVIDENCE_BITS = 30
# Speech at a fixed depth can cost slightly more than uniform indices; random symbols cost far more.
_MIN_SAVED_BITS_PER_BLOCK = -0.25
# An array that repeats a few codewords is likely under any entropy model, so it is no evidence.
_MIN_DISTINCT_CODEWORDS = 12


@dataclass(frozen=True, eq=False)
class Tokens(RowArrays):
    """The symbols of coded speech, with a row for each block.

    The first four arrays are side information of shape [blocks]. The others are parameter streams
    of shape [blocks, stages], with −1 from the first stage that is not transmitted. A stream that
    the codebook lacks has no columns.

    Attributes:
        starts: 1 where a segment starts, which resets the prediction between blocks. At a fixed
            depth, every block of a codebook without prediction has a 1.
        levels: the speech level, in steps of 3 dB from −120 dB. Level 0 is silence.
        marks: the voicing mode: 1 sustained or extreme voice, 2 whisper, 3 comfort noise, or 0.
        low_cuts: the index of the low-shelf filter that models the channel, or 0 for none.
        codebook: the codebook's identity, in hexadecimal.
        padding: the number of samples by which the last block extends past the recording.
    """

    starts: Int32
    levels: Int32
    marks: Int32
    low_cuts: Int32
    envelope: Int32
    pitch: Int32
    low_detail: Int32
    high_detail: Int32
    gain: Int32
    codebook: str
    padding: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).copy().items():
            if name in _ARRAY_FIELDS:
                object.__setattr__(self, name, check_integer_array(name, value))
            elif isinstance(value, np.ndarray):
                # `np.load` returns scalars as 0-dimensional arrays.
                object.__setattr__(self, name, value.tolist())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokens) and all(
            np.array_equal(getattr(self, field.name), getattr(other, field.name))
            for field in fields(self)
        )

    def __getitem__(self, rows: slice | Array) -> Self:
        indices = np.arange(len(self))[rows]
        if indices.ndim != 1:
            raise TypeError("index tokens by a slice or a list of blocks, as in tokens[5:6]")
        includes_end = len(indices) and indices[-1] == len(self) - 1
        return replace(super().__getitem__(rows), padding=self.padding if includes_end else 0)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Concatenate `parts`, each of which must begin at the start of a segment."""
        if len({(part.codebook, *part._get_stage_counts()) for part in parts}) != 1:
            raise VQSpeechError("only tokens of one codebook and one depth can be joined")
        for part in parts:
            check_segment_start(part)
        return replace(super().join(parts), padding=parts[-1].padding)

    @classmethod
    def from_codes(cls, codes: ArrayLike, codebook: CodebookSource = None) -> "Tokens":
        """Return the tokens in `codes` [codebooks, frames], at the nominal level.

        `codebook` has no prediction, and is tokens-1 by default. `codes` may be any crop in time,
        and any prefix of the rows.
        """
        resolved = resolve_token_codebook(codebook)
        names = get_code_fields(resolved)
        rows = check_integer_array("codes", codes, "every row needs the same number of frames")
        if rows.ndim != 2 or not 1 <= len(rows) <= len(names):
            raise VQSpeechError(
                f"codes must have the shape (codebooks, frames), with 1 to {len(names)} codebooks, "
                f"not {rows.shape}"
            )
        names, sizes = names[: len(rows)], get_alphabet_sizes_by_field(resolved)
        for index, name in enumerate(names):
            _check_code_range(rows, index, sizes[name][names[:index].count(name)])
        streams = {name: rows[np.equal(names, name)].T for name in set(names)}
        return create_segment_tokens(resolved, levels=NOMINAL_LEVEL, starts=1, **streams)

    def to_codes(self, codebook: CodebookSource = None) -> Int64:
        """Return the indices as [codebooks, frames], without the level.

        The tokens must come from a codebook without prediction, at a `depth` that is one number.
        """
        stage_counts = self._get_stage_counts()
        names = get_code_fields(find_token_codebook(self, codebook))[: sum(stage_counts)]
        is_prefix = stage_counts == [names.count(name) for name in STREAM_FIELDS]
        if not (is_prefix and self.starts.all()):
            raise VQSpeechError("codes need a fixed depth: tokenize with one number as `depth=`")
        stages = {name: iter(getattr(self, name).T) for name in names}
        return np.array([next(stages[name]) for name in names], np.int64)

    @property
    def columns(self) -> list[str]:
        """The column names of `to_array`: the side information, then each stream's stages."""
        streams = zip(STREAM_FIELDS, self._get_stage_counts(), strict=True)
        stage_names = [f"{name}_{stage}" for name, count in streams for stage in range(count)]
        return [*SIDE_INFO_FIELDS, *stage_names]

    def vocabulary(self, codebook: CodebookSource = None) -> list[int]:
        """Return the alphabet size of each column of `to_array`. Symbols start at 0."""
        sizes = get_alphabet_sizes_by_field(find_token_codebook(self, codebook))
        column_counts = [1] * len(SIDE_INFO_FIELDS) + self._get_stage_counts()
        return [
            size
            for name, count in zip(sizes, column_counts, strict=True)
            for size in sizes[name][:count]
        ]

    def to_array(self) -> Int32:
        """Return all symbols as one array [blocks, columns]."""
        return np.column_stack([getattr(self, name) for name in _ARRAY_FIELDS])

    def with_array(self, array: ArrayLike) -> Self:
        """Return the tokens in `array` [blocks, columns], which has this codebook and depth.

        `array` may have any length. A crop of these tokens that begins within a segment stays
        marked as such, like a slice; in any other array the first block starts a segment. An array
        that is recognized as another bundled codebook's raises `VQSpeechError`.
        """
        symbols = check_integer_array("the array", array)
        if symbols.ndim != 2 or symbols.shape[1] != len(self.columns):
            raise VQSpeechError(
                f"the array must be blocks × {len(self.columns)}, as `to_array` returns it, "
                f"not of shape {symbols.shape}"
            )
        side_info, indices = np.split(symbols, [len(SIDE_INFO_FIELDS)], axis=1)
        streams = np.split(indices, np.cumsum(self._get_stage_counts())[:-1], axis=1)
        arrays: dict[str, Any] = dict(zip(_ARRAY_FIELDS, [*side_info.T, *streams], strict=True))
        if other := _detect_other_codebook(arrays["envelope"], self.codebook):
            raise VQSpeechError(
                f"the array holds tokens of another codebook, one for {other.config.sample_rate} "
                "Hz: call `with_array` on tokens made with the array's own codebook and sample rate"
            )
        if len(symbols) and not symbols[0, 0]:
            is_predictive = _is_predictive(self)
            if not (is_predictive and _is_crop(symbols, self.to_array())):
                arrays["starts"] = np.where(np.arange(len(symbols)), arrays["starts"], 1)
                if is_predictive:
                    warnings.warn(
                        "array[0, 0] (`starts`) is 0, and is taken as 1: if the array was cropped "
                        "within a segment, the rest of that segment decodes with a wrong spectrum",
                        stacklevel=2,
                    )
        return replace(self, **arrays, padding=self.padding if len(symbols) == len(self) else 0)

    def _get_stage_counts(self) -> list[int]:
        return [getattr(self, name).shape[-1] for name in STREAM_FIELDS]


def create_segment_tokens(codebook: Codebook, envelope: Int32, **symbols: Any) -> Tokens:
    """Return the tokens of one segment, from `envelope` [blocks, stages] and other fields.

    Side information may be a scalar. It defaults to 0, except that the first block starts a
    segment. An omitted stream has no columns.
    """
    block_count = len(envelope)
    symbols = {"envelope": envelope, "starts": np.arange(block_count) == 0} | symbols
    arrays = {name: np.full(block_count, symbols.get(name, 0)) for name in SIDE_INFO_FIELDS}
    arrays |= {name: symbols.get(name, np.zeros((block_count, 0))) for name in STREAM_FIELDS}
    int32_arrays: dict[str, Any] = {name: array.astype(np.int32) for name, array in arrays.items()}
    return Tokens(**int32_arrays, codebook=codebook.identity.hex())


def read_segment_tokens(codebook: Codebook, segment: Segment) -> Tokens:
    """Return the tokens in the payload of `segment`. An empty segment gives one block."""
    block_count = max(codebook.config.count_blocks(segment.sample_count), 1)
    symbols = get_token_format(codebook).read_fields(segment.payload, block_count)
    return create_segment_tokens(codebook, **symbols)


def find_token_codebook(tokens: Tokens, source: CodebookSource) -> Codebook:
    """Return the codebook that made `tokens`: `source`, or a bundled one if that is None."""
    for candidate in get_candidate_codebooks(source):
        if candidate.identity.hex() == tokens.codebook:
            return candidate
    raise VQSpeechError(
        f"the tokens were made with another codebook (its identity is {tokens.codebook!r}): "
        "pass that one as `codebook=`"
    )


def check_segment_start(tokens: Tokens) -> None:
    """Raise if predictive `tokens` begin within a segment, whose spectra would then be wrong."""
    if _is_predictive(tokens) and len(tokens) and not tokens.starts[0]:
        raise VQSpeechError(
            "the tokens begin within a segment, and need the blocks before them: "
            "slice where `starts` is 1, or slice the samples instead"
        )


def check_symbols(tokens: Tokens, codebook: Codebook) -> None:
    """Raise unless the shapes and values of `tokens` fit `codebook`. Kernels check no bounds."""
    block_count = tokens.starts.size
    has_optional_stages = get_token_format(codebook).has_optional_stages
    for name, sizes in get_alphabet_sizes_by_field(codebook).items():
        symbols = getattr(tokens, name)
        is_optional = has_optional_stages and name in STREAM_FIELDS
        shapes: list[tuple[int, ...]] = [(block_count,)]
        if name in STREAM_FIELDS:
            stage_counts = range(0 if is_optional else len(sizes), len(sizes) + 1)
            shapes = [(block_count, stage_count) for stage_count in stage_counts]
        if symbols.shape not in shapes:
            raise VQSpeechError(
                f"tokens.{name} has shape {symbols.shape}; with this codebook and {block_count} "
                f"blocks it must be {shapes[-1]}{', or have fewer stages' * (len(shapes) > 1)}"
            )
        if symbols.size:
            _check_symbol_range(name, symbols, sizes, -1 if is_optional else 0)


def _check_symbol_range(name: str, symbols: Array, sizes: list[int], min_symbol: int) -> None:
    stages = symbols.reshape(len(symbols), -1)
    is_out_of_range = (stages < min_symbol) | (stages >= np.array(sizes[: stages.shape[1]]))
    if is_out_of_range.any():
        block, stage = np.argwhere(is_out_of_range)[0]
        index = f"{block}, {stage}" if symbols.ndim > 1 else block
        raise VQSpeechError(
            f"tokens.{name}[{index}] is {stages[block, stage]}, which is out of range: "
            f"it must be from {min_symbol} to {sizes[stage] - 1}"
        )
    if (is_gap := (stages[:, :-1] < 0) & (stages[:, 1:] >= 0)).any():
        block, stage = np.argwhere(is_gap)[0]
        raise VQSpeechError(
            f"tokens.{name}[{block}, {stage + 1}] follows a stage that is not sent: "
            "after a -1, the rest of a block must be -1"
        )


def _check_code_range(codes: Array, row: int, size: int) -> None:
    if len(frames := np.flatnonzero((codes[row] < 0) | (codes[row] >= size))):
        raise VQSpeechError(
            f"codes[{row}, {frames[0]}] is {codes[row, frames[0]]}, which is out of range: "
            f"it must be from 0 to {size - 1}"
        )


def check_integer_array(name: str, values: ArrayLike, hint: str = _RAGGED_STAGES_HINT) -> Array:
    """Return `values` as an array of integers. `hint` ends the error message if they are ragged."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise VQSpeechError(f"{name} is ragged: {hint}") from None
    if array.dtype.kind not in "iub":
        raise VQSpeechError(f"{name} must hold integers, not {array.dtype}")
    return array


def _is_predictive(tokens: Tokens) -> bool:
    """Return whether a segment's blocks depend on earlier ones, as they do at a variable rate."""
    # Only fixed-rate tokens have a `gain` stream.
    return not tokens.gain.size


def _is_crop(array: Array, source: Array) -> bool:
    """Return whether `array` starts with consecutive rows of `source`, both [blocks, columns]."""
    for index in np.flatnonzero((source == array[0]).all(axis=1)).tolist():
        row_count = min(len(array), len(source) - index, 2)
        if np.array_equal(source[index : index + row_count], array[:row_count]):
            return True
    return False


def _detect_other_codebook(envelope: Array, identity: str) -> Codebook | None:
    """Return the bundled codebook that made `envelope`, if it is not the one with `identity`.

    `envelope` is [blocks, stages]. This is a likelihood-ratio test between the entropy models of
    the bundled codebooks. It returns None for random symbols, and for an `identity` that is unknown
    or has no entropy model.
    """
    codebooks = {each.identity.hex(): each for each in BUNDLED_CODEBOOKS if each.config.prediction}
    envelope = envelope[:_MAX_EVIDENCE_BLOCKS, :TOKEN_STAGE_COUNT]
    if identity not in codebooks or len(np.unique(envelope[:, :1])) < _MIN_DISTINCT_CODEWORDS:
        return None
    expected_saving = get_token_format(codebooks.pop(identity)).compute_saved_bits(envelope)
    for codebook in codebooks.values():
        saving = get_token_format(codebook).compute_saved_bits(envelope)
        if (
            saving > _MIN_SAVED_BITS_PER_BLOCK * len(envelope)
            and saving - expected_saving > _MIN_EVIDENCE_BITS
        ):
            return codebook
    return None
