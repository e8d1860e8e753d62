"""Input from a recorder's pipe, where a termination signal ends the input without data loss."""

import io
import os
import select
import signal
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

from vqspeech.analysis.noise_monitor import RECORDING_NAME
from vqspeech.audio import AudioSource, decode_raw_pcm, open_audio
from vqspeech.cli import console, streams
from vqspeech.cli.signals import intercept_signals
from vqspeech.errors import VQSpeechError

# The maximum delay before a blocked read notices a signal.
POLL_INTERVAL_SECONDS = 0.1
# The recorder receives the same Ctrl-C, and has this long to write its last samples.
DRAIN_TIMEOUT_SECONDS = 0.5
# The maximum capacity of a pipe. It ends the draining of a source that never blocks.
MAX_DRAIN_BYTES = 1 << 20
# A second signal within this time is ignored, because `timeout` and `sudo` forward a duplicate.
DUPLICATE_SIGNAL_SECONDS = 2.0
# A recorder that streams WAV writes a placeholder length: zero, or about 2 or 4 GB.
_MIN_PLACEHOLDER_LENGTH = 0x7FFF0000


class LiveInput(io.RawIOBase):
    """A pipe or device that is read until its end or, for a live recording, until a signal.

    A live recording is raw PCM, or WAV of unspecified length. Other formats are unusable if
    truncated, so a signal aborts the command.
    """

    def __init__(self, source: Path, file: io.FileIO, *, raw: bool) -> None:
        self.name = "<stdin>" if source == streams.STANDARD_STREAM else str(source)
        self._source = source
        self._file = file
        self._raw = raw
        self._header = b""
        self._has_started = False
        self._stop_request: tuple[int, float] | None = None
        self._is_aborting = False
        self._drained: io.BytesIO | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with streams.convert_read_errors(self._source):
            while self._stop_request is None:
                if self._has_input(POLL_INTERVAL_SECONDS):
                    self._has_started = True
                    chunk = self._read(len(buffer))
                    if not chunk:
                        break
                    buffer[: len(chunk)] = chunk
                    return len(chunk)
            if self._stop_request is None:
                return 0
            if self._drained is None:
                self._drained = io.BytesIO(b"".join(self._drain()))
        if not self._header:
            # Abort, so that an empty recording does not replace an existing output.
            self._is_aborting = True
            signal.raise_signal(self._stop_request[0])
        return self._drained.readinto(buffer)

    def iterate_chunks(self) -> Iterator[bytes]:
        while chunk := self.read(streams.READ_BYTES):
            yield chunk

    def try_handle_signal(self, signal_number: int) -> bool:
        """End a live recording on the first signal, and return whether the signal was consumed."""
        if self._is_aborting:
            return False
        if self._stop_request is not None:
            return time.monotonic() - self._stop_request[1] < DUPLICATE_SIGNAL_SECONDS
        if not self._is_recording():
            return False
        self._stop_request = signal_number, time.monotonic()
        console.print_message("stopped; finishing the recording")
        return True

    def _is_recording(self) -> bool:
        if self._raw:
            return self._has_started or self._has_input(0)
        length = int.from_bytes(self._header[4:8], "little")
        return self._header.startswith(b"RIFF") and not 0 < length < _MIN_PLACEHOLDER_LENGTH

    def _drain(self) -> Iterator[bytes]:
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS
        remaining_bytes = MAX_DRAIN_BYTES
        while remaining_bytes and self._has_input(max(0, deadline - time.monotonic())):
            if not (chunk := self._read(remaining_bytes)):
                return
            remaining_bytes -= len(chunk)
            yield chunk

    def _read(self, size: int) -> bytes:
        chunk = self._file.read(size)
        self._header += chunk[: 8 - len(self._header)]
        return chunk

    def _has_input(self, timeout_seconds: float) -> bool:
        # Windows cannot wait on a pipe, but its Ctrl-C reaches the recorder, which ends the input.
        return sys.platform == "win32" or bool(
            select.select([self._file], [], [], timeout_seconds)[0]
        )


@contextmanager
def _open_live_input(source: Path, *, raw: bool) -> Iterator[LiveInput | None]:
    """Yield `source` as a LiveInput that intercepts signals, or None if it is a regular file."""
    if streams.is_stream(source):
        with streams.open_source(source) as file:
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                live = LiveInput(source, file, raw=raw)
                with intercept_signals(live.try_handle_signal):
                    yield live
                return
    yield None


@contextmanager
def open_input(
    source: Path, raw_rate: int | None, track: int | None = None, channel: int | None = None
) -> Iterator[AudioSource]:
    """Open `source` for encoding. Inside the context, Ctrl-C ends only a live recording."""
    RECORDING_NAME.set("the input" if source == streams.STANDARD_STREAM else str(source))
    with _open_live_input(source, raw=raw_rate is not None) as live:
        if raw_rate is not None:
            chunks = streams.read_chunks(source) if live is None else live.iterate_chunks()
            yield AudioSource("--raw", raw_rate, decode_raw_pcm(chunks))
        else:
            file_source = sys.stdin.buffer if source == streams.STANDARD_STREAM else source
            file = file_source if live is None else cast(BinaryIO, live)
            try:
                with open_audio(file, track=track, channel=channel) as audio:
                    yield audio
            except VQSpeechError as error:
                error.args = (streams.append_raw_hint(str(error)),)
                raise
