import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import chi2

import stoqjax as sx
from benchmarks.suites.boundary import CRITICAL, kac_ward, kaufman, square_edges
from stoqjax.mps.boundary import steps
from stoqjax.mps.boundary.layers import plan_stack
from stoqjax.runtime.random import seed_of
from stoqjax.sampling.boundary import ladder, rejection
from stoqjax.sampling.boundary.ladder import Ladder
from stoqjax.sampling.targets import Target
from tests.oracles import FreeFermions, all_bits, log_weights

KEY = jax.random.key(0)


def shuffled_ising(edges, couplings, fields=0.0):
    size = edges.max() + 1
    numbers = np.random.default_rng(1).permutation(size)
    placed = (fields * np.ones(size))[np.argsort(numbers)]
    return sx.Ising.from_arrays(placed, numbers[edges], -couplings)


def glass(side, beta=1.0, field=0.0, periodic=False):
    rng, edges = np.random.default_rng(0), square_edges(side, periodic)
    couplings = beta * rng.normal(size=len(edges))
    return shuffled_ising(edges, couplings, beta * field * rng.normal(size=side**2))


def boundary(machine, atol, **options):
    return sx.estimate_log_z(KEY, machine, atol, method="boundary", **options)


def assert_right(estimate, truth, atol):
    assert abs(estimate.value - truth) <= estimate.error <= atol


def random_hypergraph(seed):
    """With zeros, repeated factors, isolated nodes and separate parts."""
    rng, factors = np.random.default_rng(seed), []
    for arity in rng.integers(1, 2 + seed % 5, rng.integers(1, 16)):
        energies = 2 * rng.normal(size=1 << arity)
        energies[1:][rng.random(len(energies) - 1) < 0.15] = np.inf
        factors.append((rng.choice(12, arity, replace=False), energies))
    return sx.HBM.from_factors(8, 4, factors + factors[:1], offset=1.5)


@pytest.mark.parametrize("seed", range(20))
def test_any_small_hypergraph_matches_enumeration(seed):
    machine, clamp = random_hypergraph(seed), {3: 0, 9: 0} if seed % 2 else {}
    agrees = (all_bits(12)[:, list(clamp)] == 0).all(axis=1)
    truth = logsumexp(log_weights(machine)[agrees])
    assert_right(boundary(machine, 1e-8, clamp=clamp), truth, 1e-8)
    drawn = sx.sample(KEY, machine, 300, clamp=clamp, hidden=True, method="boundary")
    states = np.hstack([drawn.visible, drawn.hidden]) @ (1 << np.arange(12))[::-1]
    assert agrees[states].all()
    assert np.isfinite(log_weights(machine)[states]).all()


def test_a_shuffled_glass_of_64_by_64_is_right_to_six_digits_by_default():
    edges = square_edges(64)
    couplings = np.random.default_rng(0).normal(size=len(edges))
    truth, machine = kac_ward(64, edges, couplings), shuffled_ising(edges, couplings)
    assert_right(sx.estimate_log_z(KEY, machine, 1e-6 * truth), truth, 1e-6 * truth)
    assert plan_stack(machine.to_hbm().topology).bonds.max() == 2


@pytest.mark.parametrize("lattice", ["diluted", "honeycomb", "triangular"])
def test_other_planar_lattices(lattice):
    rng, edges = np.random.default_rng(0), square_edges(24)
    rows, columns = np.divmod(edges[:, 0], 24)
    across = edges[:, 1] == edges[:, 0] + 1
    edges = {
        "diluted": edges[rng.random(len(edges)) < 0.8],
        "honeycomb": edges[across | ((rows + columns) % 2 == 0)],
        "triangular": np.vstack([edges, edges[across & (rows < 23)] + [0, 24]]),
    }[lattice]
    couplings = rng.normal(size=len(edges))
    machine = sx.Ising.from_arrays(np.zeros(24 * 24), edges, -couplings)
    assert_right(boundary(machine, 1e-3), kac_ward(24, edges, couplings), 1e-3)


