"""Time alignment of a degraded signal with its reference, through delay jumps and clock drift.

A vocoder does not preserve the waveform, so the delay is tracked by cross-correlating band
envelopes in windows of one second. It is refined on the waveform where that is preserved.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, signal

from vqspeech.arrays import Array, Float32

MAX_DELAY_SECONDS = 5

_FRAME_MS = 32
_HOP_MS = 4
# Bands of 125 Hz, up to 4 kHz.
_BAND_COUNT, _BINS_PER_BAND = 32, 4
_BATCH_FRAMES = 4096
_WINDOW_FRAMES = 1000 // _HOP_MS
_MAX_LAG_FRAMES = MAX_DELAY_SECONDS * 1000 // _HOP_MS
# Windows of unrelated sentences can correlate this much, so only the excess adds to a path metric.
_CHANCE_CORRELATION = 0.45
# The mean correlation of unrelated sentences seldom reaches this.
_MIN_MEAN_CORRELATION = 0.35
# The path metric that a jump subtracts: about one window of perfect correlation.
_JUMP_PENALTY = 0.5
# These two only break ties: for the higher correlation, and then for the shorter delay.
_TIE_BREAK_WEIGHT = 0.01
_LAG_PENALTIES = 1e-7 * np.abs(np.arange(-_MAX_LAG_FRAMES, _MAX_LAG_FRAMES + 1))
# Under drift, the true lag deviates this far from the path before a jump is worth its penalty.
_PEAK_SEARCH_FRAMES = 8
# The coarse drift is a slope over this many windows: enough to average noise, yet seldom a jump.
_COARSE_DRIFT_WINDOWS = 4
# With fewer degrees of freedom, the standard error of a slope is unreliable.
_MIN_DEGREES_OF_FREEDOM = 3
# Below this per-frame variance a window is silent, and its rounding errors must not correlate.
_SILENCE_VARIANCE = 1e-3
# A drift that accumulates to less than this over a recording changes no score.
_MIN_DRIFT_FRAMES = 1
# A vocoder's delay varies with the phoneme, which over a few seconds resembles a drift.
_MIN_DRIFT_STANDARD_ERRORS = 8
# The maximum distance between a jump and the window boundary at which the path changes.
_JUMP_SEARCH_FRAMES = 2000 // _HOP_MS
_WAVEFORM_EXCERPT_SECONDS = 10
# Above this correlation the waveform is preserved, and gives a sample-exact delay.
_MIN_WAVEFORM_CORRELATION = 0.7


@dataclass(frozen=True)
class Alignment:
    """The degraded `samples` on the reference's time axis, and the corrections applied.

    `delay` is the initial delay, and `jumps` has a (position, delay change) pair for each jump,
    all in samples. `drift` is the fraction by which the degraded signal was too slow.
    """

    samples: Float32
    delay: int
    jumps: list[tuple[int, int]]
    drift: float


class _LagSegment(NamedTuple):
    """A range of reference frames with a constant `lag`, in frames."""

    start: int
    stop: int
    lag: float


@dataclass(frozen=True)
class _DelayTrack:
    """The lag of the `degraded` envelopes behind the `reference` envelopes, over time.

    `window_lags` has each window's best lag near that of its segment, or NaN if its correlation
    is at chance level. Lags and `window_centres` are in frames.
    """

    reference: Float32
    degraded: Float32
    segments: list[_LagSegment]
    window_centres: Array
    window_lags: Array
    path_metric: float
    mean_correlation: float

    def estimate_coarse_drift(self) -> float:
        """Return the median slope of `window_lags`, which is robust to jumps."""
        step, centres = _COARSE_DRIFT_WINDOWS, self.window_centres
        lag_changes = self.window_lags[step:] - self.window_lags[:-step]
        slopes = (lag_changes / (centres[step:] - centres[:-step]))[np.isfinite(lag_changes)]
        return float(np.median(slopes)) if len(slopes) else 0.0

    def estimate_fine_drift(self) -> tuple[float, float]:
        """Return the least-squares slope common to all segments, and its standard error."""
        centres, centred_points = self.window_centres, []
        for segment in self.segments:
            # A window next to a jump may belong to the adjacent segment.
            margin = _WINDOW_FRAMES * (len(self.segments) > 1)
            inside = (centres > segment.start + margin) & (centres < segment.stop - margin)
            points = np.stack([centres, self.window_lags])
            points = points[:, inside & np.isfinite(self.window_lags)]
            if points.size:
                centred_points.append(points - points.mean(axis=1, keepdims=True))
        times, lags = np.hstack([np.zeros((2, 0)), *centred_points])
        degrees_of_freedom = len(times) - len(centred_points) - 1
        if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
            return 0.0, np.inf
        slope = times @ lags / (times @ times)
        residual_variance = ((lags - slope * times) ** 2).sum() / degrees_of_freedom
        return float(slope), float(np.sqrt(residual_variance / (times @ times)))


def align_recordings(reference: Float32, degraded: Float32, sample_rate: int) -> Alignment | None:
    """Return `degraded` aligned with `reference`, or None if they correlate at no delay.

    Samples that a jump dropped are filled with zeros.
    """
    if min(len(reference), len(degraded)) < 2 * sample_rate * _FRAME_MS // 1000:
        return None
    reference_envelopes = _compute_band_envelopes(reference, sample_rate)
    degraded, track, drift = _remove_drift(reference_envelopes, degraded, sample_rate)
    if not track.mean_correlation > _MIN_MEAN_CORRELATION:
        return None
    hop_length = sample_rate * _HOP_MS // 1000
    half_frame = sample_rate * _FRAME_MS // 2000
    delays = [_refine_delay(reference, degraded, each, sample_rate) for each in track.segments]
    jump_positions = [
        _locate_jump(track, *pair) * hop_length + half_frame for pair in pairwise(track.segments)
    ]
    ends = np.maximum.accumulate([*jump_positions, len(reference)])
    ends = ends.clip(max=len(reference)).tolist()
    samples = np.zeros(len(reference), np.float32)
    start = 0
    for end, delay, next_delay in zip(ends, delays, [*delays[1:], delays[-1]], strict=True):
        start = min(start, end)
        samples[start:end] = slice_with_padding(degraded, start + delay, end - start)
        start = end + max(0, delay - next_delay)
    jumps = list(zip(ends, np.diff(delays).tolist(), strict=False))
    return Alignment(samples, round(delays[0] * (1 + drift)), jumps, drift)


def find_loudest_span(samples: Float32, length: int) -> slice:
    """Return the span of at most `length` samples, on a coarse grid, with the highest mean RMS."""
    if len(samples) <= length:
        return slice(0, len(samples))
    step_count = 20
    step = length // step_count
    amplitudes = [samples[i : i + step].std() for i in range(0, len(samples) - step + 1, step)]
    start = step * int(np.convolve(amplitudes, np.ones(step_count), "valid").argmax())
    return slice(start, start + length)


def slice_with_padding(samples: Array, start: int, length: int) -> Float32:
    """Return `samples[start : start + length]`, with zeros at negative or excess indices."""
    result = np.zeros((length, *samples.shape[1:]), np.float32)
    left_padding = min(length, max(0, -start))
    overlap = samples[max(0, start) :][: length - left_padding]
    result[left_padding : left_padding + len(overlap)] = overlap
    return result


def split_evenly(length: int, max_length: int) -> list[slice]:
    """Partition `range(length)` into the fewest near-equal spans of at most `max_length`."""
    count = max(1, -(-length // max_length))
    return [slice(*bounds) for bounds in pairwise(length * n // count for n in range(count + 1))]


def _compute_band_envelopes(samples: Float32, sample_rate: int) -> Float32:
    """Return envelopes of shape (frames, bands), normalized to a mean of 1.

    The square root compresses the dynamic range, so that quiet frames also contribute.
    """
    length = sample_rate * _FRAME_MS // 1000
    frames = sliding_window_view(samples, length)[:: sample_rate * _HOP_MS // 1000]
    window, dc_offset = np.hanning(length).astype(np.float32), samples.mean()
    batches = []
    for start in range(0, len(frames), _BATCH_FRAMES):
        spectra = fft.rfft((frames[start : start + _BATCH_FRAMES] - dc_offset) * window)
        magnitudes = np.abs(spectra[:, 1 : 1 + _BAND_COUNT * _BINS_PER_BAND])
        magnitudes = magnitudes.reshape(-1, _BAND_COUNT, _BINS_PER_BAND)
        batches.append(np.sqrt(np.einsum("nbk->nb", magnitudes)))
    envelopes = np.concatenate(batches)
    return envelopes / (envelopes.mean() or 1)


def _remove_drift(
    reference_envelopes: Float32, degraded: Float32, sample_rate: int
) -> tuple[Float32, _DelayTrack, float]:
    """Return `degraded` resampled to cancel its drift, its delay track, and that drift.

    The drift is 0 unless it is significant and gives a higher path metric than jumps alone.
    """

    def resample_and_track(drift: float) -> tuple[Float32, _DelayTrack, float]:
        resampled = (
            soxr.resample(degraded, sample_rate * (1 + drift), sample_rate) if drift else degraded
        )
        envelopes = _compute_band_envelopes(resampled, sample_rate)
        return resampled, _track_delay(reference_envelopes, envelopes), drift

    frame_count = len(reference_envelopes)
    uncorrected = resample_and_track(0.0)
    coarse_drift = uncorrected[1].estimate_coarse_drift()
    if abs(coarse_drift) * frame_count < _MIN_DRIFT_FRAMES:
        return uncorrected
    residual_drift, standard_error = resample_and_track(coarse_drift)[1].estimate_fine_drift()
    drift = (1 + coarse_drift) * (1 + residual_drift) - 1
    min_drift = max(_MIN_DRIFT_FRAMES / frame_count, _MIN_DRIFT_STANDARD_ERRORS * standard_error)
    if abs(drift) < min_drift:
        return uncorrected
    return max(uncorrected, resample_and_track(drift), key=lambda each: each[1].path_metric)


def _track_delay(reference: Float32, degraded: Float32) -> _DelayTrack:
    """Return the piecewise-constant lag between two arrays of band envelopes."""
    windows = split_evenly(len(reference), _WINDOW_FRAMES)
    correlations = _correlate_windows(reference, degraded, windows)
    path, path_metric = _find_viterbi_path(correlations)
    # Weighting by variance discounts pauses, which carry little information about the delay.
    weights = np.array([reference[window].var(axis=0).sum() for window in windows])
    weights /= weights.sum() or 1
    window_indices = np.arange(len(path))
    if not np.ptp(path) or weights @ correlations[window_indices, path] < _MIN_MEAN_CORRELATION:
        # At a low SNR no single window exceeds chance level, but their sum has a clear peak.
        path[:] = (weights @ correlations - _LAG_PENALTIES).argmax()
    path_correlations = correlations[window_indices, path]
    # A window that is missing from the degraded signal has a correlation of exactly 0.
    weights *= path_correlations != 0
    boundaries = [0, *(np.flatnonzero(np.diff(path)) + 1), len(path)]
    segments = [
        _LagSegment(
            windows[start].start,
            windows[stop - 1].stop,
            _find_peak_lag(weights[start:stop] @ correlations[start:stop], path[start]),
        )
        for start, stop in pairwise(boundaries)
    ]
    peak_lags = list(map(_find_peak_lag, correlations, path))
    return _DelayTrack(
        reference,
        degraded,
        segments,
        window_centres=np.array([(window.start + window.stop) / 2 for window in windows]),
        window_lags=np.where(path_correlations > _CHANCE_CORRELATION, peak_lags, np.nan),
        path_metric=path_metric,
        mean_correlation=float(weights @ path_correlations / (weights.sum() or 1)),
    )


def _correlate_windows(reference: Float32, degraded: Float32, windows: list[slice]) -> Float32:
    """Return Pearson correlations pooled over the bands, with shape (windows, lags)."""
    width, lag_count = len(reference) // len(windows), 2 * _MAX_LAG_FRAMES + 1
    bands = np.pad(degraded.T, ((0, 0), (width, width))).copy()
    energies = _compute_centred_energies(bands, width)
    inverse_norms = np.where(energies > _SILENCE_VARIANCE * width, energies, np.inf) ** -0.5
    correlations = np.zeros((len(windows), lag_count), np.float32)
    for row, window in zip(correlations, windows, strict=True):
        # Index 0 of `bands` is `width` frames before the signal, where the overlap begins.
        origin = window.start + width - _MAX_LAG_FRAMES
        start, stop = max(origin, 0), min(origin + lag_count, len(inverse_norms))
        template = reference[window][:width].T
        template = template - template.mean(axis=1, keepdims=True)
        norm = np.linalg.norm(template)
        if start < stop and norm**2 > _SILENCE_VARIANCE * width:
            fft_size = fft.next_fast_len(stop - start + width - 1, real=True)
            spectra = fft.rfft(bands[:, start : stop + width - 1], fft_size)
            spectra *= fft.rfft(template[:, ::-1], fft_size)
            products = fft.irfft(spectra.sum(axis=0), fft_size)[width - 1 :][: stop - start]
            row[start - origin : stop - origin] = products * inverse_norms[start:stop] / norm
    return correlations


def _compute_centred_energies(bands: Float32, width: int) -> Array:
    """Return the sum of squared deviations from the band means, for each `width` frames."""
    squares = _compute_moving_sum(np.einsum("bn,bn->n", bands, bands, dtype=np.float64), width)
    return squares - sum(_compute_moving_sum(band, width) ** 2 for band in bands) / width


def _compute_moving_sum(values: Array, width: int) -> Array:
    totals = np.zeros(len(values) + 1)
    np.cumsum(values, dtype=np.float64, out=totals[1:])
    return totals[width:] - totals[:-width]


def _find_viterbi_path(correlations: Float32) -> tuple[Array, float]:
    """Return the best path's lag index for each window, and its path metric."""
    path_metrics = -_LAG_PENALTIES
    best_states, jump_masks = [], []
    for row in correlations:
        best_states.append(path_metrics.argmax())
        jump_metric = path_metrics.max() - _JUMP_PENALTY
        jump_masks.append(path_metrics < jump_metric)
        branch_metrics = np.maximum(row - _CHANCE_CORRELATION, 0) + _TIE_BREAK_WEIGHT * row
        path_metrics = np.maximum(path_metrics, jump_metric) + branch_metrics
    traceback = [path_metrics.argmax()]
    for best_state, is_jump in zip(best_states[:0:-1], jump_masks[:0:-1], strict=True):
        traceback.append(best_state if is_jump[traceback[-1]] else traceback[-1])
    return np.array(traceback[::-1]), float(path_metrics.max())


