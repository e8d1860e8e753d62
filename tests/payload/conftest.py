import numpy as np
import pytest

from vqspeech import Codebook
from vqspeech.payload.side_info import SideInfo
from vqspeech.payload.variable_rate import PayloadSymbols


@pytest.fixture(scope="session")
def model():
    """The payload model of a released codebook, which has all four streams."""
    return Codebook.load("wideband-1").payload_model


@pytest.fixture
def symbols(model):
    """Symbols of 12 blocks with every voicing mode and 0 to 4 stages, chosen without a search."""
    levels = np.repeat(np.int32([30, 0, 45]), [5, 3, 4])
    side_info = SideInfo(levels, np.int32([0, 1, 1, 0, 2, 2, 3, 3, 3, 0, 0, 0]), 2, 5)
    indices = []
    for stream in model.streams:
        block, stage = np.ogrid[:12, : len(stream.stage_sizes)]
        codewords = (37 * block + 101 * stage + 11) % stream.stage_sizes
        indices.append(np.where(stage < (3 * block + 2) % 5, codewords, -1).astype(np.int32))
    return PayloadSymbols(side_info, indices, enhancement_class=3)
