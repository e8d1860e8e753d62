"""One iteration of variable-rate training: a sample of speech, coded and fitted in batches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from threadpoolctl import threadpool_limits

from vqspeech.codebook import Codebook
from vqspeech.config import Config
from vqspeech.dsp.bands import VOICING_BAND_COUNT
from vqspeech.dsp.parameters import EncoderFeatures
from vqspeech.payload.symbols import Stream
from vqspeech.quantization.enhancement import EnhancementQuantizer
from vqspeech.quantization.variable_rate import VariableRateQuantizer
from vqspeech.training.learners import LearningRates, NetworkLearner, StreamLearner
from vqspeech.training.sampling import (
    Augmentation,
    CodingTask,
    CorpusIndex,
    Task,
    TaskRunner,
    analyse_chunks,
)
from vqspeech.training.statistics import (
    Statistics,
    TrainingScope,
    collect_statistics,
    merge_statistics,
)
from vqspeech.utils.threads import map_ordered

# Each analysed chunk is coded this many times, at other bit rates and block boundaries.
CODINGS_PER_CHUNK = 3
# The time to read and analyse speech, relative to the time to code it and fit the tables once.
ANALYSIS_WEIGHT = 0.3
# A batch is this long, unless an iteration would then have too few.
_BATCH_SECONDS, _MIN_BATCH_COUNT = 360.0, 8
_TASK_SECONDS, _MIN_TASK_COUNT = 90.0, 2


@dataclass(frozen=True)
class TrainingPhase:
    """What the iterations of one phase of training fit, and on how much speech."""

    scope: TrainingScope
    augmentation: Augmentation
    iteration_count: int
    seconds: float  # the speech that each iteration codes
    rates: LearningRates  # at the start. From the middle of the phase, they fall linearly to 0.
    collect: Callable[..., Statistics] = collect_statistics  # or a function with its parameters


def run_iteration(
    codebook: Codebook,
    corpus: CorpusIndex,
    phase: TrainingPhase,
    step: str,
    generator: np.random.Generator,
    runner: TaskRunner,
    iteration: int,
) -> tuple[Codebook, Statistics]:
    """Return `codebook` after the zero-based `iteration` of `phase`, and its summed distortions.

    Progress is reported as `step`. The result does not depend on the number of threads.
    """
    tasks = corpus.draw_training_tasks(phase.seconds / CODINGS_PER_CHUNK, generator)
    analysis_runner, runner = runner.split_progress(ANALYSIS_WEIGHT, CODINGS_PER_CHUNK)
    chunks = analyse_sample(tasks, codebook.config, phase.augmentation, step, analysis_runner)
    return fit_chunks(codebook, chunks, phase, step, generator, runner, iteration)


def fit_chunks(
    codebook: Codebook,
    chunks: list[EncoderFeatures],
    phase: TrainingPhase,
    step: str,
    generator: np.random.Generator,
    runner: TaskRunner,
    iteration: int,
) -> tuple[Codebook, Statistics]:
    """Return the result of `run_iteration`, given the analysed `chunks` of its sample."""
    batch_count = max(round(phase.seconds / _BATCH_SECONDS), _MIN_BATCH_COUNT)
    learner, totals = _CodebookLearner(codebook), []
    for index, batch in enumerate(_draw_batches(chunks, batch_count, generator)):
        runner.progress(step, index, batch_count)
        collect = partial(phase.collect, codebook=codebook, scope=phase.scope)
        statistics = merge_statistics(runner.map_quietly(collect, batch))
        remaining = 1 - (iteration + (index + 0.5) / batch_count) / phase.iteration_count
        rates = phase.rates.scale(min(2 * remaining, 1))
        codebook = learner.update(statistics, rates, generator, runner.threads)
        totals.append(Statistics({}, {}, statistics.distortion_sums))
    runner.progress(step, batch_count, batch_count)
    return codebook, merge_statistics(totals)


def analyse_sample(
    tasks: list[Task], config: Config, augmentation: Augmentation, step: str, runner: TaskRunner
) -> list[EncoderFeatures]:
    """Return the features of each chunk of `tasks`, reporting progress as a part of `step`."""
    analyse = partial(analyse_chunks, config=config, augmentation=augmentation)
    return list(chain.from_iterable(runner.map_tasks(f"{step}, analysing", analyse, tasks)))


def create_coding_tasks(
    chunks: list[EncoderFeatures], generator: np.random.Generator
) -> list[CodingTask]:
    """Return the tasks that code each of `chunks` once."""
    seconds = sum(len(chunk) * chunk.config.frame_seconds for chunk in chunks)
    count = min(max(round(seconds / _TASK_SECONDS), _MIN_TASK_COUNT), len(chunks))
    seeds = generator.integers(1 << 62, size=count).tolist()
    return [CodingTask(chunks[index::count], seed) for index, seed in enumerate(seeds)]


def _draw_batches(
    chunks: list[EncoderFeatures], batch_count: int, generator: np.random.Generator
) -> Iterator[list[CodingTask]]:
    """Yield the tasks of each batch, which together code every chunk `CODINGS_PER_CHUNK` times."""
    order = np.concatenate([generator.permutation(len(chunks)) for _ in range(CODINGS_PER_CHUNK)])
    for batch in np.array_split(order, batch_count):
        yield create_coding_tasks([chunks[index] for index in batch], generator)


class _CodebookLearner:
    """The learners of a codebook's streams and networks."""

    def __init__(self, codebook: Codebook) -> None:
        quantizer, config = codebook.get_variable_rate_quantizer(), codebook.config
        assert codebook.parameter_enhancer is not None
        self._codebook = codebook
        self._streams = dict(zip(Stream, map(StreamLearner, quantizer.streams), strict=False))
        group_widths = [config.bands, 1, VOICING_BAND_COUNT]
        self._networks = {"refiner": NetworkLearner(codebook.parameter_enhancer, group_widths)}
        if layer := quantizer.enhancement:
            self._networks["estimate"] = NetworkLearner(layer.predictor, [config.detail_bands])

    def update(
        self,
        statistics: Statistics,
        rates: LearningRates,
        generator: np.random.Generator,
        threads: int | None,
    ) -> Codebook:
        """Update each learner that `statistics` has data for, and return the new codebook."""
        updates: list[Callable[[np.random.Generator], None]] = [
            partial(self._networks[name].update, dataset, rates.network)
            for name, dataset in statistics.networks.items()
        ]
        for stream, (dataset, cell_sums) in statistics.streams.items():
            updates.append(partial(self._streams[stream].update, dataset, cell_sums, rates))
        jobs = list(zip(updates, generator.spawn(len(updates)), strict=True))
        # The learners run in parallel, and single-threaded BLAS has a fixed summation order.
        with threadpool_limits(1, "blas"):
            list(map_ordered(lambda job: job[0](job[1]), jobs, threads))
        return self._build_codebook()

    def _build_codebook(self) -> Codebook:
        envelope, pitch, *streams = (learner.stream for learner in self._streams.values())
        layer = None
        if streams:
            layer = EnhancementQuantizer(self._networks["estimate"].network, tuple(streams))
        codebook = replace(self._codebook, parameter_enhancer=self._networks["refiner"].network)
        quantizer = VariableRateQuantizer(codebook.config, envelope, pitch, layer)
        return codebook.replace_quantizer(quantizer)
