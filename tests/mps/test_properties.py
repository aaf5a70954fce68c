"""Entropies and gaps, by diagonalisation and by matrix products, against dense linear algebra."""

import jax
import numpy as np
import pytest

import stoqjax as sx
from benchmarks import free_fermions
from stoqjax.observables import gap, renyi
from tests.ground.covering import assert_covers
from tests.mps.test_measure import each, ising
from tests.oracles import all_bits, dense_terms

KEY = jax.random.key(0)
BOSONS = sx.xxz(sx.lattice(8), anisotropy=0.4) + each("Z", 8, np.linspace(0, 2.5, 8))
MODELS = {
    "a flip": (sx.tfim(sx.lattice(2, 4), 2.0), None),
    "no symmetry": (sx.rydberg(np.arange(8), 1.0, 1.5, 1.2**6), None),
    "a parity": (each("XX", 8, -1) + each("Z", 8, 0.9), None),
    "any number": (BOSONS, None),
    "a fixed number": (BOSONS, 3),
}


@pytest.mark.parametrize("method", ["exact", "mps"])
@pytest.mark.parametrize(("hamiltonian", "ones"), MODELS.values(), ids=MODELS)
def test_against_the_whole_spectrum(hamiltonian, ones, method):
    counts = np.ones(256, bool) if ones is None else all_bits(8).sum(axis=1) == ones
    levels, vectors = np.linalg.eigh(dense_terms(hamiltonian.terms, 8)[counts][:, counts])
    state = np.zeros(256)
    state[counts] = vectors[:, 0]
    parts = {"half": [0, 1, 2, 3], "block": [2, 3, 4], "apart": [1, 4, 6], "all": range(8)}
    wanted = {name: renyi(sites) for name, sites in parts.items()} | {"gap": gap()}
    atol = dict.fromkeys(wanted, 1e-6)
    found = sx.measure(KEY, hamiltonian, wanted, atol=atol, ones=ones, method=method)
    assert_covers(found["gap"], levels[1] - levels[0], atol=1e-6)
    for name, sites in parts.items():
        matrix = np.moveaxis(state.reshape([2] * 8), sites, range(len(sites)))
        values = np.linalg.svd(matrix.reshape(2 ** len(sites), -1), compute_uv=False)
        assert_covers(found[name], -np.log(np.sum(values**4)), atol=1e-6)


@pytest.mark.parametrize("method", ["exact", "mps"])
@pytest.mark.parametrize("n_sites", [7, 1], ids=["a doublet", "a spin"])
def test_the_gaps_of_the_smallest_multiplets(n_sites, method):
    hamiltonian = sx.xxz(sx.lattice(7)) if n_sites > 1 else each("X", 2, [-1, -3])
    found = sx.measure(KEY, hamiltonian, {"gap": gap()}, method=method)["gap"]
    assert found.value == pytest.approx(0 if n_sites > 1 else 2, abs=1e-8)


@pytest.mark.parametrize("method", ["exact", "mps"])
@pytest.mark.parametrize("ones", [0, 8])
def test_a_single_state_has_an_infinite_gap(ones, method):
    assert sx.measure(KEY, BOSONS, {"gap": gap()}, ones=ones, method=method)["gap"].value == np.inf


@pytest.mark.slow
def test_a_long_chain():
    chain = np.ones(39), np.linspace(1.0, 1.3, 40)
    found = sx.measure(KEY, ising(*chain), {"gap": gap()})
    assert_covers(found["gap"], free_fermions.solve(*chain)[0].min(), 5e-3)
    cat = sx.measure(KEY, sx.tfim(sx.lattice(40), 1e-3), {"s": renyi(range(10, 30))})
    assert cat["s"].value == pytest.approx(np.log(2), abs=1e-4)


@pytest.mark.parametrize("sites", [[], [0, 0], [-1], [0.5], [[0, 1]], "ab"])
def test_bad_sites(sites):
    with pytest.raises(sx.InvalidInput, match="distinct whole numbers"):
        renyi(sites)


def test_what_no_method_gives_is_named():
    with pytest.raises(sx.InvalidInput, match="names site 8"):
        sx.measure(KEY, BOSONS, {"s": renyi([8])})
    with pytest.raises(sx.InvalidInput, match="has no temperature"):
        sx.measure(KEY, BOSONS, {"gap": gap()}, beta=1.0)
    with pytest.raises(sx.InvalidInput, match="method must be one of"):
        sx.measure(KEY, BOSONS, {"gap": gap()}, method="contraction")
