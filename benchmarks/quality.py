"""Compare quality with Codec 2, and write Markdown tables and a plot.

    python benchmarks/quality.py SPEECH

SPEECH/dev contains clips and a manifest.tsv with the columns path, source, sex and transcript.
Scores are cached under out/, so a second run scores only the audio that has changed.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import joblib
import numpy as np
from matplotlib.figure import Figure
from scoring import (
    ROOT,
    SAMPLE_RATE,
    WAV2VEC2,
    WHISPER,
    Clip,
    Scores,
    compute_pesq_and_estoi,
    measure_word_errors,
    print_table,
    read_clips,
    run_in_processes,
)

import vqspeech
from vqspeech.arrays import Array
from vqspeech.audio import read_audio
from vqspeech.codebook import resolve_codebook
from vqspeech.evaluation import baselines, figures
from vqspeech.evaluation.settings import CodebookSetting, Codec2Setting, Setting

BITRATES = (250, 350, 400, 600, 800, 1200, 1600, 2000)
# Each bit rate and the Codec 2 mode that it should match. The first three use half the bits.
TARGETS = ((1600, "3200"), (600, "1200"), (350, "700C"), (800, "3200"), (400, "1200"))
SECTIONS = ("words", "groups", "plot", "whisper", "classic")
DEFAULT_SECTIONS = SECTIONS[:3]
METRICS = {"pesq": ("PESQ-NB", 2), "estoi": ("ESTOI", 3), "words": ("word error %", 1)}
METRIC_TITLES = [title for title, _ in METRICS.values()]
# One percentage point of word error rate is within the sampling error of this test set.
WORD_ERROR_TOLERANCE = 1.0
CLASSIC_SIZES = (16, 256)

GROUPS: dict[str, Callable[[Clip], bool]] = {
    "women": lambda clip: clip["sex"] == "F",
    "men": lambda clip: clip["sex"] == "M",
    "non-native": lambda clip: clip["source"] == "speechocean762",
}


def compute_margins(ours: Scores, baseline: Scores) -> Array:
    """Return the advantage of `ours` over `baseline` in each metric that was computed."""
    margins = [ours[key] - baseline[key] for key in ("pesq", "estoi")]
    word_error_margin = baseline["words"] + WORD_ERROR_TOLERANCE - ours["words"]
    return np.array(margins if np.isnan(word_error_margin) else [*margins, word_error_margin])


def score_clip(clip: Clip, setting: Setting | None, model: str | None) -> dict:
    clean = read_audio(clip["path"], SAMPLE_RATE)[0]
    decoded, bits = clean, np.nan
    if setting:
        coded = setting.round_trip(decoded)
        decoded, bits = coded.samples, coded.bits
    errors = word_count = 0
    if model and clip["source"] == "librispeech":
        errors, word_count = measure_word_errors(decoded, clip["transcript"], model)
    sums = {key: (value, 1) for key, value in compute_pesq_and_estoi(clean, decoded).items()}
    return sums | {"words": (100 * errors, word_count), "rate": (bits, len(clean) / SAMPLE_RATE)}


def score_clips(clips: Sequence[Clip], setting: Setting | None, model: str | None) -> Scores:
    calls = [joblib.delayed(score_clip)(clip, setting, model) for clip in clips]
    rows = run_in_processes(calls, setting.label if setting else "source")
    return Scores.from_rows(rows, METRICS)


def format_comparison_row(rate: int, mode: str, ours: Scores, baseline: Scores) -> list[str]:
    cells = (
        ours.format_comparison(baseline, key) if ours.format_metric(key) else "" for key in METRICS
    )
    return [
        f"{rate} / {mode}",
        *cells,
        "yes" if compute_margins(ours, baseline).min() >= 0 else "no",
    ]


def print_comparison_table(title: str, rows: Iterator[list[str]], *leading_headers: str) -> None:
    title += ": ours / Codec 2's, then the paired difference and its 95% interval"
    print_table(title, [*leading_headers, "bit/s / mode", *METRIC_TITLES, "no worse"], rows)


def find_lowest_matching_bitrate(ours: dict[int, Scores], baseline: Scores) -> tuple[str, str]:
    """Return the lowest bit rate from which no metric is worse, as measured and as interpolated."""
    rates = sorted(ours)
    margins = np.array([compute_margins(ours[rate], baseline) for rate in rates])
    failing = np.flatnonzero(margins.min(axis=1) < 0)
    if not len(failing):
        return str(rates[0]), "at or below that"
    if (last := failing[-1]) == len(rates) - 1:
        return "none", ""
    below, above = margins[last][margins[last] < 0], margins[last + 1][margins[last] < 0]
    crossing = rates[last] * (rates[last + 1] / rates[last]) ** (below / (below - above)).max()
    return str(rates[last + 1]), f"{round(crossing, -1):.0f}"


def plot_curves(ours: Sequence[Scores], baseline: Sequence[Scores], path: Path) -> None:
    keys = [key for key in METRICS if ours[0].format_metric(key)]
    figure = Figure(figsize=(3.8 * len(keys), 3.2), layout="constrained")
    curves = (("vqspeech", figures.COLORS[0], ours), ("Codec 2", figures.SECONDARY_COLOR, baseline))
    for axes, key in zip(figure.subplots(1, len(keys)), keys, strict=True):
        for name, color, points in curves:
            rates, values = ([point[field] for point in points] for field in ("rate", key))
            axes.plot(rates, values, "o-", color=color, linewidth=2, label=name)
        figures.style_axes(axes, "bit/s")
        figures.configure_bitrate_axis(axes)
        axes.set_title(METRICS[key][0], loc="left", fontweight="bold")
    figure.axes[0].legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--split", default="dev", help="the subdirectory of SPEECH to score")
    parser.add_argument("--codebook", help="default: the bundled codebook")
    parser.add_argument("--rates", type=int, nargs="+", default=BITRATES, metavar="BIT/S")
    parser.add_argument(
        "--modes", nargs="+", choices=baselines.CODEC2_MODES, default=list(baselines.CODEC2_MODES)
    )
    parser.add_argument(
        "--sections",
        nargs="*",
        choices=SECTIONS,
        default=DEFAULT_SECTIONS,
        help=f"what to add to PESQ and ESTOI; default: {' '.join(DEFAULT_SECTIONS)}",
    )
    parser.add_argument("--clips", type=int, help="number of evenly spaced clips to score")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "images" / "quality.png")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    sections = options.sections
    clips = read_clips(options.speech / options.split, options.clips)
    codebook = resolve_codebook(options.codebook, SAMPLE_RATE)
    rates = {
        rate: CodebookSetting("vqspeech", rate, codebook, True) for rate in sorted(options.rates)
    }
    modes = {
        name: Codec2Setting(m)
        for name, m in baselines.CODEC2_MODES.items()
        if name in options.modes
    }
    targets = [(rate, mode) for rate, mode in TARGETS if rate in rates and mode in modes]
    half_rate_targets = [target for target in targets if target in TARGETS[:3]]
    model = WAV2VEC2 if "words" in sections else None

    def rescore_targets(model: str) -> Iterator[list[str]]:
        for rate, mode in half_rate_targets:
            both = (score_clips(clips, setting, model) for setting in (rates[rate], modes[mode]))
            yield format_comparison_row(rate, mode, *both)

    source = score_clips(clips, None, model)
    ours = {rate: score_clips(clips, setting, model) for rate, setting in rates.items()}
    baseline = {mode: score_clips(clips, setting, model) for mode, setting in modes.items()}
    minutes = source.sums["rate"][:, 1].sum() / 60
    print_table(
        f"{len(clips)} clips, {minutes:.1f} min, codebook {codebook.identity.hex()[:8]}",
        ["", "actual bit/s", *METRIC_TITLES],
        [
            source.format_row("source"),
            *(scores.format_row(rates[rate].label) for rate, scores in ours.items()),
            *(scores.format_row(modes[mode].label) for mode, scores in baseline.items()),
        ],
    )
    print_comparison_table(
        "Targets", (format_comparison_row(r, m, ours[r], baseline[m]) for r, m in targets)
    )
    print_table(
        f"Lowest rate that matches in {'all three metrics' if model else 'PESQ and ESTOI'}",
        ["Codec 2", "measured", "interpolated"],
        ([mode, *find_lowest_matching_bitrate(ours, scores)] for mode, scores in baseline.items()),
    )
    if "plot" in sections:
        plot_curves(list(ours.values()), list(baseline.values()), options.plot)
    if "groups" in sections:
        group_masks = {name: list(map(is_member, clips)) for name, is_member in GROUPS.items()}
        rows = (
            [
                name,
                *format_comparison_row(
                    rate, mode, ours[rate].select_clips(mask), baseline[mode].select_clips(mask)
                ),
            ]
            for name, mask in group_masks.items()
            for rate, mode in half_rate_targets
            if any(mask)
        )
        print_comparison_table("Groups", rows, "group")
    if "whisper" in sections:
        print_comparison_table(f"Word error by {WHISPER}", rescore_targets(WHISPER))
    if "classic" in sections:
        codebooks = (
            (size, vqspeech.train(options.speech / "train", config="classic", size=size))
            for size in CLASSIC_SIZES
        )
        rows = (
            score_clips(
                clips, CodebookSetting("classic", None, classic_codebook), model
            ).format_row(str(size))
            for size, classic_codebook in codebooks
        )
        print_table("Classic codebooks", ["codewords", "actual bit/s", *METRIC_TITLES], rows)


if __name__ == "__main__":
    main()
