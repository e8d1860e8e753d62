"""The inputs of `StreamDecoder`, segments and parameters, must give the same samples."""

import numpy as np
import pytest

import vqspeech
from vqspeech.codec import read_segments
from vqspeech.codec.decoder import StreamDecoder


@pytest.fixture(scope="module")
def recording(talk):
    """Return the codebook, the segments and their parameters. The last block is partial."""
    chunks = vqspeech.encode_stream([talk[:20001]], 8000, segment_ms=1000)
    codebook, segments = read_segments(b"".join(chunks))
    count_blocks = codebook.config.count_blocks
    parameters = [
        codebook.payload_model.decode(segment.payload, count_blocks(segment.sample_count))
        for segment in segments
    ]
    return codebook, segments, parameters


@pytest.mark.parametrize("sample_rate", [8000, 44100])
def test_parameters_synthesize_to_the_samples_of_their_segments(recording, sample_rate):
    codebook, segments, parameters = recording
    expected = StreamDecoder(codebook, sample_rate).decode_to_array(segments)
    actual = StreamDecoder(codebook, sample_rate).synthesize_to_array(parameters, 20001)
    assert len(expected) == round(20001 * sample_rate / 8000) and expected.std() > 0.01
    np.testing.assert_array_equal(actual, expected)


def test_incremental_decoding_matches_one_batch_and_flushes_once(recording):
    codebook, segments, _ = recording
    decoder = StreamDecoder(codebook)
    chunks = [chunk for segment in segments for chunk in decoder.decode_segments([segment])]
    expected = StreamDecoder(codebook).decode_to_array(segments)
    np.testing.assert_array_equal(np.concatenate(chunks), expected)
    assert list(decoder.flush()) == []
