"""Codebook training, from a speech corpus or from autocorrelations."""

from vqspeech.codebook import CurvePoint
from vqspeech.training.adaptation.scoring import compute_bit_savings
from vqspeech.training.clustering import cluster
from vqspeech.training.trainer import train

__all__ = ["CurvePoint", "cluster", "compute_bit_savings", "train"]
