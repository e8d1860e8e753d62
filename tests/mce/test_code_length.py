import numpy as np
import pytest
from scipy import stats

from vqspeech import mce
from vqspeech.entropy.range_coder import encode_symbols


@pytest.mark.parametrize("seed", range(3))
def test_code_length_equals_entropy_plus_model_divergence(seed):
    generator = np.random.default_rng(seed)
    counts, mismatched_counts = generator.integers(1, 1000, (2, 8))
    symbols = generator.permutation(np.repeat(np.arange(8), counts))
    for table in (counts, mismatched_counts):
        bound = len(symbols) * (mce.entropy(counts) + stats.entropy(counts, table)) / np.log(2)
        assert 8 * len(encode_symbols(symbols, table)) == pytest.approx(bound, abs=16)
