"""The gap by world lines, against free fermions and dense diagonalisation."""

import jax
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.observables import gap
from tests.oracles import dense_terms

RNG = np.random.default_rng(0)
WEAK_SITE = np.where(np.arange(16) == 5, 0.9, 2.0)


def found_gap(hamiltonian, rtol=0.04, **options):
    wanted, key = {"gap": gap()}, jax.random.key(0)
    return sx.measure(key, hamiltonian, wanted, {"gap": rtol}, method="chains", **options)["gap"]


@pytest.mark.parametrize(
    ("fields", "coupling"),
    [(WEAK_SITE, 0.3), pytest.param(np.ones(64), 1.0, marks=pytest.mark.slow)],
)
def test_gaps_of_chains(fields, coupling):
    """One weak site lies far below the band, and hardly shows in the magnetisation."""
    n = len(fields)
    true = 2 * np.linalg.svd(np.diag(fields) + coupling * np.eye(n, k=1))[1].min()
    found = found_gap(sx.tfim(sx.lattice(n), fields, coupling))
    assert abs(found.value - true) < 3.5 * found.error < 0.15 * true


@pytest.mark.parametrize(
    "hamiltonian",
    [
        sx.xxz(sx.lattice(2, 4), RNG.uniform(0.3, 1.5, 10)),
        sx.tfim(sx.lattice(2, 4), RNG.uniform(1, 3, 8), -RNG.uniform(0.5, 1, 10)),
    ],
)
def test_gaps_of_irregular_models(hamiltonian):
    levels, found = np.linalg.eigvalsh(dense_terms(hamiltonian.terms, 8)), found_gap(hamiltonian)
    assert abs(found.value - (true := levels[1] - levels[0])) < 3.5 * found.error < 0.15 * true


def test_a_tiny_gap_is_bounded_or_refused():
    ordered = sx.tfim(sx.lattice(16), 0.3)
    with pytest.raises(sx.NotConverged, match="gap is below about"):
        found_gap(ordered, max_updates=1e9)
    bounded = found_gap(ordered, atol={"gap": 0.01})
    assert bounded.value <= bounded.error <= 0.01


def test_levels_that_could_hide_from_the_zs_are_refused():
    with pytest.raises(sx.TooLarge, match="method='mps'"):
        found_gap(sx.xxz(sx.lattice(8), anisotropy=0.3))
