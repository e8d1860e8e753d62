"""The whole synthesis pipeline, whose samples must not depend on chunking or threads."""

from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import vqspeech
from vqspeech.dsp.bands import get_band_grid
from vqspeech.dsp.parameters import BlockBuffer, DecodedParameters
from vqspeech.kernels import Struct
from vqspeech.kernels.nn import Layer, Network
from vqspeech.synthesis.enhancer import get_enhancer_widths
from vqspeech.synthesis.pipeline import (
    build_synthesis_tables,
    create_synthesis_state,
    flush_synthesis,
    prepare_synthesis_tables,
    reset_synthesis,
    synthesize_blocks,
)
from vqspeech.synthesis.postfilter_network import PostfilterWeights, get_postfilter_widths
from vqspeech.synthesis.synthesizer import Synthesizer

BLOCK_COUNT = 420
# An odd hop, an FFT size with the factor 11, and widths that are not multiples of the vector size.
IRREGULAR_SETTINGS = {
    "sample_rate": 11025,
    "frame_ms": 5.0,
    "block_frames": 3,
    "bands": 21,
    "order": 9,
    "detail_bands": 48,
    "refiner_width": 37,
    "corrector_width": 80,
}


def generate_network(widths, generator):
    layers = (
        Layer.from_float(generator.normal(0, 0.1 / size**0.5, (size, width)), np.full(width, 0.3))
        for size, width in pairwise(widths)
    )
    return Network(np.zeros(widths[0], np.float32), np.ones(widths[0], np.float32), tuple(layers))


