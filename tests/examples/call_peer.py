"""One end of the call example on a simulated clock, with loss and jitter on a real UDP socket.

    python call_peer.py CODEC_CLASS SOCKET_DESCRIPTOR CLOCK_RATIO INPUT OUTPUT

Every datagram starts with its simulated send time. A process advances its clock only when it has
all the datagrams that could have arrived, so the result does not depend on the machine's speed.
"""

import heapq
import json
import math
import runpy
import socket
import struct
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

import vqspeech

EXAMPLE = Path(__file__).parents[2] / "examples" / "call.py"
LOSS_RATE, DUPLICATE_RATE = 0.05, 0.02
MIN_TRANSIT_SECONDS, MEAN_JITTER_SECONDS = 0.05, 0.015
TIMEOUT_SECONDS = 600
TIME_HEADER = struct.Struct("d")


class SimulatedLink:
    """Takes the place of the example's socket, and of its receiving thread."""

    def __init__(self, connection, push_datagram, clock_ratio):
        self._connection, self._push_datagram = connection, push_datagram
        self._clock_ratio, self._rng = clock_ratio, np.random.default_rng(0)
        self._now = self._sent_time = self._remote_time = 0.0
        self._in_transit = []

    def send(self, datagram):
        self._sent_time = self._now
        with suppress(ConnectionError):
            self._connection.send(TIME_HEADER.pack(self._now) + datagram)

    def wait_until(self, local_seconds):
        self._now = local_seconds * self._clock_ratio
        if self._now - self._sent_time > MIN_TRANSIT_SECONDS / 2:
            self.send(b"")
        while self._remote_time <= self._now - MIN_TRANSIT_SECONDS:
            with suppress(ConnectionError):
                self._receive_datagram()
        while self._in_transit and self._in_transit[0][0] <= self._now:
            self._push_datagram(heapq.heappop(self._in_transit)[1])

    def close(self):
        self._now = math.inf
        self.send(b"")

    def _receive_datagram(self):
        data = self._connection.recv(2048)
        (self._remote_time,), datagram = TIME_HEADER.unpack_from(data), data[TIME_HEADER.size :]
        if datagram and (draw := self._rng.random()) >= LOSS_RATE:
            for jitter in self._rng.exponential(
                MEAN_JITTER_SECONDS, 1 + (draw > 1 - DUPLICATE_RATE)
            ):
                arrival_time = self._remote_time + MIN_TRANSIT_SECONDS + jitter
                heapq.heappush(self._in_transit, (arrival_time, datagram))


def main(codec_class, descriptor, clock_ratio, input_path, output_path):
    example = runpy.run_path(str(EXAMPLE))
    codec = example[codec_class](example["FILE_RATE"])
    samples, sample_rate = vqspeech.read_audio(input_path)
    with socket.socket(fileno=int(descriptor)) as connection:
        connection.settimeout(TIMEOUT_SECONDS)
        link = SimulatedLink(connection, codec.push_datagram, float(clock_ratio))
        blocks = example["run_on_samples"](codec, link, samples, link.wait_until)
        output = np.concatenate(list(blocks))
        link.close()
    vqspeech.write_audio(output_path, output, sample_rate)
    print(json.dumps(asdict(codec.receiver.statistics)))


if __name__ == "__main__":
    main(*sys.argv[1:])
