import numpy as np
import pytest

from vqspeech.kernels.fft import (
    compute_lane_powers,
    create_fft_workspace,
    get_fft_plan,
    invert_rows,
    overlap_add_frames,
    transform_frames,
    transform_rows,
)
from vqspeech.kernels.lanes import multiply_banded, pack_banded_matrix
from vqspeech.kernels.simd import LANES

SIZES = [2, 4, 6, 16, 30, 98, 256, 320, 480, 512, 706, 1414, 4096]


def generate_noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def compute_spectra(size, rows, window):
    spectra = np.zeros((len(rows), size + 2), np.float32)
    transform_rows(get_fft_plan(size), create_fft_workspace(size), rows, len(rows), window, spectra)
    return spectra.view(np.complex64)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("padding", [0, 1])
def test_forward_transform_matches_numpy(size, padding):
    rows, window = generate_noise(21, size), generate_noise(size - padding)
    expected = np.fft.rfft(rows[:, : len(window)].astype(float) * window, size)
    np.testing.assert_allclose(compute_spectra(size, rows, window), expected, atol=3e-6 * size**0.5)


@pytest.mark.parametrize("size", SIZES)
def test_inverse_transform_matches_numpy(size):
    spectra, window = generate_noise(19, size + 2), generate_noise(size)
    rows = np.zeros((20, size), np.float32)
    invert_rows(get_fft_plan(size), create_fft_workspace(4096), spectra, 19, window, rows)
    expected = size * np.fft.irfft(spectra.astype(float).view(complex)) * window
    np.testing.assert_allclose(rows[:19], expected, atol=1e-5 * size**0.5)
    assert not rows[19].any()


def test_spectrum_does_not_depend_on_the_lane():
    rows, window = generate_noise(20, 480), generate_noise(480)
    separate = [compute_spectra(480, row[None], window)[0] for row in rows]
    np.testing.assert_array_equal(compute_spectra(480, rows, window), separate)


@pytest.mark.parametrize("size", [0, 7])
def test_invalid_size_is_rejected(size):
    with pytest.raises(ValueError, match="even and positive"):
        get_fft_plan(size)


@pytest.mark.parametrize("frame_count", [2, 7, LANES])
def test_overlap_add_of_sine_windows_restores_the_signal(frame_count):
    size, hop = 70, 35
    plan, workspace = get_fft_plan(size), create_fft_workspace(size)
    window = np.sin(np.pi * (np.arange(size, dtype=np.float32) + 0.5) / size)
    samples = generate_noise((frame_count + 1) * hop)
    restored = np.zeros_like(samples)
    transform_frames(plan, workspace, samples, hop, frame_count, window)
    overlap_add_frames(plan, workspace, window / size, hop, frame_count, restored)
    np.testing.assert_allclose(restored[hop:-hop], samples[hop:-hop], atol=1e-5)


def test_band_powers_match_a_dense_product():
    size, band_count = 64, 9
    plan, workspace = get_fft_plan(size), create_fft_workspace(size)
    rows, matrix = generate_noise(LANES, size), generate_noise(size // 2 + 1, band_count)
    matrix *= np.abs(np.arange(len(matrix))[:, None] - 4 * np.arange(band_count)) < 5
    matrix[:, 3] = matrix[8, 2] = 0
    band_powers = np.ones((band_count, LANES), np.float32)
    transform_frames(plan, workspace, rows.ravel(), size, LANES, np.ones(size, np.float32))
    compute_lane_powers(plan, workspace, workspace.signal)
    multiply_banded(pack_banded_matrix(matrix), workspace.signal, band_powers)
    np.testing.assert_allclose(band_powers.T, np.abs(np.fft.rfft(rows)) ** 2 @ matrix, atol=1e-3)
