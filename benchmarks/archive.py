"""Time the archive operations on a short and a 10-hour file, and score seeking and trimming.

    python benchmarks/archive.py [DIRECTORY]

DIRECTORY contains the speech to score. Times are single-thread CPU time, the minimum of five runs.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from pesq import pesq
from pystoi import stoi

import vqspeech
from vqspeech.codec import read_segments
from vqspeech.codec.arguments import get_stream_info
from vqspeech.container.file_format import serialize_record
from vqspeech.container.segment import Segment

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "corpora" / "sample" / "reader"
SAMPLE_RATE, CLIP_SECONDS, CLIP_COUNT = 16000, 24, 8


def repeat_segments(data: bytes, hours: float) -> bytes:
    """Return a .vqs file of `hours` that repeats the full-length segments of `data`."""
    codebook, (*segments, _) = read_segments(data)
    stream, size = get_stream_info(codebook), segments[0].sample_count
    count, blocks = round(hours * 3600 * stream.sample_rate / size), size // stream.block_samples
    return b"".join(
        serialize_record(Segment(n * blocks, size, n == count - 1, segment.payload), stream)
        for n, segment in enumerate(islice(cycle(segments), count))
    )


def measure_cpu_ms(call, *args, **kwargs) -> float:
    times = []
    for _ in range(5):
        start = time.process_time()
        call(*args, **kwargs)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def measure_command_cpu_seconds(*args: object) -> float:
    before = os.times()
    subprocess.run([sys.executable, "-m", "vqspeech", *map(str, args)], check=True)
    return sum(os.times()[2:4]) - sum(before[2:4])


def time_calls(name: str, data: bytes) -> None:
    seconds = vqspeech.describe(data)["seconds"]
    times = {
        "last 10 s": measure_cpu_ms(vqspeech.decode, data, start=seconds - 10, threads=1),
        "trim": measure_cpu_ms(vqspeech.trim, data, start=1, end=seconds - 1),
        "join two": measure_cpu_ms(vqspeech.join, [data, data]),
        "describe": measure_cpu_ms(vqspeech.describe, data),
    }
    print(name, *(f"{call} {value:.1f} ms" for call, value in times.items()), sep="; ")


def time_commands(short_data: bytes, long_data: bytes) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for kind, data, count in (("memos", short_data, 5000), ("long", long_data, 50)):
            (directory / kind).mkdir()
            for number in range(count):
                (directory / kind / f"{number}.vqs").write_bytes(data)
            file, start = directory / kind / "0.vqs", vqspeech.describe(data)["seconds"] - 10
            times = {
                "last 10 s": measure_command_cpu_seconds(
                    "decode", file, directory / "a.wav", "-f", "--start", start
                ),
                "trim": measure_command_cpu_seconds(
                    "trim", file, directory / "a.vqs", "-fq", "--start", 1
                ),
                "join two": measure_command_cpu_seconds(
                    "join", file, file, "-fo", directory / "a.vqs"
                ),
                "verify one": measure_command_cpu_seconds("verify", file, "-q"),
                f"verify {count} ({count * len(data) / 1e6:.0f} MB)": measure_command_cpu_seconds(
                    "verify", directory / kind, "-q"
                ),
            }
            print(kind, *(f"{call} {value:.2f} s" for call, value in times.items()), sep="; ")


def read_shuffled_speech(directory: Path, max_seconds: int) -> np.ndarray:
    files, recordings = vqspeech.audio.find_audio([directory]).files, []
    for file in np.random.default_rng(0).permutation(files):
        recordings.append(vqspeech.read_audio(file, SAMPLE_RATE)[0])
        if sum(map(len, recordings)) >= max_seconds * SAMPLE_RATE:
            break
    return np.concatenate(recordings)[: max_seconds * SAMPLE_RATE]


def score_seek_and_trim(speech: np.ndarray, start: int = 13, end: int = 21) -> None:
    span, size = slice(start * SAMPLE_RATE, end * SAMPLE_RATE), CLIP_SECONDS * SAMPLE_RATE
    rows: dict[str, list[tuple[float, float]]] = {}
    for clip in speech[: len(speech) // size * size].reshape(-1, size):
        data = vqspeech.encode(clip, SAMPLE_RATE)
        full_decode = vqspeech.decode(data)[0][span]
        files = {
            "trim": vqspeech.trim(data, start=start, end=end),
            "trim --exact": vqspeech.trim(data, start=start, end=end, exact=True),
            "encoded again": vqspeech.encode(full_decode, SAMPLE_RATE),
        }
        signals = {
            "whole decode": full_decode,
            "seek": vqspeech.decode(data, start=start, end=end)[0],
        }
        for name, samples in (
            signals | {k: vqspeech.decode(v)[0] for k, v in files.items()}
        ).items():
            scores = (
                pesq(SAMPLE_RATE, clip[span], samples, "wb"),
                stoi(clip[span], samples, SAMPLE_RATE, True),
            )
            rows.setdefault(name, []).append(scores)
    for name, scores in rows.items():
        print(f"{name}: PESQ-WB {{:.2f}}, ESTOI {{:.3f}}".format(*np.mean(scores, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path, nargs="?", default=SAMPLE_DIRECTORY)
    speech = read_shuffled_speech(parser.parse_args().directory, CLIP_COUNT * CLIP_SECONDS)
    short_data = vqspeech.encode(speech[: CLIP_SECONDS * SAMPLE_RATE], SAMPLE_RATE)
    long_data = repeat_segments(short_data, 10)
    time_calls("24 s", short_data)
    time_calls("10 h", long_data)
    high_rate_data = vqspeech.encode(
        speech[: CLIP_SECONDS * SAMPLE_RATE], SAMPLE_RATE, bitrate=4800
    )
    time_calls("10 h at 4800 bit/s", repeat_segments(high_rate_data, 10))
    time_commands(short_data, long_data)
    score_seek_and_trim(speech)


if __name__ == "__main__":
    main()
