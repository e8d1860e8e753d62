"""The adaptation of a codebook: iterations with early stopping, then selection and rounding."""

import warnings
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from vqspeech.arrays import Array, Float32
from vqspeech.codebook import Codebook, CurvePoint
from vqspeech.config import Config
from vqspeech.dsp.parameters import EncoderFeatures
from vqspeech.payload.symbols import Stream
from vqspeech.training.adaptation.scoring import (
    BASE_BITRATE,
    CHECK_STEP,
    RESULT_STEP,
    SLOPE_BITRATE_RATIO,
    START_STEP,
    create_score_points,
    score_codebook,
    select_bitrates,
)
from vqspeech.training.adaptation.selection import is_improvement, round_to_delta, select_parts
from vqspeech.training.adaptation.speech import Speech, read_speech, split_into_tasks
from vqspeech.training.augmentation import augment_speech
from vqspeech.training.checkpoint import Checkpoint
from vqspeech.training.learners import LearningRates
from vqspeech.training.rounds import ANALYSIS_WEIGHT, CODINGS_PER_CHUNK, TrainingPhase, fit_chunks
from vqspeech.training.sampling import CodingTask, CorpusIndex, TaskRunner, analyse_training_chunk
from vqspeech.training.statistics import TrainingScope, measure_enhanced_distortion

# A corpus of more than each of these durations gets one more iteration.
_ITERATION_THRESHOLD_SECONDS = 0, 20, 100, 300
# An iteration is the last unless it lowers the held-out distortion by this fraction.
_MIN_IMPROVEMENT = 0.01
# The duration of the speech that an iteration analyses. A shorter corpus is repeated.
_SAMPLE_SECONDS_RANGE = 90.0, 540.0
_CLIPS_PER_TASK = 5
# The first iteration's rates for a full sample, and their ratio between iterations. They scale with
# this power of a shorter corpus's duration.
_RATES = LearningRates(network=0.0015, entropy_model=0.008, codewords=1 / 40)
_RATE_RATIO, _RATE_EXPONENT = 0.75, 0.125
_BITRATE_RANGE = 300.0, 3000.0
# With a smaller fraction of voiced frames, audio is either whispered or not speech.
_MIN_VOICED_FRACTION = 0.05
# For progress: the relative times of reading, scoring the start, the iterations, selecting the
# parts, and rounding and scoring the result.
_PHASE_WEIGHTS = 1, 9, 75, 9, 6
# Within an iteration, those of fitting and of scoring.
_ITERATION_WEIGHTS = 15, 1


def adapt_codebook(
    start: Codebook, corpus: CorpusIndex, seed: int, runner: TaskRunner, checkpoint: Checkpoint
) -> Codebook:
    """Return `start` adapted to `corpus`, or its own tables if held-out speech shows no gain.

    The result is a delta if `start` is bundled, or a delta itself. Each iteration depends only on
    the previous codebook, so a resumed run gives the same bytes.
    """
    reader, start_scorer, fitter, selector, scorer = runner.split_progress(*_PHASE_WEIGHTS)
    speech = read_speech(corpus, np.random.default_rng([seed, 0]), reader)
    bitrates = select_bitrates(start)
    curve_bitrates = [
        round(ratio * each) for each in bitrates for ratio in (1, SLOPE_BITRATE_RATIO)
    ]
    start_scores = score_codebook(start, speech.held_out, curve_bitrates, "checking", start_scorer)
    start_points = tuple(create_score_points(START_STEP, 0, start_scores))
    codebook = checkpoint.load_codebook() or replace(start, history=start_points)
    iteration_count = sum(corpus.seconds > seconds for seconds in _ITERATION_THRESHOLD_SECONDS)
    for iteration in range(codebook.steps_done("round"), iteration_count):
        if _has_converged(codebook.history):
            break
        step = f"round {iteration + 1} of {iteration_count}"
        generator = np.random.default_rng([seed, iteration + 1])
        iteration_runner = fitter.select_iteration(iteration, iteration_count)
        codebook = _run_iteration(codebook, speech, step, generator, iteration_runner)
        checkpoint.save_codebook(codebook)
    result, scores = None, start_scores
    if min(curve := _get_held_out_curve(codebook.history)) < curve[0]:
        result = round_to_delta(select_parts(codebook, start, speech, selector), start)
        scores = score_codebook(result, speech.held_out, bitrates, "checking", scorer)
    if result is None or not is_improvement(scores, start_scores):
        result, scores = start, start_scores
    scores = {bitrate: scores[bitrate] for bitrate in bitrates}
    points = create_score_points(RESULT_STEP, codebook.steps_done("round"), scores)
    return round_to_delta(result.replace_history((*codebook.history, *points)), start)


