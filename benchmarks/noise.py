"""Speech in real noise, with our denoiser and with RNNoise, scored against the clean speech.

    python benchmarks/noise.py SPEECH NOISE

SPEECH/wideband holds the clips. NOISE holds noise that no training has used, with a directory for
each recording. Each clip is mixed with the next recording in turn.
"""

import argparse
from itertools import groupby
from pathlib import Path

import joblib
import numpy as np
from quality import METRIC_TITLES, METRICS
from scoring import (
    SAMPLE_RATE,
    WAV2VEC2,
    WHISPER,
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
from vqspeech.audio import find_audio, read_audio, resample
from vqspeech.evaluation.baselines import CODEC2_MODES
from vqspeech.evaluation.settings import Codec2Setting

BITRATE, SNRS_DB, PEAK_AMPLITUDE = 600, (0, 5, 15), 0.5
RNNOISE_RATE, RNNOISE_FRAME_SAMPLES = 48000, 480
RNNOISE_DELAY_SAMPLES = 2 * RNNOISE_FRAME_SAMPLES
DENOISED = f"vqspeech {BITRATE}"
NOISE_KEPT = f"{DENOISED}, noise kept"
RNNOISE_VQSPEECH = f"RNNoise, then {DENOISED}"
RNNOISE_CODEC2 = "RNNoise, then Codec 2 3200"


@disk_cache
def apply_rnnoise(samples: Float32, sample_rate: int) -> Float32:
    from pyrnnoise import rnnoise

    upsampled = resample(samples, sample_rate, RNNOISE_RATE)
    padding = RNNOISE_DELAY_SAMPLES + -len(upsampled) % RNNOISE_FRAME_SAMPLES
    pcm = (np.pad(upsampled, (0, padding)) * 2**15).astype(np.int16)
    state = rnnoise.create()
    frames = pcm.reshape(-1, RNNOISE_FRAME_SAMPLES)
    output = np.concatenate([rnnoise.process_mono_frame(state, frame)[0] for frame in frames])
    rnnoise.destroy(state)
    aligned = output[RNNOISE_DELAY_SAMPLES:][: len(upsampled)].astype(np.float32) / 2**15
    return resample(aligned, RNNOISE_RATE, sample_rate)


def create_mixture(
    clip: Clip, noise_paths: list[Path], snr_db: float, sample_rate: int
) -> tuple[Float32, Float32]:
    """Return the clean speech, and its sum with the concatenated and looped `noise_paths`."""
    clean = read_audio(clip["path"], sample_rate)[0]
    noise = np.concatenate([read_audio(path, sample_rate)[0] for path in noise_paths])
    start = np.random.default_rng(len(clean) * SAMPLE_RATE // sample_rate).random() * len(noise)
    noise = noise.take(np.arange(len(clean)) + int(start), mode="wrap")
    noisy = clean + noise * np.float32(clean.std() / noise.std() * 10 ** (-snr_db / 20))
    gain = PEAK_AMPLITUDE / np.abs(noisy).max()
    return clean * gain, noisy * gain


def run_chain(chain: str, noisy: Float32, sample_rate: int, codebook: str) -> Float32:
    """Return the output of the denoiser and codec that `chain` names, at SAMPLE_RATE."""
    uses_rnnoise = chain in (RNNOISE_VQSPEECH, RNNOISE_CODEC2)
    samples = apply_rnnoise(noisy, sample_rate) if uses_rnnoise else noisy
    if chain == RNNOISE_CODEC2:
        narrowband = resample(samples, sample_rate, SAMPLE_RATE)
        return Codec2Setting(CODEC2_MODES["3200"]).round_trip(narrowband).samples
    options = {"bitrate": BITRATE, "denoise": chain == DENOISED, "codebook": codebook}
    data = vqspeech.encode(samples, sample_rate, threads=1, **options)
    return vqspeech.decode(data, sample_rate=SAMPLE_RATE, threads=1)[0]


def score_clip(
    clip: Clip,
    noise: list[Path],
    snr_db: float,
    chain: str,
    sample_rate: int,
    codebook: str,
    asr_model: str | None,
) -> dict:
    clean, noisy = create_mixture(clip, noise, snr_db, sample_rate)
    clean = resample(clean, sample_rate, SAMPLE_RATE)
    decoded = np.resize(run_chain(chain, noisy, sample_rate, codebook), len(clean))
    error_count = word_count = 0
    if asr_model and clip["source"] == "librispeech":
        error_count, word_count = measure_word_errors(decoded, clip["transcript"], asr_model)
    sums = {key: (value, 1) for key, value in compute_pesq_and_estoi(clean, decoded).items()}
    return sums | {"words": (100 * error_count, word_count)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("speech", type=Path)
    parser.add_argument("noise", type=Path)
    parser.add_argument("--rate", type=int, choices=(8000, 16000), default=SAMPLE_RATE)
    parser.add_argument("--codebook", default="default", help="the name of a bundled codebook")
    parser.add_argument("--snrs", type=float, nargs="*", default=SNRS_DB, metavar="DB")
    parser.add_argument("--clips", type=int, help="score only this many, evenly spread")
    parser.add_argument("--no-words", dest="words", action="store_false")
    parser.add_argument("--asr-model", choices=(WAV2VEC2, WHISPER), default=WAV2VEC2)
    options = parser.parse_args()
    clips = read_clips(options.speech / "wideband", options.clips)
    paths = find_audio(options.noise).files
    noises = [list(group) for _, group in groupby(paths, lambda path: Path(path).parent)]

    def measure_row(snr_db: float, chain: str) -> list[str]:
        count_words = options.words and chain != NOISE_KEPT and snr_db < np.inf
        asr_model = options.asr_model if count_words else None
        settings = snr_db, chain, options.rate, options.codebook, asr_model
        calls = [
            joblib.delayed(score_clip)(clip, noises[index % len(noises)], *settings)
            for index, clip in enumerate(clips)
        ]
        scores = Scores.from_rows(run_in_processes(calls, chain), METRICS)
        label = f"{snr_db:g}" if snr_db < np.inf else "clean"
        return [label, chain, *map(scores.format_metric, METRICS)]

    chains = DENOISED, NOISE_KEPT, RNNOISE_VQSPEECH, RNNOISE_CODEC2
    cases = [(snr_db, chain) for snr_db in options.snrs for chain in chains]
    cases += [(np.inf, DENOISED), (np.inf, NOISE_KEPT)]
    title = f"{len(clips)} clips at {options.rate} Hz, in {len(noises)} recordings of noise"
    headers = ["SNR in dB", "chain", *METRIC_TITLES]
    print_table(title, headers, (measure_row(*case) for case in cases))


if __name__ == "__main__":
    main()
