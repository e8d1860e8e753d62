import shutil
from importlib.util import find_spec

import numpy as np
import pytest

import vqspeech
from vqspeech import VQSpeechError
from vqspeech.evaluation import neural_metrics
from vqspeech.evaluation.neural_metrics import NeuralScorer, split_at_pauses

RATE = 16000
requires_neural_packages = pytest.mark.skipif(
    not all(map(find_spec, neural_metrics.REQUIRED_PACKAGES)), reason="needs the `judges` extra"
)


@pytest.fixture(scope="module")
def speech(sample):
    """Return 16.4 s of speech from one speaker."""
    paths = [sample / "reader" / f"{name}.wav" for name in ("0870", "0920", "0930")]
    return np.concatenate([vqspeech.read_audio(path, RATE)[0] for path in paths])


def make_noise(sample_count, rms):
    return np.float32(rms) * np.random.default_rng(0).standard_normal(sample_count, np.float32)


def score_speech(reference, degraded):
    return NeuralScorer(reference, None).score(degraded, ("naturalness", "voice"), None)


def test_missing_extra_error_names_the_extra(sample, monkeypatch):
    monkeypatch.setattr(neural_metrics, "find_spec", lambda name: None)
    with pytest.raises(VQSpeechError, match="`judges` extra"):
        vqspeech.report(sample / "cards", judges=True)


@requires_neural_packages
@pytest.mark.slow
def test_neural_metrics_rank_clean_above_degraded(sample, tmp_path):
    path = shutil.copy(sample / "reader" / "0880.wav", tmp_path / "a.wav")
    samples, rate = vqspeech.read_audio(path)
    noise = 3 * samples.std() * np.random.default_rng(0).standard_normal(len(samples))
    (noisy,) = vqspeech.compare(path, (samples + noise, rate), judges=True)["files"]
    # The transcript differs from the speech in two of its eight words.
    (tmp_path / "a.txt").write_text("She was not an ill-disposed young woman.")
    (clean,) = vqspeech.compare(path, path, judges=True)["files"]
    assert (noisy["words_from"], clean["words_from"]) == ("recogniser", "transcript")
    assert (clean["words"], clean["word_error_percent"]) == (8, 25)
    assert noisy["word_error_percent"] > 50
    assert noisy["naturalness"] < clean["naturalness"] - 1
    assert noisy["voice"] < 0.8 < clean["voice"] == pytest.approx(1)


@requires_neural_packages
@pytest.mark.slow
def test_degradation_after_first_window_lowers_scores(speech):
    clean = score_speech(speech, speech)
    for rms in (speech.std(), 0):
        degraded = speech.copy()
        degraded[8 * RATE :] = make_noise(len(speech) - 8 * RATE, rms)
        scores = score_speech(speech, degraded)
        assert scores["naturalness"] < clean["naturalness"] - 1
        assert scores["voice"] < 0.85


@requires_neural_packages
@pytest.mark.parametrize("noise_db", [-np.inf, -25])
@pytest.mark.slow
def test_appended_pause_does_not_change_the_scores(sample, speech, noise_db):
    other_speaker = vqspeech.read_audio(sample / "cards" / "005.wav", RATE)[0]
    pair = speech[: len(other_speaker)], other_speaker
    pause = make_noise(20 * RATE, speech.std() * 10 ** (noise_db / 20))
    expected = score_speech(*pair)
    scores = score_speech(*(np.concatenate([each, pause]) for each in pair))
    assert scores["voice"] == pytest.approx(expected["voice"], abs=0.03)
    assert scores["naturalness"] == pytest.approx(expected["naturalness"], abs=0.3)


@requires_neural_packages
@pytest.mark.slow
def test_reference_without_speech_has_no_speech_scores():
    noise = make_noise(2 * RATE, 0.1)
    scores = score_speech(noise, noise)
    assert scores["naturalness"] is scores["voice"] is None
    assert "no speech" in scores["not_available"]["voice"]


@requires_neural_packages
@pytest.mark.slow
def test_long_recording_is_transcribed_completely(sample, monkeypatch):
    monkeypatch.setattr(neural_metrics, "MAX_UTTERANCE_SAMPLES", 4 * RATE)
    sentence = vqspeech.read_audio(sample / "reader" / "0880.wav", RATE)[0]
    words = neural_metrics.transcribe(np.tile(sentence, 2)).split()
    assert " ".join(words) == " ".join(["HE WAS NOT AN ILL DISPOSED YOUNG MAN"] * 2)


def test_split_at_pauses_covers_signal_and_cuts_in_pauses():
    samples = make_noise(30 * RATE, 0.1)
    for second in range(3, 30, 3):
        samples[second * RATE : second * RATE + RATE // 2] = 0
    spans = split_at_pauses(samples, 8 * RATE)
    assert np.array_equal(np.concatenate([samples[span] for span in spans]), samples)
    assert all(2 * RATE < span.stop - span.start <= 8 * RATE for span in spans)
    assert not any(samples[span.start - 800 : span.start + 800].any() for span in spans[1:])


@requires_neural_packages
@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("In 1974 Dr. Lee paid $20.", "IN NINETEEN SEVENTY FOUR DOCTOR LEE PAID TWENTY DOLLARS"),
        ("A nai\u0308ve re\u0301sume\u0301", "A NAIVE RESUME"),
        ("He wasn’t (he said) ill.", "HE WASN'T HE SAID ILL"),
        ("Ten, twenty, thirty & more [cough]", "TEN TWENTY THIRTY AND MORE"),
        ("The\N{NO-BREAK SPACE}best of us\0", "THE BEST OF US"),
        ("The 3rd colour: 1,500", "THE THIRD COLOR FIFTEEN HUNDRED"),
    ],
)
@pytest.mark.slow
def test_equivalent_text_has_no_word_errors(written, spoken):
    errors, word_count = neural_metrics.count_word_errors(
        *map(neural_metrics.normalize_text, (written, spoken))
    )
    assert errors == 0 < word_count
