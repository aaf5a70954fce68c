import jax
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import stoqjax as sx
from stoqjax.quantum.connectivity import are_joined, dispersed
from stoqjax.quantum.frustration import classes
from stoqjax.quantum.projectors import ground_spaces
from stoqjax.runtime.random import Stream
from stoqjax.sampling import walk_matrix
from stoqjax.sampling.kernels.term_moves import TermMoves, Trail
from tests.oracles import PAULI, all_bits, dense_terms, log_weights
from tests.quantum.frustration_free import kink_terms, planted_terms, projection_of_plus
from tests.quantum.machines import random_machine

KEY = jax.random.key(0)
TRAP = [((0,), np.eye(2) - PAULI["X"]), ((0, 1), np.diag([0, 0, 0, 1.0]))]


def fits(bits, probabilities):
    counts = np.bincount(bits @ (1 << np.arange(bits.shape[1])[::-1]), minlength=len(probabilities))
    if counts[probabilities < 1e-14].any():
        return False
    expected, common = len(bits) * probabilities, len(bits) * probabilities > 5
    statistic = np.sum((counts - expected)[common] ** 2 / expected[common])
    return stats.chi2.sf(statistic, common.sum()) > 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_the_matrix_has_the_stationary_distribution_and_beta_times_the_gap(seed):
    terms = planted_terms(np.random.default_rng(seed), 5, 7)
    matrix, beta = walk_matrix(sx.Hamiltonian.from_terms(terms, 5))
    matrix, (state, gap) = matrix.toarray(), projection_of_plus(terms, 5)
    assert matrix.min() >= 0
    assert_allclose(matrix.sum(axis=1), 1)
    assert_allclose(state**2 @ matrix, state**2, atol=1e-12)
    levels = np.sort(np.linalg.eigvals(matrix).real)
    assert 1 - levels[-2] == pytest.approx(beta * gap)
    assert levels[0] > -1e-12
    shifted = dense_terms(terms, 5) - np.linalg.eigvalsh(dense_terms(terms, 5))[0] * np.eye(32)
    assert_allclose(matrix, (np.eye(32) - beta * shifted) * state / state[:, None], atol=1e-10)


def test_on_a_parent_hamiltonian_it_is_the_formula_of_section_8():
    machine = random_machine(np.random.default_rng(0), 5, 0, [1, 2, 2, 3])
    matrix, beta = walk_matrix(sx.parent_hamiltonian(machine, literal=True))
    energies, bits = -log_weights(machine), all_bits(5)
    one_flip = np.abs(bits[:, None] - bits).sum(axis=2) == 1
    truth = one_flip * beta * np.exp(-(energies - energies[:, None]) / 2)
    assert_allclose(matrix.toarray(), truth + np.diag(1 - truth.sum(axis=1)), atol=1e-12)


def test_the_compiled_walk_takes_the_steps_of_the_matrix():
    hamiltonian = sx.Hamiltonian.from_terms(planted_terms(np.random.default_rng(1), 4, 4), 4)
    kernel, count = TermMoves.plan(4, ground_spaces(hamiltonian), literal=True), 20_000

    def one_step(sweep):
        state = Trail(
            np.array([[1], [0], [1], [1], [0]], np.int8), np.zeros(1, np.int32), np.zeros(1)
        )
        stream = Stream.from_key(KEY, 1)
        return kernel.step(stream.at(sweep), state, np.ones(1))[0].bits[:4, 0]

    ends = np.asarray(jax.jit(jax.vmap(one_step))(np.arange(count)))
    matrix = walk_matrix(hamiltonian).matrix.toarray()
    assert fits(ends, np.linalg.matrix_power(matrix, kernel.updates)[0b1011])
    assert not fits(ends, np.linalg.matrix_power(matrix, kernel.updates + 1)[0b1011])


@pytest.mark.parametrize("literal", [False, True])
def test_samples_follow_the_ground_state(literal):
    terms = planted_terms(np.random.default_rng(2), 6, 8)
    samples = sx.walk(KEY, sx.Hamiltonian.from_terms(terms, 6), 20_000, literal=literal)
    state = projection_of_plus(terms, 6)[0]
    assert samples.visible.shape == (20_000, 6)
    assert samples.diagnostics.kernel == "walk"
    assert fits(samples.visible, state**2)
    assert not fits(samples.visible, state / state.sum())


