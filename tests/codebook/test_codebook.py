import hashlib
import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vqspeech
from vqspeech import Codebook, VQSpeechError, mce
from vqspeech.codebook import (
    BUNDLED_CODEBOOKS,
    BUNDLED_IDENTITIES,
    CurvePoint,
    find_bundled_codebook,
)
from vqspeech.kernels.nn import Network

FROZEN_DIRECTORY = Path(__file__).parents[1] / "formats" / "v1"


def load_in_latest_version(name):
    """Return a small frozen codebook as a copy, which serializes in the latest format version."""
    return replace(Codebook.load(FROZEN_DIRECTORY / f"{name}.vqb"))


def append_checksum(body):
    return bytes(body) + hashlib.sha256(body).digest()[:16]


def edit_model_header(data, edit):
    """Return the `.vqb` file `data` with `edit` applied to its model header."""
    end = 13 + int.from_bytes(data[5:9], "little")
    header = json.loads(data[13:end])
    edit(header)
    text = json.dumps(header).encode()
    prefix = data[:5] + len(text).to_bytes(4, "little") + data[9:13]
    return append_checksum(prefix + text + data[end:-16])


@pytest.fixture(params=["classic", "small"], ids=["fixed_rate", "variable_rate"])
def codebook(request):
    return load_in_latest_version(request.param)


@pytest.mark.slow
@pytest.mark.parametrize("fixture_name", ["fixed_rate_codebook", "small_codebook"])
def test_trained_codebook_round_trips_and_is_not_overwritten(request, fixture_name, talk, tmp_path):
    trained = request.getfixturevalue(fixture_name)
    trained.save(tmp_path / "own.vqb")
    loaded = Codebook.load(tmp_path / "own.vqb")
    assert (loaded.config, loaded.history) == (trained.config, trained.history)
    expected = vqspeech.encode(talk, 8000, codebook=trained)
    assert vqspeech.encode(talk, 8000, codebook=loaded) == expected
    assert pickle.loads(pickle.dumps(loaded)).identity == trained.identity
    with pytest.raises(VQSpeechError, match="already exists"):
        trained.save(tmp_path / "own.vqb")


def test_quantize_returns_nearest_codeword_of_each_frame(talk):
    codebook = load_in_latest_version("classic")
    features = vqspeech.features(talk[:16000], 8000, config=codebook.config)
    reflections, log_gains = codebook.codewords()
    inverses = np.abs(np.fft.fft(mce.reflections_to_lpc(reflections[:, 0]), 1024)) ** 2
    spectra = 1 / np.abs(np.fft.fft(features.lpc, 1024)) ** 2
    expected = mce.itakura_saito(spectra[:, None], np.exp(log_gains) / inverses).argmin(axis=1)
    np.testing.assert_array_equal(codebook.quantize(features)[:, 0], expected)
    with pytest.raises(VQSpeechError, match="front end"):
        codebook.quantize(vqspeech.features(talk[:800], 8000))


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("log_spectra", lambda values: np.hstack([values, values])),
        ("log_spectra", lambda values: values * np.nan),
        ("power_db", lambda values: values[:1]),
        ("pitch_hz", lambda values: values[:, None]),
        ("levels", lambda values: values + 1000),
        ("low_cuts", lambda values: values - 1),
    ],
)
def test_quantize_rejects_invalid_features(name, edit, talk):
    for codebook in Codebook.load("narrowband-1"), load_in_latest_version("classic"):
        features = vqspeech.features(talk[:4000], 8000, config=codebook.config)
        with pytest.raises(VQSpeechError, match=f"features.{name} must"):
            codebook.quantize(replace(features, **{name: edit(getattr(features, name))}))


def test_quantize_pads_an_incomplete_block(talk):
    codebook, features = Codebook.load("narrowband-1"), vqspeech.features(talk[4000:8000], 8000)
    expected = codebook.quantize(features[np.minimum(np.arange(12), 8)])
    np.testing.assert_array_equal(codebook.quantize(features[:9]), expected)
    assert codebook.quantize(features[:0]).shape == (0, expected.shape[1])


