"""Tests that need a subprocess: pipes, signals, resource limits and imports."""

import io
import os
import resource
import select
import signal
import time
from pathlib import Path

import pytest
import soundfile

import vqspeech

# This is long enough for a first run to compile the kernels on a slow machine.
TIMEOUT_SECONDS = 300

pytestmark = pytest.mark.slow


@pytest.fixture
def encoded():
    data = vqspeech.encode(*soundfile.read("memo.wav"))
    Path("memo.vqs").write_bytes(data)
    return data


@pytest.fixture
def raw_pcm():
    return soundfile.read("memo.wav", dtype="int16")[0].astype("<i2").tobytes()


def wait_for_process(process, data=None):
    """Send `data`, and return the exit status, standard output and lines of standard error."""
    stdout, stderr = process.communicate(data, TIMEOUT_SECONDS)
    return process.returncode, stdout, stderr.decode().splitlines()


def restore_default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_dash_selects_standard_input_and_output(start_cli, encoded):
    assert wait_for_process(start_cli("encode - -"), Path("memo.wav").read_bytes()) == (
        0,
        encoded,
        [],
    )
    status, wav, _ = wait_for_process(start_cli("decode - -"), encoded)
    assert status == 0
    assert soundfile.read(io.BytesIO(wav))[0] == pytest.approx(
        vqspeech.decode(encoded)[0], abs=1e-4
    )


def test_stdout_redirected_to_the_input_is_rejected(start_cli, encoded):
    with open("memo.vqs", "ab") as appended:
        status, _, (line,) = wait_for_process(start_cli("decode memo.vqs -", stdout=appended))
    assert status == 1 and "memo.vqs is both" in line
    assert Path("memo.vqs").read_bytes() == encoded


def test_unsupported_output_rate_prints_one_error(start_cli, encoded):
    status, _, (line,) = wait_for_process(
        start_cli("decode memo.vqs memo.opus --sample-rate 44100")
    )
    assert status == 1 and "44100 Hz" in line


