import numpy as np
import pytest

from vqspeech import load_config
from vqspeech.dsp.parameters import BlockBuffer, copy_blocks


@pytest.fixture(params=["default", "narrowband", "classic"])
def buffer(request):
    """A buffer of 8 blocks, in which every value of block n is n."""
    buffer = BlockBuffer.allocate(load_config(request.param), 8)
    for array in list_arrays(buffer):
        array.T[...] = np.arange(8)
    return buffer


def list_arrays(buffer):
    return [array for array in vars(buffer.to_parameters()).values() if array is not None]


@pytest.mark.parametrize(
    ("destination_start", "source_start", "expected"),
    [(3, 1, [0, 1, 2, 1, 2, 3, 4, 7]), (0, 2, [2, 3, 4, 5, 4, 5, 6, 7])],
)
def test_overlapping_blocks_are_copied(buffer, destination_start, source_start, expected):
    copy_blocks(buffer, destination_start, buffer, source_start, 4)
    for array in list_arrays(buffer):
        assert (expected == array.T).all()


def test_conversion_to_parameters_and_back_shares_memory(buffer):
    converted = BlockBuffer.from_parameters(buffer.to_parameters(2, 5))
    assert converted.stft_spectra.shape == (3, buffer.stft_spectra.shape[1])
    for view, array in zip(list_arrays(converted), list_arrays(buffer), strict=True):
        assert np.shares_memory(view, array)
        np.testing.assert_array_equal(view, array[2:5])
