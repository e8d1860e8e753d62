"""Random models of unusual dimensions, against the reference decoder of the specification."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from vqspeech import load_config
from vqspeech.codebook.serialization import (
    list_network_tables,
    list_stream_tables,
    serialize_arrays,
)
from vqspeech.dsp.bands import get_band_grid
from vqspeech.kernels.nn import Layer, Network
from vqspeech.mce.lpc import reflections_to_lpc
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.enhancement import (
    EnhancementModel,
    build_enhancement_layouts,
    get_enhancement_predictor_widths,
)
from vqspeech.payload.entropy_model import EntropyModel
from vqspeech.payload.fixed_rate import FixedRateModel, FixedRateSymbols
from vqspeech.payload.stream import StreamModel
from vqspeech.payload.variable_rate import VariableRateModel, build_base_layouts
from vqspeech.training.stream_fitting import create_uniform_entropy_model

from ..formats import test_specification as reference

BLOCK_COUNT = 15
# The reference decoder needs blocks of 40 ms, and frames of 160 samples for an enhancement layer.
KEYS = (
    *("sample_rate", "frame_ms", "block_frames", "bands"),
    *("order", "prior_width", "context_rank", "detail_bands", "detail_companding"),
)
CASES = [
    ((8000, 40, 1, 8, 1, 33, 2, 0, 0), [[1], [1]]),
    ((20000, 8, 5, 21, 7, 100, 16, 16, 0.2), [[33, 2], [5, 70], [3], [1, 31]]),
    ((32000, 5, 8, 96, 48, 400, 47, 96, 0), [[7] * 16, [4096], [9] * 16, [2]]),
]


def create_random_network(widths, generator):
    layers = (
        Layer.from_float(
            generator.normal(0, 0.4 / rows**0.5, (rows, columns)), generator.normal(0, 0.1, columns)
        )
        for rows, columns in pairwise(widths)
    )
    return Network(*generator.random((2, widths[0]), np.float32), tuple(layers))


def create_random_codewords(shape, order, max_reflection, generator):
    reflections = generator.uniform(-max_reflection, max_reflection, (*shape, order))
    return Codewords(reflections.astype("f2"), generator.normal(0.1, 0.2, shape).astype("f2"))


def create_random_stream(layout, generator):
    shape = layout.stage_sizes.sum(), layout.shape.frame_count
    uniform = vars(create_uniform_entropy_model(layout)).values()
    weights = (generator.integers(-12, 13, each.shape, each.dtype) for each in uniform)
    return StreamModel(
        layout.shape,
        layout.stage_sizes,
        create_random_codewords(shape, layout.order, 0.05, generator),
        create_random_network(layout.predictor_widths, generator),
        EntropyModel(*weights),
    )


def create_random_model(config, sizes, generator):
    layouts = list(build_base_layouts(config, *sizes[:2]))
    if config.detail_bands:
        layouts += build_enhancement_layouts(config, layouts[0].stage_sizes, sizes[2:])
    envelope, pitch, *streams = (create_random_stream(layout, generator) for layout in layouts)
    if not streams:
        return VariableRateModel(config, envelope, pitch)
    predictor = create_random_network(get_enhancement_predictor_widths(config), generator)
    layer = EnhancementModel(config, predictor, tuple(streams))
    return VariableRateModel(config, envelope, pitch, layer)


def add_companded_residual(spectra, residual, config):
    if not (gamma := config.detail_companding):
        return spectra + residual
    hertz = reference.compute_band_centres(config.detail_bands, config.warp) * config.sample_rate
    pivots_db = np.interp(
        hertz / 512, [0, 150, 300, 500, 1000, 2000, 3500, 5000], [5, -1, -7, -9, -21, -26, -30, -22]
    )
    pivots = (config.floor_db + pivots_db) * config.power * np.log(10) / 10
    values = np.exp(gamma * spectra) + gamma * np.exp(gamma * pivots) * residual
    return np.log(np.maximum(values, 1)) / gamma


def decode_with_reference(model, payload):
    """Return the reference decoder's base layer, and its STFT band spectra or None."""
    config, layer = model.config, model.enhancement
    arrays = [
        array for stream in model.streams for array in list_stream_tables("", stream).values()
    ]
    arrays += list_network_tables("", layer.predictor).values() if layer else []
    tables = reference.ReferenceTableReader(serialize_arrays(arrays), 0, config)
    sizes = [stream.stage_sizes.tolist() for stream in model.streams]
    envelope = tables.read_envelope(sizes[0])
    pitch, decoder = tables.read_pitch(sizes[1], envelope), reference.ReferenceRangeDecoder(payload)
    base = reference.read_base_layer(decoder, config, envelope, pitch, BLOCK_COUNT)
    if not layer:
        return base, None
    enhancement_class = decoder.read_symbol([25, 1, 1, 1, 1, 1, 1, 1])
    half, limit, stage_counts = (
        config.detail_bands // 2,
        base.max_log_spectrum,
        base.stage_counts[1],
    )
    residuals = []
    for stage_sizes in sizes[2:]:
        stream = tables.read_stream(stage_sizes, half, half - 1, 128, 15, 8 + envelope.tokens + 17)
        conditioning = [
            [enhancement_class, *(8 + token for token in tokens), 8 + envelope.tokens + count]
            for tokens, count in zip(base.tokens, stage_counts, strict=True)
        ]
        codewords, _ = reference.read_codewords(decoder, stream, conditioning)
        stage_counts = list(map(len, codewords))
        residuals.append(
            list(reference.reconstruct_values(stream, codewords, -limit, limit, limit))
        )
    predictor = tables.read_network(*layer.predictor.widths)
    spectra = np.array(list(reference.predict_band_spectra(base, predictor, config)))
    residual = np.concatenate(residuals, 2).reshape(spectra.shape)
    return base, np.clip(add_companded_residual(spectra, residual, config), 0, limit)


