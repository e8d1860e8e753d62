"""Measure bare frames: delay and speed, and quality with lost frames and with bit errors.

    python benchmarks/frames.py SPEECH
    python benchmarks/frames.py SPEECH --sections wideband --clips 24

SPEECH has the layout described in quality.py, and the 16 kHz clips of wideband.py. Codec 2 loses
80 ms at a time, which is replaced by silence.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
from judges import WIDEBAND_RATE, compute_wideband_score
from links import Codec2Link, FrameLink, Link, LossModel, match_length, score_received_audio
from scoring import (
    SAMPLE_RATE,
    WAV2VEC2,
    Clip,
    Scores,
    measure_word_errors,
    print_table,
    read_clips,
    run_in_processes,
)
from timing import measure_best_seconds

import vqspeech
from vqspeech.arrays import Float32
from vqspeech.audio import read_audio, resample
from vqspeech.evaluation import baselines

SAMPLE_RATES = (8000, 16000, 48000)
TIMING_CLIP_COUNT, TIMING_REPEATS = 2, 50
SECTIONS = ("timing", "wideband", "codec2", "bit-errors")
LOSS = LossModel(0.1)
WIDEBAND_LOSSES = (LossModel(0.02), LOSS, LossModel(0.1, 3))
BIT_ERROR_BITRATE, BIT_ERROR_RATES = 1600, (0.0, 0.01, 0.03)
CODEC2_1600 = baselines.Codec2Mode("1600", frame_samples=320, frame_bits=64, delay=160)
METRICS = {
    "estoi": ("ESTOI", 3),
    "pesq": ("PESQ-NB", 2),
    "words": ("word error %", 1),
    "lossy": (f"ESTOI, {LOSS}", 3),
}
# The Codec 2 mode that serves as the baseline for each (bit rate, frame duration in ms).
BASELINE_MODES = {(1600, 80): "3200", (700, 80): "1200", (1600, 40): "3200", (1000, 40): "1200"}


class Setting(NamedTuple):
    """The arguments of both ends of a link. A `frame_ms` of 0 selects a file."""

    codebook: str
    bitrate: int
    frame_ms: int
    variable_size: bool = False
    bit_error_rate: float = 0.0

    def __str__(self) -> str:
        size = "variable" if self.variable_size else "constant"
        kind = f"{self.frame_ms} ms, {size} size" if self.frame_ms else "a file"
        return f"`{self.codebook}`, {kind}, {self.bitrate} bit/s"


def list_wideband_settings(codebook: str) -> list[Setting]:
    return [Setting(codebook, 1000, 40, variable_size=True), Setting(codebook, 1200, 80)]


def encode_frames(samples: Float32, rate: int, setting: Setting) -> list[bytes]:
    encoder = vqspeech.FrameEncoder(rate, **setting._asdict())
    return encoder.push(samples) + encoder.flush()


def decode_frames(frames: Sequence[bytes | None], rate: int, setting: Setting) -> Float32:
    decoder = vqspeech.FrameDecoder(rate, **setting._asdict())
    return np.concatenate([*map(decoder.push, frames), decoder.flush()])


def measure_delay_ms(speech: Float32, rate: int, setting: Setting) -> int:
    """Push 1 ms at a time, and return the maximum lag of the output behind the input, in ms."""
    speech = resample(speech[:WIDEBAND_RATE], WIDEBAND_RATE, rate)
    encoder = vqspeech.FrameEncoder(rate, **setting._asdict())
    decoder = vqspeech.FrameDecoder(rate, **setting._asdict())
    output_ms = delay = 0.0
    for ms in range(1, 1000 * len(speech) // rate):
        for frame in encoder.push(speech[(ms - 1) * rate // 1000 : ms * rate // 1000]):
            delay = max(delay, ms - output_ms)
            output_ms += 1000 * len(decoder.push(frame)) / rate
    return round(delay)


def measure_speeds(speech: Float32, setting: Setting) -> list[int]:
    """Return the best speeds of `encode_frame` and `decode_frame`, as multiples of real time."""
    encoder = vqspeech.FrameEncoder(WIDEBAND_RATE, **setting._asdict())
    decoder = vqspeech.FrameDecoder(WIDEBAND_RATE, **setting._asdict())
    chunks = speech[len(speech) % encoder.frame_samples :].reshape(-1, encoder.frame_samples)
    frames = list(map(encoder.encode_frame, chunks))
    calls = [
        lambda: list(map(encoder.encode_frame, chunks)),
        lambda: list(map(decoder.decode_frame, frames)),
    ]
    run_seconds = measure_best_seconds(calls, TIMING_REPEATS)
    return [round(chunks.size / WIDEBAND_RATE / seconds) for seconds in run_seconds]


def generate_timing_rows(clips: Sequence[Clip], settings: Sequence[Setting]) -> Iterator[list]:
    speech = np.concatenate([read_audio(clip["path"], WIDEBAND_RATE)[0] for clip in clips])
    for setting in settings:
        delays = [measure_delay_ms(speech, rate, setting) for rate in SAMPLE_RATES]
        yield [setting, *delays, *measure_speeds(speech, setting)]


def score_wideband_clip(clip: Clip, seed: int, setting: Setting) -> list[float]:
    """Return the bits, the seconds, and the PESQ and ESTOI with no loss and with each loss."""
    clean = read_audio(clip["path"], WIDEBAND_RATE)[0]
    if setting.frame_ms:
        frames = encode_frames(clean, WIDEBAND_RATE, setting)
        draws, outputs = np.random.default_rng(seed).random(len(frames)), []
        for loss in LossModel(0), *WIDEBAND_LOSSES:
            arrivals = zip(frames, loss.sample_arrivals(draws), strict=True)
            received = [frame if has_arrived else None for frame, has_arrived in arrivals]
            outputs.append(decode_frames(received, WIDEBAND_RATE, setting)[: len(clean)])
    else:
        options = {"codebook": setting.codebook, "threads": 1}
        frames = [vqspeech.encode(clean, WIDEBAND_RATE, bitrate=setting.bitrate, **options)]
        outputs = [vqspeech.decode(frames[0], **options)[0]]
    scores = [compute_wideband_score(clean, x, name) for x in outputs for name in ("pesq", "estoi")]
    return [8 * sum(map(len, frames)), len(clean) / WIDEBAND_RATE, *scores]


def generate_wideband_rows(clips: Sequence[Clip], settings: Sequence[Setting]) -> Iterator[list]:
    for setting in settings:
        calls = [joblib.delayed(score_wideband_clip)(x, n, setting) for n, x in enumerate(clips)]
        bits, seconds, *scores = np.mean(run_in_processes(calls, str(setting)), axis=0)
        cells = [f"{pesq:.2f}, {estoi:.3f}" for pesq, estoi in np.reshape(scores, (-1, 2))]
        yield [
            setting,
            round(bits / seconds),
            *cells,
            *[""] * (len(WIDEBAND_LOSSES) + 1 - len(cells)),
        ]


def score_bit_errors(clip: Clip, seed: int, setting: Setting | None) -> list[float]:
    """Return the ESTOI at each of `BIT_ERROR_RATES`. A `setting` of None selects Codec 2."""
    clean, scores = read_audio(clip["path"], SAMPLE_RATE)[0], []
    if setting:
        frames = encode_frames(clean, SAMPLE_RATE, setting)
    else:
        frames = baselines.encode_codec2_frames(clean, CODEC2_1600)
    bits = np.unpackbits(np.frombuffer(b"".join(frames), np.uint8)).reshape(len(frames), -1)
    draws = np.random.default_rng(seed).random(bits.shape)
    for error_rate in BIT_ERROR_RATES:
        received = list(map(bytes, np.packbits(bits ^ (draws < error_rate), axis=1)))
        if setting:
            decoded = decode_frames(received, SAMPLE_RATE, setting)
        else:
            decoded = baselines.decode_codec2_frames(received, CODEC2_1600)
            decoded = baselines.undo_codec2_delay_and_gain(decoded, clean, CODEC2_1600)
        scores.append(score_received_audio(clean, match_length(clean, decoded))[0])
    return scores


def generate_bit_error_rows(clips: Sequence[Clip], codebook: str) -> Iterator[list]:
    settings = [Setting(codebook, BIT_ERROR_BITRATE, 80, False, rate) for rate in BIT_ERROR_RATES]
    for setting in *settings, None:
        name = f"`bit_error_rate={setting.bit_error_rate:g}`" if setting else "Codec 2 1600"
        calls = [joblib.delayed(score_bit_errors)(x, n, setting) for n, x in enumerate(clips)]
        yield [name, *(f"{score:.3f}" for score in np.mean(run_in_processes(calls, name), axis=0))]


def score_clip(clip: Clip, seed: int, link: Link) -> dict[str, tuple[float, float]]:
    clean = read_audio(clip["path"], SAMPLE_RATE)[0]
    frames = link.encode(clean)
    arrived = LOSS.sample_arrivals(np.random.default_rng(seed).random(len(frames)))
    decoded, lossy = (
        match_length(clean, link.decode(frames, mask, clean)) for mask in (arrived | True, arrived)
    )
    estoi, pesq = score_received_audio(clean, decoded)
    errors, word_count = 0, 0
    if clip["source"] == "librispeech":
        errors, word_count = measure_word_errors(decoded, clip["transcript"], WAV2VEC2)
    return {
        "estoi": (estoi, 1),
        "pesq": (pesq, 1),
        "words": (100 * errors, word_count),
        "lossy": (score_received_audio(clean, lossy)[0], 1),
    }


def generate_codec2_rows(
    clips: Sequence[Clip], pairs: Sequence[tuple[int, int]], codebook: str | None
) -> Iterator[list[str]]:
    def score_link(link: Link) -> Scores:
        calls = [joblib.delayed(score_clip)(clip, seed, link) for seed, clip in enumerate(clips)]
        return Scores.from_rows(run_in_processes(calls, type(link).__name__), METRICS)

    for bitrate, frame_ms in pairs:
        mode = baselines.CODEC2_MODES[BASELINE_MODES[bitrate, frame_ms]]
        ours = score_link(FrameLink(bitrate, frame_ms, codebook))
        baseline = score_link(Codec2Link(mode, mode.bitrate // 100, header_bytes=0))
        cells = (ours.format_comparison(baseline, key) for key in METRICS)
        yield [f"{bitrate} / {mode.name}", str(frame_ms), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--split", default="dev", help="the 8 kHz subdirectory of SPEECH to score")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--codebook", default="speech-1", help="for the 8 kHz sections")
    parser.add_argument("--wideband-codebooks", nargs="+", default=("realtime-1", "wideband-1"))
    parser.add_argument("--clips", type=int, help="number of evenly spaced clips to score")
    parser.add_argument("--frame-ms", type=int, nargs="+", choices=(80, 40), default=(80, 40))
    options = parser.parse_args()
    clips = read_clips(options.speech / options.split, options.clips)
    wideband_clips = read_clips(options.speech / "wideband", options.clips)
    codebooks = options.wideband_codebooks
    wideband = [setting for name in codebooks for setting in list_wideband_settings(name)]

    if "timing" in options.sections:
        settings = [*(Setting(options.codebook, 1200, ms) for ms in options.frame_ms), *wideband]
        print_table(
            "End-to-end delay in ms, excluding computation and transmission, then × real time",
            ["frames", *(f"{rate} Hz" for rate in SAMPLE_RATES), "encoding", "decoding"],
            generate_timing_rows(wideband_clips[:TIMING_CLIP_COUNT], settings),
        )
    if "wideband" in options.sections:
        settings = [*wideband, Setting("wideband-1", 700, 0), Setting("wideband-2", 700, 0)]
        print_table(
            f"PESQ-WB and ESTOI, on {len(wideband_clips)} clips",
            ["coded as", "bit/s spent", "no loss", *map(str, WIDEBAND_LOSSES)],
            generate_wideband_rows(wideband_clips, settings),
        )
    if "codec2" in options.sections:
        pairs = [each for each in BASELINE_MODES if each[1] in options.frame_ms]
        print_table(
            f"Ours / Codec 2's, and the difference with its 95% interval, on {len(clips)} clips",
            ["bit/s / mode", "frame, ms", *(title for title, _ in METRICS.values())],
            generate_codec2_rows(clips, pairs, options.codebook),
        )
    if "bit-errors" in options.sections:
        print_table(
            f"ESTOI at {BIT_ERROR_BITRATE} bit/s, on {len(clips)} clips",
            ["frames", *(f"{rate:.0%} of bits flipped" for rate in BIT_ERROR_RATES)],
            generate_bit_error_rows(clips, options.codebook),
        )


if __name__ == "__main__":
    main()
