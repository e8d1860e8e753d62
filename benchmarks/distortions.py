"""Train the `classic` config with each distortion measure, and evaluate it with all of them.

    python benchmarks/distortions.py SPEECH

SPEECH has the layout described in quality.py.
"""

import argparse
from pathlib import Path

import numpy as np
from scoring import (
    SAMPLE_RATE,
    compute_pesq_and_estoi,
    format_paired_difference,
    print_table,
    read_clips,
)
from timing import read_recordings

import vqspeech
from vqspeech import mce
from vqspeech.arrays import Float32, Float64
from vqspeech.mce.distortion_names import DISTORTION_NAMES
from vqspeech.mce.lpc import reflections_to_autocorrelations


def compute_spectral_distortions(first: Float64, second: Float64) -> Float64:
    """Return the RMS difference in dB between the all-pole spectra of each pair of frames."""
    filters = (mce.reflections_to_lpc(mce.levinson(r)[0]) for r in (first, second))
    ratios = np.abs(np.divide(*(np.fft.rfft(lpc, 256) for lpc in filters)))
    return np.sqrt(np.mean((20 * np.log10(ratios)) ** 2, axis=1))


def score_clip(codebook: vqspeech.Codebook, samples: Float32) -> list[float]:
    """Return the mean of each distortion over the active frames, followed by PESQ and ESTOI."""
    features = vqspeech.features(samples, SAMPLE_RATE, config="classic")
    codewords = reflections_to_autocorrelations(*codebook.codewords())[:, 0]
    frames = features.normalized_autocorrelations[features.active]
    quantized = codewords[codebook.quantize(features)[features.active, 0]]
    decoded, _ = vqspeech.decode(
        vqspeech.encode(samples, SAMPLE_RATE, codebook=codebook), codebook=codebook
    )
    return [
        *(mce.distortion(frames, quantized, name).mean() for name in DISTORTION_NAMES),
        compute_spectral_distortions(frames, quantized).mean(),
        *compute_pesq_and_estoi(samples, decoded).values(),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--minutes", type=float, default=60, help="duration of training speech")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0, help="random seed for training")
    parser.add_argument("--clips", type=int, help="number of clips to score")
    options = parser.parse_args()
    files = [Path(clip["path"]) for clip in read_clips(options.speech / "train", None)]
    np.random.default_rng(0).shuffle(files)
    speech = list(read_recordings(files, 60 * options.minutes))
    clips = read_clips(options.speech / "dev", options.clips)
    test_signals = [vqspeech.read_audio(clip["path"], SAMPLE_RATE)[0] for clip in clips]
    results = {}
    for name in DISTORTION_NAMES:
        codebook = vqspeech.train(
            speech,
            SAMPLE_RATE,
            config="classic",
            size=options.size,
            distortion=name,
            seed=options.seed,
        )
        results[name] = np.array([score_clip(codebook, samples) for samples in test_signals])
    baseline, ones = results[DISTORTION_NAMES[0]], np.ones(len(clips))
    print_table(
        f"{options.size} codewords, on {len(clips)} clips",
        ["chosen by", *DISTORTION_NAMES, "dB", "PESQ", "ESTOI", "PESQ change", "ESTOI change"],
        (
            [
                name,
                *(f"{mean:.3f}" for mean in rows.mean(axis=0)),
                *(
                    format_paired_difference(change, ones, 3) if change.any() else ""
                    for change in (rows - baseline).T[-2:]
                ),
            ]
            for name, rows in results.items()
        ),
    )


if __name__ == "__main__":
    main()
