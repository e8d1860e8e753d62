import pytest
import soundfile

import vqspeech


def compute_health(speech, codebook, **options):
    return vqspeech.report(speech, codebooks=codebook, pesq=False, **options)["health"][0]


@pytest.fixture(scope="module")
def well_trained_codebook(talk, tmp_path_factory):
    """Return a codebook trained on four minutes of speech: one speaker at ten speeds."""
    directory = tmp_path_factory.mktemp("speeds")
    for rate in range(7500, 8500, 100):
        soundfile.write(directory / f"{rate}.wav", talk, rate)
    return vqspeech.train(directory, config="classic", size=64)


@pytest.mark.slow
def test_four_codewords_are_diagnosed_as_too_small(sample, talk):
    health = compute_health((talk, 8000), vqspeech.train(sample, config="classic", size=4))
    assert health["verdict"] == "too small"
    assert "4 codewords" in health["reason"]


@pytest.mark.slow
def test_large_codebook_from_small_corpus_is_diagnosed_as_undertrained(
    sample, talk, small_codebook
):
    overfitted = vqspeech.train(sample / "reader", config="classic", size=256)
    assert compute_health((talk, 8000), overfitted)["verdict"] == "too little training speech"
    assert "too little training speech" in compute_health((talk, 8000), small_codebook)["faults"]


@pytest.mark.slow
def test_verdict_is_fine_on_training_speech_and_poor_match_on_shifted_speech(
    well_trained_codebook, talk
):
    assert compute_health((talk, 8000), well_trained_codebook)["verdict"] == "fine"
    # This sample rate shifts the formants far outside the training distribution.
    assert compute_health((talk, 14000), well_trained_codebook)["verdict"] == "a poor match"


@pytest.mark.parametrize("name", ["speech-1", "wideband-1"])
def test_bundled_codebooks_have_no_faults(sample, name):
    assert compute_health(sample / "reader" / "0870.wav", name)["verdict"] == "fine"


def test_unused_stage_removes_no_distortion(talk):
    stages = compute_health((talk, 8000), "speech-1", bitrates=250)["stages"]
    assert stages[0]["distortion_removed"] > 0
    assert {stage["distortion_removed"] for stage in stages if not stage["blocks"]} == {0}
