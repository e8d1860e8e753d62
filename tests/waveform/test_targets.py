import os
import subprocess
import sys

import pytest

import vqspeech
from vqspeech.kernels.targets import list_supported_targets

# This prints a hash of the coefficients that random payloads decode to.
SCRIPT = """
import hashlib
import numpy as np
from vqspeech.codebook import Codebook
from vqspeech.dsp.parameters import BlockBuffer
from vqspeech.entropy.range_coder import RangeCoder, start_decoding
from vqspeech.waveform.buffers import WaveformBlocks, WaveformWorkspace
from vqspeech.waveform.coding import read_waveform

digest, generator, coder, coded_count = hashlib.sha256(), np.random.default_rng(0), RangeCoder(), 0
for name in ("wideband-2", "narrowband-2") * 10:
    codebook = Codebook.load(name)
    tables, payload = codebook.waveform_tables, generator.bytes(4000)
    blocks = BlockBuffer.from_parameters(codebook.payload_model.decode(payload[::-1], 100))
    layer = WaveformBlocks.allocate(tables, 100)
    start_decoding(coder, payload)
    read_waveform(tables, WaveformWorkspace.allocate(tables), blocks, 100, coder, payload, layer)
    digest.update(layer.coefficients.tobytes())
    coded_count += int(layer.is_coded.sum())
assert coded_count > 500
print(digest.hexdigest())
"""


@pytest.mark.slow
def test_every_target_decodes_the_same_bits():
    directory = os.path.dirname(os.path.dirname(vqspeech.__file__))
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", SCRIPT],
            cwd=directory,
            env=os.environ | {"VQSPEECH_TARGET": target.name},
        )
        for target in list_supported_targets()
    }
    assert len(digests) == 1
