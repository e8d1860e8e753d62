"""A command must not import the modules or load the codebooks that it does not use."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import vqspeech

TIMEOUT_SECONDS = 600
PROGRAM = """
import json, pathlib, sys
from vqspeech.cli import main

opened_paths = []
sys.addaudithook(lambda event, arguments: event == "open" and opened_paths.append(arguments[0]))
try:
    main()
finally:
    codebooks = [pathlib.Path(path).stem for path in opened_paths if str(path).endswith(".vqb")]
    pathlib.Path("loaded.json").write_text(json.dumps([list(sys.modules), codebooks]))
"""
UNUSED_LIBRARIES = ["av", "csv", "difflib", "numba", "scipy", "soxr", "tomllib"]
DIRECTORY_MODULES = ["audio.corpus", "audio.file_list", "batch.convert", "batch.update"]
ENCODER_MODULES = ["analysis", "quantization", "codec.encoder"]
DECODER_MODULES = ["codec.decoder", "synthesis.pipeline"]
PACKET_MODULES = ["codec.packet_encoding", "codec.reassembly", "codec.message_tags"]
FILE_MODULES = ["codec.file_encoding", "codec.file_decoding"]


@pytest.fixture(autouse=True)
def create_inputs(talk, tmp_path, monkeypatch):
    """Write a short recording in each format, at the default codebook's sample rate."""
    monkeypatch.chdir(tmp_path)
    samples = talk[8000:16000]
    vqspeech.write_audio("in.wav", samples, 16000)
    Path("in.vqs").write_bytes(vqspeech.encode(samples, 16000))
    Path("packets").mkdir()
    for index, packet in enumerate(vqspeech.encode_packets(samples, 16000)):
        Path("packets", f"{index}.vqp").write_bytes(packet)
    encoder = vqspeech.FrameEncoder(16000, codebook="wideband-2")
    Path("in.bin").write_bytes(b"".join([*encoder.push(samples), *encoder.flush()]))


@pytest.mark.parametrize(
    ("command", "unused_modules"),
    [
        ("encode in.wav out.vqs", [*DECODER_MODULES, *PACKET_MODULES, "codec.file_reader"]),
        ("decode in.vqs out.wav", [*ENCODER_MODULES, *PACKET_MODULES]),
        ("decode packets out.wav", ENCODER_MODULES),
        ("info in.vqs", [*ENCODER_MODULES, *DECODER_MODULES, *PACKET_MODULES]),
        ("verify in.vqs", [*ENCODER_MODULES, *DECODER_MODULES, *PACKET_MODULES]),
        ("frames encode in.wav out.bin --codebook wideband-2", DECODER_MODULES + FILE_MODULES),
        ("frames decode in.bin out.wav --codebook wideband-2", ENCODER_MODULES + FILE_MODULES),
    ],
)
def test_command_loads_only_what_it_uses(command, unused_modules):
    arguments = [sys.executable, "-c", PROGRAM, *command.split()]
    subprocess.run(arguments, check=True, timeout=TIMEOUT_SECONDS)
    modules, codebooks = json.loads(Path("loaded.json").read_text())
    forbidden = [f"vqspeech.{name}" for name in unused_modules + DIRECTORY_MODULES]
    assert [name for name in forbidden + UNUSED_LIBRARIES if name in modules] == []
    assert codebooks == ["wideband-2"]


@pytest.mark.parametrize(("source", "expected_status"), [("in.vqs", 0), ("missing.vqs", 1)])
def test_process_runs_exit_handlers_and_flushes_their_output(source, expected_status):
    program = """
import atexit, sys
from vqspeech.__main__ import run_process

def register_handler(event, arguments):
    if event == "import" and arguments[0] == "click":
        atexit.register(print, "handler", end="")

sys.addaudithook(register_handler)
run_process()
"""
    arguments = [sys.executable, "-c", program, "info", source]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert result.returncode == expected_status
    assert result.stdout.endswith("handler")
