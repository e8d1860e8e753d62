"""Adaptive downmixing to mono that neither cancels nor attenuates speech.

A plain mean cancels anti-phase stereo, and attenuates speech that is in only one channel. Here the
weights follow the recent channel covariance C. A channel in anti-phase with the reference channel
is inverted, which gives the signs s, and the sum is scaled by min(1, trace(C) / s'Cs). That is 1/n
for n copies of one signal, and 1 for a signal in one channel or a different one in each.

A channel that is a delayed copy of another (an echo, as from a second microphone) would cause comb
filtering, so it is muted. The lag search is expensive, and runs only when a channel's power reaches
a new peak. Each later block is checked at that lag, so the channel is unmuted as soon as it has an
independent signal.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vqspeech.arrays import Array, Float32, Float64
from vqspeech.audio.samples import compute_peak_amplitude, convert_to_float_frames, select_channel
from vqspeech.errors import VQSpeechError

# 10 ms at up to 96 kHz.
MAX_LAG_FRAMES = 1024
# With `MAX_LAG_FRAMES`, a power of two. A longer window better separates speakers of equal pitch.
SEARCH_FRAMES = 8192 - MAX_LAG_FRAMES
# A lag search runs when a channel's power exceeds its previous peak by this factor.
_PEAK_STEP_RATIO = 4
# The previous peak decays by that factor in this many blocks.
_PEAK_DECAY_BLOCKS = 512
_MIN_ECHO_CORRELATION = 0.8
# A lag's correlation must exceed that at lag 0 by this much. Otherwise the mean is harmless.
_MIN_CORRELATION_GAIN = 0.01
# An echo with a smaller fraction of the reference's power causes no audible comb filtering.
_MIN_ECHO_POWER_RATIO = 0.003
# The reference is the first channel with this fraction of the maximum power, so that channels of
# equal power do not alternate.
_REFERENCE_POWER_RATIO = 0.25
# A channel is unmuted when the residual of the echo model exceeds this fraction of a block's power.
_UNMUTE_RESIDUAL_RATIO = 0.5
# For that test, a block's power is at least this fraction of the channel's recent power, so that
# noise in a pause is ignored.
_PAUSE_POWER_RATIO = 0.25
_ENERGY_FLOOR_RATIO = 1e-4

# The weights are updated once per block. This is also the maximum latency for live input.
BLOCK_FRAMES = 256
# A power of two. A longer window gives steadier weights, and a shorter one adapts sooner.
WINDOW_BLOCKS = 128
# Bounds the size of temporary arrays, which keeps them in the CPU cache.
BATCH_FRAMES = 128 * BLOCK_FRAMES
# Spaced microphones can have a slightly negative correlation, and must not be inverted for it.
_ANTI_PHASE_CORRELATION = -0.5
# After a power increase of this ratio, the previous weights reflect only the preceding pause.
ONSET_POWER_RATIO = 100.0
_RAMP = np.arange(1, BLOCK_FRAMES + 1, dtype=np.float32) / BLOCK_FRAMES


class _Echo(NamedTuple):
    """The model channel[t] ≈ gain · reference[t − lag]."""

    channel: int
    lag: int
    gain: float


class _EchoDetector:
    """Detects echo channels in a stream of complete blocks, independently of their batching."""

    def __init__(self, channel_count: int) -> None:
        self.is_unmuted = np.ones(channel_count, bool)
        """For each channel, whether it is unmuted in the latest block."""
        self._history = np.zeros((channel_count, SEARCH_FRAMES), np.float32)
        self._peak_levels = np.full(channel_count, -np.inf)
        self._block_count = 0
        self._reference = 0
        self._echoes: list[_Echo] = []

    def push(self, planar: Float32, covariances: Float64) -> NDArray[np.bool_]:
        """Return a [blocks, channels] mask of the channels to mix.

        `planar` is [channels, blocks, frames]. `covariances` is [blocks, channels, channels]: the
        mean over the window that ends at each block.
        """
        channel_count, block_count, block_frames = planar.shape
        samples = planar.reshape(channel_count, -1)
        powers = np.diagonal(covariances, axis1=1, axis2=2)
        power_levels = self._quantize_powers(powers)
        is_unmuted = np.ones((block_count, channel_count), bool)
        start_block = 0
        while start_block < block_count:
            start = start_block * block_frames
            if (power_levels[start_block] > self._peak_levels).any():
                self._peak_levels = np.maximum(self._peak_levels, power_levels[start_block])
                recent = self._slice_with_history(
                    samples, start + block_frames - SEARCH_FRAMES, start + block_frames
                )
                self._search_echoes(recent, covariances[start_block])
            # The mask is constant until the next power peak, or until a channel is unmuted.
            stop_block = start_block + _find_first_true(
                (power_levels[start_block:] > self._peak_levels).max(axis=1)
            )
            unmute_blocks = {
                echo: start_block
                + _find_first_true(
                    self._detect_independent_signal(
                        echo, samples, start, block_frames, powers[start_block:stop_block]
                    )
                )
                for echo in self._echoes
            }
            stop_block = min([stop_block, *(block + 1 for block in unmute_blocks.values())])
            for echo, block in unmute_blocks.items():
                is_unmuted[start_block : min(block, stop_block), echo.channel] = False
                if block < stop_block:
                    self._echoes.remove(echo)
                    # This may be just a long pause, so reset the peaks to search at the next onset.
                    self._peak_levels = power_levels[block]
            start_block = stop_block
        self._history = self._slice_with_history(
            samples, block_count * block_frames - SEARCH_FRAMES, block_count * block_frames
        ).copy()
        self.is_unmuted = is_unmuted[-1]
        return is_unmuted

    def _slice_with_history(self, samples: Float32, start: int, stop: int) -> Float32:
        """Return `samples[:, start:stop]`, where a negative index refers to earlier batches."""
        if start >= 0:
            return samples[:, start:stop]
        return np.hstack([self._history[:, start:], samples[:, : max(stop, 0)]])[:, : stop - start]

    def _quantize_powers(self, powers: Float64) -> Float64:
        """Return integer log power levels, with an offset that grows so that old peaks decay."""
        ages = (self._block_count + np.arange(len(powers))) / _PEAK_DECAY_BLOCKS
        self._block_count += len(powers)
        with np.errstate(divide="ignore"):
            return np.floor(np.log(powers) / np.log(_PEAK_STEP_RATIO) + ages[:, None])

    def _search_echoes(self, recent: Float32, covariance: Float64) -> None:
        """Search the `recent` samples for channels that are echoes of the reference channel."""
        powers = np.diagonal(covariance)
        is_strong = powers >= _REFERENCE_POWER_RATIO * powers.max()
        if not is_strong[self._reference] and not self._echoes:
            self._reference = int(np.argmax(is_strong))
        reference = self._reference
        is_in_phase = (
            covariance[reference] ** 2
            >= (1 - _MIN_CORRELATION_GAIN) ** 2 * powers * powers[reference]
        )
        is_candidate = ~is_in_phase & (powers > _MIN_ECHO_POWER_RATIO * powers[reference])
        is_candidate[[echo.channel for echo in self._echoes]] = False
        for channel in np.flatnonzero(is_candidate).tolist():
            echo = _estimate_echo(recent[reference], recent[channel], channel)
            # A much louder channel is itself the source, as when another speaker starts.
            if echo and _REFERENCE_POWER_RATIO * echo.gain**2 <= 1:
                self._echoes.append(echo)

    def _detect_independent_signal(
        self, echo: _Echo, samples: Float32, start: int, block_frames: int, powers: Float64
    ) -> NDArray[np.bool_]:
        """Return, for each block, whether the channel has a signal that `echo` does not explain."""

        def get_delayed_blocks(channel: int, delay: int) -> Float32:
            span = self._slice_with_history(
                samples, start - delay, start - delay + len(powers) * block_frames
            )
            return span[channel].reshape(-1, block_frames)

        channel_blocks = get_delayed_blocks(echo.channel, max(-echo.lag, 0))
        residual = channel_blocks - np.float32(echo.gain) * get_delayed_blocks(
            self._reference, max(echo.lag, 0)
        )
        floor = _PAUSE_POWER_RATIO * powers[:, echo.channel]
        return _compute_block_energies(residual) > _UNMUTE_RESIDUAL_RATIO * np.maximum(
            _compute_block_energies(channel_blocks), floor
        )


def _find_first_true(flags: NDArray[np.bool_]) -> int:
    """Return the index of the first true element of `flags`, or its length if there is none."""
    return int(flags.argmax()) if flags.any() else len(flags)


def _compute_block_energies(blocks: Float32) -> Float32:
    """Return each block's sum of squares after removing its DC offset."""
    sums = np.vecdot(blocks, np.ones(blocks.shape[1], np.float32))
    return np.vecdot(blocks, blocks) - sums * sums / blocks.shape[1]


