import pytest
import soundfile
import soxr

from vqspeech.evaluation import baselines


@pytest.fixture(scope="session")
def sentence(sample):
    """Return 5 s of read speech at 8 kHz."""
    samples, rate = soundfile.read(sample / "reader" / "0890.wav", dtype="float32")
    samples = soxr.resample(samples, rate, 8000)
    samples.flags.writeable = False
    return samples


@pytest.fixture
def require_codec2():
    """Skip the test unless Codec 2 is installed."""
    if not baselines.is_codec2_installed():
        pytest.skip("Codec 2 is not installed")
