"""A look-ahead peak limiter that keeps samples within full scale without clipping.

The decoder preserves a recording's power but not its phase, so a recording that just reached full
scale decodes with a few peaks above it. Attenuating the entire recording would change its level.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.audio.samples import compute_peak_amplitude

# The amplitude to which a peak above full scale is reduced.
LIMITED_PEAK = 0.98
# About one pitch period: a faster gain change would buzz, and a slower one would delay live audio.
_BLOCK_SECONDS = 0.01


def limit_peaks(chunks: Iterable[Float32], sample_rate: int) -> Iterator[Float32]:
    """Yield the samples of `chunks`, smoothly reducing the gain around each peak above 1.

    At most two blocks are buffered, and the output does not depend on chunk boundaries.
    """
    block_samples = round(_BLOCK_SECONDS * sample_rate)
    buffered = np.empty(0, np.float32)
    # The maximum gain for the last block that was yielded.
    previous_max_gain = np.float32(1)
    for chunk in chunks:
        buffered = np.concatenate([buffered, chunk])
        complete_samples = len(buffered) - len(buffered) % block_samples
        if complete_samples > block_samples:
            limited, previous_max_gain = _limit_blocks(
                buffered[:complete_samples].reshape(-1, block_samples), previous_max_gain
            )
            buffered = buffered[complete_samples - block_samples :]
            yield limited
    padded = np.pad(buffered, (0, 3 * block_samples - len(buffered)))
    yield _limit_blocks(padded.reshape(-1, block_samples), previous_max_gain)[0][: len(buffered)]


def _limit_blocks(blocks: Float32, previous_max_gain: np.float32) -> tuple[Float32, np.float32]:
    """Limit `blocks` [blocks, samples], and return the samples and the last block's maximum gain.

    The final row of `blocks` is only look-ahead, and is excluded from both results.
    """
    if previous_max_gain == 1 and compute_peak_amplitude(blocks) <= 1:
        return blocks[:-1].ravel(), previous_max_gain
    peaks = np.abs(blocks).max(axis=1)
    max_gains = np.append(
        previous_max_gain, LIMITED_PEAK / np.where(peaks > 1, peaks, LIMITED_PEAK)
    )
    # A linear ramp between two boundary gains never exceeds the maximum gain of its block.
    boundary_gains = np.minimum(max_gains[:-1], max_gains[1:])[:, None]
    ramp = np.linspace(0, 1, blocks.shape[1], endpoint=False, dtype=np.float32)
    gains = boundary_gains[:-1] + (boundary_gains[1:] - boundary_gains[:-1]) * ramp
    return (blocks[:-1] * gains).ravel(), max_gains[-2]
