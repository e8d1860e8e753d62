"""Allocation of a file's total byte budget to its segments, over several encoding passes.

The first pass allocates by duration. Each later pass encodes again the segments that saturated
their budgets, with the bytes that the others left unused.
"""

import numpy as np

from vqspeech.arrays import Bool_1D, Int32_1D
from vqspeech.kernels import Struct, kernel

# A segment that uses less than this fraction of its budget would not benefit from more.
_SATURATION_FRACTION = 0.95
# Another pass is only worthwhile if more than this fraction of the payload bytes is unused.
_MIN_UNUSED_FRACTION = 0.02


class SizeAllocation(Struct):
    """The state of the passes. Each array has an element per segment, and counts payload bytes.

    Attributes:
        limits: the budgets at the maximum bit rate, which the caller sets first.
        budgets: the budgets of the current pass.
        sizes: the latest payload sizes, which the caller sets during each pass.
        is_pending: whether the current pass encodes the segment.
        capacity: the total budget.
        is_constrained: whether the current `budgets` are less than their `limits`.
    """

    limits: Int32_1D
    budgets: Int32_1D
    sizes: Int32_1D
    is_pending: Bool_1D
    segment_count: int = 0
    capacity: int = 0
    is_constrained: bool = False


def create_size_allocation(max_segments: int) -> SizeAllocation:
    """Return an allocation for up to `max_segments` segments."""
    limits, budgets, sizes = (np.zeros(max_segments, np.int32) for _ in range(3))
    return SizeAllocation(limits, budgets, sizes, np.zeros(max_segments, bool))


@kernel
def _allocate_pending_budgets(allocation: SizeAllocation) -> None:
    total_limit, available_bytes = 0, allocation.capacity
    for index in range(allocation.segment_count):
        if allocation.is_pending[index]:
            total_limit += allocation.limits[index]
        else:
            available_bytes -= allocation.sizes[index]
    allocation.is_constrained = available_bytes < total_limit
    # The limits are proportional to duration, so scaling them allocates by duration.
    cumulative_limit = allocated_bytes = 0
    for index in range(allocation.segment_count):
        if allocation.is_pending[index]:
            cumulative_limit += allocation.limits[index]
            offset = cumulative_limit * min(available_bytes, total_limit) // max(total_limit, 1)
            allocation.budgets[index], allocated_bytes = offset - allocated_bytes, offset


@kernel
def start_first_pass(allocation: SizeAllocation, segment_count: int, capacity: int) -> None:
    """Allocate `capacity` payload bytes to `segment_count` segments, whose limits are set."""
    allocation.segment_count, allocation.capacity = segment_count, capacity
    for index in range(segment_count):
        allocation.is_pending[index] = True
    _allocate_pending_budgets(allocation)


@kernel
def start_next_pass(allocation: SizeAllocation) -> bool:
    """Allocate the bytes that the last pass left unused, or return False if no pass is needed."""
    unused_bytes, pending_count, saturated_count = allocation.capacity, 0, 0
    for index in range(allocation.segment_count):
        unused_bytes -= allocation.sizes[index]
        if allocation.is_pending[index]:
            min_size = _SATURATION_FRACTION * allocation.budgets[index]
            is_saturated = allocation.sizes[index] >= min_size
            allocation.is_pending[index] = is_saturated
            pending_count, saturated_count = pending_count + 1, saturated_count + is_saturated
    is_full = unused_bytes <= _MIN_UNUSED_FRACTION * allocation.capacity
    if is_full or not allocation.is_constrained or not 0 < saturated_count < pending_count:
        return False
    _allocate_pending_budgets(allocation)
    return True
