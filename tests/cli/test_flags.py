"""Tests of the translation of Python spellings in library messages into command-line flags."""

import json
import os
import shutil
import warnings
from pathlib import Path

import pytest

import vqspeech
from vqspeech.cli.flags import translate_flags

NAME_WITH_SPELLING = "use `force=True` here"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("use `force=True` to replace it", "use --force to replace it"),
        ("pass `denoise=False`, or `track=`.", "pass --keep-noise, or --track."),
        ("(see `salvage()`)", "(see decode --salvage)"),
        ("`sample_rate=48000` keeps it", "--sample-rate 48000 keeps it"),
        ('train with `config="speaker"`', "train with --config speaker"),
        (
            "the file's codebook: `codebook=`; it's missing",
            "the file's codebook: --codebook; it's missing",
        ),
    ],
)
def test_python_spellings_are_translated(message, expected):
    assert translate_flags(message, []) == expected


@pytest.mark.parametrize(
    "text",
    [
        "force=True",
        "`force=False`",
        "`unknown=`",
        "in/`force=True`",
        "`force=True`.wav",
        repr(NAME_WITH_SPELLING),
    ],
)
def test_other_text_is_unchanged(text):
    assert translate_flags(f"{text} exists; use `force=True`", []) == f"{text} exists; use --force"


def test_missing_file_argument_is_quoted_unchanged(run_cli):
    assert f"error: {NAME_WITH_SPELLING}: " in run_cli("info", f"./{NAME_WITH_SPELLING}").error


def test_file_name_in_a_directory_is_unchanged_and_hint_is_translated(run_cli):
    os.mkdir("in"), os.mkdir("coded")
    shutil.copy("memo.wav", f"in/{NAME_WITH_SPELLING}.wav")
    Path(f"coded/{NAME_WITH_SPELLING}.vqs").write_text("existing")
    error = run_cli("encode in coded -q").error
    assert f"coded/{NAME_WITH_SPELLING}.vqs" in error
    assert error.count("--force") == 1


@pytest.mark.parametrize(
    ("command", "flag", "value"),
    [
        ("encode", "--max-bytes", -1),
        ("encode", "--max-packets", 0),
        ("encode", "--packet-bytes", 5),
        ("encode --packet-bytes 100", "--packet-ms", 10),
        ("encode", "--segment-ms", 10),
        ("frames encode", "--frame-ms", 0),
        ("frames encode", "--frame-ms", 30),
    ],
)
def test_invalid_value_error_names_the_flag(run_cli, command, flag, value):
    assert f"{flag} must be" in run_cli(f"{command} memo.wav out {flag} {value}").error


def test_warnings_are_translated(run_cli, monkeypatch):
    def compile_with_warning(kernels, variants):
        warnings.warn("pass `denoise=False`", stacklevel=1)

    monkeypatch.setattr("vqspeech.cli.compile.build_objects", compile_with_warning)
    assert run_cli("compile -q").log == "vqspeech: warning: pass --keep-noise"


def test_errors_in_json_rows_are_translated(run_cli, talk):
    Path("truncated.vqs").write_bytes(vqspeech.encode(talk[:8000], 8000)[:-9])
    (row,) = json.loads(run_cli("verify truncated.vqs --json").stdout)
    assert "decode --salvage" in row["error"]


def test_info_spells_booleans_as_json_and_toml_do(run_cli):
    fields = [line.split() for line in run_cli("info default").stdout.splitlines()]
    assert ["fixed_rate:", "false"] in fields
    assert ["augment:", "true"] in fields
