"""The `.vqb` file format, as specified in `docs/codebook-format.md`.

Version 1 has one header, followed by every table. Version 2 has a model section, which alone
determines the identity, and an auxiliary section. The rate models, the decoder's networks and the
history can therefore be replaced without invalidating coded speech. A released version never
changes.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass, fields
from typing import Any, NamedTuple

from vqspeech.arrays import Array, Float32
from vqspeech.codebook.serialization import (
    TableReader,
    describe_named_arrays,
    list_codeword_tables,
    list_network_tables,
    list_stream_tables,
    serialize_arrays,
)
from vqspeech.config import MAX_CODEBOOK_SIZE, MAX_STAGES, Config, ModelConfig, create_config
from vqspeech.dsp.bands import get_band_grid
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.nn import Network
from vqspeech.payload.enhancement import (
    EnhancementModel,
    build_enhancement_layouts,
    get_enhancement_predictor_widths,
)
from vqspeech.payload.fixed_rate import FixedRateModel
from vqspeech.payload.protocol import PayloadModel
from vqspeech.payload.variable_rate import VariableRateModel, build_base_layouts
from vqspeech.synthesis.enhancer import get_enhancer_widths
from vqspeech.synthesis.postfilter_network import PostfilterWeights, get_postfilter_widths
from vqspeech.waveform.model import WaveformModel, supports_waveform_layer

CODEBOOK_MAGIC = b"\x89VQB"
MAX_FILE_BYTES = 64 << 20
_MAX_HEADER_BYTES = 1 << 20
DIGEST_BYTES = 16
# The body of a file is the bytes between its version and its checksum.
_BODY = slice(len(CODEBOOK_MAGIC) + 1, -DIGEST_BYTES)
_V1_LENGTH_BYTES = 4
# The lengths of a section's header and of its tables.
_SECTION_LENGTHS = struct.Struct("<II")
_STREAM_PARTS = ("envelope", "pitch", "low_band", "high_band")


@dataclass(frozen=True)
class CurvePoint:
    """The mean Itakura–Saito distortion after one iteration of training."""

    step: str
    size: int
    iteration: int
    distortion: float
    held_out: float | None


class CodebookContents(NamedTuple):
    """The contents of a file of any version, in the order of `Codebook`'s fields."""

    config: Config
    payload_model: PayloadModel
    rate_models: tuple[Float32, ...] = ()
    parameter_enhancer: Network | None = None
    history: tuple[CurvePoint, ...] = ()
    postfilter_network: PostfilterWeights | None = None
    waveform_model: WaveformModel | None = None


class _Version(NamedTuple):
    parse_body: Callable[[memoryview], CodebookContents]
    # Returns the part of a file whose hash is the identity.
    get_identity_bytes: Callable[[memoryview], memoryview]


def get_format_version(data: bytes | memoryview) -> int:
    return int.from_bytes(data[len(CODEBOOK_MAGIC) : _BODY.start])


def compute_identity(data: bytes | memoryview) -> bytes:
    """Return the 16-byte identity of the valid `.vqb` file `data`."""
    version = VERSIONS[get_format_version(data)]
    return compute_digest(version.get_identity_bytes(memoryview(data)))


def serialize_codebook(contents: CodebookContents) -> bytes:
    """Return the `.vqb` file of `contents`, in the latest version."""
    data = CODEBOOK_MAGIC + bytes([max(VERSIONS)]) + _serialize_v2(contents)
    return data + compute_digest(data)


def list_tables(contents: CodebookContents) -> dict[str, Array]:
    """Return the stored tables in the order of version 2, by names that start with their part."""
    return _list_model_tables(contents) | _list_auxiliary_tables(contents)


def list_stage_sizes(model: PayloadModel) -> list[list[int]]:
    """Return the number of codewords in each stage of each stream."""
    if isinstance(model, VariableRateModel):
        return [stream.stage_sizes.tolist() for stream in model.streams]
    return [[len(model.stages[0])]]


def check_file(data: bytes) -> None:
    """Raise `VQSpeechError` unless `data` is an undamaged `.vqb` file that is not too new."""
    if not data.startswith(CODEBOOK_MAGIC):
        raise VQSpeechError("not a vqspeech codebook: pass a .vqb file made by training")
    if len(data) > MAX_FILE_BYTES:
        raise VQSpeechError(f"larger than any codebook, which has at most {MAX_FILE_BYTES} bytes")
    version = get_format_version(data)
    is_newer = version > max(VERSIONS)
    if compute_digest(memoryview(data)[:-DIGEST_BYTES]) != data[-DIGEST_BYTES:]:
        raise VQSpeechError(
            "the codebook is damaged, or of a newer format: copy it again, or upgrade vqspeech"
            if is_newer
            else "the codebook is damaged or truncated: copy it again"
        )
    if is_newer:
        raise VQSpeechError(f"the codebook is of a newer format ({version}): upgrade vqspeech")


