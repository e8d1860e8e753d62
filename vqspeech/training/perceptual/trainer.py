"""The post-filter's training loop, on a GPU if there is one.

Each iteration fills a buffer with vocoded audio, moves it to the device, and trains on it.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from vqspeech.arrays import Array
from vqspeech.codebook import Codebook, CurvePoint
from vqspeech.config import Config
from vqspeech.training.checkpoint import Checkpoint
from vqspeech.training.optimizer import compute_learning_rates, record_cuda_graph
from vqspeech.training.perceptual.buffer import collect_buffer
from vqspeech.training.perceptual.initialization import initialize_weights
from vqspeech.training.perceptual.loss import PostfilterLoss
from vqspeech.training.perceptual.torch_postfilter import TorchPostfilter
from vqspeech.training.sampling import CorpusIndex, TaskRunner, get_augmentation
from vqspeech.training.statistics import Dataset, concatenate_datasets
from vqspeech.utils.threads import resolve_thread_count

_STEPS_PER_ITERATION, _SEQUENCE_FRAMES = 1000, 264
# For each device type, the sequences in a batch, and the epochs that amortise filling a buffer.
_BATCH_SIZES, _EPOCHS_PER_BUFFER = {"cpu": 4, "cuda": 64}, {"cpu": 3, "cuda": 12}
_MIN_BUFFER_SECONDS = 60.0
# The peak learning rate from random weights, and from trained ones.
_LEARNING_RATE, _FINE_TUNING_RATE = 1.2e-3, 4e-4
_CALIBRATION_BATCHES = 100
# Makes the random numbers independent of those in the other training phases.
_SEED_STREAM = 2

Batch = dict[str, Tensor]


def train_postfilter(
    codebook: Codebook,
    corpus: CorpusIndex,
    config: Config,
    seed: int,
    runner: TaskRunner,
    checkpoint: Checkpoint,
    criterion: PostfilterLoss,
    collect: Callable[..., list[Dataset]] = collect_buffer,
) -> Codebook:
    """Return `codebook` with a post-filter trained on `corpus`, and the same identity.

    Training starts from any weights that `codebook` has, and resumes after the iterations in its
    history. `collect` has the signature of `collect_buffer`.
    """
    shape = {key: getattr(config, key) for key in ("corrector_width", "corrector_channels")}
    quantizer = codebook.get_variable_rate_quantizer()
    quantizer = replace(quantizer, config=replace(codebook.config, **shape))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_num_threads(resolve_thread_count(runner.threads))
    iteration_count = -(-config.corrector_steps // _STEPS_PER_ITERATION)
    peak_rate = _FINE_TUNING_RATE if config.networks_from else _LEARNING_RATE
    all_rates = compute_learning_rates(config.corrector_steps, peak_rate)
    for iteration in range(codebook.steps_done("corrector"), iteration_count):
        rates = np.array_split(all_rates, iteration_count)[iteration]
        generator = np.random.default_rng([seed, iteration, _SEED_STREAM])
        frame_count = len(rates) * _BATCH_SIZES[device.type] * _SEQUENCE_FRAMES
        seconds = frame_count * config.frame_seconds / _EPOCHS_PER_BUFFER[device.type]
        step = f"corrector {iteration + 1} of {iteration_count}"
        collector, fitter = runner.select_iteration(iteration, iteration_count).split_progress(1, 4)
        results = collector.map_tasks(
            step,
            partial(collect, codebook=codebook, augmentation=get_augmentation(config)),
            corpus.draw_training_tasks(max(seconds, _MIN_BUFFER_SECONDS), generator),
        )
        dataset = concatenate_datasets(list(chain.from_iterable(results)))
        weights = initialize_weights(codebook.postfilter_network, config, dataset, generator)
        model = TorchPostfilter(weights, config).to(device)
        buffer = {key: torch.from_numpy(column).to(device) for key, column in dataset.items()}
        distance = run_training_steps(
            model, criterion.to(device), buffer, rates, generator, partial(fitter.progress, step)
        )
        if iteration == iteration_count - 1:
            calibrate_output_power(model, buffer, generator)
        point = CurvePoint("corrector", config.corrector_width, iteration + 1, distance, None)
        history = (*codebook.history, point)
        codebook = Codebook.from_quantizer(
            quantizer, codebook.parameter_enhancer, history, model.export_weights()
        )
        checkpoint.save_codebook(codebook)
    return codebook


def _draw_starts(buffer: Batch, batch_count: int, generator: np.random.Generator) -> Tensor:
    """Return the first row in `buffer` of each sequence, as [`batch_count`, batch size]."""
    device = buffer["inputs"].device
    size = batch_count, _BATCH_SIZES[device.type]
    return torch.tensor(generator.integers(len(buffer["inputs"]), size=size), device=device)


def _filter_batch(model: TorchPostfilter, buffer: Batch, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return the post-filtered and the target samples [batch, samples] from the rows `starts`."""
    rows = starts[:, None] + torch.arange(_SEQUENCE_FRAMES, device=starts.device)
    batch = {key: column[rows % len(column)].float() for key, column in buffer.items()}
    output = model(batch["inputs"], batch["vocoded"].flatten(1), batch["inverse_floors"])
    return output, batch["target"][:, model.pre_roll_frames :].flatten(1)[:, : output.shape[1]]


@torch.no_grad()
def calibrate_output_power(
    model: TorchPostfilter, buffer: Batch, generator: np.random.Generator
) -> None:
    """Scale the output of `model` by the median ratio of target power to output power.

    An estimate of a log spectrum underestimates the power, which the loss barely penalises.
    """
    all_starts = _draw_starts(buffer, _CALIBRATION_BATCHES, generator)
    pairs = (_filter_batch(model, buffer, starts) for starts in all_starts)
    powers = [torch.stack(pair).square().mean(dim=2) + 1 for pair in pairs]
    output, target = torch.cat(powers, dim=1)
    model.scale_output_power(float((target / output).median()))


def run_training_steps(
    model: TorchPostfilter,
    criterion: PostfilterLoss,
    buffer: Batch,
    learning_rates: Array,
    generator: np.random.Generator,
    report: Callable[[int, int], None],
) -> float:
    """Take a step at each of `learning_rates`. Return the mean distance that `criterion` gives.

    `report` receives the completed and the total number of steps.
    """
    all_starts = _draw_starts(buffer, len(learning_rates), generator)
    optimizer, starts = model.create_optimizer(), all_starts[0].clone()
    learning_rate, total = (torch.zeros((), device=starts.device) for _ in range(2))

    def run_step() -> None:
        loss, distance = criterion(*_filter_batch(model, buffer, starts))
        optimizer.step(loss, learning_rate)
        total.add_(distance)

    step_function = run_step
    if starts.is_cuda:
        torch.backends.cuda.matmul.allow_tf32 = True
        step_function = record_cuda_graph(run_step)
        total.zero_()
    for index, rate in enumerate(learning_rates.tolist()):
        starts.copy_(all_starts[index])
        learning_rate.fill_(rate)
        step_function()
        report(index + 1, len(learning_rates))
    return total.item() / len(learning_rates)
