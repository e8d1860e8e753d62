"""Random sampling of a corpus: which chunks each pass reads, and how they are coded.

A pass reads a bounded amount of speech, whatever the size of the corpus.
"""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

import numpy as np

from vqspeech.analysis.frontend import analyse_segment
from vqspeech.arrays import Array, Float32
from vqspeech.audio import Corpus, read_fixed_chunks
from vqspeech.audio.recordings import Recording
from vqspeech.config import Config
from vqspeech.distributed import map_work
from vqspeech.dsp.parameters import EncoderFeatures, Features
from vqspeech.training.augmentation import augment_speech
from vqspeech.utils.progress import Progress, split_progress

Result = TypeVar("Result")
Augmentation = Literal["none", "speed", "all"]

_CHUNK_SECONDS = 10.0
# A small corpus is split into shorter chunks, so that one of them can be held out.
_MIN_CHUNK_SECONDS, _MIN_CHUNK_COUNT = 2.0, 20
_HELD_OUT_INTERVAL, _MAX_HELD_OUT_CHUNKS = 20, 60
# A shorter held-out set is coded repeatedly at different bit rates, to reduce the variance.
_MIN_VALIDATION_SECONDS = 120.0
_TASK_SECONDS = 400.0
_FILES_PER_INDEX_TASK, _INDEX_CHUNK_SAMPLES = 32, 1 << 16
# 1 would draw bit rates log-uniformly. This favours low rates, where each bit matters most.
_BITRATE_SKEW = 1.3
# Some chunks are split into packet-length segments, to train the model on segment starts.
_PACKET_PROBABILITY, _PACKET_SECONDS = 0.15, (0.2, 2.0)


class Selection(NamedTuple):
    """A recording, its chunk length, and the number of times that each chunk is used."""

    source: Path | Recording
    chunk_samples: int
    repeat_counts: Array


class Task(NamedTuple):
    """One unit of work in a pass. Its seed is independent of the worker that runs it."""

    selections: list[Selection]
    seed: int


class CodingTask(NamedTuple):
    """Analysed chunks to code, and the seed of their bit rates and segment boundaries."""

    chunks: list[EncoderFeatures]
    seed: int


@dataclass(frozen=True)
class TaskRunner:
    """An executor of tasks on local threads or a Dask cluster, which reports to `progress`."""

    threads: int | None
    scheduler: str | None
    progress: Progress

    def split_progress(self, *weights: float) -> list[Self]:
        """Return a runner for each consecutive part of the work, given their relative durations."""
        return [replace(self, progress=part) for part in split_progress(self.progress, weights)]

    def select_iteration(self, iteration: int, iteration_count: int) -> Self:
        """Return the runner of the zero-based `iteration`, of `iteration_count` equal ones."""
        return self.split_progress(iteration, 1, iteration_count - iteration - 1)[1]

    def map_tasks(
        self, step: str, function: Callable[..., Result], tasks: list
    ) -> Iterator[Result]:
        """Yield `function(task)` for each of `tasks` in order, reporting progress as `step`."""
        self.progress(step, 0, len(tasks))
        for completed_count, result in enumerate(self.map_quietly(function, tasks), start=1):
            self.progress(step, completed_count, len(tasks))
            yield result

    def map_quietly(self, function: Callable[..., Result], tasks: list) -> Iterator[Result]:
        """Yield `function(task)` for each of `tasks` in order, and report no progress."""
        return map_work(function, tasks, threads=self.threads, scheduler=self.scheduler)


