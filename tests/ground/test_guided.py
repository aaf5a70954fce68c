import itertools

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.errors import NotSaved
from stoqjax.ground.methods import walkers as method
from stoqjax.qmc.projection import population, walkers
from stoqjax.qmc.projection.population import Population, first_size
from stoqjax.qmc.projection.run import Run
from stoqjax.quantum.local_energy import Amplitude, scaled
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.runtime.random import seed_of
from stoqjax.runtime.runner import Runner
from stoqjax.variational.sectors import with_count
from tests.ground.covering import assert_covers
from tests.oracles import FreeFermions, all_bits, dense_terms, lowest_state, random_terms

KEY = jax.random.key(0)
paulis = sx.Hamiltonian.from_paulis
RING, RING_ENERGY = sx.tfim(sx.lattice(32, periodic=True), 1.0), -2 / np.sin(np.pi / 64)


def random_problem(seed):
    rng = np.random.default_rng(seed)
    terms, pairs = random_terms(rng, 4, 2), np.triu(rng.normal(0, 0.1, (4, 4)), 1)
    parts = rng.normal(0, 0.1, 4), pairs + pairs.T, rng.normal(0, 0.1, (3, 4)), rng.normal(size=3)
    spins = 2.0 * all_bits(4).T - 1
    logs = parts[0] @ spins + (spins * (pairs @ spins)).sum(axis=0)
    psi = np.exp(logs) * np.cosh(parts[2] @ spins + parts[3][:, None]).prod(axis=0)
    problem = scaled(stoquastic_form(sx.Hamiltonian.from_terms(terms))[0])
    matrix = (dense_terms(terms, 4) - problem.constant * np.eye(16)) / problem.unit
    return problem.local, Amplitude(*(part.astype(np.float32) for part in parts)), matrix, psi


def test_weighted_walkers_follow_the_exponential_of_the_hamiltonian():
    from scipy.linalg import expm

    local, guide, matrix, psi = random_problem(0)
    leg = walkers.Leg(local, guide, np.uint32([1, 2]), np.float32(1), np.float32(0))
    share = np.arange(40_000, dtype=np.uint32), -np.ones((4, 40_000), np.float32)
    arrival = jax.device_get(walkers.walk(leg, *share))
    states = (1 << np.arange(4))[::-1] @ (arrival.spins > 0)
    weights = np.exp(arrival.log_weights) * (states == np.arange(16)[:, None])
    expected = psi * expm(-matrix)[0] / psi[0]
    assert np.all(np.abs(weights.mean(axis=1) - expected) < 4 * weights.std(axis=1) / 200)
    local_energies = arrival.rates.diagonal - arrival.rates.moves.sum(axis=0)
    np.testing.assert_allclose(local_energies, (matrix @ psi / psi)[states], atol=1e-5)


@pytest.mark.parametrize(
    ("hamiltonian", "rtol", "energy"),
    [
        (sx.tfim(sx.lattice(6, 6, periodic=True), 3.0), 1e-4, -115.232707303718),
        (sx.xxz(sx.lattice(6, 6, periodic=True)), 1e-3, -97.7575895972357),
    ],
)
def test_a_guide_is_chosen_for_published_energies(hamiltonian, rtol, energy):
    result = sx.measure(KEY, hamiltonian, rtol=rtol)
    assert (result.method, result.choices["energy"].step) == ("chains", 0)
    assert result.guide.n_visible == 36
    assert_covers(result["energy"], energy, rtol)


@pytest.mark.parametrize("seed", range(4))
def test_disordered_chains_against_free_fermions(seed):
    rng = np.random.default_rng(seed)
    fields, couplings = rng.uniform(0.2, 2, 32), rng.uniform(-2, 2, 31)
    result = sx.measure(KEY, sx.tfim(nx.path_graph(32), fields, couplings), rtol=2e-4, guided=True)
    assert_covers(result["energy"], FreeFermions(fields, couplings).energy, 2e-4)


