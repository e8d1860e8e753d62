"""The core's file decoder, compared with the frozen files and with Python's threaded decoder."""

import numpy as np
import pytest

import vqspeech
from vqspeech.codec import read_segments
from vqspeech.container.checksums import compute_record_seed
from vqspeech.container.file_format import MetadataHeader
from vqspeech.container.file_parsing import PartHeader
from vqspeech.core.file_decoder import read_file, read_file_continuation
from vqspeech.core.file_inspection import inspect_file, inspect_part
from vqspeech.core.status import STATUS_MESSAGES, Status
from vqspeech.synthesis.crossfade import apply_crossfade

from ..formats import frozen
from .fuzzing import pack_record
from .host import get_file_decoder

FORMATS = frozen.V1.parent
SPEECH = (frozen.V1 / "bundled.vqs").read_bytes()
JOINED = (FORMATS / "v2" / "joined.vqs").read_bytes()
UNDAMAGED_CASES = {
    name: case
    for name, case in frozen.EXPECTED["cases"].items()
    if not {"tag", "damaged_bytes"} & case.keys()
}


@pytest.fixture
def decoder():
    return get_file_decoder(vqspeech.Codebook.load("speech-1"))


def repeat_first_segment(data, count):
    """Return a file with `count` copies of the first 100 blocks that `data` codes."""
    codebook, (segment, *_) = read_segments(data)
    seed = compute_record_seed(codebook.identity, 1)
    sample_count = 100 * codebook.config.block_samples
    return data[:5] + b"".join(
        pack_record(seed, 100 * index, sample_count, index == count - 1, segment.payload)
        for index in range(count)
    )


@pytest.mark.parametrize("name", UNDAMAGED_CASES)
def test_frozen_file_matches_reference_and_python(name):
    case = UNDAMAGED_CASES[name]
    codebook, (data,) = frozen.load_codebook(case["codebook"]), frozen.read_chunks(case)
    samples = get_file_decoder(codebook).decode(data)
    assert len(samples) == case["sample_count"]
    for _, error, tolerance in frozen.compute_range_errors(case, samples):
        assert error <= tolerance
    np.testing.assert_array_equal(samples, vqspeech.decode(data, codebook=codebook)[0])


@pytest.mark.parametrize(
    ("name", "stem"),
    [
        (name, path.stem)
        for name in frozen.BUNDLED
        for path in sorted((FORMATS / name).glob("*.vqs"))
    ],
)
def test_frozen_file_of_bundled_codebook_matches_reference_and_python(name, stem):
    data = (FORMATS / name / f"{stem}.vqs").read_bytes()
    samples = get_file_decoder(vqspeech.Codebook.load(name)).decode(data)
    expected = np.load(FORMATS / name / f"{stem}.npy").astype(float) / frozen.STORED_GAIN
    error = frozen.compute_waveform_error(samples, expected, frozen.QUANTIZATION_ERROR[".flac"])
    assert error <= frozen.POSTFILTER_TOLERANCE
    np.testing.assert_array_equal(samples, vqspeech.decode(data)[0])


def test_embedded_codebook_is_located_and_skipped():
    data, part = (FORMATS / "v2" / "embedded.vqs").read_bytes(), PartHeader()
    assert inspect_part(data, 0, part) == len(data)
    codebook = vqspeech.Codebook.from_bytes(data[part.codebook_offset :][: part.codebook_bytes])
    assert part.identity_prefix.to_bytes(2) == codebook.identity[:2]
    np.testing.assert_array_equal(get_file_decoder(codebook).decode(data), vqspeech.decode(data)[0])


@pytest.mark.parametrize("chunk_size", [1, 333, 100_000])
def test_chained_streams_match_python_for_any_read_size(decoder, chunk_size):
    empty = (frozen.V1 / "empty.vqs").read_bytes()
    all_preroll = MetadataHeader(preroll_blocks=1000).pack() + SPEECH
    seed = compute_record_seed(decoder.tables.identity, 1)
    short = SPEECH[:5] + pack_record(seed, 0, 30, True, b"\xc5\x17")
    data = JOINED + empty + all_preroll + short + JOINED
    assert inspect_file(data, PartHeader()) == 9
    samples = decoder.decode(data, chunk_size=chunk_size)
    np.testing.assert_array_equal(samples, vqspeech.decode(data)[0])


