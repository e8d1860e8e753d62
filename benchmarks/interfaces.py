"""Compare the delay and the quality of each interface at one bit rate, and print a Markdown table.

    python benchmarks/interfaces.py SPEECH/wideband

The delay is the longest that a sample waits from input to output, without computing and the link.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pesq
from scoring import print_table, read_clips

import vqspeech
from vqspeech.arrays import Float32
from vqspeech.evaluation.perceptual_metrics import compute_stoi_and_estoi

RATE, BITRATE, CHUNK_SAMPLES = 16000, 1200, 80

# Encodes and decodes chunks lazily, and appends each size in bytes that it sends to a list.
RoundTrip = Callable[[Iterator[Float32], list[int]], Iterator[Float32]]


def run_file(chunks: Iterator[Float32], sizes: list[int]) -> Iterator[Float32]:
    data = vqspeech.encode(np.concatenate(list(chunks)), RATE, bitrate=BITRATE, threads=1)
    sizes.append(len(data))
    yield vqspeech.decode(data, threads=1)[0]


def run_message(chunks: Iterator[Float32], sizes: list[int]) -> Iterator[Float32]:
    packets = vqspeech.encode_packets(
        np.concatenate(list(chunks)), RATE, bitrate=BITRATE, threads=1
    )
    sizes += map(len, packets)
    yield vqspeech.decode_packets(packets, threads=1)[0]


def run_stream(chunks: Iterator[Float32], sizes: list[int]) -> Iterator[Float32]:
    def generate_data() -> Iterator[bytes]:
        for data in vqspeech.encode_stream(
            chunks, RATE, bitrate=BITRATE, segment_ms=500, threads=1
        ):
            sizes.append(len(data))
            yield data

    yield from vqspeech.decode_stream(generate_data(), threads=1)


def run_packets(chunks: Iterator[Float32], sizes: list[int]) -> Iterator[Float32]:
    encoder = vqspeech.Encoder(RATE, bitrate=BITRATE, packet_ms=200)
    decoder = vqspeech.Decoder(reorder=0)
    for packet in generate_payloads(encoder, chunks, sizes):
        yield decoder.push(packet)


def run_frames(chunks: Iterator[Float32], sizes: list[int], **options: object) -> Iterator[Float32]:
    decoder = vqspeech.FrameDecoder(RATE, BITRATE, **options)
    for frame in generate_payloads(vqspeech.FrameEncoder(RATE, BITRATE, **options), chunks, sizes):
        yield decoder.push(frame)
    yield decoder.flush()


def generate_payloads(
    encoder: vqspeech.Encoder | vqspeech.FrameEncoder, chunks: Iterator[Float32], sizes: list[int]
) -> Iterator[bytes]:
    while True:
        chunk = next(chunks, None)
        payloads = encoder.flush() if chunk is None else encoder.push(chunk)
        sizes += map(len, payloads)
        yield from payloads
        if chunk is None:
            return


def measure_clip(speech: Float32, round_trip: RoundTrip) -> tuple[float, ...]:
    """Return the delay in ms, the bytes sent, the ESTOI and the PESQ-WB."""
    input_count = output_count = delay_samples = 0

    def generate_chunks() -> Iterator[Float32]:
        nonlocal input_count
        while input_count < len(speech):
            input_count += CHUNK_SAMPLES
            yield speech[input_count - CHUNK_SAMPLES : input_count]

    sizes, outputs = [], []
    for output in round_trip(generate_chunks(), sizes):
        delay_samples = max(delay_samples, input_count - output_count)
        output_count += len(output)
        outputs.append(output)
    decoded = np.concatenate(outputs)[: len(speech)]
    estoi = compute_stoi_and_estoi(speech, decoded, RATE)[1]
    return 1000 * delay_samples / RATE, sum(sizes), estoi, pesq.pesq(RATE, speech, decoded, "wb")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--clips", type=int, default=24, help="number of evenly spaced clips")
    parser.add_argument("--frame-codebook", default="realtime-1")
    options = parser.parse_args()
    paths = [clip["path"] for clip in read_clips(options.speech, options.clips)]
    clips = [vqspeech.read_audio(path, RATE)[0] for path in paths]
    seconds = sum(map(len, clips)) / RATE

    frames = partial(run_frames, codebook=options.frame_codebook)
    interfaces = {
        "file": run_file,
        "message in 200-byte packets": run_message,
        "stream in 500 ms segments": run_stream,
        "live 200 ms packets": run_packets,
        "80 ms frames of constant size": partial(frames, frame_ms=80),
        "40 ms frames of variable size": partial(frames, frame_ms=40, variable_size=True),
    }

    def generate_rows() -> Iterator[list[object]]:
        for name, round_trip in interfaces.items():
            delays, sizes, estoi, scores = np.transpose(
                [measure_clip(x, round_trip) for x in clips]
            )
            delay = "the clip" if round_trip in (run_file, run_message) else f"{delays.max():.0f}"
            bitrate = f"{8 * sizes.sum() / seconds:.0f}"
            yield [name, delay, bitrate, f"{estoi.mean():.3f}", f"{scores.mean():.2f}"]

    headers = ["interface", "delay, ms", "bit/s", "ESTOI", "PESQ-WB"]
    print_table(f"{len(clips)} clips at {BITRATE} bit/s", headers, generate_rows())


if __name__ == "__main__":
    main()