def parse_contents(data: bytes | memoryview) -> CodebookContents:
    """Validate and return the contents of `data`, a file that passes `check_file`."""
    try:
        return VERSIONS[get_format_version(data)].parse_body(memoryview(data)[_BODY])
    except (
        VQSpeechError,
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as error:
        raise VQSpeechError(
            f"the codebook is malformed, or from a later release ({error}): "
            "upgrade vqspeech, or train it again"
        ) from None


def check_waveform_support(config: Config) -> None:
    """Raise `VQSpeechError` unless a codebook with `config` can have a waveform model."""
    if not (config.waveform_layer and supports_waveform_layer(config)):
        raise VQSpeechError(
            "a waveform layer needs waveform_layer = true, a variable rate, a sample_rate of 8000 "
            "or 16000, and blocks that last a multiple of 20 ms"
        )


def _parse_v1(body: memoryview) -> CodebookContents:
    header_bytes = int.from_bytes(body[:_V1_LENGTH_BYTES], "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ValueError(f"the header exceeds {_MAX_HEADER_BYTES} bytes")
    header_end = _V1_LENGTH_BYTES + header_bytes
    header = json.loads(bytes(body[_V1_LENGTH_BYTES:header_end]))
    tables = TableReader(body[header_end:])
    config, sizes = create_config(header["config"]), _check_stage_sizes(header["stage_sizes"])
    if config.detail_bands:
        raise ValueError("detail_bands must be 0 in format version 1")
    if config.fixed_rate:
        contents = _read_fixed_rate(config, [sizes], tables)
    else:
        layouts = build_base_layouts(config, sizes, _check_stage_sizes(header["pitch_stage_sizes"]))
        streams, rate_models = zip(
            *((tables.read_stream(layout), tables.read_rate_model()) for layout in layouts),
            strict=True,
        )
        enhancer = tables.read_network(get_enhancer_widths(config))
        model = VariableRateModel(config, *streams)
        contents = CodebookContents(config, model, rate_models, enhancer)
    tables.check_exhausted()
    return contents._replace(history=_parse_history(header["history"]))


def _parse_v2(body: memoryview) -> CodebookContents:
    model_bytes = _get_section_size(body)
    model_header, model_tables = _parse_section(body[:model_bytes])
    auxiliary_header, auxiliary_tables = _parse_section(body[model_bytes:])
    if misplaced_keys := auxiliary_header["config"].keys() & _get_model_keys():
        raise ValueError(f"the model key {min(misplaced_keys)} is outside the model section")
    config = create_config(auxiliary_header["config"] | model_header["config"])
    sizes = list(map(_check_stage_sizes, model_header["stage_sizes"]))
    if config.fixed_rate:
        contents = _read_fixed_rate(config, sizes, model_tables)
    else:
        contents = _read_variable_rate(config, sizes, model_tables, auxiliary_tables)
    if "waveform" in model_header:
        # The model section comes last, so that no auxiliary array can replace one of its arrays.
        arrays = auxiliary_tables.read_named_arrays(auxiliary_header["waveform"])
        arrays |= model_tables.read_named_arrays(model_header["waveform"])
        check_waveform_support(config)
        contents = contents._replace(waveform_model=WaveformModel.from_arrays(arrays))
    model_tables.check_exhausted()
    auxiliary_tables.check_exhausted()
    return contents._replace(history=_parse_history(auxiliary_header["history"]))


def _read_fixed_rate(
    config: Config, stage_sizes: list[list[int]], tables: TableReader
) -> CodebookContents:
    if config.detail_bands:
        raise ValueError("detail_bands must be 0 at a fixed rate")
    ((size,),) = stage_sizes
    codewords = tables.read_codewords(size, 1, config.order)
    return CodebookContents(config, FixedRateModel(config, codewords, get_band_grid(config)))


def _read_variable_rate(
    config: Config,
    stage_sizes: list[list[int]],
    model_tables: TableReader,
    auxiliary_tables: TableReader,
) -> CodebookContents:
    envelope_sizes, pitch_sizes, *enhancement_sizes = stage_sizes
    layouts = list(build_base_layouts(config, envelope_sizes, pitch_sizes))
    if config.detail_bands:
        layouts += build_enhancement_layouts(config, layouts[0].stage_sizes, enhancement_sizes)
    envelope, pitch, *enhancement_streams = map(model_tables.read_stream, layouts)
    enhancement = postfilter_network = None
    if enhancement_streams:
        predictor = model_tables.read_network(get_enhancement_predictor_widths(config))
        enhancement = EnhancementModel(config, predictor, tuple(enhancement_streams))
    rate_models = tuple(auxiliary_tables.read_rate_model() for _ in layouts)
    enhancer = auxiliary_tables.read_network(get_enhancer_widths(config))
    if config.corrector_width:
        layers = tuple(map(auxiliary_tables.read_network, get_postfilter_widths(config)))
        postfilter_network = PostfilterWeights.from_layers(layers, config)
    model = VariableRateModel(config, envelope, pitch, enhancement)
    return CodebookContents(config, model, rate_models, enhancer, (), postfilter_network)


def _serialize_v2(contents: CodebookContents) -> bytes:
    config, waveform_model = contents.config, contents.waveform_model
    # A key at its default is omitted, so that adding a key changes no codebook's identity.
    settings = {
        field.name: value
        for field in fields(config)
        if (value := getattr(config, field.name)) != field.default
    }
    model_settings = {key: settings.pop(key) for key in settings.keys() & _get_model_keys()}
    model_header = {
        "config": model_settings,
        "stage_sizes": list_stage_sizes(contents.payload_model),
    }
    auxiliary_header = {"config": settings, "history": list(map(astuple, contents.history))}
    if waveform_model:
        model_header["waveform"] = describe_named_arrays(waveform_model.get_format_arrays())
        auxiliary_header["waveform"] = describe_named_arrays(waveform_model.get_decoder_arrays())
    model_section = _serialize_section(model_header, _list_model_tables(contents).values())
    auxiliary_tables = _list_auxiliary_tables(contents)
    return model_section + _serialize_section(auxiliary_header, auxiliary_tables.values())


def _list_model_tables(contents: CodebookContents) -> dict[str, Array]:
    model, tables = contents.payload_model, dict[str, Array]()
    if not isinstance(model, VariableRateModel):
        return list_codeword_tables(_STREAM_PARTS[0], model.stages[0], is_compact=False)
    for part, stream in zip(_STREAM_PARTS, model.streams, strict=False):
        tables |= list_stream_tables(part, stream)
    if model.enhancement:
        tables |= list_network_tables("enhancement_predictor", model.enhancement.predictor)
    arrays = contents.waveform_model.get_format_arrays() if contents.waveform_model else {}
    return tables | {f"waveform.{name}": array for name, array in arrays.items()}


def _list_auxiliary_tables(contents: CodebookContents) -> dict[str, Array]:
    rate_models = zip(_STREAM_PARTS, contents.rate_models, strict=False)
    tables = {f"{part}.rate_model": rate_model for part, rate_model in rate_models}
    if contents.parameter_enhancer:
        tables |= list_network_tables("enhancer", contents.parameter_enhancer)
    if weights := contents.postfilter_network:
        for index, layer in enumerate(weights.layers):
            part = "postfilter" if index < len(weights.frame_network.layers) else "band_network"
            tables |= list_network_tables(f"{part}.{index}", layer)
    arrays = contents.waveform_model.get_decoder_arrays() if contents.waveform_model else {}
    return tables | {f"waveform.{name}": array for name, array in arrays.items()}


def _serialize_section(header: dict[str, Any], arrays: Iterable[Array]) -> bytes:
    text = json.dumps(header, separators=(",", ":"), sort_keys=True).encode()
    tables = serialize_arrays(arrays)
    return _SECTION_LENGTHS.pack(len(text), len(tables)) + text + tables


def _parse_section(section: memoryview) -> tuple[Any, TableReader]:
    """Return the header of `section`, and a reader of its tables."""
    header_bytes = _SECTION_LENGTHS.unpack_from(section)[0]
    if header_bytes > _MAX_HEADER_BYTES or _get_section_size(section) != len(section):
        raise ValueError("a section's length fields are invalid")
    header_end = _SECTION_LENGTHS.size + header_bytes
    header = json.loads(bytes(section[_SECTION_LENGTHS.size : header_end]))
    return header, TableReader(section[header_end:])


def _get_section_size(data: memoryview) -> int:
    """Return the size in bytes of the section at the start of `data`."""
    return _SECTION_LENGTHS.size + sum(_SECTION_LENGTHS.unpack_from(data))


def _get_model_section(data: memoryview) -> memoryview:
    body = data[_BODY]
    return body[: _get_section_size(body)]


def _get_model_keys() -> set[str]:
    return {field.name for field in fields(ModelConfig)}


def _check_stage_sizes(sizes: Any) -> list[int]:
    if not 0 < len(sizes) <= MAX_STAGES:
        raise ValueError(f"a stream must have 1 to {MAX_STAGES} stages")
    # A float is invalid here even if it has no fraction, since the format stores integers.
    if not all(type(size) is int and 0 < size <= MAX_CODEBOOK_SIZE for size in sizes):
        raise ValueError(f"a stage must have 1 to {MAX_CODEBOOK_SIZE} codewords")
    return list(sizes)


def _parse_history(rows: Any) -> tuple[CurvePoint, ...]:
    return tuple(map(_parse_curve_point, rows))


def _parse_curve_point(row: Any) -> CurvePoint:
    step, size, iteration, distortion, held_out = row
    if not (isinstance(step, str) and step.isidentifier()):
        raise ValueError("the step name of a history row is not an identifier")
    held_out = None if held_out is None else float(held_out)
    return CurvePoint(step, int(size), int(iteration), float(distortion), held_out)


def compute_digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:DIGEST_BYTES]


VERSIONS = {
    1: _Version(_parse_v1, get_identity_bytes=lambda data: data),
    2: _Version(_parse_v2, get_identity_bytes=_get_model_section),
}
