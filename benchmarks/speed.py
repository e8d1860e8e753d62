"""Compare speed and memory with Codec 2, Mimi, libopus and faiss. Run it on an idle machine.

    python benchmarks/speed.py SPEECH

SPEECH is a directory of recordings; the clustering section needs three hours of them. The wideband
sections read their recordings from --wideband.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scaling
import soundfile
from clustering import benchmark_clustering
from scoring import SAMPLE_RATE, print_table
from timing import (
    VQSPEECH,
    BenchmarkContext,
    Rows,
    limit_cores,
    measure_best_seconds,
    measure_command,
    measure_seconds,
    read_speech,
    run_command,
)

import vqspeech
from vqspeech.arrays import Array
from vqspeech.audio import find_audio
from vqspeech.core.limits import DEFAULT_BITRATE, DEFAULT_FRAME_MS
from vqspeech.evaluation import baselines
from vqspeech.utils.threads import resolve_thread_count

SHORT_CLIP_SECONDS = 10
WIDEBAND_RATE, WIDEBAND_BITRATES = 16000, (550, 1100, 2200, 4800)
# Frames of 60 ms keep the overhead of calling libopus from Python small.
OPUS_BITRATE, OPUS_FRAME_SAMPLES = 6000, 960
MEMORY_SECONDS = (18 * 60, 3 * 3600)
LIVE_CHUNK_SAMPLES, LIVE_PACKET_MS = WIDEBAND_RATE // 50, 200
REPORT_SECONDS, REPORT_FILE_COUNT = 120, 20


@dataclass(frozen=True)
class TimedBaseline:
    """A baseline codec. `encode` codes `audio_seconds` of speech, and `decode` takes its result."""

    label: str
    audio_seconds: float
    encode: Callable[[], Any]
    decode: Callable[[Any], object]


def benchmark_codec2(context: BenchmarkContext) -> Rows:
    samples = read_speech(context.files, context.speech_seconds)
    input_path, bitstream_path, output_path = (
        context.directory / name for name in ("in.raw", "c2.bit", "out.raw")
    )
    scaled = samples * baselines.compute_codec2_gain(samples) * baselines.INT16_FULL_SCALE
    scaled.astype(np.int16).tofile(input_path)
    data = vqspeech.encode(samples, SAMPLE_RATE)
    vqspeech.decode(data)
    for ours, baseline in (
        (
            partial(vqspeech.encode, samples, SAMPLE_RATE),
            partial(run_command, "c2enc", 1200, input_path, bitstream_path),
        ),
        (
            partial(vqspeech.decode, data),
            partial(run_command, "c2dec", 1200, bitstream_path, output_path),
        ),
    ):
        for cores, our_seconds, baseline_seconds in context.time_by_core_count(ours, baseline):
            yield [
                f"`{ours.func.__name__}`, {context.speech_seconds} s at 1200 bit/s",
                cores,
                f"{context.speech_seconds / our_seconds:.0f} × real time",
                f"`{baseline.args[0]} 1200`: {context.speech_seconds / baseline_seconds:.0f} ×",
                f"{baseline_seconds / our_seconds:.2f} × as fast",
            ]


def compare_wideband_speed(
    context: BenchmarkContext, samples: Array, bitrate: int, baseline: TimedBaseline
) -> Rows:
    """Yield a row for encoding and one for decoding `samples` at `bitrate`, on one core."""
    data = vqspeech.encode(samples, WIDEBAND_RATE, bitrate=bitrate)
    for functions in (
        (partial(vqspeech.encode, samples, WIDEBAND_RATE, bitrate=bitrate), baseline.encode),
        (partial(vqspeech.decode, data), partial(baseline.decode, baseline.encode())),
    ):
        with limit_cores(1):
            run_seconds = measure_best_seconds(functions, context.repeats)
        speed, baseline_speed = np.divide(
            [context.speech_seconds, baseline.audio_seconds], run_seconds
        )
        yield [
            f"`{functions[0].func.__name__}` at 16 kHz, {bitrate} bit/s",
            "1",
            f"{speed:.0f} × real time",
            f"{baseline.label}: {baseline_speed:.1f} ×",
            f"{speed / baseline_speed:.2f} × as fast",
        ]


def benchmark_mimi(context: BenchmarkContext) -> Rows:
    import mimi
    import torch

    samples = read_speech(context.wideband_files, context.speech_seconds, WIDEBAND_RATE)
    excerpt = samples[: SHORT_CLIP_SECONDS * WIDEBAND_RATE]
    torch.set_num_threads(1)
    for bitrate in WIDEBAND_BITRATES:
        mimi_bitrate = min(bitrate, max(mimi.STAGE_COUNTS))
        encode = partial(mimi.encode, excerpt, mimi_bitrate)
        baseline = TimedBaseline(f"Mimi {mimi_bitrate}", SHORT_CLIP_SECONDS, encode, mimi.decode)
        yield from compare_wideband_speed(context, samples, bitrate, baseline)


def benchmark_opus(context: BenchmarkContext) -> Rows:
    import opuslib_next

    samples = read_speech(context.wideband_files, context.speech_seconds, WIDEBAND_RATE)
    rows = samples[len(samples) % OPUS_FRAME_SAMPLES :].reshape(-1, OPUS_FRAME_SAMPLES)
    frames = [row.tobytes() for row in rows]
    encoder = opuslib_next.Encoder(WIDEBAND_RATE, 1, "voip")
    encoder.bitrate = OPUS_BITRATE
    decoder = opuslib_next.Decoder(WIDEBAND_RATE, 1)

    def encode() -> list[bytes]:
        return [encoder.encode_float(frame, OPUS_FRAME_SAMPLES) for frame in frames]

    def decode(packets: list[bytes]) -> list[bytes]:
        return [decoder.decode_float(packet, OPUS_FRAME_SAMPLES) for packet in packets]

    baseline = TimedBaseline(f"libopus {OPUS_BITRATE}", context.speech_seconds, encode, decode)
    return compare_wideband_speed(context, samples, DEFAULT_BITRATE, baseline)


def benchmark_live(context: BenchmarkContext) -> Rows:
    samples = read_speech(context.wideband_files, context.speech_seconds, WIDEBAND_RATE)

    def run_live() -> None:
        encoder = vqspeech.Encoder(WIDEBAND_RATE, packet_ms=LIVE_PACKET_MS)
        decoder = vqspeech.Decoder()
        for chunk in samples.reshape(-1, LIVE_CHUNK_SAMPLES):
            for packet in encoder.push(chunk):
                decoder.push(packet)

    with limit_cores(1):
        live_seconds, file_seconds = measure_best_seconds(
            [run_live, lambda: vqspeech.decode(vqspeech.encode(samples, WIDEBAND_RATE))],
            context.repeats,
        )
    yield [
        f"live at 16 kHz, both ways: 20 ms chunks, {LIVE_PACKET_MS} ms packets",
        "1",
        f"{context.speech_seconds / live_seconds:.0f} × real time",
        f"a file: {context.speech_seconds / file_seconds:.0f} ×",
        f"{live_seconds / file_seconds:.2f} × the time",
    ]
    encoder = vqspeech.FrameEncoder(WIDEBAND_RATE)
    chunks = np.array_split(samples, len(samples) // encoder.frame_samples)
    push_ms = [1000 * measure_seconds(partial(encoder.push, chunk)) for chunk in chunks]
    yield [
        f"`FrameEncoder.push` of {DEFAULT_FRAME_MS} ms at 16 kHz",
        "1",
        f"median {np.median(push_ms):.2f} ms",
        "",
        f"at most {max(push_ms):.2f} ms in {len(push_ms)} calls",
    ]


def benchmark_startup(context: BenchmarkContext) -> Rows:
    clip_path = context.write_recording(SHORT_CLIP_SECONDS, WIDEBAND_RATE)
    encoded_path = context.directory / "memo.vqs"
    imports = partial(run_command, sys.executable, "-c", "import numpy, soundfile")
    for name, *paths in (("encode", clip_path, encoded_path), ("decode", encoded_path, clip_path)):
        command = *VQSPEECH, name, *paths, "--force"
        megabytes = measure_command(*command)[1]
        with limit_cores(1):
            # These runs are short, and so vary more than the others.
            ours, baseline = measure_best_seconds(
                [partial(run_command, *command), imports], 2 * context.repeats
            )
        yield [
            f"`vqspeech {name}` of 10 s at 16 kHz, whole process",
            "1",
            f"{ours:.2f} s, {megabytes:.0f} MB",
            f"`import numpy, soundfile`: {baseline:.2f} s",
            f"{ours / baseline:.1f} × the time",
        ]


def benchmark_report(context: BenchmarkContext) -> Rows:
    directory = context.directory / "report"
    directory.mkdir()
    samples = read_speech(context.wideband_files, REPORT_SECONDS, WIDEBAND_RATE)
    for index, part in enumerate(np.array_split(samples, REPORT_FILE_COUNT)):
        soundfile.write(directory / f"{index}.wav", part, WIDEBAND_RATE)
    options = [f"--bitrate={bitrate}" for bitrate in WIDEBAND_BITRATES[:3]]
    options += ["--against=codec2", "--against=opus", f"--html={directory / 'report.html'}"]
    seconds, megabytes = measure_command(*VQSPEECH, "report", directory, *options)
    yield [
        "`vqspeech report` of 2 min: three rates, both peers, HTML",
        str(resolve_thread_count(None)),
        f"{seconds:.0f} s, {megabytes:.0f} MB",
        "",
        "",
    ]


def benchmark_memory(context: BenchmarkContext, rate: int = SAMPLE_RATE) -> Rows:
    peaks: dict[str, list[float]] = {"encode": [], "decode": []}
    encoded_path = context.directory / "long.vqs"
    for seconds in MEMORY_SECONDS:
        audio_path = context.write_recording(seconds, rate)
        for name, paths in (
            ("encode", (audio_path, encoded_path)),
            ("decode", (encoded_path, audio_path)),
        ):
            peaks[name].append(measure_command(*VQSPEECH, name, *paths, "--force", "--quiet")[1])
        audio_path.unlink()
    for name, (short, long) in peaks.items():
        yield [
            f"peak memory of `vqspeech {name}`, 3 h at {rate // 1000} kHz",
            str(resolve_thread_count(None)),
            f"{long:.0f} MB",
            f"18 min: {short:.0f} MB",
            f"{long / short:.2f} ×",
        ]


SECTIONS = {
    "codec": benchmark_codec2,
    "wideband": benchmark_mimi,
    "opus": benchmark_opus,
    "cluster": benchmark_clustering,
    "live": benchmark_live,
    "startup": benchmark_startup,
    "memory": benchmark_memory,
    "wideband-memory": partial(benchmark_memory, rate=WIDEBAND_RATE),
    "report": benchmark_report,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--wideband", type=Path, help="16 kHz recordings; default: SPEECH")
    parser.add_argument(
        "--sections",
        nargs="+",
        choices=[*SECTIONS, "scaling"],
        default=list(SECTIONS),
        help="default: all but scaling, which times every function and command at three sizes",
    )
    parser.add_argument(
        "--jobs", nargs="+", choices=scaling.JOBS, help="the scaling jobs to run", metavar="JOB"
    )
    # On a shared host, the minimum of many short runs varies less than that of a few long ones.
    parser.add_argument("--seconds", type=int, default=60, help="the speech duration of each run")
    parser.add_argument("--repeats", type=int, default=10, help="the minimum time is reported")
    options = parser.parse_args()
    files = find_audio(options.speech).files
    with tempfile.TemporaryDirectory() as directory:
        cores = sorted({resolve_thread_count(None), 1}, reverse=True)
        context = BenchmarkContext(
            files,
            find_audio(options.wideband or options.speech).files,
            Path(directory),
            options.seconds,
            options.repeats,
            cores,
        )
        if sections := [SECTIONS[name] for name in options.sections if name in SECTIONS]:
            rows = (row for section in sections for row in section(context))
            print_table("Side by side", ["work", "cores", "vqspeech", "baseline", "result"], rows)
        if "scaling" in options.sections:
            scaling.print_scaling(files, Path(directory), options.jobs or scaling.JOBS)


if __name__ == "__main__":
    main()
