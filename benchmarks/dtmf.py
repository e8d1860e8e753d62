"""A DTMF generator, and a detector that shares no code with the codec."""

from difflib import SequenceMatcher
from itertools import groupby

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vqspeech.arrays import Float32

DIGITS = "123A456B789C*0#D"
# The frequencies of the keypad's rows, and of its columns.
TONE_HZ = np.array([[697, 770, 852, 941], [1209, 1336, 1477, 1633]])
DIGIT_SECONDS = PAUSE_SECONDS = 0.12
TONE_AMPLITUDE = 0.15

# This is the usual Goertzel detector's window: 205 samples at 8 kHz.
_WINDOW_SECONDS, _HOP_SECONDS = 205 / 8000, 0.005
# A digit is detected in consecutive windows that span this duration.
_MIN_DIGIT_SECONDS = 0.04
_MIN_TONE_AMPLITUDE = 0.01
# The maximum level difference between the two tones, and each one's margin within its group.
_MAX_TWIST_DB, _MIN_MARGIN_DB = 8, 8
_MIN_TONE_POWER_FRACTION = 0.7


def generate_digits(sample_rate: int) -> Float32:
    """Return all `DIGITS` in order, each between two pauses."""
    times = np.arange(round(DIGIT_SECONDS * sample_rate)) / sample_rate
    rows, columns = TONE_AMPLITUDE * np.sin(2 * np.pi * TONE_HZ[..., None] * times)
    pause = np.zeros(round(PAUSE_SECONDS * sample_rate))
    parts = [part for row in rows for column in columns for part in (row + column, pause)]
    return np.concatenate([pause, *parts], dtype=np.float32)


def detect_digits(samples: Float32, sample_rate: int) -> str:
    """Return the digits in `samples`. A digit that is interrupted is returned twice."""
    length, hop = round(_WINDOW_SECONDS * sample_rate), round(_HOP_SECONDS * sample_rate)
    windows = sliding_window_view(samples, length)[::hop]
    phasors = np.exp(2j * np.pi * TONE_HZ[..., None] * np.arange(length) / sample_rate)
    powers = 2 * np.abs(np.einsum("wn,gtn->wgt", windows, phasors) / length) ** 2
    *_, second_powers, peak_powers = np.sort(powers).transpose(2, 0, 1)
    is_valid = (
        (peak_powers.min(axis=1) > _MIN_TONE_AMPLITUDE**2 / 2)
        & (peak_powers.max(axis=1) < 10 ** (_MAX_TWIST_DB / 10) * peak_powers.min(axis=1))
        & (peak_powers > 10 ** (_MIN_MARGIN_DB / 10) * second_powers).all(axis=1)
        & (peak_powers.sum(axis=1) > _MIN_TONE_POWER_FRACTION * np.mean(windows**2, axis=1))
    )
    indices = np.where(is_valid, np.ravel_multi_index(powers.argmax(axis=2).T, (4, 4)), -1)
    min_window_count = 1 + round((_MIN_DIGIT_SECONDS - _WINDOW_SECONDS) / _HOP_SECONDS)
    return "".join(
        DIGITS[index]
        for index, run in groupby(indices)
        if index >= 0 and len(list(run)) >= min_window_count
    )


def count_correct_digits(detected: str) -> int:
    """Return how many of `DIGITS` occur in order in `detected`."""
    return sum(match.size for match in SequenceMatcher(a=DIGITS, b=detected).get_matching_blocks())
