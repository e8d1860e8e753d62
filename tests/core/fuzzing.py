"""Seeded mutation of files, packets and frames. As a script, this runs the named fuzzer.

Each input must give an error code or finite samples, and the core must accept the same inputs as
Python's readers.
"""

import binascii
import sys
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np

import vqspeech
from vqspeech.codec import read_segments
from vqspeech.codec.arguments import get_stream_info
from vqspeech.codec.file_reader import FileReader
from vqspeech.container.file_parsing import MetadataEntry, PartHeader, parse_metadata_entry
from vqspeech.container.packet_format import unpack_packet
from vqspeech.core import frame_decoder
from vqspeech.core.decoder_tables import build_decoder_tables
from vqspeech.core.file_decoder import read_file
from vqspeech.core.file_inspection import inspect_file, inspect_part
from vqspeech.core.frame_format import FrameOptions
from vqspeech.core.status import Status
from vqspeech.errors import VQSpeechError

from .host import FileDecoder, PacketDecoder

FORMATS = Path(__file__).parents[1] / "formats"
CODEBOOKS = ("speech-1", "wideband-1", FORMATS / "v1/classic-24.vqb", FORMATS / "v1/wideband.vqb")
# The frozen files from which mutation starts, for each of `CODEBOOKS`.
SEED_FILES = (
    ("v2/joined.vqs", "v1/many-segments.vqs", "v1/limits.vqs", "v1/empty.vqs"),
    ("wideband-1/rising.vqs", "wideband-1/unvoiced.vqs"),
    ("v1/classic-24.vqs",),
    ("v1/wideband.vqs",),
)
WAVEFORM_CODEBOOKS = ("wideband-2", "narrowband-2")
SPEECH_PATH = Path(__file__).parents[2] / "corpora" / "sample" / "reader" / "0870.wav"
# The version of each frozen message of speech-1.
SEED_MESSAGES = {
    "v1/lost-packets.hex": 1,
    "v1/long-last-packet.hex": 1,
    "links/copies.hex": 2,
    "links/parity.hex": 2,
    "v3/parity.hex": 3,
}
EXTREME_BYTES = (0, 1, 2, 6, 0x3F, 0x40, 0x7F, 0x80, 0xC0, 0xFE, 0xFF)
MAX_READ_SAMPLES = 20_000


def read_hex_lines(name):
    return list(map(bytes.fromhex, (FORMATS / name).read_text().split()))


def append_file_checksum(seed, body):
    return body + (zlib.crc32(body, seed) % 2**24).to_bytes(3)


def append_packet_checksum(identity, version, body):
    crc = binascii.crc_hqx(identity + bytes([version]) + body, 0xFFFF)
    return body + (crc ^ 0xFFFF).to_bytes(2)


def pack_record(seed, start_block, sample_count, is_last, payload):
    descriptor = is_last << 31 | (start_block == 0) << 30 | len(payload) << 17 | sample_count
    position = start_block.to_bytes(3) if start_block else b""
    return append_file_checksum(seed, descriptor.to_bytes(4) + position + payload)


