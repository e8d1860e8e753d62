import os
import shutil
from pathlib import Path

import pytest
import soundfile

import vqspeech


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("[!.]*.*"))


@pytest.fixture
def recordings(sample):
    Path("in/deep").mkdir(parents=True)
    for number, name in enumerate(["take.1.wav", "deep/b.WAV", "deep/b.flac", "bare"], start=1):
        shutil.copy(sample / "cards" / f"00{number}.wav", f"in/{name}")
    Path("in/README.txt").write_text("Four takes.")
    Path("in/._take.1.wav").write_bytes(bytes(4096))


def test_directory_round_trip_preserves_structure(run_cli, recordings):
    assert "4 files encoded, 0 failed, 2 skipped" in run_cli("encode in coded").log
    assert list_files("coded") == ["bare.vqs", "deep/b.WAV.vqs", "deep/b.flac.vqs", "take.1.vqs"]
    expected = vqspeech.encode(*soundfile.read("in/take.1.wav"))
    assert Path("coded/take.1.vqs").read_bytes() == expected
    os.rename("coded/bare.vqs", "coded/bare.bin")
    assert run_cli("decode coded out --format flac --quiet").log == ""
    assert list_files("out") == ["bare.flac", "deep/b.WAV.flac", "deep/b.flac.flac", "take.1.flac"]
    assert soundfile.info("out/bare.flac").duration == soundfile.info("in/bare").duration


def test_invalid_file_sets_exit_status_and_others_are_converted(run_cli, recordings):
    Path("in/bad.wav").write_text("not sound")
    result = run_cli("encode in coded --quiet")
    assert "in/bad.wav" in result.error
    assert len(list_files("coded")) == 4
    Path("coded/bare.vqs").write_text("not speech")
    assert "coded/bare.vqs" in run_cli("decode coded out --quiet").error
    assert len(list_files("out")) == 3


def test_existing_output_is_preserved_and_others_are_converted(run_cli, recordings):
    Path("coded").mkdir()
    Path("coded/bare.vqs").write_text("earlier")
    assert "--force" in run_cli("encode in coded --quiet").error
    assert (Path("coded/bare.vqs").read_text(), len(list_files("coded"))) == ("earlier", 4)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("encode in out --bitrate 16001", "bit/s"),
        ("encode in memo.wav", "not a directory"),
        ("encode in -", "not a directory"),
        ("encode empty out", "no audio"),
        ("decode in out", "no encoded files"),
    ],
)
def test_directory_level_error_is_reported_once(run_cli, recordings, command, expected_message):
    os.mkdir("empty")
    assert expected_message in run_cli(command).error
    assert not os.path.exists("out")


def test_packet_files_round_trip_and_loss_is_reported(run_cli):
    run_cli("encode memo.wav sent --packet-bytes 100 --packet-ms 1000 --bitrate 600 --tag 7")
    files = sorted(Path("sent").iterdir())
    assert [file.read_bytes() for file in files] == vqspeech.encode_packets(
        *soundfile.read("memo.wav"), bitrate=600, packet_bytes=100, packet_ms=1000, tag=7
    )
    assert run_cli("decode sent all.wav").log == ""
    assert run_cli("decode", *reversed(files), files[0], "shuffled.wav").log == ""
    assert Path("all.wav").read_bytes() == Path("shuffled.wav").read_bytes()

    files[2].write_bytes(b"damaged in transit")
    assert "damaged" in run_cli("decode sent lossy.wav").error
    assert "missing 2.00 to 3.00 s" in run_cli("decode sent lossy.wav --salvage").log
    assert soundfile.info("lossy.wav").frames == 113600


def test_new_message_removes_all_previous_packets(run_cli):
    run_cli("encode memo.wav sent --packet-bytes 50")
    Path("sent/notes.txt").write_text("mine")
    assert "--force" in run_cli("encode memo.wav sent --packet-bytes 600").error
    assert "2 packets" in run_cli("encode memo.wav sent --packet-bytes 600 --force").log
    assert sorted(os.listdir("sent")) == ["00000.vqp", "00001.vqp", "notes.txt"]


