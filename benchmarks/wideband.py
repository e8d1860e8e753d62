"""Compare wideband quality with Mimi, libopus and Codec 2, and print Markdown tables.

    python benchmarks/wideband.py SPEECH
    python benchmarks/wideband.py SPEECH --sections speech --rates 4800 --mimi --metrics pesq estoi

SPEECH/wideband contains 16 kHz clips and a manifest.tsv with the columns path, source and
transcript. Scores are cached in $VQSPEECH_BENCHMARK_CACHE, by default out/benchmark-cache, so a
second run scores only the audio that has changed.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import dtmf
import joblib
import numpy as np
from judges import WIDEBAND_RATE, compute_wideband_score
from scoring import (
    SAMPLE_RATE,
    WAV2VEC2,
    Clip,
    Scores,
    compute_pesq_and_estoi,
    disk_cache,
    measure_word_errors,
    print_table,
    read_clips,
    run_in_processes,
)

import vqspeech
from vqspeech.arrays import Float32
from vqspeech.audio import resample
from vqspeech.codebook import resolve_codebook
from vqspeech.core.limits import MAX_BITRATE
from vqspeech.evaluation.baselines import CODEC2_MODES, round_trip_codec2, round_trip_opus

VQSPEECH, MIMI, OPUS, CODEC2 = "vqspeech", "Mimi", "libopus", "Codec 2"
BITRATES = (250, 400, 550, 800, 1100, 1600, 2200, 3200, 4800, 6400, 9000, 12000)
# For each baseline codec, the pairs (vqspeech bit rate, baseline bit rate) to compare.
BITRATE_PAIRS = {
    MIMI: ((550, 1100), (800, 1100), (1100, 1100), (1600, 2200), (2200, 2200)),
    OPUS: ((4800, 9000), (6400, 12000), (9000, 16000), (12000, 16000)),
}
METRICS = {
    "naturalness": ("naturalness", 2),
    "voice": ("voice", 3),
    "pesq": ("PESQ-WB", 2),
    "estoi": ("ESTOI", 3),
    "words": ("word error %", 1),
}
# The other metrics assume one talker.
TWO_TALKER_METRICS = ("pesq", "estoi")
GENERATION_METRICS = {"pesq": ("PESQ-NB", 2), "estoi": ("ESTOI", 3)}
GENERATION_BITRATE, GENERATION_COUNT = 800, 3
# Each generation is delayed by this much more, since tandem codecs do not share a frame grid.
GENERATION_DELAY_SAMPLES = 106


class Setting(NamedTuple):
    """A codec and its bit rate. A `codebook` of None selects the default of vqspeech."""

    codec: str
    bitrate: int = 0
    codebook: str | None = None

    def __str__(self) -> str:
        return f"{self.codec} {self.bitrate}" if self.bitrate else self.codec


UNCODED = Setting("source")


def round_trip(samples: Float32, setting: Setting) -> tuple[Float32, float]:
    """Return the time-aligned output of `setting` for 16 kHz `samples`, and the coded bits."""
    if setting == UNCODED:
        return samples, np.nan
    if setting.codec != VQSPEECH:
        return round_trip_baseline(samples, setting.codec, setting.bitrate)
    options = {"codebook": setting.codebook, "threads": 1}
    data = vqspeech.encode(samples, WIDEBAND_RATE, bitrate=setting.bitrate, **options)
    decoded, _ = vqspeech.decode(data, sample_rate=WIDEBAND_RATE, **options)
    return np.resize(decoded, len(samples)), 8 * len(data)


@disk_cache
def round_trip_baseline(samples: Float32, codec: str, bitrate: int) -> tuple[Float32, float]:
    if codec == OPUS:
        return round_trip_opus(samples, WIDEBAND_RATE, bitrate)
    if codec == MIMI:
        # Importing torch is slow, and a cached result does not need it.
        import mimi

        decoded = mimi.round_trip(samples, bitrate)
    else:
        narrowband = resample(samples, WIDEBAND_RATE, SAMPLE_RATE)
        decoded = round_trip_codec2(narrowband, CODEC2_MODES[str(bitrate)])
        decoded = np.resize(resample(decoded, SAMPLE_RATE, WIDEBAND_RATE), len(samples))
    return decoded, bitrate * len(samples) / WIDEBAND_RATE


def read_mixture(clips: Sequence[Clip]) -> Float32:
    """Return the mean of `clips`, each scaled to the first's power and cut to the shortest."""
    signals = [vqspeech.read_audio(clip["path"], WIDEBAND_RATE)[0] for clip in clips]
    signals = [signal[: min(map(len, signals))] for signal in signals]
    return np.mean([signal * (signals[0].std() / signal.std()) for signal in signals], axis=0)


