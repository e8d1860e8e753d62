"""Training of a fixed-rate codebook, by Lloyd's algorithm on gain-normalised frames."""

from dataclasses import replace
from functools import partial

import numpy as np

from vqspeech.analysis.frontend import extract_active_frames
from vqspeech.arrays import Float32, Float64
from vqspeech.codebook import Codebook, CurvePoint
from vqspeech.config import Config
from vqspeech.errors import VQSpeechError
from vqspeech.mce.distortions import DISTORTIONS
from vqspeech.mce.lpc import reflections_to_autocorrelations
from vqspeech.payload.codewords import Codewords
from vqspeech.quantization.fixed_rate import FixedRateQuantizer
from vqspeech.training.lloyd import LloydTrainer, count_distinct_rows, run_lloyd_iteration
from vqspeech.training.sampling import CorpusIndex, Task, TaskRunner, read_selection

_MAX_FRAMES, _MIN_FRAMES_PER_CODEWORD, _MAX_DEFAULT_SIZE = 1_000_000, 2, 512
# Frames are held out in runs, because adjacent frames are strongly correlated.
_HELD_OUT_RUN_FRAMES, _HELD_OUT_INTERVAL = 10, 20
_GROWTH_ITERATIONS, _MAX_ITERATIONS, _RELATIVE_TOLERANCE = 4, 60, 2e-4
# In adaptation, each initial codeword joins the training data with the weight of this many frames.
_CODEWORD_PSEUDO_COUNT = 16


def _extract_rows(task: Task, config: Config) -> Float32:
    """Return the Lloyd rows of the active frames of `task`."""
    frames = [
        extract_active_frames(read_selection(selection, config.sample_rate), config)
        for selection in task.selections
    ]
    return DISTORTIONS[config.distortion].compute_rows(np.concatenate(frames))


def _select_codebook_size(rows: Float32, config: Config) -> int:
    """Return `config.size`, or a power of two to suit the number of distinct `rows` if it is 0."""
    limit = config.size or _MAX_DEFAULT_SIZE
    distinct_count = count_distinct_rows(rows, _MIN_FRAMES_PER_CODEWORD * limit)
    max_size = distinct_count // _MIN_FRAMES_PER_CODEWORD
    size = config.size or min(1 << max(max_size.bit_length() - 3, 1), limit)
    if max_size < size:
        codeword_seconds = _MIN_FRAMES_PER_CODEWORD * config.frame_seconds
        required_seconds = size * codeword_seconds / (1 - 1 / _HELD_OUT_INTERVAL)
        raise VQSpeechError(
            f"{size} codewords need at least {np.ceil(required_seconds):.0f} s of varied speech, "
            f"excluding pauses, and there is {max_size * codeword_seconds:.1f} s: "
            "give more speech, or a smaller size"
        )
    return size


def train_fixed_rate(
    corpus: CorpusIndex, config: Config, seed: int, start: Codebook | None, runner: TaskRunner
) -> Codebook:
    """Return a fixed-rate codebook for `corpus`, adapted from `start` if that is given."""
    generator, measure = np.random.default_rng(seed), DISTORTIONS[config.distortion]
    tasks = corpus.draw_tasks(min(corpus.seconds, _MAX_FRAMES * config.frame_seconds), generator)
    analyser, grower, refiner = runner.split_progress(1, start is None, 1)
    results = list(analyser.map_tasks("analysing", partial(_extract_rows, config=config), tasks))
    empty_rows = measure.compute_rows(np.zeros((0, config.order + 1), np.float32))
    rows = np.concatenate([empty_rows, *results])
    run_indices = np.arange(len(rows)) // _HELD_OUT_RUN_FRAMES
    is_held_out = run_indices % _HELD_OUT_INTERVAL == _HELD_OUT_INTERVAL // 4
    held_out, rows = rows[is_held_out], generator.permutation(rows[~is_held_out])
    if start is None:
        size = _select_codebook_size(rows, config)
    else:
        size, initial = len(start), reflections_to_autocorrelations(*start.codewords())[:, 0]
        initial_rows = measure.compute_rows(initial) * _CODEWORD_PSEUDO_COUNT
        rows = np.concatenate([rows, initial_rows], dtype=np.float32)
    weight_count = measure.get_weight_count(config.order)
    trainer = LloydTrainer(
        rows, measure.compute_min_scores(rows), weight_count, generator, runner.threads, measure
    )
    held_out_min_scores = measure.compute_min_scores(held_out)
    history: list[CurvePoint] = []

    def record_point(step: str, distortion: float, centroids: Float64) -> None:
        scores = run_lloyd_iteration(held_out, centroids, runner.threads, measure=measure).scores
        held_out_distortion = float(np.mean(scores - held_out_min_scores)) if len(scores) else None
        history.append(
            CurvePoint(step, len(centroids), len(history), distortion, held_out_distortion)
        )

    if start is None:
        for distortion in trainer.grow_codebook(size, None, _GROWTH_ITERATIONS):
            record_point("growth", distortion, trainer.centroids)
            grower.progress("growing", len(trainer.centroids), size)
    else:
        trainer.set_centroids(measure.autocorrelations_to_centroids(initial))
    previous_distortion = np.inf
    for iteration in range(1, _MAX_ITERATIONS + 1):
        centroids = trainer.centroids
        record_point("lloyd", distortion := trainer.run_iteration(), centroids)
        refiner.progress("refining", iteration, _MAX_ITERATIONS)
        has_converged = previous_distortion - distortion <= _RELATIVE_TOLERANCE * distortion
        if has_converged and not trainer.has_empty_cells:
            break
        previous_distortion = distortion
    refiner.progress("refining", _MAX_ITERATIONS, _MAX_ITERATIONS)
    autocorrelations = measure.centroids_to_autocorrelations(centroids)
    codewords = Codewords.from_autocorrelations(autocorrelations[:, None])
    if len(np.unique(codewords.reflections, axis=0)) < size:
        raise VQSpeechError(
            f"the audio is too uniform for {size} distinct codewords: "
            "give more varied speech, or a smaller size"
        )
    config = replace(config.drop_enhancement_layer(), size=size)
    return Codebook.from_quantizer(FixedRateQuantizer(config, codewords), history=tuple(history))
