"""The speech for adaptation: a bounded sample of the corpus in memory, with a held-out part."""

from collections import defaultdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vqspeech.arrays import Float32
from vqspeech.errors import VQSpeechError
from vqspeech.training.sampling import CorpusIndex, Task, TaskRunner, read_selection

_MIN_SECONDS, _MAX_SECONDS = 4.0, 1800.0
# Recordings are joined and split into clips of this length, since each clip has a fixed cost.
_TRAINING_CLIP_SECONDS, _HELD_OUT_CLIP_SECONDS = 6.0, 3.0
# The duration of the held-out part, at these durations of the sample.
_SAMPLE_SECONDS, _HELD_OUT_SECONDS = (0, 100, 600, _MAX_SECONDS), (0, 25, 72, 120)
# Shorter held-out speech is repeated, at other block boundaries, to average the search's noise.
_MIN_SCORED_SECONDS = 24.0
# With this many directories, each is assumed to be a speaker, and whole ones are held out if their
# duration is within this ratio of the target.
_MIN_DIRECTORY_COUNT, _MAX_DURATION_RATIO = 10, 2.0
# A frame is silent below this RMS amplitude. A clip is dropped if too few frames are above it.
_FRAME_SECONDS, _MIN_AMPLITUDE, _MIN_AUDIBLE_FRACTION = 0.02, 1e-4, 0.1


class Speech(NamedTuple):
    """The clips to fit, and the clips to score, which share no samples."""

    training: list[Float32]
    held_out: list[Float32]


def read_speech(corpus: CorpusIndex, generator: np.random.Generator, runner: TaskRunner) -> Speech:
    """Return a sample of `corpus` without its silent parts, or raise if that is too short."""
    sample_rate, directories = corpus.sample_rate, defaultdict(list)
    tasks = corpus.draw_tasks(min(corpus.seconds, _MAX_SECONDS), generator)
    results = runner.map_tasks("reading", partial(_read_task, sample_rate=sample_rate), tasks)
    for directory, chunk in chain.from_iterable(results):
        directories[directory].append(chunk)
    signals = [np.concatenate(directories.pop(key)) for key in list(directories)]
    if (seconds := sum(map(len, signals)) / sample_rate) < _MIN_SECONDS:
        raise VQSpeechError(
            f"adapting needs at least {_MIN_SECONDS:.0f} s of speech, and there is {seconds:.1f} s "
            "that is not silent: give more, ideally ten minutes"
        )
    held_out_seconds = float(np.interp(seconds, _SAMPLE_SECONDS, _HELD_OUT_SECONDS))
    training, held_out = _split_held_out(signals, round(held_out_seconds * sample_rate))
    held_out = np.resize(held_out, max(len(held_out), round(_MIN_SCORED_SECONDS * sample_rate)))
    speech = Speech(
        _split_clips(training, _TRAINING_CLIP_SECONDS, sample_rate),
        _split_clips(held_out, _HELD_OUT_CLIP_SECONDS, sample_rate),
    )
    if not speech.training or len(speech.held_out) < 2:
        raise VQSpeechError(
            "the training or the held-out part of the recordings is silent: "
            "give more speech, or remove the long pauses"
        )
    return speech


def split_into_tasks(clips: list[Float32], clips_per_task: int) -> list[list[Float32]]:
    return [clips[start : start + clips_per_task] for start in range(0, len(clips), clips_per_task)]


def _read_task(task: Task, sample_rate: int) -> list[tuple[Path | None, Float32]]:
    """Return the audible chunks of `task`, each with its file's directory if it has a file."""
    chunks = []
    for selection in task.selections:
        source = getattr(selection.source, "source", selection.source)
        directory = source.parent if isinstance(source, Path) else None
        for chunk in read_selection(selection, sample_rate):
            if _is_audible(chunk, sample_rate):
                chunks.append((directory, chunk))
    return chunks


def _is_audible(samples: Float32, sample_rate: int) -> bool:
    length = round(_FRAME_SECONDS * sample_rate)
    frames = samples[: len(samples) // length * length].reshape(-1, length)
    audible_count = np.count_nonzero(frames.std(axis=1) > _MIN_AMPLITUDE)
    return bool(audible_count > _MIN_AUDIBLE_FRACTION * len(frames))


def _split_held_out(signals: list[Float32], length: int) -> tuple[Float32, Float32]:
    """Return the joined `signals` without about `length` held-out samples, and those samples.

    Each signal is a directory's speech. Held-out speech that is adjacent to the training speech
    would overstate the gain, so it is whole directories, or else one run in the middle.
    """
    total_length = sum(map(len, signals))
    if len(signals) >= _MIN_DIRECTORY_COUNT:
        count = max(round(len(signals) * length / total_length), 2)
        indices = {(2 * n + 1) * len(signals) // (2 * count) for n in range(count)}
        held_out = np.concatenate([signals[index] for index in sorted(indices)])
        if 1 / _MAX_DURATION_RATIO < len(held_out) / length < _MAX_DURATION_RATIO:
            others = [signal for index, signal in enumerate(signals) if index not in indices]
            return np.concatenate(others), held_out
    start = (total_length - length) // 2
    before, held_out, after = np.split(np.concatenate(signals), [start, start + length])
    return np.concatenate([before, after]), held_out.copy()


def _split_clips(samples: Float32, clip_seconds: float, sample_rate: int) -> list[Float32]:
    """Return the audible ones of the equal parts of `samples`, of about `clip_seconds` each."""
    clips = np.array_split(samples, max(round(len(samples) / sample_rate / clip_seconds), 1))
    return [clip for clip in clips if _is_audible(clip, sample_rate)]
