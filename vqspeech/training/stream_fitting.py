"""Fitting of a parameter stream's codewords, predictor, entropy model and rate model."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from vqspeech.arrays import Array, Float32, Int32
from vqspeech.dsp.bands import compute_cosine_basis
from vqspeech.kernels.matmul import matmul, pack_matrix
from vqspeech.kernels.nn import Network
from vqspeech.mce.low_rank import LowRankModel, fit_low_rank
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.entropy_model import (
    BIAS_SCALE,
    LAG_COUNT,
    LOGITS_PER_BIT,
    TOKEN_STAGE_COUNT,
    EntropyModel,
    compute_tokens,
    get_alphabet_sizes,
    get_token_offsets,
)
from vqspeech.payload.stream import StreamLayout, StreamModel
from vqspeech.quantization.rate_control import LOG_LAMBDA_STEP, RATE_MODEL_GRID
from vqspeech.quantization.stream import StreamQuantizer
from vqspeech.quantization.targets import compute_itakura_saito
from vqspeech.training.backprop import fit_network, initialize_network
from vqspeech.training.lloyd import LloydTrainer, build_weighted_rows, run_lloyd_iteration
from vqspeech.training.statistics import Dataset

# The first stage's mean distortion at each codebook size, as (size, distortion).
GrowthCurve = list[tuple[int, float]]

_INITIAL_EPOCHS = 3
_NETWORK_LEARNING_RATE, _NETWORK_WEIGHT_DECAY = 0.0015, 0.05
# The learning rate decays by this fraction. Below the minimum, the held-out distortion increases.
_LEARNING_RATE_DECAY, _MIN_LEARNING_RATE_SCALE = 0.85, 0.3
# A codeword's old value has the weight of this many blocks, per repetition of the corpus.
_CODEWORD_PSEUDO_COUNT = 2

_MAX_LLOYD_BLOCKS, _GROWTH_ITERATIONS = 150_000, 3
# Blocks with low distortion use few stages, so each stage trains on a smaller fraction of the
# blocks: those with the highest distortion. The minimum keeps enough data for the last stages.
_STAGE_FRACTION_DECAY, _MIN_STAGE_FRACTION = 0.87, 0.35
# All stages correct the same errors simultaneously, so each update is damped.
_CODEWORD_STEP_SIZE = 0.7
# Synthetic blocks give the pitch stream codewords even if the corpus has no voiced speech.
_MIN_BLOCKS_PER_CODEWORD, _SYNTHETIC_DEVIATION, _SYNTHETIC_WEIGHT = 4, 0.1, 0.01
# Keeps the centroid defined for a frame of zero weight.
_MIN_FRAME_WEIGHT = 1e-4

_LOGITS_PER_NAT = LOGITS_PER_BIT / np.log(2)
_EMBEDDING_SCALE = _LOGITS_PER_NAT**0.5
_ENTROPY_LEARNING_RATE, _ENTROPY_WEIGHT_DECAY = 0.03, 25

# At each grid point, the old rate model has the weight of this many blocks.
_RATE_MODEL_PSEUDO_COUNT = 20
# At these three points the initial rate model gives 1 bit, this fraction of the maximum, and all.
_INITIAL_RATE_POINTS, _INITIAL_RATE_FRACTION = (3, 10, 16), 0.8


@dataclass(frozen=True)
class LearningSchedule:
    """The hyperparameters of one training iteration."""

    reinitialize: bool  # whether Lloyd's algorithm replaces the codewords
    learning_rate_scale: float
    weight_decay_scale: float  # the decay is towards the previous weights
    codeword_pseudo_count: float  # the weight of a codeword's previous value, in blocks

    @classmethod
    def from_iteration(
        cls, iteration: int, initial_count: int, update_count: int, repeat_count: float
    ) -> Self:
        """Return the hyperparameters for the zero-based `iteration`.

        The first `initial_count` iterations reinitialise the codewords, and `update_count` more
        update them. Each iteration encodes the corpus `repeat_count` times.
        """
        decay = _LEARNING_RATE_DECAY * max(iteration - initial_count, 0) / update_count
        scale = max(1 - decay, _MIN_LEARNING_RATE_SCALE)
        return cls(iteration < initial_count, scale, 1, _CODEWORD_PSEUDO_COUNT * repeat_count)


def initialize_stream(
    layout: StreamLayout, dataset: Dataset, generator: np.random.Generator, threads: int | None
) -> StreamQuantizer:
    """Return a stream with codewords for `dataset`, a zero predictor and uniform probabilities."""
    residuals, weights = dataset["residuals"], dataset["weights"]
    codewords, _ = _train_codewords(layout, residuals, weights, generator, threads)
    predictor = Network.create_zeroed(layout.predictor_widths)
    entropy_model = create_uniform_entropy_model(layout)
    model = StreamModel(
        layout.shape, layout.stage_sizes, codewords, predictor, entropy_model, layout.is_compact
    )
    return StreamQuantizer(
        model.replace_codewords(codewords), initialize_rate_model(layout.stage_sizes)
    )


def update_stream(
    stream: StreamQuantizer,
    layout: StreamLayout,
    cell_sums: Array,
    dataset: Dataset,
    schedule: LearningSchedule,
    generator: np.random.Generator,
    threads: int | None,
) -> tuple[StreamQuantizer, GrowthCurve]:
    """Return `stream` after one iteration, with a growth curve if it was reinitialised."""
    model, band_count, weights = stream.model, layout.shape.band_count, dataset["weights"]
    predictor_dataset = dataset | {"weights": weights[..., None] / band_count}
    predictor = update_network(
        model.predictor, predictor_dataset, [band_count], schedule, generator, threads
    )
    model = replace(model, predictor=predictor)
    rate_model = fit_rate_model(stream.rate_model, dataset, _RATE_MODEL_PSEUDO_COUNT)
    if schedule.reinitialize:
        residuals = dataset["targets"] - predictor(dataset["inputs"])
        codewords, growth = _train_codewords(layout, residuals, weights, generator, threads)
        return StreamQuantizer(replace(model, codewords=codewords), rate_model), growth
    scales = schedule.learning_rate_scale, schedule.weight_decay_scale
    entropy_model = fit_entropy_model(model, dataset, *scales, generator, threads)
    gains = compute_centroid_gains(model, cell_sums, schedule.codeword_pseudo_count, weights.size)
    spectra = np.exp(model.codewords.compute_log_spectra(band_count)) * gains
    basis = compute_cosine_basis(band_count, layout.order) / band_count
    codewords = Codewords.from_autocorrelations(np.einsum("wfb,bk->wfk", spectra, basis))
    model = replace(model, codewords=codewords, entropy_model=entropy_model)
    return StreamQuantizer(model, rate_model), []


def update_network(
    network: Network,
    dataset: Dataset,
    group_widths: list[int],
    schedule: LearningSchedule,
    generator: np.random.Generator,
    threads: int | None,
) -> Network:
    """Return `network` after one iteration on `dataset`. An all-zero one is initialised first."""
    if not network.layers[0].weights.any():
        network = initialize_network(network.widths, dataset["inputs"], generator)
    return fit_network(
        network,
        dataset["inputs"],
        dataset["targets"],
        dataset["weights"],
        group_widths,
        epochs=_INITIAL_EPOCHS if schedule.reinitialize else 1,
        learning_rate=_NETWORK_LEARNING_RATE * schedule.learning_rate_scale,
        weight_decay=_NETWORK_WEIGHT_DECAY * schedule.weight_decay_scale,
        generator=generator,
        threads=threads,
    )


def _train_codewords(
    layout: StreamLayout,
    residuals: Array,
    weights: Float32,
    generator: np.random.Generator,
    threads: int | None,
) -> tuple[Codewords, GrowthCurve]:
    """Return codewords for the prediction `residuals`, by Lloyd's algorithm on each stage."""
    frame_count, band_count = layout.shape.frame_count, layout.shape.band_count
    subset = generator.permutation(np.flatnonzero(weights.any(axis=1)))[:_MAX_LLOYD_BLOCKS]
    errors = residuals[subset].astype(np.float32).reshape(-1, frame_count, band_count)
    weights = weights[subset]
    missing_count = _MIN_BLOCKS_PER_CODEWORD * int(layout.stage_sizes.max()) - len(errors)
    if missing_count > 0:
        shape = missing_count, frame_count, band_count
        synthetic = _SYNTHETIC_DEVIATION * generator.standard_normal(shape, np.float32)
        errors = np.concatenate([errors, synthetic])
        weights = np.concatenate([weights, np.full(shape[:2], _SYNTHETIC_WEIGHT, np.float32)])
    weights = weights + np.float32(_MIN_FRAME_WEIGHT)

    basis = pack_matrix(compute_cosine_basis(band_count, layout.order) / band_count)
    stages, growth = [], []
    for stage, size in enumerate(layout.stage_sizes.tolist()):
        lags = matmul(np.exp(errors).reshape(-1, band_count), basis)[:, : layout.order + 1]
        rows = build_weighted_rows(lags.reshape(len(errors), frame_count, -1), weights)
        min_scores = np.einsum("nf,nf->n", weights, errors.mean(axis=2) + 1)
        distortions = np.einsum("nf,nf->n", weights, compute_itakura_saito(errors))
        fraction = max(_STAGE_FRACTION_DECAY**stage, _MIN_STAGE_FRACTION)
        is_used = distortions >= np.quantile(distortions, 1 - fraction)
        trainer = LloydTrainer(rows[is_used], min_scores[is_used], frame_count, generator, threads)
        if stage == 0:
            mean_weight = weights.sum(axis=1).mean()
            growth = [
                (len(trainer.centroids), float(distortion / mean_weight))
                for distortion in trainer.grow_codebook(size, None, _GROWTH_ITERATIONS)
            ]
        trainer.fit_on_subsets(size)
        stages.append(trainer.centroids)
        spectra = Codewords.from_autocorrelations(trainer.centroids).compute_log_spectra(band_count)
        indices = run_lloyd_iteration(rows, trainer.centroids, threads).indices
        errors -= spectra.astype(np.float32)[indices]
    return Codewords.from_autocorrelations(np.concatenate(stages)), growth


