import pytest

import vqspeech


@pytest.fixture(scope="session")
def sentence(sample):
    """Return 3 s of speech at 16 kHz, and the sample rate."""
    samples, rate = vqspeech.read_audio(sample / "reader" / "0880.wav")
    samples.flags.writeable = False
    return samples, rate


@pytest.fixture
def classic_features(sentence):
    return vqspeech.features(*sentence, config="classic")