def test_quantize_accepts_any_positive_bitrate(talk):
    codebook, features = Codebook.load("narrowband-1"), vqspeech.features(talk[4000:8000], 8000)
    assert codebook.quantize(features, bitrate=1e-9).max() == -1
    assert codebook.quantize(features, bitrate=1e30)[:, 0].max() >= 0


@pytest.mark.parametrize("changes", [{"bands": 64}, {"block_frames": 8}, {"detail_bands": 32}])
def test_config_must_match_the_dimensions_of_the_tables(changes):
    codebook = Codebook.load("default")
    with pytest.raises(VQSpeechError, match=f"tables need {min(changes)} ="):
        replace(codebook, config=replace(codebook.config, **changes))


def test_every_truncation_and_bit_flip_is_rejected():
    data = load_in_latest_version("classic").to_bytes()
    number = int.from_bytes(data)
    flipped = ((number ^ 1 << bit).to_bytes(len(data)) for bit in range(8 * len(data)))
    for damaged in (*(data[:length] for length in range(len(data))), *flipped):
        with pytest.raises(VQSpeechError):
            Codebook.from_bytes(damaged)


def test_newer_format_version_is_reported(codebook):
    body = bytearray(codebook.to_bytes()[:-16])
    body[4] += 1
    with pytest.raises(VQSpeechError, match="newer format"):
        Codebook.from_bytes(append_checksum(body))


@pytest.mark.parametrize(
    "edit",
    [
        lambda header: header.update(stage_sizes=[[1 << 40]]),
        lambda header: header.update(stage_sizes=[[4096] * 16] * 2),
        lambda header: header.update(stage_sizes=None),
        lambda header: header["config"].update(unknown_key=1),
        lambda header: header["config"].update(order=10**9),
        lambda header: header["config"].pop("order"),
        lambda header: header.clear(),
    ],
)
def test_header_inconsistent_with_tables_is_rejected(codebook, edit):
    with pytest.raises(VQSpeechError, match="malformed"):
        Codebook.from_bytes(edit_model_header(codebook.to_bytes(), edit))


@pytest.mark.slow
def test_corrupt_file_with_valid_checksum_is_rejected_or_decodes_finitely(codebook, talk):
    generator, body = np.random.default_rng(0), codebook.to_bytes()[:-16]
    max_changes, accepted_count, rejected_count = min(len(body) // 500, 30), 0, 0
    # Most changes to a small file break its JSON, so trials continue until enough files load.
    while accepted_count < 50 and rejected_count < 2000:
        corrupt = np.frombuffer(body, np.uint8).copy()
        offsets = generator.integers(len(body), size=generator.integers(1, max_changes))
        corrupt[offsets] = generator.integers(256, size=len(offsets))
        try:
            loaded = Codebook.from_bytes(append_checksum(corrupt))
        except VQSpeechError:
            rejected_count += 1
            continue
        data = vqspeech.encode(talk[8000:12000], 8000, codebook=loaded, denoise=False)
        samples, _ = vqspeech.decode(data, codebook=loaded)
        assert len(samples) and np.isfinite(samples).all()
        accepted_count += 1
    assert accepted_count == 50 and rejected_count >= 20


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf, 1.0, -1.0])
def test_unstable_reflection_coefficient_is_rejected(codebook, value):
    body = bytearray(codebook.to_bytes()[:-16])
    offset = 13 + int.from_bytes(body[5:9], "little")
    body[offset : offset + 2] = np.array(value, "<f2").tobytes()
    with pytest.raises(VQSpeechError, match="outside the range"):
        Codebook.from_bytes(append_checksum(body))


def test_bundled_codebooks_are_small_and_have_unique_identity_prefixes():
    bundled = BUNDLED_CODEBOOKS
    paths = (Path(vqspeech.__file__).parent / "codebook").glob("*.vqb")
    assert sum(path.stat().st_size for path in paths) < 20_000_000
    assert len({codebook.identity[:2] for codebook in bundled}) == len(bundled)


