"""Each synthesis stage against its stored output.

A stage's input is the stored output of the stage before it, so rounding errors do not accumulate,
and a failure identifies one stage. After an intended change to synthesis, run this file as a
script to regenerate the outputs.
"""

from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import vqspeech
from vqspeech.dsp.parameters import DecodedParameters, VoicingMode
from vqspeech.synthesis.enhancer import allocate_frames, enhance_parameters
from vqspeech.synthesis.excitation import PhaseAccumulator, accumulate_phase
from vqspeech.synthesis.postfilter import (
    apply_postfilter,
    create_postfilter_state,
)
from vqspeech.synthesis.vocoder import create_vocoder_state, reset_vocoder, vocode_frames

REFERENCE_PATH = Path(__file__).with_name("reference_outputs.npz")
CODEBOOK_NAME = "wideband-1"
# Not zero, so that the indexing of the noise and the phase jitter is covered.
START_SAMPLE = 20_080
HOP = 160
FRAME_FIELDS = (
    *("log_spectra", "log_pitch", "levels", "low_cuts"),
    *("band_voicing", "stage_counts", "stft_spectra"),
)

# Processors differ in summation order and in fused multiply-add. The post-filter network rounds
# its inputs to int16, which amplifies those differences.
ENHANCER_TOLERANCE, VOCODER_TOLERANCE, POSTFILTER_TOLERANCE = 1e-4, 1e-4, 3e-3


@pytest.fixture(scope="module")
def codebook():
    return vqspeech.Codebook.load(CODEBOOK_NAME)


@pytest.fixture(scope="module")
def reference():
    return load_reference()


def load_reference():
    with np.load(REFERENCE_PATH) as archive:
        return dict(archive)


def load_frames(reference, codebook):
    block_count = len(reference["enhancer.levels"]) // codebook.config.block_frames
    frames = allocate_frames(codebook.synthesis_tables.enhancer, block_count)
    frames.voicing_modes[reference["enhancer.voiced"]] = VoicingMode.VOICED
    return frames.replace(**{name: reference[f"enhancer.{name}"] for name in FRAME_FIELDS})


def run_enhancer(reference, codebook):
    blocks = DecodedParameters(
        *(reference[f"input.{field.name}"] for field in fields(DecodedParameters))
    )
    frames = enhance_parameters(blocks, codebook.parameter_enhancer, codebook.config)
    outputs = {f"enhancer.{name}": getattr(frames, name) for name in FRAME_FIELDS}
    return outputs | {"enhancer.voiced": frames.voicing_modes == VoicingMode.VOICED}


def run_vocoder(reference, codebook):
    """Return the samples from the centre of the first frame, at phase 0, to that of the last."""
    frames, tables = load_frames(reference, codebook), codebook.synthesis_tables.vocoder
    frame_count, state = len(frames.levels), create_vocoder_state(tables)
    accumulator = PhaseAccumulator(tables.sample_rate, HOP, has_restarts=False)
    accumulate_phase(accumulator, frames, 1)
    accumulator.phase = 0
    accumulate_phase(accumulator, frames.slice_frames(1, frame_count), frame_count - 1)
    samples = np.empty(frame_count * HOP, np.float32)
    reset_vocoder(state, START_SAMPLE - HOP)
    vocode_frames(tables, state, frames, 0, frame_count, samples)
    return samples[HOP:]


def run_postfilter(reference, codebook):
    """Return the samples whose whole receptive field is in the input."""
    frames, tables = load_frames(reference, codebook), codebook.synthesis_tables.postfilter
    samples = reference["vocoder"].copy()
    state = create_postfilter_state(tables, codebook.config.bands)
    apply_postfilter(tables, state, frames, 1, len(frames.levels), samples)
    return samples[(tables.lookback_frames + tables.lookahead_frames) * HOP :]


def compute_max_relative_error(actual, expected):
    """Return the largest RMS error of any 10 ms, relative to the RMS of `expected` there."""
    assert actual.shape == expected.shape
    error, level = (
        np.linalg.norm(x.reshape(-1, HOP), axis=1) for x in (actual - expected, expected)
    )
    return np.max(error / level)


def test_enhancer_matches_the_reference(reference, codebook):
    for name, actual in run_enhancer(reference, codebook).items():
        np.testing.assert_allclose(actual, reference[name], 0, ENHANCER_TOLERANCE, err_msg=name)


def test_vocoder_matches_the_reference(reference, codebook):
    error = compute_max_relative_error(run_vocoder(reference, codebook), reference["vocoder"])
    assert error < VOCODER_TOLERANCE


def test_postfilter_matches_the_reference(reference, codebook):
    error = compute_max_relative_error(run_postfilter(reference, codebook), reference["postfilter"])
    assert error < POSTFILTER_TOLERANCE


def regenerate_outputs():
    reference, codebook = load_reference(), vqspeech.Codebook.load(CODEBOOK_NAME)
    reference |= run_enhancer(reference, codebook)
    reference["vocoder"] = run_vocoder(reference, codebook)
    reference["postfilter"] = run_postfilter(reference, codebook)
    np.savez_compressed(REFERENCE_PATH, **reference)


if __name__ == "__main__":
    regenerate_outputs()
