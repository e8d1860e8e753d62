"""The context that is synthesized around a range of samples, and then discarded."""

from vqspeech.kernels import kernel

# These cover the receptive fields of the networks and the decay of the filters.
_LOOKBACK_BLOCKS, _LOOKAHEAD_BLOCKS = 12, 6
# The phase of the harmonics may integrate the pitch from the first sample. A range that starts
# before this time is cheap to synthesize from there, and so equals a full decode exactly.
_EXACT_SEEK_SECONDS = 10


@kernel
def compute_context_start(
    sample: int, block_samples: int, seek_seconds: float, stream_start_seconds: float
) -> int:
    """Return the block boundary from which to synthesize a stream whose output starts at `sample`.

    Samples include the stream's pre-roll. `seek_seconds` is the start of the range in the file,
    and `stream_start_seconds` that of the stream.
    """
    if seek_seconds <= stream_start_seconds or seek_seconds < _EXACT_SEEK_SECONDS:
        return 0
    return max(sample // block_samples - _LOOKBACK_BLOCKS, 0) * block_samples


@kernel
def compute_context_stop(sample: int, block_samples: int) -> int:
    """Return the block boundary up to which to synthesize for an output that ends at `sample`."""
    return (sample // block_samples + _LOOKAHEAD_BLOCKS + 1) * block_samples