def test_a_string_that_passes_every_local_test_is_still_left():
    assert fits(sx.walk(KEY, sx.Hamiltonian.from_terms(TRAP), 4000).visible, np.r_[1, 0, 1, 0] / 2)
    many = sx.Hamiltonian.from_terms([(np.add(s, 2 * i), m) for i in range(15) for s, m in TRAP])
    bits = sx.walk(KEY, many, 4000).visible
    assert not bits[:, 1::2].any()
    assert fits(bits[:, :8:2], np.full(16, 1 / 16))
    for hamiltonian in (sx.Hamiltonian.from_terms(TRAP), many):
        with pytest.raises(sx.InvalidInput, match="start"):
            sx.walk(KEY, hamiltonian, 10, start=np.arange(hamiltonian.n_sites) % 2)


def test_degenerate_spaces_give_the_projection_of_plus_or_one_class():
    hamiltonian = sx.Hamiltonian.from_terms(kink_terms(6))
    state = projection_of_plus(kink_terms(6), 6)[0]
    assert fits(sx.walk(KEY, hamiltonian, 20_000).visible, state**2)
    sector = state**2 * (all_bits(6).sum(axis=1) == 2)
    samples = sx.walk(KEY, hamiltonian, 10_000, start=[1, 0, 0, 1, 0, 0])
    assert fits(samples.visible, sector / sector.sum())
    with pytest.raises(sx.NotConverged, match="start="):
        sx.walk(KEY, sx.Hamiltonian.from_terms(kink_terms(30)), 10)


def test_frustration_is_refused_at_any_size():
    for n in (4, 40):
        with pytest.raises(sx.InvalidInput, match="minimises every term"):
            sx.walk(KEY, sx.tfim(nx.path_graph(n), 1.0), 10)
    biased_ring = sx.Hamiltonian.from_terms(kink_terms(20, ring=True))
    with pytest.raises(sx.InvalidInput, match="around loops"):
        sx.walk(KEY, biased_ring, 10, start=np.arange(20) % 2)
    with pytest.raises(sx.NotConverged, match="frustrated"):
        sx.walk(KEY, sx.tfim(nx.cycle_graph(21), 0.0, -1.0), 10, max_updates=1e7)


@pytest.mark.parametrize(("side", "start"), [(4, None), (4, [0] * 16), (6, None), (6, [0] * 36)])
def test_walkers_stuck_in_two_modes_do_not_pass(side, start):
    grid = nx.convert_node_labels_to_integers(sx.lattice(side, side))
    cold = sx.Ising.from_arrays(np.zeros(side**2), np.array(grid.edges), -2.0)
    with pytest.raises(sx.NotConverged, match="gap is small"):
        sx.walk(KEY, sx.parent_hamiltonian(cold), 100, start=start, max_updates=2e7)


def test_a_long_chain_has_its_known_correlations():
    edges = np.array(nx.path_graph(300).edges)
    parent = sx.parent_hamiltonian(sx.Ising.from_arrays(np.zeros(300), edges, -0.6))
    spins = 2.0 * sx.walk(KEY, parent, 4000).visible - 1
    for distance in (1, 4):
        found = np.mean(spins[:, distance:] * spins[:, :-distance])
        assert found == pytest.approx(np.tanh(0.6) ** distance, abs=6e-3)


def test_sites_that_no_term_holds_are_uniform_at_any_size():
    hamiltonian = sx.Hamiltonian.from_terms([TRAP[0], ((1,), np.diag([1.0, 0]))], 24)
    bits = np.asarray(sx.walk(KEY, hamiltonian, 4000, max_updates=1e7).visible)
    assert bits[:, 1].all()
    assert fits(bits[:, [0, 2, 22, 23]], np.full(16, 1 / 16))


def test_a_long_parity_has_its_share_of_plus():
    chain = sx.Hamiltonian.from_paulis([("XX", (i, i + 1), -1.0) for i in range(23)])
    odd = sx.walk(jax.random.key(1), chain, 20_000).visible.sum(axis=1) % 2
    assert odd.mean() == pytest.approx(0.5, abs=0.012)


