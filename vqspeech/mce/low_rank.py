"""A conditional log-linear model with a low-rank weight matrix, for millions of events.

The kernels use an outcome table [rank + 1, outcomes] whose last row is the biases, so that inner
loops run along a group's outcomes. They avoid BLAS, whose sums can depend on its thread count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from vqspeech.arrays import (
    Array,
    Float32,
    Float32_2D,
    Float64,
    Float64_1D,
    Int32,
    Int32_1D,
    Int32_2D,
)
from vqspeech.errors import VQSpeechError
from vqspeech.kernels import inline, kernel
from vqspeech.kernels.simd import LANES, exp, load, round_up, store
from vqspeech.mce.adam import AdamOptimizer, minimize_with_adam
from vqspeech.utils.validation import check_integer, check_number

_SHARD_COUNT, _MAX_BATCH_SIZE = 4, 8192
# In units of events. An ε this large keeps the weights of unseen features nearly constant.
_ADAM_EPSILON = 0.1
# Zero vectors are a saddle point, and large random ones take more data to correct.
_INITIAL_DEVIATION = 0.03
# The number of events of one group that are evaluated in one pass over the outcome table.
_TILE_EVENTS = 4

_Events = tuple[Int32, Int32, Int32]


@dataclass(frozen=True)
class LowRankModel:
    """P(k | event) ∝ exp(biases[k] + outcome_vectors[k] · Σ feature_vectors[active features]).

    Each event selects one outcome of one group. The groups' outcomes are concatenated.
    """

    feature_vectors: Float32  # [features, rank]
    outcome_vectors: Float32  # [outcomes, rank]
    biases: Float32  # [outcomes]
    group_sizes: tuple[int, ...]
    events_seen: int = 0  # summed over all the fits that produced this model

    def __post_init__(self) -> None:
        shapes = self.feature_vectors.shape, self.outcome_vectors.shape, self.biases.shape
        outcome_count = sum(self.group_sizes)
        expected = (outcome_count, *shapes[0][1:]), (outcome_count,)
        if len(shapes[0]) != 2 or shapes[1:] != expected or min(self.group_sizes, default=0) < 1:
            raise VQSpeechError(
                f"a low-rank model of {outcome_count} outcomes cannot have shapes {shapes}: "
                "pass [features, rank], [outcomes, rank] and [outcomes], and no empty group"
            )

    def log_likelihoods(self, active: ArrayLike, groups: ArrayLike, outcomes: ArrayLike) -> Float64:
        """Return each event's log P(outcome | event) in nats. `fit_low_rank` has the arguments."""
        feature_count = len(self.feature_vectors)
        events = _check_events(active, groups, outcomes, feature_count, self.group_sizes)
        weights = _flatten_weights(self)
        scores = np.empty(len(events[0]))
        for rows in np.array_split(np.arange(len(scores)), len(scores) // _MAX_BATCH_SIZE + 1):
            scores[rows] = _evaluate_batch(self, weights, events, rows)
        return scores


def fit_low_rank(
    active: ArrayLike,
    groups: ArrayLike,
    outcomes: ArrayLike,
    *,
    feature_count: int,
    group_sizes: Sequence[int],
    rank: int,
    start: LowRankModel | None = None,
    epochs: int = 1,
    learning_rate: float = 0.03,
    weight_decay: float = 25.0,
    seed: int = 0,
    threads: int | None = None,
) -> LowRankModel:
    """Maximise the likelihood of N events by minibatch Adam, continuing from `start` if given.

    `active` [N, slots] lists each event's features, with −1 in unused slots. `groups` [N] is its
    group index, and `outcomes` [N] its outcome index within that group. `weight_decay` is the
    precision of a Gaussian prior, centred on `start` or else on the outcomes' frequencies, so a
    small data set changes the model little. The learning rate decays to zero within the call, and
    is lower the more events `start` has seen. The result is the same for any number of `threads`.
    """
    sizes = tuple(int(size) for size in group_sizes)
    feature_count = check_integer("feature_count", feature_count, 1)
    rank, epochs = check_integer("rank", rank, 1), check_integer("epochs", epochs, 1)
    check_number("weight_decay", weight_decay, 0)
    if check_number("learning_rate", learning_rate) <= 0:
        raise VQSpeechError(f"learning_rate must be positive, not {learning_rate!r}")
    events = _check_events(active, groups, outcomes, feature_count, sizes)
    generator = np.random.default_rng(seed)
    model = start or _initialize_model(events, feature_count, sizes, rank, generator)
    if model.feature_vectors.shape != (feature_count, rank) or tuple(model.group_sizes) != sizes:
        raise VQSpeechError("feature_count, group_sizes and rank must equal those of start")

    weights = _flatten_weights(model)
    prior_mean = weights.copy()
    if start is None:
        prior_mean[: -sum(sizes)] = 0
    events_seen = model.events_seen + len(events[0])
    minimize_with_adam(
        weights,
        prior_mean,
        partial(_evaluate_batch, model, weights, events),
        len(events[0]),
        epochs=epochs,
        learning_rate=learning_rate * (len(events[0]) / max(events_seen, 1)) ** 0.5,
        weight_decay=weight_decay,
        epsilon=_ADAM_EPSILON,
        shard_count=_SHARD_COUNT,
        max_batch_size=_MAX_BATCH_SIZE,
        generator=generator,
        threads=threads,
    )
    if not np.isfinite(weights).all():
        raise VQSpeechError("the low-rank fit diverged: decrease learning_rate")
    return replace(_replace_weights(model, weights), events_seen=events_seen)


class LowRankLearner:
    """Continues to fit `start` by Adam, on batches that the caller supplies one at a time."""

    def __init__(self, start: LowRankModel) -> None:
        self._start, self._weights = start, _flatten_weights(start)
        self._gradient = np.zeros_like(self._weights)
        self.optimizer = AdamOptimizer(len(self._weights), _ADAM_EPSILON)

    def step(self, active: ArrayLike, groups: ArrayLike, outcomes: ArrayLike, rate: float) -> None:
        """Update the weights at the learning `rate`. `fit_low_rank` has the other arguments."""
        model = self._start
        feature_count = len(model.feature_vectors)
        events = _check_events(active, groups, outcomes, feature_count, model.group_sizes)
        _evaluate_batch(model, self._weights, events, np.arange(len(events[0])), self._gradient)
        self.optimizer.step(self._weights, self._gradient, rate)

    def build_model(self) -> LowRankModel:
        return _replace_weights(self._start, self._weights)


def _check_events(
    active: ArrayLike,
    groups: ArrayLike,
    outcomes: ArrayLike,
    feature_count: int,
    group_sizes: tuple[int, ...],
) -> _Events:
    """Return the events as int32 arrays with valid indices, since the kernels check no bounds."""
    active, groups, outcomes = arrays = [np.asarray(array) for array in (active, groups, outcomes)]
    if active.ndim != 2 or not groups.shape == outcomes.shape == active.shape[:1]:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise VQSpeechError(
            f"active, groups and outcomes must be [N, slots], [N], [N], not {shapes}"
        )
    if any(array.dtype.kind not in "iu" for array in arrays):
        raise VQSpeechError("active, groups and outcomes must be arrays of integers")
    if active.size and (active.min() < -1 or active.max() >= feature_count):
        raise VQSpeechError(f"active features must be from -1 (unused) to {feature_count - 1}")
    if np.any((groups < 0) | (groups >= len(group_sizes))):
        raise VQSpeechError(f"groups must be from 0 to {len(group_sizes) - 1}")
    if np.any((outcomes < 0) | (outcomes >= np.array(group_sizes)[groups])):
        raise VQSpeechError("an outcome is outside its group: indices start at 0 in each group")
    active, groups, outcomes = (np.ascontiguousarray(array, np.int32) for array in arrays)
    return active, groups, outcomes


def _compute_group_offsets(group_sizes: tuple[int, ...]) -> Int32:
    return np.cumsum((0, *group_sizes), dtype=np.int32)


def _initialize_model(
    events: _Events,
    feature_count: int,
    group_sizes: tuple[int, ...],
    rank: int,
    generator: np.random.Generator,
) -> LowRankModel:
    """Return a model with small random vectors, and the outcomes' log frequencies as biases."""
    _, groups, outcomes = events
    offsets = _compute_group_offsets(group_sizes)
    counts = np.bincount(offsets[groups] + outcomes, minlength=offsets[-1]) + 1
    totals = np.repeat(np.add.reduceat(counts, offsets[:-1]), group_sizes)
    vectors = _INITIAL_DEVIATION * generator.standard_normal(
        (feature_count + len(counts), rank), np.float32
    )
    biases = np.log(counts / totals).astype(np.float32)
    return LowRankModel(vectors[:feature_count], vectors[feature_count:], biases, group_sizes)


def _flatten_weights(model: LowRankModel) -> Float32:
    arrays = model.feature_vectors, model.outcome_vectors.T, model.biases
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float32)


