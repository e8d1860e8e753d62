"""Quality metrics for wideband speech, including the neural metrics that reports use."""

import pesq
import pystoi
from scoring import disk_cache

from vqspeech.arrays import Float32
from vqspeech.evaluation.neural_metrics import NeuralScorer

WIDEBAND_RATE = 16000


@disk_cache
def compute_wideband_score(source: Float32, decoded: Float32, metric: str) -> float:
    """Return the `metric` of `decoded`: "pesq", "estoi", "naturalness" or "voice"."""
    if metric == "pesq":
        return pesq.pesq(WIDEBAND_RATE, source, decoded, "wb")
    if metric == "estoi":
        return pystoi.stoi(source, decoded, WIDEBAND_RATE, extended=True)
    return NeuralScorer(source, None).score(decoded, [metric], None)[metric]
