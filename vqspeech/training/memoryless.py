"""Training of a codebook without prediction: its codewords, then the decoder's networks.

There is no feedback between blocks, so Lloyd's algorithm trains each stage once, on the residual of
the stages before it. The predictors and the entropy models stay zero.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from vqspeech.arrays import Float64
from vqspeech.codebook import Codebook, CurvePoint, resolve_codebook
from vqspeech.config import Config
from vqspeech.config.schema import FRONT_END_KEYS
from vqspeech.dsp.bands import VOICING_BAND_COUNT
from vqspeech.dsp.parameters import ENHANCEMENT_STREAM_COUNT
from vqspeech.errors import VQSpeechError
from vqspeech.kernels.nn import Network
from vqspeech.payload.codewords import Codewords
from vqspeech.payload.enhancement import (
    build_enhancement_layouts,
    get_enhancement_predictor_widths,
)
from vqspeech.payload.stream import StreamLayout, StreamModel
from vqspeech.payload.variable_rate import build_base_layouts
from vqspeech.quantization.enhancement import (
    EnhancementQuantizer,
)
from vqspeech.quantization.memoryless import (
    Stage,
    compute_rows,
)
from vqspeech.quantization.stream import StreamQuantizer
from vqspeech.quantization.targets import Target, compute_itakura_saito
from vqspeech.quantization.variable_rate import VariableRateQuantizer
from vqspeech.synthesis.enhancer import get_enhancer_widths
from vqspeech.training.checkpoint import Checkpoint
from vqspeech.training.lloyd import LloydTrainer
from vqspeech.training.memoryless_examples import (
    Collector,
    collect_base_targets,
    collect_enhancement_targets,
    collect_network_examples,
    run_collector,
)
from vqspeech.training.sampling import CorpusIndex, Task, TaskRunner
from vqspeech.training.statistics import (
    Dataset,
    concatenate_by_position,
)
from vqspeech.training.stream_fitting import (
    LearningSchedule,
    create_uniform_entropy_model,
    initialize_rate_model,
    update_network,
)

# A pass reads this many augmented copies of the corpus, up to a duration for each kind of pass.
_CORPUS_REPEATS, _MAX_CODEWORD_SECONDS, _MAX_NETWORK_SECONDS = 8, 10_800.0, 3600.0
_MIN_BLOCKS_PER_CODEWORD, _DEFAULT_BLOCKS_PER_CODEWORD, _DEFAULT_SIZE_RANGE = 2, 16, (16, 1024)
_LLOYD_ITERATIONS = 5
# For progress: the time to train each layer's codewords, in iterations of the networks.
_BASE_LAYER_WEIGHT, _ENHANCEMENT_WEIGHT = 4, 2
_MAX_MEASURED_BLOCKS = 30_000
_COPIED_NETWORK_RATE_SCALE = 0.6
_NETWORK_SHAPE_KEYS = (
    *FRONT_END_KEYS,
    "detail_bands",
    "refiner_width",
    "corrector_width",
    "corrector_channels",
)


def train_memoryless(
    corpus: CorpusIndex, config: Config, seed: int, runner: TaskRunner, checkpoint: Checkpoint
) -> Codebook:
    """Return a codebook of `config`, which has `prediction = false`, trained on `corpus`.

    Each step depends only on the previous codebook, so a resumed run gives the same bytes.
    """
    config = replace(config, size=_select_size(corpus, config))
    weights = _BASE_LAYER_WEIGHT, config.rounds, _ENHANCEMENT_WEIGHT * bool(config.detail_bands)
    base_runner, network_runner, enhancement_runner = runner.split_progress(*weights)
    trainer = _Trainer(corpus, config, seed)
    codebook = checkpoint.load_codebook()
    if codebook is None:
        codebook = trainer.train_base_layer(_load_network_source(config), base_runner)
        checkpoint.save_codebook(codebook)
    for iteration in range(codebook.steps_done("round"), config.rounds):
        iteration_runner = network_runner.select_iteration(iteration, config.rounds)
        codebook = trainer.update_networks(codebook, iteration, iteration_runner)
        checkpoint.save_codebook(codebook)
    if config.detail_bands and not codebook.steps_done("detail"):
        codebook = trainer.train_enhancement_streams(codebook, enhancement_runner)
        checkpoint.save_codebook(codebook)
    return codebook


def _select_size(corpus: CorpusIndex, config: Config) -> int:
    """Return the number of codewords in every stage, or raise if `corpus` is too short for it."""
    block_count = corpus.seconds / config.block_seconds
    supported_size = np.clip(block_count / _DEFAULT_BLOCKS_PER_CODEWORD, *_DEFAULT_SIZE_RANGE)
    size = config.size or 1 << int(np.log2(supported_size))
    if size < 2:
        raise VQSpeechError("prediction = false needs a size of at least 2")
    if block_count < _MIN_BLOCKS_PER_CODEWORD * size:
        min_seconds = np.ceil(_MIN_BLOCKS_PER_CODEWORD * size * config.block_seconds)
        raise VQSpeechError(
            f"{size} codewords need at least {min_seconds:.0f} s of speech, and there is "
            f"{corpus.seconds:.1f} s: give more speech, or a smaller size"
        )
    return size


def _load_network_source(config: Config) -> Codebook | None:
    """Return the codebook that `config.networks_from` names, if its networks fit `config`."""
    if not config.networks_from:
        return None
    source = resolve_codebook(config.networks_from, config.sample_rate)
    for key in ("fixed_rate", *_NETWORK_SHAPE_KEYS):
        if (expected := getattr(source.config, key)) != (actual := getattr(config, key)):
            raise VQSpeechError(
                f"the networks of {config.networks_from} need {key} = {expected}, not {actual}: "
                "change that key, or remove networks_from"
            )
    return source


@dataclass(frozen=True)
class _Trainer:
    corpus: CorpusIndex
    config: Config
    seed: int

    def train_base_layer(self, source: Codebook | None, runner: TaskRunner) -> Codebook:
        """Return a codebook with trained envelope and pitch codewords, and `source`'s networks."""
        config, generator = self.config, np.random.default_rng([self.seed, 0])
        collector, envelope_runner, pitch_runner = runner.split_progress(1, config.stages, 1)
        datasets = self._collect_sample(
            "analysing", collect_base_targets, _MAX_CODEWORD_SECONDS, generator, collector
        )
        if len(datasets[1]["values"]) < config.size:
            raise VQSpeechError(
                f"{config.size} codewords need as many voiced blocks, and there are "
                f"{len(datasets[1]['values'])}: give more voiced speech, or a smaller size"
            )
        layouts = build_base_layouts(config, [config.size] * config.stages, [config.size])
        envelope, distortion = self._train_stream(
            "envelope", layouts[0], datasets[0], generator, envelope_runner
        )
        pitch, _ = self._train_stream(
            "pitch", layouts[1], datasets[1], generator, pitch_runner, reserved_count=1
        )
        if source is None:
            config = replace(config, corrector_width=0)
        quantizer = VariableRateQuantizer(
            config, envelope, pitch, _create_enhancement_layer(config, source)
        )
        history = (CurvePoint("growth", config.size, 0, distortion, None),)
        if source is None:
            enhancer = Network.create_zeroed(get_enhancer_widths(config))
            return Codebook.from_quantizer(quantizer, enhancer, history)
        return Codebook.from_quantizer(
            quantizer, source.parameter_enhancer, history, source.postfilter_network
        )

    def update_networks(self, codebook: Codebook, iteration: int, runner: TaskRunner) -> Codebook:
        """Return `codebook` after one epoch of its parameter enhancer and enhancement predictor."""
        config, generator = self.config, np.random.default_rng([self.seed, iteration + 1])
        step = f"round {iteration + 1} of {config.rounds}"
        collect = partial(collect_network_examples, codebook=codebook)
        collector, checker = runner.split_progress(1, 1)
        datasets = self._collect_sample(step, collect, _MAX_NETWORK_SECONDS, generator, collector)
        rate_scale = _COPIED_NETWORK_RATE_SCALE if config.networks_from else 1.0
        schedule = LearningSchedule(False, rate_scale * (1 - iteration / config.rounds), 1, 0)
        update = partial(
            update_network, schedule=schedule, generator=generator, threads=runner.threads
        )
        quantizer, enhancer = codebook.get_variable_rate_quantizer(), codebook.parameter_enhancer
        assert enhancer is not None
        enhancer = update(enhancer, datasets[0], [config.bands, 1, VOICING_BAND_COUNT])
        if layer := quantizer.enhancement:
            predictor = update(layer.predictor, datasets[1], [config.detail_bands])
            quantizer = replace(quantizer, enhancement=replace(layer, predictor=predictor))
        tasks = self.corpus.build_held_out_tasks()
        held_out = self._collect_tasks(f"{step}, checking", collect, tasks, checker, augment=False)[
            0
        ]
        distortions = (
            _measure_enhanced_distortion(enhancer, dataset, config.bands)
            for dataset in (datasets[0], held_out)
        )
        history = (*codebook.history, CurvePoint("round", config.size, iteration + 1, *distortions))
        return Codebook.from_quantizer(quantizer, enhancer, history, codebook.postfilter_network)

    def train_enhancement_streams(self, codebook: Codebook, runner: TaskRunner) -> Codebook:
        """Return `codebook` with codewords for the residual of its enhancement predictor."""
        config, quantizer = self.config, codebook.get_variable_rate_quantizer()
        assert quantizer.enhancement is not None
        generator = np.random.default_rng([self.seed, config.rounds + 1])
        collect = partial(collect_enhancement_targets, codebook=codebook)
        collector, *stream_runners = runner.split_progress(1, *[1] * ENHANCEMENT_STREAM_COUNT)
        datasets = self._collect_sample(
            "first detail", collect, _MAX_CODEWORD_SECONDS, generator, collector
        )
        layouts = _build_enhancement_layouts(config)
        results = [
            self._train_stream("detail", layout, dataset, generator, part)
            for layout, dataset, part in zip(layouts, datasets, stream_runners, strict=True)
        ]
        streams, distortions = zip(*results, strict=True)
        point = CurvePoint("detail", config.size, 1, float(np.mean(distortions)), None)
        layer = replace(quantizer.enhancement, streams=streams)
        codebook = replace(codebook, history=(*codebook.history, point))
        return codebook.replace_quantizer(replace(quantizer, enhancement=layer))

    def _train_stream(
        self,
        step: str,
        layout: StreamLayout,
        dataset: Dataset,
        generator: np.random.Generator,
        runner: TaskRunner,
        reserved_count: int = 0,
    ) -> tuple[StreamQuantizer, float]:
        """Return a stream for the targets in `dataset`, which is emptied, and its distortion.

        The first `reserved_count` codewords of each stage are flat, and are not trained.
        """
        order = generator.permutation(len(dataset["values"]))
        target = Target(
            dataset.pop("values")[order].astype(np.float32), dataset.pop("weights")[order]
        )
        stages, stage_count = [], len(layout.stage_sizes)
        for index, size in enumerate(layout.stage_sizes.tolist()):
            runner.progress(step, index, stage_count)
            rows = compute_rows(target, layout.order)
            min_scores = np.einsum("nf,nf->n", target.weights, target.values.mean(axis=2) + 1)
            trainer = LloydTrainer(
                rows, min_scores, layout.shape.frame_count, generator, runner.threads
            )
            trainer.fit_on_subsets(size - reserved_count)
            for _ in range(_LLOYD_ITERATIONS):
                distortion = trainer.run_iteration() / float(target.weights.sum(axis=1).mean())
            stages += [_create_flat_centroids(layout, reserved_count), trainer.centroids]
            if index + 1 < stage_count:
                codewords = Codewords.from_autocorrelations(trainer.centroids)
                stage = Stage.from_codewords(codewords, layout.shape.band_count)
                _, target = stage.quantize(target)
        runner.progress(step, stage_count, stage_count)
        return _create_stream(layout, np.concatenate(stages)), distortion

    def _collect_sample(
        self,
        step: str,
        collect: Collector,
        max_seconds: float,
        generator: np.random.Generator,
        runner: TaskRunner,
    ) -> list[Dataset]:
        """Return the datasets that `collect` gives for a random sample of the corpus."""
        seconds = min(_CORPUS_REPEATS * self.corpus.seconds, max_seconds)
        tasks = self.corpus.draw_training_tasks(seconds, generator)
        return self._collect_tasks(step, collect, tasks, runner, augment=True)

    def _collect_tasks(
        self, step: str, collect: Collector, tasks: list[Task], runner: TaskRunner, *, augment: bool
    ) -> list[Dataset]:
        run_task = partial(run_collector, collect=collect, config=self.config, augment=augment)
        return concatenate_by_position(runner.map_tasks(step, run_task, tasks))


