import json
import os
import shutil
from pathlib import Path

import numpy as np
import soundfile

import vqspeech


def test_packet_directory_decodes_to_one_file_per_message(run_cli):
    os.mkdir("inbox")
    run_cli("encode memo.wav 7 --loss 0.2 --tag 7")
    run_cli("encode memo.wav 300 --max-packets 3 --tag 300 --codebook speech-1")
    assert len(os.listdir("300")) == 3
    for file in (*Path("7").iterdir(), *Path("300").iterdir()):
        if file.name != "00001.vqp":
            shutil.copy(file, f"inbox/{file.parent}-{file.name}")
    Path("inbox/stray.vqp").write_bytes(b"hello")

    log = run_cli("decode inbox out").log
    assert "skipped 1 file" in log and "2 files decoded" in log
    assert log.count("missing") == 1 and "00300.wav: missing 2.40 to 4.76 s" in log
    run_cli("decode 7 whole.wav")
    assert Path("out/00007.wav").read_bytes() == Path("whole.wav").read_bytes()
    assert soundfile.info("out/00300.wav").samplerate == 8000

    shutil.copy("300/00001.vqp", "inbox")
    assert run_cli("decode inbox out").status == 1
    assert "missing" not in run_cli("decode inbox out --force --tag 300").log
    shutil.copy("memo.wav", "out/00007.wav")
    assert "may be an original" in "".join(run_cli("decode inbox out --force").stderr_lines)
    run_cli("decode inbox more --format flac --tag 7")
    assert [file.name for file in Path("more").glob("0*")] == ["00007.flac"]
    assert "no valid packet with tag 8" in run_cli("decode inbox none --tag 8").error


def test_message_id_collision_emits_warning(run_cli, talk):
    os.mkdir("inbox")
    tag = vqspeech.Encoder(8000).tag  # A generated tag gives version 2, with no message ID.
    for name, samples in (("a", talk[:32000]), ("b", talk[-32000:])):
        for index, packet in enumerate(vqspeech.encode_packets(samples, 8000, tag=tag)):
            Path(f"inbox/{name}{index}.vqp").write_bytes(packet)
    assert f"two messages have tag {tag}" in run_cli("decode inbox out").log
    assert len(list(Path("out").glob("*.wav"))) == 2
    assert "two messages" in run_cli("decode inbox one.wav").error


def test_info_describes_a_packet(run_cli):
    run_cli("encode memo.wav sent --loss 0.2 --tag 54867")  # This tag matches the .vqs magic.
    first, *_, last = sorted(Path("sent").iterdir())
    description = json.loads(run_cli("info --json", first).stdout)
    assert (description["tag"], description["number"], description["start_seconds"]) == (
        54867,
        0,
        0,
    )
    assert description["bytes"] == first.stat().st_size
    assert "parity packet" in run_cli("info", last).stdout
    last.write_bytes(last.read_bytes()[:-1])
    assert "damaged" in run_cli("info", last).error


def test_frames_commands_match_library_output(run_cli):
    samples = soundfile.read("memo.wav", dtype="int16")[0][8000:24000]
    Path("in.raw").write_bytes(samples.tobytes())
    run_cli("frames encode in.raw out.bin --raw 16000 -b 1600")
    encoder, decoder = vqspeech.FrameEncoder(16000, 1600), vqspeech.FrameDecoder(8000, 1600)
    frames = encoder.push(samples) + encoder.flush()
    assert Path("out.bin").read_bytes() == b"".join(frames)

    assert run_cli("frames decode out.bin out.wav -b 1600").log == ""
    run_cli("frames decode out.bin out.raw -b 1600 --raw 8000")
    expected = np.concatenate([*map(decoder.push, frames), decoder.flush()])
    for decoded in (soundfile.read("out.wav")[0], np.fromfile("out.raw", "<i2") / 32768):
        np.testing.assert_allclose(decoded, expected, atol=1e-4)
    assert "ends within a frame" in run_cli("frames decode out.bin other.wav").log
    assert "another file type" in run_cli("frames decode memo.wav wrong.wav").error
    assert "never replaces" in run_cli("frames encode out.wav memo.wav --force").error
