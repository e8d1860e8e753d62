"""The checks of the frozen files. As a script, this prints the result of `run_checks` as JSON."""

import hashlib
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
from numpy.lib.stride_tricks import sliding_window_view

import vqspeech
from vqspeech.codec import read_segments

V1 = Path(__file__).parent / "v1"
# The identity and sample rate of each bundled codebook that has a directory of frozen files.
BUNDLED = {
    "wideband-1": ("3e7fbd0c252959ecce11dccf4cf18089", 16000),
    "narrowband-1": ("b3e42fb796bcae8fce641ec7eb0613d3", 8000),
    "wideband-2": ("694b474448b59e195032d2871f6daa35", 16000),
    "narrowband-2": ("6da07dfddcc2306b7621c36ce6e10bd3", 8000),
}
SPEECH_1 = Path(vqspeech.__file__).parent / "codebook" / "speech-1.vqb"
EXPECTED = json.loads((V1 / "expected.json").read_text())

# The .npy files hold float16 samples times this, which keeps near-silence at full precision.
STORED_GAIN = 1024
# The quantization error of the reference audio in each file type.
QUANTIZATION_ERROR = {".npy": 1e-10, ".flac": 2**-15}
# Each window's error is relative to its own level, so that loud windows cannot mask quiet ones.
WAVEFORM_WINDOW = 160
# Phase accumulates the pitch's rounding errors, which differ between processors. A case with a
# very high pitch accumulates them faster, and has its own tolerance.
WAVEFORM_TOLERANCE = 0.003
# The post-filter scales weak bands by their measured power, which amplifies those errors.
POSTFILTER_TOLERANCE = 0.02
# After a gap the pitch pulses may be shifted. Windows this long are insensitive to that.
SPECTRUM_WINDOW, SPECTRUM_BANDS, SPECTRUM_RANGE_DB = 1024, 8, 50
SPECTRUM_TOLERANCE_DB = 0.5
# The output decays for this long into a gap in a file. A gap between packets is concealed, and
# after this time has faded to this ratio of the peak amplitude.
GAP_EDGE_SECONDS, CONCEALED_EDGE_SECONDS, CONCEALED_PEAK_RATIO = 0.05, 0.35, 0.1


def read_symbols(payload, block_count, codebook):
    """Return the low shelf index of `payload`, and a row of symbols for each block."""
    contents = codebook.payload_model.read_contents(payload, block_count)
    columns = [contents.levels, contents.voicing_modes, contents.envelope_indices]
    columns += [contents.pitch_indices, *contents.enhancement_indices]
    return contents.low_shelf, np.column_stack(columns)


def load_codebook(name):
    return vqspeech.Codebook.load(SPEECH_1 if name == "speech-1" else V1 / f"{name}.vqb")


def read_chunks(case):
    """Return the packets of a message, or a list with the contents of a file."""
    path = V1 / case["stream"]
    if path.suffix == ".hex":
        return [bytes.fromhex(line) for line in path.read_text().split()]
    return [path.read_bytes()]


def decode_case(case, codebook):
    """Return the decoded samples, their sample rate and the `Missing` report."""
    chunks = read_chunks(case)
    if "tag" in case:
        options = {"codebook": codebook, "tag": case["tag"]}
        missing = vqspeech.missing_spans(chunks, **options)
        return *vqspeech.decode_packets(chunks, **options), missing
    samples, rate, missing = vqspeech.salvage(chunks[0], codebook=codebook)
    if "damaged_bytes" not in case:
        samples, rate = vqspeech.decode(chunks[0], codebook=codebook)
    return samples, rate, missing


def compute_waveform_error(samples, expected, rounding):
    """Return the maximum over windows of the RMS error relative to the window's RMS level."""
    starts = np.arange(0, max(len(expected) - WAVEFORM_WINDOW, 0) + 1, WAVEFORM_WINDOW)
    sizes = np.diff([*starts, len(expected)])
    error, level = (
        np.sqrt(np.add.reduceat(each**2, starts) / sizes) for each in (samples - expected, expected)
    )
    return np.max((error - rounding) / np.maximum(level, rounding))


