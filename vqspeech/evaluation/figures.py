"""The charts and spectrograms of the HTML report, as encoded images.

No image contains user-supplied text, such as a file name: the templates render that.
"""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import image
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator
from numpy.lib.stride_tricks import sliding_window_view

from vqspeech.arrays import Array, Float32
from vqspeech.codebook import Codebook
from vqspeech.dsp.stft import create_triangular_filters
from vqspeech.evaluation.metrics import INTELLIGIBLE_ESTOI, Row

# These stay distinguishable with the common types of colour blindness.
COLORS = ("#0b6bcb", "#d9590b", "#00876c", "#b0439b", "#b08a00", "#4aa8d8")
SECONDARY_COLOR = "#8a94a3"
BASELINE_COLORS = (SECONDARY_COLOR, "#3d4654")
TEXT_COLOR = "#566070"
GRID_COLOR = "#e6e9ee"
BITRATE_TICKS = (75, 110, 150, 200, 300, 450, 600, 850, 1200, 1700, 2400, 3400, 4800, 7000, 12000)
PANEL_INCHES = (3.6, 2.7)
DOTS_PER_INCH = 160
MAX_PLOTTED_CODEWORDS = 48

_SPECTROGRAM_COLUMNS, _SPECTROGRAM_MEL_BANDS = 560, 128
_SPECTROGRAM_WINDOW_MS = 32
_SPECTROGRAM_RANGE_DB, _SPECTROGRAM_POWER_FLOOR = 70, 1e-12
# The mel scale is linear below this frequency, and logarithmic above it.
_MEL_CORNER_HZ = 700
_FREQUENCY_TICKS_HZ = (500, 1000, 2000, 4000, 8000)

# The colour and the rows of one line in a chart.
Series = tuple[str, Sequence[Row]]
# A tick's label, and its position as a fraction of the axis length.
Tick = tuple[str, float]


def style_axes(axes: Axes, x_label: str, y_label: str = "") -> None:
    """Label `axes`, and apply the report's colours and grid."""
    axes.set_xlabel(x_label, color=TEXT_COLOR)
    axes.set_ylabel(y_label, color=TEXT_COLOR)
    axes.tick_params(colors=TEXT_COLOR, length=0, which="both")
    axes.spines[:].set_visible(False)
    axes.grid(color=GRID_COLOR)
    axes.set_axisbelow(True)


def configure_bitrate_axis(axes: Axes) -> None:
    """Make the x axis logarithmic, with limits and ticks for the bit rates already plotted."""
    axes.set_xscale("log")
    low, high = axes.dataLim.intervalx
    axes.xaxis.set_major_locator(FixedLocator(BITRATE_TICKS[:: 1 + int(high > 8 * low)]))
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(low / 1.3, high * 1.3)


def plot_rate_curves(series: Sequence[Series], key: str) -> bytes:
    """Return a PNG of metric `key` against the measured bit rate."""
    axes = _create_axes("bit/s")
    for color, rows in series:
        points = sorted((row["true_bitrate"], row[key]) for row in rows if row[key] is not None)
        axes.plot(*np.reshape(points, (-1, 2)).T, "o-", color=color, linewidth=2, markersize=6)
    configure_bitrate_axis(axes)
    axes.margins(0.1)
    return _render_png(axes)


def plot_intelligibility_curves(series: Sequence[Series]) -> bytes:
    """Return a PNG of the mean ESTOI (dashed) and its 10th percentile (solid) against bit rate."""
    axes = _create_axes("bit/s", "ESTOI")
    axes.axhline(INTELLIGIBLE_ESTOI, color=TEXT_COLOR, linestyle=":")
    axes.text(
        1,
        INTELLIGIBLE_ESTOI,
        "intelligible",
        transform=axes.get_yaxis_transform(),
        ha="right",
        va="bottom",
        color=TEXT_COLOR,
    )
    for color, points in series:
        rates, means, percentiles, measured = (
            [row[key] for row in points] for key in ("bitrate", "estoi", "estoi_p10", "measured")
        )
        axes.plot(rates, means, "o--", color=color, linewidth=1, markersize=3, markevery=measured)
        axes.plot(rates, percentiles, "o-", color=color, linewidth=2, markevery=measured)
    configure_bitrate_axis(axes)
    return _render_png(axes)


