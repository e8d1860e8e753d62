"""Compare quality on telephone channels with Codec 2, and with that on unfiltered speech.

    python benchmarks/telephone.py SPEECH

The reference for each score is the output of the channel.
"""

import argparse
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import soundfile
from scipy import signal
from scoring import SAMPLE_RATE, compute_pesq_and_estoi, print_table, read_clips, run_in_processes

from vqspeech.arrays import Array
from vqspeech.audio import read_audio
from vqspeech.codebook import resolve_codebook
from vqspeech.evaluation import baselines
from vqspeech.evaluation.settings import CodebookSetting, Codec2Setting, Setting

BAND_HZ = (300, 3400)
BITRATE = 1200


def design_iir_bandpass(
    design: Callable[..., Array], *design_args: float
) -> Callable[[Array], Array]:
    return partial(
        signal.sosfilt, design(*design_args, BAND_HZ, "bandpass", fs=SAMPLE_RATE, output="sos")
    )


def design_fir_bandpass(taps: int) -> Callable[[Array], Array]:
    response = signal.firwin(taps, BAND_HZ, pass_zero=False, fs=SAMPLE_RATE)
    return partial(signal.fftconvolve, in2=response, mode="same")


def apply_ideal_bandpass(samples: Array) -> Array:
    frequencies_hz = np.fft.rfftfreq(len(samples), 1 / SAMPLE_RATE)
    in_band = (frequencies_hz > BAND_HZ[0]) & (frequencies_hz < BAND_HZ[1])
    return np.fft.irfft(np.fft.rfft(samples) * in_band, len(samples))


def round_trip_wav(samples: Array, subtype: str) -> Array:
    file = io.BytesIO()
    soundfile.write(file, samples, SAMPLE_RATE, subtype, format="WAV")
    file.seek(0)
    return soundfile.read(file, len(samples), dtype="float32")[0]


# Each channel is a filter followed by a WAV sample format.
CHANNELS: dict[str, tuple[Callable[[Array], Array], str]] = {
    "none": (np.asarray, "PCM_16"),
    "µ-law": (np.asarray, "ULAW"),
    "Butterworth, order 4": (design_iir_bandpass(signal.butter, 4), "PCM_16"),
    "Butterworth, order 8": (design_iir_bandpass(signal.butter, 8), "PCM_16"),
    "elliptic, order 5": (design_iir_bandpass(signal.ellip, 5, 0.5, 40), "PCM_16"),
    "FIR, 101 taps": (design_fir_bandpass(101), "PCM_16"),
    "FIR, 255 taps": (design_fir_bandpass(255), "PCM_16"),
    "brick wall": (apply_ideal_bandpass, "PCM_16"),
    "Butterworth, order 6, then µ-law": (design_iir_bandpass(signal.butter, 6), "ULAW"),
    "FIR, 255 taps, then µ-law": (design_fir_bandpass(255), "ULAW"),
    "Butterworth, order 6, then GSM": (design_iir_bandpass(signal.butter, 6), "GSM610"),
}


def score_clip(path: str, channel: str, setting: Setting | None) -> tuple[float, float]:
    """Return the PESQ and ESTOI of `setting` on the output of `channel`.

    If `setting` is None, the clip passes through the channel again at a slightly lower gain, which
    gives independent quantization noise.
    """
    samples, (apply_filter, subtype) = read_audio(path, SAMPLE_RATE)[0], CHANNELS[channel]
    filtered = apply_filter(0.5 * samples / np.abs(samples).max())
    reference = round_trip_wav(filtered, subtype)
    degraded = (
        setting.round_trip(reference).samples
        if setting
        else round_trip_wav(0.8 * filtered, subtype)
    )
    scores = compute_pesq_and_estoi(reference, degraded)
    return scores["pesq"], scores["estoi"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--codebook", help="default: the bundled codebook")
    parser.add_argument("--clips", type=int, help="number of evenly spaced clips to score")
    options = parser.parse_args()
    paths = [clip["path"] for clip in read_clips(options.speech / "dev", options.clips)]
    settings = (
        CodebookSetting(
            "vqspeech", BITRATE, resolve_codebook(options.codebook, SAMPLE_RATE), denoise=True
        ),
        Codec2Setting(baselines.CODEC2_MODES[str(BITRATE)]),
    )

    def score_channel(channel: str, setting: Setting | None) -> Array:
        calls = [joblib.delayed(score_clip)(path, channel, setting) for path in paths]
        return np.array(run_in_processes(calls, channel))

    table = {
        name: np.array([score_channel(name, setting) for setting in settings]) for name in CHANNELS
    }
    rows = []
    for name, channel_scores in table.items():
        (pesq, estoi), changes = (
            channel_scores.mean(axis=1).T,
            (channel_scores - table["none"])[..., 1],
        )
        formats = (pesq, ".2f"), (estoi, ".3f"), (changes.mean(axis=1), "+.3f")
        cells = (" / ".join(format(value, spec) for value in pair) for pair, spec in formats)
        repeat_estoi = (
            score_channel(name, None)[:, 1].mean() if CHANNELS[name][1] != "PCM_16" else None
        )
        rows.append(
            [
                name,
                *cells,
                f"{changes[0].min():+.3f}",
                f"{repeat_estoi:.3f}" if repeat_estoi else "",
            ]
        )
    headers = ["channel", "PESQ-NB", "ESTOI", "change in ESTOI", "worst change", "repeated call"]
    print_table(f"{len(paths)} clips at {BITRATE} bit/s: ours / Codec 2's", headers, rows)


if __name__ == "__main__":
    main()
