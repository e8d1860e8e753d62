"""Codecs on a simulated lossy link: the packets that each sends, and its output after loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Protocol

import joblib
import numpy as np
from scipy.stats import qmc
from scoring import SAMPLE_RATE, compute_pesq_and_estoi, run_in_processes

import vqspeech
from vqspeech.arrays import Array, Float32
from vqspeech.audio import read_audio
from vqspeech.codec.arguments import get_candidate_codebooks
from vqspeech.codec.decoder import StreamDecoder
from vqspeech.codec.reassembly import parse_packet
from vqspeech.evaluation import baselines
from vqspeech.evaluation.perceptual_metrics import DITHER_AMPLITUDE

SEQUENCE_BYTES = 2
MAX_PACKETS = 1000
OPUS_FRAME_SAMPLES = 480


class LossModel(NamedTuple):
    """A Gilbert channel that loses a fraction `loss_rate` of the packets.

    Bursts of loss average `mean_burst_length` packets. If that is None, losses are independent.
    """

    loss_rate: float
    mean_burst_length: float | None = None

    def __str__(self) -> str:
        return f"{self.loss_rate:.0%} lost" + (
            f", in bursts of {self.mean_burst_length:g}" if self.mean_burst_length else ""
        )

    def sample_arrivals(self, draws: Array) -> Array:
        """Return a mask of the packets that arrive, given one uniform random draw per packet."""
        if self.mean_burst_length is None:
            return draws >= self.loss_rate
        lost = [draws[0] < self.loss_rate]
        loss_probabilities = (
            self.loss_rate / (1 - self.loss_rate) / self.mean_burst_length,
            1 - 1 / self.mean_burst_length,
        )
        for draw in draws[1:]:
            lost.append(draw < loss_probabilities[int(lost[-1])])
        return ~np.array(lost)


class Link(Protocol):
    def encode(self, clean: Float32) -> Sequence[Any]: ...

    def get_packet_size(self, packet: Any) -> int:
        return len(packet)

    def decode(self, packets: Sequence[Any], arrived: Array, clean: Float32) -> Float32: ...


@dataclass(frozen=True)
class FileLink(Link):
    bitrate: int
    codebook: str | None

    def encode(self, clean: Float32) -> list[bytes]:
        return [vqspeech.encode(clean, SAMPLE_RATE, **vars(self), threads=1)]

    def decode(self, packets: Sequence[bytes], arrived: Array, clean: Float32) -> Float32:
        return vqspeech.decode(packets[0], codebook=self.codebook, threads=1)[0]


@dataclass(frozen=True)
class MessageLink(Link):
    bitrate: int
    packet_bytes: int
    codebook: str | None
    loss: float = 0

    def encode(self, clean: Float32) -> list[bytes]:
        return vqspeech.encode_packets(clean, SAMPLE_RATE, **vars(self), threads=1)

    def decode(self, packets: Sequence[bytes], arrived: Array, clean: Float32) -> Float32:
        received = list(compress(packets, arrived))
        if not vqspeech.missing_spans(received, codebook=self.codebook).heard_seconds:
            return clean[:0]
        return vqspeech.decode_packets(received, codebook=self.codebook, sample_rate=SAMPLE_RATE)[0]


class LiveLink(MessageLink):
    """A live stream whose receiver has no jitter buffer delay."""

    def encode(self, clean: Float32) -> list[bytes]:
        encoder = vqspeech.Encoder(SAMPLE_RATE, **vars(self), threads=1)
        return encoder.push(clean) + encoder.flush()

    def decode(self, packets: Sequence[bytes], arrived: Array, clean: Float32) -> Float32:
        decoder = vqspeech.Decoder(
            codebook=self.codebook, reorder=0, sample_rate=SAMPLE_RATE, threads=1
        )
        samples = np.concatenate([*map(decoder.push, compress(packets, arrived)), decoder.flush()])
        # The decoder omits a long gap at the start, as it does for a late listener.
        omitted_count = round(decoder.missing.heard_seconds * SAMPLE_RATE) - len(samples)
        return np.pad(samples, (max(omitted_count, 0), 0))


class UnconcealedLink(LiveLink):
    def decode(self, packets: Sequence[bytes], arrived: Array, clean: Float32) -> Float32:
        candidates = get_candidate_codebooks(self.codebook)
        opened = [parse_packet(packet, candidates) for packet in compress(packets, arrived)]
        return StreamDecoder(opened[0][0], SAMPLE_RATE, 1).decode_to_array(
            [packet.segment for _, packet in opened]
        )


@dataclass(frozen=True)
class FrameLink(Link):
    bitrate: int
    frame_ms: int
    codebook: str | None

    def encode(self, clean: Float32) -> list[bytes]:
        encoder = vqspeech.FrameEncoder(SAMPLE_RATE, **vars(self))
        return encoder.push(clean) + encoder.flush()

    def decode(self, packets: Sequence[bytes], arrived: Array, clean: Float32) -> Float32:
        decoder = vqspeech.FrameDecoder(SAMPLE_RATE, **vars(self))
        frames = (
            frame if has_arrived else None
            for frame, has_arrived in zip(packets, arrived, strict=True)
        )
        return np.concatenate([*map(decoder.push, frames), decoder.flush()])


@dataclass(frozen=True)
class Codec2Link(Link):
    """Codec 2 frames, bit-packed after `header_bytes`. A lost packet is replaced by silence."""

    mode: baselines.Codec2Mode
    packet_bytes: int
    header_bytes: int = SEQUENCE_BYTES

    def encode(self, clean: Float32) -> list[list[bytes]]:
        frames = baselines.encode_codec2_frames(clean, self.mode)
        step = 8 * (self.packet_bytes - self.header_bytes) // self.mode.frame_bits
        return [frames[offset : offset + step] for offset in range(0, len(frames), step)]

    def get_packet_size(self, packet: list[bytes]) -> int:
        return self.header_bytes - (-len(packet) * self.mode.frame_bits // 8)

    def decode(self, packets: Sequence[list[bytes]], arrived: Array, clean: Float32) -> Float32:
        frame_arrived = np.repeat(arrived, [len(packet) for packet in packets])
        frames = [frame for packet in packets for frame in packet]
        decoded = baselines.decode_codec2_frames(list(compress(frames, frame_arrived)), self.mode)
        output = np.zeros((len(frames), self.mode.frame_samples), np.float32)
        output[frame_arrived] = decoded.reshape(-1, self.mode.frame_samples)
        return baselines.undo_codec2_delay_and_gain(output.ravel(), clean, self.mode)


@dataclass(frozen=True)
class OpusLink(Link):
    """libopus in 60 ms packets, with in-band FEC for 20% loss and with loss concealment."""

    bitrate: int

    def _create_encoder(self) -> Any:
        import opuslib_next

        encoder = opuslib_next.Encoder(SAMPLE_RATE, 1, "voip")
        encoder.bitrate, encoder.inband_fec, encoder.packet_loss_perc = self.bitrate, 1, 20
        return encoder

    def encode(self, clean: Float32) -> list[bytes]:
        encoder, size = self._create_encoder(), OPUS_FRAME_SAMPLES
        padded = np.pad(clean, (0, encoder.lookahead + -(len(clean) + encoder.lookahead) % size))
        return [encoder.encode_float(frame.tobytes(), size) for frame in padded.reshape(-1, size)]

    def get_packet_size(self, packet: bytes) -> int:
        return SEQUENCE_BYTES + len(packet)

    def decode(self, packets: Sequence[bytes], arrived: Array, clean: Float32) -> Float32:
        import opuslib_next

        decoder, chunks = opuslib_next.Decoder(SAMPLE_RATE, 1), []
        # An empty packet makes libopus conceal the frame.
        received = [
            packet * bool(has_arrived) for packet, has_arrived in zip(packets, arrived, strict=True)
        ]
        for packet, next_packet in zip(received, [*received[1:], b""], strict=True):
            use_fec = not packet and bool(next_packet)
            chunks.append(decoder.decode_float(packet or next_packet, OPUS_FRAME_SAMPLES, use_fec))
        return np.frombuffer(b"".join(chunks), np.float32)[self._create_encoder().lookahead :]


def match_length(clean: Float32, output: Float32) -> Float32:
    return np.pad(output[: len(clean)], (0, max(len(clean) - len(output), 0)))


def score_received_audio(clean: Float32, output: Float32) -> tuple[float, float]:
    """Return the ESTOI and PESQ of `output`, or their minimum values if it is all zeros."""
    if not output.any():
        return 0.0, 1.0
    # Neither metric is defined on digital silence.
    noise = np.random.default_rng(0).standard_normal(len(output))
    scores = compute_pesq_and_estoi(clean, output + DITHER_AMPLITUDE * np.abs(clean).max() * noise)
    return scores["estoi"], scores["pesq"]


def _score_clip(path: str, draws: Array, link: Link, losses: Sequence[LossModel]) -> Array:
    clean = read_audio(path, SAMPLE_RATE)[0]
    packets, rows = link.encode(clean), []
    for loss in losses:
        arrived = loss.sample_arrivals(draws[: len(packets)])
        output = link.decode(packets, arrived, clean) if arrived.any() else clean[:0]
        scores = score_received_audio(clean, match_length(clean, output))
        rows.append(
            (8 * sum(map(link.get_packet_size, packets)), len(clean) / SAMPLE_RATE, *scores)
        )
    return np.array(rows)


def score_link(paths: Sequence[str], link: Link, losses: Sequence[LossModel]) -> Array:
    """Return an array of shape [losses, 4, clips] with the bits, seconds, ESTOI and PESQ.

    Every link uses the same random draws.
    """
    # Stratified sampling over the clips keeps the actual loss rate close to the nominal rate.
    draws = qmc.LatinHypercube(MAX_PACKETS, seed=0).random(len(paths))
    calls = [
        joblib.delayed(_score_clip)(*clip, link, losses) for clip in zip(paths, draws, strict=True)
    ]
    return np.stack(run_in_processes(calls, type(link).__name__), axis=-1)


def format_bitrate(scores: Array) -> str:
    return f"{scores[0].sum() / scores[1].sum():.0f}"


def format_scores(scores: Array) -> str:
    return f"{scores[2].mean():.3f} / {scores[3].mean():.2f}"