def test_tag_selects_message_from_packets_with_any_suffix(run_cli):
    os.mkdir("inbox")
    for tag in (1, 2):
        run_cli(f"encode memo.wav {tag} --packet-bytes 300 --tag {tag}")
        for file in Path(str(tag)).iterdir():
            file.rename(f"inbox/{tag}-{file.stem}.sbd")
    assert "tag" in run_cli("decode inbox out.wav --packets").error
    assert run_cli("decode inbox out.wav --tag 2").log == ""
    assert soundfile.info("out.wav").frames == 113600


def test_directory_decode_overwrites_decoded_files_but_not_originals(run_cli, sample):
    os.mkdir("d")
    original = Path(shutil.copy(sample / "cards" / "001.wav", "d/a.wav")).read_bytes()
    run_cli("encode d d")
    shutil.copy("d/a.vqs", "d/b.vqs")
    assert "d/a.wav may be an original" in run_cli("decode d d -f -q").error
    assert Path("d/a.wav").read_bytes() == original

    os.rename("d/a.wav", "a.wav")
    assert run_cli("decode d d -f -q --sample-rate 8000").log == ""
    assert soundfile.info("d/b.wav").samplerate == 8000
    soundfile.write("d/a.wav", soundfile.read("d/a.wav")[0][::-1], 16000)
    assert "d/a.wav may be an original" in run_cli("decode d d -f -q").error
    assert soundfile.info("d/b.wav").samplerate == 16000


def test_subdirectory_can_be_decoded_again(run_cli, recordings):
    run_cli("encode in coded"), run_cli("decode coded out")
    assert run_cli("decode coded/deep out/deep -f -q").log == ""


@pytest.mark.slow
def test_new_source_with_same_stem_creates_no_duplicate_output(run_cli, sample):
    os.mkdir("in")
    shutil.copy(sample / "cards" / "001.wav", "in/memo.wav")
    run_cli("encode in coded")
    shutil.copy(sample / "cards" / "002.wav", "in/memo.flac")
    assert "may come from in/memo.flac or in/memo.wav" in run_cli("encode in coded -f -q").error
    assert list_files("coded") == ["memo.vqs"]

    os.rename("coded/memo.vqs", "coded/memo.wav.vqs")
    assert run_cli("encode in coded -f -q").log == ""
    run_cli("decode coded out")
    result = vqspeech.compare("in", "out")
    assert [row["degraded"] for row in result["files"]] == ["out/memo.flac.wav", "out/memo.wav.wav"]
    assert result["skipped"] == []

    os.remove("in/memo.flac")
    assert run_cli("encode in coded -f -q").log == ""
    assert list_files("coded") == ["memo.flac.vqs", "memo.wav.vqs"]


def test_symlinked_directory_is_converted_under_both_names(run_cli, sample):
    os.makedirs("in/real")
    shutil.copy(sample / "cards" / "001.wav", "in/real/a.wav")
    os.symlink("real", "in/alias")
    assert run_cli("encode in coded -q").log == ""
    assert list_files("coded") == ["alias/a.vqs", "real/a.vqs"]
    assert "1 file encoded, 0 failed" in run_cli("encode in in").log


def test_output_directory_inside_input_is_skipped(run_cli, sample):
    os.mkdir("in")
    shutil.copy(sample / "cards" / "001.wav", "in/a.wav")
    run_cli("encode in in/out")
    assert "1 file encoded, 0 failed, 0 skipped" in run_cli("encode in in/out -f").log
    run_cli("decode in/out in/out")
    assert "not read, such as in/out/a.wav" in run_cli("encode in in/out -f -q").log
    assert list_files("in/out") == ["a.vqs", "a.wav"]


def test_directory_with_packets_and_encoded_files_reports_skipped_inputs(run_cli):
    run_cli("encode memo.wav mixed --packet-bytes 600")
    os.mkdir("mixed/sub")
    run_cli("encode memo.wav mixed/sub/one.vqs")
    assert "mixed contains packets" in run_cli("decode mixed out -q").error
    assert list_files("out") == ["sub/one.wav"]
    assert "mixed/sub/one.vqs is skipped" in run_cli("decode mixed out.wav").log
    assert run_cli("decode mixed asked.wav --packets").log == ""
    assert Path("asked.wav").read_bytes() == Path("out.wav").read_bytes()
