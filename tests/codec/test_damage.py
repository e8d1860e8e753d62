import contextlib

import numpy as np
import pytest

from vqspeech.codebook import resolve_codebook
from vqspeech.codec import (
    Decoder,
    decode,
    decode_packets,
    decode_stream,
    describe,
    encode,
    encode_stream,
    missing_spans,
    salvage,
)
from vqspeech.codec.arguments import get_stream_info
from vqspeech.container.file_format import serialize_record
from vqspeech.container.packet_format import Packet
from vqspeech.container.segment import Segment
from vqspeech.errors import VQSpeechError

from ..container.packing import serialize_packet


@pytest.fixture(scope="module")
def records(talk):
    return list(encode_stream([talk[:32000]], 8000, bitrate=600, segment_ms=1000))


@pytest.mark.parametrize("read_input", [decode, describe])
def test_every_truncation_and_bit_flip_raises(records, read_input):
    data = b"".join(records)
    damaged = [data[:length] for length in range(len(data))]
    damaged += [
        (int.from_bytes(data) ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data))
    ]
    for variant in damaged:
        with pytest.raises(VQSpeechError):
            read_input(variant)


@pytest.mark.parametrize("read_input", [decode, salvage])
def test_error_names_a_wrong_codebook_or_file_type(talk, records, fixed_rate_codebook, read_input):
    with pytest.raises(VQSpeechError, match="another codebook"):
        read_input(b"".join(records), codebook=fixed_rate_codebook)
    with pytest.raises(VQSpeechError, match="another codebook"):
        read_input(encode(talk[:800], 8000, codebook=fixed_rate_codebook))
    with pytest.raises(VQSpeechError, match="this is a codebook"):
        read_input(fixed_rate_codebook.to_bytes())
    with pytest.raises(VQSpeechError, match="empty"):
        read_input(b"")


def test_salvage_preserves_the_timing_of_undamaged_segments(records):
    undamaged, _ = decode(b"".join(records))
    data = b"".join([records[0], bytes(len(records[1])), *records[2:]])
    samples, _, missing = salvage(data)
    assert (missing.spans, missing.ended, missing.complete) == (((1.0, 2.0),), True, False)
    assert len(samples) == len(undamaged)
    np.testing.assert_allclose(samples[:6400], undamaged[:6400], atol=1e-5)
    assert not samples[8800:15200].any()
    assert samples[17600:].std() == pytest.approx(undamaged[17600:].std(), rel=0.05)
    stream = decode_stream([data], salvage=True)
    np.testing.assert_array_equal(np.concatenate(list(stream)), samples)
    assert (stream.missing, stream.damaged_bytes) == (missing, len(records[1]))


def test_salvage_works_without_the_header_and_the_last_record(records):
    samples, _, missing = salvage(b"".join(records)[20:-1])
    assert (missing.spans, missing.ended, missing.heard_seconds) == (((0.0, 1.0),), False, 3.0)
    assert len(samples) == 24000


@pytest.mark.slow
def test_salvage_rejects_an_endless_input_of_another_format():
    with pytest.raises(VQSpeechError, match=r"not a \.vqs"):
        decode_stream(iter(lambda: b"RIFF" * 4096, None), salvage=True)


def test_gap_limit_prevents_hours_of_output_from_a_few_bytes():
    info = get_stream_info(resolve_codebook("speech-1"))
    late_segment = Segment(25 * 3600, 320, True, b"")
    with pytest.raises(VQSpeechError, match="no undamaged segment"):
        salvage(
            serialize_record(Segment(0, 0, False, b""), info) + serialize_record(late_segment, info)
        )
    packet = serialize_packet(Packet(0, 5, late_segment), info)
    for read_input in (decode_packets, missing_spans):
        with pytest.raises(VQSpeechError, match="60 minutes missing"):
            read_input([packet])
    decoder = Decoder(reorder=0)
    assert len(decoder.push(packet)) == 320
    assert decoder.missing.spans == ((0, 3600),)


def test_output_over_the_array_limit_is_rejected():
    info = get_stream_info(resolve_codebook("speech-1"))
    segments = [Segment(400 * index, 128_000, index == 4999, b"") for index in range(5000)]
    with pytest.raises(VQSpeechError, match="decode_stream"):
        decode(b"".join(serialize_record(segment, info) for segment in segments))


@pytest.mark.parametrize("fixed_rate", [False, True])
def test_random_records_with_valid_checksums_decode_or_raise(fixed_rate_codebook, fixed_rate):
    codebook = fixed_rate_codebook if fixed_rate else resolve_codebook("speech-1")
    info, rng = get_stream_info(codebook), np.random.default_rng(1)
    decoded = []
    for _ in range(60):
        block_count = int(rng.integers(1, 12))
        full_sample_count = block_count * info.block_samples
        segments = []
        for index in range(count := int(rng.integers(1, 4))):
            is_last = (index == count - 1) != (rng.random() < 0.1)
            sample_count = (
                int(rng.choice([0, 1, full_sample_count, rng.integers(full_sample_count)]))
                if is_last
                else full_sample_count
            )
            position = int(rng.integers(5)) if rng.random() < 0.2 else index
            payload = rng.bytes(int(rng.choice([0, 1, 30, 3000])))
            segments.append(Segment(position * block_count, sample_count, is_last, payload))
        data = b"".join(serialize_record(segment, info) for segment in segments)
        packets = [serialize_packet(Packet(0, block_count, segment), info) for segment in segments]
        for read_input, coded_input in ((decode, data), (salvage, data), (decode_packets, packets)):
            with contextlib.suppress(VQSpeechError):
                decoded.append(read_input(coded_input, codebook=codebook)[0])
    assert len(decoded) > 100
    assert np.isfinite(np.concatenate(decoded)).all()
