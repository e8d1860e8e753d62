"""Random mixtures of clips, as noisy and target spectra shaped [frames, examples, bins].

Mixing never waits for the device or copies to it, so a CUDA graph can record it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vqspeech.analysis.denoising.features import BIN_COUNT, TRAINING_HOP, TRAINING_RATE
from vqspeech.training.denoising.clips import CLIP_FRAMES

_SNR_DB = (-7.0, 3.0, 34.0)  # the minimum, mode and maximum of a triangular distribution
# A tonal sound that overlaps speech stays removed for 1.5 s, to span a pause, and then fades in.
_HANGOVER_FRAMES, _FADE_FRAMES = 100, 20
# Its first 0.4 s are always kept, since a causal network cannot know whether speech will follow.
_ONSET_FRAMES = 27
# A frame with these fractions of the clip's mean power has active speech, or may be its onset.
_ACTIVE_POWER, _START_POWER = 0.03, 0.005
# A sound is sustained if its median frame has this fraction of its mean power.
_SUSTAINED_POWER = 0.4


def _compute_frame_powers(spectra: Tensor) -> Tensor:
    return torch.view_as_real(spectra).square().sum(dim=(2, 3))[..., None]


def _normalize_power(spectra: Tensor) -> Tensor:
    return spectra * (_compute_frame_powers(spectra).mean(dim=0) + 1e-12).rsqrt()


class Mixer:
    """Holds the spectra of the latest clips in ring buffers, and mixes random examples of them."""

    def __init__(self, capacities: Sequence[int], batch_size: int, device: torch.device) -> None:
        self._batch_size, self._device = batch_size, device
        self._buffers = [
            torch.zeros(capacity, CLIP_FRAMES, BIN_COUNT, dtype=torch.complex64, device=device)
            for capacity in capacities
        ]
        self._write_count = 0
        self._frames = torch.arange(CLIP_FRAMES, device=device)[:, None, None]
        self._frequencies_hz = torch.linspace(0, TRAINING_RATE / 2, BIN_COUNT, device=device)
        positions = torch.arange(2 * TRAINING_HOP, device=device) + 0.5
        self._window = torch.sin(torch.pi * positions / len(positions))

    def add_clips(self, item: Sequence[Tensor]) -> None:
        """Overwrite the oldest clips with an item of `ClipDataset`."""
        for buffer, clips in zip(self._buffers, item, strict=True):
            samples = nn.functional.pad(
                clips.to(self._device, non_blocking=True), (TRAINING_HOP, 0)
            )
            frames = samples.unfold(1, 2 * TRAINING_HOP, TRAINING_HOP) * self._window
            start = self._write_count * len(clips) % len(buffer)
            buffer[start : start + len(clips)] = torch.fft.rfft(frames)
        self._write_count += 1

    def mix_batch(self) -> tuple[Tensor, Tensor]:
        """Return the noisy spectra and the target spectra. The speech has about unit power."""
        voices, noises, tonal_sounds = self._buffers
        speech = self._draw_spectra(voices, 4, rotate=False)
        # A talker who turns away is much quieter, and must still be kept.
        is_quiet = self._draw_interval(60, CLIP_FRAMES, first_frame=60) & self._draw_bernoulli(0.1)
        quiet_gain = self._draw_gain(-30, -10)
        speech *= torch.where(is_quiet, quiet_gain, 1)
        # Some examples are a single word.
        speech *= self._draw_interval(8, 60) | ~self._draw_bernoulli(0.03)
        # Noise before the first word must be removed too, although its level is the only reference.
        speech *= self._frames >= self._draw_bernoulli(0.2) * self._draw_uniform(4, 22) ** 2

        noise = self._draw_spectra(noises, 7) * self._draw_level_step()
        for probability in 0.4, 0.12:
            gain = self._draw_bernoulli(probability) * self._draw_gain(-15, 0)
            noise += self._draw_spectra(noises, 7) * (gain * self._draw_level_step())
        low, mode, high = _SNR_DB
        first, second = self._draw_uniform(0, 1), self._draw_uniform(0, 1)
        snr_db = low + (high - mode) * first.minimum(second) + (mode - low) * first.maximum(second)
        snr_db -= is_quiet.any(dim=0) * 20 * quiet_gain.log10()

        has_tonal = self._draw_bernoulli(0.3)
        is_alone = has_tonal & self._draw_bernoulli(0.4)
        interval = self._draw_interval(30, 2 * CLIP_FRAMES) | self._draw_bernoulli(0.3)
        interval |= ~is_alone & self._draw_bernoulli(0.5)
        # Any sustained sound between sentences is foreground if it is far above the background.
        event = self._draw_spectra(noises, 7)
        is_sustained = (_compute_frame_powers(event) > _SUSTAINED_POWER).sum(
            dim=0
        ) > CLIP_FRAMES // 2
        has_event = ~has_tonal & is_sustained & self._draw_bernoulli(0.09)
        event_interval = has_event & self._draw_interval(30, 3 * CLIP_FRAMES // 4, first_frame=30)
        speech = torch.where(event_interval, event * self._draw_gain(-6, 8), speech)
        snr_db = torch.where(has_event, self._draw_uniform(17, 35), snr_db)
        speech *= ~(is_alone & interval)
        tonal_gain = torch.where(is_alone, self._draw_gain(-12, 10), self._draw_gain(-20, 5))
        tonal = self._draw_spectra(tonal_sounds, 5) * (has_tonal * interval * tonal_gain)
        snr_db += has_tonal * self._draw_uniform(5, 25)
        noise = _normalize_power(noise) * (10 ** (-snr_db / 20) * ~self._draw_bernoulli(0.1))

        overlap = (_compute_frame_powers(speech) > _ACTIVE_POWER) & interval
        overlap &= interval.roll(_ONSET_FRAMES, 0)
        last_overlap = torch.where(overlap, self._frames, -CLIP_FRAMES).cummax(dim=0).values
        kept_fraction = ((self._frames - last_overlap - _HANGOVER_FRAMES) / _FADE_FRAMES).clamp(
            0, 1
        )
        # Some recordings start with digital silence.
        first_frame = self._draw_bernoulli(0.06) * self._draw_uniform(0, 7) ** 2
        response = self._draw_channel() * (self._frames >= first_frame)
        # Until the talker starts, the recording's own background is indistinguishable from noise.
        has_started = (_compute_frame_powers(speech) > _START_POWER).cumsum(dim=0) > 0
        target = speech * has_started + tonal * kept_fraction
        return (speech + tonal + noise) * response, target * response

    def _draw_uniform(self, low: float, high: float) -> Tensor:
        return low + (high - low) * torch.rand(self._batch_size, 1, device=self._device)

    def _draw_bernoulli(self, probability: float) -> Tensor:
        return self._draw_uniform(0, 1) < probability

    def _draw_gain(self, low_db: float, high_db: float) -> Tensor:
        return 10 ** (self._draw_uniform(low_db, high_db) / 20)

    def _draw_interval(self, min_frames: int, max_frames: int, first_frame: int = 0) -> Tensor:
        """Return a mask over frames, whose length is uniform in its logarithm."""
        start = self._draw_uniform(first_frame, 0.7 * CLIP_FRAMES)
        length = min_frames * (max_frames / min_frames) ** self._draw_uniform(0, 1)
        return (self._frames >= start) & (self._frames < start + length)

    def _draw_level_step(self) -> Tensor:
        """Return gains over frames, with which some noises start, stop or change abruptly."""
        is_attenuated = self._draw_interval(60, 2 * CLIP_FRAMES) ^ self._draw_bernoulli(0.5)
        return torch.where(is_attenuated & self._draw_bernoulli(0.12), self._draw_gain(-35, 0), 1)

    def _draw_spectra(self, buffer: Tensor, ripple_db: float, *, rotate: bool = True) -> Tensor:
        """Return clips of unit power, each through a random smooth filter."""
        shape = (self._batch_size,)
        clip_indices = torch.randint(len(buffer), shape, device=self._device)
        offsets = torch.randint(CLIP_FRAMES if rotate else 1, shape, device=self._device)
        spectra = buffer[clip_indices, (self._frames[..., 0] + offsets) % CLIP_FRAMES]
        # A stream's first frame is half empty. If only voices started so, the network would use
        # that to recognize them, and would keep the noise at the start of every real recording.
        first_frames = torch.fft.irfft(spectra[0])
        first_frames[:, :TRAINING_HOP] = 0
        spectra[0] = torch.fft.rfft(first_frames)
        orders = torch.arange(1, 9, device=self._device)[:, None]
        basis = torch.cos(orders * torch.pi * (2 * self._frequencies_hz / TRAINING_RATE).sqrt())
        weights = torch.randn(self._batch_size, len(orders), device=self._device)
        gains_db = self._draw_uniform(0, 1.6 * ripple_db) * (weights @ (basis / orders))
        return _normalize_power(spectra * 10 ** (gains_db / 20))

    def _draw_channel(self) -> Tensor:
        """Return the magnitude response of a full-band, low-pass, telephone or 8 kHz channel."""
        frequencies_hz = self._frequencies_hz
        is_telephone = self._draw_bernoulli(0.09)
        low_edge = (self._draw_uniform(150, 360) / (frequencies_hz + 1)).clamp(max=10)
        low_edge = is_telephone * low_edge ** self._draw_uniform(2, 14)
        cutoff_hz = torch.where(
            is_telephone, self._draw_uniform(3200, 3800), self._draw_uniform(3600, 8000)
        )
        high_edge = (frequencies_hz / cutoff_hz) ** self._draw_uniform(12, 60)
        high_edge *= is_telephone | self._draw_bernoulli(0.25)
        response = 1 / (1 + low_edge + high_edge) + self._draw_gain(-70, -35)
        # A resampler's transition band ends at the Nyquist frequency, above which no bins exist.
        narrowband = (frequencies_hz / self._draw_uniform(3600, 4200)).clamp(max=2) ** 80
        narrowband = (frequencies_hz <= TRAINING_RATE / 4) / (1 + narrowband)
        return response * torch.where(self._draw_bernoulli(0.5), narrowband, 1)
