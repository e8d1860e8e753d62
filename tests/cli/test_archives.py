import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.cli.options import TimeType


def read_encoded_tags(name):
    return vqspeech.describe(Path(name).read_bytes())["tags"]


@pytest.fixture
def input_directory(sample):
    Path("in/deep").mkdir(parents=True)
    for number, name in enumerate(["a.wav", "b.wav", "deep/c.wav"], start=1):
        shutil.copy(sample / "cards" / f"00{number}.wav", f"in/{name}")


def test_time_option_parses_seconds_minutes_and_hours():
    texts = {"90": 90, "1:30": 90, "1:02:03": 3723, "75:00.5": 4500.5, ".5": 0.5, " 0:7 ": 7}
    assert {text: TimeType().convert(text, None, None) for text in texts} == texts


def test_decode_trim_and_join_apply_time_ranges(run_cli):
    run_cli("encode memo.wav memo.vqs --meta title=Memo")
    data = Path("memo.vqs").read_bytes()
    assert run_cli("decode memo.vqs span.wav --start 0:01.5 --end 0:00:03 --float").log == ""
    expected, _ = vqspeech.decode(data, start=1.5, end=3)
    np.testing.assert_allclose(soundfile.read("span.wav")[0], expected, atol=1e-6)
    assert soundfile.SoundFile("span.wav").title == "Memo"

    assert run_cli("trim memo.vqs a.vqs --end 2").log == ""
    assert "2.0 s of muted speech" in run_cli("trim memo.vqs b.vqs --start 2 --exact").log
    assert run_cli("trim memo.vqs c.vqs --start 2").log == ""
    assert run_cli("join a.vqs b.vqs -o both.vqs --meta date=1998").log == ""
    description = json.loads(run_cli("info both.vqs --json").stdout)
    assert (description["seconds"], description["tags"]) == (7.1, {"title": "Memo", "date": "1998"})
    Path("cat.vqs").write_bytes(data + data)
    assert run_cli("decode cat.vqs cat.wav --salvage").log == ""
    assert soundfile.info("cat.wav").duration == 14.2


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("decode a.vqs out --start 1:75", "not a time"),
        ("decode a.vqs out --start 1,5", "not a time"),
        ("decode a.vqs out --start 3 --end 2", "must come after"),
        ("decode a.vqs out --start 1:00", "a.vqs: start (60 s) is past the end"),
        ("decode a.vqs out --packets --start 1", "not for packets"),
        ("decode a.vqs out --update", "requires a directory"),
        ("trim a.vqs a.vqs --end 1 -f", "both an input and the output"),
        ("trim a.vqs memo.wav --end 1 -f", "never replaces"),
        ("trim memo.wav out", "memo.wav: not a .vqs file"),
        ("join a.vqs gone.vqs -o out", "gone.vqs"),
        ("join a.vqs wide.vqs -o out", "wide.vqs was made with another codebook"),
        ("join a.vqs a.vqs -o wide.vqs", "--force"),
        ("encode memo.wav out --meta title", "KEY=VALUE"),
        ("encode memo.wav out --meta a=b --packet-bytes 99", "together"),
        ("encode memo.wav out --update", "requires a directory"),
        ("verify gone", "gone: cannot be read"),
    ],
)
def test_invalid_command_reports_error_and_writes_no_output(run_cli, command, expected_message):
    Path("a.vqs").write_bytes(vqspeech.encode(np.zeros(16000), 8000))
    Path("wide.vqs").write_bytes(vqspeech.encode(np.zeros(16000), 16000))
    assert expected_message in run_cli(command, *["-q"] * command.startswith("verify")).error
    assert not os.path.exists("out")


def test_tags_propagate_from_source_to_decoded_file(run_cli, talk):
    tags = {"title": "Tape 1", "speaker": "Ann", "album": "Docks", "location": "Her kitchen"}
    vqspeech.write_audio("talk.flac", talk, 8000, tags=tags)
    vqspeech.write_audio("short.flac", talk[:32000], 8000, tags=tags)
    run_cli("encode talk.flac talk.vqs --meta artist= --meta", "note=\x1b[2J")
    assert "  note:  \\x1b[2J" in run_cli("info talk.vqs").stdout
    run_cli("decode talk.vqs back.flac")
    expected = {"title": "Tape 1", "album": "Docks", "note": "\x1b[2J"}
    assert vqspeech.read_tags("back.flac", also="all").items() >= expected.items()
    assert read_encoded_tags("talk.vqs") == expected

    for option, keys in [("", []), ("--copy-tags location,artist", ["speaker", "location"])]:
        run_cli(f"encode short.flac short.vqs -f {option}")
        assert read_encoded_tags("short.vqs") == {key: tags[key] for key in keys}
    run_cli("encode talk.flac bare.vqs --copy-tags none")
    assert read_encoded_tags("bare.vqs") == {}


def test_verify_reports_corrupt_files_and_missing_codebooks(
    run_cli, input_directory, fixed_rate_codebook
):
    fixed_rate_codebook.save("own.vqb")
    run_cli("encode in coded")
    run_cli("encode in/a.wav coded/alone.vqs --codebook own.vqb --embed-codebook")
    Path("coded/notes.txt").write_text("mine")
    assert (
        "4 files intact (0:00:05), 0 failed, 0 without a codebook, 1 skipped"
        in run_cli("verify coded").log
    )
    assert run_cli("decode coded/alone.vqs alone.wav --float").log == ""

    run_cli("encode in/a.wav coded/own.vqs --codebook own.vqb")
    result = run_cli("verify coded")
    assert result.status == 1
    assert (
        f"codebook {fixed_rate_codebook.identity.hex()[:4]}... is missing"
        in result.stderr_lines[-2]
    )
    assert run_cli("verify coded --codebook own.vqb -q").log == ""
    shutil.move("own.vqb", "coded/deep")
    assert run_cli("verify coded -q").log == ""

    Path("coded/a.vqs").write_bytes(b"")
    for name in ("coded/deep/c.vqs", "coded/deep/own.vqb"):
        data = bytearray(Path(name).read_bytes())
        data[40] ^= 1
        Path(name).write_bytes(data)
    result = run_cli("verify coded --json")
    failures = {
        row["file"]: row["missing_codebook"] for row in json.loads(result.stdout) if row["error"]
    }
    assert sorted(failures) == [
        "coded/a.vqs",
        "coded/deep/c.vqs",
        "coded/deep/own.vqb",
        "coded/own.vqs",
    ]
    assert [name for name, codebook_prefix in failures.items() if codebook_prefix] == [
        "coded/own.vqs"
    ]
    assert result.status == 1 and "3 failed, 1 without a codebook" in result.stderr_lines[-1]
