from itertools import pairwise

import jax
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import stoqjax as sx
from stoqjax.machines import HalfSpins, SparseWeights
from stoqjax.machines.reduction.units import sharpness
from stoqjax.quantum.circuit import Circuit, PositiveOperator
from stoqjax.quantum.conversions import marginals
from stoqjax.quantum.conversions.transfer import transfer_penalty
from tests.oracles import all_bits, log_output, log_weights
from tests.quantum.machines import degrees, layered_log_output, random_machine, total_variation


def assert_kept(conversion, output, truth, epsilon):
    assert total_variation(output, truth) <= conversion.error + 1e-11 <= epsilon + 1e-11
    assert abs(logsumexp(output) - logsumexp(truth)) <= 4.1 * conversion.error + 1e-9


@pytest.mark.parametrize("method", [None, "exact", "paper"])
@pytest.mark.parametrize("zeros", [0.0, 0.25])
@pytest.mark.parametrize("seed", range(4))
def test_theorem_9_keeps_the_distribution_and_the_constant(seed, zeros, method):
    rng = np.random.default_rng(seed)
    machine = random_machine(rng, 4, 3, rng.integers(1, 7, 6), 4.0 ** (seed - 2), zeros)
    for target in ("dbm", "rbm"):
        found = sx.convert(machine, target, 1e-4, method=method)
        assert_kept(found, layered_log_output(found.machine), log_output(machine), 1e-4)


@pytest.mark.parametrize("arity", range(2, 10))
def test_small_weight_units_are_exact_and_few(arity):
    machine = random_machine(np.random.default_rng(arity), arity, 0, [arity], 1.0)
    rbm = sx.to_rbm(machine, method="exact")
    assert rbm.n_hidden <= 2**arity - arity - 1
    assert_allclose(layered_log_output(rbm), log_output(machine), atol=1e-8)


@pytest.mark.parametrize("arity", [3, 5, 8])
def test_the_default_takes_the_smaller_weights(arity):
    machine = random_machine(np.random.default_rng(1), arity, 0, [arity], 1.0)
    default, exact, paper = (
        np.abs(sx.to_rbm(machine, method=method).weights.values).max()
        for method in (None, "exact", "paper")
    )
    assert default == pytest.approx(min(exact, paper))


def test_lemma_5_has_the_tight_sharpness():
    table = np.zeros(16)
    table[0] = np.log(1e6)
    assert sharpness(table[None], 1e-3)[0] == pytest.approx(44.2, abs=0.1)
    machine = sx.HBM.from_factors(4, 0, [(range(4), table)])
    errors = layered_log_output(sx.to_rbm(machine, 1e-3, method="paper")) - log_output(machine)
    assert 0.99 * 4e-3 < errors.max() <= 4e-3
    assert errors.min() >= 0


def test_theorems_6_and_9_count_units_and_connections():
    rng, arity, count = np.random.default_rng(0), 3, 7
    for n_hidden, conversion in ((4, sx.to_dbm), (0, sx.to_rbm)):
        machine = random_machine(rng, 5, n_hidden, [arity] * count)
        layered = conversion(machine, method="paper")
        sizes = layered.sizes if n_hidden else (layered.n_visible, layered.n_hidden, 0)
        assert (sizes[0], sizes[2]) == (5, n_hidden)
        assert sizes[1] <= 2**arity * count
        assert degrees(layered).max() <= degrees(machine).max() * 2**arity