def test_walkers_that_differ_in_a_long_parity_do_not_pass():
    # Each term is minimised by the product of (1, 0.9) on each site, within either parity.
    blocks = np.array([[1, 0, 0, 0.81], [0, 1, 1, 0]])
    term = np.eye(4) - sum(np.outer(block, block) / (block @ block) for block in blocks)
    ring = sx.Hamiltonian.from_terms([((i, (i + 1) % 24), term) for i in range(24)])
    with pytest.raises(sx.NotConverged, match=r"parity.*start="):
        sx.walk(KEY, ring, 100)
    bits = sx.walk(KEY, ring, 4000, start=np.arange(24) == 0).visible
    assert (bits.sum(axis=1) % 2).all()
    assert bits.mean() == pytest.approx(0.81 / 1.81, abs=0.01)


@pytest.mark.parametrize(
    ("flip", "charge"),
    [
        ((0b000, 0b111), lambda ones: ones % 3),
        ((0b00, 0b11), lambda ones: ones % 2),
        ((0b0, 0b1), lambda ones: 0),
        ((0b01, 0b10), lambda ones: ones),
    ],
)
def test_strings_are_joined_only_if_they_share_their_charges(flip, charge):
    def joining(pair, width):
        term = np.zeros((2**width, 2**width))
        term[np.ix_(pair, pair)] = [[1, -1], [-1, 1]]
        return [(tuple(range(i, i + width)), term) for i in range(8 - width)]

    terms = joining((1, 2), 2) + joining(flip, max(flip).bit_length())
    spaces = ground_spaces(sx.Hamiltonian.from_terms(terms))
    for pair in np.random.default_rng(0).integers(0, 2, (40, 2, 7)):
        found = are_joined(np.random.default_rng(0), spaces, pair.astype(np.int8))
        assert found == (charge(pair[0].sum()) == charge(pair[1].sum()))


@pytest.mark.parametrize("seed", range(8))
def test_joined_and_dispersed_strings_match_enumeration(seed):
    rng = np.random.default_rng(seed)
    terms = planted_terms(rng, 8, 3 + seed // 2, hopping=seed % 2)
    spaces = ground_spaces(sx.Hamiltonian.from_terms(terms, 8))
    labels, strings = classes(8, spaces).labels, all_bits(8).astype(np.int8)
    for first, second in rng.integers(0, 256, (10, 2)):
        assert are_joined(rng, spaces, strings[labels == labels[first]])
        assert are_joined(rng, spaces, strings[[first, second]]) == (
            labels[first] == labels[second]
        )
        spread = dispersed(rng, spaces, strings[first], 32) @ (1 << np.arange(8)[::-1])
        assert (labels[spread] == labels[first]).all()
        assert (spread != first).any() == (np.sum(labels == labels[first]) > 1)


def test_classes_that_share_every_additive_charge_do_not_pass():
    # Ones come, go and hop, but for a parity. Site 0 flips alone only if site 24 holds a 1,
    # which it never does. So no sum over sites is kept by every flip.
    blocks = np.array([[1, 0, 0, 0.81], [0, 1, 1, 0]])
    pairs = np.eye(4) - sum(np.outer(block, block) / (block @ block) for block in blocks)
    gated = np.kron(np.diag([0, 1.0]), np.outer([0.9, -1], [0.9, -1]))
    terms = [((i, (i + 1) % 24), pairs) for i in range(24)]
    terms += [((24,), np.diag([0, 1.0])), ((24, 0), gated)]
    with pytest.raises(sx.NotConverged, match=r"join all walkers.*start="):
        sx.walk(KEY, sx.Hamiltonian.from_terms(terms), 100)


def test_a_large_class_with_constrained_flips_is_proved_to_be_one():
    grid = nx.convert_node_labels_to_integers(sx.lattice(8, 8))
    hard_core = sx.HBM.from_factors(64, 0, [(edge, [0, 0, 0, np.inf]) for edge in grid.edges])
    found = sx.walk(KEY, sx.parent_hamiltonian(hard_core), 4000).visible.mean(axis=0)
    assert_allclose(found, sx.exact.marginals(hard_core), atol=0.035)
