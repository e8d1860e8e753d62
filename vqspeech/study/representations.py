"""Standard per-frame representations of features, and SPTK streams to exchange them.

The all-pole model is K / A(z), with SPTK's sign conventions. The mel features are librosa's.
"""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from vqspeech.arrays import Array, Float32, Float64
from vqspeech.dsp.bands import compute_cosine_basis
from vqspeech.dsp.mel import create_mel_filters
from vqspeech.dsp.parameters import Features
from vqspeech.errors import VQSpeechError
from vqspeech.mce.lpc import levinson
from vqspeech.mce.lpc_conversions import compute_lsf, lpc_to_cepstrum
from vqspeech.mce.validation import check_array
from vqspeech.study.poles import compute_poles
from vqspeech.study.validation import require_autocorrelations, require_samples
from vqspeech.utils.atomic_files import StrPath, open_atomic_output
from vqspeech.utils.threads import map_ordered
from vqspeech.utils.validation import check_integer, check_number, is_number

# Poles this close to 0 Hz or to the Nyquist frequency model the spectral tilt, not a formant.
_FORMANT_MARGIN_HZ = 90.0
_MAX_FORMANTS = 24
_FORMANT_BATCH_FRAMES = 512

_MEL_WINDOW_SECONDS = 0.032
# At 8 kHz, more mel filters would leave some without an FFT bin.
_MAX_MEL_BANDS = 128
_MEL_BATCH_FRAMES = 128
_MIN_MEL_POWER = 1e-10

_MAX_STREAM_WIDTH = 1 << 20


def gains(features: Features) -> Float64:
    """Return the gain K [frames], which is the root mean square of the prediction error."""
    return np.sqrt(levinson(require_autocorrelations(features))[1])


def reflections(features: Features) -> Float64:
    """Return the reflection (PARCOR) coefficients [frames, order]. The last equals `lpc[:, -1]`."""
    return levinson(require_autocorrelations(features))[0]


def lsf(features: Features) -> Float64:
    """Return the line spectral frequencies [frames, order] in radians, where π is Nyquist."""
    return compute_lsf(_require_lpc(features))


def cepstra(features: Features, order: int | None = None) -> Float64:
    """Return the all-pole model's cepstrum [frames, order + 1], in which c[0] is log K."""
    cepstrum = lpc_to_cepstrum(_require_lpc(features), order)
    cepstrum[:, 0] = np.log(gains(features))
    return cepstrum


def formants(
    features: Features,
    count: int = 4,
    *,
    max_bandwidth_hz: float = 500,
    threads: int | None = None,
) -> tuple[Float64, Float64]:
    """Return the frequencies and the bandwidths, in Hz, of each frame's `count` lowest formants.

    Each array is [frames, count], with NaN where a frame has fewer. Formants are the model's poles
    of at most `max_bandwidth_hz`, and are not tracked across frames.
    """
    lpc, sample_rate = _require_lpc(features), features.config.sample_rate
    count = check_integer("count", count, 1, _MAX_FORMANTS)
    if not (is_number(max_bandwidth_hz) and max_bandwidth_hz == np.inf):
        max_bandwidth_hz = check_number("max_bandwidth_hz", max_bandwidth_hz, 0)
    result = np.full((2, len(lpc), count), np.nan)

    def process_batch(start: int) -> None:
        batch = slice(start, start + _FORMANT_BATCH_FRAMES)
        poles = compute_poles(lpc[batch])
        frequencies = np.angle(poles) * sample_rate / (2 * np.pi)
        with np.errstate(divide="ignore"):
            bandwidths = -np.log(np.abs(poles)) * sample_rate / np.pi
        is_formant = (
            (frequencies > _FORMANT_MARGIN_HZ)
            & (frequencies < sample_rate / 2 - _FORMANT_MARGIN_HZ)
            & (bandwidths <= max_bandwidth_hz)
        )
        candidates = np.where(is_formant, [frequencies, bandwidths], np.nan)
        indices = np.argsort(candidates[:1])[..., :count]
        result[:, batch, : indices.shape[2]] = np.take_along_axis(candidates, indices, axis=2)

    list(map_ordered(process_batch, range(0, len(lpc), _FORMANT_BATCH_FRAMES), threads))
    return result[0], result[1]


