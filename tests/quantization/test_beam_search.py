from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from vqspeech.kernels.nn import Network
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.entropy_model import get_alphabet_sizes, get_token_offsets
from vqspeech.payload.predictor import BlockShape, reconstruct_blocks
from vqspeech.payload.stream import StreamLayout, StreamModel
from vqspeech.payload.variable_rate import build_base_layouts
from vqspeech.quantization.beam_search import SearchSettings, create_search_workspace, search_stream
from vqspeech.quantization.priming import compute_priming_indices
from vqspeech.quantization.stream import StreamQuantizer
from vqspeech.quantization.targets import Target, compute_targets
from vqspeech.training.stream_fitting import create_uniform_entropy_model


def compute_distortions(target, log_spectra):
    """Return each block's weighted Itakura–Saito distortion."""
    ratios = np.exp(target.values - log_spectra.reshape(-1, *target.values.shape[1:]))
    return np.sum(target.weights * np.mean(ratios - np.log(ratios) - 1, axis=2), axis=1)


def compute_rate_and_distortion(model, target, conditioning, indices):
    bits = model.compute_code_lengths(conditioning, indices).sum()
    decoded = reconstruct_blocks(model.predictor_tables, indices)
    return bits, compute_distortions(target, decoded).sum()


@pytest.fixture(scope="module")
def target(quantizer):
    """A smooth envelope of 50 blocks that does not depend on the front end."""
    frame, band = np.ogrid[:200, : quantizer.config.bands]
    values = 1 + 0.6 * np.sin(frame / 9) + 0.5 * np.cos(band / 3 + frame / 14)
    return Target(values.astype(np.float32).reshape(50, 4, -1), np.ones((50, 4), np.float32))


@pytest.fixture(scope="module")
def conditioning():
    return np.full((50, 1), 3, np.int32)


@pytest.mark.parametrize(
    ("mean_budget", "reference_distortion"), [(300, 17.18), (900, 2.610), (2000, 0.4971)]
)
def test_search_meets_budget_at_reference_distortion(
    quantizer, target, conditioning, mean_budget, reference_distortion
):
    """A near tie can select another path on another processor, so several budgets are averaged."""
    stream, distortions = quantizer.envelope, []
    for budget in range(mean_budget - 20, mean_budget + 21, 2):
        indices = stream.quantize(
            target, conditioning, SearchSettings(budget, beam_width=8, max_survivors=8)
        ).indices
        bits, distortion = compute_rate_and_distortion(stream.model, target, conditioning, indices)
        assert 0.9 * budget <= bits <= 1.01 * budget
        distortions.append(distortion)
    assert np.mean(distortions) <= 1.2 * reference_distortion


def test_single_stage_selects_codeword_of_minimum_distortion(quantizer, features):
    """With a uniform entropy model, the search must agree with decoding every codeword."""
    codewords = quantizer.model.stages[0]
    layout = build_base_layouts(quantizer.config, [len(codewords)], [1])[0]
    model = replace(
        quantizer.envelope.model,
        stage_sizes=layout.stage_sizes,
        codewords=codewords,
        entropy_model=create_uniform_entropy_model(layout),
    )
    candidates = np.concatenate(
        [
            reconstruct_blocks(model.predictor_tables, np.int32([[index]]))
            for index in range(len(codewords))
        ]
    )
    stream = StreamQuantizer(model, quantizer.envelope.rate_model)
    for block in np.flatnonzero(features.active[::4])[::10]:
        target = compute_targets(features[4 * block : 4 * block + 4])[0]
        ((index,),) = stream.quantize(
            target, np.int32([[0]]), SearchSettings(100, beam_width=4, max_survivors=4)
        ).indices
        distortions = compute_distortions(target, candidates)
        assert distortions[index] == pytest.approx(distortions.min(), rel=1e-3)


@pytest.mark.parametrize("rd_lambda", [0.001, 0.01])
def test_search_across_blocks_matches_exhaustive_lagrangian_minimum(quantizer, target, rd_lambda):
    """One stage of 3 codewords has 64 paths through 3 blocks, and the beam holds 16 of them."""
    sizes, envelope, generator = np.int32([3]), quantizer.envelope, np.random.default_rng(0)
    feature_count, symbol_count = 3 * get_token_offsets(sizes)[-1], sum(get_alphabet_sizes(sizes))
    entropy_model = replace(
        envelope.model.entropy_model,
        features=generator.integers(-40, 40, (feature_count, 4), np.int8),
        outcomes=generator.integers(-40, 40, (symbol_count, 4), np.int8),
        biases=np.zeros(symbol_count, np.int16),
    )
    model = replace(
        envelope.model,
        stage_sizes=sizes,
        codewords=envelope.model.codewords[:3],
        entropy_model=entropy_model,
    )
    conditioning = np.zeros((3, 0), np.int32)
    for start in range(0, 45, 9):
        excerpt = Target(*(array[start : start + 3] for array in target))
        costs = {}
        for path in product(range(-1, 3), repeat=3):
            indices = np.int32(path).reshape(3, 1)
            bits, distortion = compute_rate_and_distortion(model, excerpt, conditioning, indices)
            costs[path] = distortion + rd_lambda * bits
        stream = replace(envelope, model=model)
        selected = stream.search_at_lambda(excerpt, rd_lambda, 16, use_all_stages=False)
        assert costs[tuple(selected[:, 0])] == pytest.approx(min(costs.values()), rel=0.01)


