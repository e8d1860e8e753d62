"""Training of a variable-rate codebook: its initial tables, and the iterations that refit them."""

from dataclasses import replace
from functools import partial

import numpy as np

from vqspeech.arrays import Array
from vqspeech.codebook import Codebook, CurvePoint
from vqspeech.config import Config
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.nn import Network
from vqspeech.payload.symbols import Stream
from vqspeech.payload.variable_rate import build_base_layouts
from vqspeech.quantization.variable_rate import VariableRateQuantizer
from vqspeech.synthesis.enhancer import get_enhancer_widths
from vqspeech.training.checkpoint import Checkpoint
from vqspeech.training.learners import TRAINED_RATES, UNTRAINED_RATES
from vqspeech.training.lloyd import count_distinct_rows
from vqspeech.training.rounds import (
    ANALYSIS_WEIGHT,
    TrainingPhase,
    analyse_sample,
    create_coding_tasks,
    run_iteration,
)
from vqspeech.training.sampling import CodingTask, CorpusIndex, TaskRunner, get_augmentation
from vqspeech.training.statistics import (
    BASE_BITRATE_RANGE,
    Statistics,
    TrainingScope,
    collect_open_loop_residuals,
    collect_statistics,
    concatenate_by_position,
    measure_enhanced_distortion,
    merge_statistics,
)
from vqspeech.training.stream_fitting import LearningSchedule, initialize_stream, update_stream
from vqspeech.training.warm_start import load_initial_codebook

# An iteration encodes this many augmented copies of the corpus, within this range of durations.
_CORPUS_REPEATS, _ITERATION_SECONDS_RANGE = 8, (600.0, 10_800.0)
_INITIALIZATION_SECONDS, _MAX_REINITIALIZATION_SECONDS = 2000.0, 3600.0
# About 0.5 dB in a log spectrum.
_DISTINCT_RESIDUAL_STEP = 1 / 32
_FULL_SIZE_STAGES, _MAX_LATER_STAGE_SIZE, _PITCH_STAGE_SIZES = 2, 256, (64, 32, 32)
_MIN_BLOCKS_PER_CODEWORD, _DEFAULT_BLOCKS_PER_CODEWORD, _DEFAULT_SIZE_RANGE = 2, 16, (16, 512)
_BLOCKS_PER_ENHANCER_UNIT, _MIN_ENHANCER_WIDTH = 64, 64
# The predictor changes quickly in the first iterations, so each reinitialises the codewords.
_INITIAL_ITERATIONS = 2
# For progress: the time of the initialization in iterations, and the parts of an iteration's time
# for fitting, for analysing the held-out speech and for coding it.
_INITIALIZATION_WEIGHT, _ITERATION_WEIGHTS = 0.3, (0.95, 0.0, 0.05)

_BASE_LAYER = TrainingScope(BASE_BITRATE_RANGE, (Stream.ENVELOPE, Stream.PITCH), network_interval=2)
_ALL_LAYERS = TrainingScope((BASE_BITRATE_RANGE[0], 4000.0), tuple(Stream), network_interval=3)


def train_variable_rate(
    corpus: CorpusIndex,
    config: Config,
    seed: int,
    runner: TaskRunner,
    checkpoint: Checkpoint,
) -> Codebook:
    """Return a codebook that is trained on `corpus`.

    It has an enhancement layer only if the codebook that it starts from has one. Each iteration
    depends only on the previous codebook, so a resumed run gives the same bytes.
    """
    codebook = checkpoint.load_codebook()
    initial_count = 0 if config.networks_from else _INITIAL_ITERATIONS
    iteration_count = initial_count + config.rounds
    first_runner, runner = runner.split_progress(
        _INITIALIZATION_WEIGHT * bool(initial_count), iteration_count
    )
    if codebook is None and config.networks_from:
        codebook = load_initial_codebook(config)
    elif codebook is None:
        codebook = _initialize_codebook(corpus, config, seed, first_runner)
    phase = _create_phase(corpus, codebook.config)
    held_out_tasks = None
    for iteration in range(codebook.steps_done("round"), iteration_count):
        step = f"round {iteration + 1} of {iteration_count}"
        generator = np.random.default_rng([seed, iteration + 1])
        iteration_runner = runner.select_iteration(iteration, iteration_count)
        fitter, analyser, checker = iteration_runner.split_progress(*_ITERATION_WEIGHTS)
        arguments = codebook, corpus, phase, step, generator, fitter
        if iteration < initial_count:
            updated, statistics = _reinitialize_streams(*arguments)
        else:
            updated, statistics = run_iteration(*arguments, iteration - initial_count)
        held_out_tasks = held_out_tasks or _create_held_out_tasks(corpus, config, step, analyser)
        held_out = _measure_held_out_distortion(updated, held_out_tasks, checker, step)
        distortion = statistics.get_mean_distortion(Stream.ENVELOPE)
        point = CurvePoint("round", len(updated), iteration + 1, distortion, held_out)
        codebook = replace(updated, history=(*updated.history, point))
        checkpoint.save_codebook(codebook)
    return codebook


def _create_phase(corpus: CorpusIndex, config: Config) -> TrainingPhase:
    seconds = float(np.clip(_CORPUS_REPEATS * corpus.seconds, *_ITERATION_SECONDS_RANGE))
    scope = _ALL_LAYERS if config.detail_bands else _BASE_LAYER
    rates = TRAINED_RATES if config.networks_from else UNTRAINED_RATES
    return TrainingPhase(scope, get_augmentation(config), config.rounds, seconds, rates)


