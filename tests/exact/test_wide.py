"""Hypergraphs wide enough for the search, large permutations and tiles, against elimination."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from stoqjax import exact
from tests.exact.oracles import eliminated, random_hypergraph

pytestmark = pytest.mark.usefixtures("x64")


def wide_hypergraph(seed):
    scale, forbidden = [(0.5, 0.0), (0.5, 0.05), (40.0, 0.0), (2000.0, 0.05)][seed % 4]
    return random_hypergraph(seed, 26, scale, forbidden, n_factors=56)


def check(hbm, clamp, **limits):
    options, close = {"clamp": clamp, **limits}, {"rtol": 1e-9, "atol": 1e-9}
    logs = eliminated(hbm, clamp, hbm.n_visible)
    log_z = logsumexp(logs)
    assert_allclose(exact.log_z(hbm, **options), log_z, **close)
    assert_allclose(exact.probabilities(hbm, **options), np.exp(logs - log_z), **close)
    marginals = np.asarray(exact.marginals(hbm, **options))
    node = max(set(range(hbm.n_nodes)) - set(clamp))
    assert_allclose(marginals[node], np.exp(eliminated(hbm, clamp | {node: 1})[0] - log_z), **close)
    samples = np.asarray(exact.sample(jax.random.key(0), hbm, 1000, hidden=True, **options))
    assert_allclose(samples.mean(axis=0), marginals, atol=5 * 0.5 / np.sqrt(1000))
    energies = hbm.energy(np.vstack([exact.most_likely(hbm, **options), samples]))
    assert np.all(np.isfinite(energies))
    assert energies[0] == energies.min()


@pytest.mark.parametrize("seed", range(8))
def test_wide_hypergraphs(seed):
    hbm, clamp = wide_hypergraph(seed)
    assert exact.cost(hbm, clamp=clamp).width >= 12
    check(hbm, clamp)


def test_slices_with_forbidden_states(monkeypatch):
    monkeypatch.setattr(exact.engine, "HOST_MEMORY_RATIO", 0)
    hbm, clamp = wide_hypergraph(1)
    limit = exact.cost(hbm, clamp=clamp).memory / 1.1
    assert exact.cost(hbm, clamp=clamp, max_memory=limit).slices > 1
    check(hbm, clamp, max_memory=limit)
