from dataclasses import replace

import numpy as np
import pytest

import vqspeech
from vqspeech.codec import read_segments
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.synthesis.pipeline import create_synthesis_state, reset_synthesis, synthesize_blocks
from vqspeech.synthesis.snapshot import copy_synthesis_state


@pytest.mark.parametrize("start", [0, 20])
def test_restored_state_gives_the_same_samples(talk, start):
    codebook, (segment,) = read_segments(vqspeech.encode(talk[:16000], 8000, codebook="realtime-1"))
    parameters = codebook.payload_model.decode(segment.payload, 50)
    blocks = BlockBuffer.from_parameters(replace(parameters, low_cuts=np.arange(50) // 7 % 3))
    tables = codebook.synthesis_tables
    state, snapshot = create_synthesis_state(tables), create_synthesis_state(tables)

    def synthesize_range(first, stop):
        samples = np.zeros(50 * 640, np.float32)
        return samples[: synthesize_blocks(tables, state, blocks, first, stop, samples)]

    reset_synthesis(tables, state, 0, 0, 0, True)
    synthesize_range(0, start)
    copy_synthesis_state(tables, snapshot, state)
    expected = synthesize_range(start, 40)
    synthesize_range(10, 13)
    copy_synthesis_state(tables, state, snapshot)
    assert expected.std() > 0.005
    np.testing.assert_array_equal(synthesize_range(start, 40), expected)
