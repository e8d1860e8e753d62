import numpy as np
import pytest

from vqspeech.core.size_allocation import create_size_allocation, start_first_pass, start_next_pass


@pytest.mark.parametrize(
    ("capacity", "demands", "expected_passes"),
    [
        (500, [999, 999, 999], [[200, 200, 100]]),
        (500, [20, 999, 999], [[200, 200, 100], [0, 320, 160]]),
        (500, [20, 250, 999], [[200, 200, 100], [0, 320, 160], [0, 0, 200]]),
        (500, [10, 10, 10], [[200, 200, 100]]),
        (5000, [20, 999, 999], [[400, 400, 200]]),
    ],
)
def test_passes_give_unused_bytes_to_saturated_segments(capacity, demands, expected_passes):
    """Each segment's payload is the lesser of its budget and its entry in `demands`."""
    allocation, passes = create_size_allocation(3), []
    allocation.limits[:] = 400, 400, 200
    start_first_pass(allocation, 3, capacity)
    while not passes or start_next_pass(allocation):
        passes.append((allocation.budgets * allocation.is_pending).tolist())
        np.minimum(allocation.budgets, demands, out=allocation.sizes, where=allocation.is_pending)
    assert passes == expected_passes