@pytest.mark.parametrize(("values", "sizes"), CASES, ids=["smallest", "odd", "largest"])
def test_variable_rate_model_matches_reference_decoder(values, sizes):
    generator = np.random.default_rng(0)
    config = replace(
        load_config("default"), **dict(zip(KEYS, values, strict=True)), unvoiced_runs=False
    )
    model = create_random_model(config, sizes, generator)
    symbols = model.read_symbols(generator.bytes(400), BLOCK_COUNT)._replace(enhancement_class=5)
    for stream, indices in zip(model.streams, symbols.indices, strict=True):
        stage_counts = np.arange(BLOCK_COUNT, 0, -1)[:, None] ** 2 % (indices.shape[1] + 2)
        indices[:] = generator.integers(stream.stage_sizes, size=indices.shape)
        indices[np.arange(indices.shape[1]) >= stage_counts] = -1
    payload = model.write_symbols(symbols)
    np.testing.assert_equal(model.read_symbols(payload, BLOCK_COUNT).indices, symbols.indices)

    decoded = model.decode(payload, BLOCK_COUNT)
    base, stft_spectra = decode_with_reference(model, payload)
    np.testing.assert_array_equal(decoded.stage_counts.T[:2], base.stage_counts)
    np.testing.assert_allclose(decoded.log_pitch, base.log_pitch[..., 0], atol=1e-4)
    np.testing.assert_allclose(decoded.log_spectra.ravel(), base.spectra.ravel(), atol=1e-3)
    if stft_spectra is not None:
        np.testing.assert_allclose(decoded.stft_spectra.ravel(), stft_spectra.ravel(), atol=2e-3)


@pytest.mark.parametrize(
    "settings", [{}, {"order": 48, "sample_rate": 48000}, {"bands": 27, "power": 0.3}], ids=str
)
def test_fixed_rate_spectra_match_fft_of_inverse_filter(settings):
    generator, config = np.random.default_rng(0), replace(load_config("classic"), **settings)
    bands = get_band_grid(config)
    codewords = create_random_codewords((5, 1), config.order, 0.6, generator)
    gains = np.array([31, 20, 9, 1, 0])
    symbols = FixedRateSymbols(np.full(5, 30), np.arange(5), gains, np.array([1, 0, 127, 0, 0]))
    decoded = FixedRateModel(config, codewords, bands).reconstruct_parameters(symbols)

    polynomials = reflections_to_lpc(codewords.reflections[:, 0])
    densities = np.abs(np.fft.rfft(polynomials, 4 * bands.count)[:, 1::2]) ** (-2 / config.power)
    densities /= (densities @ bands.width_fractions)[:, None]
    densities *= 10 ** ((config.floor_db - 2.25 * (31 - gains[:, None])) / 10)
    np.testing.assert_allclose(decoded.log_spectra, config.power * np.log1p(densities), atol=2e-3)
    pitches_hz = 160 * np.exp(decoded.log_pitch[:4, 0])
    np.testing.assert_allclose(pitches_hz, [53, 640, 640, 640], rtol=1e-5)
    assert decoded.levels.tolist() == [30, 30, 30, 30, 0]
    assert decoded.voicing_modes.tolist() == [1, 0, 1, 0, 0]