def _split_weights(model: LowRankModel, flat: Float32) -> tuple[Float32, Float32]:
    """Return views of `flat` weights, or their gradient, as feature vectors and outcome table."""
    rank, table_offset = model.feature_vectors.shape[1], model.feature_vectors.size
    return flat[:table_offset].reshape(-1, rank), flat[table_offset:].reshape(rank + 1, -1)


def _replace_weights(model: LowRankModel, flat: Float32) -> LowRankModel:
    features, table = _split_weights(model, flat)
    return LowRankModel(features.copy(), table[:-1].T.copy(), table[-1].copy(), model.group_sizes)


def _evaluate_batch(
    model: LowRankModel,
    weights: Float32,
    events: _Events,
    rows: Array,
    gradient: Float32 | None = None,
) -> Float64:
    """Return the log-likelihoods of the events `rows`, and add to `gradient` if it is given.

    `model` supplies only the layout of the flat `weights`.
    """
    order = np.argsort(events[1][rows], kind="stable")
    features, table = _split_weights(model, weights)
    scores = np.empty(len(rows))
    _evaluate_sorted_events(
        *(array.take(rows[order], axis=0) for array in events),
        _compute_group_offsets(model.group_sizes),
        features,
        table,
        np.empty((_TILE_EVENTS, len(table)), np.float32),
        np.empty((_TILE_EVENTS, round_up(max(model.group_sizes), LANES)), np.float32),
        scores,
        *_split_weights(model, np.empty(0, np.float32) if gradient is None else gradient),
    )
    scores[order] = scores.copy()
    return scores


