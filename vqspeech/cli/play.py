"""The `vqspeech play` command."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import click

from vqspeech import codec
from vqspeech.arrays import Float32
from vqspeech.audio.chunks import rechunk_samples
from vqspeech.audio.limiter import limit_peaks
from vqspeech.audio.playback import open_playback_device
from vqspeech.batch.codebook_resolver import CodebookResolver
from vqspeech.batch.decoding import preview_file
from vqspeech.cli import console, options, streams
from vqspeech.cli.keyboard import KeyReader, open_keyboard
from vqspeech.codec.seeking import TimeRange

SEEK_SECONDS_BY_KEY = {"left": -10, "right": 10, "down": -60, "up": 60}
KEYS_HELP = "space pauses, left and right seek 10 s, down and up 1 min, q quits"
# Keys are polled between writes, so this is the latency of a key press.
WRITE_CHUNK_SECONDS = 0.05
# Audio is decoded this far ahead, so that decoding a segment causes no buffer underrun.
PREFETCH_SECONDS = 1
# This is less than a segment at most bit rates, so playback starts after the first segment.
INPUT_CHUNK_BYTES = 512


@click.command(epilog=f"On a terminal, {KEYS_HELP}.")
@click.argument("source", metavar="FILE", type=options.PATH)
@options.start_option
@options.end_option
@click.option("--device", metavar="NAME", help="Output device index, or part of its name.")
@click.option("--salvage", is_flag=True, help="Replace corrupt segments with silence.")
@options.codebook_option
@options.quiet_option
def play(
    source: Path,
    start: float | None,
    end: float | None,
    device: str | None,
    salvage: bool,
    codebook: str | None,
    quiet: bool,
) -> None:
    """Play the encoded file FILE, or - for standard input."""
    time_range = TimeRange.from_arguments(start, end)
    with streams.prefix_errors(source):
        resolved_codebook, chunks = CodebookResolver(codebook).resolve_for_file(
            streams.read_chunks(source), salvage=salvage
        )
        preview, chunks = preview_file(chunks, resolved_codebook, time_range, salvage=salvage)
        data = b"".join(chunks)

    def decode_from(seconds: float, sample_rate: int) -> Iterable[Float32]:
        chunks = (
            data[offset : offset + INPUT_CHUNK_BYTES]
            for offset in range(0, len(data), INPUT_CHUNK_BYTES)
        )
        return codec.decode_stream(
            chunks,
            codebook=resolved_codebook,
            sample_rate=sample_rate,
            salvage=salvage,
            start=seconds,
            end=end,
        )

    with open_playback_device(device) as (write, sample_rate), open_keyboard() as read_keys:
        if not quiet and read_keys:
            console.print_message(KEYS_HELP)
        shows_time = not quiet and sys.stderr.isatty()
        controller = _PlaybackController(
            write, sample_rate, read_keys, time_range.start + preview.seconds, shows_time
        )
        position = time_range.start
        while position < controller.end:
            position = controller.play(decode_from(position, sample_rate), position)
    if shows_time:
        click.echo(err=True)


@dataclass
class _PlaybackController:
    """Writes audio to the output device, and handles the pause, seek and quit keys."""

    write: Callable[[Float32], object]
    sample_rate: int
    read_keys: KeyReader | None
    end: float
    shows_time: bool
    is_paused: bool = False

    def play(self, chunks: Iterable[Float32], position: float) -> float:
        """Play `chunks` from `position` until the end or a seek. Return the next position."""
        limited_chunks = limit_peaks(chunks, self.sample_rate)
        with closing(_prefetch_chunks(limited_chunks, self.sample_rate)) as output_chunks:
            for chunk in output_chunks:
                if (seek_position := self._handle_keys(position)) is not None:
                    return seek_position
                self.write(chunk)
                position += len(chunk) / self.sample_rate
        return self.end

    def _handle_keys(self, position: float) -> float | None:
        """Block while paused. Return the position to seek to in seconds, or None to continue."""
        while True:
            if self.shows_time:
                status_line = (
                    f"\r{console.format_duration(position)} / {console.format_duration(self.end)}"
                )
                click.echo(status_line, nl=False, err=True)
            pressed = self.read_keys(WRITE_CHUNK_SECONDS * self.is_paused) if self.read_keys else []
            self.is_paused ^= bool(pressed.count(" ") % 2)
            if "q" in pressed:
                return self.end
            if seek_seconds := sum(SEEK_SECONDS_BY_KEY.get(key, 0) for key in pressed):
                return max(position + seek_seconds, 0)
            if not self.is_paused:
                return None


def _prefetch_chunks(chunks: Iterator[Float32], sample_rate: int) -> Generator[Float32, None, None]:
    """Yield chunks of WRITE_CHUNK_SECONDS while a thread decodes the next PREFETCH_SECONDS."""
    buffers = rechunk_samples(chunks, PREFETCH_SECONDS * sample_rate)
    size = round(WRITE_CHUNK_SECONDS * sample_rate)
    with ThreadPoolExecutor(1) as pool:
        next_buffer = pool.submit(next, buffers, None)
        while (buffer := next_buffer.result()) is not None:
            next_buffer = pool.submit(next, buffers, None)
            yield from (buffer[offset : offset + size] for offset in range(0, len(buffer), size))