def _get_held_out_curve(history: tuple[CurvePoint, ...]) -> list[float]:
    """Return the distortion at `BASE_BITRATE` before the first iteration, and after each."""
    checks = (point for point in history if point.step == CHECK_STEP)
    return [point.distortion for point in (history[0], *checks)]


def _has_converged(history: tuple[CurvePoint, ...]) -> bool:
    *earlier, last = _get_held_out_curve(history)
    return bool(earlier) and last > (1 - _MIN_IMPROVEMENT) * earlier[-1]


def _run_iteration(
    codebook: Codebook,
    speech: Speech,
    step: str,
    generator: np.random.Generator,
    runner: TaskRunner,
) -> Codebook:
    """Return `codebook` with two more rows of history, and with new tables if they score better."""
    iteration = codebook.steps_done("round")
    fitter, scorer = runner.split_progress(*_ITERATION_WEIGHTS)
    updated, distortion = _fit_tables(codebook, speech.training, step, generator, fitter)
    scores = score_codebook(updated, speech.held_out, [BASE_BITRATE], f"{step}, checking", scorer)
    (check,) = create_score_points(CHECK_STEP, iteration + 1, scores)
    best = updated if check.distortion < _get_held_out_curve(codebook.history)[-1] else codebook
    tasks = list(enumerate(split_into_tasks(speech.held_out, _CLIPS_PER_TASK)))
    results = runner.map_quietly(partial(_measure_envelope, codebook=best), tasks)
    total, weight = np.sum(list(results), axis=0)
    point = CurvePoint("round", len(codebook), iteration + 1, distortion, float(total / weight))
    return replace(best, history=(*codebook.history, point, check))


def _fit_tables(
    codebook: Codebook,
    clips: list[Float32],
    step: str,
    generator: np.random.Generator,
    runner: TaskRunner,
) -> tuple[Codebook, float]:
    """Return `codebook` fitted to a sample of `clips`, and the envelope's mean distortion."""
    config, iteration = codebook.config, codebook.steps_done("round")
    analyser, fitter = runner.split_progress(ANALYSIS_WEIGHT, CODINGS_PER_CHUNK)
    corpus_seconds = sum(map(len, clips)) / config.sample_rate
    seconds = float(np.clip(corpus_seconds, *_SAMPLE_SECONDS_RANGE))
    indices = np.resize(
        generator.permutation(len(clips)), round(len(clips) * seconds / corpus_seconds)
    )
    groups = split_into_tasks([clips[index] for index in indices], _CLIPS_PER_TASK)
    tasks = list(zip(groups, generator.spawn(len(groups)), strict=True))
    results = analyser.map_tasks(f"{step}, analysing", partial(_analyse_task, config=config), tasks)
    chunks = list(chain.from_iterable(results))
    if not iteration:
        _warn_if_unvoiced(chunks)
    scale = min(corpus_seconds / _SAMPLE_SECONDS_RANGE[1], 1) ** _RATE_EXPONENT
    rates = _RATES.scale(scale * _RATE_RATIO**iteration)
    streams = tuple(Stream)[: len(codebook.rate_models)]
    scope = TrainingScope(_BITRATE_RANGE, streams, network_interval=1)
    phase = TrainingPhase(scope, "speed", 1, CODINGS_PER_CHUNK * seconds, rates)
    updated, statistics = fit_chunks(codebook, chunks, phase, step, generator, fitter, 0)
    updated = replace(updated, waveform_model=codebook.waveform_model)
    return updated, statistics.get_mean_distortion(Stream.ENVELOPE)


def _measure_envelope(task: tuple[int, list[Float32]], codebook: Codebook) -> Array:
    """Return `measure_enhanced_distortion` of a seed and its clips, which reports compare with."""
    seed, clips = task
    config = codebook.config.drop_enhancement_layer()
    chunks = [analyse_training_chunk(clip, config) for clip in clips]
    return measure_enhanced_distortion(CodingTask(chunks, seed), codebook)


def _analyse_task(
    task: tuple[list[Float32], np.random.Generator], config: Config
) -> list[EncoderFeatures]:
    clips, generator = task
    clips = [augment_speech(clip, config.sample_rate, generator, speed_only=True) for clip in clips]
    return [analyse_training_chunk(clip, config) for clip in clips]


def _warn_if_unvoiced(chunks: list[EncoderFeatures]) -> None:
    fraction = np.mean(np.concatenate([chunk.voiced[chunk.active] for chunk in chunks] + [[False]]))
    if fraction < _MIN_VOICED_FRACTION:
        warnings.warn(
            f"only {fraction:.0%} of the audio is voiced: unless it is whispered, it is not speech",
            stacklevel=2,
        )
