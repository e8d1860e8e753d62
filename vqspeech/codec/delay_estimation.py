"""The playout delay that a jitter buffer should hold, estimated from arrival times.

A *transit time* is an access unit's arrival time on the receiver's clock, minus its position in the
stream. It includes the unknown offset between the two clocks, and so does every delay here.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vqspeech.arrays import Float64

# The jitter statistics cover this much of the stream.
_HISTORY_SECONDS = 20.0
# The baseline is the minimum transit time in this much of the stream, and at least 4 units. It
# follows clock drift, route changes and the sender's pauses, so those do not count as jitter.
_BASELINE_SECONDS, _MIN_BASELINE_UNITS = 2.0, 4
# The seconds of delay that cost as much as one second of recent late audio. The cost falls linearly
# to 0 with age, so a steady 1% of late audio costs 25 ms. It is less than 1, so that a single delay
# spike of any length does not raise the delay.
_LATE_AUDIO_COST = 0.25
# The jitter that is assumed until a baseline's worth of units has arrived.
_INITIAL_JITTER_SECONDS = 0.04
# Two units that redundancy recovers within the jitter's history raise the delay by one unit, until
# none has been recovered for this long. Without this hysteresis, the delay would oscillate.
_REDUNDANCY_HOLD_SECONDS = 60.0
# Only a lost unit needs its redundancy in time, so that delay covers just this fraction of jitter.
_REDUNDANCY_JITTER_FRACTION = 0.5


class DelayEstimator:
    """Tracks the transit times of a stream whose units last about `unit_seconds`.

    Attributes:
        baseline: the recent minimum transit time, in seconds.
        jitter: the delay above `baseline` that minimizes the cost of delay and of late audio.
    """

    def __init__(self, unit_seconds: float) -> None:
        self._baseline_units = max(math.ceil(_BASELINE_SECONDS / unit_seconds), _MIN_BASELINE_UNITS)
        self._history_units = round(_HISTORY_SECONDS / _BASELINE_SECONDS) * self._baseline_units
        max_cost = _LATE_AUDIO_COST * _HISTORY_SECONDS / self._history_units
        self._late_costs = np.linspace(0, max_cost, self._history_units)
        self._transit_times = np.zeros(0)
        self._unit_seconds, self._seconds_since_recovery = unit_seconds, math.inf
        self._waits_for_redundancy = False
        self.baseline = self.jitter = 0.0

    def get_target_delay(self, min_jitter: float) -> float:
        """Return the delay to hold, which allows for at least `min_jitter` seconds of jitter."""
        margin = max(self.jitter, min_jitter)
        if self._waits_for_redundancy:
            jitter = max(_REDUNDANCY_JITTER_FRACTION * self.jitter, min_jitter)
            margin = max(margin, self._unit_seconds + jitter)
        return self.baseline + margin

    def add_recovery(self) -> None:
        """Record that a missing unit was recovered from the redundancy in its successor."""
        self._waits_for_redundancy |= self._seconds_since_recovery < _HISTORY_SECONDS
        self._seconds_since_recovery = 0.0

    def add_transit_time(self, seconds: float) -> None:
        """Record one unit's transit time, and update `baseline` and `jitter`."""
        self._seconds_since_recovery += self._unit_seconds
        self._waits_for_redundancy &= self._seconds_since_recovery < _REDUNDANCY_HOLD_SECONDS
        times = self._transit_times = np.append(self._transit_times, seconds)[
            -self._history_units :
        ]
        baselines = _compute_baselines(times, min(self._baseline_units, len(times)))
        delays = times - baselines
        # At each delay in this order, the units before it would have been late.
        order = np.argsort(-delays)
        costs = self._late_costs[-len(times) :][order]
        best = order[np.argmin(delays[order] + np.cumsum(costs) - costs)]
        self.baseline, self.jitter = float(baselines[-1]), float(delays[best])
        if len(times) < self._baseline_units:
            self.jitter = max(self.jitter, _INITIAL_JITTER_SECONDS)


def _compute_baselines(times: Float64, width: int) -> Float64:
    """Return the greater of the minima of the `width` values up to and from each of `times`.

    A minimum on one side alone would lag behind a step, which would then count as jitter.
    """
    minima = sliding_window_view(times, width).min(axis=1)
    starts = np.arange(len(times))
    return np.maximum(
        minima.take(starts - width + 1, mode="clip"), minima.take(starts, mode="clip")
    )
