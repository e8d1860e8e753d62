"""Data augmentation: simulated speakers, microphones, rooms and telephone channels."""

import numpy as np
import soxr

from vqspeech.arrays import Array, Float32, Float32_1D
from vqspeech.dsp.stft import HOP_SECONDS, compute_istft, compute_rfft_float32, compute_stft
from vqspeech.kernels import kernel

# A lifter this short keeps the formants and excludes every pitch period.
_LIFTER_SECONDS = 0.0022
# A whisper is high-pass filtered, with a random cutoff of up to this frequency.
_MAX_WHISPER_CUTOFF_HZ = 900.0
# The maximum log speed ratio, which scales pitch and formants together.
_MAX_LOG_SPEED, _MAX_SAME_SPEAKER_LOG_SPEED = 0.14, 0.03
_EQUALIZER_DEVIATION_DB = 2.5
_WHISPER_PROBABILITY, _REVERBERATION_PROBABILITY, _NOISE_PROBABILITY = 0.02, 0.06, 0.08
_TELEPHONE_PROBABILITY, _DROPOUT_PROBABILITY = 0.08, 0.05
_RT60_SECONDS, _REVERBERATION_GAINS = (0.15, 0.8), (0.2, 1.0)
_SNR_DB = (5.0, 35.0)
# The ranges of a telephone filter's lower and upper cutoff in Hz, and of its tap count at 8 kHz.
_TELEPHONE_FILTER_RANGES = (220, 340), (3300, 3650), (48, 400)
# Companding adds quantization noise in proportion to each sample's magnitude.
_COMPANDING_PROBABILITY, _COMPANDING_NOISE_RATIO = 0.4, 0.013
_FILTER_TAPS = 64
# A longer filter is faster by the FFT.
_MAX_DIRECT_TAPS, _TILE_SAMPLES = 256, 2048
# Signalling tones and notes: their probability, and the ranges of their durations and frequencies.
_TONE_PROBABILITY, _TONE_SECONDS, _TONE_HZ = 0.01, (0.04, 0.5), (200.0, 3400.0)
_MAX_TONE_PARTIALS = 3
# Held notes, on which an envelope predictor that has seen only speech can be unstable.
_NOTE_PROBABILITY, _NOTE_SECONDS, _NOTE_HZ, _NOTE_SNR_DB = 0.025, (0.5, 4.0), (90, 600), (5, 50)
_NOTE_PULSE_SECONDS = 0.012
_SECOND_TALKER_PROBABILITY, _SECOND_TALKER_GAINS, _SECOND_TALKER_SPEEDS = 0.02, (0.3, 1), (1.1, 1.3)


def compute_log_envelopes(samples: Float32, sample_rate: int) -> Array:
    """Return the cepstrally smoothed log magnitude spectra, shaped (frames, bins)."""
    powers = np.square(np.abs(compute_stft(samples, sample_rate)))
    # Without smoothing across bins, the minima between harmonics would dominate the log spectrum.
    powers[:, 2:-2] = sum(powers[:, n:][:, : powers.shape[1] - 4] for n in range(5)) / 5
    cepstra = np.fft.irfft(np.log(powers + 1e-20) / 2)
    lifter_length = round(_LIFTER_SECONDS * sample_rate)
    cepstra[:, lifter_length : 1 - lifter_length] = 0
    return np.fft.rfft(cepstra).real


def convert_to_whisper(
    samples: Float32, sample_rate: int, generator: np.random.Generator
) -> Float32:
    """Return high-pass noise that is shaped by the spectral envelope of `samples`."""
    log_envelopes = compute_log_envelopes(samples, sample_rate)
    hertz = np.arange(log_envelopes.shape[1]) / (2 * HOP_SECONDS)
    high_pass = hertz**2 / (hertz**2 + generator.uniform(1, _MAX_WHISPER_CUTOFF_HZ) ** 2)
    noise = compute_stft(generator.standard_normal(len(samples), np.float32), sample_rate)
    noise *= np.exp(log_envelopes) * (high_pass * (4 * len(hertz)) ** 0.5)
    return compute_istft(noise)[: len(samples)]


