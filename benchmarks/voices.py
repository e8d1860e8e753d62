"""Compare quality with Codec 2 at 8 kHz across voices and acoustic conditions.

    python benchmarks/voices.py SPEECH

In addition to SPEECH/dev, it reads some clips of SPEECH/train for more voices and languages.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import joblib
import librosa
import numpy as np
from scipy import signal
from scoring import (
    SAMPLE_RATE,
    Clip,
    compute_pesq_and_estoi,
    print_table,
    read_clips,
    run_in_processes,
)

import vqspeech
from vqspeech.arrays import Array, Float32
from vqspeech.codebook import resolve_codebook
from vqspeech.evaluation import baselines
from vqspeech.evaluation.settings import CodebookSetting, Codec2Setting, Setting

SECTIONS = ("groups", "places", "whispers", "pauses")
BITRATE_MODE_PAIRS = ((400, "1200"), (800, "3200"))
OTHER_SOURCES, CLIPS_PER_SOURCE = ("vctk", "aishell3", "asterisk", "festvox-ru"), 12
PITCH_EDGES_HZ = (115, 165, 215)
LANGUAGES = {"en": "English", "ru": "Russian", "zh": "Mandarin"}
MIN_PERIODIC_CORRELATION, LOUD_RANGE_DB = 0.7, 20


def read_clip(clip: Clip) -> Float32:
    samples = vqspeech.read_audio(clip["path"], SAMPLE_RATE)[0]
    return 0.5 * samples / np.abs(samples).max()


def create_settings() -> list[Setting]:
    codebook = resolve_codebook(None, SAMPLE_RATE)
    return [
        setting
        for rate, mode in BITRATE_MODE_PAIRS
        for setting in (
            CodebookSetting("", rate, codebook, True),
            Codec2Setting(baselines.CODEC2_MODES[mode]),
        )
    ]


def add_reverberation(samples: Float32, seconds: float) -> Array:
    """Add reverberation that has the power of the direct sound and an RT60 of `seconds`."""
    count = round(seconds * SAMPLE_RATE)
    decay = 1e-3 ** (np.arange(count) / count)
    impulse_response = np.random.default_rng(0).normal(size=count) * decay
    reverberation = signal.fftconvolve(samples, impulse_response / np.linalg.norm(impulse_response))
    return (samples + reverberation[: len(samples)]) / 2


def add_tone(samples: Float32, frequency_hz: float) -> Array:
    amplitude = 2**0.5 * samples.std() * 10 ** (-12 / 20)
    return samples + amplitude * np.sin(
        2 * np.pi * frequency_hz * np.arange(len(samples)) / SAMPLE_RATE
    )


# Each condition is a transform, and whether the reference is the clean speech or the result.
CONDITIONS: dict[str, tuple[Callable[[Float32], Array], bool]] = {
    "unmodified": (np.asarray, True),
    "a room of 0.3 s": (partial(add_reverberation, seconds=0.3), False),
    "a hall of 0.9 s": (partial(add_reverberation, seconds=0.9), False),
    "clipped by 12 dB": (lambda samples: np.clip(4 * samples, -0.5, 0.5), False),
    "clipped by 24 dB": (lambda samples: np.clip(16 * samples, -0.5, 0.5), False),
    "squelch tone, 107.2 Hz": (partial(add_tone, frequency_hz=107.2), True),
    "squelch tone, 173.8 Hz": (partial(add_tone, frequency_hz=173.8), True),
}


def score_clip(clip: Clip, condition: str) -> list[list[float]]:
    clean, (transform, against_clean) = read_clip(clip), CONDITIONS[condition]
    degraded = transform(clean).astype(np.float32)
    coded = (setting.round_trip(degraded).samples for setting in create_settings())
    return [
        list(compute_pesq_and_estoi(clean if against_clean else degraded, c).values())
        for c in coded
    ]


def score_clips(clips: Sequence[Clip], condition: str) -> Array:
    """Return the scores under `condition` as an array of shape [clips, settings, metrics]."""
    return np.array(
        run_in_processes([joblib.delayed(score_clip)(c, condition) for c in clips], condition)
    )


def print_comparison_table(title: str, rows: dict[str, Array]) -> None:
    def format_cells(scores: Array) -> Iterator[str]:
        for ours, baseline in scores.mean(axis=0).reshape(-1, 2, 2):
            yield from (f"{ours[0]:.2f} / {baseline[0]:.2f}", f"{ours[1]:.3f} / {baseline[1]:.3f}")

    headers = [f"{name}, {a} / {b}" for a, b in BITRATE_MODE_PAIRS for name in ("PESQ-NB", "ESTOI")]
    table = ([name, len(each), *format_cells(each)] for name, each in rows.items() if len(each))
    print_table(f"{title}: ours / Codec 2's", ["", "clips", *headers], table)


def benchmark_groups(clips: list[Clip]) -> None:
    scores = score_clips(clips, "unmodified")
    frames = (vqspeech.features(read_clip(clip), SAMPLE_RATE) for clip in clips)
    pitch_bins = np.digitize(
        [np.median(each.pitch_hz[each.voiced]) for each in frames], PITCH_EDGES_HZ
    )
    names = [
        f"under {PITCH_EDGES_HZ[0]} Hz",
        *(f"from {frequency_hz} Hz" for frequency_hz in PITCH_EDGES_HZ),
    ]
    rows = {name: scores[pitch_bins == bin_index] for bin_index, name in enumerate(names)}
    for code, name in LANGUAGES.items():
        rows[name] = scores[[clip["language"] == code for clip in clips]]
    print_comparison_table("By median pitch and by language", rows)


def synthesize_whisper(samples: Float32) -> Float32:
    """Return white noise filtered by the LPC envelope of each frame of `samples`."""
    size, window = 256, signal.get_window("hann", 256)
    noise, output = np.random.default_rng(0).normal(size=len(samples)), np.zeros(len(samples))
    for start in range(0, len(samples) - size, size // 2):
        span = slice(start, start + size)
        frame = samples[span] * window + 1e-9 * noise[span]
        shaped_noise = signal.lfilter([1], librosa.lpc(frame, order=10), noise[span]) * window
        output[span] += shaped_noise * frame.std() / shaped_noise.std()
    return output.astype(np.float32)


def compute_periodic_fraction(samples: Float32) -> float:
    frames = vqspeech.features(samples, SAMPLE_RATE)
    loud = frames.power_db > np.percentile(frames.power_db, 95) - LOUD_RANGE_DB
    return float(np.mean(frames.voicing[loud] > MIN_PERIODIC_CORRELATION))


def round_trip(samples: Float32, **encoder_options: object) -> tuple[Float32, int]:
    data = vqspeech.encode(samples, SAMPLE_RATE, **encoder_options)
    return vqspeech.decode(data)[0], len(data)


def benchmark_whispers(clips: list[Clip]) -> None:
    whispers = [synthesize_whisper(read_clip(clip)) for clip in clips]
    rows = {"input": whispers}
    for rate in (250, 400, 800):
        rows[f"{rate} bit/s"] = [round_trip(whisper, bitrate=rate)[0] for whisper in whispers]
    table = (
        [name, f"{np.mean(list(map(compute_periodic_fraction, each))):.1%}"]
        for name, each in rows.items()
    )
    print_table("Whispers", ["", "loud frames that are periodic"], table)


def benchmark_pauses(clips: list[Clip]) -> None:
    generator, speech = np.random.default_rng(0), list(map(read_clip, clips))
    noise = generator.normal(0, 10 ** (-70 / 20), 60 * SAMPLE_RATE).astype(np.float32)
    rows = []
    for name, pause in (("zeros", 0 * noise), ("hiss at −70 dBFS", noise)):
        decoded, size = round_trip(np.concatenate([speech[0], pause, speech[1]]), bitrate=600)
        power = np.mean(decoded[len(speech[0]) :][10 * SAMPLE_RATE : 50 * SAMPLE_RATE] ** 2)
        rows.append([name, size, f"{10 * np.log10(power):.0f}" if power else "silence"])
    print_table("A minute between two clips, at 600 bit/s", ["", "bytes", "decoded dBFS"], rows)

    gaps = [noise[: round(SAMPLE_RATE * generator.exponential(4))] for _ in speech]
    conversation = np.concatenate(
        [part for pair in zip(speech, gaps, strict=True) for part in pair]
    )
    starts = np.cumsum([0, *(len(a) + len(b) for a, b in zip(speech, gaps, strict=True))])
    rows = []
    for quality in (2, 4, 6):
        coded = {f"quality {quality}": round_trip(conversation, quality=quality)}
        rate = 8 * coded[f"quality {quality}"][1] * SAMPLE_RATE // len(conversation)
        while (
            rate < 250
            or (by_rate := round_trip(conversation, bitrate=rate))[1]
            < coded[f"quality {quality}"][1]
        ):
            rate += rate // 100 + 1
        for name, (decoded, size) in (coded | {f"{rate} bit/s": by_rate}).items():
            parts = (
                decoded[start:][: len(clip)] for start, clip in zip(starts, speech, strict=False)
            )
            scores = [
                list(compute_pesq_and_estoi(*pair).values())
                for pair in zip(speech, parts, strict=True)
            ]
            rows.append([name, size, *map(format, np.mean(scores, axis=0), (".2f", ".3f"))])
    title = f"{len(conversation) / SAMPLE_RATE:.0f} s of speech, with pauses of 4 s on average"
    print_table(title, ["", "bytes", "PESQ-NB", "ESTOI"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--sections", nargs="*", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--clips", type=int, default=24, help="clip count, except for `groups`")
    options = parser.parse_args()
    clips = read_clips(options.speech / "dev", options.clips)
    if "groups" in options.sections:
        training_clips, extra_clips = read_clips(options.speech / "train", None), []
        for source in OTHER_SOURCES:
            source_clips = [clip for clip in training_clips if clip["source"] == source]
            extra_clips += source_clips[:: len(source_clips) // CLIPS_PER_SOURCE][:CLIPS_PER_SOURCE]
        benchmark_groups(read_clips(options.speech / "dev", None) + extra_clips)
    if "places" in options.sections:
        print_comparison_table(
            "Rooms, clipping and tones", {name: score_clips(clips, name) for name in CONDITIONS}
        )
    if "whispers" in options.sections:
        benchmark_whispers(clips)
    if "pauses" in options.sections:
        benchmark_pauses(clips)


if __name__ == "__main__":
    main()
