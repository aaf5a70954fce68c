import numpy as np
import pytest
from scipy import signal

from stoqjax.stats import autocorrelation as auto


def series(memory, draws, quantities=4):
    noise = np.random.default_rng(0).normal(size=(draws, quantities))
    return signal.lfilter([1], [1, -memory], noise, axis=0)


@pytest.mark.parametrize("memory", [0.0, 0.5, 0.9])
def test_an_autoregressive_series_has_its_known_correlations(memory):
    values = series(memory, 40_000)
    np.testing.assert_allclose(auto.autocorrelation(values)[:4], memory ** np.arange(4), atol=0.01)
    time = (1 + memory) / (1 - memory)
    assert auto.autocorrelation_time(values) == pytest.approx(time, rel=0.1)
    values[10_000:] += 5
    found = auto.successive_correlation(values, np.array([10_000, 30_000]))
    assert abs(found.value - memory) < 4 * found.error < 0.03


def test_chains_that_took_turns_are_found_and_separated():
    chains = series(0.7, 500, 7)
    in_turn = chains.reshape(-1, 1)
    assert auto.interleaved_chains(in_turn) == 7
    separated = in_turn[auto.by_chain(len(in_turn), 7)]
    np.testing.assert_array_equal(separated.ravel(), chains.T.ravel())
    assert auto.interleaved_chains(separated) == 1
