import json

import pytest
from click.testing import CliRunner

from vqspeech import VQSpeechError
from vqspeech.cli import cli


def invoke_cli(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def test_json_to_stdout_suppresses_other_output(sample):
    recording = sample / "reader" / "0880.wav"
    output = invoke_cli(
        "report", recording, "--bitrate", 300, "--bitrate", 1600, "--json", "-"
    ).stdout
    low, high = json.loads(output)["summary"]
    assert (low["bitrate"], high["bitrate"]) == (300, 1600)
    assert low["estoi"] < high["estoi"]


def test_existing_output_is_overwritten_only_with_force(sample, tmp_path):
    arguments = ("report", sample / "cards" / "001.wav", "--csv", tmp_path / "files.csv")
    (tmp_path / "files.csv").write_text("kept")
    with pytest.raises(VQSpeechError, match="`force=True`"):
        invoke_cli(*arguments)
    assert (tmp_path / "files.csv").read_text() == "kept"
    assert "ESTOI" in invoke_cli(*arguments, "--force").stdout
    assert (tmp_path / "files.csv").read_text().startswith("file,")


def test_compare_prints_delay_and_rejects_two_stdout_outputs(sample):
    recording = sample / "cards" / "001.wav"
    assert "Delay: 0.0 ms" in invoke_cli("compare", recording, recording).stdout
    assert invoke_cli("compare", recording, recording, "--json", "-", "--csv", "-").exit_code == 2


def test_text_output_starts_with_conclusions(sample):
    output = invoke_cli("report", sample / "cards" / "001.wav", "--no-pesq").stdout
    assert output.startswith("This speech is predicted")
    assert "Scored at 16 kHz" in output
    assert "PESQ" not in output


@pytest.mark.parametrize("target", ["estoi", "estoi=high", "estoi=0.8=1"])
def test_malformed_target_error_shows_expected_format(sample, target):
    result = invoke_cli("report", sample / "cards", "--target", target)
    assert (result.exit_code, "such as estoi=0.8" in result.stderr) == (2, True)