def _estimate_echo(reference: Float32, other: Float32, channel: int) -> _Echo | None:
    """Return the lag and gain at which `other` repeats `reference`, or None if it does not."""
    pair = np.stack([reference, other])
    pair -= pair.mean(axis=1, keepdims=True)
    # Normalize, so that products of spectra fit in float32 at any level.
    pair /= compute_peak_amplitude(pair) or 1
    spectra = np.fft.rfft(pair, SEARCH_FRAMES + MAX_LAG_FRAMES)
    lags = np.arange(-MAX_LAG_FRAMES, MAX_LAG_FRAMES + 1)
    cross_correlation = np.fft.irfft(spectra[1] * spectra[0].conj())[lags]
    # At each lag, count only the energy of samples that overlap the other channel.
    oldest, newest = pair[:, :MAX_LAG_FRAMES], pair[:, : -MAX_LAG_FRAMES - 1 : -1]
    unpaired: list[Array] = [
        np.cumsum(oldest**2, axis=1)[:, ::-1],
        np.zeros((2, 1)),
        np.cumsum(newest**2, axis=1),
    ]
    totals = np.vecdot(pair, pair)
    energies = (totals[:, None] - np.hstack(unpaired)).clip(min=0)
    reference_energy, other_energy = energies[0], energies[1, ::-1]
    # The floor prevents rounding errors from appearing as a correlation with silence.
    floor = _ENERGY_FLOOR_RATIO * float(totals.sum()) + np.finfo(float).tiny
    correlations = np.abs(cross_correlation) / (np.sqrt(reference_energy * other_energy) + floor)
    best_index = int(np.argmax(correlations))
    if correlations[best_index] < max(
        _MIN_ECHO_CORRELATION, correlations[MAX_LAG_FRAMES] + _MIN_CORRELATION_GAIN
    ):
        return None
    return _Echo(
        channel,
        int(lags[best_index]),
        float(cross_correlation[best_index] / reference_energy[best_index]),
    )


