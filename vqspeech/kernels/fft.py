"""The real FFT of any even size, on 16 signals at once in the lane arrays of `lanes.py`.

A real signal of N samples is read as N / 2 complex points. These are transformed in place by
decimation in frequency, with radices 4, 2 and any odd prime. One more pass undoes the digit
reversal, and separates the spectra of the even and the odd samples.

A complex lane array interleaves its parts: row 2k is the real part of point k, and row 2k + 1 the
imaginary part. Neither direction is normalized.
"""

from functools import lru_cache

import numpy as np

from vqspeech.arrays import Float32_1D, Float32_2D, Int32_1D
from vqspeech.kernels import Struct, inline, kernel
from vqspeech.kernels.lanes import (
    copy_frames_to_lanes,
    copy_lanes_to_frames,
    copy_lanes_to_rows,
    copy_rows_to_lanes,
)
from vqspeech.kernels.matmul import allocate_aligned
from vqspeech.kernels.memory import clear_array, flatten_array
from vqspeech.kernels.simd import LANES, Vector, load, splat, store


class FftPlan(Struct):
    """The tables of a real FFT of `size` samples.

    Attributes:
        radices: the radix of each pass. Their product is `size` / 2.
        twiddles: [size, 2], the real and imaginary parts of e^(−2πi·k / size).
        point_indices: [size / 2 + 1], the index at which the passes leave each complex point. The
            last entry repeats the first.
    """

    size: int
    radices: Int32_1D
    twiddles: Float32_2D
    point_indices: Int32_1D


class FftWorkspace(Struct):
    """Two lane arrays: the real `signal`, and its complex `spectrum` of size / 2 + 1 bins."""

    signal: Float32_2D
    spectrum: Float32_2D