def compute_centroid_gains(
    model: StreamModel, cell_sums: Array, pseudo_count: float, frame_count: int
) -> Array:
    """Return the factors [codewords, frames, bands] that move each spectrum towards its centroid.

    `cell_sums` covers `frame_count` coded frames. A codeword's current value has the weight of
    `pseudo_count` blocks.
    """
    sums = cell_sums.reshape(len(cell_sums), model.shape.frame_count, -1)
    weights, totals = sums[..., :1], sums[..., 1:]
    mean_weight = weights[: model.stage_sizes[0]].sum() / max(frame_count, 1)
    smoothing = pseudo_count * mean_weight + 1e-9
    ratios = (totals + smoothing) / (weights + smoothing)
    # The first stage corrects the mean error, so it is divided out of each later stage.
    for start, end in zip(model.stage_offsets[1:-1], model.stage_offsets[2:], strict=True):
        stage = slice(start, end)
        mean = (totals[stage].sum(axis=0) + smoothing) / (weights[stage].sum(axis=0) + smoothing)
        ratios[stage] = (totals[stage] / mean + smoothing) / (weights[stage] + smoothing)
    return 1 + _CODEWORD_STEP_SIZE * (ratios - 1)


def create_uniform_entropy_model(layout: StreamLayout) -> EntropyModel:
    token_count = int(get_token_offsets(layout.stage_sizes)[-1])
    feature_count = LAG_COUNT * token_count + layout.conditioning_count
    outcome_count = sum(get_alphabet_sizes(layout.stage_sizes))
    return EntropyModel(
        np.zeros((feature_count, layout.rank), np.int8),
        np.zeros((outcome_count, layout.rank), np.int8),
        np.zeros(outcome_count, np.int16),
    )