def convert_to_mono(samples: ArrayLike, channel: int | None = None) -> Float32:
    """Validate int16, int32 or float `samples`, and return them as mono float32.

    `samples` is mono or [frames, channels]. It is never modified, but mono float32 input is
    returned as a view. `channel`, counting from 1, selects one channel in place of the downmix.
    """
    frames = convert_to_float_frames(select_channel(samples, channel))
    if frames.shape[1] == 1:
        return np.ascontiguousarray(frames[:, 0])
    mixer = _Mixer(frames.shape[1])
    return np.concatenate([mixer.push(frames), mixer.flush()])


class Downmixer:
    """The streaming form of `convert_to_mono`. Its output does not depend on chunk boundaries."""

    def __init__(self) -> None:
        self._mixer: _Mixer | None = None

    def push(self, chunk: ArrayLike) -> Float32:
        """Return a new array of the mono samples available so far. Mono input is never buffered."""
        frames = convert_to_float_frames(chunk)
        frame_count, channel_count = frames.shape
        if frame_count == 0:
            return np.empty(0, np.float32)
        if self._mixer is None:
            self._mixer = _Mixer(channel_count)
        if channel_count != self._mixer.channel_count:
            raise VQSpeechError(
                f"a chunk has {channel_count} channels after chunks with "
                f"{self._mixer.channel_count}; keep the same channels throughout"
            )
        return frames[:, 0].copy() if channel_count == 1 else self._mixer.push(frames)

    def flush(self) -> Float32:
        """Return the buffered samples, and reset the state for a new recording."""
        mixer, self._mixer = self._mixer, None
        return mixer.flush() if mixer else np.empty(0, np.float32)


