"""Decoding and inspection of the packets of one message, given together and in any order."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from vqspeech.arrays import Float32
from vqspeech.codebook import CodebookSource
from vqspeech.codec.arguments import check_bytes, get_candidate_codebooks, get_stream_info
from vqspeech.codec.decoder import Missing, StreamDecoder
from vqspeech.codec.message_tags import check_message_tag
from vqspeech.codec.reassembly import (
    ReassemblyBuffer,
    check_packet_list,
    parse_packet,
    try_parse_packet,
    warn_of_ambiguity,
)
from vqspeech.container.packet_format import Parity
from vqspeech.container.segment import Segment, compute_max_gap_samples
from vqspeech.errors import VQSpeechError


def decode_packets(
    packets: Iterable[bytes],
    *,
    codebook: CodebookSource = None,
    tag: int | None = None,
    skip_damaged: bool = False,
    sample_rate: int | None = None,
    threads: int | None = None,
) -> tuple[Float32, int]:
    """Decode the received `packets` of a message, and return mono float32 samples and their rate.

    Order and duplicates do not affect the result. A lost packet that neither parity nor redundancy
    recovers is concealed for its full duration. Mixed tags raise `VQSpeechError` unless `tag`
    selects one message. So does a damaged packet, unless `skip_damaged` treats it as lost.

        samples, sample_rate = decode_packets(received, tag=7)
    """
    buffer = _require_message(packets, codebook, tag, skip_damaged)
    return decode_message(buffer, sample_rate, threads)


def stream_packets(
    packets: Iterable[bytes],
    *,
    codebook: CodebookSource = None,
    tag: int | None = None,
    skip_damaged: bool = False,
    sample_rate: int | None = None,
    threads: int | None = None,
) -> tuple[Iterator[Float32], int, Missing]:
    """Return the samples of `decode_packets` as lazy chunks, with their rate and the gaps."""
    buffer = _require_message(packets, codebook, tag, skip_damaged)
    return stream_message(buffer, sample_rate, threads)


def missing_spans(
    packets: Iterable[bytes],
    *,
    codebook: CodebookSource = None,
    tag: int | None = None,
    skip_damaged: bool = False,
) -> Missing:
    """Return the gaps in `packets` and whether the last packet has arrived, without decoding.

    The arguments are those of `decode_packets`.
    """
    buffer = _reassemble_packets(packets, codebook, tag, skip_damaged)
    if buffer is None or not buffer.packets:
        return Missing()
    _check_segments(buffer)
    return buffer.get_missing()


def describe_packet(packet: bytes, *, codebook: CodebookSource = None) -> dict[str, Any]:
    """Return the header fields of `packet` as a dictionary.

    A damaged packet, or one of another codebook, raises `VQSpeechError`.
    """
    packet = check_bytes(packet, "a packet")
    matched_codebook, parsed = parse_packet(packet, get_candidate_codebooks(codebook))
    config = matched_codebook.config
    packet_count = ReassemblyBuffer(matched_codebook, parsed).packet_count
    description: dict[str, Any] = {
        "kind": "parity packet" if isinstance(parsed, Parity) else "packet",
        "format_version": parsed.version,
        "bytes": len(packet),
        "codebook": matched_codebook.identity.hex(),
        "sample_rate": config.sample_rate,
        "tag": parsed.tag,
        "number": parsed.sequence,
    }
    if parsed.message_id:
        description["message_id"] = parsed.message_id.hex()
    if isinstance(parsed, Parity):
        return description | {
            "packets_needed": packet_count,
            "message_seconds": parsed.sample_count / config.sample_rate,
        }
    segment = parsed.segment
    return description | {
        "start_seconds": segment.start_block * config.block_samples / config.sample_rate,
        "seconds": segment.sample_count / config.sample_rate,
        "copy_seconds": segment.blocks_before * config.block_samples / config.sample_rate,
        "last": segment.is_last,
        "payload_bytes": len(segment.payload),
    }


def decode_message(
    buffer: ReassemblyBuffer, sample_rate: int | None, threads: int | None
) -> tuple[Float32, int]:
    """Return the samples of the message in `buffer`, with gaps concealed, and their rate."""
    decoder = StreamDecoder(buffer.codebook, sample_rate, threads, conceal=True)
    return decoder.decode_to_array(_check_segments(buffer)), decoder.sample_rate


def stream_message(
    buffer: ReassemblyBuffer, sample_rate: int | None, threads: int | None
) -> tuple[Iterator[Float32], int, Missing]:
    """Return the samples of `decode_message` as lazy chunks, with their rate and the gaps."""
    decoder = StreamDecoder(buffer.codebook, sample_rate, threads, conceal=True)
    chunks = chain(decoder.decode_segments(_check_segments(buffer)), decoder.flush())
    return chunks, decoder.sample_rate, buffer.get_missing()


def _require_message(
    packets: Iterable[bytes], codebook: CodebookSource, message_tag: int | None, skip_damaged: bool
) -> ReassemblyBuffer:
    if (buffer := _reassemble_packets(packets, codebook, message_tag, skip_damaged)) is None:
        tag_clause = "" if message_tag is None else f" with tag {message_tag}"
        raise VQSpeechError(
            f"there is no valid packet{tag_clause} for this codebook: pass at least one"
        )
    return buffer


def _reassemble_packets(
    packets: Iterable[bytes], codebook: CodebookSource, message_tag: int | None, skip_damaged: bool
) -> ReassemblyBuffer | None:
    """Return a buffer of the `packets` that match `message_tag`, or None if none matches."""
    candidates = get_candidate_codebooks(codebook)
    message_tag = None if message_tag is None else check_message_tag(message_tag)
    parsed = [try_parse_packet(data, candidates) for data in check_packet_list(packets)]
    if not all(parsed) and not skip_damaged:
        if not any(parsed):
            raise VQSpeechError(
                "the packets were made with another codebook or a newer format, or are all "
                "damaged: pass the sender's codebook"
            )
        raise VQSpeechError(
            f"packet {parsed.index(None) + 1} of the {len(parsed)} given is damaged, or was made "
            "with another codebook: remove it, and request its retransmission"
        )
    selected = [each for each in parsed if each and message_tag in (None, each[1].tag)]
    if not selected:
        return None
    # With the speech packets first, FEC recovers only the packets that are really missing.
    selected.sort(key=lambda each: isinstance(each[1], Parity))
    buffer = ReassemblyBuffer(*selected[0])
    for each in selected:
        buffer.add_packet(*each)
    return buffer


def _check_segments(buffer: ReassemblyBuffer) -> list[Segment]:
    """Return the segments in `buffer`, or raise if there are none or the gaps are too long."""
    segments, stream = list(buffer.get_segments().values()), get_stream_info(buffer.codebook)
    if not segments:
        raise VQSpeechError(
            f"only parity packets were received, {len(buffer.parity)} of the "
            f"{buffer.packet_count} packets required: pass more packets"
        )
    gap_samples = segments[-1].start_block * stream.block_samples
    gap_samples -= sum(segment.sample_count for segment in segments[:-1])
    payload_bytes = sum(len(segment.payload) for segment in segments)
    if gap_samples > compute_max_gap_samples(payload_bytes, stream.sample_rate):
        raise VQSpeechError(
            f"these packets leave {gap_samples // (60 * stream.sample_rate)} minutes missing, "
            "which exceeds the limit: pass more packets, or use a Decoder, which shortens long gaps"
        )
    if buffer.is_ambiguous:
        warn_of_ambiguity(buffer.message_tag)
    return segments