@pytest.mark.parametrize(("side", "atol"), [(8, 1e-6), (16, 0.03)])
def test_kaufman_s_tori(side, atol):
    machine = shuffled_ising(square_edges(side, periodic=True), CRITICAL)
    assert_right(boundary(machine, atol), kaufman(side, CRITICAL), atol)


def test_kaufman_s_formula_reaches_onsager_s_limit():
    catalan = 0.915965594177219
    limit = np.log(2) / 2 + 2 * catalan / np.pi
    assert kaufman(512, CRITICAL) / 512**2 == pytest.approx(limit, abs=5e-6)


@pytest.mark.parametrize("seed", [18, 30])
def test_a_rare_state_that_both_sweeps_drop_is_within_the_error(seed, x64):
    edges = square_edges(14)
    couplings = (6 * np.random.default_rng(seed).normal(size=len(edges))).astype(np.float32)
    machine = sx.Ising.from_arrays(np.zeros(196), edges, -couplings.astype(float))
    assert_right(boundary(machine, 1e-2), float(sx.exact.log_z(machine)), 1e-2)


def hard_squares(side):
    factors = [(edge, [0, 0, 0, np.inf]) for edge in square_edges(side)]
    return sx.HBM.from_factors(side**2, 0, factors + [((i,), [0, -1.5]) for i in range(side**2)])


@pytest.mark.parametrize(
    ("machine", "clamp"),
    [
        (glass(14, 5.0), None),
        (glass(14, 3.0, 0.3), None),
        (glass(14, 2.0), {node: node % 3 % 2 for node in range(0, 196, 11)}),
        (hard_squares(14), {20: 1}),
        (sx.to_boltzmann_machine(glass(14, 2.0, 0.3)), None),
        (sx.square(sx.trotter(sx.xxz(sx.lattice(10), 1.0), 0.2, 4)), None),
    ],
    ids=["cold", "cold with fields", "clamped", "constraints", "bits", "hopping"],
)
def test_hard_cases_match_exact_contraction(machine, clamp, x64):
    truth = float(sx.exact.log_z(machine, clamp=clamp))
    assert_right(boundary(machine, 1e-2, clamp=clamp), truth, 1e-2)


def test_an_order_that_both_ends_oppose_is_not_lost(monkeypatch):
    rows, columns = np.divmod(np.arange(1600), 40)
    fields = np.where(abs(rows - 19.5) + abs(columns - 19.5) > 24, -0.3, 0.15)
    machine = shuffled_ising(square_edges(40), 2.0, fields)
    least = 2.0 * len(square_edges(40)) + abs(fields.sum())
    with pytest.raises(sx.errors.NotConverged, match="boundary state") as caught:
        boundary(machine, 500.0)
    assert caught.value.partial is None
    monkeypatch.setattr(ladder.Scouts, "show_a_loss", lambda *_: False)
    assert boundary(machine, 500.0).value < least - 10


def test_an_order_that_is_lost_in_one_region_alone_is_noticed(monkeypatch):
    """No scout is good as a whole, since a patch that is joined on prefers the other order."""
    rows, columns = np.divmod(np.arange(1600), 40)
    trap = np.where(abs(rows - 19.5) + abs(columns - 19.5) > 24, -0.3, 0.15)
    edges = np.vstack([square_edges(40), 1600 + square_edges(12), [1599, 1600]])
    machine = sx.Ising.from_arrays(np.r_[trap, np.full(144, -1.0)], edges, -3.0)
    least = 3.0 * (len(edges) - 2) + trap.sum() + 144
    with pytest.raises(sx.errors.NotConverged, match="boundary state"):
        boundary(machine, 0.1)
    monkeypatch.setattr(ladder.Scouts, "show_a_loss", lambda *_: False)
    assert boundary(machine, 0.1).value < least - 10


