"""Random Hamiltonians through every arrow, against dense diagonalisation."""

import networkx as nx
import numpy as np
import pytest
from scipy.special import logsumexp

import stoqjax as sx
from tests.ground.test_state import distance
from tests.oracles import PAULI, dense_terms, random_terms
from tests.quantum.frustration_free import kink_terms, planted_terms, projection_of_plus
from tests.quantum.machines import degrees, layered_log_output

N_SITES = 4
KINDS = ["stoquastic", "degenerate", "free", "free and degenerate"]


def random_case(kind, seed):
    """Terms on up to three sites, the projection of |+> on their ground space, and its gap."""
    rng = np.random.default_rng(seed)
    if kind == "stoquastic":
        terms = random_terms(rng, N_SITES, 2)
    elif kind == "degenerate":
        # Site 0 never flips. Its two sectors differ by a flip of site 1, and so have equal energy.
        swap = np.kron(PAULI["X"], np.eye(2))
        inner = dense_terms(random_terms(rng, 2, 1, locality=2), 2)
        turned = swap @ inner @ swap
        controlled = np.kron(np.diag([1, 0]), inner) + np.kron(np.diag([0, 1]), turned)
        terms = [((0, 1, 2), controlled), ((2, 3), dense_terms(random_terms(rng, 2, 1, 2), 2))]
    else:
        terms = planted_terms(rng, N_SITES, 4, hopping=kind != "free")
    hamiltonian = sx.Hamiltonian.from_terms(terms, N_SITES)
    assert sx.is_frustration_free(hamiltonian) == kind.startswith("free")
    return hamiltonian, *projection_of_plus(terms, N_SITES)


def variation(machine, state):
    return np.abs(np.asarray(sx.exact.probabilities(machine)) - state**2).sum() / 2


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_each_machine_is_within_its_stated_error(kind, seed, literal, x64):
    hamiltonian, truth, _ = random_case(kind, seed)
    state = sx.ground_state(hamiltonian, 0.02, literal=literal)
    assert (state.step == np.inf) == kind.startswith("free")
    assert distance(state, truth) <= state.error.value + 1e-12 <= 0.02
    assert variation(state.distribution, truth) <= state.error.value + 1e-10
    method = "paper" if literal else None
    for target in ("dbm", "ising"):
        machine, error = sx.convert(state.distribution, target, 1e-3, method=method)
        assert variation(machine, truth) <= state.error.value + error + 1e-9
    rbm, error = sx.convert(state.distribution, "rbm", 1e-3, method=method)
    output = layered_log_output(rbm)
    found = np.abs(np.exp(output - logsumexp(output)) - truth**2).sum() / 2
    assert found <= state.error.value + error + 1e-9


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_certified_errors_are_never_exceeded(kind, seed):
    hamiltonian, truth, gap = random_case(kind, seed)
    sharp = {"overlap": truth.sum() / 2 ** (N_SITES / 2), "literal": True}
    for epsilon, options in ((0.3, sharp), (0.05, {}), (0.3, {"projectors": False})):
        state = sx.ground_state(hamiltonian, epsilon, "l2", gap=gap, **options)
        assert state.error.kind == "certified"
        assert distance(state, truth) <= state.error.value <= epsilon * (1 + 1e-12)


@pytest.mark.parametrize("kind", ["stoquastic", "free"])
def test_the_literal_form_has_the_counts_of_the_theorems(kind):
    hamiltonian = random_case(kind, 0)[0]
    widths = [len(sites) for sites, _ in hamiltonian.terms]
    state, k = sx.ground_state(hamiltonian, 0.05, literal=True), max(widths)
    uses = state.n_steps * (2 if kind == "stoquastic" else 1)
    count = uses * len(widths)
    assert len(state.circuit) == count > 0  # Lemmas 1 and 2
    assert all(operator.matrix.min() > 0 for operator in state.circuit.operators)
    for copies, machine in enumerate([state.wavefunction, state.distribution], 1):  # Lemmas 3, 4
        assert machine.n_hidden == copies * uses * sum(widths) <= copies * k * count
        assert machine.topology.n_factors == copies * count
        assert machine.topology.factors[-1].shape[1] == 2 * k
        assert degrees(machine).max() == 2
    dbm = sx.to_dbm(machine, method="paper")  # Theorems 4 and 5
    assert dbm.sizes[1] <= 4**k * 2 * count
    assert dbm.sizes[::2] == (N_SITES, machine.n_hidden)
    assert degrees(dbm).max() <= 2 ** (2 * k + 1)