def compute_spectrum_error_db(samples, expected, rounding):
    """Return the unweighted mean absolute level difference in dB over bands and windows."""

    def compute_band_levels(signal):
        frames = sliding_window_view(signal, SPECTRUM_WINDOW)[:: SPECTRUM_WINDOW // 4]
        powers = np.abs(np.fft.rfft(frames * np.hanning(SPECTRUM_WINDOW))[:, 1:]) ** 2
        bands = powers.reshape(len(frames), SPECTRUM_BANDS, -1).mean(axis=2)
        bands += bands.max(axis=1, keepdims=True) * 10 ** (-SPECTRUM_RANGE_DB / 10)
        return 10 * np.log10(bands / SPECTRUM_WINDOW + rounding**2)

    return np.abs(compute_band_levels(samples) - compute_band_levels(expected)).mean()


MEASURES = {
    "waveform": (compute_waveform_error, WAVEFORM_TOLERANCE),
    "spectrum": (compute_spectrum_error_db, SPECTRUM_TOLERANCE_DB),
}


def compute_range_errors(case, samples):
    """Yield the start, error and tolerance of each sample range that has reference audio."""
    path = V1 / case["sound"]
    if path.suffix == ".flac":
        stored = soundfile.read(path)[0]
    else:
        stored = np.load(path).astype(float) / STORED_GAIN
    for start, end, kind in case["stretches"]:
        expected, stored = np.split(stored, [end - start])
        measure, tolerance = MEASURES[kind]
        error = measure(samples[start:end], expected, QUANTIZATION_ERROR[path.suffix])
        yield start, error, case.get(f"{kind}_tolerance", tolerance)


def check_speech_1_digest():
    digest = hashlib.sha256(SPEECH_1.read_bytes()).hexdigest()
    assert digest == EXPECTED["speech-1.vqb sha256"], f"speech-1.vqb now has SHA-256 {digest}"


def check_identity(name):
    identity = load_codebook(name).identity.hex()
    assert identity == EXPECTED["identities"][name], f"the identity is now {identity}"


def check_symbols(case):
    data, codebook = b"".join(read_chunks(case)), load_codebook(case["codebook"])
    rows = []
    for start, end, block_count, expected_shelf in case["payloads"]:
        low_shelf, symbols = read_symbols(data[start:end], block_count, codebook)
        assert low_shelf == expected_shelf, f"the payload at byte {start} has low shelf {low_shelf}"
        rows.append(symbols)
    expected = np.loadtxt((V1 / case["stream"]).with_suffix(".symbols"))
    np.testing.assert_array_equal(np.concatenate(rows), expected)


def check_decoded_samples(case, *, pass_codebook=True):
    """Check the length, the `Missing` report, and the samples away from any gap."""
    samples, rate, missing = decode_case(
        case, load_codebook(case["codebook"]) if pass_codebook else None
    )
    np.testing.assert_equal((rate, len(samples)), (case["sample_rate"], case["sample_count"]))
    np.testing.assert_equal({key: asdict(missing)[key] for key in case["missing"]}, case["missing"])
    for start, error, tolerance in compute_range_errors(case, samples):
        assert error <= tolerance, f"from sample {start} the error is {error:.3g}, over {tolerance}"


def check_damaged_bytes(case):
    codebook = load_codebook(case["codebook"])
    stream = vqspeech.decode_stream(read_chunks(case), codebook=codebook, salvage=True)
    list(stream)
    np.testing.assert_equal(stream.damaged_bytes, case["damaged_bytes"])


def check_gaps(case):
    """Check only that gaps are quiet, since the format does not specify concealment."""
    samples, rate, _ = decode_case(case, load_codebook(case["codebook"]))
    edge, max_amplitude = GAP_EDGE_SECONDS, 0
    if "tag" in case:
        edge, max_amplitude = CONCEALED_EDGE_SECONDS, CONCEALED_PEAK_RATIO * np.abs(samples).max()
    for start, end in case["missing"]["spans"]:
        inside = samples[round((start + edge) * rate) : round((end - edge) * rate)]
        assert np.abs(inside).max() <= max_amplitude, f"the gap at {start} s is not quiet"


def read_file_symbols(data):
    codebook, segments = read_segments(data)
    blocks = [codebook.config.count_blocks(segment.sample_count) for segment in segments]
    parts = [
        read_symbols(each.payload, n, codebook) for each, n in zip(segments, blocks, strict=True)
    ]
    return np.concatenate([np.insert(symbols, 0, low_cut, axis=1) for low_cut, symbols in parts])


def check_bundled_codebook_file(path):
    data, (identity, sample_rate) = path.read_bytes(), BUNDLED[path.parent.name]
    assert read_segments(data)[0].identity.hex() == identity
    np.testing.assert_array_equal(read_file_symbols(data), np.loadtxt(path.with_suffix(".symbols")))
    samples, rate = vqspeech.decode(data)
    expected = np.load(path.with_suffix(".npy")).astype(float) / STORED_GAIN
    assert (rate, len(samples)) == (sample_rate, len(expected))
    error = compute_waveform_error(samples, expected, QUANTIZATION_ERROR[".flac"])
    assert error <= POSTFILTER_TOLERANCE, f"the error is {error:.3g}"


def _generate_checks():
    for name in BUNDLED:
        for path in sorted(V1.with_name(name).glob("*.vqs")):
            yield f"{name}/{path.stem}", partial(check_bundled_codebook_file, path)
    yield "speech-1.vqb:hash", check_speech_1_digest
    for name in EXPECTED["identities"]:
        yield f"{name}.vqb:identity", partial(check_identity, name)
    for name, case in EXPECTED["cases"].items():
        if case["payloads"]:
            yield f"{name}:symbols", partial(check_symbols, case)
        yield f"{name}:samples", partial(check_decoded_samples, case)
        if "damaged_bytes" in case:
            yield f"{name}:damaged-bytes", partial(check_damaged_bytes, case)
        if case["missing"]["spans"]:
            yield f"{name}:gaps", partial(check_gaps, case)
    for name in ("bundled", "packets", "salvage"):
        case = EXPECTED["cases"][name]
        yield (
            f"{name}:finds-its-codebook",
            partial(check_decoded_samples, case, pass_codebook=False),
        )


CHECKS = dict(_generate_checks())


def run_checks():
    """Return "passed" or the exception for each check."""
    results = dict.fromkeys(CHECKS, "passed")
    for name, check in CHECKS.items():
        try:
            check()
        except Exception as error:
            results[name] = repr(error)
    return results


def check_every_frozen_file():
    failures = {name: result for name, result in run_checks().items() if result != "passed"}
    assert not failures, failures


if __name__ == "__main__":
    print(json.dumps(run_checks()))