@pytest.mark.parametrize("path", ["v1/bundled.vqs", "wideband-1/call.vqs"])
def test_seek_matches_python(path):
    long_part = repeat_first_segment((FORMATS / path).read_bytes(), 3)
    data = long_part + vqspeech.trim(long_part, start=5, end=7, exact=True)
    decoder = get_file_decoder(read_segments(long_part)[0])
    rate = decoder.tables.sample_rate
    assert decoder.open(data) == 14 * rate
    for start in 11.99, 0.5, 12.0, 10.0, 12.002, 13.75, 0.0:
        assert decoder.seek(round(start * rate)) == Status.OK
        expected, _ = vqspeech.decode(data, start=start, end=start + 0.25)
        np.testing.assert_array_equal(decoder.read(max_count=rate // 4), expected)
        assert decoder.state.position == round((start + 0.25) * rate)
    assert decoder.seek(14 * rate) == Status.OK and len(decoder.read()) == 0
    assert decoder.seek(-1) == decoder.seek(14 * rate + 1) == Status.INVALID_ARGUMENT


def test_seek_in_a_three_hour_file_matches_python(decoder):
    data = repeat_first_segment(SPEECH, 2700)
    assert decoder.open(data) == 3 * 3600 * 8000
    decoder.seek(10_799 * 8000)
    np.testing.assert_array_equal(decoder.read(), vqspeech.decode(data, start=10_799)[0])


def test_runs_of_two_models_match_python(decoder):
    data = SPEECH + (FORMATS / "narrowband-1" / "call.vqs").read_bytes()
    continuation = np.zeros(80, np.float32)
    first_count = decoder.open(data)
    arguments = decoder.tables, decoder.state
    assert decoder.state.end_offset == len(SPEECH)
    assert read_file_continuation(*arguments, continuation) == Status.INVALID_STATE
    first = decoder.read()
    assert read_file_continuation(*arguments, continuation[1:]) == Status.BUFFER_TOO_SMALL
    assert read_file_continuation(*arguments, continuation) == 80
    next_decoder = get_file_decoder(vqspeech.Codebook.load("narrowband-1"))
    next_decoder.open(data, len(SPEECH), first_count / 8000)
    second = next_decoder.read()
    apply_crossfade(second, 0, continuation)
    np.testing.assert_array_equal(np.concatenate([first, second]), vqspeech.decode(data)[0])


def replace_byte(data, offset, value):
    return data[:offset] + bytes([value]) + data[offset + 1 :]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", Status.NOT_A_VQS_FILE),
        (b"RIFF" + SPEECH, Status.NOT_A_VQS_FILE),
        (replace_byte(SPEECH, 2, 3), Status.UNSUPPORTED_VERSION),
        ((frozen.V1 / "small.vqs").read_bytes(), Status.WRONG_MODEL),
        (replace_byte(SPEECH, 2, 0), Status.DAMAGED),
        (replace_byte(SPEECH, 3, SPEECH[3] ^ 1), Status.DAMAGED),
        (replace_byte(SPEECH, 50, SPEECH[50] ^ 1), Status.DAMAGED),
        (replace_byte(JOINED, 4, JOINED[4] ^ 1), Status.DAMAGED),
        (replace_byte(JOINED, 16, JOINED[16] ^ 1), Status.DAMAGED),
        (SPEECH + b"trailing bytes", Status.DAMAGED),
        (MetadataHeader(preceding_stream_count=1).pack() + SPEECH, Status.MISSING_PARTS),
    ],
    ids=lambda value: getattr(value, "name", "file"),
)
def test_error_code_names_the_cause_and_closes_the_file(decoder, data, expected):
    decoder.open(SPEECH)
    assert decoder.open(data) == expected
    assert len(decoder.read()) == 0


def test_every_truncation_is_reported(decoder):
    data = vqspeech.join([JOINED])
    second_offset = inspect_part(data, 0, PartHeader())
    part_offsets = second_offset, inspect_part(data, second_offset, PartHeader())
    for length in range(1, len(data)):
        expected = Status.MISSING_PARTS if length in part_offsets else Status.TRUNCATED
        assert decoder.open(data[:length]) == expected
        assert inspect_file(data[:length], PartHeader()) == expected


def test_data_that_is_shorter_than_at_opening_is_an_error(decoder):
    decoder.open(SPEECH)
    output = np.zeros(100, np.float32)
    assert read_file(decoder.tables, decoder.state, SPEECH[:20], output) == Status.TRUNCATED


def test_every_status_has_a_message():
    assert STATUS_MESSAGES.keys() == set(Status)
