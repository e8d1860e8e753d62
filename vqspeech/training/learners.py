"""Stochastic fitting of networks and parameter streams, one batch of coded speech at a time.

The encoder's choices depend on the tables, so they converge fastest if the speech is coded again
after every small update. A *learner* keeps the floating-point weights and the optimizer's state
between batches, since the stored 8-bit tables would round such updates away.
"""

from dataclasses import dataclass, replace

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.dsp.bands import compute_cosine_basis
from vqspeech.kernels.nn import Layer, Network
from vqspeech.mce.adam import AdamOptimizer
from vqspeech.mce.low_rank import LowRankLearner
from vqspeech.mce.lpc import levinson, reflections_to_autocorrelations
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.entropy_model import EntropyModel
from vqspeech.quantization.stream import StreamQuantizer
from vqspeech.training.backprop import initialize_network, run_backpropagation
from vqspeech.training.statistics import Dataset
from vqspeech.training.stream_fitting import (
    compute_centroid_gains,
    convert_to_integer_model,
    convert_to_low_rank,
    extract_entropy_events,
    fit_entropy_model,
    fit_rate_model,
)

_NETWORK_BATCH_ROWS, _ENTROPY_BATCH_EVENTS, _MIN_BATCH_COUNT = 1500, 8192, 2
# The learning rate rises over this many steps, while Adam's moment estimates converge.
_WARM_UP_STEPS = 10
_MAX_REFLECTION = 0.99
# At each grid point, the old rate model has the weight of this many blocks.
_RATE_MODEL_PSEUDO_COUNT = 400


@dataclass(frozen=True)
class LearningRates:
    """The step size of each kind of table."""

    network: float
    entropy_model: float
    codewords: float  # the weight of one block, relative to a codeword's previous value

    def scale(self, factor: float) -> "LearningRates":
        return LearningRates(*(factor * rate for rate in vars(self).values()))


# Tables that start out trained gain most from low noise, and new ones from large steps.
TRAINED_RATES = LearningRates(network=0.0007, entropy_model=0.003, codewords=1 / 150)
UNTRAINED_RATES = LearningRates(network=0.002, entropy_model=0.01, codewords=1 / 40)


def _draw_batches(row_count: int, batch_rows: int, generator: np.random.Generator) -> list[Array]:
    batch_count = min(max(round(row_count / batch_rows), _MIN_BATCH_COUNT), row_count)
    return np.array_split(generator.permutation(row_count), batch_count) if row_count else []


def _apply_warm_up(rate: float, optimizer: AdamOptimizer) -> float:
    return rate * min((optimizer.step_count + 1) / _WARM_UP_STEPS, 1)


def _compute_principal_axes(rows: Float32) -> Float32:
    """Return the eigenvectors of the second moments of `rows` [N, columns], as columns."""
    return np.linalg.eigh((rows.T @ rows).astype(np.float64))[1].astype(np.float32)


class NetworkLearner:
    """Fits a network with Adam, in the principal axes of each layer's inputs and output errors.

    Adjacent bands and frames are strongly correlated, which slows Adam in the original axes. This
    is SOAP (Vyas and others, 2024), with axes that are fixed by the first batch.
    """

    def __init__(self, start: Network, group_widths: list[int]) -> None:
        """Each frame's outputs form groups of `group_widths`, which share a loss weight."""
        self.network, self._group_widths = start, group_widths
        self._tables: list[Float32] = []  # each layer's matrix, with its biases as the last row
        self._axes: list[tuple[Float32, Float32]] = []
        self._optimizers: list[AdamOptimizer] = []

    def update(self, dataset: Dataset, rate: float, generator: np.random.Generator) -> None:
        """Replace `network` with the result of one epoch on `dataset`."""
        for rows in _draw_batches(len(dataset["inputs"]), _NETWORK_BATCH_ROWS, generator):
            if not self._tables:
                self._initialize_tables(dataset, generator)
            factors = self._compute_gradient_factors(dataset, rows)
            for table, axes, optimizer, (inputs, errors) in zip(
                self._tables, self._axes, self._optimizers, factors, strict=True
            ):
                gradient = np.vstack([inputs.T @ errors, errors.sum(axis=0)])
                step = np.zeros_like(table)
                rotated = axes[0].T @ gradient @ axes[1]
                optimizer.step(step.ravel(), rotated, _apply_warm_up(rate, optimizer))
                table += axes[0] @ step @ axes[1].T
        if self._tables:
            layers = (Layer.from_float(table[:-1], table[-1]) for table in self._tables)
            self.network = replace(self.network, layers=tuple(layers))

    def _initialize_tables(self, dataset: Dataset, generator: np.random.Generator) -> None:
        if not self.network.layers[0].weights.any():
            self.network = initialize_network(self.network.widths, dataset["inputs"], generator)
        self._tables = [np.vstack([layer.matrix, layer.biases]) for layer in self.network.layers]
        self._optimizers = [AdamOptimizer(table.size) for table in self._tables]
        rows = generator.permutation(len(dataset["inputs"]))[: 3 * _NETWORK_BATCH_ROWS]
        for inputs, errors in self._compute_gradient_factors(dataset, rows):
            extended = np.pad(inputs, ((0, 0), (0, 1)), constant_values=1)
            self._axes.append((_compute_principal_axes(extended), _compute_principal_axes(errors)))

    def _compute_gradient_factors(
        self, dataset: Dataset, rows: Array
    ) -> list[tuple[Float32, Float32]]:
        inputs = (dataset["inputs"][rows] - self.network.input_means) * self.network.input_scales
        weights = np.repeat(dataset["weights"][rows], self._group_widths, axis=2)
        layers = [(table[:-1], table[-1]) for table in self._tables]
        return run_backpropagation(layers, inputs, dataset["targets"][rows], weights)


