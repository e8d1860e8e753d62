"""The writing of delta files, and the rounding of their differences to a byte budget."""

import math
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Real
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.codebook import vqb
from vqspeech.codebook.delta import (
    DELTA_HEADER_BYTES,
    DELTA_PREFIX,
    IDENTITY_OFFSET,
    NO_BASE_TABLE,
    RECORD_HEADER,
    DeltaRecord,
    parse_delta_record,
    reconstruct_table,
)
from vqspeech.codebook.differences import (
    DIFFERENCE_SCRATCH_VALUES,
    MAX_DIFFERENCE_BITS,
    TableChange,
    ValueType,
    encode_differences,
    get_value_size,
)
from vqspeech.codebook.serialization import get_table_range, serialize_arrays
from vqspeech.entropy.range_coder import RangeCoder
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.packing import NUMBER_BYTES

# The loss that noise of variance 1 in a table of the envelope causes, estimated as a fraction of
# the bit rate. For a float32 table, the variance is relative to the mean square of its values.
_SENSITIVITIES = {
    "reflections": 8000.0,
    "mantissas": 0.03,
    "log_gains": 200.0,
    "weights": 0.002,
    "features": 0.003,
    "outcomes": 0.003,
    "logit_biases": 3e-6,
}
_FLOAT32_SENSITIVITY = 10.0
# The factor of those losses in each part. A part of infinite weight is stored exactly.
_PART_WEIGHTS = {
    "envelope": 1.0,
    "pitch": 3.0,
    "low_band": 0.2,
    "high_band": 0.1,
    "enhancement_predictor": 0.2,
    "enhancer": 0.2,
    "postfilter": 0.1,
    "band_network": math.inf,
    "waveform": math.inf,
}
# Rounding magnitudes up only above 0.6 saves more in bits than it adds in noise.
_ROUNDING_OFFSET = 0.4
# The bisection of the steps' common factor ends within 1% of the best.
_LOG_STEP_FACTOR_RANGE, _BISECTION_COUNT = (-14.0, 2.0), 11


class _Table(NamedTuple):
    """A table at `offset` in the complete file, with its `base` values and their index.

    Attributes:
        differences: the flattened values − `base`.
        relative_step: the step at a factor of 1, or 0 for a table that is stored exactly.
        min_step: the greatest step that is exact for a table of integers, or else 0.
    """

    name: str
    offset: int
    values: Array
    base_index: int
    base: Array
    differences: Float32
    relative_step: float
    min_step: float


def create_delta(
    data: bytes, base: bytes, max_bytes: int | None, part_weights: Mapping[str, float]
) -> bytes:
    """Return the delta of the complete file `data` from `base`, as `Codebook.to_delta` does."""
    if not isinstance(part_weights, Mapping):
        raise VQSpeechError(f"part_weights must be a dict, not a {type(part_weights).__name__}")
    for part, weight in part_weights.items():
        if part not in _PART_WEIGHTS or not (isinstance(weight, Real) and weight >= 0):
            raise VQSpeechError(
                f"part_weights must give weights of 0 or more to {', '.join(_PART_WEIGHTS)}, "
                f"not {weight!r} to {part!r}"
            )
    contents, base_contents = vqb.parse_contents(data), vqb.parse_contents(base)
    header = DELTA_PREFIX + bytes([_has_same_layout(contents, base_contents)])
    header += vqb.compute_identity(base) + base[-vqb.DIGEST_BYTES :]
    match_tables = partial(_match_tables, data, contents, base_contents, part_weights)
    delta = _serialize_delta(header, data, list(match_tables(is_exact=True)), 0.0)
    if max_bytes is None or len(delta) <= max_bytes:
        return delta
    tables = list(match_tables(is_exact=False))
    literal_bytes = len(data) - sum(table.values.nbytes for table in tables)
    header_bytes = len(header) + vqb.DIGEST_BYTES + (len(tables) + 1) * RECORD_HEADER.size
    factor = _find_step_factor(tables, max_bytes - literal_bytes - header_bytes - NUMBER_BYTES)
    delta = _serialize_delta(header, data, tables, factor)
    if len(delta) > max_bytes:
        raise VQSpeechError(
            f"the difference from the base needs at least {len(delta)} bytes, not {max_bytes}: "
            "raise max_bytes, or name the base that the codebook was trained from"
        )
    return delta


