"""Measure delay, packet overhead, and quality under loss against Codec 2 and Opus.

    python benchmarks/packets.py SPEECH

SPEECH has the layout described in quality.py. For each clip, every codec gets the same sequence of
packet losses. Codec 2 and Opus packets have a two-byte sequence number and no checksum.
"""

import argparse
from collections.abc import Iterator, Sequence
from itertools import compress, pairwise, repeat
from pathlib import Path

import numpy as np
from links import (
    Codec2Link,
    FileLink,
    LiveLink,
    LossModel,
    MessageLink,
    OpusLink,
    UnconcealedLink,
    format_bitrate,
    format_scores,
    match_length,
    score_link,
)
from scoring import SAMPLE_RATE, format_paired_difference, print_table, read_clips

import vqspeech
from vqspeech.arrays import Array, Float32
from vqspeech.audio import read_audio, resample
from vqspeech.evaluation import baselines
from vqspeech.evaluation.perceptual_metrics import compute_stoi_and_estoi

SECTIONS = ("delay", "cost", "parity", "loss")
LIVE_PACKET_MS = 200
LIVE_INPUT_FORMATS = ((8000, 1), (16000, 1), (44100, 1), (48000, 2))
PACKET_SIZES = (200, 50)
LOSSES = (LossModel(0), LossModel(0.05), LossModel(0.2), LossModel(0.2, mean_burst_length=3))
# With parity, an incomplete message is rare, so estimating its probability takes many trials.
PARITY_TRIALS, NO_PARITY_TRIALS = 40, 2


