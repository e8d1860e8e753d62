"""The frozen files of tests/formats, decoded by the C library and in Node."""

import json
from functools import cache

import numpy as np
import pytest
import soundfile

import vqspeech
from vqspeech.core.model_file import export_model

from ..formats import frozen
from .c_host import HostError

pytestmark = pytest.mark.slow

FORMATS = frozen.V1.parent
CASES = frozen.EXPECTED["cases"]
# Salvage is a function of the Python package only.
SALVAGE_CASES = [name for name, case in CASES.items() if "damaged_bytes" in case]
BUNDLED_FILES = [path for name in frozen.BUNDLED for path in sorted((FORMATS / name).glob("*.vqs"))]


@cache
def get_model(codebook_name):
    is_bundled = codebook_name == "speech-1"
    return codebook_name if is_bundled else export_model(frozen.load_codebook(codebook_name))


def read_packets(name):
    return list(map(bytes.fromhex, (FORMATS / f"{name}.hex").read_text().split()))


def check_link_spectrum(name, samples):
    expected = soundfile.read(FORMATS / "links" / f"{name}.flac")[0]
    assert len(samples) == len(expected)
    error = frozen.compute_spectrum_error_db(samples, expected, frozen.QUANTIZATION_ERROR[".flac"])
    assert error <= frozen.SPECTRUM_TOLERANCE_DB


def check_waveform(samples, expected, tolerance=frozen.WAVEFORM_TOLERANCE):
    assert len(samples) == len(expected)
    rounding = frozen.QUANTIZATION_ERROR[".flac"]
    assert frozen.compute_waveform_error(samples, expected, rounding) <= tolerance


@pytest.mark.parametrize("name", [name for name in CASES if name not in SALVAGE_CASES])
def test_version_1_case_matches_reference(host, name, monkeypatch):
    case = CASES[name]
    chunks, model = frozen.read_chunks(case), get_model(case["codebook"])
    if "tag" in case:
        samples, rate = host.decode_packets(chunks, model=model, tag=case["tag"])
    else:
        samples, rate = host.decode(chunks[0], model=model)
    assert (rate, len(samples)) == (case["sample_rate"], case["sample_count"])
    for start, error, tolerance in frozen.compute_range_errors(case, samples):
        assert error <= tolerance, f"from sample {start}"
    if case["missing"]["spans"]:
        monkeypatch.setattr(frozen, "decode_case", lambda *_: (samples, rate, None))
        frozen.check_gaps(case)


@pytest.mark.parametrize("name", SALVAGE_CASES)
def test_file_that_needs_salvage_is_rejected(host, name):
    with pytest.raises(HostError):
        host.decode(frozen.read_chunks(CASES[name])[0])


@pytest.mark.parametrize("path", BUNDLED_FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_file_of_bundled_codebook_matches_reference(host, path):
    samples, rate = host.decode(path.read_bytes())
    assert rate == frozen.BUNDLED[path.parent.name][1]
    expected = np.load(path.with_suffix(".npy")).astype(float) / frozen.STORED_GAIN
    check_waveform(samples, expected, frozen.POSTFILTER_TOLERANCE)


def test_joined_file_matches_python(host):
    data = (FORMATS / "v2/joined.vqs").read_bytes()
    check_waveform(host.decode(data)[0], vqspeech.decode(data)[0])
    assert host.describe(data)["tags"] == {"title": "Zoë, 東京", "note": "a=b\nc", "date": "1998"}


def test_file_with_embedded_codebook_decodes_with_its_exported_model(host):
    data = (FORMATS / "v2/embedded.vqs").read_bytes()
    check_waveform(host.decode(data, model=get_model("classic"))[0], vqspeech.decode(data)[0])
    with pytest.raises(HostError, match="WRONG_MODEL"):
        host.decode(data)


def test_version_2_parity_matches_reference(host):
    packets = read_packets("links/parity")
    descriptions = json.loads((FORMATS / "links/expected.json").read_text())["parity"]
    received = packets[::-1][: descriptions[-1]["packets_needed"]]
    check_link_spectrum("parity", host.decode_packets(received, model="speech-1")[0])


def test_redundant_packets_match_reference(host):
    packets = read_packets("links/copies")[::2]
    check_link_spectrum("copies", host.decode_packets(packets, model="speech-1")[0])
    check_link_spectrum("copies", host.decode_live(packets, model="speech-1"))


def test_version_3_parity_restores_the_speech(host):
    packets = read_packets("v3/parity")
    samples, _ = host.decode_packets(packets[3:], model="speech-1")
    check_waveform(samples, vqspeech.decode_packets(packets[:3])[0])


@pytest.mark.parametrize(("bitrate", "frame_ms"), [(700, 80), (1600, 80), (1600, 40)])
def test_frames_match_reference(host, bitrate, frame_ms):
    name = f"frames-{bitrate}-{frame_ms}"
    frames = read_packets(f"links/{name}")
    check_link_spectrum(name, host.decode_frames(frames, bitrate=bitrate, frame_ms=frame_ms))