@pytest.mark.parametrize(("name", "identity"), BUNDLED_IDENTITIES.items(), ids=BUNDLED_IDENTITIES)
def test_listed_identity_is_hash_of_bundled_file(name, identity):
    assert Codebook.from_bytes(Codebook.load(name).to_bytes()).identity == identity
    assert find_bundled_codebook(identity[:2]) is Codebook.load(name)
    assert find_bundled_codebook(identity[:2] + b"unknown") is None


@pytest.mark.parametrize(
    ("name", "checksum"),
    [
        ("wideband-2", "c9b172a169fc57bdc199d5c30b54d295"),
        ("narrowband-2", "de38b7e370352bd66e39a0e4d6339e7b"),
        ("wideband-1", "53aaaa36017364f912339a33b6a880bd"),
        ("narrowband-1", "accd5a947e98b8b1c4a7b987c3f3f4eb"),
        ("speech-1", "8c6f666fe7b59b5be562ce69f6acd7d8"),
    ],
)
def test_base_of_deltas_is_unchanged(name, checksum):
    # The identity omits the decoder's networks, but users' deltas also depend on those.
    assert Codebook.load(name).file_checksum.hex() == checksum


def test_malformed_history_is_rejected(codebook):
    invalid = replace(codebook, history=(CurvePoint("", 1, 1, 1.0, None),))
    with pytest.raises(VQSpeechError, match="malformed"):
        Codebook.from_bytes(invalid.to_bytes())


def test_identity_depends_only_on_payload_model(talk):
    original = load_in_latest_version("small")
    quantizer = original.quantizer

    def replace_config(**changes):
        return replace(quantizer, config=replace(quantizer.config, **changes))

    pitch = replace(quantizer.pitch, rate_model=2 * quantizer.pitch.rate_model)
    retuned = Codebook.from_quantizer(
        replace(replace_config(gate_db=20.0, rounds=7, sharpen=1.0), pitch=pitch),
        Network.create_zeroed(original.parameter_enhancer.widths),
    )
    retuned = Codebook.from_bytes(retuned.to_bytes())
    assert retuned.identity == original.identity
    np.testing.assert_array_equal(retuned.quantizer.pitch.rate_model, pitch.rate_model)
    data = vqspeech.encode(talk[:8000], 8000, codebook=original)
    before, after = (vqspeech.decode(data, codebook=each)[0] for each in (original, retuned))
    assert len(before) == len(after) and (before != after).any()
    assert retuned.replace_quantizer(replace_config(floor_db=50.0)).identity != retuned.identity


def test_quantizer_is_built_once_and_reproduces_file(codebook):
    assert codebook.quantizer is codebook.quantizer
    assert codebook.replace_quantizer(codebook.quantizer).to_bytes() == codebook.to_bytes()


@pytest.mark.parametrize("method", ["get_variable_rate_quantizer", "get_base_layer_model"])
def test_fixed_rate_codebook_rejects_variable_rate_accessor(method):
    with pytest.raises(VQSpeechError, match="variable-rate codebook"):
        getattr(load_in_latest_version("classic"), method)()


@pytest.mark.parametrize("stage", [-1, 99, 0.5, "0"])
def test_invalid_stage_is_rejected(codebook, stage):
    with pytest.raises(VQSpeechError, match="stage must be an integer from 0"):
        codebook.codewords(stage)


@pytest.mark.parametrize("name", ["default", "speech-1"])
def test_bundled_name_is_accepted_as_codebook(name, talk):
    assert Codebook.load(name) in BUNDLED_CODEBOOKS
    data = vqspeech.encode(talk[:8000], 8000, codebook=name)
    assert len(vqspeech.decode(data, codebook=name)[0]) == 8000
    assert vqspeech.describe(data, codebook=name)["checked"]