def compute_delay_row(
    clean: Float32, rate: int, channels: int, codebook: str | None
) -> list[object]:
    """Push 1 ms at a time, and measure how far the packets and the output lag behind the input."""
    speech = np.stack([resample(clean, SAMPLE_RATE, rate)] * channels, axis=1)
    encoder = vqspeech.Encoder(rate, packet_ms=LIVE_PACKET_MS, codebook=codebook)
    decoder = vqspeech.Decoder(codebook=codebook)
    sent_ms = output_ms = look_ahead = decoder_delay = delay = 0.0
    for ms in range(1, 1000 * len(speech) // rate):
        for packet in encoder.push(speech[(ms - 1) * rate // 1000 : ms * rate // 1000]):
            delay = max(delay, ms - output_ms)
            sent_ms += 1000 * encoder.packet_seconds
            output_ms += 1000 * len(decoder.push(packet)) / decoder.sample_rate
            look_ahead, decoder_delay = (
                max(look_ahead, ms - sent_ms),
                max(decoder_delay, sent_ms - output_ms),
            )
    input_format = f"{rate} Hz {'mono' if channels == 1 else 'stereo'}"
    return [input_format, *(round(ms) for ms in (look_ahead, decoder_delay, delay))]


def generate_overhead_rows(paths: Sequence[str], codebook: str | None) -> Iterator[list[object]]:
    file_scores = score_link(paths, FileLink(600, codebook), LOSSES[:1])[0]
    yield ["file", format_bitrate(file_scores), f"{file_scores[2].mean():.3f}", ""]
    for size in PACKET_SIZES:
        scores = score_link(paths, MessageLink(600, size, codebook), LOSSES[:1])[0]
        change = format_paired_difference(scores[2] - file_scores[2], np.ones(len(paths)), 3)
        yield [f"{size}-byte packets", format_bitrate(scores), f"{scores[2].mean():.3f}", change]


def score_minute(minute: Float32, link: MessageLink, draws: Array) -> Array:
    """Return an array of shape [losses, 2]: mean ESTOI, and the fraction of complete messages."""
    packets = link.encode(minute)

    def compute_estoi(arrived: Array) -> float:
        decoded = match_length(minute, link.decode(packets, arrived, minute))
        return compute_stoi_and_estoi(minute, decoded, SAMPLE_RATE)[1]

    def run_trial(arrived: Array) -> tuple[float, bool]:
        is_complete = vqspeech.missing_spans(
            compress(packets, arrived), codebook=link.codebook
        ).complete
        return lossless_estoi if is_complete else compute_estoi(arrived), is_complete

    lossless_estoi = compute_estoi(np.ones(len(packets), bool))
    draws = draws[: PARITY_TRIALS if link.loss else NO_PARITY_TRIALS, : len(packets)]
    return np.mean(
        [[run_trial(loss.sample_arrivals(each)) for each in draws] for loss in LOSSES], axis=1
    )


def generate_parity_rows(paths: Sequence[str], codebook: str | None) -> Iterator[list[object]]:
    speech = np.concatenate([read_audio(path, SAMPLE_RATE)[0] for path in paths])
    minutes = [
        speech[start:end] for start, end in pairwise(range(0, len(speech), 60 * SAMPLE_RATE))
    ]
    draws = np.random.default_rng(0).random((len(minutes), PARITY_TRIALS, 100))
    for loss in (0, 0.2) if minutes else ():
        link = MessageLink(1200, 200, codebook, loss)
        scores = [score_minute(*each) for each in zip(minutes, repeat(link), draws)]
        yield [
            loss,
            *(
                f"{estoi:.3f} / {complete_fraction:.0%}"
                for estoi, complete_fraction in np.mean(scores, axis=0)
            ),
        ]


def generate_loss_rows(paths: Sequence[str], codebook: str | None) -> Iterator[list[object]]:
    for size, label, link in (
        (50, "vqspeech 1200, no concealment", UnconcealedLink(1200, 50, codebook)),
        (50, "vqspeech 1200", LiveLink(1200, 50, codebook)),
        (50, "vqspeech 1200, live with `loss=0.2`", LiveLink(1200, 50, codebook, 0.2)),
        (50, "Codec 2 1200", Codec2Link(baselines.CODEC2_MODES["1200"], 50)),
        (50, "vqspeech 600", LiveLink(600, 50, codebook)),
        (50, "Codec 2 700C", Codec2Link(baselines.CODEC2_MODES["700C"], 50)),
        (200, "vqspeech 1200", MessageLink(1200, 200, codebook)),
        (200, "vqspeech 1200, parity with `loss=0.2`", MessageLink(1200, 200, codebook, 0.2)),
        (200, "Codec 2 1200", Codec2Link(baselines.CODEC2_MODES["1200"], 200)),
        # The minimum bit rate, and the lowest multiple of 1000 at which libopus 1.3 sends FEC.
        ("60 ms", "Opus 6000", OpusLink(6000)),
        ("60 ms", "Opus 17000", OpusLink(17000)),
    ):
        by_loss = score_link(paths, link, LOSSES)
        yield [size, label, format_bitrate(by_loss[0]), *map(format_scores, by_loss)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--split", default="dev", help="the subdirectory of SPEECH to score")
    parser.add_argument("--codebook", help="default: the bundled codebook")
    parser.add_argument("--clips", type=int, help="number of evenly spaced clips to score")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    options = parser.parse_args()
    paths = [clip["path"] for clip in read_clips(options.speech / options.split, options.clips)]
    clean = read_audio(paths[0], SAMPLE_RATE)[0]

    tables = {
        "delay": (
            f"Delay in ms with {LIVE_PACKET_MS} ms packets, excluding computation and transmission",
            ["input", "encoder's look-ahead", "decoder's delay", "end to end"],
            (
                compute_delay_row(clean, *input_format, options.codebook)
                for input_format in LIVE_INPUT_FORMATS
            ),
        ),
        "cost": (
            f"Packets against a file at 600 bit/s, on {len(paths)} clips",
            ["carrier", "bit/s", "ESTOI", "difference (95% interval)"],
            generate_overhead_rows(paths, options.codebook),
        ),
        "parity": (
            "ESTOI / fraction complete, for 1-minute messages at 1200 bit/s in 200-byte packets",
            ["`loss`", *map(str, LOSSES)],
            generate_parity_rows(paths, options.codebook),
        ),
        "loss": (
            "ESTOI / PESQ-NB under packet loss",
            ["packet bytes", "codec", "bit/s sent", *map(str, LOSSES)],
            generate_loss_rows(paths, options.codebook),
        ),
    }
    for section in options.sections:
        print_table(*tables[section])


if __name__ == "__main__":
    main()
