"""The streaming denoiser, against its torch implementation and its streaming contract."""

from itertools import pairwise

import numpy as np
import pytest
from scipy import signal

from vqspeech.analysis.denoising.features import BIN_COUNT, compute_band_weights
from vqspeech.analysis.denoising.network import read_bundled_weights
from vqspeech.analysis.denoising.stream import (
    DC_HOPS,
    INITIAL_FRAMES,
    INITIAL_LOGIT_BOOST,
    INITIAL_RESIDUAL_POWER,
    MAX_RESIDUAL_POWER,
    MAX_RESIDUAL_RATIO,
    PEAK_DECAY,
    create_denoiser_state,
    create_denoiser_tables,
    denoise_samples,
    preview_samples,
    reset_denoiser,
)

RATE = 8000
# The kernel rounds most activations to 8 bits, which leaves an error about 55 dB under its output.
MIN_QUANTIZATION_SNR_DB = 50


def compute_snr_db(expected, actual):
    return 10 * np.log10(np.var(expected, dtype=float) / np.var(actual - expected, dtype=float))


def create_mixture(talk, sample_rate=RATE):
    """Return 4 s of speech, and the same in white noise at an SNR of 5 dB."""
    speech = talk[: 4 * RATE]
    noise = np.random.default_rng(0).normal(0, speech.std() * 10 ** (-5 / 20), len(speech))
    return [
        signal.resample_poly(each, sample_rate, RATE).astype(np.float32)
        for each in (speech, speech + noise)
    ]


def push_samples(tables, state, samples):
    output = samples.copy()
    denoise_samples(tables, state, output, output)
    return output


def denoise_recording(samples, sample_rate=RATE):
    """Return the denoised `samples`, without the delay."""
    tables = create_denoiser_tables(sample_rate)
    padded = np.pad(samples, (0, tables.delay_samples))
    return push_samples(tables, create_denoiser_state(tables), padded)[tables.delay_samples :]


@pytest.mark.parametrize("sample_rate", [8000, 16000])
def test_kernel_matches_torch_model(talk, sample_rate):
    torch = pytest.importorskip("torch")
    from vqspeech.training.denoising.model import DenoiserModel, FeatureExtractor

    hop, frame_count = create_denoiser_tables(sample_rate).hop, 240
    noisy = create_mixture(talk, sample_rate)[1][: frame_count * hop]
    centred, offset = np.empty_like(noisy), 0.0
    for n, sample in enumerate(noisy.tolist()):
        offset += (sample - offset) / min(n + 1, DC_HOPS * hop)
        centred[n] = sample - offset
    window = signal.windows.cosine(2 * hop)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(centred, (hop, 0)), 2 * hop)[::hop]
    spectra = np.fft.rfft(frames * window).astype(np.complex64)
    model = DenoiserModel()
    model.import_arrays(read_bundled_weights())
    padded = torch.from_numpy(np.pad(spectra, ((0, 0), (0, BIN_COUNT - hop - 1))))
    logits = model(FeatureExtractor()(padded[:, None]))[:, 0].logit()
    initial_decays = np.exp(-np.square(np.arange(frame_count) / INITIAL_FRAMES))
    offsets = INITIAL_LOGIT_BOOST * initial_decays
    gains = (logits + torch.from_numpy(offsets)[:, None]).sigmoid().numpy(force=True)
    powers = np.square(np.abs(spectra)).sum(axis=1) / hop**2
    decays = PEAK_DECAY ** np.arange(frame_count)
    peaks = np.maximum.accumulate(powers / decays) * decays
    residual_powers = np.minimum(MAX_RESIDUAL_POWER, MAX_RESIDUAL_RATIO * peaks)
    residual_powers = np.maximum(residual_powers, INITIAL_RESIDUAL_POWER * initial_decays)
    gains = np.maximum(gains, np.sqrt(np.minimum(residual_powers / powers, 1))[:, None])
    frames = np.fft.irfft(spectra * (gains @ compute_band_weights()[: hop + 1].T)) * window
    expected = (frames[:-1, hop:] + frames[1:, :hop]).ravel()
    assert (
        compute_snr_db(expected, denoise_recording(noisy, sample_rate)[:-hop])
        > MIN_QUANTIZATION_SNR_DB
    )


@pytest.mark.parametrize("sample_rate", [8000, 11025, 16000, 22050, 44100, 48000])
def test_denoising_raises_snr_within_30_ms_of_delay(talk, sample_rate):
    speech, noisy = create_mixture(talk, sample_rate)
    assert create_denoiser_tables(sample_rate).delay_samples < 0.03 * sample_rate
    assert compute_snr_db(speech, denoise_recording(noisy, sample_rate)) > 9


def test_output_does_not_depend_on_chunks_previews_or_earlier_streams(talk):
    noisy, tables = create_mixture(talk)[1], create_denoiser_tables(RATE)
    state = create_denoiser_state(tables)
    expected = push_samples(tables, state, noisy)
    reset_denoiser(state)
    boundaries = np.sort([0, 0, 1, *np.random.default_rng(0).integers(len(noisy), size=80)])
    chunks = []
    for start, end in pairwise([*boundaries, len(noisy)]):
        chunks.append(push_samples(tables, state, noisy[start:end]))
        preview_samples(tables, state, np.empty(tables.delay_samples, np.float32))
    np.testing.assert_array_equal(np.concatenate(chunks), expected)


def test_preview_approximates_final_output(talk):
    noisy, tables = create_mixture(talk)[1], create_denoiser_tables(RATE)
    state, chunk_length = create_denoiser_state(tables), tables.delay_samples
    chunks = noisy[: len(noisy) // chunk_length * chunk_length].reshape(-1, chunk_length)
    previews = np.empty_like(chunks)
    for chunk, preview in zip(chunks, previews, strict=True):
        push_samples(tables, state, chunk)
        preview_samples(tables, state, preview)
    assert compute_snr_db(denoise_recording(noisy)[: chunks.size], previews.ravel()) > 10


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**31])
def test_gains_do_not_depend_on_scale(talk, scale):
    noisy = np.tile(create_mixture(talk)[1], 2)
    errors = denoise_recording(noisy * scale) / scale - denoise_recording(noisy)
    # Only the residual noise depends on the absolute level, and it is higher at the start.
    assert np.std(errors[len(noisy) // 2 :]) < 2 * MAX_RESIDUAL_POWER**0.5


@pytest.mark.parametrize(("level_db", "min_db", "max_db"), [(-60, -1, 1), (-20, -40, -15)])
def test_background_before_first_word_is_kept_only_if_quiet(level_db, min_db, max_db):
    noise = np.random.default_rng(0).normal(0, 10 ** (level_db / 20), RATE).astype(np.float32)
    output = denoise_recording(noise)[RATE // 4 :]
    assert min_db < 20 * np.log10(output.std()) - level_db < max_db


def test_output_does_not_depend_on_dc_offset(talk):
    noisy, tables = create_mixture(talk)[1], create_denoiser_tables(RATE)
    expected, actual = (
        push_samples(tables, create_denoiser_state(tables), noisy + offset) for offset in (0, 0.5)
    )
    assert compute_snr_db(expected, actual) > MIN_QUANTIZATION_SNR_DB


def test_digital_silence_stays_zero():
    assert not denoise_recording(np.zeros(3 * RATE, np.float32)).any()