@inline
def _sum_features(active: Int32, features: Float32, context: Float32) -> None:
    rank = features.shape[1]
    for r in range(rank):
        context[r] = 0
    context[rank] = 1
    for feature in active:
        if feature >= 0:
            for r in range(rank):
                context[r] += features[feature, r]


@inline
def _compute_logits(
    contexts: Float32, table: Float32, offset: int, size: int, logits: Float32
) -> None:
    for e in range(_TILE_EVENTS):
        for k in range(size):
            logits[e, k] = 0
    l0, l1, l2, l3 = logits[0], logits[1], logits[2], logits[3]
    for r in range(len(table)):
        c0, c1, c2, c3 = contexts[0, r], contexts[1, r], contexts[2, r], contexts[3, r]
        row = table[r, offset:]
        for k in range(size):
            weight = row[k]
            l0[k] += c0 * weight
            l1[k] += c1 * weight
            l2[k] += c2 * weight
            l3[k] += c3 * weight


@inline
def _compute_softmax_gradient(logits: Float32, size: int, outcome: int) -> float:
    """Replace `logits` with the gradient of −log P(outcome), and return log P(outcome)."""
    # Any shift near the maximum prevents overflow, and an integer maximum vectorises.
    max_logit = np.int32(logits[0])
    for k in range(size):
        max_logit = max(max_logit, np.int32(logits[k]))
    shift = np.float32(max_logit)
    outcome_logit = logits[outcome] - shift
    for k in range(0, size, LANES):
        store(logits, (k,), exp(load(logits, (k,)) - shift))
    total = np.float32(0)
    for k in range(size):
        total += logits[k]
    for k in range(size):
        logits[k] /= total
    logits[outcome] -= np.float32(1)
    return outcome_logit - np.log(total)


@inline
def _backpropagate_tile(
    errors: Float32, table: Float32, offset: int, size: int, contexts: Float32, gradient: Float32
) -> None:
    """Add to the outcome table's `gradient`, and replace `contexts` with their own gradients."""
    e0, e1, e2, e3 = errors[0], errors[1], errors[2], errors[3]
    for r in range(len(table)):
        c0, c1, c2, c3 = contexts[0, r], contexts[1, r], contexts[2, r], contexts[3, r]
        row, sums = table[r, offset:], gradient[r, offset:]
        g0 = g1 = g2 = g3 = np.float32(0)
        for k in range(size):
            weight, d0, d1, d2, d3 = row[k], e0[k], e1[k], e2[k], e3[k]
            sums[k] += c0 * d0 + c1 * d1 + c2 * d2 + c3 * d3
            g0 += weight * d0
            g1 += weight * d1
            g2 += weight * d2
            g3 += weight * d3
        contexts[0, r], contexts[1, r], contexts[2, r], contexts[3, r] = g0, g1, g2, g3


@kernel
def _evaluate_sorted_events(
    active: Int32_2D,
    groups: Int32_1D,
    outcomes: Int32_1D,
    group_offsets: Int32_1D,
    features: Float32_2D,
    table: Float32_2D,
    contexts: Float32_2D,
    logits: Float32_2D,
    log_likelihoods: Float64_1D,
    feature_gradient: Float32_2D,
    table_gradient: Float32_2D,
) -> None:
    """Compute `log_likelihoods` of events sorted by group, and add to any non-empty gradients.

    `contexts` [tile, rank + 1] and `logits` [tile, largest group size rounded up] are scratch.
    """
    start = 0
    while start < len(groups):
        group = groups[start]
        offset, size = group_offsets[group], group_offsets[group + 1] - group_offsets[group]
        count = 0
        while (
            count < _TILE_EVENTS and start + count < len(groups) and groups[start + count] == group
        ):
            _sum_features(active[start + count], features, contexts[count])
            count += 1
        # A context of zeros adds nothing to the gradient.
        for e in range(count, _TILE_EVENTS):
            for r in range(len(table)):
                contexts[e, r] = 0
        _compute_logits(contexts, table, offset, size, logits)
        for e in range(count):
            log_likelihoods[start + e] = _compute_softmax_gradient(
                logits[e], size, outcomes[start + e]
            )
        if table_gradient.size:
            _backpropagate_tile(logits, table, offset, size, contexts, table_gradient)
            for e in range(count):
                for feature in active[start + e]:
                    if feature >= 0:
                        for r in range(features.shape[1]):
                            feature_gradient[feature, r] += contexts[e, r]
        start += count