@pytest.mark.parametrize(
    ("field", "couplings"),
    [
        (0.4, np.resize([1, 1, 1, 0.015], 95)),
        (0.2, np.resize([1, 1, 0.006], 95)),
        (1.0, np.where(np.arange(95) % 10 == 5, 100, 1)),
    ],
    ids=["slow quartets", "slow triples", "rarely broken bonds"],
)
def test_many_slow_clusters_are_covered(field, couplings):
    result = sx.measure(KEY, sx.tfim(nx.path_graph(96), field, couplings), guided=True)
    assert_covers(result["energy"], FreeFermions(np.full(96, field), couplings).energy, 1e-3)


@pytest.mark.parametrize("coupling", [0.0, 15.0])
def test_a_start_that_silences_moves_is_not_trusted(coupling):
    start = sx.Ising.from_arrays(np.full(32, 15.0 - coupling), [(3, 4)], -coupling)
    energy = FreeFermions(np.ones(32), np.ones(32)).energy
    assert_covers(sx.measure(KEY, RING, start=start, guided=True)["energy"], energy, 1e-3)


def test_many_conserved_numbers_are_covered():
    def chains(count):
        graph = nx.disjoint_union_all([nx.path_graph(8)] * count)
        return sx.xxz(graph) + paulis([("Z", (i,), 1.9) for i in graph])

    energy = 12 * lowest_state(chains(1).to_sparse().toarray())[0]
    assert_covers(sx.measure(KEY, chains(12), rtol=3e-2, guided=True)["energy"], energy, 3e-2)


@pytest.mark.parametrize("potential", [0.7, 1.9, 2.5])
def test_the_best_number_of_bosons_is_found(potential):
    chain = sx.xxz(sx.lattice(30), -1.0, 0.0) + paulis([("Z", (i,), potential) for i in range(30)])
    levels = -4 * np.cos(np.pi * np.arange(1, 31) / 31) - 2 * potential
    energy = 30 * potential + levels[levels < 0].sum()
    assert_covers(sx.measure(KEY, chain)["energy"], energy, 1e-3)


def test_terms_that_world_lines_cannot_move():
    strings = [("XXX", (i, i + 1, i + 2), -1) for i in range(6)]
    hamiltonian = paulis(strings + [("ZZ", (i, i + 1), -0.7) for i in range(7)])
    energy = lowest_state(hamiltonian.to_sparse().toarray())[0]
    assert_covers(sx.measure(KEY, hamiltonian, method="chains")["energy"], energy, 1e-3)


def test_walkers_refuse_a_glass_and_world_lines_take_over():
    couplings = np.random.default_rng(1).normal(size=45) / 3
    glass = sx.tfim(nx.complete_graph(10), 0.4, couplings)
    with pytest.raises(sx.NotConverged, match="freeze"):
        sx.measure(KEY, glass, guided=True)
    result = sx.measure(KEY, glass, rtol=9e-4, method="chains")
    assert result.guide is None
    assert_covers(result["energy"], lowest_state(glass.to_sparse().toarray())[0], 9e-4)


def test_a_blockade_is_left_to_world_lines(monkeypatch):
    monkeypatch.setattr(population, "walk", None)
    atoms = sx.rydberg(np.arange(16)[:, None] * [[1.0, 0]], 2.0, 4.0, 60.0)
    with pytest.raises(sx.NotConverged, match="max_updates"):
        sx.measure(KEY, atoms, rtol=5e-4, method="chains", max_updates=1e4)


def test_a_first_order_transition_is_not_missed(cpu_shapes):
    """Either phase traps its population, and only their disagreement can show it."""
    triples = [("ZZZ", sites, -0.03) for sites in itertools.combinations(range(16), 3)]
    hamiltonian = paulis(triples + [("X", (i,), -1) for i in range(16)])
    with pytest.raises(sx.NotConverged, match="where they begin") as caught:
        sx.measure(KEY, hamiltonian, guided=True)
    assert caught.value.partial is None


def test_other_observables_still_come_from_world_lines(tmp_path):
    result = sx.measure(KEY, RING, {"m2": lambda x: jnp.mean(2 * x - 1) ** 2}, rtol=1e-4)
    oracle = FreeFermions(np.ones(32), np.ones(32))
    assert result.choices["energy"].step == 0 < result.choices["m2"].step
    assert_covers(result["energy"], oracle.energy, 1e-4)
    assert_covers(result["m2"], oracle.squared_magnetisation(), 0.03)
    sx.save(tmp_path / "result.stoq", result)
    np.testing.assert_array_equal(
        sx.load(tmp_path / "result.stoq").guide.weights, result.guide.weights
    )


