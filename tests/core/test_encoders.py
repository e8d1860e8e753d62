"""The encoder core, driven as the C library drives it, against the Python interfaces."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest

from vqspeech import Encoder, FrameEncoder, decode, decode_packets, encode, encode_packets
from vqspeech.audio import resample
from vqspeech.codebook import resolve_codebook
from vqspeech.codec import encode_stream
from vqspeech.codec.message_tags import GeneratedTag
from vqspeech.container.constants import MAX_PACKET_BLOCKS, MAX_PACKET_BYTES, MAX_RECORD_SAMPLES
from vqspeech.core.encoder_state import configure_encoder, create_encoder_state
from vqspeech.core.file_encoder import compute_file_capacity, encode_file
from vqspeech.core.layout import MAX_SEGMENT_MS
from vqspeech.core.message_encoder import encode_message, plan_message
from vqspeech.core.segment_encoder import build_encoder_tables
from vqspeech.core.status import Status
from vqspeech.core.stream_encoder import (
    end_encoder_input,
    get_segment_samples,
    read_encoder_output,
    start_file_stream,
    start_frame_stream,
    start_packet_stream,
    write_encoder_input,
)

FROZEN_DIRECTORY = Path(__file__).parents[1] / "formats" / "v1"
FIXED_RATE = str(FROZEN_DIRECTORY / "classic.vqb")
NARROWBAND, WIDEBAND = "narrowband-2", "wideband-2"
TAG = 9


@cache
def get_core(name):
    """Return the tables and one state of a codebook. Tests share the state, as a C caller may."""
    codebook = resolve_codebook(name)
    return build_encoder_tables(codebook), create_encoder_state(codebook)


def configure_core(name, bitrate=0, quality=0.0, denoise=True):
    assert configure_encoder(*get_core(name), bitrate, quality, denoise) == Status.OK
    return get_core(name)


def prepare_input(talk, name, sample_count):
    """Return `sample_count` samples of speech at the rate of the codebook `name`, and that rate."""
    sample_rate = resolve_codebook(name).config.sample_rate
    return resample(talk[4000:][:sample_count], 8000, sample_rate)[:sample_count], sample_rate


def run_stream(core, max_output_bytes, chunks):
    output, outputs = np.full(max_output_bytes, 0xAA, np.uint8), []

    def read_outputs():
        while size := read_encoder_output(*core, output):
            assert size > 0
            outputs.append(output[:size].tobytes())

    for chunk in chunks:
        offset = 0
        while offset < len(chunk):
            offset += write_encoder_input(*core, chunk[offset:])
            read_outputs()
    assert end_encoder_input(*core) == Status.OK
    read_outputs()
    return outputs


def run_file(core, samples, max_bytes=0):
    output = np.full(compute_file_capacity(*core, len(samples), max_bytes), 0xAA, np.uint8)
    return output[: encode_file(*core, samples, max_bytes, output)].tobytes()


@pytest.mark.parametrize(
    ("name", "sample_count", "options"),
    [
        (NARROWBAND, 0, {}),
        (NARROWBAND, 1, {}),
        (NARROWBAND, 130_000, {"bitrate": 600}),
        (NARROWBAND, 20_000, {"quality": 4.0, "denoise": False}),
        (WIDEBAND, 140_000, {"bitrate": 1100}),
        (FIXED_RATE, 20_001, {}),
    ],
)
def test_file_matches_encode(talk, name, sample_count, options):
    samples, sample_rate = prepare_input(talk, name, sample_count)
    expected = encode(samples, sample_rate, codebook=name, **options)
    core = configure_core(name, **options)
    assert run_file(core, samples) == expected
    records = run_stream(core, start_file_stream(*core, 0), np.array_split(samples, 7))
    assert b"".join(records) == expected


def test_live_file_matches_encode_stream(talk):
    samples, core = talk[:20_000], configure_core(NARROWBAND)
    expected = list(encode_stream([samples], 8000, segment_ms=440, codebook=NARROWBAND))
    assert run_stream(core, start_file_stream(*core, 440), [samples]) == expected


@pytest.mark.parametrize(("max_bytes", "bitrate"), [(1000, 0), (1000, 300), (10**6, 0)])
def test_byte_budget_matches_encode_after_further_passes(talk, max_bytes, bitrate):
    samples = np.concatenate([np.zeros(80_000, np.float32), talk[:50_000]])
    options = {"max_bytes": max_bytes, "bitrate": bitrate or None, "codebook": NARROWBAND}
    data = run_file(configure_core(NARROWBAND, bitrate), samples, max_bytes)
    assert data == encode(samples, 8000, denoise=True, **options)
    assert bitrate or len(data) > 900


@pytest.mark.parametrize(
    ("name", "sample_count", "limits", "tag"),
    [
        (NARROWBAND, 0, {"loss": 0.1}, TAG),
        (NARROWBAND, 30_001, {}, GeneratedTag(TAG)),
        (NARROWBAND, 30_001, {"packet_bytes": 60, "loss": 0.2}, TAG),
        (NARROWBAND, 20_000, {"packet_ms": 400}, TAG),
        (WIDEBAND, 40_000, {"max_packets": 3}, TAG),
        (FIXED_RATE, 20_001, {"loss": 0.2}, GeneratedTag(TAG)),
    ],
)
def test_message_matches_encode_packets(talk, name, sample_count, limits, tag):
    (samples, sample_rate), core = prepare_input(talk, name, sample_count), configure_core(name)
    arguments = (limits.get(key, 0) for key in ("packet_bytes", "packet_ms", "max_packets", "loss"))
    count = plan_message(*core, sample_count, *arguments, tag, isinstance(tag, GeneratedTag))
    packets = np.full((count, limits.get("packet_bytes", 200)), 0xAA, np.uint8)
    sizes = np.zeros(count, np.int32)
    assert encode_message(*core, samples, packets, sizes) == count
    expected = encode_packets(samples, sample_rate, codebook=name, tag=tag, **limits)
    assert [row[:size].tobytes() for row, size in zip(packets, sizes, strict=True)] == expected


@pytest.mark.parametrize(
    ("name", "loss"), [(NARROWBAND, 0.0), (NARROWBAND, 0.2), (WIDEBAND, 0.2), (FIXED_RATE, 0.0)]
)
def test_live_packets_match_encoder(talk, split_randomly, name, loss):
    (samples, sample_rate), core = prepare_input(talk, name, 20_001), configure_core(name)
    encoder = Encoder(sample_rate, packet_ms=240, loss=loss, tag=TAG, codebook=name)
    packet_bytes = start_packet_stream(*core, 0, 240, loss, TAG, False)
    packets = run_stream(core, packet_bytes, split_randomly(samples, 50))
    assert packets == encoder.push(samples) + encoder.flush()


@pytest.mark.parametrize(("name", "frame_ms"), [(NARROWBAND, 40), (WIDEBAND, 80)])
def test_bare_frames_match_frame_encoder(talk, split_randomly, name, frame_ms):
    (samples, sample_rate), core = prepare_input(talk, name, 20_001), configure_core(name, 1600)
    encoder = FrameEncoder(sample_rate, 1600, frame_ms, codebook=name)
    assert start_frame_stream(*core, frame_ms) == encoder.frame_bytes
    frames = run_stream(core, encoder.frame_bytes, split_randomly(samples, 50))
    assert frames == encoder.push(samples) + encoder.flush()


def test_nan_samples_are_encoded_as_zeros(talk):
    core, samples = configure_core(NARROWBAND), talk[:8000].copy()
    samples[::100] = np.nan
    assert run_file(core, samples) == run_file(core, np.nan_to_num(samples))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (configure_encoder, (249, 0.0, True)),
        (configure_encoder, (16_001, 0.0, True)),
        (configure_encoder, (0, 0.0, 3)),
        (configure_encoder, (0, 0.5, True)),
        (configure_encoder, (0, np.nan, True)),
        (start_file_stream, (199,)),
        (start_file_stream, (-1,)),
        (start_packet_stream, (7, 0, 0.0, TAG, True)),
        (start_packet_stream, (65_536, 0, 0.0, TAG, True)),
        (start_packet_stream, (0, 100, 0.0, TAG, True)),
        (start_packet_stream, (0, 0, 0.8, TAG, True)),
        (start_packet_stream, (0, 0, np.nan, TAG, True)),
        (start_packet_stream, (0, 0, 0.0, 65_536, True)),
        (start_frame_stream, (50,)),
        (start_frame_stream, (440,)),
        (compute_file_capacity, (-1, 0)),
        (compute_file_capacity, (8000, -1)),
        (plan_message, (-1, 0, 0, 0, 0.0, TAG, True)),
        (plan_message, (8000, -1, 0, 0, 0.0, TAG, True)),
        (plan_message, (8000, 0, -1, 0, 0.0, TAG, True)),
        (plan_message, (8000, 0, 0, -1, 0.0, TAG, True)),
        (plan_message, (8000, 0, 200, 0, np.nan, TAG, True)),
        (plan_message, (8000, 0, 0, 0, 0.0, -1, True)),
    ],
)
def test_option_out_of_range_is_an_invalid_argument(function, arguments):
    assert function(*configure_core(NARROWBAND), *arguments) == Status.INVALID_ARGUMENT


def test_infeasible_limits_give_error_codes():
    core = configure_core(NARROWBAND, 250)
    assert start_file_stream(*core, 200) == Status.BUDGET_TOO_SMALL
    assert start_packet_stream(*core, 8, 0, 0.0, TAG, True) == Status.BUDGET_TOO_SMALL
    assert start_frame_stream(*core, 80) == Status.BUDGET_TOO_SMALL
    assert compute_file_capacity(*core, 80_000, 100) == Status.BUDGET_TOO_SMALL
    assert plan_message(*core, 80_000, 0, 0, 1, 0.0, TAG, True) == Status.BUDGET_TOO_SMALL
    assert compute_file_capacity(*core, 1 << 62, 0) == Status.TOO_LONG
    assert plan_message(*core, 1 << 62, 0, 0, 0, 0.0, TAG, True) == Status.TOO_LONG
    assert plan_message(*core, 1 << 38, 0, 2000, 0, 0.0, TAG, True) == Status.TOO_LONG


def test_variable_rate_options_are_rejected_at_a_fixed_rate():
    core = configure_core(FIXED_RATE)
    assert configure_encoder(*core, 0, 5.0, True) == Status.FIXED_RATE_MODEL
    assert start_packet_stream(*core, 0, 0, 0.2, TAG, True) == Status.FIXED_RATE_MODEL
    assert start_frame_stream(*core, 80) == Status.FIXED_RATE_MODEL


def test_calls_out_of_order_are_an_invalid_state():
    core, samples = configure_core(NARROWBAND), np.zeros(10, np.float32)
    packets, sizes = np.zeros((1, 200), np.uint8), np.zeros(1, np.int32)
    assert write_encoder_input(*core, samples) == Status.INVALID_STATE
    assert read_encoder_output(*core, packets[0]) == Status.INVALID_STATE
    assert end_encoder_input(*core) == Status.INVALID_STATE
    assert start_frame_stream(*core, 0) == 12
    assert encode_message(*core, samples, packets, sizes) == Status.INVALID_STATE
    assert end_encoder_input(*core) == Status.OK
    assert write_encoder_input(*core, samples) == Status.INVALID_STATE


def test_small_buffers_are_rejected_without_losing_output(talk):
    core, samples = configure_core(NARROWBAND), talk[:4000]
    output, sizes = np.zeros(compute_file_capacity(*core, 4000, 0), np.uint8), np.zeros(1, np.int32)
    assert encode_file(*core, samples, 0, output[1:]) == Status.BUFFER_TOO_SMALL
    assert plan_message(*core, 4000, 0, 0, 0, 0.0, TAG, True) == 1
    for shape in ((0, 200), (1, 199)):
        packets = np.zeros(shape, np.uint8)
        assert encode_message(*core, samples, packets, sizes) == Status.BUFFER_TOO_SMALL
    assert encode_message(*core, samples[1:], packets, sizes) == Status.INVALID_ARGUMENT
    frame_bytes = start_frame_stream(*core, 0)
    assert write_encoder_input(*core, samples) == 4000
    assert read_encoder_output(*core, output[: frame_bytes - 1]) == Status.BUFFER_TOO_SMALL
    assert len(run_stream(core, frame_bytes, [])) == 7


@pytest.mark.parametrize("codebook_name", ["small", "wideband", "classic-24", "speaker"])
def test_longest_segments_fit_the_state(talk, codebook_name):
    name = str(FROZEN_DIRECTORY / f"{codebook_name}.vqb")
    config, core = resolve_codebook(name).config, configure_core(name)
    sample_count = max(3 * MAX_PACKET_BLOCKS * config.block_samples, 2 * MAX_RECORD_SAMPLES)
    samples, loss = np.resize(talk, sample_count), 0.0 if config.fixed_rate else 0.2
    records = run_stream(core, start_file_stream(*core, MAX_SEGMENT_MS), [samples])
    assert len(decode(b"".join(records), codebook=name)[0]) == sample_count
    packet_bytes = start_packet_stream(*core, MAX_PACKET_BYTES, 0, loss, TAG, True)
    assert get_segment_samples(core[1]) == MAX_PACKET_BLOCKS * config.block_samples
    packets = run_stream(core, packet_bytes, [samples])
    assert len(decode_packets(packets, codebook=name)[0]) == sample_count
