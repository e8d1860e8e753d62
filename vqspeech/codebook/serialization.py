"""The reading and writing of the tables that every version of the `.vqb` file contains.

Most shapes follow from the config and the stage sizes, so the limits on those also bound the size
of those tables. A header lists the types and shapes of named arrays, which the file's size bounds.
"""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.kernels.nn import Layer, Network
from vqspeech.payload.codewords import (
    COMPACT_SHIFT_RANGE,
    MAX_COMPACT_MANTISSA,
    MAX_STORED_REFLECTION,
    Codewords,
)
from vqspeech.payload.entropy_model import (
    LAG_COUNT,
    EntropyModel,
    get_alphabet_sizes,
    get_token_offsets,
)
from vqspeech.payload.stream import StreamLayout, StreamModel

RATE_MODEL_SIZE = 37
# These are far above any trained value, and low enough that no sum overflows.
_MAX_WEIGHT, _MAX_LOG_GAIN = 1e4, 30.0
_TABLE_RANGES = {
    "reflections": (-MAX_STORED_REFLECTION, MAX_STORED_REFLECTION),
    "mantissas": (-MAX_COMPACT_MANTISSA, MAX_COMPACT_MANTISSA),
    "shifts": COMPACT_SHIFT_RANGE,
    "log_gains": (-_MAX_LOG_GAIN, _MAX_LOG_GAIN),
}
_LAYER_KEYS = ("weights", "scales", "biases")
_NAMED_ARRAY_TYPES = ("int8", "int16", "int32", "float16", "float32")


def serialize_arrays(arrays: Iterable[Array]) -> bytes:
    """Return the concatenated little-endian bytes of `arrays`."""
    return b"".join(array.astype(array.dtype.newbyteorder("<")).tobytes() for array in arrays)


def describe_named_arrays(arrays: Mapping[str, Array]) -> list[list[Any]]:
    """Return the rows [name, type, shape] of `arrays`, for `TableReader.read_named_arrays`."""
    return [[name, array.dtype.name, list(array.shape)] for name, array in arrays.items()]


def list_codeword_tables(part: str, codewords: Codewords, is_compact: bool) -> dict[str, Array]:
    """Return the stored tables of `codewords` in order, by names that start with `part`."""
    tables = {f"{part}.reflections": codewords.reflections}
    if is_compact:
        mantissas, shifts = codewords.to_compact()
        tables = {f"{part}.mantissas": mantissas, f"{part}.shifts": shifts}
    return tables | {f"{part}.log_gains": codewords.log_gains}


def list_network_tables(part: str, network: Network) -> dict[str, Array]:
    tables = {
        f"{part}.input_means": network.input_means,
        f"{part}.input_scales": network.input_scales,
    }
    for index, layer in enumerate(network.layers):
        tables |= {f"{part}.{index}.{key}": getattr(layer, key) for key in _LAYER_KEYS}
    return tables


def list_stream_tables(part: str, stream: StreamModel) -> dict[str, Array]:
    return {
        **list_codeword_tables(part, stream.codewords, stream.is_compact),
        **list_network_tables(f"{part}.predictor", stream.predictor),
        f"{part}.features": stream.entropy_model.features,
        f"{part}.outcomes": stream.entropy_model.outcomes,
        f"{part}.logit_biases": stream.entropy_model.biases,
    }


