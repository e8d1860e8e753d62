import numpy as np
import pytest
from scipy.stats import binom

from vqspeech.codebook import resolve_codebook
from vqspeech.core.layout import SegmentLayout, build_layout_tables, compute_overhead
from vqspeech.core.packet_planning import (
    MessageLimits,
    PacketPlan,
    compute_planned_bytes,
    plan_packets,
)

from .layouts import list_sample_ranges

TABLES = build_layout_tables(resolve_codebook("speech-1"))


def test_plans_meet_all_limits():
    rng, plan, layout = np.random.default_rng(0), PacketPlan(), SegmentLayout()
    for _ in range(150):
        length = int(16000 * np.exp(rng.uniform(0, 5)))
        bitrate, size = int(rng.integers(600, 4800)), int(rng.integers(40, 400))
        loss, max_blocks = rng.choice([0, 0.05, 0.3]), int(rng.integers(25, 256))
        limits = MessageLimits(length, bitrate, size, 40 * max_blocks, 0, loss, 2)
        packet_count = plan_packets(TABLES, limits, plan, layout)
        sample_ranges = list_sample_ranges(TABLES, layout, length)
        durations = [end - start for start, end, _ in sample_ranges]
        sizes = [
            compute_planned_bytes(TABLES, plan, layout, start, end)
            + compute_overhead(layout, start, end, is_last)
            for start, end, is_last in sample_ranges
        ]
        assert packet_count == len(sizes) + plan.parity_count
        assert sum(durations) == length and min(durations) > layout.segment_samples - 640
        assert max(durations) <= 320 * max_blocks and max(sizes) <= size
        assert 8 * sum(sizes) <= bitrate * length / 8000
        assert plan.parity_count >= loss * packet_count


@pytest.mark.parametrize("loss", [0.0, 0.05, 0.2, 0.5])
@pytest.mark.parametrize("seconds", [3, 30, 300])
def test_residual_loss_matches_binomial_distribution(loss, seconds):
    plan, limits = PacketPlan(), MessageLimits(8000 * seconds, 1600, 200, 0, 0, loss, 2)
    packet_count = plan_packets(TABLES, limits, plan, SegmentLayout())
    expected = loss * binom.cdf(plan.speech_count - 1, packet_count - 1, 1 - loss)
    assert plan.residual_loss == pytest.approx(expected, abs=1e-12)
