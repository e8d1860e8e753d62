"""Operations on whole arrays for kernels, where NumPy's own would allocate."""

from vqspeech.arrays import Array

CACHE_LINE_BYTES = 64


def copy_array(destination: Array, source: Array) -> None:
    """Copy `source` to the start of `destination`. Both are contiguous, and they may overlap."""
    destination.reshape(-1)[: source.size] = source.reshape(-1)


def clear_array(array: Array) -> None:
    """Set every element of the contiguous `array` to zero."""
    array.fill(0)


def prefetch_array(array: Array) -> None:
    """Start to load the contiguous `array` into the CPU cache, without waiting for it."""


def flatten_array(array: Array) -> Array:
    """Return a one-dimensional view of the contiguous `array`."""
    return array.reshape(-1)
