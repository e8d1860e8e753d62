from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

import vqspeech
from vqspeech import VQSpeechError
from vqspeech.evaluation.comparison import match_names
from vqspeech.evaluation.outputs import format_text


def write_audio(path, samples, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate)
    return path


def test_delayed_resampled_file_is_aligned_and_delay_reported(tmp_path, sentence):
    delayed = soxr.resample(np.pad(sentence, (480, 0)), 8000, 44100)
    result = vqspeech.compare(
        write_audio(tmp_path / "a.wav", sentence), write_audio(tmp_path / "b.flac", delayed, 44100)
    )
    (row,) = result["files"]
    assert row["delay_ms"] == 60
    assert row["estoi"] > 0.99
    assert "Delay: 60.0 ms" in format_text(result)


def test_truncated_file_is_scored_as_zero_padded(tmp_path, sentence):
    half = write_audio(tmp_path / "half.wav", sentence[: len(sentence) // 2])
    (row,) = vqspeech.compare(write_audio(tmp_path / "a.wav", sentence), half)["files"]
    assert row["delay_ms"] == 0
    assert 0.3 < row["estoi"] < 0.7


def test_unrelated_speech_has_no_delay_and_gives_reason(sample):
    result = vqspeech.compare(sample / "reader" / "0870.wav", sample / "reader" / "0890.wav")
    assert result["files"][0]["delay_ms"] is None
    assert "match at no delay" in format_text(result)


def test_directories_pair_by_relative_path_and_list_unmatched_files(tmp_path, sentence):
    for name in ("a/one.wav", "a/deep/one.wav", "a/lone.wav", "b/deep/one.flac", "b/stray.wav"):
        write_audio(tmp_path / name, sentence)
    write_audio(tmp_path / "b/one.wav", np.pad(sentence, (80, 0)))
    result = vqspeech.compare(tmp_path / "a", tmp_path / "b", html=tmp_path / "page.html")
    assert [(row["degraded"], row["delay_ms"]) for row in result["files"]] == [
        (str(tmp_path / "b/deep/one.flac"), 0),
        (str(tmp_path / "b/one.wav"), 10),
    ]
    skipped = [row["file"] for row in result["skipped"]]
    assert skipped == [str(tmp_path / "a/lone.wav"), str(tmp_path / "b/stray.wav")]
    assert (tmp_path / "page.html").read_text().count("<audio") == 4


def test_unpairable_inputs_raise_descriptive_errors(sample):
    for reference, degraded, message in (
        (sample / "cards", sample / "reader", "counterpart"),
        (sample / "cards", sample / "cards" / "001.wav", "a file with a directory"),
        (sample / "cards", sample / "absent", "does not exist"),
        (sample / "cards" / "001.wav", sample / "LICENSE.txt", "LICENSE.txt"),
    ):
        with pytest.raises(VQSpeechError, match=message):
            vqspeech.compare(reference, degraded)


@pytest.mark.parametrize(
    ("degrade", "expected_text"),
    [
        (lambda talk: np.delete(talk, np.s_[100_000:100_480]), "60 ms dropped at 12.5 s"),
        (lambda talk: soxr.resample(talk, 8000, 8008), "played 0.1% slow"),
    ],
)
def test_variable_delay_is_corrected_and_reported(talk, tmp_path, degrade, expected_text):
    result = vqspeech.compare(
        talk, degrade(talk), sample_rate=8000, pesq=False, csv=tmp_path / "out.csv"
    )
    assert result["summary"][0]["estoi"] > 0.99
    assert expected_text in result["conclusions"][-1]
    assert (expected_text in (tmp_path / "out.csv").read_text()) == ("dropped" in expected_text)


def test_summary_delay_is_median_of_file_delays(tmp_path, sentence):
    for name, delay in (("one.wav", 80), ("two.wav", 240)):
        write_audio(tmp_path / "a" / name, sentence)
        write_audio(tmp_path / "b" / name, np.pad(sentence, (delay, 0)))
    result = vqspeech.compare(tmp_path / "a", tmp_path / "b", pesq=False)
    assert result["summary"][0]["delay_ms"] == 20
    assert "Delay: 20.0 ms" in format_text(result)


def test_bands_are_summarized_separately(tmp_path, sentence):
    wide = soxr.resample(sentence, 8000, 16000)
    for name in ("a/wide.wav", "b/wide.wav", "a/narrow.wav"):
        write_audio(tmp_path / name, wide, 16000)
    write_audio(tmp_path / "b/narrow.wav", sentence)
    result = vqspeech.compare(tmp_path / "a", tmp_path / "b", html=tmp_path / "page.html")
    assert [(row["pesq_mode"], row["files"]) for row in result["summary"]] == [("wb", 1), ("nb", 1)]


def test_path_can_be_compared_with_read_only_array(sample):
    path = sample / "cards" / "001.wav"
    samples, rate = vqspeech.read_audio(path)
    samples.flags.writeable = False
    (row,) = vqspeech.compare(path, (samples, rate))["files"]
    assert (row["file"], row["degraded"], row["estoi"]) == (str(path), "degraded", 1)


@pytest.mark.parametrize(
    ("originals", "copies", "expected"),
    [
        ("a.wav d/a.mp3", "a.flac d/a.wav", "a.flac d/a.wav"),
        ("a.wav a.mp3", "a.wav.wav a.mp3.wav", "a.wav.wav a.mp3.wav"),
        ("a.wav a.mp3", "a.wav a.wav.wav", "a.wav.wav -"),
        ("a.wav a.mp3", "a.wav a.mp3", "a.wav a.mp3"),
        ("a.wav a.mp3", "a.flac", "- -"),
        ("a.wav", "a.wav.flac a.mp3.flac", "a.wav.flac"),
        ("a.wav", "a.flac a.wav", "a.wav"),
        ("a.wav", "a.vqs.wav a.bin.wav", "a.vqs.wav"),
        ("a.wav a.wav.mp3", "a.wav a.wav.wav", "a.wav a.wav.wav"),
        ("a a.wav", "a.wav a.wav.wav", "a.wav a.wav.wav"),
        ("take.wav", "take_.wav", "-"),
    ],
)
def test_match_names_pairs_batch_output_names(originals, copies, expected):
    names = list(map(Path, originals.split()))
    matches = match_names(names, list(map(Path, copies.split())))
    assert [str(matches.get(name, "-")) for name in names] == expected.split()
