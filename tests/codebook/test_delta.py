"""Delta files, which store a codebook as its difference from a bundled one."""

import hashlib
import pickle
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest

import vqspeech
from vqspeech import Codebook, VQSpeechError
from vqspeech.codebook import CurvePoint
from vqspeech.codebook.delta import reconstruct_table
from vqspeech.codebook.differences import (
    DIFFERENCE_SCRATCH_VALUES,
    TableChange,
    ValueType,
    encode_differences,
)
from vqspeech.entropy.range_coder import RangeCoder

from .derived import MAX_DELTA_BYTES, create_derived_codebook, perturb_codebook

HEADER_BYTES = 54


def encode_table(differences, column_count=1):
    data = np.zeros(8 * len(differences), np.uint8)
    scratch = np.empty(DIFFERENCE_SCRATCH_VALUES, np.int32)
    size = encode_differences(np.int32(differences), column_count, RangeCoder(), scratch, data)
    return data[:size].tobytes()


def add_checksum(body):
    return body + struct.pack("<I", zlib.crc32(body))


def build_record(index=0, value_type=2, count=4, columns=1, step=0, data=b"", literal_bytes=0):
    fields = literal_bytes, index, value_type, count, columns, step, len(data)
    return struct.pack("<5IfI", *fields) + data


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("narrowband-1", "60351f9e75964a08e4dd8316f0494f035673b2c1fcc60ca27b905742ad973be7"),
        ("realtime-1", "63a710dc94abb8763e3760989143a23e3fed4b3141876d24f3f2a3d05a282701"),
        ("tokens-1", "3b67bd018d0664fe405357aff5869e0bbaaa276a9af145067d1331f824f427b7"),
    ],
)
def test_bundled_delta_expands_to_the_original_file(name, digest):
    assert hashlib.sha256(Codebook.load(name).to_bytes()).hexdigest() == digest


@pytest.mark.parametrize("value_type", ValueType)
def test_differences_apply_as_in_numpy(value_type):
    dtype, generator = np.dtype(value_type.name.lower()), np.random.default_rng(0)
    is_float = dtype.kind == "f"
    scales = 10.0 ** generator.uniform(-7, 1, 5000) if is_float else 10
    base = (scales * generator.standard_normal(5000)).astype(dtype)
    differences = np.rint(generator.laplace(0, 2, 5000))
    step = float(np.float32(3.14159e-6 if is_float else 1.3))
    change = TableChange(value_type, len(base), 50, step)
    actual = np.frombuffer(reconstruct_table(change, encode_table(differences, 50), base), dtype)
    expected = base.astype(np.float64) + step * differences
    expected = expected if is_float else np.floor(expected + 0.5)
    np.testing.assert_array_equal(actual, expected.astype(dtype))


@pytest.mark.parametrize("scale", [0.1, 1, 30])
def test_size_is_near_the_entropy_of_the_differences(scale):
    differences = np.rint(np.random.default_rng(0).laplace(0, scale, 100_000))
    counts = np.unique(differences, return_counts=True)[1]
    entropy_bytes = -counts @ np.log2(counts / counts.sum()) / 8
    assert len(encode_table(differences)) < 1.05 * entropy_bytes + 100


def test_exact_delta_keeps_the_identity_and_omits_equal_tables():
    codebook = perturb_codebook("wideband-2", ["pitch"])
    delta = codebook.to_delta("default")
    loaded = Codebook.from_bytes(delta)
    assert (loaded.identity, loaded.file_checksum) == (codebook.identity, codebook.file_checksum)
    assert len(delta) < 100_000
    assert codebook.to_delta("default", max_bytes=100_000) == delta


def test_delta_may_have_another_config():
    base = Codebook.load("narrowband-1")
    codebook = replace(base, config=replace(base.config, sharpen=1.1))
    delta = codebook.to_delta("narrowband-1")
    assert len(delta) < 10_000
    assert Codebook.from_bytes(delta).file_checksum == codebook.file_checksum


def test_rounding_fills_the_budget_and_approaches_the_tables():
    assert 0.8 * MAX_DELTA_BYTES < len(create_derived_codebook().to_bytes()) <= MAX_DELTA_BYTES
    base, target = Codebook.load("speech-1"), perturb_codebook("speech-1", ["envelope"])
    codebooks = [base] + [
        Codebook.from_bytes(target.to_delta("speech-1", max_bytes=size))
        for size in (100_000, 300_000)
    ]
    errors = [np.std(each.codewords()[0] - target.codewords()[0]) for each in codebooks]
    assert errors[0] > 1.5 * errors[1] > 3 * errors[2]


