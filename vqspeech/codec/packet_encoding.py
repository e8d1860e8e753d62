"""Encoding of samples as packets, either live or from a complete recording."""

from collections.abc import Iterable, Sized
from dataclasses import replace
from itertools import chain
from typing import Unpack

import numpy as np

from vqspeech.arrays import Array
from vqspeech.codec.budget import (
    check_duration,
    check_packet_bytes,
    create_live_packet_layout,
    create_packet_plan,
)
from vqspeech.codec.encoder import (
    LiveEncoder,
    SegmentEncoder,
    check_packet_size,
    create_configured_state,
)
from vqspeech.codec.input_conversion import (
    concatenate_chunks,
    split_into_chunks,
)
from vqspeech.codec.message_tags import GeneratedTag, check_message_tag, generate_message_tag
from vqspeech.codec.options import EncoderOptions, EncoderSettings
from vqspeech.container.constants import MAX_PACKETS
from vqspeech.container.framing import PacketHeader, select_packet_version
from vqspeech.core.budget import compute_payload_bytes
from vqspeech.core.encoder_state import create_parity_scratch
from vqspeech.core.limits import DEFAULT_PACKET_BYTES, MAX_BITRATE
from vqspeech.core.packet_assembly import pack_live_packet, pack_message, start_message
from vqspeech.core.packet_planning import (
    MAX_LOSS,
    MessageLimits,
    compute_planned_bytes,
    needs_packet_plan,
)
from vqspeech.core.stream_encoder import start_packet_stream
from vqspeech.errors import VQSpeechError
from vqspeech.utils.threads import StateLock
from vqspeech.utils.validation import check_integer, is_number

# Before a stream's duration is known, its settings are validated for a message of this duration.
_TYPICAL_MESSAGE_SECONDS = 20


class PacketOptions(EncoderOptions, total=False):
    """The keywords of `encode_packets`."""

    packet_bytes: int
    packet_ms: int | None
    max_packets: int | None
    loss: float | None
    tag: int | None


class Encoder:
    """Encodes one message as packets in real time. The chunk sizes do not affect the output.

    The arguments are those of `encode_packets`. With `loss`, each packet also holds a lower-quality
    copy of the previous packet's speech (in-band FEC). Encoding runs on the caller's thread,
    whatever `threads` is.

    Attributes:
        tag: the number that identifies this message's packets.
        packet_seconds: the duration of every packet but the last.

    Example:
        encoder = Encoder(16000, bitrate=1200, packet_ms=200)
        for chunk in microphone:
            send(encoder.push(chunk))
        send(encoder.flush())
    """

    def __init__(
        self,
        sample_rate: int,
        *,
        packet_bytes: int = DEFAULT_PACKET_BYTES,
        packet_ms: int | None = None,
        loss: float | None = None,
        tag: int | None = None,
        **options: Unpack[EncoderOptions],
    ) -> None:
        settings = EncoderSettings.from_options(options, sample_rate)
        config, self.tag = settings.codebook.config, _resolve_tag(tag)
        limits = _check_limits(settings, packet_bytes, packet_ms, None, loss, self.tag)
        layout = create_live_packet_layout(settings, limits)
        max_blocks = config.count_blocks(layout.overlap_samples + layout.segment_samples)
        state = create_configured_state(settings, max_blocks)
        fields = limits.packet_bytes, limits.packet_ms, limits.loss, self.tag
        start_packet_stream(settings.tables, state, *fields, isinstance(self.tag, GeneratedTag))
        self._encoder = LiveEncoder(settings, state, sample_rate)
        self._lock = StateLock()
        self.packet_seconds = layout.segment_samples / config.sample_rate

    def push(self, chunk: Array) -> list[bytes]:
        """Append `chunk`, which may have any length, and return the packets that it completes."""
        with self._lock:
            if self._encoder.is_flushed:
                raise VQSpeechError("this message has ended: create a new Encoder")
            return self._encoder.push(chunk)

    def flush(self) -> list[bytes]:
        """End the message, and return its remaining packets."""
        with self._lock:
            return self._encoder.flush()


def encode_packets(
    samples: Array, sample_rate: int, **options: Unpack[PacketOptions]
) -> list[bytes]:
    """Encode a recording as packets of similar size, each of which decodes independently.

    No packet is larger than `packet_bytes` or longer than `packet_ms`. `bitrate`, `codebook` and
    `threads` are as for `encode`. `max_packets` gives the best message in at most that many
    packets, within `bitrate` if that is also given. `loss` is the expected fraction of lost
    packets. It appends parity packets, within the same limits, so that any sufficiently large
    subset recovers the whole message. `tag`, from 0 to 65535, distinguishes this message from
    others on the same link. By default, each message gets a new one.

        packets = encode_packets(samples, 16000, bitrate=600, packet_bytes=200, loss=0.2)
    """
    return encode_packets_from_chunks(split_into_chunks(samples), sample_rate, **options)


