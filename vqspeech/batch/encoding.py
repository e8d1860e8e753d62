"""Encoding of audio sources to files and packets with settings that a whole run shares."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vqspeech import codec
from vqspeech.audio import AudioSource
from vqspeech.audio.metadata import Tags
from vqspeech.codebook import resolve_codebook
from vqspeech.config import NARROWBAND_RATE


class EncodingJob(NamedTuple):
    """The encoder settings for every input of one run.

    `tags` are set on each output, and the tags in `copied_keys` are copied from each source.
    """

    options: codec.EncoderOptions
    max_bytes: int | None
    segment_ms: int | None
    tags: Tags
    copied_keys: tuple[str, ...]
    embed_codebook: bool

    def check_settings(self) -> None:
        """Encode an empty source, so that an invalid setting is reported once and not per file."""
        empty_source = AudioSource("", NARROWBAND_RATE, iter(()))
        list(self._replace(max_bytes=None).encode_to_chunks(empty_source, threads=1))

    def encode_to_packets(
        self,
        audio: AudioSource,
        packet_bytes: int,
        max_packets: int | None,
        loss: float | None,
        tag: int | None,
        threads: int | None,
    ) -> Iterator[bytes]:
        """Yield the packets of `audio`. The other parameters are those of `encode_packets`."""
        from vqspeech.codec.packet_encoding import encode_packets_from_chunks

        yield from encode_packets_from_chunks(
            audio.chunks(),
            audio.sample_rate,
            packet_bytes=packet_bytes,
            packet_ms=self.segment_ms,
            max_packets=max_packets,
            loss=loss,
            tag=tag,
            **self._get_options(threads),
        )

    def encode_to_chunks(self, audio: AudioSource, threads: int | None) -> Iterator[bytes]:
        """Yield the bytes of the .vqs file for `audio`, incrementally unless `max_bytes` is set."""
        options: dict[str, Any] = {
            **audio.read_metadata().select_for_encoding(self.copied_keys, self.tags),
            "embed_codebook": self.embed_codebook,
            **self._get_options(threads),
        }
        if self.max_bytes is None:
            yield from codec.encode_stream(
                audio.chunks(), audio.sample_rate, segment_ms=self.segment_ms, **options
            )
        else:
            codebook = resolve_codebook(self.options["codebook"], audio.sample_rate)
            samples, sample_rate = audio.read(codebook.config.sample_rate)
            yield codec.encode(samples, sample_rate, max_bytes=self.max_bytes, **options)

    def _get_options(self, threads: int | None) -> codec.EncoderOptions:
        return {**self.options, "threads": threads}
