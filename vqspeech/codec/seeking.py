"""Time ranges of a file, and the ranges of samples that decoding them needs."""

import math
import sys
from typing import NamedTuple, Self

from vqspeech.core.seeking import compute_context_start, compute_context_stop
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import check_number

ALL_SAMPLES = range(sys.maxsize)
# A finite replacement for infinity: past the end of any file, and small enough for a `range`.
_MAX_SECONDS = 1e12


class TimeRange(NamedTuple):
    """A range of a file's decoded output, in seconds."""

    start: float = 0.0
    end: float = math.inf

    @classmethod
    def from_arguments(cls, start: float | None, end: float | None) -> Self:
        """Validate a caller's `start` and `end`. None stands for that end of the file."""
        start = 0.0 if start is None else check_number("start", start, 0, unit="seconds")
        end = math.inf if end is None else check_number("end", end, 0, unit="seconds")
        if end <= start:
            raise VQSpeechError(f"end ({end:g} s) must come after start ({start:g} s)")
        return cls(start, end)

    def to_sample_range(
        self, stream_start_seconds: float, sample_rate: int, preroll_samples: int
    ) -> range:
        """Return this range in the samples of one chained stream, which include its pre-roll.

        `stream_start_seconds` is the time in the file at which the stream's output starts.
        """
        start, end = (
            round(min(max(seconds - stream_start_seconds, 0), _MAX_SECONDS) * sample_rate)
            for seconds in (self.start, self.end)
        )
        return range(preroll_samples + start, preroll_samples + end)

    def add_context(self, samples: range, stream_start_seconds: float, block_samples: int) -> range:
        """Return `samples` extended by the context of synthesis, and aligned to blocks."""
        start = compute_context_start(
            samples.start, block_samples, self.start, stream_start_seconds
        )
        return range(start, compute_context_stop(samples.stop, block_samples))


FULL_RANGE = TimeRange()
# With this range, a reader checks a file to its end and returns no segment.
VERIFY_ONLY = TimeRange(math.inf, math.inf)
