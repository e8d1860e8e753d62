"""Stored codes of tokens-1 must always decode to their recording. Never regenerate them."""

from pathlib import Path

import numpy as np
from pystoi import stoi

import vqspeech


def test_stored_codes_decode_to_their_recording(sample):
    samples, rate = vqspeech.read_audio(sample / "reader" / "0880.wav")
    codes = np.load(Path(__file__).parent / "tokens-1" / "0880.npy")
    outputs = (vqspeech.detokenize_batch(codes[None, :depth])[0][0] for depth in range(3, 9))
    scores = [stoi(samples, output[: len(samples)], rate, extended=True) for output in outputs]
    # A row that was read as another stage would lower the score.
    assert scores == sorted(scores) and scores[-1] > 0.78
