import csv
import json
import shutil

import numpy as np
import pystoi
import pytest
import soundfile
from scipy import stats

import vqspeech
from vqspeech import VQSpeechError
from vqspeech.evaluation import baselines
from vqspeech.evaluation.alignment import align_recordings
from vqspeech.evaluation.metrics import BITRATE_COMPONENTS, select_comparison_pairs
from vqspeech.evaluation.outputs import format_text


@pytest.fixture(scope="module")
def result(sample):
    return vqspeech.report(sample / "cards", bitrates=[400, 1200], threads=2)


def test_report_rows_match_direct_codec_and_pystoi_calls(result):
    assert [row["bitrate"] for row in result["summary"]] == [400, 1200]
    for summary in result["summary"]:
        rows = [row for row in result["files"] if row["bitrate"] == summary["bitrate"]]
        for row in rows:
            samples, rate = vqspeech.read_audio(row["file"])
            data = vqspeech.encode(samples, rate, bitrate=row["bitrate"], denoise=False)
            estoi = pystoi.stoi(samples, vqspeech.decode(data)[0], rate, extended=True)
            assert row["estoi"] == pytest.approx(estoi, abs=2e-3)
            assert row["true_bitrate"] == pytest.approx(8 * len(data) * rate / len(samples))
            components = [row[f"{component}_bitrate"] for component in BITRATE_COMPONENTS]
            assert min(components) >= 0
            assert sum(components) == pytest.approx(row["true_bitrate"])
        assert summary["estoi"] == pytest.approx(np.mean([row["estoi"] for row in rows]), abs=1e-6)


def test_report_is_independent_of_thread_count(result, sample):
    assert vqspeech.report(sample / "cards", bitrates=[400, 1200], threads=1) == result


def test_usage_statistics_are_consistent_with_counts(result):
    (health,) = result["health"]
    assert health["bitrate"] == 1200
    for stage in health["stages"]:
        counts = np.array(stage["counts"])
        probabilities = counts[counts > 0] / counts.sum()
        assert stage["entropy_bits"] == pytest.approx(
            -(probabilities * np.log2(probabilities)).sum(), abs=1e-5
        )
        assert stage["dead_words"] == stage["words"] - len(probabilities)
    removed = sum(stage["distortion_removed"] for stage in health["stages"])
    remaining = health["stages"][-1]["distortion"]
    assert removed == pytest.approx(health["prior_distortion"] - remaining, abs=1e-4)
    assert 0 < remaining < health["prior_distortion"]


@pytest.mark.slow
def test_codebook_differences_are_paired_by_file(sample):
    small, large = (vqspeech.train(sample / "reader", config="classic", size=n) for n in (2, 32))
    result = vqspeech.report(sample / "reader", codebooks=[small, large])
    assert [row["bitrate"] for row in result["summary"]] == [None, None]
    first, second = ([row["lsd_db"] for row in result["files"][i::2]] for i in (0, 1))
    (lsd,) = (row for row in result["differences"] if row["measure"] == "lsd_db")
    expected = stats.ttest_rel(second, first).confidence_interval()
    assert (lsd["low"], lsd["high"]) == pytest.approx(expected, abs=1e-5)
    assert lsd["verdict"] == "better"
    assert result["health"][0]["stages"][0]["dead_words"] == 0


@pytest.mark.slow
def test_narrowband_baseline_is_compared_at_8_khz_without_changing_summary(require_codec2, sample):
    path = sample / "reader" / "0880.wav"
    result = vqspeech.report(path, bitrates=[600, 1200], against=["codec2", "opus"])
    assert result["summary"] == vqspeech.report(path, bitrates=[600, 1200])["summary"]
    assert {(row["sample_rate"], row["pesq_mode"]) for row in result["summary"]} == {(16000, "wb")}
    assert {(r["setting"], r["against"], r["sample_rate"]) for r in result["differences"]} == {
        ("default 600", "Codec 2 700C", 8000),
        ("default 1200", "Codec 2 1200", 8000),
        ("default 600", "Opus 6000", 16000),
        ("default 1200", "Opus 6000", 16000),
        ("default 600", "Opus 6000", 8000),
        ("default 1200", "Opus 6000", 8000),
    }
    baseline_rows = {row["setting"]: row for row in result["baselines"]}
    samples = vqspeech.read_audio(path, 8000)[0]
    expected = pystoi.stoi(
        samples, baselines.round_trip_codec2(samples, baselines.CODEC2_MODES["3200"]), 8000, True
    )
    assert baseline_rows["Codec 2 3200"]["estoi"] == pytest.approx(expected, abs=1e-4)
    difference = result["narrowband"][0]["estoi"] - baseline_rows["Codec 2 700C"]["estoi"]
    assert result["differences"][0]["difference"] == pytest.approx(difference, abs=1e-5)
    assert "Scored at 16 kHz" in format_text(result)
    assert "to match the bandwidth of Codec 2, Opus 6000 and Opus 8000" in format_text(result)