def test_a_penalty_outweighs_fields_that_pull_a_rigid_chain_apart():
    equal = [0, np.inf, np.inf, 0]
    factors = [((i, i + 1), equal) for i in range(9)]
    factors += [((i,), [0, 12.0 if i < 5 else -12.0]) for i in range(10)]
    machine = sx.HBM.from_factors(10, 0, factors)
    found = sx.convert(machine, "ising", 1e-3)
    assert_kept(found, log_output(found.machine.to_hbm()), log_output(machine), 1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_penalties_without_contraction_are_safe(seed):
    rng = np.random.default_rng(seed)
    machine = random_machine(rng, 8, 0, [1, 2, 2, 3, 3], 3.0, 0.3)
    if seed % 2:
        pairs = [((i, (i + 1) % 8), [0, 0, 0, np.inf]) for i in range(8)]
        machine = sx.HBM.from_factors(8, 0, pairs + [((i,), [0, -9.0]) for i in range(8)])
    penalty = sx.machines.constraints.safe_penalty(machine, 1e-3)
    soft = sx.machines.soften(machine, penalty)
    assert total_variation(log_output(soft), log_output(machine)) <= 1e-3


def test_a_deep_machine_folds_without_new_nodes():
    rng, sizes = np.random.default_rng(0), (3, 2, 3, 1, 2)
    weights = [rng.normal(size=shape) for shape in pairwise(sizes)]
    deep = sx.DBM.from_arrays(weights, [rng.normal(size=size) for size in sizes], 0.3)
    folded = sx.to_dbm(deep)
    assert folded.sizes == (3, 2 + 1, 3 + 2)
    assert_allclose(layered_log_output(folded), log_output(deep.to_hbm()), atol=1e-12)


@pytest.mark.parametrize("seed", range(8))
def test_any_boltzmann_machine_converts_exactly(seed):
    rng = np.random.default_rng(seed)
    edges = np.array(nx.gnm_random_graph(8, 2 * seed, seed=seed).edges).reshape(-1, 2)
    machine = sx.BoltzmannMachine.from_arrays(
        rng.normal(size=8), edges, rng.normal(0, 3, len(edges)), 0.7, n_visible=1 + seed % 5
    )
    for conversion in (sx.to_dbm, sx.to_rbm):
        output = layered_log_output(conversion(machine))
        assert_allclose(output, log_output(machine.to_hbm()), atol=1e-9)


def test_section_7_keeps_every_energy():
    rng, edges = np.random.default_rng(0), np.array([(0, 1), (2, 1), (3, 0), (1, 0)])
    biases, weights = rng.normal(size=(2, 4))
    machine = sx.BoltzmannMachine.from_arrays(biases, edges, weights, 2, n_visible=3, labels="abcd")
    x = all_bits(4)
    truth = 2 - x @ biases - x[:, edges].prod(axis=2) @ weights
    ising, s, y = sx.to_ising(machine), 2 * x - 1, x - 0.5
    assert (ising.n_visible, ising.labels) == (3, tuple("abcd"))
    assert_allclose(ising.offset + s @ ising.h + s[:, edges].prod(axis=2) @ ising.J, truth)
    half = HalfSpins.of(ising)
    assert_allclose(half.offset - y @ half.fields - y[:, edges].prod(axis=2) @ half.weights, truth)
    for back in (sx.to_boltzmann_machine(ising), half.to_ising(), sx.to_ising(machine.to_hbm())):
        assert_allclose(-log_weights(back.to_hbm()), truth)


def test_only_wide_factors_add_spins():
    machine = random_machine(np.random.default_rng(0), 4, 1, [1, 2, 2, 3, 4])
    ising = sx.to_ising(machine)
    assert ising.n_hidden <= 1 + 1 + 5
    assert_allclose(log_output(ising.to_hbm()), log_output(machine), atol=1e-9)


def test_observation_1_works_both_ways():
    machine = random_machine(np.random.default_rng(0), 3, 2, [1, 2, 3, 3])
    hamiltonian = sx.quantum.classical_hamiltonian(machine)
    assert_allclose(hamiltonian.to_sparse().toarray(), np.diag(-log_weights(machine)))
    assert_allclose(log_weights(sx.quantum.gibbs_machine(hamiltonian)), log_weights(machine))
    with pytest.raises(sx.InvalidInput, match="not diagonal"):
        sx.quantum.gibbs_machine(sx.tfim(nx.path_graph(2), 1.0))


def test_many_small_hidden_parts_are_summed_out():
    rng, count = np.random.default_rng(0), 3000
    table, link = rng.normal(size=8), rng.normal(size=4)
    factors = [((i, (i + 1) % count, count + i), table) for i in range(count)]
    factors += [((count + i, 2 * count + i), link) for i in range(count)]
    rbm = sx.to_rbm(sx.HBM.from_factors(count, 2 * count, factors))
    pair = log_output(sx.HBM.from_factors(2, 2, [((0, 1, 2), table), ((2, 3), link)]))
    x = rng.integers(0, 2, count)
    assert -rbm.free_energy(x) == pytest.approx(pair[2 * x + np.roll(x, -1)].sum(), rel=1e-5)


def test_large_results_are_sparse():
    edges = np.c_[np.arange(99_999), np.arange(1, 100_000)]
    dbm = sx.to_dbm(sx.Ising.from_arrays(np.zeros(100_000), edges, -1.0, n_visible=10))
    assert all(isinstance(matrix, SparseWeights) for matrix in dbm.weights)
    assert sum(len(matrix.values) for matrix in dbm.weights) == 2 * len(edges)


@pytest.mark.parametrize("target", ["dbm", "rbm", "ising", "boltzmann"])
@pytest.mark.parametrize("counts", [(2, 0), (2, 1), (0, 2)])
def test_machines_without_factors_convert(target, counts):
    found = sx.convert(sx.HBM.from_factors(*counts, []), target).machine
    assert logsumexp(log_weights(found.to_hbm())) == pytest.approx(sum(counts) * np.log(2))


def test_refusals_name_the_remedy():
    with pytest.raises(sx.TooLarge, match="fit"):
        sx.to_rbm(sx.square(sx.trotter(sx.tfim(nx.path_graph(40), 1.0), 0.1, 5)))
    clash = sx.HBM.from_factors(1, 0, [((0,), [0, np.inf]), ((0,), [np.inf, 0])])
    with pytest.raises(sx.InvalidInput):
        sx.to_dbm(clash)
    machine = random_machine(np.random.default_rng(0), 3, 0, [3])
    with pytest.raises(sx.InvalidInput, match="outside jit"):
        jax.jit(sx.to_dbm)(machine)
    for options in ({"epsilon": 0}, {"method": "best"}):
        with pytest.raises(sx.InvalidInput, match=next(iter(options))):
            sx.to_dbm(machine, **options)


def test_summing_out_keeps_states_whose_local_probability_underflows():
    bond = [0, 900.0, 900, 0]
    factors = [(pair, bond) for pair in ((0, 2), (2, 3), (3, 1))]
    machine = sx.HBM.from_factors(2, 2, [*factors, ((0,), [0, -1e3]), ((1,), [-1e3, 0])])
    found = sx.convert(machine, "rbm")
    assert_kept(found, layered_log_output(found.machine), log_output(machine), 1e-3)


@pytest.mark.parametrize("target", ["dbm", "rbm", "ising"])
@pytest.mark.filterwarnings("ignore:a table's energies differ")
def test_the_error_counts_the_rounding_of_huge_energies(target):
    def machine(height, shift=0.0):
        second = np.array([0, 1, 3, 0]) + shift
        return sx.HBM.from_factors(3, 0, [((0, 1), [0, height, 0.1, 2]), ((1, 2), second)])

    def output(converted):
        return (
            log_output(converted.to_hbm()) if target == "ising" else layered_log_output(converted)
        )

    for height in (1e15, 1e30):
        with pytest.raises(sx.InvalidInput, match="write huge energies as inf"):
            sx.convert(machine(height), target)
    found = sx.convert(machine(1e11), target)
    assert_kept(found, output(found.machine), log_output(machine(1e11)), 1e-3)
    shifted = sx.convert(machine(1.0, 1e15), target).machine.replace(offset=np.zeros(()))
    assert total_variation(output(shifted), log_output(machine(1.0))) < 1e-12


def test_zeros_in_a_dense_matrix_do_not_stop_summing_out():
    def dbm(size):
        return sx.DBM.from_arrays([np.eye(size)] * 2, [np.ones(size)] * 3)

    rbm, one = sx.to_rbm(dbm(20)), layered_log_output(dbm(1))
    assert rbm.n_hidden == 0
    assert_allclose(rbm.visible_bias, one[1] - one[0])
    assert_allclose(-rbm.offset, 20 * one[0])


@pytest.mark.parametrize("target", ["dbm", "rbm", "ising", "boltzmann"])
def test_diverged_weights_and_stacks_are_refused(target):
    rbm = sx.RBM.from_arrays(np.ones((2, 2)), np.ones(2), np.ones(2))
    with pytest.raises(sx.InvalidInput, match="NaN"):
        sx.convert(rbm.replace(weights=np.full((2, 2), np.nan)), target)
    with pytest.raises(sx.InvalidInput, match="stack"):
        sx.convert(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), rbm), target)


