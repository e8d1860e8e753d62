"""`Struct`, and the other types of the values that Python shares with compiled code."""

import ctypes
import struct
from array import array
from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from types import NoneType, UnionType
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform, get_args, get_origin

import numpy as np

from vqspeech.arrays import DERIVED, Float32Scalar

WORD_BYTES = 8
# The `struct` module's code for each scalar annotation.
_SCALAR_CODES: dict[Any, str] = {int: "q", bool: "?", float: "d", Float32Scalar: "f"}


class Kind(Enum):
    SCALAR = auto()
    ARRAY = auto()
    STRUCT = auto()
    OPTIONAL_STRUCT = auto()
    STRUCT_TUPLE = auto()


# Looking up an enum's member would be a large part of the time to construct a struct.
_SCALAR, _ARRAY, _STRUCT_TUPLE = Kind.SCALAR, Kind.ARRAY, Kind.STRUCT_TUPLE


class ValueType(NamedTuple):
    """A parsed annotation. `element` is a scalar's code, an array's dtype or a `Struct` class."""

    kind: Kind
    element: Any
    dimension_count: int = 0
    is_derived: bool = False

    @property
    def word_count(self) -> int:
        """The size in a struct. An array's offset precedes its shape, and a tuple's its length."""
        return 1 + self.dimension_count + (self.kind is Kind.STRUCT_TUPLE)

    def check_array(self, value: Any, name: str) -> np.ndarray:
        """Return `value` as an array of this type without copying it, or raise `TypeError`."""
        if isinstance(value, bytes):
            value = np.frombuffer(value, np.uint8)
        if not isinstance(value, np.ndarray):
            raise TypeError(f"{name} must be an array, not {type(value).__name__}")
        is_contiguous = value.flags.c_contiguous
        if value.dtype != self.element or value.ndim != self.dimension_count or not is_contiguous:
            raise TypeError(
                f"{name} must be a C-contiguous {self.dimension_count}-D array of {self.element}, "
                f"not {value.dtype} with shape {value.shape} and strides {value.strides}"
            )
        return value

    def check_struct(self, value: Any, name: str) -> "Struct":
        if type(value) is not self.element:
            raise TypeError(f"{name} must be a {self.element.__name__}, not {type(value).__name__}")
        return value


@cache
def parse_annotation(annotation: Any) -> ValueType:
    """Return the type of a kernel's parameter or a struct's field."""
    if annotation in _SCALAR_CODES:
        return ValueType(Kind.SCALAR, _SCALAR_CODES[annotation])
    if metadata := getattr(annotation, "__metadata__", None):
        return ValueType(Kind.ARRAY, np.dtype(metadata[0]), metadata[1], DERIVED in metadata)
    origin = get_origin(annotation)
    element, *rest = get_args(annotation) or [annotation]
    if isinstance(element, type) and issubclass(element, Struct):
        if origin is None:
            return ValueType(Kind.STRUCT, element)
        if origin is UnionType and rest == [NoneType]:
            return ValueType(Kind.OPTIONAL_STRUCT, element)
        if origin is tuple and rest == [...]:
            return ValueType(Kind.STRUCT_TUPLE, element)
    raise TypeError(f"compiled code does not support the annotation {annotation}")


class Field(NamedTuple):
    """A struct's field, which starts at the 64-bit word `word_index`."""

    value_type: ValueType
    word_index: int


class _ScalarField:
    """A descriptor for a scalar in a struct's words, so Python sees what kernels assign."""

    def __init__(self, field: Field) -> None:
        self._format = struct.Struct(field.value_type.element)
        self._offset = field.word_index * WORD_BYTES

    def __get__(self, instance: "Struct | None", owner: type) -> Any:
        if instance is None:
            return self
        return self._format.unpack_from(instance._words, self._offset)[0]

    def __set__(self, instance: "Struct", value: Any) -> None:
        self._format.pack_into(instance._words, self._offset, value)


@dataclass_transform(eq_default=False)
class Struct:
    """A record of annotated fields, which compiled code receives as one pointer.

    In memory it is a sequence of 64-bit words: the fields, and then the elements of its tuples.
    Each reference is a byte offset from the struct's own address, with 0 for None.
    """

    _fields: ClassVar[dict[str, Field]]
    _defaults: ClassVar[dict[str, Any]]
    _word_count: ClassVar[int]

    def __init_subclass__(cls) -> None:
        cls._fields, cls._defaults, cls._word_count = {}, {}, 0
        for name, annotation in cls.__annotations__.items():
            value_type = parse_annotation(annotation)
            field = cls._fields[name] = Field(value_type, cls._word_count)
            cls._word_count += value_type.word_count
            if name in vars(cls):
                cls._defaults[name] = vars(cls)[name]
            if value_type.kind is Kind.SCALAR:
                setattr(cls, name, _ScalarField(field))

    def __init__(self, *positional: Any, **named: Any) -> None:
        values = self._defaults | dict(zip(self._fields, positional, strict=False)) | named
        if values.keys() != self._fields.keys() or len(positional) > len(values):
            raise TypeError(
                f"{type(self).__name__} needs one value for each field, but got {len(positional)} "
                f"positional values, and these differ: {sorted(values ^ self._fields.keys())}"
            )
        element_count = sum([len(value) for value in values.values() if isinstance(value, tuple)])
        words = array("q", bytes(WORD_BYTES * (self._word_count + element_count)))
        address, next_element_index = words.buffer_info()[0], self._word_count
        self._words, self._address, attributes = words, address, vars(self)
        for name, (value_type, word_index) in self._fields.items():
            value, kind = values[name], value_type.kind
            if kind is _SCALAR:
                object.__setattr__(self, name, value)
                continue
            if kind is _ARRAY:
                value = value_type.check_array(value, name)
                words[word_index] = get_address(value) - address
                for index, length in enumerate(value.shape, word_index + 1):
                    words[index] = length
            elif kind is _STRUCT_TUPLE:
                if not isinstance(value, tuple):
                    raise TypeError(f"{name} must be a tuple, not {type(value).__name__}")
                words[word_index] = WORD_BYTES * next_element_index
                words[word_index + 1] = len(value)
                for element in value:
                    offset = value_type.check_struct(element, name)._address - address
                    words[next_element_index] = offset
                    next_element_index += 1
            elif value is not None or kind is Kind.STRUCT:
                words[word_index] = value_type.check_struct(value, name)._address - address
            attributes[name] = value

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fields and self._fields[name].value_type.kind is not Kind.SCALAR:
            raise AttributeError(f"the field {name} cannot be assigned: use replace()")
        object.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, name) for name in self._fields)

    def replace(self, **changes: Any) -> Self:
        """Return a struct with `changes`, which shares this one's other arrays and structs."""
        return type(self)(**{name: getattr(self, name) for name in self._fields} | changes)

    def _iterate_references(self) -> Iterator[tuple[int, "np.ndarray | Struct", bool]]:
        """Yield the word index of each reference, its referent, and whether that is derived."""
        for name, (value_type, word_index) in self._fields.items():
            if value_type.kind is Kind.STRUCT_TUPLE:
                first_index = self._words[word_index] // WORD_BYTES
                for index, element in enumerate(vars(self)[name], first_index):
                    yield index, element, False
            elif (referent := vars(self).get(name)) is not None:
                yield word_index, referent, value_type.is_derived


def get_address(value: np.ndarray | Struct) -> int:
    if isinstance(value, Struct):
        return value._address
    try:
        # This is several times faster than `ctypes.data`, but needs a writable, non-empty array.
        return ctypes.addressof(ctypes.c_char.from_buffer(value))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return value.ctypes.data
