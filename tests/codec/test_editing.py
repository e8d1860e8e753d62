from functools import partial

import numpy as np
import pytest
from pystoi import stoi

import vqspeech
from vqspeech.audio import resample
from vqspeech.codec import decode, describe, encode, join, read_segments, salvage, trim
from vqspeech.codec.file_reader import FileReader
from vqspeech.errors import VQSpeechError


def read_indices(data, codebook=None):
    """Return the indices [blocks, stages] in the file `data`, and its pre-roll in blocks."""
    stream = FileReader([data], codebook).first_stream
    model, config = stream.codebook.payload_model, stream.codebook.config
    rows = []
    for segment in stream.read_segments():
        contents = model.read_contents(segment.payload, config.count_blocks(segment.sample_count))
        rows.append(
            np.hstack(
                [contents.envelope_indices, contents.pitch_indices, *contents.enhancement_indices]
            )
        )
    return np.concatenate(rows), stream.metadata.preroll_blocks


@pytest.fixture(scope="module")
def data(talk):
    return encode(talk, 8000, tags={"title": "Talk", "speaker": "A reader"})


@pytest.mark.parametrize("codebook_name", ["speech-1", "wideband-1", "fixed"])
def test_trim_copies_exactly_the_indices_of_its_range(talk, fixed_rate_codebook, codebook_name):
    codebook = (
        fixed_rate_codebook if codebook_name == "fixed" else vqspeech.Codebook.load(codebook_name)
    )
    config = codebook.config
    data = encode(talk[: 17 * 8000], 8000, codebook=codebook, bitrate=2000)
    trimmed = trim(data, start=7.013, end=13.031, codebook=codebook)
    first, last = (round(seconds / config.block_seconds) for seconds in (7.013, 13.031))
    kept, preroll_blocks = read_indices(trimmed, codebook)
    np.testing.assert_array_equal(
        kept[preroll_blocks:], read_indices(data, codebook)[0][first:last]
    )
    full_output, rate = decode(data, codebook=codebook)
    expected = full_output[first * config.block_samples : last * config.block_samples]
    samples, _ = decode(trimmed, codebook=codebook)
    assert len(samples) == len(expected)
    # The noise and the phases differ, so each output is scored against the original.
    original = resample(talk, 8000, rate)[first * config.block_samples :][: len(expected)]
    assert stoi(original, samples, rate) == pytest.approx(stoi(original, expected, rate), abs=0.02)
    prefix, _ = decode(trim(data, end=3, codebook=codebook), codebook=codebook)
    np.testing.assert_allclose(prefix[: -rate // 4], full_output[: 3 * rate - rate // 4], atol=1e-5)
    assert (preroll_blocks == 0) == (codebook_name == "fixed")


def test_trim_without_metadata_writes_a_version_1_file(talk):
    plain = encode(talk, 8000)
    assert trim(plain) == plain
    for time_range in ({"end": 3}, {"start": 10, "end": 13}):
        trimmed = trim(plain, **time_range)
        assert (describe(trimmed)["format_version"], describe(trimmed)["seconds"]) == (1, 3)
        assert len(trimmed) < len(plain) / 6


def test_exact_trim_mutes_its_preroll(data):
    trimmed = trim(data, start=5, end=12, exact=True)
    assert describe(trimmed)["muted_seconds"] == 5
    np.testing.assert_array_equal(read_indices(trimmed)[0], read_indices(data)[0][:300])
    # Without the metadata header, the decoder outputs the pre-roll too.
    salvaged, _, _ = salvage(trimmed[5:])
    assert len(salvaged) == 96000 and not salvaged[:39000].any()


@pytest.mark.parametrize(("name", "bitrate"), [("speech-1", 400), ("wideband-1", 4800)])
@pytest.mark.parametrize("start", [0.08, 0.6, 5])
def test_trim_removes_the_speech_before_start(talk, name, bitrate, start):
    codebook = vqspeech.Codebook.load(name)
    data = encode(talk[: 7 * 8000], 8000, codebook=codebook, bitrate=bitrate)
    safe, exact = (trim(data, start=start, exact=flag) for flag in (False, True))

    def decode_spectra_db(trimmed):
        (segment,) = FileReader([trimmed], codebook).first_stream.read_segments()
        spectra = codebook.payload_model.decode(segment.payload, 175).log_spectra
        return np.split(spectra.reshape(700, -1) * 40 / np.log(10), [round(100 * start)])

    (safe_preroll, kept), (exact_preroll, exact_kept) = (
        decode_spectra_db(safe),
        decode_spectra_db(exact),
    )
    assert np.sqrt(np.mean((kept - exact_kept) ** 2)) < 1.5
    if start == 5:
        assert (
            safe_preroll[-200:-40].std(axis=0).mean()
            < exact_preroll[-200:-40].std(axis=0).mean() / 5
        )
        assert not safe_preroll[:200].any()


def test_trim_times_exclude_the_preroll_of_earlier_edits(data):
    trim_exactly = partial(trim, exact=True)
    excerpt = trim_exactly(data, start=3, end=20)
    assert trim_exactly(excerpt, start=2, end=10) == trim_exactly(data, start=5, end=13)
    parts = [trim_exactly(data, start=1, end=3), trim_exactly(data, start=12, end=15)]
    expected = join([trim_exactly(data, start=2, end=3), trim_exactly(data, start=12, end=14)])
    assert trim_exactly(join(parts), start=1, end=4) == expected
    assert trim_exactly(join(parts), start=2) == parts[1]
    assert trim(trim(data, start=3)) == trim(data, start=3)


def test_trim_to_the_end_keeps_the_last_sample(talk):
    data = encode(talk[:8100], 8000)
    lengths = [len(decode(trim(data, start=0.4, end=end))[0]) for end in (None, 9, 1.01)]
    assert lengths == [4900, 4900, 4800]
    with pytest.raises(VQSpeechError, match="a block lasts 40 ms"):
        trim(data, start=0.4, end=0.41)


def test_trimming_a_payload_to_all_its_blocks_changes_nothing(talk):
    codebook, (segment,) = read_segments(encode(talk[:8000], 8000))
    payload, preroll_blocks = codebook.payload_model.trim_payload(segment.payload, 25, range(25))
    assert (payload, preroll_blocks) == (segment.payload, 0)


def test_join_preserves_samples_and_tags(talk, data):
    files = [trim(data, start=2, end=4), encode(talk[:5001], 8000, tags={"title": "B", "x": "y"})]
    joined = join(files, tags={"Date": "1998", "speaker": ""})
    expected = np.concatenate([decode(each)[0] for each in files])
    crossfade = slice(16000, 16080)
    np.testing.assert_array_equal(*np.delete([decode(joined)[0], expected], crossfade, axis=1))
    assert describe(joined)["tags"] == {"title": "Talk", "date": "1998", "x": "y"}
    assert describe(trim(joined, start=2))["tags"]["title"] == "B"


def test_join_error_names_the_invalid_file(talk, data, fixed_rate_codebook):
    for codebook in ("wideband-1", fixed_rate_codebook):
        other = encode(talk[:800], 8000, codebook=codebook, embed_codebook=True)
        with pytest.raises(VQSpeechError, match="file 2 was made with another codebook"):
            join([data, other])
    with pytest.raises(VQSpeechError, match="file 3: the file is truncated"):
        join([data, data, data[:-1]])
    for files, message in (([], "nothing to join"), (data, "a list")):
        with pytest.raises(VQSpeechError, match=message):
            join(files)


def test_editing_keeps_one_copy_of_an_embedded_codebook(talk, fixed_rate_codebook):
    plain = encode(talk[:8000], 8000, codebook=fixed_rate_codebook)
    embedded = trim(plain, codebook=fixed_rate_codebook, embed_codebook=True)
    joined = join([embedded, plain, embedded])
    assert joined.count(fixed_rate_codebook.to_bytes()) == 1
    expected, _ = decode(plain, codebook=fixed_rate_codebook)
    np.testing.assert_array_equal(decode(trim(joined, start=2))[0], expected)
