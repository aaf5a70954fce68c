"""Small machines, an oracle by enumeration, and a thermal mock that shares no code with ours."""

import itertools

import dimod
import jax
import numpy as np
from dwave.samplers import TreeDecompositionSampler
from dwave.system.testing import MockDWaveSampler
from scipy import stats

import stoqjax as sx

KEY = jax.random.key(0)
TRIANGLE = sx.Ising.from_arrays([0.3, -0.2, 0.1], [(0, 1), (1, 2), (0, 2)], [0.8, -0.6, 0.7])


def random_rbm(n_visible, n_hidden, size=1.5, seed=0):
    rng = np.random.default_rng(seed)
    weights = size * rng.normal(size=(n_visible, n_hidden))
    a, b = (0.5 * rng.normal(size=weights.shape[1 - i]) - weights.sum(axis=i) / 2 for i in (1, 0))
    return sx.RBM.from_arrays(weights, a, b)


def all_states(n_nodes):
    return np.array(list(itertools.product((0, 1), repeat=n_nodes)), np.int8)


def energies(machine, states):
    hbm = sx.to_hbm(machine)
    total = np.full(len(states), float(hbm.offset))
    for nodes, tables in hbm.groups:
        index = states[:, nodes] @ (1 << np.arange(nodes.shape[1])[::-1])
        total += np.asarray(tables)[np.arange(len(nodes)), index].sum(axis=1)
    return total


def chances(machine, beta=1.0):
    energy = energies(machine, all_states(machine.n_nodes))
    weights = np.exp(-beta * (energy - energy.min()))
    return weights / weights.sum()


def exact_reads(machine, n, beta=1.0, seed=0):
    rows = np.random.default_rng(seed).choice(2**machine.n_nodes, n, p=chances(machine, beta))
    return all_states(machine.n_nodes)[rows]


def fits(machine, visible):
    """Whether a chi-square test at 1e-4 accepts these visible states."""
    expected = len(visible) * chances(machine).reshape(2**machine.n_visible, -1).sum(axis=1)
    codes = visible @ (1 << np.arange(machine.n_visible)[::-1])
    counts, common = np.bincount(codes, minlength=len(expected)), expected > 5
    squares = ((counts - expected)[common] ** 2 / expected[common]).sum()
    rare_ones_fit = counts[~common].sum() <= 10 + 2 * expected[~common].sum()
    return rare_ones_fit and stats.chi2.sf(squares, max(common.sum() - 1, 1)) > 1e-4


class ThermalMock(MockDWaveSampler):
    """Exact samples by Ocean's own solver, with ranges checked and columns shuffled."""

    def __init__(self, beta, topology_type="chimera", topology_shape=(3, 3, 4), fails=(), **more):
        super().__init__(topology_type=topology_type, topology_shape=list(topology_shape), **more)
        self.beta, self.fails, self.jobs = beta, fails, []
        self.rng = np.random.default_rng(0)

    @dimod.bqm_structured
    def sample(self, bqm, num_reads=1, auto_scale=True, answer_mode="histogram", **parameters):
        self.jobs.append((bqm, {"num_reads": num_reads} | parameters))
        if len(self.jobs) in self.fails:
            raise self.fails[len(self.jobs)]
        sums = [sum(bqm.adj[qubit].values()) for qubit in bqm.variables]
        for values, name in (
            (bqm.linear.values(), "h_range"),
            (bqm.quadratic.values(), "extended_j_range"),
            (sums, "per_qubit_coupling_range"),
            ([num_reads], "num_reads_range"),
        ):
            low, high = self.properties[name]
            assert all(low <= value <= high for value in values), name
        assert not auto_scale
        found = TreeDecompositionSampler().sample(
            bqm, num_reads=num_reads, beta=self.beta, marginals=False, seed=self.rng.integers(2**31)
        )
        found = dimod.keep_variables(found, self.rng.permutation(found.variables).tolist())
        return found if answer_mode == "raw" else found.aggregate()


def thermal_chances(machine, beta, field):
    """The diagonal of `exp(-beta (E - field sum X))`, by dense diagonalisation."""
    states = all_states(machine.n_nodes)
    flips = np.abs(states[:, None] - states[None]).sum(axis=2) == 1
    levels, vectors = np.linalg.eigh(np.diag(energies(machine, states)) - field * flips)
    weights = vectors**2 @ np.exp(-beta * (levels - levels[0]))
    return weights / weights.sum()


def thermal_reads(machine, n, beta, field, seed=0):
    p = thermal_chances(machine, beta, field)
    return all_states(machine.n_nodes)[np.random.default_rng(seed).choice(len(p), n, p=p)]