@pytest.mark.parametrize("corollary", [1, 2])
def test_each_term_of_a_large_parent_annihilates_the_state(corollary):
    state = sx.ground_state(sx.tfim(nx.path_graph(3), 1.0), 0.05, literal=corollary == 1)
    machine = state.distribution if corollary == 1 else sx.to_dbm(state.distribution).to_hbm()
    parent = sx.parent_hamiltonian(machine, literal=True)
    assert parent.n_sites == machine.n_nodes > 12
    widest = 4 * 2 if corollary == 1 else degrees(machine).max() + 1
    assert max(len(sites) for sites, _ in parent.terms) <= widest

    def log_amplitudes(bits):
        places = [1 << np.arange(nodes.shape[1])[::-1] for nodes in machine.topology.factors]
        parts = zip(machine.groups, places, strict=True)
        return -sum(t[np.arange(len(t)), bits[:, n] @ p].sum(axis=1) for (n, t), p in parts) / 2

    for bits in np.random.default_rng(0).integers(0, 2, (3, machine.n_nodes)):
        for sites, matrix in parent.terms:
            shifts = np.arange(len(sites))[::-1]
            row = matrix[bits[list(sites)] @ (1 << shifts)]
            strings = np.tile(bits, (np.count_nonzero(row), 1))
            strings[:, sites] = np.flatnonzero(row)[:, None] >> shifts & 1
            logs = log_amplitudes(strings)
            parts = row[row != 0] * np.exp(logs - logs.max())
            assert abs(parts.sum()) <= 1e-9 * np.abs(parts).sum()


def test_the_eight_site_chain_needs_few_operators():
    chain, gap = sx.tfim(nx.path_graph(8), 1.0), 4 * np.sin(np.pi / 34)
    assert len(sx.ground_state(chain, 1e-2, "l2").circuit) <= 420
    certified = sx.ground_state(chain, 1e-2, "l2", gap=gap)
    assert len(certified.circuit) <= 30_000
    assert distance(certified, projection_of_plus(chain.terms, 8)[0]) <= certified.error.value


@pytest.mark.parametrize("literal", [False, True])
@pytest.mark.parametrize("terms", [kink_terms(5), sx.tfim(nx.path_graph(5), [1, 2, 0, 1, 1]).terms])
def test_the_size_is_known_before_building(terms, literal):
    hamiltonian, options = sx.Hamiltonian.from_terms(terms), {"gap": 0.1, "literal": literal}
    size, state = (f(hamiltonian, 0.3, **options) for f in (sx.ground_state_size, sx.ground_state))
    machine = state.distribution
    built = len(state.circuit), machine.n_hidden, machine.topology.n_factors
    assert size == (state.n_steps, *built, state.error)


def test_a_size_past_the_limit_can_be_asked_for_but_not_built():
    hamiltonian = sx.tfim(nx.cycle_graph(2000), 2.0)
    assert sx.ground_state_size(hamiltonian, gap=2.0).n_operators > 2**28
    with pytest.raises(sx.TooLarge, match="overlap"):
        sx.ground_state(hamiltonian, gap=2.0)


def test_estimated_sweeps_cover_the_true_error():
    ring = np.array(nx.cycle_graph(17).edges)
    ising = sx.Ising.from_arrays(np.full(17, 0.1), ring, -0.6)
    state = sx.ground_state(sx.parent_hamiltonian(ising), 0.03, "l2", verified_sites=0)
    assert (state.step, state.error.kind) == (np.inf, "estimated")
    assert distance(state, np.sqrt(np.asarray(sx.exact.probabilities(ising), float))) <= 0.03


@pytest.mark.parametrize(
    "options",
    [
        {"gap": 9.0},
        {"gap": -1},
        {"overlap": 0.999, "gap": 0.1},
        {"unique": True},
        {"projectors": True},
    ],
)
def test_false_promises_are_refused(options):
    with pytest.raises(sx.InvalidInput, match=next(iter(options))):
        sx.ground_state(sx.tfim(nx.path_graph(4), 1.0), **options)


def test_frustration_that_only_a_large_patch_shows_is_refused():
    bonds = [((i, i + 1), np.diag([0, 1.0, 1, 0])) for i in range(29)]
    pins = [((0,), np.diag([1.0, 0])), ((14,), np.diag([0, 1.0]))]
    hamiltonian = sx.Hamiltonian.from_terms([*bonds, *pins, ((28, 29), -np.ones((4, 4)))])
    with pytest.raises(sx.InvalidInput, match="frustration-free"):
        sx.ground_state(hamiltonian, projectors=True)
