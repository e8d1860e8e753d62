"""Frozen files of version 2, compared with the version 1 files that they were made from."""

import numpy as np

import vqspeech
from vqspeech.codec.file_reader import FileReader

from . import frozen

V2 = frozen.V1.with_name("v2")


def read_symbols_by_stream(data):
    for stream in FileReader([data], None).read_streams():
        codebook, count_blocks = stream.codebook, stream.codebook.config.count_blocks
        symbols = [
            frozen.read_symbols(segment.payload, count_blocks(segment.sample_count), codebook)[1]
            for segment in stream.read_segments()
        ]
        yield np.concatenate(symbols)[stream.metadata.preroll_blocks :]


def test_chained_trimmed_streams_keep_symbols_and_tags():
    data = (V2 / "joined.vqs").read_bytes()
    description = vqspeech.describe(data)
    assert description["tags"] == {"title": "Zoë, 東京", "note": "a=b\nc", "date": "1998"}
    assert description["samples"] == len(vqspeech.decode(data)[0]) == 35 * 320
    (original,) = read_symbols_by_stream((frozen.V1 / "bundled.vqs").read_bytes())
    expected = original[10:30], original[:10], original[20:25]
    for actual, blocks in zip(read_symbols_by_stream(data), expected, strict=True):
        np.testing.assert_array_equal(actual, blocks)


def test_file_with_embedded_codebook_decodes():
    plain = (frozen.V1 / "classic.vqs").read_bytes()
    expected, _ = vqspeech.decode(plain, codebook=frozen.V1 / "classic.vqb")
    np.testing.assert_array_equal(vqspeech.decode((V2 / "embedded.vqs").read_bytes())[0], expected)