def mutate_bytes(rng, data):
    """Return `data` with a few changes, half of which are in the fields at its start."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randint(0, rng.choice([min(len(data), 12), len(data)]))
        match rng.randrange(6):
            case 0:
                del data[start:]
            case 1:
                del data[start : start + rng.randint(1, 8)]
            case 2:
                data[start:start] = rng.randbytes(rng.randint(1, 8))
            case 3:
                count = rng.randint(1, 5)
                data[start : start + count] = [rng.choice(EXTREME_BYTES)] * count
            case _:
                data[start : start + 1] = [sum(data[start : start + 1]) ^ 1 << rng.randrange(8)]
    return bytes(data)


def repair_file_checksums(identity, data):
    """Return `data` with a valid checksum wherever its fields say that there is one."""
    data, seed = bytearray(data), zlib.crc32(identity + b"\1")

    def repair_checksum(start, end, seed=0):
        if end + 3 <= len(data):
            data[start : end + 3] = append_file_checksum(seed, data[start:end])
        return end + 3

    offset, is_last = 0, True
    while offset < len(data):
        if is_last and data[offset + 2 : offset + 3] == b"\2":
            tag_bytes, codebook_bytes = divmod(
                int.from_bytes(data[offset + 5 : offset + 11]), 2**32
            )
            offset = repair_checksum(offset, offset + 11)
            offset = repair_checksum(offset, offset + tag_bytes) if tag_bytes else offset
            offset += codebook_bytes
        offset += 5 * is_last
        descriptor = int.from_bytes(data[offset : offset + 4])
        length = (4 if descriptor >> 30 & 1 else 7) + (descriptor >> 17 & 8191)
        offset, is_last = repair_checksum(offset, offset + length, seed), descriptor >> 31
    return bytes(data)


def create_payload(rng, max_bytes):
    byte_count = rng.choice([0, 1, 20, 300, max_bytes])
    return rng.choice([rng.randbytes(byte_count), bytes([rng.choice(EXTREME_BYTES)]) * byte_count])


def create_extreme_file(rng, codebook):
    """Return a valid file whose fields have extreme values, and whose payload is arbitrary."""
    tags = mutate_bytes(rng, b"=c999999999999+999999999999 \xff\0key=value\0=\0\0=c1+ x")
    fields = b"\xd6S\2" + rng.choice([0, 1, 65535]).to_bytes(2) + len(tags).to_bytes(2) + bytes(4)
    metadata = append_file_checksum(0, fields) + (tags and append_file_checksum(0, tags))
    sample_count = rng.choice([0, 1, codebook.config.block_samples, 5000, 2**17 - 1])
    seed = zlib.crc32(codebook.identity + b"\1")
    record = pack_record(seed, 0, sample_count, True, create_payload(rng, 8191))
    return metadata + b"\xd6S\1" + codebook.identity[:2] + record


def check_finite(samples):
    assert np.isfinite(samples).all()


def check_file(rng, codebook, decoder, data):
    """Inspect, open and read `data`, and return whether it is valid."""
    part, entry, offset = PartHeader(), MetadataEntry(), 0
    for _ in range(inspect_file(data, part)):
        offset, entry_offset = inspect_part(data, offset, part), 0
        tags = data[part.tags_offset :][: part.tag_bytes]
        while entry_offset < len(tags):
            entry_offset = parse_metadata_entry(tags, entry_offset, entry)
            assert 0 <= entry.value_offset <= entry.value_offset + entry.value_bytes <= len(tags)
    inspect_part(data, rng.randint(-2, len(data) + 2), part)
    sample_count = decoder.open(data)
    is_valid = sample_count >= 0 and decoder.state.end_offset == len(data)
    try:
        expected_count = vqspeech.describe(data, codebook=codebook)["samples"]
    except VQSpeechError:
        # Only Python verifies an embedded codebook.
        assert not is_valid or b"\xd6S\2" in data
    else:
        assert is_valid and sample_count == expected_count
    if sample_count >= 0:
        start = rng.choice([0, rng.randint(0, sample_count)])
        assert decoder.seek(start) == Status.OK
        samples = decoder.read(max_count=MAX_READ_SAMPLES)
        assert len(samples) == min(sample_count - start, MAX_READ_SAMPLES)
        check_finite(samples)
        # The caller may break its contract, and pass other bytes than it opened.
        output, other_data = np.zeros(2000, np.float32), mutate_bytes(rng, data)
        decoder.seek(0)
        assert read_file(decoder.tables, decoder.state, other_data, output) <= len(output)
        check_finite(output)
    return is_valid


def fuzz_files(rng, scale):
    for source, names in zip(CODEBOOKS, SEED_FILES, strict=True):
        codebook = vqspeech.Codebook.load(source)
        decoder, files = FileDecoder(codebook), [(FORMATS / name).read_bytes() for name in names]
        files.append(vqspeech.join(files[:1] * 2, tags={"title": "two"}, codebook=codebook))
        valid_count = 0
        for _ in range(100 * scale * len(files)):
            data = mutate_bytes(rng, b"".join(rng.choices(files, k=rng.choice([1, 1, 2]))))
            if rng.random() < 0.6:
                data = repair_file_checksums(codebook.identity, data)
            valid_count += check_file(rng, codebook, decoder, data)
            with suppress(VQSpeechError):
                list(FileReader([data], codebook, salvage=True).read_streams())
        assert valid_count
        for _ in range(20 * scale):
            assert check_file(rng, codebook, decoder, create_extreme_file(rng, codebook))


def create_extreme_packets(rng, identity):
    """Return packets of one message with valid checksums, extreme fields and any payload."""
    blocks_per_packet, packets = rng.choice([1, 2, 255]), []
    for _ in range(3):
        position = rng.choice([bytes([rng.randrange(32)]), b"\xfd\xff\xff\x0f", b"\xfe\xff\x03"])
        body = bytes([0, 1, blocks_per_packet]) + position + rng.choice([b"", b"\0", b"\1"])
        packets.append(append_packet_checksum(identity, 2, body + create_payload(rng, 65_000)))
    return packets


def check_packets(codebook, decoder, packets):
    """Reassemble and decode `packets`, and return whether they form a message."""
    count, ordered_packets = decoder.reassemble(packets)
    # Python recovers from the parity that comes first, and the core from the lowest numbers.
    info = get_stream_info(codebook)
    ascending = sorted(packets, key=lambda data: getattr(unpack_packet(data, info), "sequence", 0))
    try:
        vqspeech.missing_spans(ascending, codebook=codebook, skip_damaged=True)
    except VQSpeechError:
        pass
    else:
        assert count != Status.OTHER_MESSAGE
    if count < 0:
        decoder.reset()
    for packet in ordered_packets or packets:
        result = decoder.push(packet)
        assert result == 1 or count < 0
        samples = decoder.read(max_count=MAX_READ_SAMPLES)
        check_finite(samples)
        if len(samples) == MAX_READ_SAMPLES:
            break
    check_finite(decoder.flush(max_count=MAX_READ_SAMPLES))
    return count > 0


def fuzz_packets(rng, scale):
    codebook = vqspeech.Codebook.load("speech-1")
    decoder, valid_count = PacketDecoder(codebook), 0
    for name, version in 40 * scale * list(SEED_MESSAGES.items()):
        message = read_hex_lines(name)
        packets = rng.sample(message, rng.randint(1, min(len(message), 6)))
        packets += rng.choices(packets, k=rng.randrange(2))
        for index in rng.choices(range(len(packets)), k=rng.randint(1, 2)):
            packets[index] = mutate_bytes(rng, packets[index])
            if rng.random() < 0.8:
                body = packets[index][:-2]
                packets[index] = append_packet_checksum(codebook.identity, version, body)
        valid_count += check_packets(codebook, decoder, packets)
    assert valid_count
    for codebook in map(vqspeech.Codebook.load, CODEBOOKS):
        decoder = PacketDecoder(codebook)
        for _ in range(20 * scale):
            check_packets(codebook, decoder, create_extreme_packets(rng, codebook.identity))


def fuzz_frames(rng, scale):
    for codebook in map(vqspeech.Codebook.load, CODEBOOKS):
        decoder = build_decoder_tables(codebook), frame_decoder.create_frame_decoder(codebook)
        block_ms = round(1000 * codebook.config.block_seconds)
        for _ in range(20 * scale):
            bitrate = rng.choice([-(2**63), 0, 250, 700, 1600, 4800, 4800, 2**63 - 1])
            frame_ms = rng.choice([0, 2**62, *(block_ms * count for count in (1, 2, 2, 10, 11))])
            options = FrameOptions(rng.choice([8000, 44_100, 8001]), bitrate, frame_ms)
            options.variable_size = rng.random() < 0.3
            options.bit_error_rate = rng.choice([0, 0, 0, 0.001, 0.05, np.nan])
            is_open = frame_decoder.configure_frame_decoder(*decoder, options) == 0
            frame_bytes = decoder[1].frame_bytes
            min_bytes = 1 if options.variable_size else frame_bytes
            output = np.zeros(decoder[1].max_output_samples, np.float32)
            for _ in range(15):
                frame = create_payload(rng, 240)
                if rng.random() < 0.7:
                    frame = (240 * frame)[: rng.choice([min_bytes, frame_bytes])]
                count = frame_decoder.push_frame(*decoder, frame, output)
                is_valid = not frame or min_bytes <= len(frame) <= frame_bytes
                assert (count >= 0) == (is_open and is_valid)
                assert (np.abs(output[: max(count, 0)]) <= 1).all()
            assert 0 <= frame_decoder.flush_frame_decoder(*decoder, output) <= len(output)
            check_finite(output)


def fuzz_waveform(rng, scale):
    """Keep the start of a payload, so that it has the waveform flag, and replace the rest."""
    speech, rate = vqspeech.read_audio(SPEECH_PATH)
    for codebook in map(vqspeech.Codebook.load, WAVEFORM_CODEBOOKS):
        decoder, seed = FileDecoder(codebook), zlib.crc32(codebook.identity + b"\1")
        for _ in range(5 * scale):
            samples = speech[rng.randrange(rate) :][: rng.choice([100, 3000, 12_000])]
            bitrate = rng.choice([4800, 16_000])
            data = vqspeech.encode(samples, rate, bitrate=bitrate, codebook=codebook)
            (segment,) = read_segments(data)[1]
            for _ in range(10):
                start = segment.payload[: rng.choice([6, 40, 150, 8191])]
                payload = (start + create_payload(rng, 8191))[:8191]
                mutated = data[:5] + pack_record(seed, 0, segment.sample_count, True, payload)
                assert check_file(rng, codebook, decoder, mutated)
            if len(samples) > 3000:
                trimmed = vqspeech.trim(mutated, start=0.1, end=0.6)
                assert check_file(rng, codebook, decoder, trimmed)


FUZZERS = {
    "files": fuzz_files,
    "packets": fuzz_packets,
    "frames": fuzz_frames,
    "waveform": fuzz_waveform,
}

if __name__ == "__main__":
    # The arguments are the fuzzer's name, the seed, and a multiplier of the number of inputs.
    warnings.simplefilter("ignore")
    FUZZERS[sys.argv[1]](Random(int(sys.argv[2])), int(sys.argv[3]))
