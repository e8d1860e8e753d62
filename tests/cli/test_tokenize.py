"""Tests of `vqspeech tokenize`."""

from pathlib import Path

import numpy as np
import pytest

import vqspeech


@pytest.fixture
def recordings():
    """Write two short recordings under speech/, and return their samples by output name."""
    samples, rate = vqspeech.read_audio("memo.wav")
    Path("speech/reader").mkdir(parents=True)
    vqspeech.write_audio("speech/a.wav", samples[:rate], rate)
    vqspeech.write_audio("speech/reader/b.flac", samples[rate : 3 * rate], rate)
    Path("speech/notes.txt").write_text("not audio")
    return {"a.npy": samples[:rate], "reader/b.npy": samples[rate : 3 * rate]}


def test_directory_is_mirrored_with_the_codes_of_the_library(run_cli, recordings):
    assert "2 files tokenized, 0 failed, 1 skipped" in run_cli("tokenize speech out --depth 4").log
    for name, samples in recordings.items():
        codes = np.load(Path("out", name))
        assert codes.dtype == np.int16
        np.testing.assert_array_equal(codes, vqspeech.tokenize_batch([samples], 16000).codes[0, :4])


def test_update_replaces_only_outputs_with_other_settings(run_cli, recordings):
    assert run_cli("tokenize speech out --depth 4").log
    assert "2 up to date" in run_cli("tokenize speech out --depth 4 --update").log
    assert "replaced 2 outputs" in run_cli("tokenize speech out --update").log
    assert np.load("out/a.npy").shape == (8, 25)


def test_unreadable_recording_fails_without_stopping_the_others(run_cli, recordings):
    Path("speech/damaged.wav").write_bytes(b"RIFF")
    result = run_cli("tokenize speech out")
    assert result.status == 1 and "2 files tokenized, 1 failed" in result.stderr_lines[-1]


def test_file_is_replaced_only_with_force_and_a_recording_never(run_cli, recordings):
    assert run_cli("tokenize speech/a.wav a.npy").status == 0
    assert "--force" in run_cli("tokenize speech/a.wav a.npy --depth 2").error
    assert run_cli("tokenize speech/a.wav a.npy --depth 2 --force").status == 0
    assert np.load("a.npy").shape == (2, 25)
    assert "never replaces" in run_cli("tokenize speech/a.wav memo.wav --force").error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--depth 9", "--depth must be an integer from 1 to 8"),
        ("--codebook default", "prediction = false"),
        ("--update", "requires a directory"),
    ],
)
def test_invalid_option_is_reported_before_any_output(run_cli, arguments, expected):
    assert expected in run_cli(f"tokenize memo.wav out.npy {arguments}").error
    assert not Path("out.npy").exists()