def plot_codeword_spectra(codebook: Codebook, counts: Sequence[int]) -> bytes:
    """Return a PNG of the first-stage codewords with the highest `counts`.

    Each line is the spectrum of a codeword's middle frame, coloured by spectral tilt.
    """
    frequencies, spectra = codebook.spectra(0)
    indices = np.argsort(counts, kind="stable")[-MAX_PLOTTED_CODEWORDS:]
    plotted_spectra = spectra[indices, spectra.shape[1] // 2]
    lines = LineCollection(
        [np.column_stack([frequencies, spectrum]) for spectrum in plotted_spectra],
        array=np.polyfit(frequencies, plotted_spectra.T, 1)[0],
        cmap="viridis",
        linewidths=0.9,
        alpha=0.8,
    )
    axes = _create_axes("Hz", "dB")
    axes.add_collection(lines)
    axes.autoscale()
    return _render_png(axes)


def plot_growth_curve(codebook: Codebook, color: str) -> bytes | None:
    """Return a PNG of training distortion against codebook size, or None if none is recorded."""
    point_by_size = {point.size: point for point in codebook.history if point.step == "growth"}
    if not point_by_size:
        return None
    sizes = sorted(point_by_size)
    axes = _create_axes("codewords", "Itakura-Saito")
    axes.plot(sizes, [point_by_size[size].distortion for size in sizes], "o-", color=color)
    held_out = [point_by_size[size].held_out for size in sizes]
    axes.plot(sizes, np.array(held_out, float), "--", color=SECONDARY_COLOR)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    return _render_png(axes)


def plot_codeword_usage(stages: Sequence[Mapping], color: str) -> bytes:
    """Return a PNG of each stage's cumulative codeword usage. Uniform usage is the diagonal."""
    axes = _create_axes("% of codewords, most used first", "% of blocks")
    axes.plot([0, 100], [0, 100], "--", color=SECONDARY_COLOR, linewidth=1)
    for index, stage in enumerate(stages):
        if stage["blocks"]:
            coverage = np.cumsum([0, *sorted(stage["counts"], reverse=True)]) / stage["blocks"]
            codeword_percent = np.linspace(0, 100, len(coverage))
            axes.plot(codeword_percent, 100 * coverage, color=color, alpha=1 / (1 + index))
    return _render_png(axes)


def plot_spectrograms(signals: Sequence[Float32], sample_rate: int) -> list[bytes]:
    """Return a JPEG mel spectrogram of each of `signals`, all on the first one's colour scale."""
    spectrograms_db = [_compute_mel_spectrogram_db(samples, sample_rate) for samples in signals]
    return [_render_jpeg(each, spectrograms_db[0].max()) for each in spectrograms_db]


def compute_time_ticks(seconds: float) -> list[Tick]:
    """Return the ticks of a spectrogram's time axis, except any whose label would overflow."""
    times = MaxNLocator(5, steps=[1, 2, 5]).tick_values(0, seconds)
    return [(f"{time:g} s", time / seconds) for time in times if time < 0.92 * seconds]


def compute_frequency_ticks(sample_rate: int) -> list[Tick]:
    """Return the ticks of a spectrogram's mel axis, up to the Nyquist frequency."""
    return [
        (f"{hz / 1000:g}k", float(_convert_to_mel(hz) / _convert_to_mel(sample_rate / 2)))
        for hz in _FREQUENCY_TICKS_HZ
        if hz <= sample_rate / 2
    ]


def _convert_to_mel(hz: Any) -> Any:
    return np.log1p(hz / _MEL_CORNER_HZ)


def _compute_mel_spectrogram_db(samples: Float32, sample_rate: int) -> Array:
    """Return the levels [bands, columns]. librosa would first compile for half a minute."""
    length = sample_rate * _SPECTROGRAM_WINDOW_MS // 1000
    hop = -(-len(samples) // _SPECTROGRAM_COLUMNS)
    frames = sliding_window_view(np.pad(samples, length // 2), length)[::hop] * np.hanning(length)
    mels = np.linspace(0, _convert_to_mel(sample_rate / 2), _SPECTROGRAM_MEL_BANDS)
    centre_bins = np.expm1(mels) * (_MEL_CORNER_HZ * 2 * length / sample_rate)
    filters = create_triangular_filters(centre_bins, 2 * length)
    powers = np.abs(np.fft.rfft(frames, 2 * length)) ** 2 @ (filters / filters.sum(axis=0))
    return 10 * np.log10(powers.T + _SPECTROGRAM_POWER_FLOOR)


def _create_axes(x_label: str, y_label: str = "") -> Axes:
    # A transparent background suits both the light and the dark theme.
    axes = Figure(PANEL_INCHES, facecolor="none", layout="constrained").subplots()
    axes.set_facecolor("none")
    style_axes(axes, x_label, y_label)
    return axes


def _render_png(axes: Axes) -> bytes:
    buffer = io.BytesIO()
    axes.figure.canvas.print_figure(buffer, format="png", dpi=DOTS_PER_INCH)
    return buffer.getvalue()


def _render_jpeg(spectrogram_db: Array, max_db: float) -> bytes:
    buffer = io.BytesIO()
    image.imsave(
        buffer,
        spectrogram_db,
        vmin=max_db - _SPECTROGRAM_RANGE_DB,
        vmax=max_db,
        cmap="magma",
        origin="lower",
        format="jpeg",
        pil_kwargs={"quality": 85},
    )
    return buffer.getvalue()