def encode_packets_from_chunks(
    chunks: Iterable[Array],
    sample_rate: int,
    *,
    packet_bytes: int = DEFAULT_PACKET_BYTES,
    packet_ms: int | None = None,
    max_packets: int | None = None,
    loss: float | None = None,
    tag: int | None = None,
    **options: Unpack[EncoderOptions],
) -> list[bytes]:
    """Return the result of `encode_packets` for the concatenation of `chunks`."""
    settings, tag = EncoderSettings.from_options(options, sample_rate), _resolve_tag(tag)
    limits = _check_limits(settings, packet_bytes, packet_ms, max_packets, loss, tag)
    if not needs_packet_plan(limits):
        return _encode_constant_duration(chunks, sample_rate, settings, limits, tag)
    codec_rate = settings.codebook.config.sample_rate
    if not isinstance(chunks, Sized):
        # The input may be a microphone, so infeasible settings are rejected before it is read.
        sample_count = _TYPICAL_MESSAGE_SECONDS * codec_rate
        typical_limits = limits.replace(sample_count=sample_count, max_packets=0)
        create_packet_plan(settings.tables.layout, typical_limits)
    samples = concatenate_chunks(chunks, sample_rate, codec_rate, settings.channel)
    mono_settings = replace(settings, channel=None)
    return _encode_planned(samples, mono_settings, limits.replace(sample_count=len(samples)), tag)


def _encode_constant_duration(
    chunks: Iterable[Array],
    sample_rate: int,
    settings: EncoderSettings,
    limits: MessageLimits,
    tag: int,
) -> list[bytes]:
    """Return the same packets as `Encoder` without redundancy, but encode them on threads."""
    tables, layout = settings.tables, create_live_packet_layout(settings, limits)
    encoder = SegmentEncoder(settings, sample_rate, layout)
    jobs = (
        (each, compute_payload_bytes(tables.layout, layout, *each.sample_range))
        for each in chain.from_iterable(encoder.split_stream(chunks))
    )
    header, output, packets = PacketHeader(), np.empty(layout.max_bytes, np.uint8), []
    start_message(tables, layout, tag, header)
    for segment, payload in encoder.encode_payloads(jobs):
        size = check_packet_size(pack_live_packet(tables, header, segment, payload, output))
        packets.append(output[:size].tobytes())
    return packets


def _encode_planned(
    samples: Array, settings: EncoderSettings, limits: MessageLimits, tag: int
) -> list[bytes]:
    """Return the evenly split message of mono `samples` at the codebook's rate, with its parity."""
    tables, header = settings.tables, PacketHeader()
    plan, layout = create_packet_plan(tables.layout, limits)
    encoder = SegmentEncoder(settings, settings.codebook.config.sample_rate, layout)
    jobs = (
        (each, compute_planned_bytes(tables.layout, plan, layout, each.start, each.end))
        for each in chain.from_iterable(encoder.split_stream(split_into_chunks(samples)))
    )
    packets = np.zeros((plan.speech_count + plan.parity_count, layout.max_bytes), np.uint8)
    sizes = np.zeros(len(packets), np.int32)
    for sequence, (_, payload) in enumerate(encoder.encode_payloads(jobs)):
        packets[sequence, : len(payload)], sizes[sequence] = memoryview(payload), len(payload)
    start_message(tables, layout, tag, header)
    scratch = create_parity_scratch(plan.speech_count)
    pack_message(tables, layout, plan, header, scratch, packets, sizes)
    return [packet[:size].tobytes() for packet, size in zip(packets, sizes, strict=True)]


def _check_limits(
    settings: EncoderSettings,
    packet_bytes: int,
    packet_ms: int | None,
    max_packets: int | None,
    loss: float | None,
    tag: int,
) -> MessageLimits:
    """Validate the keywords of `encode_packets`, and return them for a message of no samples."""
    if max_packets is not None:
        max_packets = check_integer("`max_packets=`", max_packets, 1, MAX_PACKETS)
    return MessageLimits(
        bitrate=settings.select_bitrate(MAX_BITRATE if max_packets else 0),
        packet_bytes=check_packet_bytes(packet_bytes),
        packet_ms=check_duration("packet_ms", packet_ms),
        max_packets=max_packets or 0,
        loss=_check_loss(loss),
        packet_version=select_packet_version(isinstance(tag, GeneratedTag)),
    )


def _resolve_tag(tag: int | None) -> int:
    return generate_message_tag() if tag is None else check_message_tag(tag)


def _check_loss(loss: float | None) -> float:
    if loss is None:
        return 0.0
    if is_number(loss) and 0 <= float(loss) <= MAX_LOSS:
        return float(loss)
    raise VQSpeechError(
        f"loss must be a fraction from 0 to {MAX_LOSS}, such as 0.2 for 20%, not {loss!r}"
    )
