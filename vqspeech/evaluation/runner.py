"""Parallel scoring of a corpus, one file per task, continuing after files that fail."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from vqspeech.audio.corpus import warn_of_skipped_files
from vqspeech.audio.recordings import Recording
from vqspeech.distributed import map_work
from vqspeech.errors import VQSpeechError
from vqspeech.evaluation.diagnostics import CodebookUsage, measure_codebook_usage
from vqspeech.evaluation.metrics import BITRATE_COMPONENTS, DECIMALS, Row, select_scoring_rate
from vqspeech.evaluation.scorer import RecordingScorer
from vqspeech.evaluation.settings import (
    CodebookSetting,
    CodecOutput,
    Setting,
    get_coded_sample_rate,
    get_setting_fields,
)
from vqspeech.utils.progress import Progress
from vqspeech.utils.threads import Item, Result


@dataclass(frozen=True)
class Runner:
    """Maps a function over items on `threads` or a Dask `scheduler`, and reports `progress`."""

    threads: int | None
    scheduler: str | None
    progress: Progress

    def map_items(
        self, step: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result | str]:
        """Yield each item's result, or the message of the `VQSpeechError` that it raised.

        `step` is the label passed to `progress`.
        """
        self.progress(step, 0, len(items))
        results = map_work(
            partial(_catch_error, function), items, threads=self.threads, scheduler=self.scheduler
        )
        for done_count, result in enumerate(results, 1):
            yield result
            self.progress(step, done_count, len(items))

    def map_ignoring_errors(
        self, step: str, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Return the successful results, for auxiliary passes: `score_files` reports the errors."""
        results = self.map_items(step, function, items)
        return [result for result in results if not isinstance(result, str)]

    def score_files(
        self,
        score: Callable[[Item], Result],
        named_items: Sequence[tuple[str, Item]],
        skipped: list[Row],
    ) -> Iterator[tuple[str, Result]]:
        """Yield the name and the result of `score` for each of `named_items`.

        A file that fails is appended to `skipped`, with a warning. It is an error if all fail.
        """
        results = self.map_items("scoring", score, [item for _, item in named_items])
        failures: list[tuple[str, str]] = []
        for (name, _), result in zip(named_items, results, strict=True):
            if isinstance(result, str):
                skipped.append({"file": name, "reason": result})
                failures.append((name, result))
            else:
                yield name, result
        if len(failures) == len(named_items):
            hint = " (every worker must see the files at the same paths)" if self.scheduler else ""
            raise VQSpeechError(f"no file could be scored{hint}: {skipped[-1]['reason']}")
        warn_of_skipped_files(failures)


class CodecRunResult(NamedTuple):
    """One recording's scores, with a row per setting, and its usage counts by codebook name.

    `rows` are scored in each setting's own band, and `common_band_rows` in the band of all.
    """

    rows: list[Row]
    common_band_rows: list[Row]
    usage_by_codebook: dict[str, CodebookUsage]


@dataclass(frozen=True)
class CodecRun:
    """A picklable task that encodes, decodes and scores one recording with each of `settings`.

    Codebook usage is measured for the settings whose labels are in `usage_labels`.
    """

    settings: Sequence[Setting]
    metric_keys: Collection[str]
    source_rate: int
    usage_labels: Collection[str] = ()

    def __call__(self, recording: Recording) -> CodecRunResult:
        scorer = RecordingScorer(recording, self.metric_keys)
        scoring_rates = [
            select_scoring_rate([self.source_rate, setting.sample_rate])
            for setting in self.settings
        ]
        coded_rates = map(get_coded_sample_rate, self.settings)
        common_rate = select_scoring_rate([self.source_rate, *coded_rates])
        seconds = scorer.get_duration(scoring_rates[0])
        result = CodecRunResult([], [], {})
        for setting, scoring_rate in zip(self.settings, scoring_rates, strict=True):
            samples = scorer.read_samples(setting.sample_rate)
            output = setting.round_trip(samples)
            row = get_setting_fields(setting) | _compute_bitrate_fields(output, seconds)
            row |= scorer.score(output.samples, setting.sample_rate, scoring_rate)
            result.rows.append(row)
            if scoring_rate != common_rate:
                row = scorer.rescore(row, output.samples, setting.sample_rate, common_rate)
            result.common_band_rows.append(row)
            if isinstance(setting, CodebookSetting) and setting.label in self.usage_labels:
                usage = measure_codebook_usage(samples, output.segments, setting.codebook)
                result.usage_by_codebook[setting.name] = usage
        return result


def _catch_error(function: Callable[[Item], Result], item: Item) -> Result | str:
    try:
        return function(item)
    except VQSpeechError as error:
        return str(error)


def _compute_bitrate_fields(output: CodecOutput, seconds: float) -> Row:
    bits = output.bits_by_component
    return {"seconds": seconds, "true_bitrate": round(output.bits / seconds, DECIMALS)} | {
        f"{component}_bitrate": round(bits[component] / seconds, DECIMALS) if bits else None
        for component in BITRATE_COMPONENTS
    }
