"""Codebook diagnostics: per-stage usage statistics, and faults with respect to a corpus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import entropy

from vqspeech.analysis.frontend import analyse_recording, analyse_segment
from vqspeech.arrays import Array, Float32, Float64
from vqspeech.audio.recordings import Recording
from vqspeech.codebook import Codebook
from vqspeech.evaluation.metrics import DECIMALS, Row
from vqspeech.evaluation.settings import CodebookSetting, SegmentIndices

# The values of a report's `verdict` key.
_FINE = "fine"
_TOO_SMALL = "too small"
_UNDERTRAINED = "too little training speech"
_MISMATCHED = "a poor match"

# The later stages of a variable-rate codebook compensate for a smaller first stage.
_MIN_FIXED_RATE_SIZE, _MIN_VARIABLE_RATE_SIZE = 64, 32
# Unseen speakers raise a good codebook's distortion by up to 20%, and sampling error by 20% more.
_MAX_DISTORTION_RATIO = 1.4
# Training selects at most this `refiner_width` when it has under five minutes of speech.
_SMALL_CORPUS_ENHANCER_WIDTH = 64
# In bit/s of active speech. At this rate, distortion is close to the mean over training's rates.
_PROBE_BITRATE = 800


@dataclass(frozen=True)
class CodebookUsage:
    """Usage statistics that add over recordings, so memory use is independent of corpus size.

    `codeword_counts` has a histogram per stage. `distortion_sums` has the total distortion before
    the first stage, and then after each stage.
    """

    block_count: int
    codeword_counts: tuple[Array, ...]
    active_frame_count: int
    distortion_sums: Float64

    def __add__(self, other: "CodebookUsage") -> "CodebookUsage":
        return CodebookUsage(
            self.block_count + other.block_count,
            tuple(map(np.add, self.codeword_counts, other.codeword_counts)),
            self.active_frame_count + other.active_frame_count,
            self.distortion_sums + other.distortion_sums,
        )


def measure_codebook_usage(
    samples: Float32, segments: Sequence[SegmentIndices], codebook: Codebook
) -> CodebookUsage:
    """Return the usage for `samples`, at the codebook's sample rate, encoded as `segments`."""
    first, *others = (_measure_segment_usage(samples, segment, codebook) for segment in segments)
    return sum(others, first)


def _measure_segment_usage(
    samples: Float32, segment: SegmentIndices, codebook: Codebook
) -> CodebookUsage:
    start, length, indices = segment
    counts = tuple(
        np.bincount(column[column >= 0], minlength=size)
        for column, size in zip(indices.T, codebook.stage_sizes, strict=True)
    )
    quantizer = codebook.quantizer
    options = quantizer.analysis_options | {"stft_spectra": False}
    features = analyse_segment(samples, start, length, codebook.config, **options)
    distortions = quantizer.compute_stage_distortions(features, indices)
    return CodebookUsage(len(indices), counts, int(features.active.sum()), distortions)


def summarize_codebook_usage(setting: CodebookSetting, usage: CodebookUsage) -> Row:
    """Return the fields of a `health` row that identify the codebook and describe its stages."""
    frame_count = max(usage.active_frame_count, 1)
    distortions = (usage.distortion_sums / frame_count).round(DECIMALS).tolist()
    stages = [
        {
            "stage": stage,
            "words": len(counts),
            "blocks": int(counts.sum()),
            "blocks_percent": round(100 * int(counts.sum()) / usage.block_count, DECIMALS),
            "dead_words": int(np.count_nonzero(counts == 0)),
            # The expected count under uniform usage: a small corpus leaves most codewords unused.
            "dead_words_if_even": round(len(counts) * (1 - 1 / len(counts)) ** int(counts.sum())),
            "entropy_bits": round(float(entropy(counts, base=2)), DECIMALS) if counts.any() else 0,
            "distortion": distortions[stage],
            "distortion_removed": round(distortions[stage - 1] - distortions[stage], DECIMALS),
            "counts": counts.tolist(),
        }
        for stage, counts in enumerate(usage.codeword_counts, 1)
    ]
    return {
        "codebook": setting.name,
        "identity": setting.codebook.identity.hex(),
        "bitrate": setting.bitrate,
        "prior_distortion": distortions[0],
        "stages": stages,
    }


def diagnose_codebook(codebook: Codebook, excerpts: Sequence[Recording]) -> Row:
    """Return the `faults` of `codebook` on `excerpts`, with a `verdict` and a `reason`.

    `verdict` is the first fault, or "fine". `reason` explains every fault.
    """
    config, size = codebook.config, len(codebook)
    last_point = next((point for point in reversed(codebook.history) if point.held_out), None)
    held_out = last_point.held_out if last_point else None
    faults = {}
    min_size = _MIN_FIXED_RATE_SIZE if config.fixed_rate else _MIN_VARIABLE_RATE_SIZE
    if size < min_size:
        faults[_TOO_SMALL] = (
            f"Its {size} codewords are too few to distinguish the sounds of speech: "
            f"train with a size of {min_size} or more."
        )
    if config.fixed_rate:
        if last_point and held_out and held_out > _MAX_DISTORTION_RATIO * last_point.distortion:
            faults[_UNDERTRAINED] = (
                f"It is overfitted: held-out speech has {held_out / last_point.distortion:.1f} "
                "times the distortion of its training speech. "
                "Train on more speech, or with a smaller size."
            )
    elif config.refiner_width <= _SMALL_CORPUS_ENHANCER_WIDTH:
        faults[_UNDERTRAINED] = (
            f"Its refiner_width is {config.refiner_width}, which training selects for under five "
            "minutes of speech. Train on more speech, or adapt the default codebook instead."
        )
    distortion = _measure_mean_distortion(codebook, excerpts)
    ratio = distortion / held_out if distortion and held_out else None
    if ratio is None:
        cause = "these files have too little speech" if held_out else "training held out no speech"
        match_text = f"Its match to this speech is unknown, because {cause}."
    else:
        match_text = (
            f"This speech has {ratio:.1f} times the distortion of the speech held out in training."
        )
        if ratio > _MAX_DISTORTION_RATIO:
            faults[_MISMATCHED] = f"{match_text} Train or adapt a codebook on speech like this."
    return {
        "verdict": next(iter(faults), _FINE),
        "faults": list(faults),
        "reason": " ".join(faults.values())
        or f"It has {size} codewords, and no fault was found. {match_text}",
        "distortion_ratio": ratio and round(ratio, DECIMALS),
    }


def _measure_mean_distortion(codebook: Codebook, excerpts: Sequence[Recording]) -> float | None:
    """Return the distortion per active frame of `excerpts`, or None if no frame is active."""
    config, quantizer = codebook.config, codebook.quantizer
    options = quantizer.analysis_options | {"stft_spectra": False}
    total_distortion, frame_count = 0.0, 0
    for excerpt in excerpts:
        features = analyse_recording(excerpt.read(config.sample_rate), config, threads=1, **options)
        for segment in features.split_segments():
            if segment.active.any():
                bitrate = _PROBE_BITRATE * segment.active.mean()
                indices = quantizer.quantize_envelope(segment, bitrate)
                total_distortion += float(quantizer.compute_stage_distortions(segment, indices)[-1])
                frame_count += int(segment.active.sum())
    return total_distortion / frame_count if frame_count else None
