"""Quality metrics of decoded clips, cached by audio content, and their statistics.

The cache is the directory $VQSPEECH_BENCHMARK_CACHE, by default out/benchmark-cache.
"""

import csv
import multiprocessing
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pesq
import pystoi
from scipy import stats
from tqdm import tqdm

from vqspeech.arrays import Array, Float32
from vqspeech.audio import resample
from vqspeech.evaluation import neural_metrics
from vqspeech.evaluation.neural_metrics import split_at_pauses
from vqspeech.utils.threads import resolve_thread_count

ROOT = Path(__file__).resolve().parents[1]
SAMPLE_RATE = 8000
ASR_SAMPLE_RATE = 16000
WAV2VEC2 = neural_metrics.ASR_MODEL_NAME
WHISPER = "openai/whisper-base"
# Whisper can repeat itself on degraded speech. Real speech stays well below this limit.
WHISPER_TOKENS_PER_SECOND = 8

Clip = dict[str, str]

CACHE_DIRECTORY = os.environ.get("VQSPEECH_BENCHMARK_CACHE") or ROOT / "out" / "benchmark-cache"
disk_cache = joblib.Memory(CACHE_DIRECTORY, verbose=0).cache


@disk_cache
def compute_pesq_and_estoi(reference: Float32, decoded: Float32) -> dict[str, float]:
    """Return the narrowband PESQ and the ESTOI of `decoded`. Both signals are at SAMPLE_RATE."""
    return {
        "pesq": pesq.pesq(SAMPLE_RATE, reference, decoded, "nb"),
        "estoi": pystoi.stoi(reference, decoded, SAMPLE_RATE, extended=True),
    }


def measure_word_errors(
    decoded: Float32, transcript: str, model: str, rate: int = SAMPLE_RATE
) -> tuple[int, int]:
    """Return the word error count of the ASR `model`, and the word count of `transcript`."""
    hypothesis = _transcribe(resample(decoded, rate, ASR_SAMPLE_RATE), model)
    return neural_metrics.count_word_errors(
        neural_metrics.normalize_text(transcript), neural_metrics.normalize_text(hypothesis)
    )


@disk_cache
def _transcribe(samples: Float32, model: str) -> str:
    if model == WAV2VEC2:
        return neural_metrics.transcribe(samples)
    spans = split_at_pauses(samples, neural_metrics.MAX_UTTERANCE_SAMPLES)
    return " ".join(_transcribe_with_whisper(samples[span]) for span in spans)


def _transcribe_with_whisper(samples: Float32) -> str:
    processor, recognizer = neural_metrics.load_asr_model(WHISPER, "AutoModelForSpeechSeq2Seq")
    inputs = processor(samples, sampling_rate=ASR_SAMPLE_RATE, return_tensors="pt")
    limit = 10 + WHISPER_TOKENS_PER_SECOND * len(samples) // ASR_SAMPLE_RATE
    tokens = recognizer.generate(**inputs, language="en", max_new_tokens=limit)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0]


def read_clips(directory: Path, count: int | None) -> list[Clip]:
    """Return `count` evenly spaced rows of the manifest in `directory`, or all if it is None."""
    with open(directory / "manifest.tsv", encoding="utf-8", newline="") as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t", quoting=csv.QUOTE_NONE))
    indices = np.linspace(0, len(rows), min(count or len(rows), len(rows)), False, dtype=int)
    return [
        rows[index] | {"path": str(directory.absolute() / rows[index]["path"])} for index in indices
    ]


def run_in_processes(calls: Sequence[Any], title: str) -> list[Any]:
    """Run `joblib.delayed` calls with one process per core, because PESQ holds the GIL."""
    futures = [
        _get_process_pool().submit(function, *args, **kwargs) for function, args, kwargs in calls
    ]
    return [future.result() for future in tqdm(futures, title, disable=None, leave=False)]


@cache
def _get_process_pool() -> ProcessPoolExecutor:
    """Return the shared process pool.

    joblib's pool treats a worker's loaded models as a memory leak, and keeps restarting the worker.
    """
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(resolve_thread_count(None), multiprocessing.get_context("spawn"))


def format_paired_difference(differences: Array, weights: Array, decimals: int) -> str:
    """Format Σ `differences` / Σ `weights` with its 95% bootstrap interval over clips."""
    mean = f"{differences.sum() / weights.sum():+.{decimals}f}"
    if len(differences) < 2:
        return mean
    low, high = stats.bootstrap(
        (differences, weights),
        lambda numerator, denominator, axis: numerator.sum(axis) / denominator.sum(axis),
        paired=True,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return f"{mean} ({low:+.{decimals}f} to {high:+.{decimals}f})"


@dataclass(frozen=True)
class Scores:
    """The per-clip results of several metrics.

    `sums` maps each metric to an array of shape [clips, 2] of (amount, weight). The metric's value
    is Σ amount / Σ weight. `metrics` maps each metric to its title and number of decimals.
    """

    sums: dict[str, Array]
    metrics: dict[str, tuple[str, int]]

    @classmethod
    def from_rows(cls, rows: Sequence[dict], metrics: dict[str, tuple[str, int]]) -> "Scores":
        return cls({key: np.array([row[key] for row in rows], float) for key in rows[0]}, metrics)

    def __getitem__(self, key: str) -> float:
        amount, weight = self.sums[key].sum(axis=0)
        return amount / weight if weight else np.nan

    def select_clips(self, mask: Sequence[bool]) -> "Scores":
        return Scores({key: sums[np.array(mask)] for key, sums in self.sums.items()}, self.metrics)

    def format_metric(self, key: str) -> str:
        return "" if np.isnan(self[key]) else f"{self[key]:.{self.metrics[key][1]}f}"

    def format_difference(self, other: "Scores", key: str) -> str:
        amounts, weights = self.sums[key].T
        differences = (amounts - other.sums[key][:, 0])[weights > 0]
        return (
            format_paired_difference(differences, weights[weights > 0], self.metrics[key][1])
            if weights.any()
            else ""
        )

    def format_comparison(self, other: "Scores", key: str) -> str:
        """Format this value of the metric `key`, that of `other`, and their difference."""
        values = f"{self.format_metric(key)} / {other.format_metric(key)}"
        return f"{values}, {self.format_difference(other, key)}"

    def format_row(self, name: str) -> list[str]:
        rate = "" if np.isnan(self["rate"]) else f"{self['rate']:.0f}"
        return [name, rate, *map(self.format_metric, self.metrics)]


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, flushing each row as soon as it is computed."""
    print(f"\n### {title}\n")
    for cells in (headers, ["---"] * len(headers)):
        print("|", " | ".join(cells), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
