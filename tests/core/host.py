"""The core decoders, driven as the C library drives them: through their kernels alone."""

from functools import cache

import numpy as np

from vqspeech.core import file_decoder, packet_decoder
from vqspeech.core.decoder_tables import build_decoder_tables
from vqspeech.core.message_reassembly import ANY_TAG, SCRATCH_VALUES_PER_PACKET, reassemble_message

NO_SAMPLES = np.zeros(0, np.float32)


def read_samples(read_function, *arguments, chunk_size=5000, max_count=np.inf):
    """Return up to `max_count` samples from `read_function`, which must not fail."""
    chunks, total_count = [NO_SAMPLES], 0
    while total_count < max_count:
        output = np.full(min(chunk_size, max_count - total_count), np.nan, np.float32)
        count = read_function(*arguments, output)
        assert 0 <= count <= len(output)
        chunks.append(output[:count])
        total_count += count
        if count < len(output):
            break
    return np.concatenate(chunks)


class FileDecoder:
    def __init__(self, codebook):
        self.tables = build_decoder_tables(codebook)
        self.state = file_decoder.create_file_decoder(codebook)
        self.data = b""

    def open(self, data, offset=0, start_seconds=0.0):
        self.data = data
        return file_decoder.open_file(self.tables, self.state, data, offset, start_seconds)

    def seek(self, sample):
        return file_decoder.seek_file(self.tables, self.state, self.data, sample)

    def read(self, **options):
        return read_samples(file_decoder.read_file, self.tables, self.state, self.data, **options)

    def decode(self, data, **options):
        sample_count = self.open(data)
        samples = self.read(**options)
        assert len(samples) == sample_count == self.state.position
        return samples


class PacketDecoder:
    def __init__(self, codebook):
        self.tables = build_decoder_tables(codebook)
        self.state = packet_decoder.create_packet_decoder(codebook)

    def reset(self):
        packet_decoder.reset_packet_decoder(self.tables, self.state)

    def push(self, packet):
        return packet_decoder.push_packet(self.tables, self.state, packet)

    def read(self, **options):
        return read_samples(packet_decoder.read_packet_samples, self.tables, self.state, **options)

    def flush(self, **options):
        packet_decoder.flush_packet_decoder(self.tables, self.state)
        return self.read(**options)

    def decode_in_order(self, packets, **options):
        chunks = []
        for packet in packets:
            assert self.push(packet) == 1
            chunks.append(self.read(**options))
        return np.concatenate([*chunks, self.flush(**options)])

    def reassemble(self, packets, tag=ANY_TAG):
        """Return the count or the status of `reassemble_message`, and the packets to push."""
        sizes = np.array(list(map(len, packets)), np.int32)
        rows = np.full((len(packets), sizes.max(initial=0)), 255, np.uint8)
        for row, packet in zip(rows, packets, strict=True):
            row[: len(packet)] = list(packet)
        order, shards = np.full_like(sizes, -1), np.full_like(rows, 255)
        scratch = np.full(SCRATCH_VALUES_PER_PACKET * len(packets), -1, np.int32)
        count = reassemble_message(
            self.tables, self.state, rows, sizes, tag, order, shards, scratch
        )
        return count, [rows[row, : sizes[row]].tobytes() for row in order[: max(count, 0)]]

    def decode_message(self, packets, tag=ANY_TAG):
        count, ordered_packets = self.reassemble(packets, tag)
        assert count > 0
        samples = self.decode_in_order(ordered_packets)
        assert len(samples) == self.state.message_sample_count
        return samples


# Tests share their decoders, which also shows that a state keeps nothing from its earlier input.
get_file_decoder, get_packet_decoder = cache(FileDecoder), cache(PacketDecoder)