class StreamLearner:
    """Fits the codewords, predictor, entropy model and rate model of a parameter stream."""

    def __init__(self, start: StreamQuantizer) -> None:
        model, codewords = start.model, start.model.codewords
        self.stream = start
        self._predictor = NetworkLearner(model.predictor, [model.shape.band_count])
        self._entropy_model: LowRankLearner | None = None
        self._centroids = reflections_to_autocorrelations(
            codewords.reflections, codewords.log_gains
        )

    def update(
        self,
        dataset: Dataset,
        cell_sums: Array,
        rates: LearningRates,
        generator: np.random.Generator,
    ) -> None:
        """Replace `stream`, given the results of `collect_stream_statistics` for one batch."""
        weights = dataset["weights"][..., None] / self.stream.model.shape.band_count
        self._predictor.update(dataset | {"weights": weights}, rates.network, generator)
        codewords = self._update_codewords(cell_sums, rates.codewords, dataset["weights"].size)
        model = replace(
            self.stream.model.replace_codewords(codewords),
            predictor=self._predictor.network,
            entropy_model=self._update_entropy_model(dataset, rates.entropy_model, generator),
        )
        rate_model = fit_rate_model(self.stream.rate_model, dataset, _RATE_MODEL_PSEUDO_COUNT)
        self.stream = StreamQuantizer(model, rate_model)

    def _update_codewords(self, cell_sums: Array, rate: float, frame_count: int) -> Codewords:
        """Move each codeword's autocorrelations towards those of its cell's centroid."""
        model, band_count = self.stream.model, self.stream.model.shape.band_count
        gains = compute_centroid_gains(model, cell_sums, 1 / rate, frame_count)
        spectra = np.exp(model.codeword_log_spectra[:, : model.shape.size]).reshape(gains.shape)
        basis = compute_cosine_basis(band_count, self._centroids.shape[-1] - 1) / band_count
        changes = (spectra * (gains - 1)).reshape(-1, band_count) @ basis
        centroids = self._centroids + changes.reshape(self._centroids.shape)
        # The bands only sample a codeword's spectrum, so a change can make a sharp one unstable.
        is_stable = np.abs(levinson(centroids)[0]).max(axis=2, initial=0) < _MAX_REFLECTION
        is_stable &= centroids[..., 0] > 0
        self._centroids[is_stable] = centroids[is_stable]
        return Codewords.from_autocorrelations(self._centroids)

    def _update_entropy_model(
        self, dataset: Dataset, rate: float, generator: np.random.Generator
    ) -> EntropyModel:
        model = self.stream.model
        if not model.entropy_model.outcomes.any():
            return fit_entropy_model(model, dataset, 1, 1, generator, 1)
        if self._entropy_model is None:
            start = convert_to_low_rank(model.entropy_model, model.stage_sizes)
            self._entropy_model = LowRankLearner(start)
        learner, events = self._entropy_model, extract_entropy_events(dataset, model.stage_sizes)
        for rows in _draw_batches(len(events[0]), _ENTROPY_BATCH_EVENTS, generator):
            active, groups, outcomes = (array[rows] for array in events)
            learner.step(active, groups, outcomes, _apply_warm_up(rate, learner.optimizer))
        return convert_to_integer_model(learner.build_model())
