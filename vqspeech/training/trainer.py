"""`train`: validation of its arguments, and the sequence of training phases."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vqspeech.audio import Corpus
from vqspeech.audio.corpus import build_corpus
from vqspeech.audio.recordings import Source
from vqspeech.audio.samples import check_channel
from vqspeech.codebook import Codebook, CodebookSource, resolve_codebook
from vqspeech.config import Config, ConfigSource, load_config
from vqspeech.errors import VQSpeechError
from vqspeech.training.adaptation.trainer import adapt_codebook
from vqspeech.training.checkpoint import Checkpoint
from vqspeech.training.enhancement import train_enhancement_layer
from vqspeech.training.fixed_rate import train_fixed_rate
from vqspeech.training.frame_simulation import collect_frame_buffer
from vqspeech.training.memoryless import train_memoryless
from vqspeech.training.realtime import round_to_delta, train_realtime
from vqspeech.training.sampling import CorpusIndex, TaskRunner
from vqspeech.training.variable_rate import train_variable_rate
from vqspeech.utils.progress import Progress, ignore_progress
from vqspeech.utils.threads import resolve_thread_count
from vqspeech.utils.validation import check_integer
from vqspeech.waveform.model import supports_waveform_layer

PathLike = str | os.PathLike[str]

# The value of `start` that trains from nothing.
_NO_START = "none"
# For progress: the time of each phase in CPU seconds, roughly. An iteration's is per second of the
# corpus, within the range that bounds its sample.
_ITERATION_TIME, _ITERATION_CORPUS_SECONDS_RANGE = 0.06, (75.0, 1350.0)
_POSTFILTER_STEP_TIME, _WAVEFORM_ITERATION_TIME = 0.5, 100.0
# The fraction of the progress bar for reading the corpus, whose duration is not yet known.
_READING_FRACTION = 0.02


class _TorchTrainers(NamedTuple):
    """The functions of the phases that need torch, or None for a phase that a run omits."""

    postfilter: Callable[..., Codebook] | None
    waveform: Callable[..., Codebook] | None


def train(
    paths: Source | Iterable[Source] | Corpus,
    sample_rate: int | None = None,
    *,
    channel: int | None = None,
    config: ConfigSource | None = None,
    size: int | None = None,
    distortion: str | None = None,
    seed: int = 0,
    start: CodebookSource = None,
    threads: int | None = None,
    scheduler: str | None = None,
    checkpoint: PathLike | None = None,
    progress: Progress | None = None,
) -> Codebook:
    """Train a codebook on recordings. Its `history` has the distortion at each step.

    Without `config`, `size` or `distortion`, this adapts the bundled codebook, as far as held-out
    speech shows a gain. `vqspeech.training.compute_bit_savings` returns that gain.

    Args:
        paths: audio files, directories to search, or file lists; or recordings in memory,
            each an array or a pair (samples, sample rate).
        sample_rate: the sample rate in Hz of any arrays that are passed without one.
        channel: the channel of each recording to use, counting from 1. By default they are mixed.
        config: "default", "narrowband", "classic", "speaker", a TOML file or a `Config`.
        size: the number of codewords, which overrides the config's.
        distortion: for a fixed-rate config, a measure that `cluster` accepts, which overrides the
            config's.
        seed: the random seed. The codebook does not depend on the number of `threads`.
        start: a codebook to adapt to this speech, its path, or the name of a bundled one.
            It determines `config`, `size` and `distortion`. "none" trains from nothing.
        scheduler: the address of a Dask scheduler whose workers read and encode the speech.
        checkpoint: a file in which a variable-rate run saves its state, and from which it resumes.
            It is not removed: delete it once the codebook is saved.
        progress: a callback that receives the step's name, and the completed and total units
            of work of the entire run.
    """
    channel = check_channel(channel)
    corpus = paths if isinstance(paths, Corpus) else build_corpus(paths, sample_rate, channel)
    source_rate = corpus.find_source_rate()
    initial = _resolve_start(start, source_rate, (config, size, distortion) != (None, None, None))
    config = initial.config if initial else _resolve_config(config, size, distortion, source_rate)
    seed = check_integer("seed", seed, 0)
    resolve_thread_count(threads)
    torch_trainers = _TorchTrainers(None, None) if initial else _load_torch_trainers(config)
    runner = TaskRunner(threads, scheduler, progress or ignore_progress)
    reader, runner = runner.split_progress(_READING_FRACTION, 1 - _READING_FRACTION)
    index = CorpusIndex.from_corpus(corpus, config.sample_rate, reader, channel)
    if config.fixed_rate:
        return train_fixed_rate(index, config, seed, initial, runner)
    run_description = repr((index, config, seed, initial and initial.to_bytes()))
    checkpoint_file = Checkpoint(None if checkpoint is None else Path(checkpoint), run_description)
    if initial:
        return adapt_codebook(initial, index, seed, runner, checkpoint_file)
    codebook = _run_phases(index, config, seed, runner, checkpoint_file, torch_trainers)
    return round_to_delta(codebook) if config.realtime else codebook


def _resolve_start(start: CodebookSource, source_rate: int, has_config: bool) -> Codebook | None:
    """Return the codebook to adapt, or None to train from a config."""
    if start == _NO_START or (start is None and has_config):
        return None
    codebook = resolve_codebook(start, source_rate)
    if has_config:
        raise VQSpeechError(
            "an adapted codebook keeps its config and size, and its distortion: omit them"
        )
    if not codebook.config.prediction:
        raise VQSpeechError(
            "a codebook without prediction cannot be adapted: train one from a config that has "
            "prediction = false"
        )
    if codebook.config.realtime:
        raise VQSpeechError(
            "a realtime codebook cannot be adapted: adapt an ordinary one, and name it as "
            "networks_from in a config that has realtime = true"
        )
    return codebook


def _resolve_config(
    source: ConfigSource | None, size: int | None, distortion: str | None, source_rate: int
) -> Config:
    config = load_config("default" if source is None else source, source_rate)
    if size is not None:
        config = replace(config, size=size)
        if size == 0:
            raise VQSpeechError("size must be at least 1: omit it to select one automatically")
    return config if distortion is None else replace(config, distortion=distortion)


def _run_phases(
    corpus: CorpusIndex,
    config: Config,
    seed: int,
    runner: TaskRunner,
    checkpoint: Checkpoint,
    torch_trainers: _TorchTrainers,
) -> Codebook:
    """Return a variable-rate codebook of `config`, after each phase that it has."""
    train_postfilter, refit_waveform = torch_trainers
    has_enhancement_phase = config.detail_bands > 0 and config.prediction and not config.realtime
    iteration_time = _ITERATION_TIME * np.clip(corpus.seconds, *_ITERATION_CORPUS_SECONDS_RANGE)
    base_runner, enhancement_runner, postfilter_runner, waveform_runner = runner.split_progress(
        iteration_time * (config.rounds + 1),
        iteration_time * config.detail_rounds * has_enhancement_phase,
        _POSTFILTER_STEP_TIME * config.corrector_steps * bool(train_postfilter),
        _WAVEFORM_ITERATION_TIME * config.waveform_rounds * bool(refit_waveform),
    )
    train_base_layer = train_variable_rate if config.prediction else train_memoryless
    train_base_layer = train_realtime if config.realtime else train_base_layer
    codebook = train_base_layer(corpus, config, seed, base_runner, checkpoint)
    if has_enhancement_phase:
        codebook = train_enhancement_layer(
            codebook, corpus, config, seed, enhancement_runner, checkpoint
        )
    if train_postfilter:
        codebook = train_postfilter(codebook, corpus, config, seed, postfilter_runner, checkpoint)
    if _has_waveform_layer(config) and (
        model := resolve_codebook(None, config.sample_rate).waveform_model
    ):
        codebook = codebook.add_waveform_layer(model)
    return refit_waveform(codebook, corpus, seed, waveform_runner) if refit_waveform else codebook


def _has_waveform_layer(config: Config) -> bool:
    return config.waveform_layer and supports_waveform_layer(config)


def _load_torch_trainers(config: Config) -> _TorchTrainers:
    has_postfilter_phase = config.corrector_width and config.corrector_steps and config.prediction
    has_waveform_phase = _has_waveform_layer(config) and config.waveform_rounds
    return _TorchTrainers(
        _load_postfilter_trainer(config) if has_postfilter_phase else None,
        _load_waveform_trainer() if has_waveform_phase else None,
    )


def _load_waveform_trainer() -> Callable[..., Codebook]:
    """Load torch, so that its absence is reported before training."""
    try:
        from vqspeech.training.waveform.trainer import refit_waveform_layer
    except ImportError as error:
        raise VQSpeechError(
            f"refitting the waveform layer needs {error.name}: install vqspeech with its "
            "`perceptual` extra, or set waveform_rounds = 0"
        ) from None
    return refit_waveform_layer


def _load_postfilter_trainer(config: Config) -> Callable[..., Codebook]:
    """Load torch and the feature extractor, so that a missing one is reported before training."""
    try:
        from vqspeech.training.perceptual.loss import PostfilterLoss
        from vqspeech.training.perceptual.trainer import train_postfilter
    except ImportError as error:
        raise VQSpeechError(
            f"training the post-filter network needs {error.name}: install vqspeech with its "
            "`perceptual` extra, or set corrector_width = 0"
        ) from None
    trainer = partial(train_postfilter, criterion=PostfilterLoss(config))
    return partial(trainer, collect=collect_frame_buffer) if config.realtime else trainer
