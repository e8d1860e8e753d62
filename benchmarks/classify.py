"""Measure the speaker identification accuracy of `classify` by leave-one-out cross-validation.

    python benchmarks/classify.py SPEECH

SPEECH has the layout described in quality.py, and its manifest also has a `speaker` column.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from scoring import SAMPLE_RATE, print_table, read_clips

import vqspeech
from vqspeech.arrays import Float32

MIN_TRAINING_SECONDS = 8
TRANSFORMS: dict[str, Callable[[Float32], Float32]] = {
    "as recorded": lambda samples: samples,
    "30 dB quieter, with 5 s of silence at each end": lambda x: np.pad(x / 31.6, 5 * SAMPLE_RATE),
}


def train_codebook(paths: list[str], config: str, seconds: int | None) -> vqspeech.Codebook:
    if seconds is None:
        return vqspeech.train(paths, config=config)
    samples = np.concatenate([vqspeech.read_audio(path, SAMPLE_RATE)[0] for path in paths])
    with TemporaryDirectory() as directory:
        soundfile.write(
            Path(directory) / "start.wav", samples[: seconds * SAMPLE_RATE], SAMPLE_RATE
        )
        return vqspeech.train(directory, config=config)


def generate_rows(
    speakers: dict[str, list[str]], config: str, seconds: int | None
) -> Iterator[list[str]]:
    codebooks = {
        speaker: train_codebook(paths, config, seconds) for speaker, paths in speakers.items()
    }
    results: dict[str, list[bool]] = defaultdict(list)
    for speaker, paths in speakers.items():
        for path in paths:
            held_out_codebook = train_codebook(
                [other for other in paths if other != path], config, seconds
            )
            samples = vqspeech.read_audio(path, SAMPLE_RATE)[0]
            for name, transform in TRANSFORMS.items():
                row = vqspeech.classify_samples(
                    transform(samples), SAMPLE_RATE, codebooks | {speaker: held_out_codebook}
                )
                results[name].append(row["label"] == speaker)
    for name, is_correct in results.items():
        training_data = f"their first {seconds} s" if seconds else "the speaker's other clips"
        yield [
            training_data,
            name,
            f"{sum(is_correct)} of {len(is_correct)}, {np.mean(is_correct):.1%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("--split", default="dev", help="the subdirectory of SPEECH to score")
    parser.add_argument("--source", default="librispeech", help="the corpus to take speakers from")
    parser.add_argument("--config", default="speaker")
    options = parser.parse_args()
    speakers = defaultdict(list)
    for clip in read_clips(options.speech / options.split, None):
        if clip["source"] == options.source:
            speakers[clip["speaker"]].append(clip["path"])
    print_table(
        f"Identifying one of {len(speakers)} speakers",
        ["trained on", "the clip", "accuracy"],
        (
            row
            for seconds in (None, MIN_TRAINING_SECONDS)
            for row in generate_rows(speakers, options.config, seconds)
        ),
    )


if __name__ == "__main__":
    main()
