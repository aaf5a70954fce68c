"""Diagonal Hamiltonians by contraction, against enumeration and the Ising chain's formulas."""

import math

import jax
import networkx as nx
import numpy as np
import pytest
from scipy.stats import chisquare

import stoqjax as sx
from stoqjax.ground import classical
from stoqjax.observables import correlation, order
from tests.ground.covering import assert_covers
from tests.oracles import all_bits, dense_paulis

KEY, N = jax.random.key(0), 7
BITS = all_bits(N)
# A frustrated ring with many minima, whose energies tie only to within rounding.
STRINGS = [("ZZ", (i, (i + 1) % N), 0.3 if i % 2 else 0.1 + 0.2) for i in range(N)]
STRINGS += [("ZZZ", (0, 2, 5), 0.11), ("I", (0,), 1e4)]
RING, LEVELS = sx.Hamiltonian.from_paulis(STRINGS), np.diag(dense_paulis(STRINGS, N)).real
DIAGONAL = [("ZZ", (0, 3), 0.5), ("Z", (2,), -1), ("I", (0,), 2)]
MIXED = [("X", (3,), 1), ("XX", (3, 4), 0.7), ("ZX", (0, 1), 0.4), ("XX", (1, 4), 1), *DIAGONAL]
M2 = order(np.ones(N))
CHAIN = sx.tfim(sx.lattice(80), 0.0)


def chances(beta, ones):
    levels = np.where((BITS.sum(axis=1) == ones) | (ones is None), LEVELS, np.inf)
    excess = np.round(levels - levels.min(), 10)
    weights = np.exp(-beta * excess) if beta else 1.0 * (excess == 0)
    return weights / weights.sum()


@pytest.mark.parametrize(
    ("beta", "ones"), [(1.5, None), (None, None), (1e30, None), (0.8, 2), (None, 3)]
)
def test_against_enumeration(beta, ones):
    operators = {"diagonal": DIAGONAL, "mixed": MIXED}
    wanted = {name: sx.Hamiltonian.from_paulis(s) for name, s in operators.items()} | {"m2": M2}
    arguments = {"ones": ones, "method": "contraction", "atol": {"mixed": 0.01}}
    result = sx.measure(KEY, RING, wanted, {"m2": 0.01}, beta, **arguments)
    p = chances(beta, ones)
    rho = np.diag(p) if beta else np.sqrt(np.outer(p, p))
    assert result.method == "contraction"
    assert_covers(result["energy"], p @ LEVELS, 1e-13)
    assert_covers(result["diagonal"], np.sum(rho * dense_paulis(DIAGONAL, N)), atol=2e-4)
    assert_covers(result["mixed"], np.sum(rho * dense_paulis(MIXED, N)), atol=0.01)
    assert_covers(result["m2"], p @ (1 - 2 * BITS).mean(axis=1) ** 2, 0.01)


@pytest.mark.parametrize(("beta", "ones"), [(0.5, None), (None, None), (0.5, 3)])
def test_shots(beta, ones):
    bits = sx.shots(KEY, RING, 8192, beta, ones=ones, method="contraction").visible
    counts, p = np.bincount(bits @ (1 << np.arange(N)[::-1]), minlength=2**N), chances(beta, ones)
    assert not counts[p == 0].any()
    assert chisquare(counts[p > 0], 8192 * p[p > 0]).pvalue > 1e-3


def test_a_long_chain_is_contracted_unasked():
    distances = np.arange(80)
    row = {"zz": correlation("ZZ", np.stack([0 * distances, distances], axis=1))}
    result = sx.measure(KEY, CHAIN, row, beta=1.2)
    assert result.method == "contraction"
    assert_covers(result["energy"], -79 * np.tanh(1.2), 1e-10)
    assert_covers(result["zz"], np.tanh(1.2) ** distances, 1e-10)
    assert sx.shots(KEY, CHAIN, 16, 1.2).diagnostics.method == "exact"


def test_operators_that_would_widen_the_graph_are_sampled():
    i, j = np.indices((80, 80))
    found = sx.measure(KEY, CHAIN, {"zz": correlation("ZZ", np.stack([i, j], -1))}, beta=1.2)["zz"]
    misses = (found.value - np.tanh(1.2) ** abs(i - j)) / found.error
    assert 0.01 < found.error.max() < 0.02
    assert np.abs(misses).max() < 5


def test_a_weak_field_picks_the_minimum():
    field = sx.Hamiltonian.from_paulis([("Z", (0,), 1e-9)])
    result = sx.measure(KEY, CHAIN + field, {"z": correlation("ZI", (79, 0))})
    assert_covers(result["z"], -1, 1e-9)


@pytest.mark.parametrize("beta", [None, 1.0])
def test_a_huge_penalty_hides_nothing(beta):
    """Hard rods on a chain, whose partition function obeys Fibonacci's rule."""
    terms = [((i, i + 1), np.diag([0, 0, 0, 1e20])) for i in range(39)]
    rods = sx.Hamiltonian.from_terms(terms + [((i,), np.diag([0, -0.01])) for i in range(40)])
    counts = np.array([math.comb(41 - k, k) * np.exp(0.01 * k) for k in range(21)])
    truth = -0.01 * (np.average(np.arange(21), weights=counts) if beta else 20)
    assert_covers(sx.measure(KEY, rods, beta=beta)["energy"], truth, 1e-9)


def test_no_terms_at_all():
    result = sx.measure(KEY, 0 * CHAIN, {"xx": correlation("XX", (0, 1))})
    assert (result["energy"].value, result["xx"].value) == (0, 1)


def test_a_rare_event_is_in_the_error():
    result = sx.measure(KEY, CHAIN, {"kink": lambda bits: bits[0] ^ bits[1]}, beta=6.0)
    assert_covers(result["kink"], 1 / (1 + np.exp(12)), atol=1e-3)


def test_a_relative_error_of_zero_is_refused_with_the_result_so_far():
    with pytest.raises(sx.NotConverged, match=r"sampling 'm'.*atol") as caught:
        sx.measure(KEY, RING, {"m": order(np.ones(N), 1)}, {"m": 1e-5}, 1e-9, method="contraction")
    assert_covers(caught.value.partial["m"], 0, atol=0.01)


def test_sampling_resumes(tmp_path, monkeypatch):
    def measure(**more):
        return sx.measure(KEY, RING, {"m2": M2}, {"m2": 8e-3}, 1.0, method="contraction", **more)

    draw, sizes = classical.Classical.draw, []

    def interrupted_once(self, seed, n):
        sizes.append(n)
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return draw(self, seed, n)

    whole = measure()
    monkeypatch.setattr(classical.Classical, "draw", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        measure(checkpoint=tmp_path / "run.stoq")
    assert measure(checkpoint=tmp_path / "run.stoq")["m2"] == whole["m2"]
    assert sizes[3] == sizes[2] > sizes[0]


@pytest.mark.parametrize(
    ("hamiltonian", "start", "error", "message"),
    [
        (sx.tfim(sx.lattice(4), 1.0), None, sx.InvalidInput, r"flips sites \(0,\)"),
        (RING, sx.RBM.init(KEY, N, 1), sx.InvalidInput, "no start"),
        (sx.tfim(nx.complete_graph(60), 0.0), None, sx.TooLarge, "width"),
    ],
)
def test_refusals(hamiltonian, start, error, message):
    with pytest.raises(error, match=message):
        sx.measure(KEY, hamiltonian, method="contraction", start=start)
