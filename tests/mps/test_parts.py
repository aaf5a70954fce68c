"""Orders of sites, operators and states, each against dense linear algebra."""

import itertools
from functools import reduce

import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.mps import expectations
from stoqjax.mps.model import Model
from stoqjax.mps.ordering import find_order
from stoqjax.mps.states import MPS
from stoqjax.mps.strings import PAULI
from stoqjax.quantum.signs import stoquastic_form
from tests.oracles import all_bits, dense_terms, random_terms


def shuffled(graph):
    nodes, made = list(graph), nx.Graph()
    made.add_nodes_from(nodes[i] for i in np.random.default_rng(0).permutation(len(nodes)))
    made.add_edges_from(graph.edges)
    return made


@pytest.mark.parametrize(
    ("graph", "width"),
    [(sx.lattice(40), 1), (sx.lattice(40, periodic=True), 2), (sx.lattice(4, 20), 5)],
)
def test_the_order_of_shuffled_sites_is_found_again(graph, width):
    hamiltonian = sx.tfim(shuffled(graph), 1.0)
    order = find_order(hamiltonian)
    ends = np.sort(order.places[hamiltonian.layout.sites[-1]])
    crossing = [np.sum((ends[:, 0] < cut) & (cut <= ends[:, 1])) for cut in range(1, len(graph))]
    np.testing.assert_allclose(order.widths, crossing, atol=1e-9)
    assert max(crossing) <= width


@pytest.mark.parametrize(
    ("hamiltonian", "modulus"),
    [
        (sx.Hamiltonian.from_terms(random_terms(np.random.default_rng(0), 6, 5)), 1),
        (sx.rydberg([0, 3, 1, 2, 5.5, 4], 1.0, 0.7, 2.0), 1),
        (sx.tfim(sx.lattice(2, 3), 0.7), 2),
        (sx.xxz(sx.lattice(6, periodic=True), anisotropy=0.3), 0),
    ],
)
def test_the_operator_and_its_mirror_image_are_the_hamiltonian(hamiltonian, modulus):
    model = Model(stoquastic := stoquastic_form(hamiltonian)[0])
    assert model.symmetry.modulus == modulus
    for mpo, places in zip(
        model.operators, (model.order.places, 5 - model.order.places), strict=True
    ):
        blocks, basis = np.eye(2)[0][:, None, None], mpo.symmetry.basis
        for tensor in mpo.tensors:
            blocks = np.einsum("wab,wvst->vasbt", blocks, basis @ tensor @ basis.T)
            blocks = blocks.reshape(len(blocks), 2 * blocks.shape[1], -1)
        terms = [(tuple(places[list(sites)]), matrix) for sites, matrix in stoquastic.terms]
        found = mpo.constant * np.eye(64) + mpo.scale * blocks[1]
        np.testing.assert_allclose(found, dense_terms(terms, 6), atol=1e-12)


def test_smooth_long_range_terms_need_few_channels():
    decaying = [("ZZ", (i, j), -(0.8 ** (j - i))) for j in range(30) for i in range(j)]
    mpo = Model(sx.Hamiltonian.from_paulis([*decaying, ("X", (0,), -1.0)])).operators[0]
    assert max(map(len, mpo.tensors)) == 3


def random_state(seed=0):
    """With its vector, in which site 0 is the most significant bit."""
    rng, bonds = np.random.default_rng(seed), [1, 2, 4, 5, 4, 2, 1]
    tensors = [rng.normal(size=(a, 2, b)) for a, b in itertools.pairwise(bonds)]
    sites = np.array([2, 0, 5, 1, 4, 3])
    vector = contracted(MPS(sites, tensors))
    return MPS.of(sites, tensors), vector / np.linalg.norm(vector)


def contracted(state):
    full = reduce(lambda a, b: np.tensordot(a, b, 1), state.tensors)[0, ..., 0]
    return full.transpose(state.places).ravel()


def test_sums_overlaps_and_truncation():
    (first, a), (second, b) = random_state(0), random_state(1)
    np.testing.assert_allclose(contracted(first), a, atol=1e-12)
    assert first.overlap(second.truncated(8)) == pytest.approx(a @ b)
    total = contracted(first.plus(second.flipped()))
    np.testing.assert_allclose(total, (a + b[::-1]) / np.linalg.norm(a + b[::-1]), atol=1e-12)
    assert first.distance(cut := first.truncated(3)) == pytest.approx(
        np.linalg.norm(contracted(cut) - a)
    )
    assert cut.bond == 3


def test_strings_and_moments(monkeypatch):
    monkeypatch.setattr(expectations, "_CARRIED", 1)  # Strings then go in several groups.
    (state, vector), rng = random_state(), np.random.default_rng(2)
    words = rng.integers(4, size=(60, 6)) * (rng.random((60, 6)) < 0.6)
    strings = [tuple((p, int(k)) for p, k in enumerate(word) if k) for word in words]
    means = expectations.string_means(state, strings)
    for word, string in zip(words, strings, strict=True):
        matrix = reduce(np.kron, PAULI[word[state.places]])
        assert means[string] == pytest.approx(vector @ matrix @ vector, abs=1e-12)
    weights = rng.normal(size=6)
    expected = vector**2 @ ((1 - 2 * all_bits(6)) @ weights) ** 3
    assert expectations.moment(state, weights, 3) == pytest.approx(expected)


def test_samples_follow_the_squared_amplitudes():
    (state, vector), count = random_state(), 200_000
    found = np.bincount(state.sample(np.random.default_rng(0), count) @ 2 ** np.arange(6)[::-1])
    assert np.all(np.abs(found - count * vector**2) < 4.5 * np.sqrt(count * vector**2) + 2)
