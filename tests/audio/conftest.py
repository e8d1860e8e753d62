from pathlib import Path

import pytest
import soundfile

SAMPLE_CORPUS = Path(__file__).parents[2] / "corpora" / "sample"


@pytest.fixture(scope="session")
def speech():
    """Return three seconds of speech at 16 kHz, as floats that hold exact 16-bit values."""
    samples, _ = soundfile.read(SAMPLE_CORPUS / "reader" / "0880.wav", dtype="float32")
    samples.flags.writeable = False
    return samples
