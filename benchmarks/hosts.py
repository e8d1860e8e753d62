"""Compare the C library and WebAssembly in Node with Python, in speed, memory and quality.

    make native web
    python benchmarks/hosts.py SPEECH

SPEECH is a directory of recordings at 16 kHz or more. Run this on an idle machine.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import soundfile
from pystoi import stoi
from scoring import print_table
from timing import (
    VQSPEECH,
    limit_cores,
    measure_best_seconds,
    measure_command,
    read_speech,
    run_command,
)

import vqspeech
from vqspeech.arrays import Float32
from vqspeech.audio import find_audio

BUILD_DIRECTORY = Path(__file__).resolve().parents[1] / "build"
NATIVE_DIRECTORY, WEB_DIRECTORY = BUILD_DIRECTORY / "native", BUILD_DIRECTORY / "web"
# The model, sample rate and bit rate of each row.
SETTINGS = (("wideband-2", 16000, 1100), ("wideband-2", 16000, 4800), ("narrowband-2", 8000, 1200))
LONG_FILE_SECONDS = 3 * 3600
# Prints the best times of encoding and of decoding, and writes the encoded file.
NODE_PROGRAM = """
import { readFileSync, writeFileSync } from "node:fs";
import { decode, encode } from "./vqspeech.js";

const [inputPath, outputPath, rate, bitrate, repeats] = JSON.parse(process.argv[1]);
const samples = new Float32Array(new Uint8Array(readFileSync(inputPath)).buffer);
async function measureBestSeconds(run) {
  let best = Infinity;
  for (let count = 0; count < repeats; count++) {
    const start = performance.now();
    await run();
    best = Math.min(best, (performance.now() - start) / 1000);
  }
  return best;
}
let file;
const encodeFile = async () => (file = await encode(samples, rate, { bitrate }));
console.log(await measureBestSeconds(encodeFile));
console.log(await measureBestSeconds(() => decode(file)));
writeFileSync(outputPath, file);
"""


def measure_hosts(
    samples: Float32, model: str, rate: int, bitrate: int, directory: Path, repeats: int
) -> Iterator[tuple[str, float, float, bytes]]:
    """Yield each host's name, its seconds of encoding and of decoding, and its file."""
    wav_path, raw_path, file_path = (directory / f"speech.{x}" for x in ("wav", "raw", "vqs"))
    soundfile.write(wav_path, samples, rate, "FLOAT")
    samples.tofile(raw_path)

    encode = partial(vqspeech.encode, samples, rate, bitrate=bitrate, threads=1)
    data = encode()
    seconds = measure_best_seconds([encode, partial(vqspeech.decode, data, threads=1)], repeats)
    yield "Python", seconds[0], seconds[1], data

    model_path = NATIVE_DIRECTORY / f"{model}.vqm"
    commands = (
        (NATIVE_DIRECTORY / "vqs_encode", model_path, wav_path, file_path, bitrate),
        (NATIVE_DIRECTORY / "vqs_decode", model_path, file_path, directory / "decoded.wav"),
    )
    seconds = measure_best_seconds([partial(run_command, *each) for each in commands], repeats)
    yield "C, whole process", seconds[0], seconds[1], file_path.read_bytes()

    arguments = json.dumps([str(raw_path), str(file_path), rate, bitrate, repeats])
    command = ["node", "--input-type=module", "-e", NODE_PROGRAM, arguments]
    seconds = list(map(float, subprocess.check_output(command, cwd=WEB_DIRECTORY).split()))
    yield "Node", seconds[0], seconds[1], file_path.read_bytes()


def generate_speed_rows(
    files: Sequence[Path], duration: float, directory: Path, repeats: int
) -> Iterator[list[object]]:
    for model, rate, bitrate in SETTINGS:
        samples = read_speech(files, duration, rate)
        for host, *seconds, data in measure_hosts(
            samples, model, rate, bitrate, directory, repeats
        ):
            estoi = stoi(samples, vqspeech.decode(data)[0], rate, extended=True)
            yield [model, bitrate, host, *(round(duration / x) for x in seconds), f"{estoi:.4f}"]


def generate_long_file_rows(files: Sequence[Path], directory: Path) -> Iterator[list[object]]:
    model, rate, bitrate = SETTINGS[0]
    path, minute = directory / "long.vqs", read_speech(files, 60, rate)
    chunks = [minute] * (LONG_FILE_SECONDS // 60)
    path.write_bytes(b"".join(vqspeech.encode_stream(chunks, rate, bitrate=bitrate)))
    output_path = directory / "long.wav"
    commands = {
        "vqspeech decode": (*VQSPEECH, "decode", path, output_path, "--threads", 1, "--force"),
        "vqs_decode": (
            NATIVE_DIRECTORY / "vqs_decode",
            NATIVE_DIRECTORY / f"{model}.vqm",
            path,
            output_path,
        ),
    }
    for name, command in commands.items():
        with limit_cores(1):
            seconds, megabytes = measure_command(*command)
        yield [f"`{name}`", round(LONG_FILE_SECONDS / seconds), round(megabytes)]


def generate_download_rows() -> Iterator[list[object]]:
    code_bytes = sum(
        x.stat().st_size for x in WEB_DIRECTORY.iterdir() if x.suffix in (".js", ".wasm")
    )
    for path in sorted(WEB_DIRECTORY.glob("*.vqm")):
        sizes = code_bytes, path.stat().st_size, code_bytes + path.stat().st_size
        yield [path.stem, *(f"{size / 1e6:.2f}" for size in sizes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("speech", type=Path)
    parser.add_argument("--seconds", type=float, default=300, help="the duration of speech to code")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--skip-long-file", action="store_true", help="omit the 3 h file")
    arguments = parser.parse_args()
    if not (NATIVE_DIRECTORY.exists() and WEB_DIRECTORY.exists()):
        parser.error("run `make native web` first")
    files = find_audio(arguments.speech).files
    with tempfile.TemporaryDirectory() as name:
        with limit_cores(1):
            print_table(
                f"{arguments.seconds:g} s of speech on one core, in multiples of real time",
                ["model", "bit/s", "host", "encode", "decode", "ESTOI"],
                generate_speed_rows(files, arguments.seconds, Path(name), arguments.repeats),
            )
        if not arguments.skip_long_file:
            print_table(
                "Decoding a 3 h file on one core",
                ["command", "× real time", "peak memory, MB"],
                generate_long_file_rows(files, Path(name)),
            )
    print_table(
        "Download in MB, uncompressed",
        ["model", "code", "model file", "total"],
        generate_download_rows(),
    )


if __name__ == "__main__":
    main()
