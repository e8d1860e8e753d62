import re

import numpy as np
import pytest

from vqspeech.codec import decode, encode
from vqspeech.errors import VQSpeechError


@pytest.mark.parametrize(("seconds", "max_bytes"), [(0.5, 40), (4, 200), (4, 340), (24, 2000)])
def test_file_nearly_fills_max_bytes(talk, seconds, max_bytes):
    speech = talk[: int(8000 * seconds)]
    data = encode(speech, 8000, max_bytes=max_bytes)
    assert 0.9 * max_bytes <= len(data) <= max_bytes
    assert len(decode(data)[0]) == len(speech)


def test_bytes_of_silent_segments_are_reallocated(talk):
    silence = np.zeros(20 * 8000, np.float32)
    recording = np.concatenate([silence, talk[:80000], silence])
    data = encode(recording, 8000, max_bytes=1800)
    assert 0.9 * 1800 <= len(data) <= 1800
    assert data == encode(recording, 8000, max_bytes=1800, threads=1)


@pytest.mark.parametrize("bitrate", [None, 600])
def test_large_max_bytes_gives_maximum_or_requested_bitrate(talk, bitrate):
    data = encode(talk[:24000], 8000, max_bytes=10**6, bitrate=bitrate)
    assert data == encode(talk[:24000], 8000, bitrate=bitrate or 16_000)


@pytest.mark.parametrize("length", [0, 100, 32000])
@pytest.mark.parametrize("fixed_rate", [False, True])
def test_small_max_bytes_error_reports_exact_minimum(talk, fixed_rate_codebook, length, fixed_rate):
    def encode_within(max_bytes):
        codebook = fixed_rate_codebook if fixed_rate else None
        return encode(talk[:length], 8000, max_bytes=max_bytes, codebook=codebook)

    with pytest.raises(VQSpeechError) as error:
        encode_within(5)
    minimum = int(re.search(r"at least (\d+)", str(error.value))[1])
    assert len(encode_within(minimum)) <= minimum
    with pytest.raises(VQSpeechError, match=f"at least {minimum}"):
        encode_within(minimum - 1)
