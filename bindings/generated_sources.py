"""The C and JavaScript sources that follow from the package's Python declarations.

The compiler then checks each call of a kernel against that kernel's present signature.
"""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

import vqspeech
from vqspeech.codebook import BUNDLED_IDENTITIES, resolve_codebook
from vqspeech.codebook.differences import DIFFERENCE_SCRATCH_VALUES
from vqspeech.codec.frame_settings import FRAME_CODEBOOK
from vqspeech.container.file_parsing import EntryKind
from vqspeech.core import limits
from vqspeech.core.message_reassembly import SCRATCH_VALUES_PER_PACKET
from vqspeech.core.model_file import ImageKind
from vqspeech.core.segment_encoder import Denoising
from vqspeech.core.status import STATUS_MESSAGES, Status
from vqspeech.dsp.resampling import create_resampler_state
from vqspeech.kernels.decorators import Kernel
from vqspeech.kernels.object_files import import_all_kernels
from vqspeech.kernels.packing import BLOCK_ALIGNMENT, pack_struct
from vqspeech.kernels.structs import Kind, Struct
from vqspeech.kernels.targets import Target

BINDINGS_DIRECTORY = Path(__file__).parent
LIBRARY_SOURCES = sorted((BINDINGS_DIRECTORY / "c" / "src").glob("*.c"))

_LIMIT_NAMES = (
    "MIN_BITRATE",
    "MAX_BITRATE",
    "MAX_PARAMETRIC_BITRATE",
    "KEEP_NOISE_BITRATE",
    "DEFAULT_BITRATE",
    "DEFAULT_FRAME_MS",
    "MAX_FRAME_BITRATE",
    "MAX_FRAME_BYTES",
    "DEFAULT_PACKET_BYTES",
)
_KERNEL_CALL = re.compile(r"(?:kernels|KERNELS)->(\w+)\(")
_PARAMETER_TYPES = {"q": "int64_t", "?": "int64_t", "d": "double", "f": "float", None: "void"}
_FIELD_TYPES = _PARAMETER_TYPES | {"?": "_Bool"}
_ELEMENT_TYPES = {"float32": "float", "float64": "double", "bool": "_Bool"}


@cache
def find_entry_kernels() -> list[Kernel]:
    """Return the kernels that the library's C sources call."""
    names = {name for path in LIBRARY_SOURCES for name in _KERNEL_CALL.findall(path.read_text())}
    kernels = [each for each in import_all_kernels() if each.function.__name__ in names]
    found_names = [each.function.__name__ for each in kernels]
    if invalid_names := [name for name in sorted(names) if found_names.count(name) != 1]:
        raise LookupError(f"each of these must name exactly one kernel: {invalid_names}")
    return sorted(kernels, key=lambda each: each.function.__name__)


def write_template(name: str, output_directory: Path, targets: Sequence[Target] = ()) -> Path:
    """Render the template `name`, which ends in `.in`, and return the path of the result."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(BINDINGS_DIRECTORY),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["to_literal"] = json.dumps
    path = output_directory / Path(name).stem
    text = environment.get_template(name).render(_collect_declarations(), targets=targets)
    path.write_text(text, "utf-8")
    return path


@cache
def _collect_declarations() -> dict[str, Any]:
    kernels = find_entry_kernels()
    struct_classes = {
        value_type.element: None
        for kernel in kernels
        for value_type in kernel.parameters.values()
        if value_type.kind is Kind.STRUCT
    }
    names_by_identity = {identity: name for name, identity in BUNDLED_IDENTITIES.items()}
    return {
        "version": vqspeech.__version__,
        "scratch_values_per_packet": SCRATCH_VALUES_PER_PACKET,
        "difference_scratch_values": DIFFERENCE_SCRATCH_VALUES,
        "block_alignment": BLOCK_ALIGNMENT,
        "resampler_image": pack_struct(create_resampler_state()),
        "enums": {
            "IMAGE_KIND": list(ImageKind),
            "ENTRY_KIND": list(EntryKind),
            "DENOISING": list(Denoising),
        },
        "statuses": [
            {"name": each.name, "value": each.value, "message": STATUS_MESSAGES[each]}
            for each in Status
        ],
        "limits": {name: getattr(limits, name) for name in _LIMIT_NAMES},
        "bundled_models": list(map(_describe_bundled_model, BUNDLED_IDENTITIES)),
        "default_model_names": {
            "narrowband": names_by_identity[resolve_codebook(None, 8000).identity],
            "wideband": names_by_identity[resolve_codebook(None, 16000).identity],
            "frames": FRAME_CODEBOOK,
        },
        "structs": {each.__name__: list(_declare_fields(each)) for each in struct_classes},
        "kernels": [
            {
                "name": kernel.function.__name__,
                "symbol": kernel.symbol,
                "result": _PARAMETER_TYPES[kernel.result_code],
                "parameters": ", ".join(_declare_parameters(kernel)) or "void",
            }
            for kernel in kernels
        ],
    }


def _describe_bundled_model(name: str) -> dict[str, Any]:
    config = resolve_codebook(name).config
    return {
        "name": name,
        "identity": BUNDLED_IDENTITIES[name].hex(),
        "sampleRate": config.sample_rate,
        "blockSamples": config.block_samples,
    }


def _declare_fields(struct_class: type[Struct]) -> Iterator[str]:
    for name, (value_type, _) in struct_class._fields.items():
        if value_type.kind is Kind.SCALAR:
            yield f"{_FIELD_TYPES[value_type.element]} {name}"
        else:
            yield f"int64_t {name}_reference[{value_type.word_count}]"


def _declare_parameters(kernel: Kernel) -> Iterator[str]:
    for name, (kind, element, dimension_count, _) in kernel.parameters.items():
        if kind is Kind.SCALAR:
            yield f"{_PARAMETER_TYPES[element]} {name}"
        elif kind is Kind.STRUCT:
            yield f"{element.__name__} *{name}"
        else:
            # Annotations do not say which arrays are outputs, and `const` accepts both kinds.
            yield f"const {_ELEMENT_TYPES.get(element.name, f'{element.name}_t')} *{name}"
            yield from (f"int64_t {name}_length_{axis}" for axis in range(dimension_count))
