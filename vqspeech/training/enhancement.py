"""Training of the enhancement layer and the parameter enhancer, over a finished base layer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from vqspeech.codebook import Codebook, CurvePoint
from vqspeech.config import Config
from vqspeech.dsp.parameters import DecodedParameters, EncoderFeatures
from vqspeech.kernels.nn import Network
from vqspeech.payload.enhancement import (
    ENHANCEMENT_STREAM_COUNT,
    build_enhancement_layouts,
    get_enhancement_predictor_widths,
)
from vqspeech.payload.symbols import Stream
from vqspeech.quantization.enhancement import EnhancementQuantizer, compute_enhancement_targets
from vqspeech.quantization.targets import compute_loudness_weights
from vqspeech.training.checkpoint import Checkpoint
from vqspeech.training.learners import TRAINED_RATES, UNTRAINED_RATES, NetworkLearner
from vqspeech.training.rounds import (
    ANALYSIS_WEIGHT,
    TrainingPhase,
    analyse_sample,
    create_coding_tasks,
    run_iteration,
)
from vqspeech.training.sampling import (
    CodingTask,
    CorpusIndex,
    TaskRunner,
    get_augmentation,
    split_chunks,
)
from vqspeech.training.statistics import (
    BASE_BITRATE_RANGE,
    Dataset,
    TrainingScope,
    build_enhancement_predictor_dataset,
    concatenate_by_position,
    concatenate_datasets,
    decode_base_layer,
    quantize_segments,
)
from vqspeech.training.stream_fitting import initialize_stream
from vqspeech.training.warm_start import inherits_enhancement_layer

# An iteration encodes this many augmented copies of the corpus, within this range of durations.
_CORPUS_REPEATS, _ITERATION_SECONDS_RANGE = 4, (200.0, 7200.0)
_MAX_INITIALIZATION_SECONDS = 2000.0
# The learning rate of each of the enhancement predictor's first epochs.
_INITIAL_PREDICTOR_RATES = (0.003, 0.002, 0.0007)
_SCOPE = TrainingScope((450.0, 4800.0), (Stream.LOW_BAND, Stream.HIGH_BAND), network_interval=2)
_MAX_STAGE_SIZE = 256
# Makes the random numbers independent of those in the other training phases.
_SEED_STREAM = 1


def train_enhancement_layer(
    codebook: Codebook,
    corpus: CorpusIndex,
    config: Config,
    seed: int,
    runner: TaskRunner,
    checkpoint: Checkpoint,
) -> Codebook:
    """Return `codebook` with an enhancement layer that is trained on `corpus`.

    Each iteration depends only on the previous codebook, so a resumed run gives the same bytes.
    """
    seconds = float(np.clip(_CORPUS_REPEATS * corpus.seconds, *_ITERATION_SECONDS_RANGE))
    rates = TRAINED_RATES if inherits_enhancement_layer(config) else UNTRAINED_RATES
    phase = TrainingPhase(_SCOPE, get_augmentation(config), config.detail_rounds, seconds, rates)
    is_new_layer = not inherits_enhancement_layer(config)
    first_runner, runner = runner.split_progress(is_new_layer, config.detail_rounds)
    if not codebook.config.detail_bands:
        layer_config = replace(codebook.config, detail_bands=config.detail_bands)
        generator = np.random.default_rng([seed, 0, _SEED_STREAM])
        codebook = _initialize_layer(codebook, layer_config, corpus, phase, generator, first_runner)
        checkpoint.save_codebook(codebook)
    for iteration in range(codebook.steps_done("detail"), config.detail_rounds):
        step = f"detail {iteration + 1} of {config.detail_rounds}"
        generator = np.random.default_rng([seed, iteration + 1, _SEED_STREAM])
        part = runner.select_iteration(iteration, config.detail_rounds)
        codebook, sums = run_iteration(codebook, corpus, phase, step, generator, part, iteration)
        distortion = sums.get_mean_distortion(*_SCOPE.streams)
        point = CurvePoint("detail", _get_stage_size(codebook), iteration + 1, distortion, None)
        codebook = replace(codebook, history=(*codebook.history, point))
        checkpoint.save_codebook(codebook)
    return codebook


def _get_stage_size(codebook: Codebook) -> int:
    return min(len(codebook), _MAX_STAGE_SIZE)


def _initialize_layer(
    codebook: Codebook,
    config: Config,
    corpus: CorpusIndex,
    phase: TrainingPhase,
    generator: np.random.Generator,
    runner: TaskRunner,
) -> Codebook:
    """Return `codebook` with a first enhancement predictor, and codewords for its residual."""
    quantizer = codebook.get_variable_rate_quantizer()
    tasks = corpus.draw_training_tasks(min(phase.seconds, _MAX_INITIALIZATION_SECONDS), generator)
    # Lloyd's algorithm takes the last part, and reports no progress.
    analyser, runner, residual_runner, _ = runner.split_progress(ANALYSIS_WEIGHT, 1, 1, 1)
    chunks = analyse_sample(tasks, config, phase.augmentation, "estimate", analyser)
    collect = partial(_collect_predictor_dataset, codebook=codebook, config=config)
    results = runner.map_tasks("estimate", collect, create_coding_tasks(chunks, generator))
    dataset = concatenate_datasets(list(results))
    predictor = Network.create_zeroed(get_enhancement_predictor_widths(config))
    for rate in _INITIAL_PREDICTOR_RATES:
        learner = NetworkLearner(predictor, [config.detail_bands])
        with threadpool_limits(1, "blas"):
            learner.update(dataset, rate, generator)
        predictor = learner.network
    del dataset

    collect_residuals = partial(_collect_residuals, codebook=codebook, predictor=predictor)
    coding_tasks = create_coding_tasks(chunks, generator)
    datasets = concatenate_by_position(
        residual_runner.map_tasks("first detail", collect_residuals, coding_tasks)
    )
    stage_sizes = [[_get_stage_size(codebook)] * config.detail_stages] * ENHANCEMENT_STREAM_COUNT
    layouts = build_enhancement_layouts(config, quantizer.envelope.model.stage_sizes, stage_sizes)
    streams = tuple(
        initialize_stream(layout, dataset, generator, runner.threads)
        for layout, dataset in zip(layouts, datasets, strict=True)
    )
    layer = EnhancementQuantizer(predictor, streams)
    return codebook.replace_quantizer(replace(quantizer, config=config, enhancement=layer))


def _encode_base_layer(
    task: CodingTask, codebook: Codebook
) -> Iterator[tuple[EncoderFeatures, DecodedParameters]]:
    """Yield the features and the decoded base layer of each chunk of `task`."""
    quantizer = codebook.get_variable_rate_quantizer()
    for bitrate, segments in split_chunks(task, BASE_BITRATE_RANGE, use_packets=False):
        results = quantize_segments(quantizer, segments, bitrate)
        yield segments[0], decode_base_layer(quantizer, results)


def _collect_predictor_dataset(task: CodingTask, codebook: Codebook, config: Config) -> Dataset:
    return concatenate_datasets(
        [
            build_enhancement_predictor_dataset(features, blocks, config, slice(None))
            for features, blocks in _encode_base_layer(task, codebook)
        ]
    )


def _collect_residuals(task: CodingTask, codebook: Codebook, predictor: Network) -> list[Dataset]:
    """Return the residuals of `predictor` and their weights, for each enhancement stream."""
    datasets: list[list[Dataset]] = [[] for _ in range(ENHANCEMENT_STREAM_COUNT)]
    for features, blocks in _encode_base_layer(task, codebook):
        weights = compute_loudness_weights(features)
        targets = compute_enhancement_targets(features, blocks, predictor, weights)
        for stream, target in zip(datasets, targets, strict=True):
            stream.append({"residuals": target.values, "weights": target.weights})
    return list(map(concatenate_datasets, datasets))
