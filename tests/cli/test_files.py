import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.codebook import resolve_codebook
from vqspeech.codec.arguments import get_stream_info
from vqspeech.container.file_format import serialize_record
from vqspeech.container.segment import Segment


def test_command_output_matches_library_output(run_cli):
    assert run_cli("encode memo.wav memo.vqs --bitrate 700").log == ""
    data = Path("memo.vqs").read_bytes()
    assert data == vqspeech.encode(*soundfile.read("memo.wav"), bitrate=700)
    os.rename("memo.vqs", "renamed.wav")
    assert run_cli("decode renamed.wav out.flac").log == ""
    samples, rate = soundfile.read("out.flac")
    assert (soundfile.info("out.flac").format, rate, len(samples)) == ("FLAC", 16000, 113600)
    np.testing.assert_allclose(samples, vqspeech.decode(data)[0], atol=2**-15)


def test_resampled_output_is_independent_of_thread_count(run_cli):
    samples, rate = soundfile.read("memo.wav")
    soundfile.write("long.wav", np.tile(samples, 4), rate)
    for threads in (1, 3):
        run_cli(f"encode long.wav {threads}.vqs --threads {threads}")
        run_cli(f"decode {threads}.vqs {threads}.wav --threads {threads} --sample-rate 44100")
    assert Path("1.vqs").read_bytes() == Path("3.vqs").read_bytes()
    assert Path("1.wav").read_bytes() == Path("3.wav").read_bytes()
    assert soundfile.info("1.wav").frames == 4 * 313110


def test_max_bytes_uses_most_of_the_budget(run_cli):
    assert run_cli("encode memo.wav memo.vqs --max-bytes 340").log == ""
    assert 0.9 * 340 <= os.path.getsize("memo.vqs") <= 340


def test_output_above_full_scale_is_attenuated_unless_float(run_cli):
    samples, rate = soundfile.read("memo.wav")
    soundfile.write("loud.wav", samples * 16, rate, "FLOAT")
    run_cli("encode loud.wav loud.vqs")
    assert "attenuated" in run_cli("decode loud.vqs scaled.wav").log
    assert run_cli("decode loud.vqs kept.wav --float").log == ""
    scaled, kept = soundfile.read("scaled.wav")[0], soundfile.read("kept.wav")[0]
    assert kept.std() == pytest.approx(16 * samples.std(), rel=0.15)
    np.testing.assert_allclose(scaled, 0.98 * kept / np.abs(kept).max(), atol=2**-15)


def test_overwrite_requires_force_and_excludes_inputs(run_cli):
    Path("out").write_text("earlier")
    assert "--force" in run_cli("encode memo.wav out").error
    assert Path("out").read_text() == "earlier"
    assert run_cli("encode memo.wav out --force").log == ""
    assert "both an input and the output" in run_cli("encode memo.wav ./memo.wav --force").error
    assert "both an input and the output" in run_cli("decode out out --force").error


def test_corrupt_file_is_rejected_and_salvage_preserves_timing(run_cli):
    run_cli("encode memo.wav memo.vqs --segment-ms 1000")
    run_cli("decode memo.vqs whole.wav")
    data = bytearray(Path("memo.vqs").read_bytes())
    data[len(data) // 2] ^= 1
    Path("memo.vqs").write_bytes(data)
    Path("out.wav").write_text("earlier")
    assert "memo.vqs" in run_cli("decode memo.vqs out.wav --force").error
    assert Path("out.wav").read_text() == "earlier"
    assert "missing 3.00 to 4.00 s" in run_cli("decode memo.vqs out.wav --force --salvage").log
    intact, salvaged = soundfile.read("whole.wav")[0], soundfile.read("out.wav")[0]
    assert len(salvaged) == len(intact)
    assert not salvaged[50_000:62_000].any()
    assert salvaged[72_000:].std() == pytest.approx(intact[72_000:].std(), rel=0.05)


def test_info_describes_encoded_files_and_codebooks(run_cli):
    run_cli("encode memo.wav memo.vqs")
    description = json.loads(run_cli("info memo.vqs --json").stdout)
    assert (description["seconds"], description["bytes"]) == (7.1, os.path.getsize("memo.vqs"))
    assert description["codebook"] in run_cli("info default").stdout


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("encode gone.wav out", "gone.wav"),
        ("encode memo.wav out --bitrate 16001", "bit/s"),
        ("encode memo.wav out --bitrate fast", "--bitrate"),
        ("encode memo.wav out --max-bytes 20", "least"),
        ("encode memo.wav out --max-bytes 500 --packet-bytes 50", "together"),
        ("encode memo.wav out --tag 3", "--packet-bytes"),
        ("encode memo.wav out --raw 8", "Hz"),
        ("encode memo.wav out --threads 0", "--threads"),
        ("encode memo.wav out --codebook memo.wav", "codebook"),
        ("encode memo.wav no/directory/out", "no directory"),
        ("encode memo.wav", "OUT"),
        ("decode memo.wav out.wav", "not a .vqs"),
        ("decode gone.vqs out.wav", "gone.vqs"),
        ("decode memo.wav memo.wav out.wav", "only packets"),
        ("decode memo.wav out.wav --sample-rate 8", "Hz"),
        ("info memo.wav", "neither"),
        ("info .", "directory"),
        ("squash memo.wav", "squash"),
    ],
)
def test_invalid_command_prints_one_error_and_writes_no_output(run_cli, command, expected_message):
    assert expected_message in run_cli(command).error
    assert os.listdir() == ["memo.wav"]