def _measure_enhanced_distortion(enhancer: Network, dataset: Dataset, band_count: int) -> float:
    """Return the envelope's mean distortion after `enhancer`, on evenly spaced examples."""
    rows = slice(None, None, len(dataset["inputs"]) // _MAX_MEASURED_BLOCKS + 1)
    targets, weights = dataset["targets"][rows], dataset["weights"][rows, :, 0]
    errors = targets - enhancer(dataset["inputs"][rows]).reshape(targets.shape)
    return float(np.average(compute_itakura_saito(errors[..., :band_count]), weights=weights))


def _build_enhancement_layouts(config: Config) -> list[StreamLayout]:
    envelope_sizes = np.full(config.stages, config.size, np.int32)
    stage_sizes = [[config.size] * config.detail_stages] * ENHANCEMENT_STREAM_COUNT
    return build_enhancement_layouts(config, envelope_sizes, stage_sizes)


def _create_enhancement_layer(
    config: Config, source: Codebook | None
) -> EnhancementQuantizer | None:
    """Return the layer that `config` has, with flat codewords and the predictor of `source`."""
    if not config.detail_bands:
        return None
    predictor = Network.create_zeroed(get_enhancement_predictor_widths(config))
    if source and (layer := source.get_variable_rate_quantizer().enhancement):
        predictor = layer.predictor
    streams = (
        _create_stream(layout, _create_flat_centroids(layout, layout.stage_sizes.sum()))
        for layout in _build_enhancement_layouts(config)
    )
    return EnhancementQuantizer(predictor, tuple(streams))


def _create_flat_centroids(layout: StreamLayout, count: int) -> Float64:
    """Return `count` autocorrelations [codewords, frames, lags] whose log spectra are 0."""
    centroids = np.zeros((count, layout.shape.frame_count, layout.order + 1))
    centroids[..., 0] = 1
    return centroids


def _create_stream(layout: StreamLayout, centroids: Float64) -> StreamQuantizer:
    model = StreamModel(
        layout.shape,
        layout.stage_sizes,
        Codewords.from_autocorrelations(centroids),
        Network.create_zeroed(layout.predictor_widths),
        create_uniform_entropy_model(layout),
    )
    return StreamQuantizer(model, initialize_rate_model(layout.stage_sizes))