def get_type_range(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Return the least and the greatest value that any table of `dtype` may have."""
    if dtype.kind == "f":
        return -_MAX_WEIGHT, _MAX_WEIGHT
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def get_table_range(name: str, dtype: np.dtype[Any]) -> tuple[float, float]:
    """Return the range that `TableReader` accepts in the table `name`."""
    return _TABLE_RANGES.get(name.rpartition(".")[2]) or get_type_range(dtype)


def _is_within_limit(values: Array, limit: float) -> bool:
    """Return whether all the floats in `values` are within ±`limit`, which NaN is not."""
    # Bit patterns of one sign are ordered by magnitude, and NumPy's float16 arithmetic is slow.
    signed, unsigned = (f"{kind}{values.itemsize}" for kind in "iu")
    upper, lower = np.array([limit, -limit], values.dtype)
    return bool(
        values.view(signed).max(initial=0) <= upper.view(signed)
        and values.view(unsigned).max(initial=0) <= lower.view(unsigned)
    )


class TableReader:
    """A sequential reader of the tables in `data`. Invalid data raises `ValueError`."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._offset = data, 0

    def read_array(self, dtype: str, *shape: int, limit: float = _MAX_WEIGHT) -> Array:
        """Return the next array in native byte order. Floats must be within ±`limit`.

        It is a read-only view of the data, unless its alignment or byte order needs a copy.
        """
        array = np.frombuffer(self._data, dtype, math.prod(shape), self._offset)
        self._offset += array.nbytes
        array = np.require(array, array.dtype.newbyteorder("="), "A")
        if array.dtype.kind == "f" and not _is_within_limit(array, limit):
            raise ValueError(f"a table value is outside the range ±{limit:g}")
        return array.reshape(shape)

    def read_named_arrays(self, rows: Any) -> dict[str, Array]:
        """Return the next arrays by name, given a header's `rows` of [name, type, shape]."""
        arrays = {}
        for name, type_name, shape in rows:
            has_valid_shape = all(type(length) is int and length >= 0 for length in shape)
            if type_name not in _NAMED_ARRAY_TYPES or not has_valid_shape:
                raise ValueError(f"the array {name} has an invalid type or shape")
            arrays[name] = self.read_array(np.dtype(type_name).newbyteorder("<").str, *shape)
        return arrays

    def read_codewords(self, count: int, frame_count: int, order: int) -> Codewords:
        return Codewords(
            self.read_array("<f2", count, frame_count, order, limit=MAX_STORED_REFLECTION),
            self.read_array("<f2", count, frame_count, limit=_MAX_LOG_GAIN),
        )

    def read_compact_codewords(self, count: int, frame_count: int, order: int) -> Codewords:
        mantissas = self.read_array("i1", count, frame_count, order)
        shifts, (low, high) = self.read_array("i1", count), COMPACT_SHIFT_RANGE
        if (
            mantissas.min() < -MAX_COMPACT_MANTISSA
            or not low <= shifts.min() <= shifts.max() <= high
        ):
            raise ValueError("a compact codeword's mantissa or shift is out of range")
        log_gains = self.read_array("<f2", count, frame_count, limit=_MAX_LOG_GAIN)
        return Codewords.from_compact(mantissas, shifts, log_gains)

    def read_network(self, widths: list[int]) -> Network:
        """Return the next network, whose `widths` are its input's, then each layer's output's."""
        means, scales = self.read_array("<f4", widths[0]), self.read_array("<f4", widths[0])
        layers = [
            Layer(
                self.read_array("i1", input_width, output_width),
                self.read_array("<f4", output_width),
                self.read_array("<f4", output_width),
            )
            for input_width, output_width in pairwise(widths)
        ]
        return Network(means, scales, tuple(layers))

    def read_stream(self, layout: StreamLayout) -> StreamModel:
        sizes = layout.stage_sizes
        read_codewords = self.read_compact_codewords if layout.is_compact else self.read_codewords
        codewords = read_codewords(int(sizes.sum()), layout.shape.frame_count, layout.order)
        predictor = self.read_network(layout.predictor_widths)
        feature_count = LAG_COUNT * int(get_token_offsets(sizes)[-1]) + layout.conditioning_count
        symbol_count = sum(get_alphabet_sizes(sizes))
        entropy_model = EntropyModel(
            self.read_array("i1", feature_count, layout.rank),
            self.read_array("i1", symbol_count, layout.rank),
            self.read_array("<i2", symbol_count),
        )
        return StreamModel(
            layout.shape, sizes, codewords, predictor, entropy_model, layout.is_compact
        )

    def read_rate_model(self) -> Float32:
        return self.read_array("<f4", RATE_MODEL_SIZE)

    def check_exhausted(self) -> None:
        if unread_bytes := len(self._data) - self._offset:
            raise ValueError(f"{unread_bytes} bytes follow the last table")
