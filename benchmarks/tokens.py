"""Measure the stability and quality of tokens beside Mimi's, and print Markdown tables.

    python benchmarks/tokens.py SPEECH

SPEECH/wideband is as for wideband.py. Scores and Mimi's codes are cached in the same way.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import joblib
import numpy as np
from judges import WIDEBAND_RATE
from scoring import Clip, Scores, disk_cache, print_table, read_clips, run_in_processes
from wideband import METRICS, MIMI, Setting, score_decoded, score_mixture

import vqspeech
from vqspeech import Codebook
from vqspeech.arrays import Array, Float32
from vqspeech.audio import resample

SECTIONS = ("stability", "quality")
# Mimi's bit rate at each number of tokens a second.
MIMI_BITRATES = {50: 550, 100: 1100, 200: 2200}
PCM_STEP = 2.0**-15
# A whole number of frames for both codecs.
CUT_SECONDS = 0.8

Tokenizer = Callable[[Float32], Array]


def add_dither(samples: Float32) -> Array:
    return samples + np.random.default_rng(0).uniform(-0.5, 0.5, len(samples)) * PCM_STEP


def attenuate(samples: Float32) -> Array:
    return samples * 10 ** (-1 / 20)


def add_noise(samples: Float32) -> Array:
    return samples + np.random.default_rng(0).standard_normal(len(samples)) * samples.std() / 100


PERTURBATIONS: dict[str, Callable[[Float32], Array]] = {
    "dither of ±½ bit": add_dither,
    "−1 dB": attenuate,
    "−1 dB, rounded to 16 bits": lambda x: np.round(attenuate(x) / PCM_STEP) * PCM_STEP,
    "white noise at 40 dB SNR": add_noise,
    f"first {CUT_SECONDS} s removed": lambda x: x[round(CUT_SECONDS * WIDEBAND_RATE) :],
}


def tokenize_codes(samples: Float32, codebook: str, depth: int | None = None) -> Array:
    batch = vqspeech.tokenize_batch([samples], WIDEBAND_RATE, codebook=codebook, depth=depth)
    return batch.codes[0]


def tokenize_predictive(samples: Float32) -> Array:
    tokens = vqspeech.tokenize(samples, WIDEBAND_RATE, codebook="wideband-1", depth=(3, 1))
    return np.vstack([tokens.envelope.T, tokens.pitch.T])


@disk_cache
def tokenize_mimi(samples: Float32) -> Array:
    # Importing torch is slow, and a cached result does not need it.
    import mimi

    return mimi.encode(samples, MIMI_BITRATES[100])[0]


def measure_stability(tokenize: Tokenizer, clips: Sequence[Clip]) -> list[str]:
    """Return the percentages of first-stage tokens and of all tokens that each change preserves."""
    matches: dict[str, list[Array]] = {name: [] for name in PERTURBATIONS}
    for clip in clips:
        samples = vqspeech.read_audio(clip["path"], WIDEBAND_RATE)[0]
        expected = tokenize(samples)
        for name, perturb in PERTURBATIONS.items():
            codes = tokenize(perturb(samples).astype(np.float32))
            matches[name].append(codes == expected[:, -codes.shape[1] :])
    totals = (np.hstack(arrays) for arrays in matches.values())
    return [f"{100 * total[0].mean():.1f} / {100 * total.mean():.1f}" for total in totals]


def print_stability(clips: Sequence[Clip], mimi_clips: Sequence[Clip], codebook: str) -> None:
    ours = partial(tokenize_codes, codebook=codebook, depth=get_depth(codebook, 100))
    rows = [(codebook, ours, clips), ("wideband-1", tokenize_predictive, clips)]
    if 0 < len(mimi_clips) < len(clips):
        rows.append((codebook, ours, mimi_clips))
    if mimi_clips:
        rows.append((MIMI, tokenize_mimi, mimi_clips))
    print_table(
        "Unchanged tokens at 100 a second, in percent: of the first stage / of all stages",
        ["", "clips", *PERTURBATIONS],
        ([name, len(subset), *measure_stability(each, subset)] for name, each, subset in rows),
    )


def get_depth(codebook: str, token_rate: int) -> int:
    return round(token_rate * Codebook.load(codebook).config.block_seconds)


def score_codes(clip: Clip, codebook: str, token_rate: int, metrics: Sequence[str]) -> dict:
    """Score `clip` after decoding its codes alone, so with no side information."""
    source, loaded = vqspeech.read_audio(clip["path"], WIDEBAND_RATE)[0], Codebook.load(codebook)
    codes = tokenize_codes(source, codebook, get_depth(codebook, token_rate))
    decoded, rate = vqspeech.detokenize_batch(codes[None], codebook=loaded, threads=1)
    decoded = np.resize(resample(decoded[0], rate, WIDEBAND_RATE), len(source))
    return score_decoded(clip, source, decoded, codes.size * np.log2(len(loaded)), metrics)


def print_quality(
    clips: Sequence[Clip],
    mimi_clips: Sequence[Clip],
    codebook: str,
    token_rates: Sequence[int],
    metrics: Sequence[str],
) -> None:
    formats = {metric: METRICS[metric] for metric in metrics}
    titles = [title for title, _ in formats.values()]

    def score_ours(subset: Sequence[Clip], rate: int) -> Scores:
        calls = [joblib.delayed(score_codes)(clip, codebook, rate, metrics) for clip in subset]
        return Scores.from_rows(run_in_processes(calls, f"{codebook} {rate}"), formats)

    print_table(
        f"{len(clips)} clips",
        ["tokens a second", "bit/s", *titles],
        (score_ours(clips, rate).format_row(f"{codebook}, {rate}") for rate in token_rates),
    )
    if not mimi_clips:
        return
    rows = []
    for rate in sorted(MIMI_BITRATES.keys() & set(token_rates)):
        ours, setting = score_ours(mimi_clips, rate), Setting(MIMI, MIMI_BITRATES[rate])
        calls = [joblib.delayed(score_mixture)([clip], setting, metrics) for clip in mimi_clips]
        baseline = Scores.from_rows(run_in_processes(calls, str(setting)), formats)
        rows.append([rate, *(ours.format_comparison(baseline, metric) for metric in metrics)])
    print_table(
        f"{len(mimi_clips)} clips: ours / Mimi's, and the difference with its 95% interval",
        ["tokens a second", *titles],
        rows,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--codebook", default="tokens-1")
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--rates", type=int, nargs="+", default=[100, 200], metavar="TOKENS/S")
    parser.add_argument("--clips", type=int, help="number of evenly spaced clips")
    parser.add_argument(
        "--mimi-clips", type=int, help="the same for Mimi, which is slow; 0 skips it"
    )
    parser.add_argument("--metrics", nargs="+", choices=METRICS, default=list(METRICS))
    options = parser.parse_args()

    clips = mimi_clips = read_clips(options.speech / "wideband", options.clips)
    if options.mimi_clips is not None:
        count = min(options.mimi_clips, len(clips))
        mimi_clips = [clips[index * len(clips) // count] for index in range(count)]
    if "stability" in options.sections:
        print_stability(clips, mimi_clips, options.codebook)
    if "quality" in options.sections:
        print_quality(clips, mimi_clips, options.codebook, options.rates, options.metrics)


if __name__ == "__main__":
    main()
