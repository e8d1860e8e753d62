"""The crossfade between the chained streams of a file, whose waveforms are not continuous."""

import math

from vqspeech.arrays import Float32_1D
from vqspeech.kernels import kernel

# A shorter crossfade spreads the low harmonics over the spectrum, and a longer one softens an
# onset.
_CROSSFADE_SECONDS = 0.01


def count_crossfade_samples(sample_rate: int) -> int:
    """Return the length of the crossfade at `sample_rate` Hz."""
    return round(_CROSSFADE_SECONDS * sample_rate)


@kernel
def apply_crossfade(samples: Float32_1D, offset: int, continuation: Float32_1D) -> None:
    """Fade from `continuation` into `samples` with a raised cosine, in place.

    `continuation` is the previous stream's synthesis past its end, and `offset` is the index in it
    of `samples[0]`, which may be negative.
    """
    for index in range(max(offset, 0), min(offset + len(samples), len(continuation))):
        weight = math.cos(math.pi / 2 * (index + 0.5) / len(continuation)) ** 2
        samples[index - offset] += weight * (continuation[index] - samples[index - offset])