class _Mixer:
    """Mixes validated frames in blocks that are aligned to the start of the recording."""

    def __init__(self, channel_count: int) -> None:
        self.channel_count = channel_count
        self._buffered = np.empty((0, channel_count), np.float32)
        self._covariances = np.zeros((WINDOW_BLOCKS, channel_count, channel_count))
        self._echo_detector = _EchoDetector(channel_count)

    def push(self, frames: Float32) -> Float32:
        if len(self._buffered):
            frames = np.concatenate([self._buffered, frames])
        mono = np.empty(len(frames) - len(frames) % BLOCK_FRAMES, np.float32)
        for start in range(0, len(mono), BATCH_FRAMES):
            batch = slice(start, min(start + BATCH_FRAMES, len(mono)))
            mono[batch] = self._mix_blocks(
                frames[batch].reshape(-1, BLOCK_FRAMES, self.channel_count)
            )
        self._buffered = frames[len(mono) :].copy()
        return mono

    def flush(self) -> Float32:
        return (
            self._mix_blocks(self._buffered[None])
            if len(self._buffered)
            else np.empty(0, np.float32)
        )

    def _mix_blocks(self, blocks: Float32) -> Float32:
        """Return the mono samples of `blocks` [blocks, frames, channels]."""
        planar = np.ascontiguousarray(blocks.transpose(2, 0, 1))
        covariances = self._sum_over_window(_compute_block_covariances(planar))
        is_unmuted = np.tile(self._echo_detector.is_unmuted, (len(covariances), 1))
        if blocks.shape[1] == BLOCK_FRAMES:
            is_unmuted[1:] = self._echo_detector.push(planar, covariances[1:] / WINDOW_BLOCKS)
        weights = (
            _compute_mix_weights(covariances * is_unmuted[:, :, None] * is_unmuted[:, None])
            * is_unmuted
        )
        power = np.trace(covariances, axis1=1, axis2=2)
        is_onset = power[1:] > ONSET_POWER_RATIO * power[:-1]
        # An unmuted channel is not faded in, which would attenuate the onset of its speech.
        skips_fade = is_onset[:, None] | (is_unmuted[1:] & ~is_unmuted[:-1])
        start_weights = np.where(skips_fade, weights[1:], weights[:-1])
        weight_deltas = weights[1:] - start_weights

        mono = np.zeros(planar.shape[1:], np.float32)
        for channel, samples in enumerate(planar):
            gain = start_weights[:, channel, None]
            if weight_deltas[:, channel].any():
                gain = gain + weight_deltas[:, channel, None] * _RAMP[: blocks.shape[1]]
            mono += gain * samples
        return mono.ravel()

    def _sum_over_window(self, covariances: Float64) -> Float64:
        """Return sliding-window sums: the one before the first block, then one per block."""
        sums = np.concatenate([self._covariances, covariances])
        self._covariances = sums[-WINDOW_BLOCKS:]
        # Unlike a running sum, pairwise summation has an order that chunking cannot change.
        span = 1
        while span < WINDOW_BLOCKS:
            sums = sums[span:] + sums[:-span]
            span *= 2
        return sums


def _compute_block_covariances(planar: Float32) -> Float64:
    """Return each block's covariance [blocks, channels, channels], after removing DC offsets."""
    block_frames = planar.shape[2]
    means = np.vecdot(planar, np.ones(block_frames, np.float32)) / block_frames
    centered = (planar - means[..., None]).transpose(1, 0, 2)
    return np.vecdot(centered[:, :, None], centered[:, None]).astype(np.float64)


def _compute_mix_weights(covariances: Float64) -> Float32:
    """Return the signed mixing weights [blocks, channels] for `covariances`."""
    block_count, channel_count, _ = covariances.shape
    rows = np.arange(block_count)
    powers = np.diagonal(covariances, axis1=1, axis2=2)
    reference = np.argmax(
        powers >= _REFERENCE_POWER_RATIO * powers.max(axis=1, keepdims=True), axis=1
    )
    inversion_thresholds = _ANTI_PHASE_CORRELATION * np.sqrt(powers * powers[rows, reference, None])
    signs = np.where(covariances[rows, reference] < inversion_thresholds, -1.0, 1.0)
    incoherent_power = powers.sum(axis=1)
    coherent_power = (covariances * signs[:, :, None] * signs[:, None, :]).sum(axis=2).sum(axis=1)
    gains = np.full(block_count, 1 / channel_count)
    np.divide(
        incoherent_power,
        np.maximum(incoherent_power, coherent_power),
        out=gains,
        where=incoherent_power > 0,
    )
    return (signs * gains[:, None]).astype(np.float32)