@pytest.mark.parametrize(
    ("codebook", "rate", "expected_ms"), [("speech-1", 8000, 800), ("default", 16000, 770)]
)
def test_live_pipeline_produces_output_before_end_of_input(
    start_cli, raw_pcm, codebook, rate, expected_ms
):
    encoder = start_cli(f"encode --raw 16000 - - --codebook {codebook}")
    decoder = start_cli(f"decode --raw {rate} - -", stdin=encoder.stdout)
    # After 1.3 s of input, two segments of 480 ms are expected, minus the decoder's delay.
    input_size, expected_size = 2 * 20_800, 2 * rate * expected_ms // 1000
    encoder.stdin.write(raw_pcm[:input_size])
    output = b""
    while len(output) < expected_size:
        assert select.select([decoder.stdout], [], [], TIMEOUT_SECONDS)[0]
        output += (chunk := decoder.stdout.read(expected_size))
        assert chunk
    encoder.stdin.write(raw_pcm[input_size : 2 * input_size])
    encoder.stdin.close()
    status, remaining_output, lines = wait_for_process(decoder)
    assert (status, lines, len(output + remaining_output)) == (0, [], input_size * rate // 8000)


def test_raw_and_wav_input_encode_identically(start_cli, raw_pcm, encoded):
    assert wait_for_process(start_cli("encode --raw 16000 - raw.vqs"), raw_pcm) == (0, b"", [])
    assert Path("raw.vqs").read_bytes() == encoded


def test_broken_pipe_exits_without_message(start_cli, encoded):
    reader, writer = os.pipe()
    os.close(reader)
    process = start_cli("decode memo.vqs - --raw 8000", stdout=writer)
    os.close(writer)
    assert wait_for_process(process) == (141, None, [])


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_preserves_existing_output_and_removes_temporary_file(start_cli, signal_number):
    Path("out.vqs").write_text("earlier")
    process = start_cli("encode --raw 8000 - out.vqs --force", preexec_fn=restore_default_sigint)
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(os.listdir()) < 3 and process.poll() is None:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    process.send_signal(signal_number)
    assert process.wait(TIMEOUT_SECONDS) in (-signal_number, 128 + signal_number)
    assert process.stderr.read() == b"vqspeech: interrupted\n"
    assert sorted(os.listdir()) == ["memo.wav", "out.vqs"]
    assert Path("out.vqs").read_text() == "earlier"


@pytest.mark.parametrize("name", ["out.wav", "out.mp3"])
def test_full_disk_preserves_existing_output_and_removes_temporary_file(start_cli, encoded, name):
    vqspeech.decode(encoded)  # Compile any missing kernel before the file size limit applies.
    Path(name).write_text("earlier")
    process = start_cli(
        f"decode memo.vqs {name} --force",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
    )
    status, _, (line,) = wait_for_process(process)
    assert status == 1
    assert f"cannot write {name}: File too large" in line
    assert sorted(os.listdir()) == ["memo.vqs", "memo.wav", name]
    assert Path(name).read_text() == "earlier"


def test_redirected_input_is_not_overwritten(start_cli):
    with open("memo.wav", "rb") as input_file:
        status, _, (line,) = wait_for_process(
            start_cli("encode - memo.wav --force", stdin=input_file)
        )
    assert status == 1
    assert "both an input and the output" in line


@pytest.mark.parametrize(
    ("command", "forbidden_modules"),
    [
        ("--help", "numba numpy"),
        ("encode memo.wav out.vqs", "av dask librosa matplotlib numba scipy tqdm"),
        ("decode memo.vqs out.wav", "av dask librosa matplotlib numba scipy tqdm"),
    ],
)
def test_basic_commands_avoid_slow_imports(start_cli, encoded, command, forbidden_modules):
    status, _, lines = wait_for_process(
        start_cli(command, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    )
    imported = {line.split("|")[-1].strip() for line in lines}
    assert status == 0
    assert "click" in imported
    assert not imported & set(forbidden_modules.split())


def write_to_stdin(process, data):
    """Write more than the pipe's capacity, so the command has started reading on return."""
    assert len(data) > 1 << 17
    with open(process.stdin.fileno(), "wb", closefd=False) as pipe:
        pipe.write(data)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_during_live_input_encodes_all_received_samples(
    start_cli, raw_pcm, encoded, signal_number
):
    process = start_cli("encode --raw 16000 - rec.vqs", preexec_fn=restore_default_sigint)
    write_to_stdin(process, raw_pcm)
    process.send_signal(signal_number)
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert Path("rec.vqs").read_bytes() == encoded


def test_signal_during_live_wav_input_writes_all_packets(start_cli):
    wav = bytearray(Path("memo.wav").read_bytes())
    data_length = wav.index(b"data") + 4
    wav[4:8] = wav[data_length : data_length + 4] = b"\xff" * 4
    process = start_cli(
        "encode - sent --packet-bytes 300 --tag 5", preexec_fn=restore_default_sigint
    )
    write_to_stdin(process, wav)
    process.send_signal(signal.SIGINT)
    assert process.wait(TIMEOUT_SECONDS) == 0
    assert [file.read_bytes() for file in sorted(Path("sent").iterdir())] == (
        vqspeech.encode_packets(*soundfile.read("memo.wav"), packet_bytes=300, tag=5)
    )


def test_signal_during_piped_file_discards_partial_output(start_cli):
    process = start_cli("encode - out.vqs")
    write_to_stdin(process, Path("memo.wav").read_bytes()[:-100])
    process.terminate()
    assert process.wait(TIMEOUT_SECONDS) in (-signal.SIGTERM, 128 + signal.SIGTERM)
    assert os.listdir() == ["memo.wav"]


@pytest.mark.parametrize(
    ("command", "descriptor", "expected_error"),
    [
        ("decode memo.vqs -", 1, "standard output is closed"),
        ("info memo.vqs", 1, "standard output is closed"),
        ("encode - out.vqs", 0, "standard input is closed"),
        ("decode memo.vqs out.wav", 1, None),
        ("decode . out", 2, None),
    ],
)
def test_closed_standard_stream_fails_only_if_used(
    start_cli, encoded, command, descriptor, expected_error
):
    status, _, lines = wait_for_process(start_cli(command, preexec_fn=lambda: os.close(descriptor)))
    assert (status, len(lines)) == ((1, 1) if expected_error else (0, 0))
    assert all(expected_error in line for line in lines)


def test_compile_command_succeeds(start_cli):
    assert wait_for_process(start_cli("compile")) == (0, b"", ["vqspeech: ready"])