def add_reverberation(
    samples: Float32, sample_rate: int, generator: np.random.Generator
) -> Float32:
    """Return `samples` plus their convolution with exponentially decaying noise."""
    lags = np.arange(round(sample_rate * generator.uniform(*_RT60_SECONDS)))
    response = generator.standard_normal(len(lags)) * 1e-3 ** (lags / len(lags))
    response *= generator.uniform(*_REVERBERATION_GAINS) / np.sqrt(np.sum(response**2))
    return samples + _apply_fir_filter(samples, response)


def augment_speech(
    samples: Float32, sample_rate: int, generator: np.random.Generator, *, speed_only: bool
) -> Float32:
    """Return `samples` at a random speed, with random changes of voice and channel.

    With `speed_only`, the only change is to the speed, and it is small enough to keep the speaker.
    """
    limit = _MAX_SAME_SPEAKER_LOG_SPEED if speed_only else _MAX_LOG_SPEED
    speed = np.exp(generator.triangular(-limit, 0, limit))
    samples = soxr.resample(samples, sample_rate * speed, sample_rate, "MQ")
    if speed_only or not len(samples):
        return samples
    if generator.random() < _TONE_PROBABILITY:
        samples = _replace_with_tones(samples, sample_rate, generator)
    if generator.random() < _NOTE_PROBABILITY:
        samples = _replace_with_notes(samples, sample_rate, generator)
    if generator.random() < _SECOND_TALKER_PROBABILITY:
        samples = _add_second_talker(samples, generator)
    if generator.random() < _WHISPER_PROBABILITY:
        samples = convert_to_whisper(samples, sample_rate, generator)
    if generator.random() < _REVERBERATION_PROBABILITY:
        samples = add_reverberation(samples, sample_rate, generator)
    if generator.random() < _NOISE_PROBABILITY:
        samples = _add_noise(samples, generator)
    samples = _apply_frequency_response(samples, _draw_equalizer_gains(generator))
    if generator.random() < _TELEPHONE_PROBABILITY:
        samples = _simulate_telephone(samples, sample_rate, generator)
    if generator.random() < _DROPOUT_PROBABILITY:
        start = generator.integers(len(samples))
        samples[start : start + generator.integers(sample_rate)] = 0
    return samples


def _replace_with_tones(
    samples: Float32, sample_rate: int, generator: np.random.Generator
) -> Float32:
    """Return bursts of steady sinusoids between pauses, with the peak amplitude of `samples`."""
    tones, start = np.zeros(len(samples), np.float32), 0
    while start < len(tones):
        length, pause = (generator.uniform(*_TONE_SECONDS, 2) * sample_rate).astype(int)
        low, high = np.log(_TONE_HZ)
        hertz = np.exp(
            generator.uniform(low, high, int(generator.integers(_MAX_TONE_PARTIALS)) + 1)
        )
        cycles = np.outer(hertz / sample_rate, np.arange(min(length, len(tones) - start)))
        tones[start : start + length] = np.sin(2 * np.pi * cycles).mean(axis=0)
        start += length + pause
    return tones * np.abs(samples).max()


def _replace_with_notes(
    samples: Float32, sample_rate: int, generator: np.random.Generator
) -> Float32:
    """Return held notes in noise. Each repeats a loud excerpt of `samples` at a random pitch."""
    notes: list[Array] = []
    window = np.hanning(round(_NOTE_PULSE_SECONDS * sample_rate))
    energies = np.cumsum(np.square(samples, dtype=np.float64))
    while sum(len(note) for note in notes) < len(samples):
        start = np.searchsorted(energies, generator.random() * energies[-1])
        period = round(sample_rate / np.exp(generator.uniform(*np.log(_NOTE_HZ))))
        pulse = np.resize(samples[start : start + len(window)], len(window)) * window
        cycle = np.bincount(np.arange(len(pulse)) % period, pulse - pulse.mean(), period)
        notes.append(np.resize(cycle, round(generator.uniform(*_NOTE_SECONDS) * sample_rate)))
    return _add_noise(
        np.concatenate(notes, dtype=np.float32)[: len(samples)], generator, _NOTE_SNR_DB
    )


