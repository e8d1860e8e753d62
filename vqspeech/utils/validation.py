"""Validation of the numbers that callers pass."""

import math
from numbers import Real
from typing import Any

from vqspeech.errors import VQSpeechError


def is_number(value: object) -> bool:
    """Return whether `value` is a real scalar of Python or NumPy, and not a bool."""
    return isinstance(value, Real) and not isinstance(value, bool)


def check_number(
    name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf, unit: str = ""
) -> float:
    """Return `value` as a float, if it is finite and from `minimum` to `maximum`."""
    if not _is_in_range(value, minimum, maximum):
        raise _create_range_error(name, "a number", value, minimum, maximum, unit)
    return float(value)


def check_integer(
    name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf, unit: str = ""
) -> int:
    """Return `value` as an int, if it has no fraction and is from `minimum` to `maximum`."""
    if not _is_in_range(value, minimum, maximum) or value != int(value):
        raise _create_range_error(name, "an integer", value, minimum, maximum, unit)
    return int(value)


def _is_in_range(value: Any, minimum: float, maximum: float) -> bool:
    return is_number(value) and minimum <= value <= maximum and abs(value) != math.inf


def _create_range_error(
    name: str, kind: str, value: Any, minimum: float, maximum: float, unit: str
) -> VQSpeechError:
    if maximum < math.inf:
        limits = f"from {minimum} to {maximum}" if minimum > -math.inf else f"of at most {maximum}"
    else:
        limits = f"of at least {minimum}" if minimum > -math.inf else "that is finite"
    return VQSpeechError(f"{name} must be {kind} {f'{limits} {unit}'.strip()}, not {value!r}")
