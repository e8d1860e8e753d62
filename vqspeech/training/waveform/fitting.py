"""The fitting of a `WaveformModel` to coded clips."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from vqspeech.arrays import Array
from vqspeech.config import Config
from vqspeech.training.optimizer import MuonOptimizer, compute_learning_rates
from vqspeech.training.waveform.examples import (
    Clip,
    collect_context_examples,
    collect_mixer_examples,
)
from vqspeech.training.waveform.networks import (
    TorchNetwork,
    compute_context_loss,
    compute_mixer_loss,
    gather_mixer_inputs,
)
from vqspeech.utils.progress import Progress, ignore_progress
from vqspeech.waveform.model import (
    WaveformModel,
    compute_prior_probabilities,
    quantize_probabilities,
)
from vqspeech.waveform.planes import CODER_TAPS
from vqspeech.waveform.tables import build_waveform_tables

_CONTEXT_WIDTHS, _MIXER_WIDTHS = (48, 32), (48, 32)
_CONTEXT_BATCH_ROWS, _MIXER_BATCH_EXAMPLES = 4096, 4
_LEARNING_RATE, _ADAM_RATE_RATIO = 0.01, 0.3
# The rows and the examples from which the inputs' covariance is estimated.
_WHITENING_ROWS, _WHITENING_EXAMPLES = 100_000, 48
# The weight of the prior in each context's counts.
_PRIOR_COUNT = 100


def _optimize_network(
    network: TorchNetwork, compute_loss: Callable[[], Tensor], step_count: int, progress: Progress
) -> float:
    """Take `step_count` steps, and return the mean loss of the last tenth."""
    optimizer, losses = MuonOptimizer(network, list(network.weights)[:-1], _ADAM_RATE_RATIO), []
    for rate in compute_learning_rates(step_count, _LEARNING_RATE):
        loss = compute_loss()
        optimizer.step(loss, rate)
        losses.append(loss.item())
        progress("waveform networks", len(losses), step_count)
    return float(np.mean(losses[-max(step_count // 10, 1) :]))


def _collect_context_examples(
    model: WaveformModel, config: Config, clips: Sequence[Clip], generator: np.random.Generator
) -> tuple[Sequence[Array], WaveformModel]:
    """Return the rows of each of `clips`, and `model` with their symbols' frequencies."""
    tables = build_waveform_tables(config, model)
    results = (collect_context_examples(tables, clip, generator) for clip in clips)
    rows, counts = zip(*results, strict=True)
    weights = sum(counts) + _PRIOR_COUNT * compute_prior_probabilities()
    return rows, replace(model, frequencies=quantize_probabilities(weights))


def fit_frequencies(model: WaveformModel, config: Config, clips: Sequence[Clip]) -> WaveformModel:
    """Return `model` with the frequencies of the symbols with which it codes `clips`."""
    return _collect_context_examples(model, config, clips, np.random.default_rng(0))[1]


def fit_context_network(
    model: WaveformModel,
    config: Config,
    clips: Sequence[Clip],
    step_count: int,
    generator: np.random.Generator,
    progress: Progress = ignore_progress,
) -> tuple[WaveformModel, float]:
    """Return `model` refitted to the contexts in which it codes `clips`, and the final loss."""
    parts, model = _collect_context_examples(model, config, clips, generator)
    rows = torch.from_numpy(np.concatenate(parts))
    del parts

    def draw_rows(count: int) -> Tensor:
        return rows[generator.integers(len(rows), size=count)]

    inputs = draw_rows(_WHITENING_ROWS)[:, : len(CODER_TAPS)]
    network = TorchNetwork(model.context_network, _CONTEXT_WIDTHS, inputs)
    loss = _optimize_network(
        network,
        lambda: compute_context_loss(network, draw_rows(_CONTEXT_BATCH_ROWS)),
        step_count,
        progress,
    )
    return replace(model, context_network=network.export_matrices()), loss


def fit_mixer_network(
    model: WaveformModel,
    config: Config,
    clips: Sequence[Clip],
    step_count: int,
    generator: np.random.Generator,
    progress: Progress = ignore_progress,
) -> tuple[WaveformModel, float]:
    """Return `model` with its mixer refitted to `clips`, and the final loss."""
    tables = build_waveform_tables(config, model)
    examples = [example for clip in clips for example in collect_mixer_examples(tables, clip)]

    def draw_examples(count: int) -> list[Tensor]:
        batch = [examples[index] for index in generator.integers(len(examples), size=count)]
        return [torch.from_numpy(np.stack(field)) for field in zip(*batch, strict=True)]

    inputs = gather_mixer_inputs(draw_examples(_WHITENING_EXAMPLES)[0]).flatten(1).T
    network = TorchNetwork(model.mixer_network, _MIXER_WIDTHS, inputs)
    loss = _optimize_network(
        network,
        lambda: compute_mixer_loss(network, *draw_examples(_MIXER_BATCH_EXAMPLES)),
        step_count,
        progress,
    )
    return replace(model, mixer_network=network.export_matrices()), loss
