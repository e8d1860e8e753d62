"""Measure the gain and the time of `vqspeech train`, on recordings that it does not read.

    python benchmarks/adaptation.py SPEAKER_DIRECTORY...
    python benchmarks/adaptation.py SPEAKER_DIRECTORY --timing
    python benchmarks/adaptation.py TRAINING_DIRECTORY --test OTHER_SPEAKERS_DIRECTORY

The recordings must be sampled above 8 kHz.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import joblib
import numpy as np
import pesq
import pystoi
from scoring import format_paired_difference, print_table, run_in_processes

import vqspeech
from vqspeech.arrays import Array, Float32
from vqspeech.audio import find_audio, read_audio
from vqspeech.codebook import Codebook
from vqspeech.training import compute_bit_savings

SAMPLE_RATE = 16000
# Debian's asterisk-core-sounds packages have these beside their speech.
NON_SPEECH_PATTERNS = (
    "silence/*",
    "beep*",
    "*-2tone.*",
    "confbridge-join.*",
    "confbridge-leave.*",
    "tt-monkeys.*",
)
# Shorter recordings are not scored, and longer ones are truncated.
MIN_CLIP_SECONDS, MAX_CLIP_SECONDS = 3, 6


def split_recordings(directory: Path, clip_count: int) -> tuple[dict[Path, float], list[Float32]]:
    """Return the shuffled training files with their durations, and `clip_count` other clips."""
    files = [
        file
        for file in find_audio(directory).files
        if not any(map(file.match, NON_SPEECH_PATTERNS))
    ]
    random.Random(0).shuffle(files)
    durations, clips = {}, []
    for file in files:
        samples = read_audio(file, SAMPLE_RATE)[0]
        if len(clips) < clip_count and len(samples) >= MIN_CLIP_SECONDS * SAMPLE_RATE:
            clips.append(samples[: MAX_CLIP_SECONDS * SAMPLE_RATE])
        else:
            durations[file] = len(samples) / SAMPLE_RATE
    return durations, clips


def run_training(durations: dict[Path, float], seconds: float) -> tuple[Codebook, float, float]:
    """Train on up to `seconds` of files. Return the codebook, their duration and the time."""
    files, total = [], 0.0
    for file, duration in durations.items():
        if total + duration <= seconds:
            files.append(file)
            total += duration
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "own.vqb")
        command = [sys.executable, "-m", "vqspeech", "train", *files, "-o", output, "--quiet"]
        start_time = time.perf_counter()
        subprocess.run(command, check=True)
        elapsed = time.perf_counter() - start_time
        return Codebook.load(output), total, elapsed


def compute_metrics(reference: Float32, decoded: Float32) -> tuple[float, float]:
    estoi = pystoi.stoi(reference, decoded, SAMPLE_RATE, extended=True)
    return pesq.pesq(SAMPLE_RATE, reference, decoded, "wb"), estoi


def score_clips(clips: Sequence[Float32], codebook: Codebook, bitrate: int) -> Array:
    """Return the PESQ-WB and the ESTOI of `clips`, as [2, clips]."""
    calls = []
    for clip in clips:
        data = vqspeech.encode(clip, SAMPLE_RATE, bitrate=bitrate, codebook=codebook, denoise=False)
        decoded, _ = vqspeech.decode(data, codebook=codebook)
        calls.append(joblib.delayed(compute_metrics)(clip, decoded))
    return np.array(run_in_processes(calls, f"{bitrate} bit/s")).T


def generate_quality_rows(directory: Path, options: argparse.Namespace) -> Iterator[list[str]]:
    durations, clips = split_recordings(directory, 0 if options.test else options.clips)
    if options.test:
        _, clips = split_recordings(options.test, options.clips)
    baselines = {rate: score_clips(clips, Codebook.load("default"), rate) for rate in options.rates}
    cells = (f"{scores[0].mean():.2f}, {scores[1].mean():.3f}" for scores in baselines.values())
    yield [directory.name, "nothing", "", "", *cells, ""]
    for seconds in options.seconds:
        codebook, total, _ = run_training(durations, seconds)
        scores = {rate: score_clips(clips, codebook, rate) for rate in options.rates}
        gains = scores[options.rates[0]][0] - baselines[options.rates[0]][0]
        yield [
            "",
            f"{total:.0f} s",
            f"{len(codebook.to_bytes()) / 1000:.0f}",
            f"{compute_bit_savings(codebook)[600]:.0%}",
            *(f"{each[0].mean():.2f}, {each[1].mean():.3f}" for each in scores.values()),
            format_paired_difference(gains, np.ones_like(gains), 2) if gains.any() else "0",
        ]


def generate_timing_rows(directory: Path, options: argparse.Namespace) -> Iterator[list[str]]:
    durations, _ = split_recordings(directory, options.clips)
    for seconds in options.seconds:
        codebook, total, elapsed = run_training(durations, seconds)
        yield [f"{total:.0f} s", str(codebook.steps_done("round")), f"{elapsed:.0f} s"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--test", type=Path, help="score this directory's recordings instead")
    parser.add_argument("--timing", action="store_true", help="measure only the training time")
    parser.add_argument(
        "--seconds", type=int, nargs="+", default=[600, 60, 10], help="training set durations"
    )
    parser.add_argument("--rates", type=int, nargs="+", default=[600, 800, 2000, 6000])
    parser.add_argument("--clips", type=int, default=24, help="number of recordings to score")
    options = parser.parse_args()
    if options.timing:
        for directory in options.directories:
            headers = ["speech", "iterations", "time"]
            print_table(directory.name, headers, generate_timing_rows(directory, options))
        return
    print_table(
        f"PESQ-WB and ESTOI of {options.clips} other recordings",
        [
            *("speaker", "adapted on", "kB", "stated saving"),
            *(f"{rate} bit/s" for rate in options.rates),
            f"PESQ gain at {options.rates[0]}",
        ],
        (row for each in options.directories for row in generate_quality_rows(each, options)),
    )


if __name__ == "__main__":
    main()
