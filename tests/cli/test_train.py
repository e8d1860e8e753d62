import csv
import os
import shutil
from pathlib import Path

import pytest
import soundfile

import vqspeech
import vqspeech.training
from vqspeech.codebook import resolve_codebook

FAST_TRAINING_OPTIONS = "--config classic --size 16"


@pytest.mark.slow
def test_trained_codebook_encodes_and_is_required_for_decoding(run_cli, sample):
    shutil.copytree(sample / "reader", "speech")
    Path("speech/README.txt").write_text("Five sentences.")
    log = run_cli(
        f"train speech -o mine.vqb {FAST_TRAINING_OPTIONS} --seed 3 --curve curve.csv"
    ).log
    assert "5 recordings, 1 file skipped" in log
    assert "held-out distortion" in log
    assert sorted(os.listdir()) == ["curve.csv", "memo.wav", "mine.vqb", "speech"]
    codebook = vqspeech.train("speech", config="classic", size=16, seed=3)
    assert Path("mine.vqb").read_bytes() == codebook.to_bytes()
    with open("curve.csv", newline="") as file:
        distortions = [float(row["distortion"]) for row in csv.DictReader(file)]
    assert distortions == pytest.approx([point.distortion for point in codebook.history])
    assert codebook.identity.hex() in run_cli("info mine.vqb").stdout

    run_cli("encode memo.wav memo.vqs --codebook mine.vqb")
    assert "--codebook" in run_cli("decode memo.vqs out.wav").error
    assert "both an input" in run_cli("encode memo.wav mine.vqb --codebook mine.vqb --force").error
    assert run_cli("decode memo.vqs out.wav --codebook mine.vqb").log == ""
    assert soundfile.info("out.wav").duration == 7.1


@pytest.mark.slow
def test_from_option_adapts_a_codebook(run_cli, sample):
    run_cli(f"train -o first.vqb {FAST_TRAINING_OPTIONS}", sample / "reader")
    assert run_cli("train -o second.vqb --from first.vqb --quiet", sample / "cards").log == ""
    adapted = vqspeech.train(sample / "cards", start="first.vqb")
    assert Path("second.vqb").read_bytes() == adapted.to_bytes() != Path("first.vqb").read_bytes()


@pytest.mark.slow
def test_train_without_config_writes_a_delta_and_states_the_gain(run_cli, talk):
    soundfile.write("voice.wav", talk[:80_000], 8000)
    log = run_cli("train voice.wav -o own.vqb").log
    assert "bits saved on held-out speech" in log.splitlines()[-1]
    assert Path("own.vqb").stat().st_size <= 500_000
    assert vqspeech.Codebook.load("own.vqb").base_name == "narrowband-2"
    run_cli("encode voice.wav voice.vqs --codebook own.vqb")
    assert run_cli("decode voice.vqs out.wav --codebook own.vqb").log == ""


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train gone -o out.vqb", "gone"),
        ("train . -o memo.wav --force", "both an input and the output"),
        ("train . -o out.vqb --curve ./out.vqb", "same file"),
        ("train . -o out.vqb --curve no/directory.csv", "no directory"),
        ("train . -o out.vqb -q --config clasic", "classic"),
        ("train . -o out.vqb -q --config classic --size 1024", "speech"),
        ("train . -o out.vqb -q --from none --size 1024", "1024 codewords"),
        ("train . -o out.vqb -q --from default --size 16", "keeps its config"),
        ("train .", "--output"),
    ],
)
def test_invalid_command_prints_one_error_and_writes_no_output(run_cli, command, expected_message):
    assert expected_message in run_cli(command).error
    assert os.listdir() == ["memo.wav"]


@pytest.mark.slow
def test_decode_finds_backup_of_replaced_codebook(run_cli, sample, fixed_rate_codebook):
    fixed_rate_codebook.save("own.vqb")
    run_cli("encode memo.wav old.vqs --codebook own.vqb")
    run_cli("encode memo.wav sent --packet-bytes 200 --codebook own.vqb")
    inputs = ["old.vqs", "old.vqs --salvage", "sent"]
    for index, source in enumerate(inputs):
        run_cli(f"decode {source} before{index}.wav --codebook own.vqb")

    backup_name = f"own.{fixed_rate_codebook.identity.hex()[:8]}.vqb"
    assert (
        f"kept as {backup_name}"
        in run_cli(f"train -o own.vqb -f -q {FAST_TRAINING_OPTIONS}", sample / "cards").log
    )
    assert Path(backup_name).read_bytes() == fixed_rate_codebook.to_bytes()
    for index, source in enumerate(inputs):
        assert run_cli(f"decode {source} after.wav -f --codebook own.vqb").log == ""
        assert Path("after.wav").read_bytes() == Path(f"before{index}.wav").read_bytes()
    assert fixed_rate_codebook.identity.hex() in run_cli("info old.vqs --codebook own.vqb").stdout
    os.remove(backup_name)
    assert "another codebook" in run_cli("decode old.vqs out.wav --codebook own.vqb").error


@pytest.mark.parametrize("failing_directory", ["books", "curves", None])
def test_checkpoint_is_removed_only_after_all_outputs_are_written(
    run_cli, monkeypatch, failing_directory
):
    def mock_train(corpus, checkpoint, **kwargs):
        checkpoint.write_text("a day's work")
        if failing_directory == "books":
            os.mkdir("books/own.vqb")
        elif failing_directory:
            os.rmdir(failing_directory)
        return resolve_codebook("speech-1")

    monkeypatch.setattr(vqspeech.training, "train", mock_train)
    os.mkdir("books"), os.mkdir("curves")
    result = run_cli("train memo.wav -o books/own.vqb --curve curves/own.csv")
    assert result.status == Path("books/own.vqb.checkpoint").exists() == bool(failing_directory)
