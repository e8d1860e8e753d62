import pickle
from enum import IntEnum

import numpy as np
import pytest

from vqspeech.arrays import Derived, Float32_1D, Float32_2D, Float32Scalar, UInt8_1D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, copy_array
from vqspeech.kernels.packing import expand_image, get_image_size, pack_struct


class Status(IntEnum):
    TOO_SHORT = -2


class Tap(Struct):
    weights: Float32_2D
    gain: Float32Scalar = 1.0


class Filter(Struct):
    taps: tuple[Tap, ...]
    extra_tap: Tap | None
    buffer: Float32_1D
    buffer_tail: Float32_1D
    cache: Derived[Float32_1D]
    call_count: int = 0
    is_used: bool = False
    total: float = 0.0


@kernel
def sum_tap(tap: Tap, is_negated: bool) -> float:
    total = 0.0
    for row in range(tap.weights.shape[0]):
        for value in tap.weights[row]:
            total += value * tap.gain * (row + 1)
    return -total if is_negated else total


@inline
def record_call(state):
    state.call_count += 1
    state.is_used = True


@kernel
def sum_filter(state: Filter) -> float:
    record_call(state)
    state.total = sum_tap(state.taps[-1], True) + len(state.taps)
    for tap in state.taps:
        state.total += sum_tap(tap, False)
    if state.extra_tap is not None:
        state.total += sum_tap(state.extra_tap, False) + state.extra_tap.gain
    state.buffer[-1] = 7
    return state.total + state.buffer_tail[-1] + state.cache[0]


@kernel
def shift_bytes(data: UInt8_1D, count: int) -> int:
    if count > len(data):
        return Status.TOO_SHORT
    copy_array(data[count:], data[: len(data) - count])
    clear_array(data[:count])
    return count


def create_filter(has_extra_tap=True):
    taps = [Tap(np.arange(6 * n, dtype="f4").reshape(2, -1), gain=n) for n in (1, 2, 3)]
    buffer, extra_tap = np.zeros(100_000, "f4"), taps[2] if has_extra_tap else None
    return Filter(tuple(taps[:2]), extra_tap, buffer, buffer[-3:], np.full(100_000, 0.5, "f4"))


def compute_expected_total(state):
    def sum_weights(tap):
        return tap.gain * (tap.weights.sum(axis=1) @ [1, 2])

    extra = sum_weights(state.extra_tap) + state.extra_tap.gain if state.extra_tap else 0
    return sum_weights(state.taps[0]) + 2 + extra


@pytest.mark.parametrize("has_extra_tap", [False, True])
def test_kernels_and_python_share_fields(has_extra_tap):
    state = create_filter(has_extra_tap)
    state.call_count = 10
    assert sum_filter(state) == compute_expected_total(state) + 7.5
    assert (state.call_count, state.is_used, state.buffer[-1]) == (11, True, 7)
    assert state.total == compute_expected_total(state)


def test_copy_handles_overlap_and_errors_are_returned():
    data = np.arange(1, 9, dtype=np.uint8)
    assert (shift_bytes(data, 3), shift_bytes(b"ab", 3)) == (3, Status.TOO_SHORT)
    assert data.tolist() == [0, 0, 0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "data", [np.zeros(4, "i1"), np.zeros((2, 2), "u1"), np.zeros(8, "u1")[::2], [0, 0]]
)
def test_array_of_another_type_or_layout_is_rejected(data):
    with pytest.raises(TypeError, match="data must be"):
        shift_bytes(data, 1)


def test_invalid_fields_are_rejected():
    state = create_filter()
    with pytest.raises(TypeError, match="tap must be a Tap, not Filter"):
        sum_tap(state, False)
    with pytest.raises(TypeError, match="weights"):
        Tap(gain=2)
    with pytest.raises(AttributeError, match="buffer"):
        state.buffer = np.zeros(3, "f4")


def test_pickled_and_replaced_structs_work():
    state = create_filter()
    tap = pickle.loads(pickle.dumps(state.taps[1]))
    assert sum_tap(tap.replace(gain=4), False) == 2 * sum_tap(state.taps[1], False)


def test_image_is_small_and_works_at_any_address():
    state = create_filter()
    image = pack_struct(state)
    assert len(image) < 1000
    block, moved = (allocate_aligned(get_image_size(image) // 4).view("u1") for _ in range(2))
    block.fill(255)
    assert expand_image(image, block) == len(block)
    moved[:], block[:] = block, 255
    # The view of the buffer still shares its memory, and the derived array is zero.
    assert sum_filter.load()(moved.ctypes.data) == compute_expected_total(state) + 7
    assert state.call_count == 0


def test_malformed_image_is_rejected():
    image = pack_struct(create_filter())
    block = np.zeros(get_image_size(image), "u1")
    assert expand_image(image, block[:-1]) == expand_image(image[:-1], block) == -1
    assert expand_image(image[:2], block) == expand_image(b"\1\0\0\0" + image[4:], block) == -1
