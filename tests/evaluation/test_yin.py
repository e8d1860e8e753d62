import librosa
import numpy as np

import vqspeech
from vqspeech.dsp.scales import MAX_PITCH_HZ, MIN_PITCH_HZ
from vqspeech.evaluation.yin import estimate_pitch

RATE, FRAME_LENGTH, HOP = 4000, 192, 40


def test_pitch_of_speech_matches_librosa(talk):
    samples = vqspeech.audio.resample(talk, 8000, RATE)
    limits = {"fmin": MIN_PITCH_HZ, "fmax": MAX_PITCH_HZ}
    expected = librosa.yin(
        samples, sr=RATE, frame_length=FRAME_LENGTH, hop_length=HOP, center=False, **limits
    )
    errors = np.abs(estimate_pitch(samples, RATE, FRAME_LENGTH, HOP) / expected - 1)
    assert np.mean(errors < 0.001) > 0.98


def test_silence_has_a_finite_pitch():
    assert np.isfinite(estimate_pitch(np.zeros(400, "f4"), RATE, FRAME_LENGTH, HOP)).all()