def residual(features: Features) -> Float32:
    """Return the prediction error of `features.samples`, with each frame filtered by its A(z)."""
    samples, lpc = require_samples(features), _require_lpc(features)
    order, hop = lpc.shape[1] - 1, features.config.frame_samples
    if not len(samples):
        return samples
    frames_with_history = sliding_window_view(np.pad(samples, (order, 0)), hop + order)[::hop]
    delayed = sliding_window_view(frames_with_history, hop, axis=1)
    return np.einsum("nk,nkt->nt", lpc[:, ::-1].astype(np.float32), delayed).ravel()


def mel_spectrogram(features: Features, bands: int = 40) -> Float32:
    """Return the power of `features.samples` in mel bands, in dB, as [frames, bands].

    The window is a 32 ms Hann window centred on each frame.
    """
    samples, config = require_samples(features), features.config
    bands = check_integer("bands", bands, 1, _MAX_MEL_BANDS)
    hop, fft_size = config.frame_samples, round(_MEL_WINDOW_SECONDS * config.sample_rate)
    padded = np.pad(samples, fft_size // 2)[hop // 2 :]
    filters = create_mel_filters(config.sample_rate, fft_size, bands)
    window = np.hanning(fft_size + 1)[:-1].astype(np.float32)
    powers = np.empty((len(features), bands), np.float32)
    for start in range(0, len(features), _MEL_BATCH_FRAMES):
        batch = powers[start : start + _MEL_BATCH_FRAMES]
        frames = sliding_window_view(padded, fft_size)[start * hop :: hop][: len(batch)]
        batch[:] = np.square(np.abs(np.fft.rfft(frames * window))) @ filters
    return np.float32(10) * np.log10(np.maximum(powers, _MIN_MEL_POWER))


def mfcc(features: Features, count: int = 13, *, bands: int = 40) -> Float32:
    """Return the mel-frequency cepstral coefficients [frames, count] of `mel_spectrogram`."""
    powers_db = mel_spectrogram(features, bands)
    band_count = powers_db.shape[1]
    count = check_integer("count", count, 1, band_count)
    # This is the orthonormal DCT-II.
    basis = compute_cosine_basis(band_count, count - 1) * np.sqrt(2 / band_count)
    basis[:, 0] /= np.sqrt(2)
    return (powers_db @ basis).astype(np.float32)


def read_sptk(path: StrPath, width: int | None = None, *, double: bool = False) -> Array:
    """Read an SPTK stream as [frames, width], or as a 1-D array if `width` is None.

    A stream has native-endian floats and no header. SPTK 3 writes 4-byte floats. SPTK 4 writes
    8-byte floats, which need `double=True`.
    """
    dtype = np.dtype(np.float64 if double else np.float32)
    column_count = 1 if width is None else check_integer("width", width, 1, _MAX_STREAM_WIDTH)
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise VQSpeechError(f"{path}: cannot be read ({error.strerror})") from None
    if len(data) % (column_count * dtype.itemsize):
        raise VQSpeechError(
            f"{path}: {len(data)} bytes are not a multiple of the frame size, {column_count} × "
            f"{dtype.itemsize} bytes; check `double`, and `width`, which is usually the order + 1"
        )
    values = np.frombuffer(data, dtype).copy()
    if np.isnan(values).any():
        raise VQSpeechError(f"{path} contains NaN, so its type may not be {dtype}: check `double`")
    return values if width is None else values.reshape(-1, column_count)


def write_sptk(
    path: StrPath, values: ArrayLike, *, double: bool = False, force: bool = False
) -> None:
    """Write `values`, a signal or [frames, width], as an SPTK stream.

    An existing file is replaced only with `force=True`.
    """
    array = check_array("values", values, allow_empty=True)
    if not double and np.abs(array).max(initial=0) > np.finfo(np.float32).max:
        raise VQSpeechError("a value is too large for a 4-byte float: write with `double=True`")
    with open_atomic_output(path, force=force) as file:
        file.write(array.astype(np.float64 if double else np.float32).tobytes())


def _require_lpc(features: Features) -> Float64:
    require_autocorrelations(features)
    return features.lpc
