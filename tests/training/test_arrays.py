import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech import VQSpeechError


def train_to_bytes(*sources, **options):
    return vqspeech.train(*sources, config="classic", size=16, **options).to_bytes()


@pytest.mark.slow
def test_arrays_and_files_train_identical_codebooks(sample, fixed_rate_codebook):
    paths = sorted(sample.glob("reader/*.wav"))
    pairs = [soundfile.read(path, dtype="int16") for path in paths]
    expected = fixed_rate_codebook.to_bytes()
    assert train_to_bytes(pairs) == expected
    assert train_to_bytes((samples for samples, _ in pairs), sample_rate=16000) == expected
    assert train_to_bytes([*paths[:2], *pairs[2:]]) == expected
    assert train_to_bytes(np.array(list(map(str, paths)))) == expected


@pytest.mark.slow
def test_train_accepts_single_array(talk):
    stereo = np.column_stack([talk, talk])
    assert (
        train_to_bytes(talk, 8000)
        == train_to_bytes((talk, 8000))
        == train_to_bytes([stereo, talk[:0]], 8000)
    )


@pytest.mark.slow
def test_training_on_arrays_resumes_from_checkpoint(talk, small_config, tmp_path):
    def train_with_checkpoint():
        steps = set()
        codebook = vqspeech.train(
            talk[:80_000],
            8000,
            config=small_config,
            checkpoint=tmp_path / "checkpoint",
            progress=lambda step, *_: steps.add(step),
        )
        return codebook.identity, steps

    (first, all_steps), (second, steps) = train_with_checkpoint(), train_with_checkpoint()
    assert first == second
    assert steps < all_steps


def test_train_rejects_invalid_arrays(talk, sample):
    for arguments, message in [
        ((talk,), "needs its rate"),
        (([talk, talk * np.nan], 8000), "recording 1: a sample is NaN"),
        (((talk, 8),), "sample rate must be"),
        ((sample, 8000), "applies only to arrays"),
        (([0.1, 0.2], 8000), "not float"),
        ((talk[:0], 8000), "give more speech"),
    ]:
        with pytest.raises(VQSpeechError, match=message):
            train_to_bytes(*arguments)
