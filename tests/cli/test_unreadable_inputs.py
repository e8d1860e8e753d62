import json

import numpy as np
import pytest
import soundfile

UNREADABLE_FILES = ["calls/cut.m4a", "calls/empty.wav"]


@pytest.fixture(autouse=True)
def input_directory(working_directory):
    directory = working_directory / "calls"
    directory.mkdir()
    (working_directory / "memo.wav").rename(directory / "memo.wav")
    (directory / "cut.m4a").write_bytes(b"\0\0\0\x10ftypM4A \0\0\0\0\0\0\x40\0mdat" + bytes(99))
    (directory / "empty.wav").touch()
    (directory / "notes.txt").write_text("Three calls.\n")


def list_files_in_warnings(result):
    return [name for name in [*UNREADABLE_FILES, "notes.txt"] if f"{name}: " in result.log]


@pytest.mark.slow
def test_quiet_train_warns_and_classify_returns_error_rows(run_cli):
    assert (
        list_files_in_warnings(run_cli("train calls --config speaker -o own.vqb -q"))
        == UNREADABLE_FILES
    )
    result = run_cli("classify calls --codebook own.vqb --json - -q")
    rows = json.loads(result.stdout)
    assert result.status == 1
    assert [row["file"] for row in rows] == [*UNREADABLE_FILES, "calls/memo.wav"]
    assert [bool(row["error"]) for row in rows] == [True, True, False]


@pytest.mark.slow
def test_report_warns_even_when_quiet(run_cli):
    assert list_files_in_warnings(run_cli("report calls -q")) == UNREADABLE_FILES


@pytest.mark.slow
def test_train_reports_each_skipped_file_once(run_cli):
    log = run_cli("train calls --config speaker -o own.vqb").log
    assert [log.count(name) for name in [*UNREADABLE_FILES, "notes.txt"]] == [1, 1, 1]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["report calls -q", "compare calls calls -q"])
def test_read_error_after_open_emits_warning(run_cli, command):
    soundfile.write("calls/nan.wav", np.full(800, np.nan), 8000, "FLOAT")
    (warning,) = [each for each in run_cli(command).log.splitlines() if "nan.wav" in each]
    assert warning.startswith("vqspeech: warning: skipped calls/nan.wav: ")
    assert warning.count("nan.wav") == 1
