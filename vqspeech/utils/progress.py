"""The callback through which a long job reports its progress, and the estimate of its time left."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

# The arguments are the name of the current step, the units of work completed, and the total units.
Progress = Callable[[str, int, int], None]

# The total that the callbacks of `split_progress` report.
RUN_UNITS = 100_000
# A rate that is measured over less time than this is too noisy to show.
_MIN_RATE_SECONDS = 1.0


def ignore_progress(step: str, completed: int, total: int) -> None:
    """Do nothing. This is the default `Progress` callback."""


def split_progress(progress: Progress, weights: Sequence[float]) -> list[Progress]:
    """Return a callback for each consecutive part of a job, whose relative durations are `weights`.

    Each converts its part's counts to those of the entire job, and passes them to `progress`.
    """
    bounds = [round(RUN_UNITS * end / (sum(weights) or 1)) for end in accumulate([0, *weights])]
    return [partial(_report_part, progress, start, stop) for start, stop in pairwise(bounds)]


def _report_part(
    progress: Progress, start: int, stop: int, step: str, completed: int, total: int
) -> None:
    progress(step, start + (stop - start) * completed // total if total else stop, RUN_UNITS)


class RemainingTimeEstimator:
    """Extrapolates the rate of progress in the second half of the elapsed time.

    That excludes the jump at the start of a resumed run, and follows a slower or faster phase.
    """

    def __init__(self, start_time: float) -> None:
        self._start_time = start_time
        self._samples = deque([(start_time, 0.0)])

    def estimate_seconds(self, now: float, fraction: float) -> float | None:
        """Record the completed `fraction` at time `now`. Return the seconds left, if known."""
        self._samples.append((now, fraction))
        while len(self._samples) > 2 and self._samples[1][0] <= (self._start_time + now) / 2:
            self._samples.popleft()
        past_time, past_fraction = self._samples[0]
        if now - past_time < _MIN_RATE_SECONDS or fraction <= past_fraction:
            return None
        return (1 - fraction) * (now - past_time) / (fraction - past_fraction)