@pytest.mark.parametrize("share", [0.1, 0.5, 0.95])
def test_an_interrupted_run_resumes_bit_for_bit(tmp_path, monkeypatch, share):
    hamiltonian, path, calls = sx.xxz(sx.lattice(30)), tmp_path / "run.stoq", []

    move = population.Population._move

    def counted(*arguments):
        calls.append(1)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return move(*arguments)

    monkeypatch.setattr(population.Population, "_move", counted)
    interrupt_at = None
    unbroken, n_legs = sx.measure(KEY, hamiltonian, rtol=1e-2), len(calls)
    interrupt_at = n_legs + int(share * n_legs)
    with pytest.raises(KeyboardInterrupt):
        sx.measure(KEY, hamiltonian, rtol=1e-2, checkpoint=path)
    assert sx.measure(KEY, hamiltonian, rtol=1e-2, checkpoint=path) == unbroken
    assert len(calls) == 2 * n_legs + 1


def test_what_walkers_cannot_do_is_named():
    with pytest.raises(sx.InvalidInput, match="off-diagonal"):
        sx.measure(KEY, sx.tfim(sx.lattice(4), 0.0), guided=True)
    with pytest.raises(sx.NotConverged, match="rounding"):
        sx.measure(KEY, RING, rtol=2e-7, guided=True)
    with pytest.raises(sx.InvalidInput, match="method='exact'"):
        sx.measure(KEY, RING, guided=True, method="exact")


def test_forbidden_walkers_build_no_tables(monkeypatch):
    monkeypatch.setattr(method, "Projection", None)
    assert_covers(sx.measure(KEY, RING, rtol=1e-2, guided=False)["energy"], RING_ENERGY, 1e-2)


def test_a_card_is_billed_for_the_walkers_of_a_cpu(monkeypatch):
    local, sizes, spent = scaled(RING).local, {}, {}
    guide = Amplitude(np.zeros(32), np.zeros((32, 32)))
    for kind in "cpu", "accelerator":
        monkeypatch.setenv("STOQJAX_HARDWARE", kind)
        spins = np.ones((32, first_size(local, 32)), np.int8)
        population = Population(local, guide, spins, seed_of(KEY), runner := Runner())
        population.resize(300)
        population.double()
        population.advance(2.0)
        sizes[kind], spent[kind] = population.size, runner.spent
    assert sizes["accelerator"] > sizes["cpu"] == 1024
    assert spent["accelerator"] == pytest.approx(spent["cpu"], rel=0.05)


def test_a_failed_checkpoint_passes_on_with_the_result_so_far(monkeypatch, cpu_shapes):
    def fail(*_, **__):
        raise NotSaved("the disk is full")

    monkeypatch.setattr(Run, "extend", fail)
    with pytest.raises(NotSaved, match="full") as caught:
        sx.measure(KEY, RING, rtol=2e-5, guided=True)
    assert_covers(caught.value.partial["energy"], RING_ENERGY, 1e-2)


def test_projection_removes_the_bias_of_a_fit():
    chain = sx.tfim(sx.lattice(8), 1.5)
    energy = lowest_state(chain.to_sparse().toarray())[0]
    fitted = sx.fit_ground_state(KEY, sx.RBM.init(KEY, 8, 3), chain)
    result = sx.measure(KEY, chain, rtol=1e-4, method="chains", start=fitted.wavefunction)
    assert fitted.energy.value - energy > 10 * result["energy"].error
    assert result.guide.n_hidden == 3
    assert_covers(result["energy"], energy, 1e-4)


def test_a_start_with_a_fixed_count_gives_the_energy_of_that_sector():
    start = with_count(sx.RBM.init(KEY, 30, 30).to_hbm(), 9)
    result = sx.measure(KEY, sx.xxz(sx.lattice(30), -1.0, 0.0), start=start)
    assert result.guide is not None
    assert_covers(result["energy"], -4 * np.cos(np.pi * np.arange(1, 10) / 31).sum(), 1e-3)