def extract_entropy_events(dataset: Dataset, stage_sizes: Int32) -> tuple[Int32, Int32, Int32]:
    """Return the active features, group and outcome of every coded flag and codeword index."""
    indices, is_segment_start = dataset["indices"].astype(np.int32), dataset["is_segment_start"]
    tokens, token_count = compute_tokens(indices, stage_sizes), get_token_offsets(stage_sizes)[-1]
    columns, delayed = [tokens[:, :-1]], tokens
    for lag in range(1, LAG_COUNT):
        delayed = np.where(is_segment_start[:, None], -1, np.roll(delayed, 1, axis=0))
        columns.append(np.where(delayed < 0, -1, delayed + lag * token_count))
    conditioning = dataset["conditioning"]
    columns.append(np.where(conditioning < 0, -1, conditioning + LAG_COUNT * token_count))
    features = np.concatenate(columns, axis=1, dtype=np.int32)

    symbols = np.stack([indices >= 0, indices], axis=2).reshape(len(indices), -1)
    is_coded = np.arange(symbols.shape[1]) <= 2 * (indices >= 0).sum(axis=1, keepdims=True)
    blocks, groups = np.nonzero(is_coded)
    active = features[blocks]
    # Within its own block, a symbol depends only on the earlier stages.
    current = active[:, : min(TOKEN_STAGE_COUNT, len(stage_sizes))]
    current[np.arange(current.shape[1]) >= groups[:, None] // 2] = -1
    return active, groups.astype(np.int32), symbols[is_coded].astype(np.int32)


def convert_to_low_rank(model: EntropyModel, stage_sizes: Int32) -> LowRankModel:
    """Return the integer entropy `model` as a floating-point model with logits in nats."""
    return LowRankModel(
        (model.features / _EMBEDDING_SCALE).astype(np.float32),
        (model.outcomes / _EMBEDDING_SCALE).astype(np.float32),
        (model.biases * (BIAS_SCALE / _LOGITS_PER_NAT)).astype(np.float32),
        tuple(get_alphabet_sizes(stage_sizes)),
    )


def fit_entropy_model(
    stream_model: StreamModel,
    dataset: Dataset,
    learning_rate_scale: float,
    weight_decay_scale: float,
    generator: np.random.Generator,
    threads: int | None,
) -> EntropyModel:
    """Return the entropy model of `stream_model` after one epoch on `dataset`."""
    start, stage_sizes = stream_model.entropy_model, stream_model.stage_sizes
    model = fit_low_rank(
        *extract_entropy_events(dataset, stage_sizes),
        feature_count=len(start.features),
        group_sizes=get_alphabet_sizes(stage_sizes),
        rank=start.features.shape[1],
        start=convert_to_low_rank(start, stage_sizes) if start.outcomes.any() else None,
        learning_rate=_ENTROPY_LEARNING_RATE * learning_rate_scale,
        weight_decay=_ENTROPY_WEIGHT_DECAY * weight_decay_scale,
        seed=int(generator.integers(1 << 62)),
        threads=threads,
    )
    return convert_to_integer_model(model)


def convert_to_integer_model(model: LowRankModel) -> EntropyModel:
    """Return the entropy model that approximates `model`, inverting `convert_to_low_rank`."""
    # Only the product of the two factors matters, so both are scaled to the same int8 range.
    factors = model.feature_vectors, model.outcome_vectors
    feature_peaks, outcome_peaks = (np.abs(factor).max(axis=0) + 1e-6 for factor in factors)
    balance = np.sqrt(outcome_peaks / feature_peaks)
    return EntropyModel(
        _round_to_integers(model.feature_vectors * balance * _EMBEDDING_SCALE, np.int8),
        _round_to_integers(model.outcome_vectors / balance * _EMBEDDING_SCALE, np.int8),
        _round_to_integers(model.biases * (_LOGITS_PER_NAT / BIAS_SCALE), np.int16),
    )


def _round_to_integers(values: Array, dtype: type[np.signedinteger]) -> Array:
    limit = np.iinfo(dtype).max
    return np.clip(np.round(values), -limit, limit).astype(dtype)


def initialize_rate_model(stage_sizes: Int32) -> Float32:
    """Return approximate bits per block on `RATE_MODEL_GRID`. Rate control corrects the error."""
    max_bits = np.log2(stage_sizes).sum() + len(stage_sizes)
    bits = 1, _INITIAL_RATE_FRACTION * max_bits, max_bits
    return np.interp(RATE_MODEL_GRID, _INITIAL_RATE_POINTS, bits).astype(np.float32)


def fit_rate_model(old: Float32, dataset: Dataset, pseudo_count: float) -> Float32:
    """Return the mean bits per block on `RATE_MODEL_GRID`, where `old` weighs `pseudo_count`."""
    positions = np.round((dataset["complexities"] - RATE_MODEL_GRID[0]) / LOG_LAMBDA_STEP)
    points = np.clip(positions, 0, len(old) - 1).astype(int)
    counts, bits = (np.bincount(points, weights, len(old)) for weights in (None, dataset["bits"]))
    means = (bits + pseudo_count * old) / (counts + pseudo_count)
    # Enforce monotonicity in both directions from the point with the most blocks.
    mode = int(counts.argmax())
    means[mode:] = np.maximum.accumulate(means[mode:])
    means[mode::-1] = np.minimum.accumulate(means[mode::-1])
    return means.astype(np.float32)