@lru_cache(maxsize=32)
def get_fft_plan(size: int) -> FftPlan:
    """Return the plan for `size` samples. A large prime factor of `size` makes the FFT slow."""
    if size < 2 or size % 2:
        raise ValueError(f"the FFT size must be even and positive, not {size}")
    radices, point_indices = _factorize_point_count(size // 2), np.zeros(1, np.int32)
    for radix in radices:
        point_indices = np.add.outer(np.arange(radix), point_indices * radix).ravel()
    twiddles = np.exp(-2j * np.pi / size * np.arange(size)).astype(np.complex64)
    return FftPlan(
        size,
        np.array(radices, np.int32),
        twiddles.view(np.float32).reshape(size, 2),
        np.append(point_indices, 0).astype(np.int32),
    )


def create_fft_workspace(size: int) -> FftWorkspace:
    """Return a workspace for FFTs of up to `size` samples."""
    return FftWorkspace(allocate_aligned(size, LANES), allocate_aligned(size + 2, LANES))


def _factorize_point_count(point_count: int) -> list[int]:
    radices = []
    for radix in (4, 2, *range(3, point_count + 1, 2)):
        while point_count % radix == 0:
            radices.append(radix)
            point_count //= radix
    return radices


@inline
def _load_point(points: Float32_2D, index: int) -> tuple[Vector, Vector]:
    return load(points, (2 * index, 0)), load(points, (2 * index + 1, 0))


@inline
def _store_point(points: Float32_2D, index: int, real: Vector, imaginary: Vector) -> None:
    store(points, (2 * index, 0), real)
    store(points, (2 * index + 1, 0), imaginary)


@inline
def _get_twiddle(plan: FftPlan, index: int) -> tuple[float, float]:
    return plan.twiddles[np.uint64(index), 0], plan.twiddles[np.uint64(index), 1]


@inline
def _store_rotated(
    points: Float32_2D, index: int, real: Vector, imaginary: Vector, twiddle: tuple[float, float]
) -> None:
    cosine, sine = twiddle
    _store_point(points, index, real * cosine - imaginary * sine, real * sine + imaginary * cosine)


@kernel
def _apply_radix_4(plan: FftPlan, stride: int, points: Float32_2D) -> None:
    """Apply the butterflies whose four points are `stride` apart."""
    point_count, step = plan.size // 2, plan.size // (4 * stride)
    for offset in range(stride):
        first = _get_twiddle(plan, offset * step)
        second = _get_twiddle(plan, 2 * offset * step)
        third = _get_twiddle(plan, 3 * offset * step)
        index = offset
        while index < point_count:
            (ar, ai), (cr, ci) = _load_point(points, index), _load_point(points, index + 2 * stride)
            ar, ai, cr, ci = ar + cr, ai + ci, ar - cr, ai - ci
            br, bi = _load_point(points, index + stride)
            dr, di = _load_point(points, index + 3 * stride)
            br, bi, dr, di = br + dr, bi + di, br - dr, bi - di
            _store_point(points, index, ar + br, ai + bi)
            _store_rotated(points, index + 2 * stride, ar - br, ai - bi, second)
            _store_rotated(points, index + stride, cr + di, ci - dr, first)
            _store_rotated(points, index + 3 * stride, cr - di, ci + dr, third)
            index += 4 * stride


@kernel
def _apply_radix_2(plan: FftPlan, stride: int, points: Float32_2D) -> None:
    for offset in range(stride):
        twiddle = _get_twiddle(plan, offset * (plan.size // (2 * stride)))
        for index in range(offset, plan.size // 2, 2 * stride):
            (ar, ai), (br, bi) = _load_point(points, index), _load_point(points, index + stride)
            _store_point(points, index, ar + br, ai + bi)
            _store_rotated(points, index + stride, ar - br, ai - bi, twiddle)


@inline
def _apply_odd_butterflies(
    plan: FftPlan, radix: int, stride: int, points: Float32_2D, scratch: Float32_2D
) -> None:
    """Apply direct DFTs. Pairing each point j with `radix` − j quarters their multiplications."""
    root_step, step = plan.size // radix, plan.size // (radix * stride)
    for offset in range(stride):
        for index in range(offset, plan.size // 2, radix * stride):
            first_real, first_imaginary = real, imaginary = _load_point(points, index)
            for j in range(1, radix // 2 + 1):
                ar, ai = _load_point(points, index + j * stride)
                br, bi = _load_point(points, index + (radix - j) * stride)
                _store_point(scratch, j, ar + br, ai + bi)
                _store_point(scratch, radix - j, ar - br, ai - bi)
                real, imaginary = real + (ar + br), imaginary + (ai + bi)
            _store_point(points, index, real, imaginary)
            for k in range(1, radix // 2 + 1):
                er, ei, fr, fi = first_real, first_imaginary, splat(0), splat(0)
                for j in range(1, radix // 2 + 1):
                    cosine, sine = _get_twiddle(plan, j * k % radix * root_step)
                    (ar, ai), (br, bi) = _load_point(scratch, j), _load_point(scratch, radix - j)
                    er, ei = er + ar * cosine, ei + ai * cosine
                    fr, fi = fr + br * sine, fi + bi * sine
                twiddle = _get_twiddle(plan, k * offset * step)
                _store_rotated(points, index + k * stride, er - fi, ei + fr, twiddle)
                twiddle = _get_twiddle(plan, (radix - k) * offset * step)
                _store_rotated(points, index + (radix - k) * stride, er + fi, ei - fr, twiddle)


@kernel
def _transform_points(plan: FftPlan, points: Float32_2D, scratch: Float32_2D) -> None:
    """Replace the complex `points` by their DFT, in the order of `plan.point_indices`."""
    stride = plan.size // 2
    for radix in plan.radices:
        stride //= radix
        if radix == 4:
            _apply_radix_4(plan, stride, points)
        elif radix == 2:
            _apply_radix_2(plan, stride, points)
        # A constant radix lets the compiler unroll the butterfly.
        elif radix == 3:
            _apply_odd_butterflies(plan, 3, stride, points, scratch)
        elif radix == 5:
            _apply_odd_butterflies(plan, 5, stride, points, scratch)
        else:
            _apply_odd_butterflies(plan, np.int64(radix), stride, points, scratch)


@kernel
def transform_lanes(plan: FftPlan, workspace: FftWorkspace) -> None:
    """Compute `workspace.spectrum` as `np.fft.rfft` does. `workspace.signal` is overwritten."""
    points, spectrum, point_count = workspace.signal, workspace.spectrum, plan.size // 2
    _transform_points(plan, points, spectrum)
    for k in range(point_count // 2 + 1):
        ar, ai = _load_point(points, plan.point_indices[k])
        br, bi = _load_point(points, plan.point_indices[point_count - k])
        cosine, sine = _get_twiddle(plan, k)
        er, ei, fr, fi = ar + br, ai - bi, ai + bi, br - ar
        fr, fi = fr * cosine - fi * sine, fr * sine + fi * cosine
        _store_point(spectrum, k, (er + fr) * 0.5, (ei + fi) * 0.5)
        _store_point(spectrum, point_count - k, (er - fr) * 0.5, (fi - ei) * 0.5)


@kernel
def invert_lanes(plan: FftPlan, workspace: FftWorkspace) -> None:
    """Compute `workspace.signal` as `plan.size * np.fft.irfft` does, overwriting the spectrum."""
    signal, points, point_count = workspace.signal, workspace.spectrum, plan.size // 2
    store(points, (1, 0), splat(0))
    store(points, (plan.size + 1, 0), splat(0))
    # Swapping the real and imaginary parts before and after a DFT gives the inverse DFT.
    for k in range(point_count // 2 + 1):
        (ar, ai), (br, bi) = _load_point(points, k), _load_point(points, point_count - k)
        cosine, sine = _get_twiddle(plan, k)
        er, ei, fr, fi = ar + br, ai - bi, ar - br, ai + bi
        fr, fi = fr * cosine + fi * sine, fi * cosine - fr * sine
        _store_point(points, k, ei + fr, er - fi)
        _store_point(points, point_count - k, fr - ei, er + fi)
    _transform_points(plan, points, signal)
    for k in range(point_count):
        imaginary, real = _load_point(points, plan.point_indices[k])
        _store_point(signal, k, real, imaginary)


@kernel
def compute_lane_powers(plan: FftPlan, workspace: FftWorkspace, powers: Float32_2D) -> None:
    """Write the squared magnitudes of `workspace.spectrum` to the lane array `powers`."""
    spectrum = workspace.spectrum
    for k in range(plan.size // 2 + 1):
        real, imaginary = _load_point(spectrum, k)
        store(powers, (k, 0), real * real + imaginary * imaginary)


@inline
def _apply_window(window: Float32_1D, signal: Float32_2D) -> None:
    for n in range(len(window)):
        store(signal, (n, 0), load(signal, (n, 0)) * window[n])


@kernel
def transform_frames(
    plan: FftPlan,
    workspace: FftWorkspace,
    samples: Float32_1D,
    hop: int,
    frame_count: int,
    window: Float32_1D,
) -> None:
    """Transform 1 to `LANES` windowed frames into `workspace.spectrum`.

    Frame f starts at `samples[f * hop]`, and is padded with zeros from the end of `window`.
    """
    copy_frames_to_lanes(samples, hop, frame_count, len(window), workspace.signal)
    _apply_window(window, workspace.signal)
    clear_array(workspace.signal[len(window) : plan.size])
    transform_lanes(plan, workspace)


@kernel
def overlap_add_frames(
    plan: FftPlan,
    workspace: FftWorkspace,
    window: Float32_1D,
    hop: int,
    frame_count: int,
    samples: Float32_1D,
) -> None:
    """Invert `workspace.spectrum`, and add frame f times `window` to `samples[f * hop :]`.

    Frames are added in order, so a sum does not depend on how they are split among calls.
    """
    invert_lanes(plan, workspace)
    frames, length = flatten_array(workspace.spectrum), len(window)
    copy_lanes_to_frames(workspace.signal, frame_count, length, frames, length)
    for frame in range(frame_count):
        source, destination = frames[frame * length :], samples[frame * hop :]
        for n in range(length):
            destination[n] += source[n] * window[n]


@kernel
def transform_rows(
    plan: FftPlan,
    workspace: FftWorkspace,
    rows: Float32_2D,
    row_count: int,
    window: Float32_1D,
    spectra: Float32_2D,
) -> None:
    """Write the FFT of each of `rows` times `window` to `spectra` [rows, size + 2], interleaved."""
    for start in range(0, row_count, LANES):
        count = min(row_count - start, LANES)
        transform_frames(plan, workspace, flatten_array(rows[start:]), rows.shape[1], count, window)
        copy_lanes_to_rows(workspace.spectrum, count, plan.size + 2, spectra[start:])


@kernel
def invert_rows(
    plan: FftPlan,
    workspace: FftWorkspace,
    spectra: Float32_2D,
    row_count: int,
    window: Float32_1D,
    rows: Float32_2D,
) -> None:
    """Write the inverse FFT of each of the interleaved `spectra`, times `window`, to `rows`."""
    for start in range(0, row_count, LANES):
        count = min(row_count - start, LANES)
        copy_rows_to_lanes(spectra[start:], count, plan.size + 2, workspace.spectrum)
        invert_lanes(plan, workspace)
        _apply_window(window, workspace.signal)
        copy_lanes_to_rows(workspace.signal, count, len(window), rows[start:])
