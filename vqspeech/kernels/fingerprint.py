"""A hash of everything that determines a kernel's machine code, which names its object file."""

import hashlib
from collections.abc import Callable, Iterable
from enum import EnumType
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from vqspeech.kernels.decorators import INLINE_FUNCTIONS, Kernel
from vqspeech.kernels.structs import Kind, ValueType

_DIGEST_CHARACTERS = 16
_EXACT_TYPES = int | bytes | slice | None
_INEXACT_TYPES = float | complex | np.generic


@cache
def compute_fingerprint(kernel: Kernel) -> str:
    """Return a hash of the compiler, and of the signature, code and constants of `kernel`.

    Of the other kernels that it calls, only the signatures count, since they are linked later.
    """
    description, _ = _describe_function(kernel.function)
    signature = _describe_signature(kernel)
    return _compute_digest(_hash_compiler(), signature, kernel.is_strict, description)


def compute_layout_digest(struct_classes: Iterable[type]) -> str:
    """Return a hash of the names and types of the fields in and under `struct_classes`."""
    return _compute_digest(
        *(_describe_type(ValueType(Kind.STRUCT, each)) for each in struct_classes)
    )


def list_dependencies(kernels: Iterable[Kernel]) -> list[Kernel]:
    """Return `kernels`, and all the kernels that they call directly or indirectly."""
    found = list(dict.fromkeys(kernels))
    for kernel in found:
        found += [
            callee for callee in _describe_function(kernel.function)[1] if callee not in found
        ]
    return found


def _compute_digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGEST_CHARACTERS]


@cache
def _hash_compiler() -> str:
    paths = sorted(Path(__file__).with_name("compiler").glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()


@cache
def _describe_signature(kernel: Kernel) -> str:
    parameters = " ".join(map(_describe_type, kernel.parameters.values()))
    return f"{kernel.symbol}({parameters}) {kernel.result_code}"


@cache
def _describe_type(value_type: ValueType) -> str:
    kind, element, dimension_count, _ = value_type
    if kind is Kind.SCALAR:
        return str(element)
    if kind is Kind.ARRAY:
        return f"{element.str}[{dimension_count}]"
    fields = [(name, _describe_type(field.value_type)) for name, field in element._fields.items()]
    return _compute_digest(kind.name, fields)


@cache
def _describe_function(function: Callable[..., Any]) -> tuple[str, dict[Kernel, None]]:
    """Return a hash of the source of `function` and the globals that it uses, and its callees."""
    code, callees = function.__code__, dict[Kernel, None]()

    def describe_value(value: Any) -> Any:
        if isinstance(value, _EXACT_TYPES):
            return value
        if isinstance(value, FunctionType):
            if value not in INLINE_FUNCTIONS or value is function:
                return value.__name__
            digest, inner_callees = _describe_function(value)
            callees.update(inner_callees)
            return digest
        if isinstance(value, Kernel):
            callees[value] = None
            return _describe_signature(value)
        if isinstance(value, _INEXACT_TYPES):
            # The last digits of a computed constant may differ between machines.
            return f"{type(value).__name__} {value:.12g}"
        if isinstance(value, tuple):
            return list(map(describe_value, value))
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()
        if isinstance(value, EnumType):
            return dict(value.__members__)
        if isinstance(value, ModuleType) and value.__name__.startswith("vqspeech"):
            return describe_referents(vars(value))
        return None

    def describe_referents(scope: dict[str, Any]) -> list[Any]:
        return [describe_value(scope[name]) for name in sorted(scope.keys() & code.co_names)]

    source = _read_function_sources(code.co_filename)[function.__qualname__]
    constants = describe_referents(function.__globals__), describe_value(function.__defaults__)
    return _compute_digest(source, constants), callees


@cache
def _read_function_sources(path: str) -> dict[str, str]:
    """Return the text of each top-level function. Bytecode would vary with Python's version."""
    with open(path, encoding="utf-8") as file:
        definitions = file.read().split("\ndef ")[1:]
    return {text.partition("(")[0]: text.partition("\nclass ")[0] for text in definitions}
