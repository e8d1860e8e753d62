"""Decoding bytes must import neither the encoder nor the libraries that it does not call."""

import subprocess
import sys

import pytest

import vqspeech

PROGRAM = """
import sys
from pathlib import Path
import vqspeech

data, packet, fixed_rate_data = (Path(name).read_bytes() for name in sys.argv[1:])
outputs = [
    vqspeech.decode(data)[0],
    vqspeech.decode(fixed_rate_data)[0],
    vqspeech.salvage(data, start=0.1)[0],
    vqspeech.decode_packets([packet])[0],
    vqspeech.Decoder().push(packet),
]
frame_decoder = vqspeech.FrameDecoder(16000)
outputs += map(frame_decoder.push, [bytes(frame_decoder.frame_bytes), None])
assert all(map(len, outputs)) and vqspeech.describe(data)["checked"]
print(*sys.modules)
"""


@pytest.mark.slow
def test_decoding_imports_no_unused_modules(talk, fixed_rate_codebook, tmp_path):
    samples = talk[8000:12000]
    inputs = {
        "wideband.vqs": vqspeech.encode(samples, 8000, codebook="wideband-1"),
        "message.bin": vqspeech.encode_packets(samples, 8000)[0],
        "fixed_rate.vqs": vqspeech.encode(
            samples, 8000, codebook=fixed_rate_codebook, embed_codebook=True
        ),
    }
    for name, data in inputs.items():
        (tmp_path / name).write_bytes(data)
    command = [sys.executable, "-c", PROGRAM, *(str(tmp_path / name) for name in inputs)]
    modules = subprocess.check_output(command, text=True, timeout=600).split()
    assert "vqspeech.codec.decoder" in modules
    forbidden = ("vqspeech.analysis", "vqspeech.quantization", "vqspeech.batch")
    forbidden += ("numba", "scipy", "click", "soundfile", "soxr", "tomllib")
    assert [module for module in modules if module.startswith(forbidden)] == []
