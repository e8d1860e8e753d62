"""Time-scale modification by pitch-synchronous overlap-add, which adds no delay.

A splice crossfades two adjacent spans of `lag` samples, and so removes or inserts `lag` samples
without changing the pitch. It is inaudible where the spans match: in a pause, or in a steady vowel
at a multiple of the pitch period.
"""

import math

import numpy as np

from vqspeech.arrays import Float32, Float32_1D
from vqspeech.kernels import kernel

# The range of lags includes a pitch period or a multiple of one, from 50 Hz up.
_MIN_LAG_SECONDS, _MAX_LAG_SECONDS = 0.0025, 0.02
# The length of input that allows every lag.
SPLICE_WINDOW_SECONDS = 2 * _MAX_LAG_SECONDS
# The tracked peak power of the speech decays with this time constant, to a floor of −50 dBFS.
_PEAK_DECAY_SECONDS, _MIN_PEAK_POWER = 3.0, 1e-5


@kernel
def _measure_mismatch(samples: Float32_1D, lag: int) -> float:
    """Return the mean squared difference between the first two spans of `lag` samples."""
    following, total = samples[lag:], np.float32(0)
    for n in range(lag):
        difference = samples[n] - following[n]
        total += difference * difference
    return float(total) / lag


@kernel
def _find_best_lag(samples: Float32_1D, min_lag: int, max_lag: int) -> int:
    """Return the lag with the least mismatch per sample of lag, or the longest of equal ones."""
    best_lag, best_cost = max_lag, _measure_mismatch(samples, max_lag) / max_lag
    for lag in range(max_lag - 1, min_lag - 1, -1):
        cost = _measure_mismatch(samples, lag) / lag
        if cost < best_cost:
            best_lag, best_cost = lag, cost
    return best_lag


def _crossfade_samples(outgoing: Float32, incoming: Float32) -> Float32:
    weights = (np.arange(len(outgoing), dtype=np.float32) + 0.5) / len(outgoing)
    return outgoing + weights * (incoming - outgoing)


class TimeScaler:
    """Changes the length of consecutive windows of one signal, by at most one splice in each."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate, self._peak_power = sample_rate, _MIN_PEAK_POWER
        # This loads the kernels, which is too slow for an audio callback.
        _measure_mismatch(np.zeros(2, np.float32), _find_best_lag(np.zeros(2, np.float32), 1, 1))

    def scale_window(self, samples: Float32, max_change: float, max_distortion: float) -> Float32:
        """Return `samples` longer by up to `max_change` seconds, or shorter if that is negative.

        They are unchanged if the best splice exceeds `max_distortion`. That is its mismatch over
        the geometric mean of the window's power and the speech's peak power: about 0.02 in a pause,
        0.1 in a steady vowel, and 2 in noise at the peak power.
        """
        rate, power = self._sample_rate, float(samples @ samples) / max(len(samples), 1)
        decay = math.exp(-len(samples) / rate / _PEAK_DECAY_SECONDS)
        self._peak_power = max(self._peak_power * decay, power, _MIN_PEAK_POWER)
        min_lag = round(_MIN_LAG_SECONDS * rate)
        max_lag = min(int(min(abs(max_change), _MAX_LAG_SECONDS) * rate), len(samples) // 2)
        if max_lag < min_lag:
            return samples
        lag = _find_best_lag(samples, min_lag, max_lag)
        if _measure_mismatch(samples, lag) > max_distortion * math.sqrt(power * self._peak_power):
            return samples
        first, second = samples[:lag], samples[lag : 2 * lag]
        if max_change < 0:
            return np.concatenate([_crossfade_samples(first, second), samples[2 * lag :]])
        return np.concatenate([first, _crossfade_samples(second, first), samples[lag:]])
