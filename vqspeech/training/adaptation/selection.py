"""The end of adaptation: which changes are kept, and their rounding to a small file."""

from dataclasses import replace

import numpy as np

from vqspeech.codebook import Codebook
from vqspeech.training.adaptation.postfilter import adapt_postfilter
from vqspeech.training.adaptation.scoring import (
    BASE_BITRATE,
    ENHANCEMENT_BITRATE,
    Scores,
    score_codebook,
)
from vqspeech.training.adaptation.speech import Speech
from vqspeech.training.sampling import TaskRunner

# The size of the file, and the part of it that is reserved for the last rows of its history.
_MAX_FILE_BYTES, _HISTORY_BYTES = 500_000, 4000
# For any speaker, the post-filter's fit lowers the log distortion by up to about 0.035, but only by
# undoing some of its perceptual training, at a cost in naturalness. It must gain more than that.
_MIN_POSTFILTER_GAIN = 0.05
# A mean gain or loss is significant beyond this many standard errors.
_MIN_STANDARD_ERRORS = 2.0


def select_parts(
    codebook: Codebook, start: Codebook, speech: Speech, runner: TaskRunner
) -> Codebook:
    """Return `codebook` with only the optional changes from `start` that held-out speech supports.

    The other tables are fitted to each other, so they are kept or discarded together.
    """
    enhancer_runner, fitter, postfilter_runner, layer_runner = runner.split_progress(1, 2, 1, 1)
    previous = replace(codebook, parameter_enhancer=start.parameter_enhancer)
    if _measure_gain(previous, codebook, speech, BASE_BITRATE, enhancer_runner) <= 0:
        codebook = previous
    if codebook.postfilter_network:
        candidate = adapt_postfilter(codebook, speech.training, fitter)
        gain = _measure_gain(codebook, candidate, speech, BASE_BITRATE, postfilter_runner)
        codebook = candidate if gain > _MIN_POSTFILTER_GAIN else codebook
    quantizer = codebook.get_variable_rate_quantizer()
    if quantizer.enhancement and (initial := start.get_variable_rate_quantizer().enhancement):
        layer = replace(quantizer.enhancement, streams=initial.streams)
        previous = codebook.replace_quantizer(replace(quantizer, enhancement=layer))
        previous = replace(previous, waveform_model=codebook.waveform_model)
        if _measure_gain(previous, codebook, speech, ENHANCEMENT_BITRATE, layer_runner) <= 0:
            codebook = previous
    return codebook


def _measure_gain(
    before: Codebook, after: Codebook, speech: Speech, bitrate: int, runner: TaskRunner
) -> float:
    """Return the decrease of the mean log distortion at `bitrate` from `before` to `after`."""
    means = [
        score_codebook(codebook, speech.held_out, [bitrate], "selecting", part)[bitrate].mean()
        for codebook, part in zip((before, after), runner.split_progress(1, 1), strict=True)
    ]
    return float(means[0] - means[1])


def round_to_delta(codebook: Codebook, start: Codebook) -> Codebook:
    """Return `codebook` as a small difference from the bundled base of `start`, if it has one."""
    if start.base_name is None or len(codebook.to_bytes()) <= _MAX_FILE_BYTES:
        return codebook
    max_bytes = _MAX_FILE_BYTES - _HISTORY_BYTES
    return Codebook.from_bytes(codebook.to_delta(start.base_name, max_bytes=max_bytes))


def is_improvement(scores: Scores, start_scores: Scores) -> bool:
    """Return whether `scores` have a significant gain at `BASE_BITRATE`, and no such loss."""
    for bitrate, values in scores.items():
        gains = start_scores[bitrate] - values
        margin = _MIN_STANDARD_ERRORS * gains.std(ddof=1) / np.sqrt(len(gains))
        if gains.mean() <= (margin if bitrate == BASE_BITRATE else -margin):
            return False
    return True