def score_mixture(clips: Sequence[Clip], setting: Setting, metrics: Sequence[str]) -> dict:
    source = read_mixture(clips)
    return score_decoded(clips[0], source, *round_trip(source, setting), metrics)


def score_decoded(
    clip: Clip, source: Float32, decoded: Float32, bits: float, metrics: Sequence[str]
) -> dict:
    """Return the (amount, weight) of each of `metrics` and of the bit rate, for `Scores`."""
    sums = {"rate": (bits, len(source) / WIDEBAND_RATE), "words": (0, 0)}
    for metric in metrics:
        if metric != "words":
            sums[metric] = compute_wideband_score(source, decoded, metric), 1
        elif clip["source"] == "librispeech":
            transcript = clip["transcript"]
            errors, word_count = measure_word_errors(decoded, transcript, WAV2VEC2, WIDEBAND_RATE)
            sums[metric] = 100 * errors, word_count
    return sums


def score_generations(clip: Clip, setting: Setting) -> list[dict]:
    """Return the narrowband scores of `clip` after each generation of coding with `setting`."""
    decoded = source = read_mixture([clip])
    reference, rows = resample(source, WIDEBAND_RATE, SAMPLE_RATE), []
    for generation in range(GENERATION_COUNT):
        delay = generation * GENERATION_DELAY_SAMPLES
        decoded = round_trip(np.pad(decoded, (delay, 0)), setting)[0][delay:]
        scores = compute_pesq_and_estoi(reference, resample(decoded, WIDEBAND_RATE, SAMPLE_RATE))
        rows.append({metric: (score, 1) for metric, score in scores.items()})
    return rows


def list_settings(options: argparse.Namespace, *, include_mimi: bool) -> list[Setting]:
    return [
        *(Setting(VQSPEECH, bitrate, options.codebook) for bitrate in options.rates),
        *(Setting(MIMI, bitrate) for bitrate in options.mimi if include_mimi),
        *(Setting(OPUS, bitrate) for bitrate in options.opus),
    ]


def print_comparison(
    title: str,
    mixtures: Sequence[Sequence[Clip]],
    settings: Sequence[Setting],
    metrics: Sequence[str],
) -> None:
    """Print the scores of `settings`, and the differences of those in `BITRATE_PAIRS`."""
    formats = {metric: METRICS[metric] for metric in metrics}
    titles = [title for title, _ in formats.values()]
    results: dict[tuple[str, int], Scores] = {}

    def score_setting(setting: Setting) -> list[str]:
        calls = [joblib.delayed(score_mixture)(clips, setting, metrics) for clips in mixtures]
        scores = Scores.from_rows(run_in_processes(calls, str(setting)), formats)
        results[setting.codec, setting.bitrate] = scores
        return scores.format_row(str(setting))

    print_table(title, ["", "actual bit/s", *titles], map(score_setting, settings))
    rows = [
        [
            f"{bitrate} / {codec} {baseline_bitrate}",
            *(ours.format_difference(baseline, metric) for metric in metrics),
        ]
        for codec, pairs in BITRATE_PAIRS.items()
        for bitrate, baseline_bitrate in pairs
        if (ours := results.get((VQSPEECH, bitrate)))
        and (baseline := results.get((codec, baseline_bitrate)))
    ]
    if rows:
        title = "vqspeech minus the baseline, with the 95% confidence interval"
        print_table(title, ["bit/s, ours / the baseline's", *titles], rows)