def replace_literals(delta: bytes, old_data: bytes, data: bytes) -> bytes:
    """Return `delta`, whose complete file is `old_data`, changed to expand to `data`.

    Both files must have the same tables in the same order. Their differences are not coded again.
    """
    record, change, records = DeltaRecord(end=DELTA_HEADER_BYTES), TableChange(), []
    old_position = position = 0
    while parse_delta_record(np.frombuffer(delta, np.uint8), record, change):
        start = old_position + record.data_offset - record.literal_offset
        old_position = start + change.value_count * get_value_size(change.value_type)
        # The last record has no table.
        offset = (
            data.index(old_data[start:old_position], position) if change.value_count else len(data)
        )
        table_data = delta[record.data_offset : record.end]
        records.append(
            _serialize_record(data[position:offset], record.base_index, change, table_data)
        )
        position = offset + old_position - start
    return _append_checksum(
        b"".join([delta[:IDENTITY_OFFSET], vqb.compute_identity(data), *records])
    )


def _has_same_layout(contents: vqb.CodebookContents, base: vqb.CodebookContents) -> bool:
    """Return whether `contents` and `base` differ only in their history and their table values."""
    layout, base_layout = (
        (
            each.config,
            vqb.list_stage_sizes(each.payload_model),
            [(name, table.dtype, table.shape) for name, table in vqb.list_tables(each).items()],
        )
        for each in (contents, base)
    )
    return layout == base_layout


def _match_tables(
    data: bytes,
    contents: vqb.CodebookContents,
    base_contents: vqb.CodebookContents,
    part_weights: Mapping[str, float],
    *,
    is_exact: bool,
) -> Iterator[_Table]:
    """Yield the tables of `contents` in the order of their file `data`, each with its base."""
    tables, base_tables = vqb.list_tables(contents), vqb.list_tables(base_contents)
    targets = tables if is_exact else _align_shifts(tables, base_tables)
    indices, position = {name: index for index, name in enumerate(base_tables)}, 0
    for name, stored in tables.items():
        # Version 1 has its rate models out of order. One that is not found stays literal.
        if not stored.size or (offset := data.find(serialize_arrays([stored]), position)) < 0:
            continue
        position, values, base = offset + stored.nbytes, targets[name], base_tables.get(name)
        part, index, step = name.partition(".")[0], indices.get(name, NO_BASE_TABLE), 0.0
        if base is None or base.dtype != values.dtype:
            base, index = np.zeros_like(values), NO_BASE_TABLE
        elif base.shape != values.shape:
            is_prefix = base.tobytes().startswith(values.tobytes())
            base, index = (values, index) if is_prefix else (np.zeros_like(values), NO_BASE_TABLE)
        elif not part_weights.get(part, 1):
            values = base
        elif not is_exact:
            weight = _PART_WEIGHTS[part] * part_weights.get(part, 1)
            step = _compute_relative_step(name, values, weight)
        differences = (values.astype(np.float32) - base.astype(np.float32)).ravel()
        is_small_integer = values.dtype in (np.int8, np.int16)
        min_step = np.gcd.reduce(differences.astype(np.int32)) if is_small_integer else 0
        yield _Table(name, offset, values, index, base, differences, step, abs(float(min_step)))


def _align_shifts(tables: Mapping[str, Array], base: Mapping[str, Array]) -> dict[str, Array]:
    """Return `tables` with their compact codewords rounded to the shifts of those in `base`."""
    aligned = dict(tables)
    for name in tables.keys() & base.keys():
        if name.endswith(".mantissas") and tables[name].shape == base[name].shape:
            shifts_name = name.removesuffix("mantissas") + "shifts"
            exponents = base[shifts_name] - tables[shifts_name]
            mantissas = np.ldexp(tables[name].astype(np.float32), exponents[:, None, None])
            limits = get_table_range(name, tables[name].dtype)
            aligned[name] = np.clip(np.rint(mantissas), *limits).astype(np.int8)
            aligned[shifts_name] = base[shifts_name]
    return aligned