def test_baseline_mode_is_selected_by_measured_bitrate():
    def create_summaries(name, rates):
        return [
            {"setting": f"{name} {requested}", "codebook": name, "true_bitrate": measured}
            for requested, measured in rates.items()
        ]

    pairs = select_comparison_pairs(
        create_summaries("codebook", {1200: 650, 4800: 4700}),
        create_summaries("baseline", {500: 700, 1200: 1200}),
    )
    assert list(pairs) == [("codebook 1200", "baseline 500"), ("codebook 4800", "baseline 1200")]


@pytest.mark.parametrize("rate", [8000, 16000])
def test_opus_round_trip_preserves_timing_level_and_bitrate(sample, rate):
    samples = vqspeech.read_audio(sample / "reader" / "0880.wav", rate)[0]
    decoded, bits = baselines.round_trip_opus(samples, rate, 12000)
    assert len(decoded) == len(samples)
    assert abs(align_recordings(samples, decoded, rate).delay) <= 2
    assert decoded.std() == pytest.approx(samples.std(), rel=0.2)
    assert bits * rate / len(samples) == pytest.approx(12000, rel=0.2)


def test_arrays_score_same_as_files(result, sample):
    path = sample / "cards" / "001.wav"
    samples, rate = soundfile.read(path, dtype="int16")
    expected = next(row for row in result["files"] if row["bitrate"] == 1200)
    for sources, name in (
        (samples, "array 1"),
        ([(np.column_stack([samples, samples]), rate)], "array 1"),
        ({"ace": vqspeech.read_audio(path)}, "ace"),
    ):
        assert vqspeech.report(sources, sample_rate=rate)["files"] == [expected | {"file": name}]
    for sources, message in (
        (samples, "needs its rate"),
        ((np.array([np.nan]), rate), "array 1: a sample is NaN"),
        ((samples[:0], rate), "no samples"),
        ([[0.1, 0.2]], "NumPy array"),
    ):
        with pytest.raises(VQSpeechError, match=message):
            vqspeech.report(sources)


@pytest.mark.slow
def test_invalid_files_are_listed_and_excluded_from_means(tmp_path, sentence):
    clips = {"good": sentence, "short": sentence[8000:10000], "silent": np.zeros(16000)}
    clips |= {"empty": sentence[:0], "nan": np.append(sentence, np.nan), "one": sentence[:1]}
    for name, samples in clips.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, 8000, "FLOAT")
    (tmp_path / "broken.wav").write_bytes(b"RIFF, but no more")
    outputs = {"json": tmp_path / "out.json", "html": tmp_path / "out.html"}
    result = vqspeech.report(tmp_path, against="opus", **outputs)
    assert json.loads((tmp_path / "out.json").read_text()) == result
    skipped = {row["file"] for row in result["skipped"]}
    assert skipped == {str(tmp_path / f"{name}.wav") for name in ("broken", "empty", "nan")}
    good, *others = (row for row in result["files"] if row["codebook"] == "default")
    assert [row["estoi"] for row in others] == [None] * 3
    assert result["summary"][0]["estoi"] == good["estoi"]
    assert "--raw" not in format_text(result)
    assert "silent.wav: every measure: silent" in format_text(result)


def test_file_names_are_escaped_in_csv_and_terminal_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.wav", "@a.wav", 'b,"c"\n\x1b[2J.wav']
    for name in names:
        soundfile.write(name, np.zeros(800), 8000)
    result = vqspeech.report(names, csv="out.csv")
    with open("out.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == ["'=1+1.wav", "'@a.wav", names[2]]
    assert rows[0]["estoi"] == ""
    result["skipped"].append({"file": names[2], "reason": "unreadable"})
    assert "\x1b" not in format_text(result)


def test_invalid_output_paths_are_rejected_before_scoring(tmp_path, sample):
    recording = shutil.copy(sample / "cards" / "001.wav", tmp_path)
    file_list = tmp_path / "list.csv"
    file_list.write_text(f"{recording}\n")
    for outputs, message in (
        ({"csv": file_list, "force": True}, "both an input and the output"),
        ({"html": recording, "force": True}, "both an input and the output"),
        ({"json": tmp_path / "a", "csv": tmp_path / "a"}, "same name"),
        ({"html": tmp_path / "missing" / "a.html"}, "no directory"),
    ):
        with pytest.raises(VQSpeechError, match=message):
            vqspeech.report(
                file_list, progress=lambda *_: pytest.fail("scoring started"), **outputs
            )


def test_invalid_options_raise_descriptive_errors(sample, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for options, message in (
        ({"bitrates": 16_001}, "bit/s"),
        ({"bitrates": range(300, 1300)}, "too many"),
        ({"against": "mp3"}, "codec2 or opus"),
        ({"target": {"mos": 4}}, "no measure 'mos'"),
        ({"target": {"estoi": "high"}}, "must be a number"),
        ({"target": 0.8}, "as in"),
        ({"transcripts": {"a.wav": "hello"}}, "`judges=True`"),
        ({"against": "codec2"}, "not on PATH"),
    ):
        with pytest.raises(VQSpeechError, match=message):
            vqspeech.report(sample / "cards", **options)