def generate_blocks(config, block_count=BLOCK_COUNT):
    generator, frame_count = np.random.default_rng(0), config.block_frames

    def generate_runs(choices):
        return generator.choice(choices, block_count // 7 + 1).repeat(7)[:block_count].astype("i4")

    def generate_values(low, high, width):
        return generator.uniform(low, high, (block_count, frame_count * width)).astype("f4")

    return DecodedParameters(
        generate_values(1, 3, get_band_grid(config).count),
        generate_values(-0.5, 0.5, 1),
        generate_runs([30, 31, 33, 0]),
        generate_runs([0, 0, 2, 7]),
        generator.integers(6, size=(block_count, 4 if config.detail_bands else 2), dtype="i4"),
        generate_runs([0, 0, 1, 2]),
        generate_values(1, 3, config.detail_bands) if config.detail_bands else None,
    )


def synthesize_chunks(tables, blocks, chunk_blocks=BLOCK_COUNT, threads=1, **options):
    synthesizer = Synthesizer(tables, threads, **options)
    starts = range(0, len(blocks), chunk_blocks)
    chunks = [synthesizer.push([blocks[start : start + chunk_blocks]]) for start in starts]
    return np.concatenate([*chunks, synthesizer.flush()])


@pytest.fixture(
    scope="module", params=["wideband-1", "speech-1", "classic", "irregular", "realtime"]
)
def model(request):
    """Return a config and its tables."""
    if request.param == "classic":
        config = vqspeech.load_config("classic")
        return config, build_synthesis_tables(config, None, None)
    if request.param in ("irregular", "realtime"):
        extra = {"realtime": True} if request.param == "realtime" else {"corrector_channels": 12}
        config = replace(vqspeech.load_config(), **IRREGULAR_SETTINGS, **extra)
        generator = np.random.default_rng(1)
        layers = (generate_network(widths, generator) for widths in get_postfilter_widths(config))
        postfilter_network = PostfilterWeights.from_layers(layers, config)
        enhancer = generate_network(get_enhancer_widths(config), generator)
        return config, build_synthesis_tables(config, enhancer, postfilter_network)
    codebook = vqspeech.Codebook.load(request.param)
    return codebook.config, codebook.synthesis_tables


@pytest.mark.parametrize(("chunk_blocks", "threads"), [(1, 1), (13, 1), (BLOCK_COUNT, 4), (205, 2)])
def test_samples_do_not_depend_on_chunks_or_threads(model, chunk_blocks, threads):
    config, tables = model
    blocks = generate_blocks(config)
    expected = synthesize_chunks(tables, blocks)
    assert len(expected) > BLOCK_COUNT * config.block_samples
    assert np.isfinite(expected).all() and expected.std() > 1e-4
    np.testing.assert_array_equal(
        synthesize_chunks(tables, blocks, chunk_blocks, threads), expected
    )


@pytest.mark.parametrize("lookahead_blocks", [1, 2])
@pytest.mark.parametrize("use_postfilter", [False, True])
def test_delay_is_the_look_ahead_of_the_stages(model, lookahead_blocks, use_postfilter):
    config, tables = model
    state, samples = create_synthesis_state(tables), np.empty(40 * config.block_samples, np.float32)
    blocks = BlockBuffer.from_parameters(generate_blocks(config, 40))
    reset_synthesis(tables, state, 0, 0, lookahead_blocks, use_postfilter)
    delay = len(samples) - synthesize_blocks(tables, state, blocks, 0, 40, samples)
    postfilter_frames = (3 if config.realtime else 8) * bool(use_postfilter and config.detail_bands)
    delay_frames = lookahead_blocks * config.block_frames + postfilter_frames + 0.5
    assert delay == np.ceil(delay_frames * config.frame_samples)
    assert delay < flush_synthesis(tables, state, samples) <= tables.flush_samples


def test_reset_erases_the_previous_stream(model):
    config, tables = model
    parameters, state = generate_blocks(config, 50), create_synthesis_state(tables)
    blocks, samples = BlockBuffer.from_parameters(parameters), np.empty(10**5, np.float32)
    reset_synthesis(tables, state, 999, 12345, 1, True)
    synthesize_blocks(tables, state, blocks, 11, 48, samples)
    reset_synthesis(tables, state, 0, 0, 2, True)
    assert flush_synthesis(tables, state, samples) == 0
    count = synthesize_blocks(tables, state, blocks, 0, 50, samples)
    count += flush_synthesis(tables, state, samples[count:])
    np.testing.assert_array_equal(samples[:count], synthesize_chunks(tables, parameters))


def test_prepare_kernel_restores_every_derived_array(model):
    config, tables = model
    blocks = generate_blocks(config, 30)
    expected = synthesize_chunks(tables, blocks)
    copy = deepcopy(tables)
    clear_derived_arrays(copy)
    assert not np.array_equal(synthesize_chunks(copy, blocks), expected)
    prepare_synthesis_tables(copy)
    np.testing.assert_array_equal(synthesize_chunks(copy, blocks), expected)


def clear_derived_arrays(struct):
    for _, referent, is_derived in struct._iterate_references():
        if isinstance(referent, Struct):
            clear_derived_arrays(referent)
        elif is_derived:
            referent.fill(0)


def test_base_layer_blocks_need_no_tables_of_their_own():
    codebook = vqspeech.Codebook.load("wideband-1")
    config = codebook.config.drop_enhancement_layer()
    blocks = generate_blocks(config, 20)
    base_tables = build_synthesis_tables(config, codebook.parameter_enhancer, None)
    np.testing.assert_array_equal(
        synthesize_chunks(codebook.synthesis_tables, blocks, 2, use_postfilter=False),
        synthesize_chunks(base_tables, blocks, 2, use_postfilter=False),
    )


def test_parameters_out_of_range_give_finite_samples(model):
    config, tables = model
    blocks = generate_blocks(config, 20)
    blocks.log_pitch[3], blocks.log_pitch[9], blocks.log_spectra[12] = 50, -50, 1000
    blocks.levels[5], blocks.low_cuts[6], blocks.low_cuts[7] = -9, -1, 99
    assert np.isfinite(synthesize_chunks(tables, blocks)).all()
