"""Each move and estimator of the world lines, against dense diagonalisation."""

import jax
import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.observables import correlation, order
from tests.oracles import all_bits, dense_paulis, random_terms

KEY = jax.random.key(0)
paulis = sx.Hamiltonian.from_paulis
CHAIN, STRIP = sx.lattice(6), nx.circulant_graph(6, [1, 2])
DISORDER = np.random.default_rng(0).normal(size=6)


def fields(letter, values):
    return paulis([(letter, (site,), value) for site, value in enumerate(np.full(6, values))])


def on_pairs(*letters):
    return [[(pair, sites, 1) for pair in letters] for sites in ((0, 1), (0, 3), (1, 5))]


HOPS, XX, X = on_pairs("XX", "YY"), on_pairs("XX"), [[("X", (1,), 1)]]
MIXED = [[("XZ", (2, 3), 1), ("XXX", (0, 2, 4), 0.5), ("YY", (1, 2), 0.5)]]
XYZ = [(p, edge, c) for edge in CHAIN.edges for p, c in (("XX", -1), ("YY", -0.3), ("ZZ", -0.4))]
BLOCKADE = -np.kron(np.kron(np.diag([1, 0]), [[0, 1], [1, 0]]), np.diag([1, 0]))
LOOPS, LINES = "directed loops", "lines"

# The Hamiltonian, operators that flip sites, the moves beside clusters, and a number of ones.
MODELS = {
    "ising": (sx.tfim(CHAIN, 1 + 0.3 * DISORDER), X, set(), None),
    "ising in a field": (sx.tfim(CHAIN, 1.0) + fields("Z", 0.2), X, set(), None),
    "heisenberg": (sx.xxz(sx.lattice(2, 3)), HOPS + XX, set(), None),
    "easy plane": (sx.xxz(sx.lattice(2, 3), anisotropy=0.4), HOPS, set(), None),
    "easy axis": (sx.xxz(CHAIN, anisotropy=1.5), HOPS, {LOOPS}, None),
    "xyz": (paulis(XYZ) + fields("X", -0.3), X, set(), None),
    "pairing": (paulis(XYZ) + fields("Z", 0.4), XX, {LOOPS}, None),
    "frustrated": (sx.tfim(STRIP, 1.2, -1.0) + fields("Z", 0.3 * DISORDER), X, {LINES}, None),
    "long range": (sx.rydberg(np.arange(6.0), 2, 1, 4), X, {LINES}, None),
    "bosons": (sx.xxz(STRIP, -0.5, -0.3) + fields("Z", 0.9), HOPS, {LOOPS}, None),
    "fixed ones": (sx.xxz(STRIP, -0.5, -1.3) + fields("Z", DISORDER), HOPS, {LOOPS}, 2),
    "gathered flips": (sx.tfim(CHAIN, 1.0), XX + MIXED, {LINES}, None),
    "hops and flips": (
        sx.xxz(STRIP, -0.5, -0.3) + fields("Z", 0.4) + fields("X", -0.8),
        XX,
        {LOOPS, LINES},
        None,
    ),
    "three sites": (
        sx.Hamiltonian.from_terms(random_terms(np.random.default_rng(1), 6, 3), 6),
        X,
        {LINES},
        None,
    ),
    "triple flips": (
        paulis([("XXX", (i, i + 1, i + 2), -1) for i in range(4)]) + fields("Z", 0.7),
        [[("XXX", (1, 2, 3), 1)]],
        {LINES},
        None,
    ),
    "blockade": (
        sx.Hamiltonian.from_terms([((i, i + 1, i + 2), BLOCKADE) for i in range(4)])
        + fields("Z", -0.3),
        [],
        {LINES},
        None,
    ),
}


COSTLY = {"three sites", "hops and flips"}


def density_matrix(hamiltonian, beta, ones):
    kept = np.flatnonzero((all_bits(6).sum(axis=1) == ones) | (ones is None))
    levels, vectors = np.linalg.eigh(hamiltonian.to_sparse().toarray()[np.ix_(kept, kept)])
    weights, matrix = np.exp(-(beta or 1e4) * (levels - levels[0])), np.zeros((64, 64))
    matrix[np.ix_(kept, kept)] = vectors * weights @ vectors.T / weights.sum()
    return matrix


def misses(name, beta, key=KEY, atol=0.02):
    """In error bars, for the energy, some diagonal observables and the model's own operators."""
    hamiltonian, flips, moves, ones = MODELS[name]
    spins, signs = 1 - 2.0 * all_bits(6), (-1.0) ** np.arange(6)
    wanted = {
        "zz": correlation("ZZ", [(0, 5)]),
        "z": paulis([("Z", (2,), 1), ("ZZZ", (0, 1, 3), 0.5)]),
        "m2": order(np.ones(6)),
        "m4": order(signs, 4),
    }
    diagonals = (
        spins[:, 0] * spins[:, 5],
        spins[:, 2] + 0.5 * spins[:, [0, 1, 3]].prod(axis=1),
        spins.mean(axis=1) ** 2,
        (spins @ signs / 6) ** 4,
    )
    matrices = [hamiltonian.to_sparse().toarray(), *map(np.diag, diagonals)]
    wanted |= {str(index): paulis(strings) for index, strings in enumerate(flips)}
    matrices += [dense_paulis(strings, 6) for strings in flips]
    atols = dict.fromkeys(wanted, atol) | {"energy": 3 * atol}
    result = sx.measure(
        key, hamiltonian, wanted, 1e-9, beta, ones=ones, atol=atols, method="chains"
    )
    assert set(result.moves) - {"clusters", "tempering"} == moves
    assert all(np.all(result[name].error <= atols[name]) for name in atols)
    state = density_matrix(hamiltonian, beta, ones)
    found = [result[name] for name in ("energy", *wanted)]
    truths = [np.sum(state * matrix).real for matrix in matrices]
    return np.array(
        [np.ravel((e.value - t) / (e.error + 1e-9))[0] for e, t in zip(found, truths, strict=True)]
    )


@pytest.mark.parametrize("beta", [0.8, None])
@pytest.mark.parametrize("name", MODELS)
def test_values_match_dense_diagonalisation(name, beta):
    assert np.abs(misses(name, beta, atol=0.05 if name in COSTLY else 0.02)).max() < 4


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_no_move_has_a_small_bias(name):
    assert np.abs(misses(name, 0.8, jax.random.key(1), 0.02 if name in COSTLY else 0.005)).max() < 4


def test_a_wrong_estimator_would_be_caught(monkeypatch):
    from stoqjax.qmc.world_lines.plan import Plan

    monkeypatch.setattr(Plan, "window", lambda plan, time: 0.8 * time)
    assert np.abs(misses("ising", 0.8)).max() > 5