def misfit(bits, machine):
    """The chance of a chi-squared as large, with the rare states pooled."""
    expected = len(bits) * softmax(log_weights(machine))
    seen = np.bincount(bits @ (1 << np.arange(machine.n_nodes))[::-1], minlength=len(expected))
    bins = np.where(expected < 10, 0, np.cumsum(expected >= 10))
    expected, seen = np.bincount(bins, expected), np.bincount(bins, seen)
    return chi2.sf(np.sum((seen - expected) ** 2 / expected), len(expected) - 1)


def test_samples_are_exact_however_coarse_the_boundary(monkeypatch):
    monkeypatch.setattr(ladder, "BONDS", (1, 1))
    monkeypatch.setattr(rejection, "_AGREEMENT", 10.0)
    monkeypatch.setattr(rejection, "_LEAST_ACCEPTANCE", 0.01)
    machine = glass(4, 0.6, 0.3).to_hbm()
    assert misfit(sx.sample(KEY, machine, 30_000, method="boundary").visible, machine) > 1e-3
    coarse = Ladder(Target.of(machine, None), seed_of(KEY), 1e12)
    assert coarse.reaches(10.0, 1e12)
    assert misfit(coarse.propose(30_000)[0].T, machine) < 1e-9


def test_scattered_weights_raise_the_bond(monkeypatch):
    monkeypatch.setattr(ladder, "BONDS", (1, 1, 2, 4, 8, 16, 32, 64))
    monkeypatch.setattr(rejection, "_AGREEMENT", 1e3)
    machine = glass(4, 0.8, 0.3).to_hbm()
    assert misfit(sx.sample(KEY, machine, 10_000, method="boundary").visible, machine) > 1e-3


def test_the_machine_of_a_chain_gives_its_correlations():
    circuit = sx.trotter(sx.tfim(sx.lattice(32), 1.3), 0.125, 32)
    samples = sx.sample(KEY, sx.square(circuit), 1500)
    assert samples.diagnostics.method == "boundary"
    assert "exact weights" in str(samples)
    spins = 1.0 - 2 * samples.visible
    exact = FreeFermions(np.full(32, 1.3), np.ones(31))
    for gap in (1, 4):
        each = (spins[:, gap:] * spins[:, :-gap]).mean(axis=1)
        truth = np.mean([exact.zz(i, i + gap) for i in range(32 - gap)])
        assert abs(each.mean() - truth) < 4 * each.std() / 1500**0.5 < 0.04


def test_large_bonds_run_compiled_on_an_accelerator(monkeypatch):
    machine = glass(12, 1.0, 0.3)

    def results():
        samples = sx.sample(KEY, machine, 50, method="boundary")
        return boundary(machine, 0.1).value, samples.visible

    on_host, compiled = results(), []
    call = steps.Program.__call__
    monkeypatch.setattr(steps.Program, "__call__", lambda *a: compiled.append(a[0]) or call(*a))
    monkeypatch.setenv("STOQJAX_HARDWARE", "accelerator")
    monkeypatch.setattr(steps, "DEVICE_BOND", 9)
    value, bits = results()
    assert {"_extended", "_projected", "_closed", "_chosen"} <= {p.__name__ for p in compiled}
    assert value == pytest.approx(on_host[0], abs=1e-9)
    np.testing.assert_array_equal(bits, on_host[1])


def test_refusals():
    dense = sx.RBM.init(KEY, 100, 100)
    with pytest.raises(sx.errors.InvalidInput, match="nearly planar"):
        boundary(dense, 0.1)
    with pytest.raises(sx.errors.InvalidInput, match="belong"):
        sx.sample(KEY, glass(4), 1, method="boundary", kernel="gibbs")
    with pytest.raises(sx.errors.NotConverged, match="max_updates"):
        sx.sample(KEY, glass(12), 10, method="boundary", max_updates=1e4)
    unequal = [((i, (i + 1) % 5), [np.inf, 0, 0, np.inf]) for i in range(5)]
    with pytest.raises(sx.errors.NotConverged, match="contradict"):
        sx.sample(KEY, sx.HBM.from_factors(5, 0, unequal), 1, method="boundary")
