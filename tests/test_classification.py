import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech import VQSpeechError

# Every test needs trained codebooks.
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def speaker_codebooks(sample):
    """Return a codebook for each speaker, trained without that speaker's second recording."""
    paths = {name: sorted(sample.glob(f"{name}/*.wav")) for name in ("reader", "cards")}
    return {
        name: vqspeech.train([files[0], *files[2:]], config="speaker")
        for name, files in paths.items()
    }


@pytest.fixture(scope="module")
def held_out_paths(sample):
    return {"reader": sample / "reader" / "0880.wav", "cards": sample / "cards" / "002.wav"}


def test_rows_keep_input_order_and_identify_the_speaker(speaker_codebooks, held_out_paths):
    names = ["reader", "cards", "reader"]
    rows = vqspeech.classify([held_out_paths[name] for name in names], speaker_codebooks)
    assert [row["label"] for row in rows] == names
    assert [row["file"] for row in rows] == [str(held_out_paths[name]) for name in names]
    assert 0 < rows[0]["scores"]["reader"] < rows[0]["scores"]["cards"]


@pytest.mark.parametrize("name", ["reader", "cards"])
def test_scores_are_invariant_to_gain_and_pauses(speaker_codebooks, held_out_paths, name):
    samples, rate = vqspeech.read_audio(held_out_paths[name], 8000)
    baseline = vqspeech.classify_samples(samples, rate, speaker_codebooks)
    assert (
        baseline["scores"]
        == vqspeech.classify(held_out_paths[name], speaker_codebooks)[0]["scores"]
    )
    noise = np.random.default_rng(0).normal(0, samples.std() / 300, 30 * rate)
    for changed in (samples / 100, np.pad(samples, 30 * rate), np.append(noise, samples)):
        row = vqspeech.classify_samples(changed, rate, speaker_codebooks)
        assert row["label"] == name
        assert row["scores"] == pytest.approx(baseline["scores"], rel=0.1)


def test_silent_and_unreadable_files_have_an_error_and_no_label(
    speaker_codebooks, held_out_paths, tmp_path
):
    soundfile.write(tmp_path / "silent.wav", np.zeros(8000), 8000)
    (tmp_path / "empty.wav").touch()
    files = [tmp_path / "silent.wav", tmp_path / "empty.wav", held_out_paths["cards"]]
    silent, empty, speech = vqspeech.classify(files, speaker_codebooks)
    assert (silent["label"], empty["label"], speech["label"]) == (None, None, "cards")
    assert "silent" in silent["error"]
    assert "empty" in empty["error"]


def test_incomparable_codebooks_raise(
    speaker_codebooks, held_out_paths, sample, fixed_rate_codebook
):
    smaller = vqspeech.train(sample / "cards", config="speaker", size=8)
    for other, pattern in [
        (fixed_rate_codebook, "frame_ms"),
        (smaller, "size"),
        (None, "variable-rate"),
    ]:
        with pytest.raises(VQSpeechError, match=pattern):
            vqspeech.classify(held_out_paths["cards"], speaker_codebooks | {"other": other})
    with pytest.raises(VQSpeechError, match="would both be 'voice'"):
        vqspeech.classify(held_out_paths["cards"], ["a/voice.vqb", "b/voice.vqb"])
