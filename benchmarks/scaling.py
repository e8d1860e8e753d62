"""Run time and peak memory of each function and command on small, typical and large inputs.

`adaptation.py --timing` times the default `train`.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from scoring import print_table
from timing import VQSPEECH, measure_call, measure_command, read_speech

import vqspeech
from vqspeech import mce, study
from vqspeech.arrays import Array, Float32
from vqspeech.audio import resample
from vqspeech.mce.distortion_names import DISTORTION_NAMES
from vqspeech.utils.fork_safety import cached_property

SAMPLE_RATE, SHORT_FILE_SECONDS = 16000, 3
LIVE_CHUNK_SAMPLES = SAMPLE_RATE // 50

Call = Callable[[], object]
Command = list[object]


@dataclass(frozen=True)
class BenchmarkInput:
    """`seconds` of speech from `files`, converted on demand to the format that a job needs."""

    files: Sequence[Path]
    directory: Path
    seconds: int

    @cached_property
    def samples(self) -> Float32:
        return read_speech(self.files, self.seconds, SAMPLE_RATE)

    @cached_property
    def stereo(self) -> Array:
        upsampled = resample(self.samples, SAMPLE_RATE, 48000)
        return np.column_stack([upsampled, 0.8 * upsampled])

    @cached_property
    def features(self) -> vqspeech.Features:
        return vqspeech.features(self.samples, SAMPLE_RATE)

    def write_audio(self, samples: Array, rate: int, name: str) -> Path:
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples, rate)
        return path

    @cached_property
    def wav_path(self) -> Path:
        return self.write_audio(self.samples, SAMPLE_RATE, "speech.wav")

    @cached_property
    def short_files_directory(self) -> Path:
        for index, part in enumerate(
            np.array_split(self.samples, self.seconds // SHORT_FILE_SECONDS)
        ):
            self.write_audio(part, SAMPLE_RATE, f"short/{index}.wav")
        return self.directory / "short"

    @cached_property
    def vqs_path(self) -> Path:
        path = self.directory / "speech.vqs"
        path.write_bytes(vqspeech.encode(self.samples, SAMPLE_RATE))
        return path

    @cached_property
    def decoded_path(self) -> Path:
        return self.write_audio(*vqspeech.decode(self.vqs_path.read_bytes()), "decoded.wav")

    @cached_property
    def speaker_codebooks(self) -> list[Path]:
        paths = [self.directory / f"{index}.vqb" for index in range(10)]
        for index, path in enumerate(paths):
            vqspeech.train(self.files[8 * index : 8 * index + 8], config="speaker").save(path)
        return paths

    def build_command(self, command: str, source: Path, target: str) -> Command:
        return [command, source, self.directory / target, "--force"]


def run_live_round_trip(samples: Float32) -> None:
    encoder, decoder = vqspeech.Encoder(SAMPLE_RATE, packet_ms=200), vqspeech.Decoder()
    for start in range(0, len(samples), LIVE_CHUNK_SAMPLES):
        for packet in encoder.push(samples[start : start + LIVE_CHUNK_SAMPLES]):
            decoder.push(packet)


def run_frame_round_trip(samples: Float32) -> None:
    options = {"bitrate": 1000, "frame_ms": 40, "codebook": "realtime-1", "variable_size": True}
    encoder = vqspeech.FrameEncoder(SAMPLE_RATE, **options)
    receiver = vqspeech.FrameReceiver(vqspeech.FrameDecoder(SAMPLE_RATE, **options))
    for sequence, chunk in enumerate(samples.reshape(-1, encoder.frame_samples)):
        receiver.push(encoder.encode_frame(chunk), sequence)
        receiver.read(len(chunk))


def prepare_maximum_entropy(outcome_count: int) -> Call:
    features = np.random.default_rng(0).standard_normal((outcome_count, 8))
    return partial(mce.maximum_entropy, features, features[: outcome_count // 2].mean(axis=0))


def prepare_toeplitz_covariance(size: int) -> Call:
    draws = np.random.default_rng(0).standard_normal((size, 4 * size))
    return partial(mce.toeplitz_covariance, np.cov(draws + 0.7 * np.roll(draws, 1, axis=0)))


def prepare_clustering(source: BenchmarkInput, distortion: str) -> Call:
    frames = source.features.normalized_autocorrelations[source.features.active]
    return partial(vqspeech.cluster, frames, 256, distortion=distortion)


CLIP_SECONDS, CORPUS_SECONDS = (6, 60, 600), (30, 300, 3000)
# Each job has input sizes, in seconds unless its name gives a unit, and a workload factory.
JOBS: dict[str, tuple[Sequence[int], Callable[[BenchmarkInput], Call | Command]]] = {
    "encode": (CLIP_SECONDS, lambda x: partial(vqspeech.encode, x.samples, SAMPLE_RATE)),
    "encode-48k-stereo": (CLIP_SECONDS, lambda x: partial(vqspeech.encode, x.stereo, 48000)),
    "encode-max-bytes": (
        CLIP_SECONDS,
        lambda x: partial(vqspeech.encode, x.samples, SAMPLE_RATE, max_bytes=50 * x.seconds),
    ),
    "decode": (CLIP_SECONDS, lambda x: partial(vqspeech.decode, x.vqs_path.read_bytes())),
    "encode_packets": (
        CLIP_SECONDS,
        lambda x: partial(vqspeech.encode_packets, x.samples, SAMPLE_RATE),
    ),
    "decode_packets": (
        CLIP_SECONDS,
        lambda x: partial(vqspeech.decode_packets, vqspeech.encode_packets(x.samples, SAMPLE_RATE)),
    ),
    "live-both-ways": (CLIP_SECONDS, lambda x: partial(run_live_round_trip, x.samples)),
    "frames-both-ways": (CLIP_SECONDS, lambda x: partial(run_frame_round_trip, x.samples)),
    "trim": (CLIP_SECONDS, lambda x: partial(vqspeech.trim, x.vqs_path.read_bytes(), start=1)),
    "join": (CLIP_SECONDS, lambda x: partial(vqspeech.join, 2 * [x.vqs_path.read_bytes()])),
    "describe": (CLIP_SECONDS, lambda x: partial(vqspeech.describe, x.vqs_path.read_bytes())),
    "features": (CLIP_SECONDS, lambda x: partial(vqspeech.features, x.samples, SAMPLE_RATE)),
    "synthesize": (CLIP_SECONDS, lambda x: partial(vqspeech.synthesize, x.features)),
    "tokenize": (CLIP_SECONDS, lambda x: partial(vqspeech.tokenize, x.samples, SAMPLE_RATE)),
    "tokenize-depth-4": (
        CLIP_SECONDS,
        lambda x: partial(vqspeech.tokenize, x.samples, SAMPLE_RATE, depth=4),
    ),
    "tokenize-tokens-1": (
        CLIP_SECONDS,
        lambda x: partial(vqspeech.tokenize, x.samples, SAMPLE_RATE, codebook="tokens-1"),
    ),
    "detokenize": (
        CLIP_SECONDS,
        lambda x: partial(vqspeech.detokenize, vqspeech.tokenize(x.samples, SAMPLE_RATE)),
    ),
    "stretch": (CLIP_SECONDS, lambda x: partial(study.stretch, x.features, 1.5)),
    "with_lpc": (CLIP_SECONDS, lambda x: partial(study.with_lpc, x.features, x.features.lpc)),
    **{
        function_name: (
            CLIP_SECONDS,
            lambda x, function_name=function_name: partial(
                getattr(study, function_name), x.features
            ),
        )
        for function_name in ("lsf", "cepstra", "formants", "residual", "mfcc")
    },
    **{
        f"cluster-{name}": (CLIP_SECONDS, lambda x, name=name: prepare_clustering(x, name))
        for name in DISTORTION_NAMES
    },
    "train-classic-array": (
        CORPUS_SECONDS,
        lambda x: partial(vqspeech.train, x.samples, SAMPLE_RATE, config="classic"),
    ),
    "classify": (
        CLIP_SECONDS,
        lambda x: partial(vqspeech.classify, x.short_files_directory, x.speaker_codebooks),
    ),
    "report": (CLIP_SECONDS, lambda x: partial(vqspeech.report, x.short_files_directory)),
    "compare": (CLIP_SECONDS, lambda x: partial(vqspeech.compare, x.wav_path, x.decoded_path)),
    "train-classic": (
        CORPUS_SECONDS,
        lambda x: partial(vqspeech.train, x.short_files_directory, config="classic"),
    ),
    "maximum_entropy-outcomes": (
        (100, 10_000, 100_000),
        lambda x: prepare_maximum_entropy(x.seconds),
    ),
    "toeplitz_covariance-rows": ((4, 10, 100), lambda x: prepare_toeplitz_covariance(x.seconds)),
    "command-encode": (CLIP_SECONDS, lambda x: x.build_command("encode", x.wav_path, "out.vqs")),
    "command-encode-48k-stereo": (
        CLIP_SECONDS,
        lambda x: x.build_command("encode", x.write_audio(x.stereo, 48000, "wide.wav"), "out.vqs"),
    ),
    "command-encode-short-files": (
        CLIP_SECONDS,
        lambda x: x.build_command("encode", x.short_files_directory, "coded"),
    ),
    "command-decode": (CLIP_SECONDS, lambda x: x.build_command("decode", x.vqs_path, "out.wav")),
    "command-info": (CLIP_SECONDS, lambda x: ["info", x.vqs_path]),
    "command-verify": (CLIP_SECONDS, lambda x: ["verify", x.vqs_path]),
    "command-trim": (
        CLIP_SECONDS,
        lambda x: [*x.build_command("trim", x.vqs_path, "out.vqs"), "--start=1"],
    ),
    "command-join": (
        CLIP_SECONDS,
        lambda x: ["join", x.vqs_path, x.vqs_path, "-o", x.directory / "out.vqs"],
    ),
    "command-frames-encode": (
        CLIP_SECONDS,
        lambda x: ["frames", *x.build_command("encode", x.wav_path, "out.bin")],
    ),
    "command-tokenize-short-files": (
        CLIP_SECONDS,
        lambda x: x.build_command("tokenize", x.short_files_directory, "tokens"),
    ),
    "command-compare": (CLIP_SECONDS, lambda x: ["compare", x.wav_path, x.decoded_path]),
    "command-classify": (
        CLIP_SECONDS,
        lambda x: [
            "classify",
            x.short_files_directory,
            *(f"--codebook={path}" for path in x.speaker_codebooks),
        ],
    ),
    "command-report-html": (
        CLIP_SECONDS,
        lambda x: [
            "report",
            x.short_files_directory,
            "--html",
            x.directory / "report.html",
            "--force",
        ],
    ),
}


def measure_job(files: Sequence[Path], directory: Path, job: str) -> Iterator[str]:
    sizes, prepare_workload = JOBS[job]
    # The smallest size runs twice, because the first run includes imports and compilation.
    for run_index, size in enumerate([sizes[0], *sizes]):
        directory.mkdir()
        workload = prepare_workload(BenchmarkInput(files, directory, size))
        seconds, megabytes = (
            measure_call(workload) if callable(workload) else measure_command(*VQSPEECH, *workload)
        )
        shutil.rmtree(directory)
        if run_index:
            yield f"{seconds:.3g} s, {megabytes:.0f} MB"


def print_scaling(files: Sequence[Path], directory: Path, jobs: Iterable[str]) -> None:
    print_table(
        "Time and peak memory: the increase for a call, or the process total for a command",
        ["job", "sizes", "small", "typical", "large"],
        (
            [
                job,
                ", ".join(map(str, JOBS[job][0])),
                *measure_job(files, directory / "scaling", job),
            ]
            for job in jobs
        ),
    )
