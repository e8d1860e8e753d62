"""The error codes and the reuse of the core's frame decoder, on which `FrameDecoder` is built."""

import numpy as np
import pytest

import vqspeech
from vqspeech.core.decoder_tables import build_decoder_tables
from vqspeech.core.frame_decoder import (
    configure_frame_decoder,
    create_frame_decoder,
    decode_frame,
    flush_frame_decoder,
    push_frame,
)
from vqspeech.core.frame_format import FrameOptions
from vqspeech.core.status import Status

from .fuzzing import FORMATS, read_hex_lines


def create_decoder(source="speech-1"):
    codebook = vqspeech.Codebook.load(source)
    return build_decoder_tables(codebook), create_frame_decoder(codebook)


def decode_frames(decoder, frames, bitrate, frame_ms):
    configure_frame_decoder(*decoder, FrameOptions(8000, bitrate, frame_ms))
    output = np.zeros(decoder[1].max_output_samples, np.float32)
    chunks = [output[: push_frame(*decoder, frame, output)].copy() for frame in frames]
    return np.concatenate([*chunks, output[: flush_frame_decoder(*decoder, output)]])


def test_configuration_discards_the_previous_stream():
    decoder, frames = create_decoder(), [b"", *read_hex_lines("links/frames-700-80.hex"), b""]
    expected = decode_frames(decoder, frames, 700, 80)
    assert len(expected) == 640 * len(frames) and expected.std() > 0.01
    decode_frames(decoder, [b"\xff" * 8] * 20, 1600, 40)
    np.testing.assert_array_equal(decode_frames(decoder, frames, 700, 80), expected)


@pytest.mark.parametrize(
    ("source", "bitrate", "frame_ms", "expected"),
    [
        ("speech-1", 1200, 50, Status.INVALID_ARGUMENT),
        ("speech-1", 1200, 440, Status.INVALID_ARGUMENT),
        ("speech-1", 9600, 80, Status.INVALID_ARGUMENT),
        ("speech-1", 700, 40, Status.BUDGET_TOO_SMALL),
        (FORMATS / "v1" / "classic.vqb", 1200, 80, Status.FIXED_RATE_MODEL),
    ],
)
def test_invalid_settings_leave_the_decoder_closed(source, bitrate, frame_ms, expected):
    decoder = create_decoder(source)
    assert configure_frame_decoder(*decoder, FrameOptions(8000, bitrate, frame_ms)) == expected
    assert decode_frame(*decoder, b"", np.zeros(10_000, np.float32)) == Status.INVALID_STATE


def test_wrong_buffer_lengths_are_rejected():
    decoder = create_decoder()
    assert configure_frame_decoder(*decoder, FrameOptions(8000, 1200, 80)) == Status.OK
    output = np.zeros(decoder[1].max_output_samples, np.float32)
    assert decode_frame(*decoder, bytes(11), output) == Status.INVALID_ARGUMENT
    assert decode_frame(*decoder, bytes(12), output[1:]) == Status.BUFFER_TOO_SMALL
    assert flush_frame_decoder(*decoder, output[1:]) == Status.BUFFER_TOO_SMALL