def _add_second_talker(samples: Float32, generator: np.random.Generator) -> Float32:
    """Return `samples` plus a copy at another speed, which is rotated in time."""
    speed = generator.uniform(*_SECOND_TALKER_SPEEDS) ** generator.choice([-1, 1])
    other = np.resize(soxr.resample(samples, speed, 1, "LQ"), len(samples))
    gain = np.float32(generator.uniform(*_SECOND_TALKER_GAINS))
    return np.add(
        samples, gain * np.roll(other, generator.integers(len(samples))), dtype=np.float32
    )


def _add_noise(
    samples: Float32, generator: np.random.Generator, snr_range_db: tuple[float, float] = _SNR_DB
) -> Float32:
    """Return `samples` plus coloured Gaussian noise at a random SNR."""
    tilt = np.linspace(1, 12, _FILTER_TAPS // 2 + 1) ** -generator.uniform(0, 1.2)
    noise = generator.standard_normal(len(samples), np.float32)
    noise = _apply_frequency_response(noise, tilt * _draw_equalizer_gains(generator))
    scale = samples.std() / (noise.std() + 1e-20) * 10 ** (-generator.uniform(*snr_range_db) / 20)
    return samples + noise * np.float32(scale)


def _simulate_telephone(
    samples: Float32, sample_rate: int, generator: np.random.Generator
) -> Float32:
    low_hz, high_hz, taps = (generator.uniform(*bounds) for bounds in _TELEPHONE_FILTER_RANGES)
    hertz = np.linspace(0, sample_rate / 2, round(taps * sample_rate / 16000))
    samples = _apply_frequency_response(samples, (hertz > low_hz) & (hertz < high_hz))
    if generator.random() < _COMPANDING_PROBABILITY:
        samples *= 1 + _COMPANDING_NOISE_RATIO * generator.standard_normal(len(samples), np.float32)
    return samples


def _draw_equalizer_gains(generator: np.random.Generator) -> Array:
    """Return a smooth random magnitude response, from 0 Hz to the Nyquist frequency."""
    angles = np.pi * np.linspace(0, 1, _FILTER_TAPS // 2 + 1) ** 0.7
    orders = np.arange(1, 5)[:, None]
    ripples = generator.standard_normal(orders.shape) / orders * np.cos(orders * angles)
    return 10 ** (_EQUALIZER_DEVIATION_DB * ripples.sum(axis=0) / 20)


def _apply_frequency_response(samples: Float32, gains: Array) -> Float32:
    """Apply a linear-phase filter with magnitudes `gains`, from 0 Hz to the Nyquist frequency."""
    taps = np.fft.fftshift(np.fft.irfft(gains))
    return _apply_fir_filter(samples, taps * np.hanning(len(taps) + 1)[:-1])


@kernel
def _convolve_directly(samples: Float32_1D, taps: Float32_1D, out: Float32_1D) -> None:
    """Add the first `len(out)` samples of the convolution to `out`, in tiles that fit the cache."""
    for start in range(0, len(out), _TILE_SAMPLES):
        for lag, tap in enumerate(taps):
            first = max(start, lag)
            tile, delayed = out[first : start + _TILE_SAMPLES], samples[first - lag :]
            for n in range(len(tile)):
                tile[n] += tap * delayed[n]


def _apply_fir_filter(samples: Float32, taps: Array) -> Float32:
    if len(taps) <= _MAX_DIRECT_TAPS:
        out = np.zeros(len(samples), np.float32)
        _convolve_directly(np.ascontiguousarray(samples, np.float32), np.float32(taps), out)
        return out
    size = 1 << (len(samples) + len(taps)).bit_length()
    spectrum = compute_rfft_float32(samples, size=size) * compute_rfft_float32(
        taps.astype(np.float32), size=size
    )
    return np.fft.irfft(spectrum)[: len(samples)].astype(np.float32)
