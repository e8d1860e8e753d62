"""Measure the delay and the quality of `read` on simulated networks, and print Markdown tables.

    python benchmarks/playout.py SPEECH/wideband

The clips of the directory's manifest.tsv are joined into one call, with pauses between them. The
receiver reads 10 ms at a time on a simulated clock. ESTOI needs aligned signals, so the playout's
changes of delay are undone for it, and it does not count inserted audio. PESQ-WB scores the output
as it was played.
"""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pesq
from links import LossModel
from scoring import print_table, read_clips

import vqspeech
from vqspeech.arrays import Array, Float32
from vqspeech.evaluation.perceptual_metrics import compute_stoi_and_estoi

RATE, READ_SAMPLES = 16000, 160
PAUSE_SECONDS, MIN_TRANSIT_SECONDS = 0.3, 0.02
# The call continues for this long after the last clip, so that all the speech is played.
TAIL_SECONDS = 2
FRAME_OPTIONS = {"bitrate": 1000, "frame_ms": 40, "variable_size": True}
PACKET_OPTIONS = {"bitrate": 1200, "packet_ms": 200}
# The look-ahead of the wideband packet decoder, which packets.py measures.
PACKET_DECODER_DELAY_SECONDS = 0.165


class Network(NamedTuple):
    """A link whose transit time is `MIN_TRANSIT_SECONDS` plus the following, all in seconds.

    Attributes:
        jitter: the mean of an exponential delay, which is independent for each datagram.
        stall: how long the link queues all datagrams, every `stall_interval`.
        step: a further delay in the middle third of the call.
        drift: the fraction by which the sender's clock is slower than the receiver's.
    """

    name: str
    loss: LossModel = LossModel(0)
    jitter: float = 0
    stall: float = 0
    stall_interval: float = 15
    step: float = 0
    drift: float = 0

    def simulate_arrivals(self, send_times: Array) -> Array:
        """Return the arrival times on the receiver's clock, with infinity for a lost datagram."""
        rng, count = np.random.default_rng(0), len(send_times)
        times = send_times * (1 + self.drift)
        remaining = -times % self.stall_interval
        times += np.where(remaining < self.stall, remaining, 0)
        times[count // 3 : 2 * count // 3] += self.step
        times += MIN_TRANSIT_SECONDS + self.jitter * rng.standard_exponential(count)
        return np.where(self.loss.sample_arrivals(rng.random(count)), times, np.inf)


NETWORKS = (
    Network("clean"),
    Network("sender 200 ppm slow", drift=200e-6),
    Network("sender 200 ppm fast", drift=-200e-6),
    Network("sender 5000 ppm slow", drift=5000e-6),
    Network("jitter 10 ms", jitter=0.01),
    Network("jitter 40 ms", jitter=0.04),
    Network("5% lost, jitter 20 ms, 200 ppm", LossModel(0.05), jitter=0.02, drift=200e-6),
    Network("10% lost in bursts of 3, jitter 20 ms", LossModel(0.1, 3), jitter=0.02),
    Network("500 ms stall every 15 s", stall=0.5),
    Network("200 ms more for a third of the call", step=0.2),
)


class Transmission(NamedTuple):
    """An encoded call.

    Attributes:
        send_times: when each of `datagrams` is complete, in seconds on the sender's clock.
        create_receiver: returns a receiver, and a function that pushes a datagram by its index.
        lag: the seconds by which the output trails `position_seconds`.
        decoded: the output without a network or a jitter buffer, aligned with the input.
    """

    send_times: Array
    create_receiver: Callable[[], tuple[vqspeech.Decoder | vqspeech.FrameReceiver, Callable]]
    lag: float
    decoded: Float32


def encode_frames(speech: Float32, codebook: str) -> Transmission:
    encoder = vqspeech.FrameEncoder(RATE, codebook=codebook, **FRAME_OPTIONS)
    create_decoder = partial(vqspeech.FrameDecoder, RATE, codebook=codebook, **FRAME_OPTIONS)
    size, decoder = encoder.frame_samples, create_decoder()
    chunks = speech[: len(speech) // size * size].reshape(-1, size)
    frames = [encoder.encode_frame(chunk) for chunk in chunks]

    def create_receiver() -> tuple[vqspeech.FrameReceiver, Callable]:
        receiver = vqspeech.FrameReceiver(create_decoder())
        return receiver, lambda index: receiver.push(frames[index], index % 65536)

    lag = encoder.delay_samples + decoder.delay_samples
    decoded = np.concatenate([decoder.decode_frame(frame) for frame in frames])[lag:]
    send_times = np.arange(1, len(frames) + 1) * size / RATE
    return Transmission(send_times, create_receiver, lag / RATE, decoded)


def encode_packets(speech: Float32, loss: float) -> Transmission:
    encoder = vqspeech.Encoder(RATE, loss=loss, **PACKET_OPTIONS)
    packets, send_times = [], []
    for end in range(READ_SAMPLES, len(speech), READ_SAMPLES):
        packets += encoder.push(speech[end - READ_SAMPLES : end])
        send_times += [end / RATE] * (len(packets) - len(send_times))

    def create_receiver() -> tuple[vqspeech.Decoder, Callable]:
        decoder = vqspeech.Decoder(sample_rate=RATE)
        return decoder, lambda index: decoder.push(packets[index])

    decoded = vqspeech.decode_packets(packets, threads=1)[0]
    return Transmission(
        np.array(send_times), create_receiver, PACKET_DECODER_DELAY_SECONDS, decoded
    )


def play_call(
    transmission: Transmission, arrivals: Array
) -> tuple[Float32, list[vqspeech.PlayoutStatistics], Array]:
    """Return the output, and for each read the statistics before it and its CPU seconds."""
    receiver, push = transmission.create_receiver()
    pending = list(np.argsort(arrivals, kind="stable")[: np.isfinite(arrivals).sum()][::-1])
    chunks, statistics, cpu_seconds = [receiver.read(0)], [], []
    while pending:
        while pending and arrivals[pending[-1]] <= len(statistics) * READ_SAMPLES / RATE:
            push(pending.pop())
        statistics.append(receiver.statistics)
        start_time = time.thread_time()
        chunks.append(receiver.read(READ_SAMPLES))
        cpu_seconds.append(time.thread_time() - start_time)
    return np.concatenate(chunks), statistics, np.array(cpu_seconds)


def find_play_times(
    statistics: Sequence[vqspeech.PlayoutStatistics], lag: float, source_times: Array
) -> Array:
    """Return when the input at each of `source_times` was last played, in seconds."""
    times = np.arange(len(statistics)) * READ_SAMPLES / RATE
    positions = np.array([each.position_seconds for each in statistics])
    # Time scaling acts on the decoder's output, but a jump of the position is heard after `lag`.
    scaling = np.array([each.inserted_seconds - each.removed_seconds for each in statistics])
    unscaled = np.maximum.accumulate(times - scaling)
    earlier = np.maximum(np.searchsorted(unscaled, unscaled - lag, "right") - 1, 0)
    heard = positions[earlier] + unscaled - unscaled[earlier] - lag
    last_pass = np.minimum.accumulate(heard[::-1])[::-1]
    reads = np.maximum(np.searchsorted(last_pass, source_times, "right") - 1, 0)
    return times[reads] + source_times - heard[reads]


def score_clips(
    speech: Float32, spans: Sequence[slice], output: Float32, play_times: Array
) -> list[str]:
    """Return the mean ESTOI and PESQ-WB, given the play time of each `READ_SAMPLES` of `speech`."""
    starts = np.round(play_times * RATE).astype(int)
    indices = (starts[:, None] + np.arange(READ_SAMPLES)).ravel()
    aligned, scores = output.take(indices, mode="clip"), []
    for span in spans:
        played = output[max(indices[span.start], 0) : indices[span.stop]]
        estoi = compute_stoi_and_estoi(speech[span], aligned[span], RATE)[1]
        scores.append((estoi, pesq.pesq(RATE, speech[span], played, "wb")))
    estoi, pesq_score = np.mean(scores, axis=0)
    return [f"{estoi:.3f}", f"{pesq_score:.2f}"]


def generate_rows(
    speech: Float32, spans: Sequence[slice], transmission: Transmission, networks: Sequence[Network]
) -> Iterator[list[object]]:
    source_times = np.arange(0, spans[-1].stop + 1, READ_SAMPLES) / RATE
    yield ["no playout", *[""] * 5, *score_clips(speech, spans, transmission.decoded, source_times)]
    read_seconds = []
    for network in networks:
        arrivals = network.simulate_arrivals(transmission.send_times)
        output, statistics, cpu_seconds = play_call(transmission, arrivals)
        read_seconds.append(cpu_seconds)
        play_times = find_play_times(statistics, transmission.lag, source_times)
        delays = (play_times - source_times * (1 + network.drift))[spans[0].start // READ_SAMPLES :]
        totals, seconds = statistics[-1], len(output) / RATE
        yield [
            network.name,
            f"{1000 * delays.mean():.0f}",
            f"{1000 * np.percentile(delays, 95):.0f}",
            f"{100 * np.isinf(arrivals).mean():.1f}",
            f"{100 * totals.concealed_seconds / seconds:.1f}",
            f"{100 * (totals.inserted_seconds + totals.removed_seconds) / seconds:.2f}",
            *score_clips(speech, spans, output, play_times),
        ]
    milliseconds = 1000 * np.concatenate(read_seconds)
    print(
        f"\nCPU time of a read: mean {milliseconds.mean():.2f} ms, 99.9th percentile "
        f"{np.percentile(milliseconds, 99.9):.2f} ms, maximum {milliseconds.max():.2f} ms"
    )


def join_clips(paths: Sequence[str]) -> tuple[Float32, list[slice]]:
    """Return the call, and the samples of each clip in it."""
    parts, spans = [], []
    for path in paths:
        parts.append(np.zeros(round(PAUSE_SECONDS * RATE), np.float32))
        start = sum(map(len, parts))
        parts.append(vqspeech.read_audio(path, RATE)[0])
        spans.append(slice(start, start + len(parts[-1])))
    return np.concatenate([*parts, np.zeros(TAIL_SECONDS * RATE, np.float32)]), spans


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--clips", type=int, default=24, help="number of evenly spaced clips")
    parser.add_argument("--frame-codebook", default="realtime-1")
    sections = ("frames", "packets", "redundancy")
    parser.add_argument("--sections", nargs="+", choices=sections, default=sections)
    options = parser.parse_args()
    speech, spans = join_clips([clip["path"] for clip in read_clips(options.speech, options.clips)])

    lossy_networks = [each for each in NETWORKS if each.loss.loss_rate]
    tables = {
        "frames": (partial(encode_frames, speech, options.frame_codebook), NETWORKS),
        "packets": (partial(encode_packets, speech, 0), NETWORKS),
        "redundancy": (partial(encode_packets, speech, 0.1), lossy_networks),
    }
    headers = ["network", "mean delay, ms", "95th percentile", "lost %", "concealed %"]
    headers += ["time-scaled %", "ESTOI", "PESQ-WB"]
    for section in options.sections:
        encode, networks = tables[section]
        title = f"{section.capitalize()}, in a call of {len(speech) / RATE:.0f} s"
        print_table(title, headers, generate_rows(speech, spans, encode(), networks))


if __name__ == "__main__":
    main()
