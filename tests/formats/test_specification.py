"""An independent decoder, written only from docs/codebook-format.md and docs/payload.md."""

import hashlib
import json
import math
from itertools import accumulate, chain, pairwise, repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import vqspeech
from vqspeech.codec import read_segments

V1 = Path(__file__).parent / "v1"


class ReferenceRangeDecoder:
    def __init__(self, payload):
        self.bytes = chain(payload, repeat(0))
        self.value, self.range = int.from_bytes([next(self.bytes) for _ in range(6)]), 2**48

    def read_symbol(self, frequencies):
        ends = list(accumulate(map(int, frequencies)))
        step = self.range // ends[-1]
        target = min(self.value // step, ends[-1] - 1)
        symbol = sum(end <= target for end in ends)
        size = int(frequencies[symbol])
        self.range = step * size
        self.value = min(self.value - step * (ends[symbol] - size), self.range - 1)
        while self.range < 2**40:
            self.value, self.range = 256 * self.value + next(self.bytes), 256 * self.range
        return symbol


class ReferenceTableReader:
    def __init__(self, data, position, config):
        self.data, self.position, self.config = data, position, config

    def read_array(self, kind, *shape):
        table = np.frombuffer(self.data, kind, math.prod(shape), self.position).reshape(shape)
        self.position += table.nbytes
        return table.astype(float if "f" in kind else int)

    def read_network(self, *widths):
        means, scales = self.read_array("<f4", 2, widths[0])
        layers = [
            (self.read_array("i1", a, b), *self.read_array("<f4", 2, b))
            for a, b in pairwise(widths)
        ]

        def run_network(inputs):
            x = (inputs - means) * scales
            for layer, (weights, sizes, biases) in enumerate(layers):
                x = (np.maximum(x, 0) if layer else x) @ weights * sizes + biases
            return x

        return run_network

    def read_stream(self, sizes, bands, order, hidden, rank, conditioning):
        frames, read_array = self.config.block_frames, self.read_array
        stream = SimpleNamespace(sizes=sizes, bands=bands, frames=frames)
        stream.tokens, stream.padded = (
            sum(sizes[:4]) + len(sizes) + 1,
            -(-frames * bands // 16) * 16,
        )
        stream.reflections, stream.gains = (
            read_array("<f2", sum(sizes), frames, *n) for n in ([order], [])
        )
        stream.predictor = self.read_network(stream.padded + bands + 2, hidden, frames * bands)
        stream.features, count = (
            read_array("i1", 3 * stream.tokens + conditioning, rank),
            sum(sizes) + 2 * len(sizes),
        )
        stream.outcomes, stream.biases = read_array("i1", count, rank), read_array("<i2", count)
        return stream

    def read_envelope(self, sizes):
        config = self.config
        return self.read_stream(
            sizes, config.bands, config.order, config.prior_width, config.context_rank, 8
        )

    def read_pitch(self, sizes, envelope):
        return self.read_stream(sizes, 1, 0, 32, 15, 8 + 3 * envelope.tokens)


def read_levels(decoder, count):
    table = [48 if n == 0 or 27 <= n <= 38 else 8 if 18 <= n <= 40 else 1 for n in range(104)]
    levels = []
    while len(levels) < count:
        level, remaining = decoder.read_symbol(table), count - len(levels) - 1
        changes = remaining and decoder.read_symbol([7, 1])
        levels += [level] * (1 + (decoder.read_symbol([1] * remaining) if changes else remaining))
    return levels


def read_voicing_modes(decoder, count, mode_count):
    voicing_modes = []
    while len(voicing_modes) < count and decoder.read_symbol([15, 1]):
        voicing_modes += [0] * decoder.read_symbol([1] * (count - len(voicing_modes)))
        length = 1 + decoder.read_symbol([1] * (count - len(voicing_modes)))
        voicing_modes += [1 + decoder.read_symbol([1] * mode_count)] * length
    return voicing_modes + [0] * (count - len(voicing_modes))


def read_codewords(decoder, stream, conditioning):
    """Return each block's codewords, and each block's tokens."""

    def read_alphabet(rows, first, count):
        group = slice(first, first + count)
        logits = (
            stream.outcomes[group] @ stream.features[rows].sum(axis=0) + 16 * stream.biases[group]
        )
        drop = (logits.max() - logits) >> 3
        f = drop & 255
        return decoder.read_symbol(
            ((65536 - f * (172 - (f * 44 >> 8))) >> np.minimum(drop >> 8, 31)) + 1
        )

    blocks, tokens = [], [[], []]
    for features in conditioning:
        rows = [lag * stream.tokens + token for lag in (1, 2) for token in tokens[-lag]]
        rows += [3 * stream.tokens + feature for feature in features]
        codewords, current = [], []
        for stage, size in enumerate(stream.sizes):
            first = sum(stream.sizes[:stage])
            if not read_alphabet(rows + current, first + 2 * stage, 2):
                break
            codewords.append(first + read_alphabet(rows + current, first + 2 * stage + 2, size))
            current = codewords[:4]
        blocks.append(codewords)
        tokens.append([*current, sum(stream.sizes[:4]) + len(codewords)])
    return blocks, tokens[2:]


def reconstruct_values(stream, blocks, min_value, max_value, decay):
    delay = np.exp(-1j * np.pi * (np.arange(stream.bands) + 0.5) / stream.bands)
    inverse = np.ones((*stream.gains.shape, stream.bands), complex)
    for m, k in enumerate(np.moveaxis(stream.reflections, 2, 0), start=1):
        inverse = inverse + k[..., None] * delay**m * inverse.conj()
    spectra = stream.gains[..., None] - np.log(np.abs(inverse) ** 2)
    last, mean, weight, stage_count = (
        np.zeros((stream.frames, stream.bands)),
        np.zeros(stream.bands),
        0,
        0,
    )
    for codewords in blocks:
        values = np.tile(last[-1] - np.clip(last[-1], -decay, decay), (stream.frames, 1))
        if codewords:
            state = [*last.ravel(), *[0] * (stream.padded - last.size), *mean, weight, stage_count]
            x = stream.predictor(np.array(state))
            values += x.reshape(values.shape) + spectra[codewords].sum(axis=0)
        yield values
        last, stage_count = np.clip(values, min_value, max_value), len(codewords)
        if codewords:
            mean, weight = (
                mean + max(1 - weight, 1 / 32) * (last.mean(axis=0) - mean),
                1 / (2 - weight),
            )


def read_base_layer(decoder, config, envelope, pitch, count):
    """Read and reconstruct every field before the enhancement class."""
    gamma, mode_count = (
        vars(config).get("companding"),
        3 if vars(config).get("unvoiced_runs") else 1,
    )
    levels, voicing_modes = (
        read_levels(decoder, count),
        read_voicing_modes(decoder, count, mode_count),
    )
    low_shelf, rate_class = (
        decoder.read_symbol([44, 8, 3, 3, 2, 1, 1, 2]),
        decoder.read_symbol([1] * 8),
    )
    codewords, tokens = read_codewords(decoder, envelope, [[rate_class]] * count)
    padded_tokens = [[], *tokens, []]
    conditioning = [
        [
            rate_class,
            *(
                8 + j * envelope.tokens + token
                for j in range(3)
                for token in padded_tokens[block + j]
            ),
        ]
        for block in range(count)
    ]
    pitch_codewords, _ = read_codewords(decoder, pitch, conditioning)

    unit = config.power * math.log(10) / 10
    max_log_spectrum, pitch_range = (config.floor_db + 30) * unit, np.log([53 / 160, 640 / 160])
    hertz = compute_band_centres(config.bands, config.warp) * config.sample_rate / 512
    pivots = np.interp(
        hertz, [0, 150, 300, 500, 1000, 2000, 3500, 5000], [5, -1, -7, -9, -21, -26, -30, -22]
    )
    scales = gamma and np.exp(-gamma * unit * (config.floor_db + pivots)) / gamma
    max_value = max(scales) * math.expm1(gamma * max_log_spectrum) if gamma else max_log_spectrum
    spectra = np.array(
        list(reconstruct_values(envelope, codewords, -max_value, max_value, 5 * unit * 0.04))
    )
    slope = np.cos(np.pi * (np.arange(config.bands) + 0.5) / config.bands)
    for axis, weight in [(np.ones(config.bands), config.gain_weight), (slope, config.tilt_weight)]:
        spectra += (1 / weight - 1) * (spectra @ axis / (axis @ axis))[..., None] * axis
    if gamma:
        spectra = np.log1p(np.maximum(spectra, 0) / scales) / gamma
    return SimpleNamespace(
        levels=levels,
        voicing_modes=voicing_modes,
        low_shelf=low_shelf,
        tokens=tokens,
        stage_counts=[list(map(len, each)) for each in (codewords, pitch_codewords)],
        max_log_spectrum=max_log_spectrum,
        spectra=np.clip(spectra, 0, max_log_spectrum),
        log_pitch=np.clip(
            list(reconstruct_values(pitch, pitch_codewords, *pitch_range, 0)), *pitch_range
        ),
    )


def test_base_layer_matches_specification():
    stored = (V1 / "small.vqb").read_bytes()
    position = 9 + int.from_bytes(stored[5:9], "little")
    header = json.loads(stored[9:position])
    tables = ReferenceTableReader(stored, position, SimpleNamespace(**header["config"]))
    envelope, _ = tables.read_envelope(header["stage_sizes"]), tables.read_array("<f4", 37)
    pitch = tables.read_pitch(header["pitch_stage_sizes"], envelope)
    data = (V1 / "small.vqs").read_bytes()
    _, (segment, *_) = read_segments(data, V1 / "small.vqb")
    count = segment.sample_count // 320
    expected = read_base_layer(
        ReferenceRangeDecoder(segment.payload), tables.config, envelope, pitch, count
    )

    decoded = vqspeech.Codebook.from_bytes(stored).payload_model.decode(segment.payload, count)
    assert len(set(expected.levels)) > 1 and len(set(expected.voicing_modes)) > 1
    np.testing.assert_array_equal(decoded.low_cuts, expected.low_shelf)
    np.testing.assert_array_equal(decoded.voicing_modes, expected.voicing_modes)
    np.testing.assert_array_equal(decoded.levels, expected.levels)
    np.testing.assert_allclose(decoded.log_pitch, expected.log_pitch[..., 0], atol=1e-3)
    np.testing.assert_allclose(decoded.log_spectra, expected.spectra.reshape(count, -1), atol=1e-3)


def compute_band_centres(count, warp):
    """Return the centres of `count` warped bands, in bins of a 512-point transform."""
    angles = np.pi * (np.arange(count) + 0.5) / count
    return (
        (angles - 2 * np.arctan(warp * np.sin(angles) / (1 + warp * np.cos(angles)))) * 256 / np.pi
    )


def compute_comb(log_pitch, config):
    bins, middles = np.arange(257), compute_band_centres(config.detail_bands, config.warp)
    gaps = [1e9, *np.maximum(np.diff(middles), 1), 1e9]
    triangles = [
        np.interp(bins, [middle - below, middle, middle + above], [0, 1, 0])
        for middle, (below, above) in zip(middles, pairwise(gaps), strict=True)
    ]
    p, c = 160 * np.exp(log_pitch) * 512 / config.sample_rate, 0
    for harmonic in (bins // p, bins // p + 1):
        x = bins - harmonic * p
        c += (harmonic > 0) * p / 1.5 * (np.sinc(x) + (np.sinc(x - 1) + np.sinc(x + 1)) / 2) ** 2
    return config.power * np.log(0.03 + triangles @ c / np.sum(triangles, axis=1))


def predict_band_spectra(base, predictor, config):
    spectra, log_pitch = base.spectra.reshape(-1, config.bands), base.log_pitch.ravel()
    angles = np.pi * (np.arange(config.bands) + 0.5) / config.bands
    cepstra = spectra @ np.cos(np.outer(angles, range(config.order + 1))) / config.bands
    grids = [
        compute_band_centres(count, config.warp) for count in (config.detail_bands, config.bands)
    ]
    for frame, current in enumerate(log_pitch):
        neighbours = np.clip(frame + np.array([0, -1, 1, -2, 2, -4, 4]), 0, len(spectra) - 1)
        *stage_counts, mode = (
            each[frame // config.block_frames] for each in (*base.stage_counts, base.voicing_modes)
        )
        comb, voicing_modes = (
            compute_comb(current, config) * (mode < 2),
            [*stage_counts, mode if mode < 2 else -1],
        )
        inputs = [
            cepstra[neighbours].ravel(),
            log_pitch[neighbours[1:]] - current,
            comb,
            current,
            voicing_modes,
        ]
        yield np.clip(
            np.interp(*grids, spectra[frame]) + predictor(np.hstack(inputs)),
            0,
            base.max_log_spectrum,
        )


def test_enhancement_layer_matches_specification(sample):
    codebook = vqspeech.Codebook.load("wideband-1")
    stored = codebook.to_bytes()
    position = 13 + int.from_bytes(stored[5:9], "little")
    end = position + int.from_bytes(stored[9:13], "little")
    assert hashlib.sha256(stored[5:end]).digest()[:16] == codebook.identity
    header = json.loads(stored[13:position])
    config, sizes = SimpleNamespace(**header["config"]), header["stage_sizes"]
    tables, half = ReferenceTableReader(stored, position, config), config.detail_bands // 2
    envelope = tables.read_envelope(sizes[0])
    pitch = tables.read_pitch(sizes[1], envelope)
    enhancement = [
        tables.read_stream(n, half, half - 1, 128, 15, 8 + envelope.tokens + 17) for n in sizes[2:]
    ]
    predictor = tables.read_network(7 * (config.order + 1) + 6 + 2 * half + 4, 256, 256, 2 * half)
    assert tables.position == end

    speech = vqspeech.read_audio(sample / "reader" / "0870.wav")[0][8000 : 8000 + 30 * 640]
    data = vqspeech.encode(speech, 16000, bitrate=3000, codebook=codebook)
    payload = read_segments(data)[1][0].payload
    base = read_base_layer(decoder := ReferenceRangeDecoder(payload), config, envelope, pitch, 30)
    enhancement_class, previous_counts, values = (
        decoder.read_symbol([25, 1, 1, 1, 1, 1, 1, 1]),
        base.stage_counts[1],
        [],
    )
    for stream in enhancement:
        conditioning = [
            [enhancement_class, *(8 + token for token in tokens), 8 + envelope.tokens + stage_count]
            for tokens, stage_count in zip(base.tokens, previous_counts, strict=True)
        ]
        codewords, _ = read_codewords(decoder, stream, conditioning)
        previous_counts = list(map(len, codewords))
        values.append(
            list(
                reconstruct_values(
                    stream,
                    codewords,
                    -base.max_log_spectrum,
                    base.max_log_spectrum,
                    base.max_log_spectrum,
                )
            )
        )
    expected = list(predict_band_spectra(base, predictor, config)) + np.concatenate(
        values, 2
    ).reshape(120, -1)

    assert enhancement_class and max(previous_counts) > 1
    decoded = codebook.payload_model.decode(payload, 30).stft_spectra.reshape(120, -1)
    np.testing.assert_allclose(decoded, np.clip(expected, 0, base.max_log_spectrum), atol=0.01)