def test_part_of_weight_zero_keeps_the_tables_of_the_base():
    base, codebook = Codebook.load("speech-1"), perturb_codebook("speech-1", ["enhancer", "pitch"])
    delta = codebook.to_delta("speech-1", part_weights={"enhancer": 0})
    for name, table in Codebook.from_bytes(delta).list_tables().items():
        expected = base if name.startswith("enhancer") else codebook
        np.testing.assert_array_equal(table, expected.list_tables()[name])


def test_saved_and_copied_codebooks_stay_small_and_equal(tmp_path):
    codebook = create_derived_codebook()
    codebook.save(tmp_path / "own.vqb")
    assert (tmp_path / "own.vqb").stat().st_size == codebook.describe()["bytes"] <= MAX_DELTA_BYTES
    for copy in Codebook.load(tmp_path / "own.vqb"), pickle.loads(pickle.dumps(codebook)):
        assert (copy.to_bytes(), copy.base_name) == (codebook.to_bytes(), "wideband-2")
    complete = replace(codebook, history=())
    assert (complete.identity, complete.base_name) == (codebook.identity, None)


def test_embedded_delta_decodes_even_after_damage_to_the_header(talk):
    codebook = create_derived_codebook()
    data = vqspeech.encode(talk[:16000], 8000, codebook=codebook, embed_codebook=True)
    assert len(data) < MAX_DELTA_BYTES + 1000
    expected = vqspeech.decode(data, codebook=codebook)[0]
    np.testing.assert_array_equal(vqspeech.decode(data)[0], expected)
    np.testing.assert_array_equal(vqspeech.salvage(b"\0" + data[1:])[0], expected)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"base": "../speech-1"}, "is not one of"),
        ({"base": "speech-1", "max_bytes": 100}, "needs at least"),
        ({"base": "speech-1", "max_bytes": 0}, "max_bytes"),
        ({"base": "speech-1", "part_weights": {"vocoder": 1}}, "part_weights"),
        ({"base": "speech-1", "part_weights": {"pitch": -1}}, "part_weights"),
        ({"base": "speech-1", "part_weights": ["pitch"]}, "part_weights"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, pattern):
    with pytest.raises(VQSpeechError, match=pattern):
        Codebook.load("narrowband-1").to_delta(**arguments)


def test_damaged_or_truncated_delta_is_rejected():
    delta = Codebook.load("narrowband-1").to_delta("speech-1")
    for offset in range(5, len(delta), 37):
        for damaged in delta[:offset], delta[:offset] + b"\xa5\x5a" + delta[offset + 2 :]:
            with pytest.raises(VQSpeechError, match="damaged or truncated"):
                Codebook.from_bytes(damaged)


@pytest.mark.parametrize(
    ("offset", "pattern"), [(6, "does not bundle"), (22, "another revision"), (38, "identity")]
)
def test_wrong_base_or_identity_is_rejected(offset, pattern):
    body = bytearray(Codebook.load("narrowband-1").to_delta("speech-1")[:-4])
    body[offset] ^= 1
    with pytest.raises(VQSpeechError, match=pattern):
        Codebook.from_bytes(add_checksum(body))


@pytest.mark.parametrize(
    ("record", "pattern"),
    [
        (b"\0", "record is invalid"),
        (build_record(literal_bytes=1), "record is invalid"),
        (build_record(value_type=5), "record is invalid"),
        (build_record(columns=0), "record is invalid"),
        (build_record(data=b"abc"), "record is invalid"),
        (build_record(index=1000), "no table 1000"),
        (build_record(value_type=0), "does not match"),
        (build_record(count=10**7), "does not match"),
        (build_record(index=2**32 - 1, count=2**31), "expands to more"),
        (build_record(index=2**32 - 1, value_type=4, count=2**25), "expands to more"),
        (build_record(data=b"\xff" * 8), "out of range"),
        (build_record(step=np.nan, data=b"\xff"), "out of range"),
        (build_record(), "not a vqspeech codebook"),
    ],
    ids=range(13),
)
def test_malformed_record_is_rejected(record, pattern):
    header = Codebook.load("narrowband-1").to_delta("speech-1")[:HEADER_BYTES]
    with pytest.raises(VQSpeechError, match=pattern):
        Codebook.from_bytes(add_checksum(header + record))


def test_replace_history_keeps_the_tables_and_the_size_of_a_delta():
    codebook = create_derived_codebook()
    history = tuple(CurvePoint("round", 8, index, 0.5, None) for index in range(3))
    loaded = Codebook.from_bytes(codebook.replace_history(history).to_bytes())
    assert (loaded.history, loaded.identity) == (history, codebook.identity)
    assert len(loaded.to_bytes()) < len(codebook.to_bytes()) + 200
    for name, table in codebook.list_tables().items():
        np.testing.assert_array_equal(loaded.list_tables()[name], table)
