"""Measurement of run time and peak memory on Linux, and test speech of any duration."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile
from scoring import SAMPLE_RATE
from threadpoolctl import threadpool_limits

from vqspeech.arrays import Float32
from vqspeech.audio import read_audio

VQSPEECH = (sys.executable, "-m", "vqspeech")
# A child process inherits its parent's peak RSS, so a small intermediate process starts it.
_LAUNCHER = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], capture_output=True, check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def read_recordings(
    files: Sequence[Path], seconds: float, rate: int = SAMPLE_RATE
) -> Iterator[Float32]:
    """Yield the samples of `files`, repeating the list if necessary, until they total `seconds`."""
    remaining_samples = round(seconds * rate)
    for file in cycle(files):
        yield (samples := read_audio(file, rate)[0][:remaining_samples])
        if not (remaining_samples := remaining_samples - len(samples)):
            return


def read_speech(files: Sequence[Path], seconds: float, rate: int = SAMPLE_RATE) -> Float32:
    return np.concatenate(list(read_recordings(files, seconds, rate)))


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_best_seconds(functions: Sequence[Callable[[], object]], repeats: int) -> list[float]:
    """Return the minimum time of each function. Runs are interleaved to share background load."""
    return np.min([list(map(measure_seconds, functions)) for _ in range(repeats)], axis=0).tolist()


def run_command(*command: object, env: dict[str, str] | None = None) -> str:
    """Run `command` and return its standard error. Exit if the command fails."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env)
    if process.returncode:
        sys.exit(process.stderr)
    return process.stderr


def measure_command(*command: object) -> tuple[float, float]:
    """Return the run time of `command` in seconds, and its peak memory in MB."""
    launcher_command = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    seconds, kibibytes = subprocess.check_output(launcher_command).split()
    return float(seconds), int(kibibytes) * 1024 / 1e6


def measure_call(function: Callable[[], object]) -> tuple[float, float]:
    """Return the run time of `function` in seconds, and the increase in peak memory in MB."""

    def read_peak_megabytes() -> float:
        kibibytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        return int(kibibytes) * 1024 / 1e6

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_megabytes = read_peak_megabytes()
    return measure_seconds(function), max(0, read_peak_megabytes() - initial_megabytes)


@contextmanager
def limit_cores(count: int) -> Iterator[None]:
    """Restrict this thread, its child threads and processes, BLAS and OpenMP to `count` cores."""
    original_affinity = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(original_affinity)[:count])
    try:
        with threadpool_limits(count):
            yield
    finally:
        os.sched_setaffinity(0, original_affinity)


Rows = Iterator[list[str]]


@dataclass(frozen=True)
class BenchmarkContext:
    files: Sequence[Path]
    wideband_files: Sequence[Path]
    directory: Path
    speech_seconds: int
    repeats: int
    core_counts: Sequence[int]

    def write_recording(self, seconds: float, rate: int = SAMPLE_RATE) -> Path:
        path = self.directory / f"{seconds}.wav"
        with soundfile.SoundFile(path, "w", rate, 1, "PCM_16") as file:
            for samples in read_recordings(
                self.files if rate == SAMPLE_RATE else self.wideband_files, seconds, rate
            ):
                file.write(samples)
        return path

    def time_by_core_count(self, *functions: partial) -> Iterator[tuple[str, float, float]]:
        """Yield the core count and the minimum time in seconds of each of two `functions`."""
        for count in self.core_counts:
            with limit_cores(count):
                ours, baseline = measure_best_seconds(functions, self.repeats)
            yield str(count), ours, baseline
