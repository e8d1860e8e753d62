import pytest

import vqspeech


@pytest.fixture(scope="session")
def quantizer():
    return vqspeech.Codebook.load("speech-1").quantizer


@pytest.fixture(scope="session")
def features(quantizer, talk):
    """The features of 8 s of speech, which are 200 blocks."""
    return vqspeech.features(talk[:64000], 8000, config=quantizer.config)
