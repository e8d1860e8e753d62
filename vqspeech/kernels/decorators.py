"""The decorators that mark functions for the compiler, and calls from Python to kernels."""

import ctypes
import os
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

from vqspeech.kernels.structs import Kind, ValueType, get_address, parse_annotation

# The C type of each scalar in a call. A boolean is passed as an integer.
_C_TYPES = {"q": ctypes.c_int64, "?": ctypes.c_int64, "d": ctypes.c_double, "f": ctypes.c_float}
# Looking up an enum's member would be a large part of the time of a call.
_STRUCT, _ARRAY = Kind.STRUCT, Kind.ARRAY

# Every kernel of the modules that have been imported, by symbol.
KERNELS: dict[str, "Kernel"] = {}
INLINE_FUNCTIONS: set[Callable[..., Any]] = set()


class Kernel:
    """A function that is compiled to an object file of its own, with the C calling convention.

    A struct is passed as its address, and an array as its address followed by each dimension.

    Attributes:
        symbol: its name in object files, to which the target's name is appended.
        parameters: the type of each parameter, by name.
        result_code: the scalar code of the result, or None.
        is_strict: whether its floating-point operations are neither fused nor reordered.
    """

    def __init__(self, function: Callable[..., Any], *, is_strict: bool = False) -> None:
        update_wrapper(self, function)
        self.function, self.is_strict = function, is_strict
        *_, package, module = os.path.splitext(function.__code__.co_filename)[0].split(os.sep)
        self.symbol = f"vqs_{package}_{module}_{function.__name__}"
        annotations = dict(function.__annotations__)
        result = annotations.pop("return")
        self.result_code = result and parse_annotation(result).element
        self.parameters: dict[str, ValueType] = {
            name: parse_annotation(annotation) for name, annotation in annotations.items()
        }
        self._native_function: Callable[..., Any] | None = None
        KERNELS[self.symbol] = self

    def __call__(self, *arguments: Any) -> Any:
        if len(arguments) != len(self.parameters):
            raise TypeError(
                f"{self.function.__name__} takes {len(self.parameters)} arguments, "
                f"not {len(arguments)}"
            )
        values: list[Any] = []
        for (name, value_type), argument in zip(self.parameters.items(), arguments, strict=False):
            kind, element, _, _ = value_type
            if kind is _STRUCT:
                values.append(value_type.check_struct(argument, name)._address)
            elif kind is _ARRAY:
                array = value_type.check_array(argument, name)
                values += get_address(array), *array.shape
            else:
                values.append(bool(argument) if element == "?" else argument)
        result = (self._native_function or self.load())(*values)
        return bool(result) if self.result_code == "?" else result

    def __reduce__(self) -> str:
        return self.function.__qualname__

    def list_c_types(self) -> list[Any]:
        """Return the ctypes type of the result, then those of the compiled function's arguments."""
        c_types: list[Any] = [_C_TYPES.get(self.result_code)]
        for kind, element, dimension_count, _ in self.parameters.values():
            c_types.append(_C_TYPES[element] if kind is Kind.SCALAR else ctypes.c_void_p)
            c_types += [ctypes.c_int64] * dimension_count
        return c_types

    def load(self) -> Callable[..., Any]:
        """Load the machine code now, which the first call otherwise does, and return it."""
        from vqspeech.kernels.loader import load_kernel

        self._native_function = ctypes.CFUNCTYPE(*self.list_c_types())(load_kernel(self))
        return self._native_function


def kernel(function: Callable[..., Any]) -> Kernel:
    """Compile `function` for the types of its annotations. A call releases the GIL."""
    return Kernel(function)


def strict_kernel(function: Callable[..., Any]) -> Kernel:
    """Compile `function` as a kernel whose IEEE 754 results are the same on every target.

    This covers the inline functions that it calls, but not other kernels or the C library.
    """
    return Kernel(function, is_strict=True)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let compiled code call `function`, which is compiled into each caller for its arguments.

    A call from Python runs it as ordinary Python.
    """
    INLINE_FUNCTIONS.add(function)
    return function
