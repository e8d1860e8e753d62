"""Batches of codes, shaped (batch, codebooks, frames) like the `audio_codes` of `transformers`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Float32, Int64
from vqspeech.audio import check_sample_rate
from vqspeech.audio.samples import MAX_CHANNELS, check_frames
from vqspeech.codebook import CodebookSource
from vqspeech.errors import VQSpeechError
from vqspeech.study.synthesis import detokenize
from vqspeech.study.token_format import resolve_token_codebook
from vqspeech.study.tokenizing import check_code_depth, tokenize
from vqspeech.study.tokens import Tokens, check_integer_array
from vqspeech.utils.threads import map_ordered, resolve_thread_count
from vqspeech.utils.validation import check_integer


class TokenBatch(NamedTuple):
    """The tokens of several recordings.

    Attributes:
        codes: int64 [batch, codebooks, frames], padded on the right with zeros.
        lengths: the number of frames of each recording.
    """

    codes: Int64
    lengths: Int64

    @property
    def mask(self) -> Array:
        """A boolean array [batch, frames] that is false in the padding."""
        return np.arange(self.codes.shape[2]) < self.lengths[:, None]


def tokenize_batch(
    recordings: Sequence[ArrayLike] | ArrayLike,
    sample_rate: int,
    *,
    lengths: ArrayLike | None = None,
    depth: int | None = None,
    codebook: CodebookSource = None,
    denoise: bool | None = None,
    threads: int | None = None,
) -> TokenBatch:
    """Return the codes of `recordings`. Each one's are the same as if it were tokenized alone.

    Args:
        recordings: a list of arrays that `tokenize` accepts, or one padded array of the shape
            (batch, samples) or (batch, channels, samples).
        sample_rate: the sample rate of every recording, in Hz.
        lengths: the number of samples of each recording before its padding.
        depth: the number of codebooks in the result. The default is all of them.
        codebook: a codebook without prediction. The default is tokens-1.
        denoise: whether to remove background noise first. The default is True.
        threads: the number of threads, which does not change the result.
    """
    sample_rate, resolved = check_sample_rate(sample_rate), resolve_token_codebook(codebook)
    depth, items = check_code_depth(depth, resolved), _split_recordings(recordings)
    sample_counts = _check_lengths(lengths, [len(item) for item in items], "samples")

    def tokenize_item(index: int, threads: int) -> Array:
        samples = items[index][: sample_counts[index]]
        return tokenize(
            samples, sample_rate, depth=depth, codebook=resolved, denoise=denoise, threads=threads
        ).to_codes(resolved)

    codes = _map_items(tokenize_item, len(items), threads)
    frame_counts = np.array([item.shape[1] for item in codes], np.int64)
    return TokenBatch(_stack_padded(codes, (depth,), np.int64), frame_counts)


def detokenize_batch(
    codes: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    codebook: CodebookSource = None,
    threads: int | None = None,
) -> tuple[Float32, int]:
    """Decode `codes` [batch, codebooks, frames] to samples [batch, samples], and their rate.

    `lengths` has each item's frame count. The codes after it are not read, and the samples there
    are zeros. `codebook` is tokens-1 by default. Every item decodes at the same nominal level.
    """
    if isinstance(codes, TokenBatch):
        raise VQSpeechError("codes must be an array: pass the TokenBatch's `codes` and `lengths`")
    resolved = resolve_token_codebook(codebook)
    batch = check_integer_array("codes", codes, "pad the items to one length, and pass `lengths`")
    if batch.ndim != 3:
        raise VQSpeechError(
            f"codes must have the shape (batch, codebooks, frames), not {batch.shape}"
        )
    frame_counts = _check_lengths(lengths, [batch.shape[2]] * len(batch), "frames")

    def detokenize_item(index: int, threads: int) -> Array:
        tokens = Tokens.from_codes(batch[index, :, : frame_counts[index]], resolved)
        return detokenize(tokens, codebook=resolved, threads=threads)[0]

    samples = _map_items(detokenize_item, len(batch), threads)
    return _stack_padded(samples, (), np.float32), resolved.config.sample_rate


def _split_recordings(recordings: Sequence[ArrayLike] | ArrayLike) -> list[Array]:
    """Return each of `recordings` as an array whose first axis is time."""
    if isinstance(recordings, list | tuple):
        return _map_items(lambda index, _: check_frames(recordings[index]), len(recordings), 1)
    batch = np.asarray(recordings)
    # One recording of the shape (samples, channels) would otherwise pass as a large batch.
    is_one_recording = batch.ndim == 2 and batch.shape[1] <= MAX_CHANNELS < len(batch)
    has_channels_last = batch.ndim == 3 and batch.shape[1] > MAX_CHANNELS
    if batch.ndim not in (2, 3) or is_one_recording or has_channels_last:
        raise VQSpeechError(
            "recordings must be a list of arrays, or have the shape (batch, samples) or "
            f"(batch, channels, samples), not {batch.shape}"
        )
    return [item.T for item in batch]


def _check_lengths(lengths: ArrayLike | None, max_lengths: list[int], unit: str) -> list[int]:
    """Return `lengths`, each at most its entry of `max_lengths`, or those if it is None."""
    if lengths is None:
        return max_lengths
    values = check_integer_array("lengths", lengths, "give one integer for each item")
    if values.shape != (len(max_lengths),):
        raise VQSpeechError(
            f"lengths must have one value for each of the {len(max_lengths)} items of the batch, "
            f"not the shape {values.shape}"
        )
    return [
        check_integer(f"lengths[{index}]", length, 0, max_lengths[index], unit)
        for index, length in enumerate(values.tolist())
    ]


def _map_items(
    function: Callable[[int, int], Array], item_count: int, threads: int | None
) -> list[Array]:
    """Return `function(index, threads)` for each item. An error names the item's index."""
    thread_count = resolve_thread_count(threads)

    def run_item(index: int) -> Array:
        try:
            return function(index, max(thread_count // item_count, 1))
        except VQSpeechError as error:
            raise VQSpeechError(f"item {index} of the batch: {error}") from None

    return list(map_ordered(run_item, range(item_count), thread_count))


def _stack_padded(items: list[Array], inner_shape: tuple[int, ...], dtype: type) -> Array:
    """Stack `items` [*inner_shape, length], padding the last axis with zeros."""
    max_length = max((item.shape[-1] for item in items), default=0)
    batch: Array = np.zeros((len(items), *inner_shape, max_length), dtype)
    for row, item in zip(batch, items, strict=True):
        row[..., : item.shape[-1]] = item
    return batch
