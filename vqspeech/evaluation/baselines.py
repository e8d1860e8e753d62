"""The baseline codecs, each at the settings that score best at low bit rates.

Codec 2 runs through its `c2enc` and `c2dec` programs, and Opus through the libopus in PyAV.
"""

import shutil
import subprocess
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.audio import resample
from vqspeech.audio.samples import compute_peak_amplitude
from vqspeech.errors import VQSpeechError

INT16_FULL_SCALE = 32768

CODEC2_SAMPLE_RATE = 8000
# Codec 2's energy quantizer has a fixed range, and scores best at this peak amplitude.
CODEC2_PEAK_LEVEL = 0.3

# Opus is designed for 6 kbit/s and more.
OPUS_BITRATES = (6000, 8000, 12000)
# Below this bit rate, libopus codes speech only up to 4 kHz, whatever the input sample rate.
OPUS_MIN_WIDEBAND_BITRATE = 9000
# Opus codes speech as 16-bit integers, which clip loud input and add noise to quiet input.
OPUS_PEAK_LEVEL = 0.5
# The longest frames have the lowest framing overhead.
_OPUS_FRAME_MS = 60
_OPUS_OPTIONS = {
    "application": "voip",
    "frame_duration": str(_OPUS_FRAME_MS),
    "vbr": "on",
    "compression_level": "10",
}


@dataclass(frozen=True)
class Codec2Mode:
    """One of Codec 2's modes. `delay` is the measured lag of its output, in samples."""

    name: str
    frame_samples: int
    frame_bits: int
    delay: int
    encoder_options: tuple[str, ...] = ()

    @property
    def bitrate(self) -> int:
        return self.frame_bits * CODEC2_SAMPLE_RATE // self.frame_samples

    @property
    def frame_bytes(self) -> int:
        return -(-self.frame_bits // 8)


CODEC2_MODES = {
    mode.name: mode
    for mode in (
        Codec2Mode("450", 320, 18, 210),
        Codec2Mode("700C", 320, 28, 243, ("--eq",)),
        Codec2Mode("1200", 320, 48, 160),
        Codec2Mode("3200", 160, 64, 154),
    )
}


def is_codec2_installed() -> bool:
    """Return whether `c2enc` and `c2dec` are on `PATH`."""
    return bool(shutil.which("c2enc") and shutil.which("c2dec"))


def require_codec2() -> None:
    """Raise `VQSpeechError` unless Codec 2 is installed."""
    if not is_codec2_installed():
        raise VQSpeechError("c2enc and c2dec are not on PATH: install Codec 2 (Debian: codec2)")


def detect_codec2_modes() -> list[Codec2Mode]:
    """Return the supported modes, and warn of the others: Codec 2 1.2 has no mode 450."""
    require_codec2()
    modes = list(filter(_is_mode_supported, CODEC2_MODES.values()))
    if not modes:
        raise VQSpeechError("c2enc and c2dec fail in every mode: reinstall Codec 2")
    if missing := [name for name, mode in CODEC2_MODES.items() if mode not in modes]:
        warnings.warn(
            f"the installed Codec 2 has no mode {' or '.join(missing)}, so the report omits it",
            stacklevel=1,
        )
    return modes


def _is_mode_supported(mode: Codec2Mode) -> bool:
    silence = np.zeros(mode.frame_samples, np.float32)
    try:
        return len(round_trip_codec2(silence, mode)) == len(silence)
    except VQSpeechError:
        return False


def compute_codec2_gain(samples: Float32) -> float:
    """Return the gain that scales the peak of `samples` to `CODEC2_PEAK_LEVEL`."""
    peak = float(np.abs(samples).max(initial=0.0))
    return CODEC2_PEAK_LEVEL / peak if peak else 1.0


def encode_codec2_frames(samples: Float32, mode: Codec2Mode) -> list[bytes]:
    """Return the byte-padded frames of mono 8 kHz `samples`, scaled by `compute_codec2_gain`.

    The input is extended by `mode.delay` zeros, so that the decoder outputs all of it.
    """
    frame_count = -(-(len(samples) + mode.delay) // mode.frame_samples)
    pcm = np.zeros(frame_count * mode.frame_samples, np.int16)
    scale = np.float64(compute_codec2_gain(samples) * INT16_FULL_SCALE)
    pcm[: len(samples)] = np.rint(samples * scale)
    data = _run_codec2(["c2enc", mode.name, "-", "-", *mode.encoder_options], pcm.tobytes())
    return [data[i : i + mode.frame_bytes] for i in range(0, len(data), mode.frame_bytes)]


def decode_codec2_frames(frames: Sequence[bytes], mode: Codec2Mode) -> Float32:
    """Return `mode.frame_samples` samples per frame, with the delay and gain still applied."""
    pcm = np.frombuffer(_run_codec2(["c2dec", mode.name, "-", "-"], b"".join(frames)), np.int16)
    return pcm.astype(np.float32) / np.float32(INT16_FULL_SCALE)


def undo_codec2_delay_and_gain(decoded: Float32, original: Float32, mode: Codec2Mode) -> Float32:
    """Return `decoded` with the timing, length and level of `original`."""
    gain = np.float32(compute_codec2_gain(original))
    return decoded[mode.delay : mode.delay + len(original)] / gain


def round_trip_codec2(samples: Float32, mode: Codec2Mode) -> Float32:
    """Encode and decode mono 8 kHz `samples`, and return a time-aligned signal of equal length."""
    decoded = decode_codec2_frames(encode_codec2_frames(samples, mode), mode)
    return undo_codec2_delay_and_gain(decoded, samples, mode)


def _run_codec2(command: list[str], data: bytes) -> bytes:
    require_codec2()
    process = subprocess.run(command, input=data, capture_output=True, check=False)
    if process.returncode:
        raise VQSpeechError(
            f"{command[0]} failed in mode {command[1]}: "
            "install a version of Codec 2 that supports this mode, such as 1.0"
        )
    return process.stdout


def round_trip_opus(samples: Float32, sample_rate: int, bitrate: int) -> tuple[Float32, int]:
    """Encode and decode mono `samples`, and return the time-aligned signal and the coded bits.

    The bit count covers the Opus packets, without any container.
    """
    import av

    gain = np.float32(OPUS_PEAK_LEVEL / (compute_peak_amplitude(samples) or 1))
    # An input shorter than one frame would decode to no samples.
    padding = max(0, sample_rate * _OPUS_FRAME_MS // 1000 - len(samples))
    frame = av.AudioFrame.from_ndarray(np.pad(gain * samples, (0, padding))[None], "flt", "mono")
    frame.sample_rate, frame.pts = sample_rate, 0
    encoder = av.CodecContext.create("libopus", "w")
    encoder.sample_rate, encoder.layout, encoder.format = sample_rate, "mono", "flt"
    encoder.bit_rate, encoder.options = bitrate, dict(_OPUS_OPTIONS)
    packets = [bytes(packet) for packet in (*encoder.encode(frame), *encoder.encode(None))]
    # FFmpeg's default decoder is its own, which scores lower than libopus at low bit rates.
    decoder = av.CodecContext.create("libopus", "r")
    # The header states the encoder's delay, which the decoder then skips.
    decoder.extradata, decoder.layout = encoder.extradata, "mono"
    decoder.options = {"request_sample_fmt": "flt"}
    frames = [each for packet in packets for each in decoder.decode(av.Packet(packet))]
    decoded = np.concatenate([each.to_ndarray()[0] for each in frames], dtype=np.float32)
    decoded = resample(decoded, frames[0].sample_rate, sample_rate)
    return decoded[: len(samples)] / gain, 8 * sum(map(len, packets))
