"""vqs_decode and vqs_encode, run as a user would run them."""

import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile
from pystoi import stoi

import vqspeech
from vqspeech.audio import resample

from ..formats import frozen
from .builds import run_command, run_unchecked

pytestmark = pytest.mark.slow

START_TIMEOUT_SECONDS = 60


@pytest.fixture
def clip(speech):
    return speech[:48_000]


@pytest.fixture
def work_directory(native_directory, tmp_path, clip, monkeypatch):
    """Change to a directory with links to the built files, speech.wav and speech.vqs."""
    for path in native_directory.iterdir():
        (tmp_path / path.name).symlink_to(path)
    soundfile.write(tmp_path / "speech.wav", clip, 16000)
    (tmp_path / "speech.vqs").write_bytes(vqspeech.encode(clip, 16000))
    monkeypatch.chdir(tmp_path)
    return tmp_path


def encode_wav(input_path, **options):
    return run_command("./vqs_encode", "wideband-2.vqm", input_path, "-", 1100, **options)


def test_decoded_file_matches_python(work_directory):
    assert run_command("./vqs_decode", "wideband-2.vqm", "speech.vqs", "output.wav") == b""
    samples, rate = soundfile.read("output.wav")
    expected, expected_rate = vqspeech.decode((work_directory / "speech.vqs").read_bytes())
    assert rate == expected_rate
    np.testing.assert_allclose(samples, expected, atol=2e-3)


def test_exported_model_decodes_a_file_with_an_embedded_codebook(work_directory):
    path = frozen.V1.with_name("v2") / "embedded.vqs"
    run_command(sys.executable, "-m", "vqspeech", "export", path, "-o", "own.vqm")
    run_command("./vqs_decode", "own.vqm", path, "output.wav")
    assert soundfile.info("output.wav").frames == vqspeech.describe(path.read_bytes())["samples"]


def test_file_of_two_codebooks_decodes_with_both_models(work_directory, talk):
    data = (work_directory / "speech.vqs").read_bytes() + vqspeech.encode(talk[:8000], 8000)
    run_command("./vqs_decode", "wideband-2.vqm", "narrowband-2.vqm", "-", "output.wav", input=data)
    assert soundfile.info("output.wav").duration == 4


@pytest.mark.parametrize(
    ("rate", "gains", "container", "subtype"),
    [
        (44100, [1, 1], "WAV", "PCM_16"),
        (48000, [1, -1], "WAVEX", "PCM_24"),
        (96000, [0, 1, 0, 0, 0, 1], "WAVEX", "PCM_32"),
        (22050, [1], "WAV", "FLOAT"),
        (16000, [1], "RF64", "DOUBLE"),
        (11025, [2], "WAV", "PCM_U8"),
        (8000, [1], "WAV", "ULAW"),
        (8000, [1], "WAV", "ALAW"),
    ],
)
def test_wav_format_is_read(work_directory, clip, rate, gains, container, subtype):
    channels = np.outer(resample(clip, 16000, rate), gains)
    soundfile.write("input.wav", channels, rate, subtype, format=container)
    samples, _ = vqspeech.decode(encode_wav("input.wav"))
    assert len(samples) == len(clip)
    assert stoi(clip, samples, 16000, extended=True) > 0.7
    assert samples.std() == pytest.approx(np.abs(gains).mean() * clip.std(), rel=0.25)


def test_wav_header_variants_give_the_same_file(work_directory):
    data, expected = (work_directory / "speech.wav").read_bytes(), encode_wav("speech.wav")
    odd_chunk = b"LIST" + (2001).to_bytes(4, "little") + bytes(2002)
    for variant in (
        data[:36] + odd_chunk + data[36:] + odd_chunk,
        *(data[:40] + size + data[44:] for size in (bytes(4), b"\xff" * 4)),
    ):
        assert encode_wav("-", input=variant) == expected