def _find_peak_lag(correlations: Array, lag_index: int) -> float:
    """Return the lag in frames of the maximum near `lag_index`, by parabolic interpolation."""
    last_index = len(correlations) - 1
    start = max(lag_index - _PEAK_SEARCH_FRAMES, 1)
    candidates = correlations[start : min(lag_index + _PEAK_SEARCH_FRAMES + 1, last_index)]
    if candidates.any():
        peak_index = start + int(candidates.argmax())
    else:
        peak_index = min(max(lag_index, 1), last_index - 1)
    before, peak, after = correlations[peak_index - 1 : peak_index + 2]
    is_local_maximum = peak > max(before, after)
    offset = (before - after) / (2 * (before - 2 * peak + after)) if is_local_maximum else 0
    return float(peak_index + offset - _MAX_LAG_FRAMES)


def _refine_delay(
    reference: Float32, degraded: Float32, segment: _LagSegment, sample_rate: int
) -> int:
    """Return the delay in samples: from the waveforms if they correlate, else `segment.lag`."""
    hop_length = sample_rate * _HOP_MS // 1000
    coarse_delay, radius = round(segment.lag * hop_length), 2 * hop_length
    offset = segment.start * hop_length
    span = find_loudest_span(
        reference[offset : segment.stop * hop_length], _WAVEFORM_EXCERPT_SECONDS * sample_rate
    )
    start = max(offset + span.start, radius - coarse_delay)
    stop = min(offset + span.stop, len(degraded) - coarse_delay - radius)
    if stop - start < radius:
        return coarse_delay
    template = reference[start:stop]
    region = degraded[start + coarse_delay - radius : stop + coarse_delay + radius]
    template, region = template - template.mean(), region - region.mean()
    products = np.abs(signal.fftconvolve(region, template[::-1], "valid"))
    threshold = _MIN_WAVEFORM_CORRELATION * np.linalg.norm(template) * np.linalg.norm(region)
    if products.max() > threshold:
        return coarse_delay - radius + int(products.argmax())
    return coarse_delay


def _locate_jump(track: _DelayTrack, before: _LagSegment, after: _LagSegment) -> int:
    """Return the frame at which a switch from `before` to `after` minimizes the envelope error."""
    start = max(before.start, before.stop - _JUMP_SEARCH_FRAMES)
    reference = track.reference[start : min(after.stop, after.start + _JUMP_SEARCH_FRAMES)]

    def accumulate_error(segment: _LagSegment) -> Array:
        degraded = slice_with_padding(track.degraded, start + round(segment.lag), len(reference))
        return np.r_[0, ((reference - degraded) ** 2).sum(axis=1).cumsum()]

    dropped_count = min(max(0, round(before.lag - after.lag)), len(reference))
    errors_before, errors_after = accumulate_error(before), accumulate_error(after)
    costs = errors_before[: len(errors_before) - dropped_count] - errors_after[dropped_count:]
    return start + int(np.argmin(costs))
