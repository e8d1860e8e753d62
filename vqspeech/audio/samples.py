"""Validation and conversion of sample arrays, sample rates, and track and channel numbers."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vqspeech.arrays import Array, Float32
from vqspeech.errors import VQSpeechError
from vqspeech.utils.validation import check_integer, is_number

MIN_SAMPLE_RATE = 4_000
MAX_SAMPLE_RATE = 768_000
MAX_CHANNELS = 64
# Allows floats that hold 32-bit integer values, while sums of squares still fit in float32.
MAX_AMPLITUDE = 2.0**32


def check_sample_rate(sample_rate: Any) -> int:
    """Return `sample_rate` as an int, if it is an integer number of Hz in the supported range."""
    return check_integer("the sample rate", sample_rate, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE, "Hz")


def check_track(track: Any, track_count: int) -> None:
    """Raise VQSpeechError unless `track` is None or an integer from 1 to `track_count`."""
    if track is not None and not (is_number(track) and track in range(1, track_count + 1)):
        valid_choices = "1, the only one" if track_count == 1 else f"one from 1 to {track_count}"
        raise VQSpeechError(f"there is no audio track {track!r}; choose {valid_choices}")


def check_channel(channel: Any) -> int | None:
    """Return `channel` as an int from 1 to `MAX_CHANNELS`, or None, which selects the downmix."""
    return None if channel is None else check_integer("`channel=`", channel, 1, MAX_CHANNELS)


def select_channel(samples: ArrayLike, channel: int | None) -> Array:
    """Return a [frames, 1] view of `channel`, counting from 1, or of all channels if it is None."""
    frames, channel = check_frames(samples), check_channel(channel)
    if channel is None:
        return frames
    # An empty chunk of a stream need not have the stream's channel count.
    if not len(frames):
        return frames[:, :1]
    if channel > (channel_count := frames.shape[1]):
        choices = "the audio is mono" if channel_count == 1 else f"choose from 1 to {channel_count}"
        raise VQSpeechError(f"there is no channel {channel}; {choices}")
    return frames[:, channel - 1 : channel]


def check_frames(samples: ArrayLike) -> Array:
    """Validate the dtype and shape of `samples`, and return a [frames, channels] view."""
    try:
        array = np.asarray(samples)
    except ValueError as error:
        raise VQSpeechError(
            "the samples are ragged; all channels must have the same length"
        ) from error
    is_pcm = array.dtype.kind == "i" and array.dtype.itemsize in (2, 4)
    if not is_pcm and array.dtype.kind != "f":
        raise VQSpeechError(
            f"samples must be an array of int16, int32 or floats, not {array.dtype.name}; "
            "convert them, with full scale at 1.0 for floats"
        )
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or not 1 <= array.shape[1] <= MAX_CHANNELS:
        raise VQSpeechError(
            f"samples must be mono or frames x channels (at most {MAX_CHANNELS}), "
            f"not of shape {array.shape}; transpose them if the channels come first"
        )
    return array


def convert_to_float_frames(samples: ArrayLike) -> Float32:
    """Return `samples` as float32 [frames, channels] with full scale at 1, possibly as a view."""
    array = check_frames(samples)
    if array.dtype.kind == "i":
        return np.multiply(array, 2.0 ** (1 - 8 * array.dtype.itemsize), dtype=np.float32)
    peak = compute_peak_amplitude(array)
    if not math.isfinite(peak):
        raise VQSpeechError("a sample is NaN or infinite; repair or remove it")
    if peak > MAX_AMPLITUDE:
        raise VQSpeechError(f"a sample reaches {peak:.3g}; scale the audio so that it peaks near 1")
    return array.astype(np.float32, copy=False)


def compute_peak_amplitude(samples: NDArray[np.floating]) -> float:
    """Return the largest absolute value: 0 if `samples` is empty, and NaN if any is NaN."""
    return max(float(samples.max(initial=0)), -float(samples.min(initial=0)))


def convert_to_int16(samples: Float32) -> NDArray[np.int16]:
    """Round `samples`, with full scale at 1, to int16."""
    return np.clip(np.rint(samples * 32768), -32768, 32767).astype(np.int16)