def test_control_characters_in_file_name_are_escaped(run_cli):
    assert r"a\n\x1b[2J.wav" in run_cli("encode", "a\n\x1b[2J.wav", "out").error


def test_every_listed_command_has_help(run_cli):
    listing = run_cli("--help").stdout.split("Commands:")[1]
    names = [line.split()[0] for line in listing.strip().splitlines()]
    assert {"encode", "decode", "train", "info"} <= set(names)
    for name in names:
        assert f"Usage: vqspeech {name}" in run_cli(f"{name} --help").stdout


@pytest.mark.parametrize(
    "command",
    [
        "encode memo.wav {}",
        "decode given.vqs {} --raw 8000",
        "train memo.wav -o {}",
        "train memo.wav -o new.vqb --curve {}",
        "report memo.wav --json {}",
        "report memo.wav --csv {}",
        "compare memo.wav memo.wav --html {}",
        "classify memo.wav --codebook default --json {}",
    ],
)
def test_force_does_not_overwrite_another_file_type(run_cli, command):
    wav_bytes = Path("memo.wav").read_bytes()
    recordings = {
        "two.wav": wav_bytes,
        "bare": wav_bytes,
        "cut.m4a": b"damaged",
        "take.raw": wav_bytes[44:],
    }
    codebooks = {
        "own.vqb": resolve_codebook("speech-1").to_bytes(),
        "own": resolve_codebook("speech-1").to_bytes(),
    }
    encoded = {"talk.vqs": vqspeech.encode(np.zeros(80), 8000)}
    replaceable_files = {"encode m": encoded, "decode g": recordings}.get(command[:8], {})
    replaceable_files = codebooks if command.endswith("-o {}") else replaceable_files
    for name, data in (recordings | codebooks | encoded | {"0.vqp": b"packet"}).items():
        if name not in replaceable_files:
            Path(name).write_bytes(data)
            assert "never replaces" in run_cli(command.format(name), "--force").error
            assert Path(name).read_bytes() == data


@pytest.mark.parametrize("output_args", ["out.wav", "out.wav --salvage", "out.raw --raw 8000"])
def test_file_exceeding_free_space_is_rejected_before_decoding(run_cli, monkeypatch, output_args):
    stream = get_stream_info(resolve_codebook("speech-1"))
    blocks = 100_000 // stream.block_samples
    records = [
        serialize_record(Segment(n * blocks, blocks * stream.block_samples, n == 3999, b""), stream)
        for n in range(4000)
    ]
    if "--salvage" in output_args:
        records[1] = b"damage"
    Path("long.vqs").write_bytes(b"".join(records))
    usage = shutil.disk_usage(".")._replace(free=700_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(vqspeech.codec.DecodedStream, "__iter__", None)
    assert " needs " in run_cli(f"decode long.vqs {output_args}").error
    assert sorted(os.listdir()) == ["long.vqs", "memo.wav"]


def test_track_option_selects_audio_track(run_cli):
    tones = [(8000 * np.sin(step * np.arange(4000))).astype(np.int16) for step in (0.1, 0.3)]
    with av.open("two.mkv", "w") as container:
        tracks = [container.add_stream("pcm_s16le", 8000, layout="mono") for _ in tones]
        for track, tone in zip(tracks, tones, strict=True):
            frame = av.AudioFrame.from_ndarray(tone[None], "s16", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            container.mux([*track.encode(frame), *track.encode(None)])
    assert run_cli("encode two.mkv second.vqs --track 2").log == ""
    assert Path("second.vqs").read_bytes() == vqspeech.encode(tones[1], 8000)
    assert "no audio track 3" in run_cli("encode two.mkv third.vqs --track 3").error


@pytest.mark.parametrize("output_args", ["out.wav", "out.raw --raw 8000"])
def test_packets_exceeding_free_space_are_rejected_before_decoding(
    run_cli, monkeypatch, output_args
):
    assert run_cli("encode memo.wav box --packet-bytes 200 --codebook speech-1").log
    usage = shutil.disk_usage(".")._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr("vqspeech.codec.decoder.StreamDecoder._decode_batch", None)
    assert "needs 0.1 MB" in run_cli(f"decode box {output_args}").error
    assert sorted(os.listdir()) == ["box", "memo.wav"]


def test_quality_and_keep_noise_are_passed_to_the_encoder(run_cli):
    samples, rate = soundfile.read("memo.wav")
    noisy = samples + np.random.default_rng(0).normal(0, samples.std() / 2, len(samples))
    soundfile.write("noisy.wav", noisy, rate, "DOUBLE")
    assert run_cli("encode noisy.wav cleaned.vqs --quality 3.5").log == ""
    assert run_cli("encode noisy.wav kept.vqs --quality 3.5 --keep-noise").log == ""
    cleaned, kept = Path("cleaned.vqs").read_bytes(), Path("kept.vqs").read_bytes()
    assert cleaned == vqspeech.encode(noisy, rate, quality=3.5)
    assert kept == vqspeech.encode(noisy, rate, quality=3.5, denoise=False) != cleaned
    assert "quality" in run_cli("encode noisy.wav other.vqs --quality 11").error