def _compute_relative_step(name: str, values: Array, weight: float) -> float:
    """Return the step at which a bit spent on the table `name` gains as much as on any other."""
    if values.dtype == np.float32:
        mean_square = float(np.square(values, dtype=np.float64).mean())
        return math.sqrt(values.size * mean_square / (weight * _FLOAT32_SENSITIVITY))
    sensitivity = _SENSITIVITIES.get(name.rpartition(".")[2], math.inf)
    return math.sqrt(values.size / (weight * sensitivity))


def _find_step_factor(tables: list[_Table], max_data_bytes: int) -> float:
    """Return about the least factor of the steps at which the data of `tables` fits."""
    low, high = _LOG_STEP_FACTOR_RANGE
    for _ in range(_BISECTION_COUNT):
        middle = (low + high) / 2
        size = sum(len(_encode_table(table, math.exp(middle))[1]) for table in tables)
        low, high = (low, middle) if size <= max_data_bytes else (middle, high)
    return math.exp(high)


def _encode_table(table: _Table, step_factor: float) -> tuple[TableChange, bytes]:
    """Return the change from the base of `table`, and its data, which is empty if there is none."""
    values = table.values
    step = float(np.float32(max(step_factor * table.relative_step, table.min_step)))
    value_type = ValueType[values.dtype.name.upper()]
    change = TableChange(value_type, values.size, values.shape[-1] if values.ndim > 1 else 1)
    if values.tobytes() == table.base.tobytes():
        return change, b""
    if not np.abs(table.differences).max() < step * 2 ** (MAX_DIFFERENCE_BITS - 1):
        return change, serialize_arrays([values])
    differences, change.step = _quantize_differences(table, step), step
    if not differences.any():
        return change, b""
    data, scratch = np.zeros(8 * values.size, np.uint8), np.empty(DIFFERENCE_SCRATCH_VALUES, "i4")
    size = encode_differences(differences, change.column_count, RangeCoder(), scratch, data)
    return change, data[: max(size, 1)].tobytes()


def _quantize_differences(table: _Table, step: float) -> Array:
    """Return the int32 multiples of `step` for `table`, whose results stay in its range."""
    magnitudes = (np.abs(table.differences) / step + _ROUNDING_OFFSET).astype(np.int32)
    changed = np.flatnonzero(magnitudes)
    signs = np.sign(table.differences[changed]).astype(np.int32)
    results = table.base.ravel()[changed] + step * (signs * magnitudes[changed])
    min_value, max_value = get_table_range(table.name, table.values.dtype)
    is_outside = (results < min_value) | (results > max_value)
    magnitudes[changed] = signs * (magnitudes[changed] - is_outside)
    return magnitudes


def _serialize_delta(header: bytes, data: bytes, tables: list[_Table], step_factor: float) -> bytes:
    """Return the delta whose complete file is `data`, with `tables` rounded and a new checksum."""
    complete, records, position = bytearray(data[: -vqb.DIGEST_BYTES]), [], 0
    for table in tables:
        change, table_data = _encode_table(table, step_factor)
        literal, position = data[position : table.offset], table.offset + table.values.nbytes
        complete[table.offset : position] = reconstruct_table(change, table_data, table.base)
        records.append(_serialize_record(literal, table.base_index, change, table_data))
    complete += vqb.compute_digest(bytes(complete))
    empty_table = TableChange(column_count=1)
    records.append(_serialize_record(bytes(complete[position:]), NO_BASE_TABLE, empty_table, b""))
    return _append_checksum(b"".join([header, vqb.compute_identity(bytes(complete)), *records]))


def _append_checksum(delta: bytes) -> bytes:
    return delta + zlib.crc32(delta).to_bytes(NUMBER_BYTES, "little")


def _serialize_record(literal: bytes, base_index: int, change: TableChange, data: bytes) -> bytes:
    numbers = base_index, change.value_type, change.value_count, change.column_count, change.step
    return RECORD_HEADER.pack(len(literal), *numbers, len(data)) + literal + data