@dataclass(frozen=True)
class CorpusIndex:
    """A corpus's recordings, with the sample count and checksum of each at `sample_rate`."""

    sources: list[Path | Recording]
    lengths: list[int]
    checksums: list[int]
    sample_rate: int

    @classmethod
    def from_corpus(
        cls, corpus: Corpus, sample_rate: int, runner: TaskRunner, channel: int | None = None
    ) -> Self:
        """Read all of `corpus`, so that an invalid file is reported before training starts.

        `channel` selects one channel of each file.
        """
        sources: list[Path | Recording] = [
            Recording.from_source(path, channel=channel) if channel else path.absolute()
            for path in corpus.files
        ]
        sources += [recording.resample(sample_rate) for recording in corpus.in_memory]
        step = _FILES_PER_INDEX_TASK
        groups = [sources[start : start + step] for start in range(0, len(sources), step)]
        scan = partial(_scan_recordings, sample_rate=sample_rate)
        results = runner.map_tasks("reading", scan, groups)
        lengths, checksums = zip(*chain.from_iterable(results), strict=True)
        return cls(sources, list(lengths), list(checksums), sample_rate)

    @property
    def seconds(self) -> float:
        return sum(self.lengths) / self.sample_rate

    def draw_tasks(self, seconds: float, generator: np.random.Generator) -> list[Task]:
        """Return tasks for about `seconds` of speech, drawn uniformly from the entire corpus."""
        return self._build_tasks(_CHUNK_SECONDS, np.ones, seconds, generator)

    def draw_training_tasks(self, seconds: float, generator: np.random.Generator) -> list[Task]:
        """Return tasks for about `seconds` of speech, excluding the held-out chunks."""
        return self._build_tasks(
            self._chunk_seconds, lambda count: ~_build_held_out_mask(count), seconds, generator
        )

    def build_held_out_tasks(self) -> list[Task]:
        """Return the tasks for the held-out chunks, which are the same on every call."""
        is_short = self.seconds / _HELD_OUT_INTERVAL < _MIN_VALIDATION_SECONDS
        seconds = _MIN_VALIDATION_SECONDS if is_short else None
        generator = np.random.default_rng(0)
        return self._build_tasks(self._chunk_seconds, _build_held_out_mask, seconds, generator)

    @property
    def _chunk_seconds(self) -> float:
        return min(max(self.seconds / _MIN_CHUNK_COUNT, _MIN_CHUNK_SECONDS), _CHUNK_SECONDS)

    def _build_tasks(
        self,
        chunk_seconds: float,
        build_mask: Callable[[int], Array],
        seconds: float | None,
        generator: np.random.Generator,
    ) -> list[Task]:
        """Draw `seconds` of the chunks that `build_mask` selects, or each once if it is None."""
        # Each recording is split into equal chunks, so that none ends in a very short one.
        counts = [-(-n // round(chunk_seconds * self.sample_rate)) for n in self.lengths]
        sizes = [-(-n // max(count, 1)) for n, count in zip(self.lengths, counts, strict=True)]
        durations = np.repeat(sizes, counts) / self.sample_rate
        mean_repeats = build_mask(len(durations)).astype(float)
        if seconds is not None:
            mean_repeats *= seconds / max(np.sum(mean_repeats * durations), 1e-9)
        repeats = np.floor(mean_repeats + generator.random(len(durations))).astype(np.int64)

        tasks: list[Task] = []
        free_seconds = 0.0
        repeats_by_source = np.split(repeats, np.cumsum(counts)[:-1])
        for source, size, remaining in zip(self.sources, sizes, repeats_by_source, strict=True):
            # A long recording spans several tasks, which bounds the size of each result.
            while remaining.any():
                if free_seconds <= 0:
                    tasks.append(Task([], int(generator.integers(1 << 62))))
                    free_seconds = _TASK_SECONDS
                capacity = int(free_seconds * self.sample_rate / size) + 1
                assigned = np.diff(np.minimum(np.cumsum(remaining), capacity), prepend=0)
                tasks[-1].selections.append(Selection(source, size, assigned))
                free_seconds -= assigned.sum() * size / self.sample_rate
                remaining = remaining - assigned
        return tasks


def _build_held_out_mask(chunk_count: int) -> Array:
    interval = max(_HELD_OUT_INTERVAL, chunk_count // _MAX_HELD_OUT_CHUNKS)
    return np.arange(chunk_count) % interval == min(interval, chunk_count) // 2


def _scan_recordings(sources: list[Path | Recording], sample_rate: int) -> list[tuple[int, int]]:
    """Return the sample count and the CRC-32 of the samples of each of `sources`."""
    results = []
    for source in sources:
        length = checksum = 0
        for chunk in read_fixed_chunks(source, sample_rate, _INDEX_CHUNK_SAMPLES):
            length, checksum = length + len(chunk), zlib.crc32(chunk.data, checksum)
        results.append((length, checksum))
    return results


def read_selection(selection: Selection, sample_rate: int) -> Iterator[Float32]:
    """Yield each chunk of `selection` as many times as its repeat count."""
    counts = selection.repeat_counts[: np.flatnonzero(selection.repeat_counts)[-1] + 1]
    chunks = read_fixed_chunks(selection.source, sample_rate, selection.chunk_samples)
    for count, chunk in zip(counts, chunks, strict=False):
        yield from [chunk] * count


def get_augmentation(config: Config) -> Augmentation:
    return "all" if config.augment else "speed"


def analyse_task(
    task: Task,
    config: Config,
    augmentation: Augmentation,
    bitrate_range: tuple[float, float],
    **options: bool,
) -> Iterator[tuple[float, list[EncoderFeatures]]]:
    """Yield a random bit rate and the features of each segment, for each chunk of `task`.

    `options` are passed to `analyse_segment`.
    """
    generator = np.random.default_rng(task.seed)
    for chunk in _read_chunks(task, config.sample_rate, augmentation, generator):
        bitrate = _draw_bitrate(bitrate_range, generator)
        offset = min(int(generator.integers(config.block_samples)), len(chunk) // 2)
        step = len(chunk)
        if augmentation != "none":
            step = _draw_segment_blocks(config, step, generator) * config.block_samples
        segments = [
            analyse_segment(chunk, start, end - start, config, equalize=True, **options)
            for start, end in pairwise([*range(offset, len(chunk), step), len(chunk)])
        ]
        yield bitrate, segments


def analyse_chunks(task: Task, config: Config, augmentation: Augmentation) -> list[EncoderFeatures]:
    """Return `analyse_training_chunk` of each chunk of `task`."""
    chunks = _read_chunks(task, config.sample_rate, augmentation, np.random.default_rng(task.seed))
    return [analyse_training_chunk(chunk, config) for chunk in chunks]


def analyse_training_chunk(samples: Float32, config: Config) -> EncoderFeatures:
    """Return the features of `samples`, with every target that training fits."""
    options = {"equalize": True, "band_voicing": True, "stft_spectra": config.detail_bands > 0}
    return analyse_segment(samples, 0, len(samples), config, **options)


def split_chunks(
    task: CodingTask, bitrate_range: tuple[float, float], *, use_packets: bool
) -> Iterator[tuple[float, list[EncoderFeatures]]]:
    """Yield a random bit rate and the features of each segment, for each chunk of `task`."""
    generator = np.random.default_rng(task.seed)
    for chunk in task.chunks:
        bitrate, block_frames = _draw_bitrate(bitrate_range, generator), chunk.config.block_frames
        if len(chunk) > block_frames and (offset := int(generator.integers(block_frames))):
            chunk = chunk[offset : offset - block_frames]
        step = len(chunk)
        if use_packets:
            step = _draw_segment_blocks(chunk.config, step, generator) * block_frames
        yield bitrate, [chunk[start : start + step] for start in range(0, len(chunk), step)]


def _read_chunks(
    task: Task, sample_rate: int, augmentation: Augmentation, generator: np.random.Generator
) -> Iterator[Float32]:
    """Yield the chunks of `task` after `augmentation`, except any that have no samples."""
    chunks = (read_selection(selection, sample_rate) for selection in task.selections)
    for chunk in chain.from_iterable(chunks):
        if augmentation != "none":
            chunk = augment_speech(chunk, sample_rate, generator, speed_only=augmentation != "all")
        if len(chunk):
            yield chunk


def _draw_bitrate(bitrate_range: tuple[float, float], generator: np.random.Generator) -> float:
    low, high = bitrate_range
    return float(low * (high / low) ** generator.random() ** _BITRATE_SKEW)


def _draw_segment_blocks(config: Config, default: int, generator: np.random.Generator) -> int:
    """Return the block count of a random packet, or in most calls `default`."""
    if generator.random() >= _PACKET_PROBABILITY:
        return default
    return max(round(generator.uniform(*_PACKET_SECONDS) / config.block_seconds), 1)


def compute_payload_bytes(bitrate: float, features: Features) -> int:
    """Return the byte budget for the segment `features` at `bitrate` bit/s."""
    return round(len(features) * features.config.frame_seconds * bitrate / 8) + 1
