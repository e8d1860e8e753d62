"""Compute the scores of familiar channels, which reports show as reference scores.

    python benchmarks/landmarks.py SPEECH

The script scores one LibriSpeech clip of each speaker in SPEECH/wideband, and rewrites the TOML
file of reference scores in vqspeech/evaluation/.
"""

import argparse
import io
from pathlib import Path

import soundfile
from scipy import signal
from scoring import ROOT, SAMPLE_RATE, read_clips

from vqspeech.arrays import Float32
from vqspeech.audio.recordings import Recording
from vqspeech.evaluation import baselines
from vqspeech.evaluation.metrics import METRICS, WIDEBAND_RATE, Row, compute_mean_score
from vqspeech.evaluation.scorer import RecordingScorer

CHANNELS = {
    "call": {"name": "an internet call", "codec": "Opus", "bitrate": 12000},
    "phone": {"name": "a telephone line", "codec": "G.711", "bitrate": 64000},
    "radio": {"name": "digital radio", "codec": "Codec 2", "bitrate": 1200},
}


def simulate_telephone(samples: Float32) -> Float32:
    band = signal.butter(4, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos")
    gain, file = baselines.compute_codec2_gain(samples), io.BytesIO()
    soundfile.write(file, gain * signal.sosfilt(band, samples), SAMPLE_RATE, "ULAW", format="WAV")
    file.seek(0)
    return soundfile.read(file, dtype="float32")[0] / gain


def score_clip(clip: dict[str, str]) -> dict[tuple[int, str], Row]:
    """Return the scores of `clip` by (sample rate, channel).

    The internet call is coded at each scoring rate. The other channels are always narrowband.
    """
    scorer = RecordingScorer(
        Recording(clip["path"], Path(clip["path"]), clip["transcript"]), METRICS
    )
    rows, narrowband_samples = {}, scorer.read_samples(SAMPLE_RATE)
    for rate in (SAMPLE_RATE, WIDEBAND_RATE):
        call, _ = baselines.round_trip_opus(
            scorer.read_samples(rate), rate, CHANNELS["call"]["bitrate"]
        )
        rows[rate, "call"] = scorer.score(call, rate, rate)
    radio = baselines.round_trip_codec2(narrowband_samples, baselines.CODEC2_MODES["1200"])
    for key, degraded in (("phone", simulate_telephone(narrowband_samples)), ("radio", radio)):
        row = rows[SAMPLE_RATE, key] = scorer.score(degraded, SAMPLE_RATE, SAMPLE_RATE)
        rows[WIDEBAND_RATE, key] = scorer.rescore(row, degraded, SAMPLE_RATE, WIDEBAND_RATE)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    clips = read_clips(parser.parse_args().speech / "wideband", None)
    clips_by_speaker = {
        clip["speaker"]: clip for clip in reversed(clips) if clip["source"] == "librispeech"
    }
    scores = list(map(score_clip, clips_by_speaker.values()))
    lines = [f"# Written by benchmarks/landmarks.py, from {len(scores)} clips."]
    for rate, channel in sorted(scores[0]):
        rows = [each[rate, channel] for each in scores]
        means = {
            key: round(compute_mean_score(rows, key), each.decimals)
            for key, each in METRICS.items()
        }
        lines += ["", f"[{rate}.{channel}]"]
        lines += (f"{key} = {value!r}" for key, value in (CHANNELS[channel] | means).items())
    (ROOT / "vqspeech" / "evaluation" / "landmarks.toml").write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main()
