"""The codec's steps as separate functions, for research and teaching. See docs/study.md."""

from vqspeech.study.batches import TokenBatch, detokenize_batch, tokenize_batch
from vqspeech.study.editing import join, shift_pitch, stretch, with_lpc
from vqspeech.study.representations import (
    cepstra,
    formants,
    gains,
    lsf,
    mel_spectrogram,
    mfcc,
    read_sptk,
    reflections,
    residual,
    write_sptk,
)
from vqspeech.study.synthesis import detokenize, synthesize
from vqspeech.study.tokenizing import tokenize
from vqspeech.study.tokens import Tokens

__all__ = [
    "TokenBatch",
    "Tokens",
    "cepstra",
    "detokenize",
    "detokenize_batch",
    "formants",
    "gains",
    "join",
    "lsf",
    "mel_spectrogram",
    "mfcc",
    "read_sptk",
    "reflections",
    "residual",
    "shift_pitch",
    "stretch",
    "synthesize",
    "tokenize",
    "tokenize_batch",
    "with_lpc",
    "write_sptk",
]
