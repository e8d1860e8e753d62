"""The YIN pitch estimator (de Cheveigné and Kawahara, 2002), which only the metrics use."""

import math

import numpy as np

from vqspeech.arrays import Float32, Float32_1D, Float64, Float64_1D
from vqspeech.dsp.scales import MAX_PITCH_HZ, MIN_PITCH_HZ
from vqspeech.kernels import inline, kernel

# The first local minimum of the normalized difference that is below this gives the period.
_THRESHOLD = 0.1
_EPSILON = 1e-300


def estimate_pitch(samples: Float32, sample_rate: int, frame_length: int, hop: int) -> Float64:
    """Return the pitch in Hz of each frame of `samples`, whether or not it is voiced."""
    periods = np.empty((len(samples) - frame_length) // hop + 1)
    differences = np.empty(math.ceil(sample_rate / MIN_PITCH_HZ) + 1)
    min_lag = int(sample_rate / MAX_PITCH_HZ)
    _estimate_periods(samples, frame_length, hop, min_lag, differences, periods)
    return sample_rate / periods


@kernel
def _estimate_periods(
    samples: Float32_1D,
    frame_length: int,
    hop: int,
    min_lag: int,
    differences: Float64_1D,
    periods: Float64_1D,
) -> None:
    """Write each frame's period in samples. `differences` is scratch, with a value for each lag."""
    for index in range(len(periods)):
        frame, difference_sum = samples[index * hop : index * hop + frame_length], 0.0
        for lag in range(1, len(differences)):
            difference, later = 0.0, frame[lag:]
            for n in range(len(later)):
                difference += np.float64(frame[n] - later[n]) ** 2
            # The frame is followed by zeros.
            for sample in frame[len(later) :]:
                difference += np.float64(sample) ** 2
            difference_sum += difference
            differences[lag] = lag * difference / (difference_sum + _EPSILON)
        periods[index] = min_lag + _find_trough(differences[min_lag:])


@inline
def _find_trough(values: Float64) -> float:
    """Return the position of the first minimum below `_THRESHOLD`, or else of the lowest one."""
    best = 0
    for n in range(1, len(values)):
        if values[n] < values[best]:
            best = n
        elif values[best] < _THRESHOLD:
            break
    if not 0 < best < len(values) - 1:
        return best
    before, after = values[best - 1] - values[best], values[best + 1] - values[best]
    return best + (before - after) / (2 * (before + after))
