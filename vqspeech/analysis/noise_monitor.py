"""The warning that the denoiser removes much of a recording."""

import warnings
from contextvars import ContextVar

from vqspeech.analysis.preprocessing import SegmentSignal

# The warning needs this many removed seconds, making up this fraction of the input so far.
_WARNING_SECONDS, _WARNING_FRACTION = 3.0, 0.5

# The warning refers to the recording by this name, which a caller can set to a file name.
RECORDING_NAME = ContextVar("RECORDING_NAME", default="this recording")


class NoiseRemovalMonitor:
    """Warns once if the denoiser removes most of the power from much of one recording.

    Each segment is added once, in order.
    """

    def __init__(self, sample_rate: int) -> None:
        self._name, self._has_warned = RECORDING_NAME.get(), False
        self._min_removed_samples = _WARNING_SECONDS * sample_rate
        self._removed_count = 0

    def add_segment(self, signal: SegmentSignal, start: int, end: int, is_last: bool) -> None:
        """Record the denoised `signal` for positions `start` to `end`, and warn at a threshold."""
        if self._has_warned or end == start:
            return
        if signal.is_removed:
            self._removed_count += end - start
        elif not is_last:
            return
        threshold = max(_WARNING_FRACTION * end, 0 if is_last else self._min_removed_samples)
        if self._removed_count > threshold:
            self._has_warned = True
            warnings.warn(
                f"much of {self._name} seems to be noise, which is removed: "
                "to keep it, pass `denoise=False`",
                stacklevel=1,
            )