def _floor_to_power_of_two(count: int, minimum: int, maximum: int) -> int:
    return min(max(1 << max(count.bit_length() - 1, 0), minimum), maximum)


def _count_distinct_blocks(residuals: Array) -> int:
    """Return the number of distinct rows of `residuals`, ignoring rounding errors."""
    steps = np.rint(residuals / _DISTINCT_RESIDUAL_STEP).astype(np.int32)
    return count_distinct_rows(steps.astype(np.float32), len(steps))


def _initialize_codebook(
    corpus: CorpusIndex, config: Config, seed: int, runner: TaskRunner
) -> Codebook:
    """Return a codebook sized for `corpus`, with codewords trained on open-loop residuals."""
    generator = np.random.default_rng([seed, 0])
    tasks = corpus.draw_tasks(min(corpus.seconds, _INITIALIZATION_SECONDS), generator)
    collect = partial(collect_open_loop_residuals, config=config)
    datasets = concatenate_by_position(runner.map_tasks("analysing", collect, tasks))
    distinct_count = _count_distinct_blocks(datasets[0]["residuals"]) if datasets else 0
    block_count = round(distinct_count * max(corpus.seconds / _INITIALIZATION_SECONDS, 1))
    size = config.size or _floor_to_power_of_two(
        block_count // _DEFAULT_BLOCKS_PER_CODEWORD, *_DEFAULT_SIZE_RANGE
    )
    min_blocks = _MIN_BLOCKS_PER_CODEWORD * max(size, _PITCH_STAGE_SIZES[1])
    if block_count < min_blocks:
        raise VQSpeechError(
            f"{size} codewords need at least {np.ceil(min_blocks * config.block_seconds):.0f} s of "
            f"varied speech, and there is {block_count * config.block_seconds:.1f} s: "
            "give more speech, or a smaller size"
        )
    enhancer_width = _floor_to_power_of_two(
        block_count // _BLOCKS_PER_ENHANCER_UNIT, _MIN_ENHANCER_WIDTH, config.refiner_width
    )
    config = replace(config.drop_enhancement_layer(), size=size, refiner_width=enhancer_width)
    envelope_sizes = [
        size if stage < _FULL_SIZE_STAGES else min(size, _MAX_LATER_STAGE_SIZE)
        for stage in range(config.stages)
    ]
    pitch_sizes = [min(count, max(size, _DEFAULT_SIZE_RANGE[0])) for count in _PITCH_STAGE_SIZES]
    layouts = build_base_layouts(config, envelope_sizes, pitch_sizes)
    envelope, pitch = (
        initialize_stream(layout, dataset, generator, runner.threads)
        for layout, dataset in zip(layouts, datasets, strict=True)
    )
    enhancer = Network.create_zeroed(get_enhancer_widths(config))
    return Codebook.from_quantizer(VariableRateQuantizer(config, envelope, pitch), enhancer)


def _reinitialize_streams(
    codebook: Codebook,
    corpus: CorpusIndex,
    phase: TrainingPhase,
    step: str,
    generator: np.random.Generator,
    runner: TaskRunner,
) -> tuple[Codebook, Statistics]:
    """Refit the base layer's predictors, and replace its codewords by Lloyd's algorithm."""
    quantizer, config = codebook.get_variable_rate_quantizer(), codebook.config
    seconds = min(phase.seconds / 2, _MAX_REINITIALIZATION_SECONDS)
    tasks = corpus.draw_training_tasks(seconds, generator)
    # Lloyd's algorithm takes the last part, and reports no progress.
    analysis_runner, runner, _ = runner.split_progress(ANALYSIS_WEIGHT, 1, 1)
    chunks = analyse_sample(tasks, config, phase.augmentation, step, analysis_runner)
    collect = partial(collect_statistics, codebook=codebook, scope=_BASE_LAYER, reinitialize=True)
    results = runner.map_tasks(step, collect, create_coding_tasks(chunks, generator))
    statistics, schedule = merge_statistics(results), LearningSchedule(True, 1, 1, 0)
    sizes = (stream.model.stage_sizes.tolist() for stream in quantizer.streams)
    layouts, data = build_base_layouts(config, *sizes), statistics.streams.values()
    (envelope, growth), (pitch, _) = (
        update_stream(stream, layout, cell_sums, dataset, schedule, generator, runner.threads)
        for stream, layout, (dataset, cell_sums) in zip(
            quantizer.streams, layouts, data, strict=True
        )
    )
    points = [CurvePoint("growth", size, n, value, None) for n, (size, value) in enumerate(growth)]
    history = (*points, *(point for point in codebook.history if point.step != "growth"))
    quantizer = replace(quantizer, envelope=envelope, pitch=pitch)
    return replace(codebook, history=history).replace_quantizer(quantizer), statistics


def _create_held_out_tasks(
    corpus: CorpusIndex, config: Config, step: str, runner: TaskRunner
) -> list[CodingTask]:
    config = config.drop_enhancement_layer()
    chunks = analyse_sample(corpus.build_held_out_tasks(), config, "none", step, runner)
    return create_coding_tasks(chunks, np.random.default_rng(0))


def _measure_held_out_distortion(
    codebook: Codebook, tasks: list[CodingTask], runner: TaskRunner, step: str
) -> float:
    """Return the mean envelope distortion of `tasks`, after the parameter enhancer."""
    measure = partial(measure_enhanced_distortion, codebook=codebook)
    distortion, weight = np.sum(list(runner.map_tasks(f"{step}, checking", measure, tasks)), axis=0)
    return float(distortion / weight)