def test_higher_lambda_trades_distortion_for_bits(quantizer, target, conditioning):
    stream, points = quantizer.envelope, []
    for rd_lambda in (0.0003, 0.003, 0.03):
        result = stream.quantize(
            target, conditioning, SearchSettings(rd_lambda=rd_lambda, beam_width=8, max_survivors=8)
        )
        assert (result.rd_lambdas == rd_lambda).all()
        points.append(
            compute_rate_and_distortion(stream.model, target, conditioning, result.indices)
        )
    bit_ratios, distortion_ratios = np.divide(points[1:], points[:-1]).T
    assert (bit_ratios < 0.9).all() and (distortion_ratios > 1.5).all()


def test_returned_distortion_and_reconstruction_are_those_of_the_indices(quantizer, features):
    stream, (values, weights) = quantizer.envelope, compute_targets(features)[0]
    workspace = create_search_workspace(stream.model, 200, saved_survivors=4)
    workspace.values[:], workspace.weights[:] = values.reshape(800, -1), weights.ravel()
    settings = SearchSettings(rd_lambda=0.002, beam_width=6, max_survivors=4)
    conditioning, indices = np.full((200, 1), 3, np.int32), np.empty((200, 12), np.int32)
    distortion = search_stream(
        stream.tables, stream.model.tables, settings, workspace, conditioning, indices
    )
    decoded = reconstruct_blocks(stream.model.predictor_tables, indices)
    np.testing.assert_array_equal(workspace.reconstructions[0], decoded)
    expected = compute_distortions(Target(values, weights), decoded).sum()
    assert distortion == pytest.approx(expected, rel=1e-3)
    expected_bits = stream.model.compute_code_lengths(conditioning, indices).sum(axis=1)
    np.testing.assert_allclose(workspace.block_bits, expected_bits, atol=0.3)


@pytest.mark.parametrize(
    ("frame_count", "band_count", "order", "rank", "sizes"),
    [(1, 9, 1, 2, [3, 1, 70]), (3, 1, 0, 16, [20] * 16), (8, 96, 48, 47, [65, 16])],
)
def test_greedy_search_selects_nearest_codewords_in_any_layout(
    quantizer, frame_count, band_count, order, rank, sizes
):
    """The target is a first-stage codeword, and the predictor and the logits are zero."""
    generator, shape = np.random.default_rng(0), BlockShape(frame_count, band_count, -9, 9, 9)
    layout = StreamLayout(shape, order, np.int32(sizes), 16, rank, 0)
    codewords = Codewords(
        generator.normal(0, 0.05, (sum(sizes), frame_count, order)).astype(np.float16),
        generator.normal(0, 0.3, (sum(sizes), frame_count)).astype(np.float16),
    )
    predictor = Network.create_zeroed(layout.predictor_widths)
    entropy_model = create_uniform_entropy_model(layout)
    model = StreamModel(shape, layout.stage_sizes, codewords, predictor, entropy_model)
    stream = StreamQuantizer(model, quantizer.envelope.rate_model)
    values = codewords[: sizes[0]].compute_log_spectra(band_count).astype(np.float32)
    target = Target(values, np.ones(values.shape[:2], np.float32))
    indices = stream.search_at_lambda(target, 1e-7, 1, use_all_stages=True)
    np.testing.assert_array_equal(indices[:, 0], np.arange(sizes[0]))
    indices = stream.search_at_lambda(target, 1e-7, 16, use_all_stages=True)
    assert ((indices >= 0) & (indices < sizes)).all()


def test_use_all_stages_sends_every_stage(quantizer, target):
    assert quantizer.envelope.search_at_lambda(target, 1.0, 4, use_all_stages=True).min() >= 0


def test_priming_indices_restore_predictor_state(quantizer, features):
    stream, errors = quantizer.envelope, []
    all_indices = quantizer.quantize_segment(features, 900).envelope.indices
    for cut in range(60, 150, 10):
        indices = all_indices[: cut + 10]
        primed, unprimed = indices.copy(), indices.copy()
        primed[:cut], unprimed[:cut] = compute_priming_indices(stream, indices, cut), -1
        expected, *decoded = (
            reconstruct_blocks(stream.model.predictor_tables, candidate)
            for candidate in (indices, primed, unprimed)
        )
        primed_errors, unprimed_errors = (np.array(decoded) - expected) ** 2
        errors.append(
            [each.mean() for each in (*np.split(primed_errors, [cut]), unprimed_errors[cut:])]
        )
    primed_before, primed_after, unprimed_after = np.mean(errors, axis=0)
    assert primed_after < 0.1 * unprimed_after
    assert primed_before > 10 * primed_after


def test_priming_replaces_later_indices_if_predictor_is_unstable(quantizer, features):
    model, cut = quantizer.envelope.model, 60
    hidden, output = model.predictor.layers
    predictor = replace(
        model.predictor,
        layers=(
            hidden,
            replace(output, scales=2.5 * output.scales),
        ),
    )
    stream = replace(quantizer.envelope, model=replace(model, predictor=predictor))
    indices = stream.search_at_lambda(compute_targets(features)[0], 1e-4, 4, use_all_stages=False)
    priming = compute_priming_indices(stream, indices, cut)
    expected, copied, replaced = (
        reconstruct_blocks(stream.model.predictor_tables, each)[cut:]
        for each in (indices, np.concatenate([priming[:cut], indices[cut:]]), priming)
    )
    assert np.std(replaced - expected) < 0.2 < 0.6 < np.std(copied - expected)
