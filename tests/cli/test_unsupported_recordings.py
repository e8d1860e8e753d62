"""Tests that undecodable recordings are reported, and protected from --force."""

import os
from pathlib import Path

import pytest

UNSUPPORTED_FILES = {
    "memo.dss": b"\x02dss" + bytes(600),
    "DICT0001.DS2": bytes(600),
    "renamed-dictation.bin": b"\x03ds2" + bytes(600),
    "truncated.bak": b"RIFF\x24\0\0\0WAVEfmt ",
    "call.pcm": bytes(600),
    ".hidden.wav": bytes(600),
}


@pytest.fixture(autouse=True)
def input_directory(working_directory):
    os.mkdir("in")
    os.rename("memo.wav", "in/memo.wav")
    for name, contents in (UNSUPPORTED_FILES | {"notes.txt": b"a", "._memo.dss": b"a"}).items():
        Path("in", name).write_bytes(contents)


def test_directory_run_reports_each_unsupported_recording(run_cli):
    result = run_cli("encode in coded")
    named_paths = [line.split(": ")[2] for line in result.stderr_lines if ": error: " in line]
    assert sorted(named_paths) == sorted(f"in/{name}" for name in UNSUPPORTED_FILES)
    assert result.status == 1
    assert "1 file encoded, 6 failed, 2 skipped" in result.stderr_lines[-1]
    assert [path.name for path in Path("coded").glob("*.vqs")] == ["memo.vqs"]


@pytest.mark.parametrize("command", ["encode in/call.pcm out.vqs", "encode in coded"])
def test_unknown_format_error_suggests_the_raw_option(run_cli, command):
    (error,) = [line for line in run_cli(command).stderr_lines if "call.pcm" in line]
    assert error.count("--raw RATE") == 1


def test_force_does_not_replace_an_unsupported_recording(run_cli):
    assert "is a recording" in run_cli("encode in/memo.wav in/memo.dss -f").error
    assert Path("in/memo.dss").read_bytes() == UNSUPPORTED_FILES["memo.dss"]