def print_speech_scores(clips: Sequence[Clip], options: argparse.Namespace) -> None:
    identity = resolve_codebook(options.codebook).identity.hex()[:8]
    title, mixtures = f"{len(clips)} clips, codebook {identity}", [[clip] for clip in clips]
    settings = [UNCODED, *list_settings(options, include_mimi=True)]
    print_comparison(title, mixtures, settings, options.metrics)


def print_two_talker_scores(clips: Sequence[Clip], options: argparse.Namespace) -> None:
    """Mix each clip in the first half of `clips` with one in the second, from another speaker."""
    mixtures = list(zip(clips, clips[(len(clips) + 1) // 2 :], strict=False))
    title = f"Two talkers at equal power, {len(mixtures)} mixtures"
    settings = list_settings(options, include_mimi=False)
    print_comparison(title, mixtures, settings, TWO_TALKER_METRICS)


def print_dtmf_scores(clips: Sequence[Clip], options: argparse.Namespace) -> None:
    source, rows = dtmf.generate_digits(WIDEBAND_RATE), []
    for setting in UNCODED, *list_settings(options, include_mimi=False):
        detected = dtmf.detect_digits(round_trip(source, setting)[0], WIDEBAND_RATE)
        correct_count = dtmf.count_correct_digits(detected)
        rows.append([setting, correct_count, len(detected) - correct_count])
    title = f"{len(dtmf.DIGITS)} DTMF digits of {1000 * dtmf.DIGIT_SECONDS:.0f} ms"
    print_table(title, ["", "correct", "wrong or repeated"], rows)


def print_generation_scores(clips: Sequence[Clip], options: argparse.Namespace) -> None:
    rows = []
    for setting in Setting(VQSPEECH, GENERATION_BITRATE, options.codebook), Setting(CODEC2, 3200):
        calls = [joblib.delayed(score_generations)(clip, setting) for clip in clips]
        results = zip(*run_in_processes(calls, str(setting)), strict=True)
        for generation, clip_rows in enumerate(results, 1):
            scores = Scores.from_rows(clip_rows, GENERATION_METRICS)
            rows.append([setting, generation, *map(scores.format_metric, GENERATION_METRICS)])
    titles = [title for title, _ in GENERATION_METRICS.values()]
    print_table("Tandem coding, scored at 8 kHz", ["", "generation", *titles], rows)


SECTIONS: dict[str, Callable[[Sequence[Clip], argparse.Namespace], None]] = {
    "speech": print_speech_scores,
    "talkers": print_two_talker_scores,
    "dtmf": print_dtmf_scores,
    "generations": print_generation_scores,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--codebook", help="default: the bundled codebook")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--metrics", nargs="+", choices=METRICS, default=list(METRICS))
    rate_list = {"type": int, "nargs": "*"}
    default_rates = [bitrate for bitrate in BITRATES if bitrate <= MAX_BITRATE]
    parser.add_argument("--rates", **rate_list, default=default_rates, metavar="BIT/S")
    parser.add_argument("--mimi", **rate_list, choices=[550, 1100, 2200], default=[1100, 2200])
    parser.add_argument("--opus", **rate_list, default=[9000, 12000, 16000], metavar="BIT/S")
    parser.add_argument("--clips", type=int, help="number of evenly spaced clips to score")
    options = parser.parse_args()

    clips = read_clips(options.speech / "wideband", options.clips)
    for section in options.sections:
        SECTIONS[section](clips, options)


if __name__ == "__main__":
    main()
