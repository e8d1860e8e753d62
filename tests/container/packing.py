"""Packets with arbitrary contents, for tests of the code that receives them."""

import zlib

import numpy as np

from vqspeech.container.fec import interpolate_shards
from vqspeech.container.framing import (
    PacketHeader,
    pack_packet,
    select_packet_version,
    set_packet_segment,
)
from vqspeech.container.packet_format import Parity

MAX_OVERHEAD_BYTES = 20


def serialize_packet(packet, stream):
    """Return the bytes of a `Packet` or a `Parity`, in version 3 if it has a message ID."""
    version, message_id = select_packet_version(not packet.message_id), packet.message_id
    header = PacketHeader(version, packet.tag, int.from_bytes(message_id), packet.blocks_per_packet)
    if isinstance(packet, Parity):
        header.is_parity, header.sequence, payload = True, packet.sequence, packet.symbols
        header.sample_count, header.digest = packet.sample_count, packet.digest
    else:
        segment, payload = packet.segment, packet.segment.payload
        fields = segment.start_block, segment.sample_count, segment.is_last, segment.blocks_before
        set_packet_segment(header, *fields)
    output = np.zeros(len(payload) + MAX_OVERHEAD_BYTES, np.uint8)
    size = pack_packet(stream.identity, stream.block_samples, header, payload, output)
    assert size > 0
    return output[:size].tobytes()


def create_parity_packets(packets, sample_count, parity_count):
    """Return the parity of an evenly split message, whose payloads all have one even size."""
    first, shards = packets[0], [packet.segment.payload for packet in packets]
    sequences = range(len(packets), len(packets) + parity_count)
    fields, digest = (first.tag, first.blocks_per_packet), zlib.crc32(b"".join(shards)) & 0xFFFF
    parity_shards = interpolate_shards(dict(enumerate(shards)), sequences)
    return [
        Parity(*fields, sequence, sample_count, digest, shard, message_id=first.message_id)
        for sequence, shard in zip(sequences, parity_shards, strict=True)
    ]
