"""The level change of foreground sounds between two sentences, through the whole codec.

    python benchmarks/foreground.py SOUNDS

SOUNDS has a directory of recordings for each kind of sound. Each is set to the level of the
speech, and noise is added 20 dB under that.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy import signal
from scoring import print_table

import vqspeech
from vqspeech.arrays import Array, Float32
from vqspeech.audio import find_audio, read_audio

SAMPLE_RATE, FRAME_SAMPLES, BITRATE, NOISE_GAIN = 16000, 640, 1200, 0.1
SPEECH_PATH = Path(__file__).parents[1] / "corpora" / "sample" / "reader" / "0870.wav"
MAX_LEVEL_LOSS_DB, MAX_LOST_FRACTION = 6, 0.1
# Relative to the loudest frame: the power of an active frame, and of a loud one.
ACTIVE_RATIO, LOUD_RATIO = 1e-3, 0.1
# A loud frame is lost if its power falls to this fraction.
LOST_RATIO = 0.1


def compute_frame_powers(samples: Array) -> Array:
    frames = samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES].reshape(-1, FRAME_SAMPLES)
    return frames.var(axis=1, dtype=float)


def measure_loss(sound: Float32, speech: Float32, *, denoise: bool) -> tuple[float, float]:
    """Return the level change of `sound` in dB, and the fraction of its loud frames lost."""
    powers = compute_frame_powers(sound)
    gain = speech.std() / powers[powers > ACTIVE_RATIO * powers.max()].mean() ** 0.5
    mixture = np.concatenate([speech, gain * sound, speech])
    noise = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).standard_normal(len(mixture)))
    mixture += NOISE_GAIN * speech.std() * noise / noise.std()
    data = vqspeech.encode(mixture, SAMPLE_RATE, bitrate=BITRATE, denoise=denoise)
    before, after = (
        compute_frame_powers(each[len(speech) :][: len(sound)])
        for each in (mixture, vqspeech.decode(data)[0])
    )
    is_loud = before > LOUD_RATIO * before.max()
    lost_fraction = np.mean(after[is_loud] < LOST_RATIO * before[is_loud])
    return 10 * np.log10(after.sum() / before.sum()), lost_fraction


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sounds", type=Path)
    parser.add_argument("--keep-noise", dest="denoise", action="store_false")
    options = parser.parse_args()
    speech = read_audio(SPEECH_PATH, SAMPLE_RATE)[0][: 3 * SAMPLE_RATE]

    def measure_row(directory: Path) -> list[object]:
        sounds = (read_audio(path, SAMPLE_RATE)[0] for path in find_audio(directory).files)
        results = [measure_loss(sound, speech, denoise=options.denoise) for sound in sounds]
        changes_db, lost_fractions = np.transpose(results)
        return [
            directory.name,
            len(results),
            np.sum(changes_db > -MAX_LEVEL_LOSS_DB),
            np.sum(lost_fractions < MAX_LOST_FRACTION),
            f"{np.median(changes_db):.1f}",
            f"{changes_db.min():.1f}",
        ]

    headers = ["sound", "recordings", "within 6 dB", "under 10% lost", "median dB", "worst dB"]
    print_table("Foreground sounds", headers, map(measure_row, sorted(options.sounds.iterdir())))


if __name__ == "__main__":
    main()