def test_a_wide_machine_gets_its_penalty_without_contraction(monkeypatch):
    machine = sx.square(sx.trotter(sx.xxz(sx.lattice(20)), 0.05, 72))
    monkeypatch.setattr(marginals, "_log_z", None)
    dbm, error = sx.convert(machine, "dbm")
    assert error <= 1e-3

    def log_weight(bits):
        visible, deep = bits[:20], bits[20:]
        fields = dbm.biases[1].copy()
        for weights, layer in (dbm.weights[0], visible), (dbm.weights[1].T, deep):
            entries = weights.values * layer[weights.pattern.rows]
            np.add.at(fields, weights.pattern.columns, entries)
        linear = visible @ dbm.biases[0] + deep @ dbm.biases[2]
        return linear + np.logaddexp(0, fields).sum() - dbm.offset

    full = np.ones(machine.n_nodes, int)
    expected = -machine.offset - sum(tables[:, -1].sum() for tables in machine.tables)
    assert log_weight(full) == pytest.approx(expected, abs=4e-3)
    # A world line may break at any factor, and all those states together must not matter.
    full[100] = 0
    assert log_weight(full) < expected - 2 * np.log(machine.topology.n_factors / 1e-4)
    assert np.abs(dbm.weights[1].values).max() < 60


@pytest.mark.parametrize("seed", range(3))
def test_a_penalty_without_contraction_keeps_the_distribution(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    hamiltonian = sx.xxz(sx.lattice(4), rng.uniform(0.5, 2, 3), rng.uniform(-1, 2, 3))
    machine = sx.square(sx.trotter(hamiltonian, 0.2, 3))
    monkeypatch.setattr(marginals, "_is_cheap", lambda *_: False)
    dbm, error = sx.convert(machine, "dbm")
    found, truth = (np.asarray(sx.exact.probabilities(m)) for m in (dbm, machine))
    assert np.abs(found - truth).sum() / 2 <= error <= 1e-3


def swap(sites, stay=0.9, hop=0.4):
    matrix = np.diag([1, stay, stay, 1.0])
    matrix[1, 2] = matrix[2, 1] = hop
    return PositiveOperator.from_matrix(sites, matrix)


def field(site, energy):
    return PositiveOperator.from_matrix([site], np.diag([1, np.exp(-energy)]))


def forbidden_share(machine, penalty, log_z):
    return np.expm1(float(log_z(sx.machines.soften(machine, penalty)) - log_z(machine)))


@pytest.mark.parametrize("seed", range(12))
def test_a_penalty_from_norms_holds_under_enumeration(seed):
    rng = np.random.default_rng(seed)
    matrices = rng.lognormal(0, 1, (3, 4, 4)) * (rng.random((3, 4, 4)) < 0.4)
    a, b, c = (
        PositiveOperator.from_matrix(sites, m + m.T + np.diag(rng.lognormal(1, 1, 4)))
        for sites, m in zip([(0, 1), (1, 2), (2, 0)], matrices, strict=True)
    )
    pull = field(1, rng.normal(0, 5))
    gates = [[swap((0, 1)), pull] * 3, [a, b, c], [c, a, pull, b]][seed % 3]
    amplitude = Circuit.from_operators(3, gates).to_hbm()
    for machine in amplitude, sx.square(amplitude):
        penalty = transfer_penalty(machine, 1e-3)
        assert penalty < 60
        assert forbidden_share(machine, penalty, lambda m: logsumexp(log_weights(m))) <= 1e-3


LAYERS = [swap((0, 1)), swap((1, 2))]
UP, DOWN = ([field(site, energy) for site in range(3)] for energy in (-1.0, 1.0))
ONE_WAY = PositiveOperator.from_matrix([0], [[1, 0], [1, 0.1]])
# In each, one broken factor gains a weight that grows with the circuit's length.
TRAPS = {
    "a field that turns round": (LAYERS + UP) * 40 + (LAYERS + DOWN) * 40,
    "a field that turns late": ([LAYERS[0], *UP]) * 60 + ([LAYERS[0], *DOWN]) * 25,
    "a field that turns early": ([LAYERS[0], *UP]) * 15 + ([LAYERS[0], *DOWN]) * 70,
    "a field at the very end": [LAYERS[0], *UP] * 40 + [field(0, 40.0), field(1, 40.0)],
    "a field at the very start": [field(0, 40.0), field(1, 40.0)] + [LAYERS[0], *UP] * 40,
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_penalty_from_norms_is_not_fooled_by_a_broken_period(name, x64):
    amplitude = Circuit.from_operators(3, TRAPS[name]).to_hbm()
    for machine in amplitude, sx.square(amplitude):
        assert forbidden_share(machine, 20, sx.exact.log_z) > 1e-3
        assert forbidden_share(machine, transfer_penalty(machine, 1e-3), sx.exact.log_z) <= 1e-3


def test_a_penalty_from_norms_needs_symmetry_and_a_true_square(x64):
    assert transfer_penalty(Circuit.from_operators(1, [ONE_WAY] * 9).to_hbm(), 1e-3) == np.inf
    up, down = (
        sx.square(Circuit.from_operators(3, [LAYERS[0], *pull] * 40).to_hbm())
        for pull in (UP, DOWN)
    )
    tables = [
        np.where(nodes.max(axis=1, keepdims=True) < 3 + up.n_hidden // 2, first, second)
        for (nodes, first), second in zip(up.groups, down.tables, strict=True)
    ]
    forged = up.replace(tables=tuple(tables))
    assert forbidden_share(forged, transfer_penalty(up, 1e-3), sx.exact.log_z) > 1
    assert transfer_penalty(forged, 1e-3) == np.inf


def xxz_in_fields(graph):
    rng, n_sites = np.random.default_rng(0), len(graph)
    strings = [("Z", (site,), rng.normal()) for site in range(0, n_sites, 2)]
    strings += [("ZZ", (0, n_sites // 2), 0.5)]
    return sx.xxz(graph, -1.0, 0.5) + sx.Hamiltonian.from_paulis(strings, n_sites)


@pytest.mark.parametrize("graph", [nx.path_graph(4), nx.cycle_graph(5), nx.star_graph(3)])
@pytest.mark.parametrize("model", [xxz_in_fields, lambda graph: sx.xxz(graph, -1.0, -2.0)])
def test_a_penalty_from_norms_hardly_grows_with_time(model, graph, x64):
    short, long = (sx.square(sx.trotter(model(graph), 0.1, n)) for n in (20, 400))
    penalty = transfer_penalty(short, 1e-4)
    assert forbidden_share(short, penalty, sx.exact.log_z) <= 1e-4
    assert transfer_penalty(long, 1e-4) < penalty + np.log(20) + 0.1 < 40


def test_a_long_contraction_still_runs_where_norms_prove_little(monkeypatch):
    monkeypatch.setattr(marginals, "_QUICK_WORK", 0)
    hop = swap((0, 1), 0.5, 0.5), swap((1, 2), 0.3, 0.6), swap((2, 0), 0.9, 0.8)
    machine = sx.square(Circuit.from_operators(3, hop * 100))
    assert transfer_penalty(machine, 1e-4) > 50
    assert np.abs(sx.to_dbm(machine).weights[1].values).max() < 45


def test_a_huge_penalty_is_refused_in_float32_and_right_in_float64(monkeypatch):
    monkeypatch.setattr(marginals, "_is_cheap", lambda *_: False)
    rng, count = np.random.default_rng(0), 600
    factors = [((i, i + 1), [0, rng.normal(), np.inf, rng.normal()]) for i in range(count)]
    factors += [((i, i + 1), [0, np.inf, 0, 0]) for i in range(count)]
    machine = sx.HBM.from_factors(2, count - 1, factors)
    with pytest.raises(sx.TooLarge, match="JAX_ENABLE_X64"):
        sx.to_dbm(machine)
    with jax.enable_x64(True):
        dbm, error = sx.convert(machine, "dbm")
        found = np.asarray(sx.exact.probabilities(dbm))
    odds = np.exp(-sum(table[3] for _, table in factors))
    assert np.abs(found - np.array([1, 0, 0, odds]) / (1 + odds)).sum() / 2 <= error <= 1e-3


@pytest.mark.parametrize("to", ["dbm", "rbm", "ising", "boltzmann"])
def test_huge_weights_made_in_float64_are_refused_in_float32(to, tmp_path):
    source = sx.HBM.from_factors(3, 0, [((0, 1, 2), [0, 0.3, 1e6, 0.1, 1e6, 0, 0.2, 0.5])])
    with pytest.warns(UserWarning, match="JAX_ENABLE_X64"):
        sx.convert(source, to)
    with jax.enable_x64(True):
        machine = sx.convert(source, to).machine
        later = sx.to_hbm(machine), sx.square(machine), sx.to_ising(machine), sx.to_dbm(machine)
        sx.save(tmp_path / "huge.stoq", machine)
        found = sx.exact.probabilities(sx.load(tmp_path / "huge.stoq"))
        np.testing.assert_allclose(found, sx.exact.probabilities(source), atol=1e-3)
    key = jax.random.key(0)
    for use in (
        lambda m: sx.load(tmp_path / "huge.stoq"),
        lambda m: m.energy(np.zeros(m.n_nodes)),
        lambda m: sx.sample(key, m, 1, hidden=True),
        lambda m: sx.run_chains(key, m, chains=1, sweeps=1),
        lambda m: sx.estimate_log_z(key, m),
        lambda m: sx.features(m, np.zeros(3)),
        lambda m: jax.jit(sx.exact.log_z)(m),
    ):
        for each in (machine, *later):
            with pytest.raises(sx.TooLarge, match="JAX_ENABLE_X64"):
                use(each)


def test_contradictions_in_a_wide_machine_are_refused():
    rng, differ = np.random.default_rng(0), [np.inf, 0, 0, np.inf]
    dense = [((i, j), rng.normal(0, 0.01, 4)) for i in range(40) for j in range(i)]

    def with_ring(length):
        ring = [((i, (i + 1) % length), differ) for i in range(length)]
        return sx.HBM.from_factors(40, 0, dense + ring)

    assert sx.to_dbm(with_ring(38)).n_visible == 40
    with pytest.raises(sx.InvalidInput, match="contradict"):
        sx.to_dbm(with_ring(39))