def test_truncated_wav_is_encoded_with_a_warning(work_directory):
    data = (work_directory / "speech.wav").read_bytes()[: 44 + 32_001]
    result = run_unchecked("./vqs_encode", "wideband-2.vqm", "-", "-", 600, input=data)
    assert b"warning" in result.stderr
    assert len(vqspeech.decode(result.stdout)[0]) == 16000


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("vqs_decode", "usage: vqs_decode MODEL [CODEBOOK.vqb] INPUT.vqs OUTPUT.wav"),
        ("vqs_decode missing.vqm speech.vqs output", "missing.vqm: No such file"),
        ("vqs_decode speech.vqs speech.vqs output", "speech.vqs: the model is damaged"),
        ("vqs_decode own.vqb speech.vqs output", "own.vqb: a codebook is not a model"),
        ("vqs_decode speech-1.vqm speech.vqs output", "pass wideband-2.vqm"),
        ("vqs_decode wideband-2.vqm speech.wav output", "speech.wav: the data is not a .vqs file"),
        ("vqs_decode wideband-2.vqm truncated.vqs output", "truncated.vqs: the file is truncated"),
        ("vqs_decode wideband-2.vqm . output", "Is a directory"),
        ("vqs_decode wideband-2.vqm speech.vqs missing/output", "missing/output: No such file"),
        ("vqs_decode wideband-2.vqm speech.vqs ./speech.vqs", "would replace an input"),
        ("vqs_encode wideband-2.vqm speech.wav output", "usage: vqs_encode MODEL"),
        ("vqs_encode wideband-2.vqm speech.wav output 0", 'from 250 to 16000 bit/s, not "0"'),
        ("vqs_encode wideband-2.vqm speech.wav output 600k", 'not "600k"'),
        ("vqs_encode wideband-2.vqm speech.vqs output 600", "speech.vqs: not a WAV file"),
        ("vqs_encode wideband-2.vqm truncated.wav output 600", "ends before its samples"),
        ("vqs_encode wideband-2.vqm adpcm.wav output 600", "encoding 0x0011"),
        ("vqs_encode wideband-2.vqm 100hz.wav output 600", "cannot resample from 100 Hz"),
        ("vqs_encode wideband-2.vqm nan.wav output 600", "nan.wav: a sample is NaN"),
    ],
)
def test_error_is_reported_and_leaves_no_output(work_directory, clip, command, message):
    for name in ("vqs", "wav"):
        data = (work_directory / f"speech.{name}").read_bytes()
        (work_directory / f"truncated.{name}").write_bytes(data[:30])
    (work_directory / "own.vqb").symlink_to(frozen.V1 / "small.vqb")
    soundfile.write("adpcm.wav", clip, 16000, "IMA_ADPCM")
    soundfile.write("100hz.wav", clip[:100], 100)
    soundfile.write("nan.wav", np.append(clip, np.nan), 16000, "FLOAT")
    paths = set(work_directory.iterdir())
    result = run_unchecked(*f"./{command}".split())
    assert result.returncode == (2 if "usage" in message else 1)
    assert message in result.stderr.decode()
    assert set(work_directory.iterdir()) == paths


def test_write_failure_keeps_the_previous_output(work_directory):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    (work_directory / "output.wav").write_text("previous")
    command = "./vqs_decode", "wideband-2.vqm", "speech.vqs", "output.wav"
    assert (
        b"output.wav: File too large" in run_unchecked(*command, preexec_fn=limit_file_size).stderr
    )
    assert [path.read_text() for path in work_directory.glob("output*")] == ["previous"]


def test_linked_output_is_replaced_only_on_success_and_keeps_its_mode(work_directory, clip):
    target, link = work_directory / "target.vqs", work_directory / "link.vqs"
    target.write_text("previous")
    target.chmod(0o600)
    link.symlink_to(target.name)
    soundfile.write("nan.wav", np.append(clip, np.nan), 16000, "FLOAT")
    assert run_unchecked("./vqs_encode", "wideband-2.vqm", "nan.wav", link, 1100).returncode == 1
    assert target.read_bytes() == b"previous"
    run_command("./vqs_encode", "wideband-2.vqm", "speech.wav", link, 1100)
    assert link.is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (encode_wav("speech.wav"), 0o600)


def test_descriptor_path_is_written_in_place(work_directory):
    with open("output.vqs", "w+b") as file:
        command = "./vqs_encode", "wideband-2.vqm", "speech.wav", f"/dev/fd/{file.fileno()}", 1100
        run_command(*command, pass_fds=[file.fileno()])
        assert file.read() == encode_wav("speech.wav")


def test_termination_leaves_no_output(work_directory, three_hour_file):
    (work_directory / "long.vqs").write_bytes(three_hour_file)
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with subprocess.Popen(["./vqs_decode", "wideband-2.vqm", "long.vqs", "output.wav"]) as process:
        while not any(work_directory.glob("output*")) and time.monotonic() < deadline:
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert not any(work_directory.glob("output*"))
