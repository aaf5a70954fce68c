import unittest

import dimod
import numpy as np
import pytest
from dwave.system import EmbeddingComposite

import stoqjax as sx
from tests.dwave.helpers import all_states, chances, energies, fits, random_rbm

RNG = np.random.default_rng(0)
EDGES = [(0, 1), (2, 1), (1, 0), (3, 2)]
PAIRWISE = {
    "rbm": random_rbm(3, 2),
    "dbm": sx.DBM.from_arrays(RNG.normal(size=(2, 2, 2)), RNG.normal(size=(3, 2)), 0.7),
    "ising": sx.Ising.from_arrays(
        RNG.normal(size=5), EDGES, RNG.normal(size=4), 2.0, labels="zyxwv"
    ),
    "bits": sx.BoltzmannMachine.from_arrays(RNG.normal(size=4), EDGES, RNG.normal(size=4), -1.0),
    "tables": sx.HBM.from_factors(2, 1, [((2, 0), RNG.normal(size=4)), ((1,), [0.3, 2.0])]),
}


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
@pytest.mark.parametrize("name", PAIRWISE)
def test_energies_and_labels_survive_the_round_trip(name, vartype):
    machine = PAIRWISE[name]
    labels = getattr(machine, "labels", None) or tuple(range(machine.n_nodes))
    bqm, states = sx.dwave.to_bqm(machine, vartype), all_states(machine.n_nodes)
    values = 2 * states - 1 if vartype == "SPIN" else states
    np.testing.assert_allclose(
        bqm.energies((values, labels)), energies(machine, states), atol=1e-12
    )
    back = sx.dwave.from_bqm(bqm, n_visible=machine.n_visible)
    assert (back.labels, back.n_visible) == (labels, machine.n_visible)
    np.testing.assert_allclose(energies(back, states), energies(machine, states), atol=1e-12)


def test_higher_orders_and_forbidden_states_keep_their_distribution_and_log_z():
    table = np.append(RNG.normal(size=7), np.inf)
    machine = sx.HBM.from_factors(3, 0, [((0, 2, 1), table)])
    found = dimod.ExactSolver().sample(sx.dwave.to_bqm(machine))
    bits = found.record.sample[:, [found.variables.index(node) for node in range(3)]] > 0
    weights = np.bincount(bits @ [4, 2, 1], np.exp(-found.record.energy))
    assert np.abs(weights / weights.sum() - chances(machine)).sum() / 2 < 1e-3
    assert weights.sum() == pytest.approx(np.exp(-table).sum(), rel=2e-3)


def test_named_variables_become_the_visible_ones():
    bqm = dimod.BQM.from_ising({"a": 1, "b": 2, "c": 3}, {("a", "c"): -1})
    machine = sx.dwave.from_bqm(bqm, visible=["c"])
    assert (machine.labels[0], machine.n_visible, machine.h[0]) == ("c", 1, 3)
    for fault in {"visible": ["d"]}, {"visible": "aa"}, {"visible": "a", "n_visible": 1}:
        with pytest.raises(sx.InvalidInput, match="visible"):
            sx.dwave.from_bqm(bqm, **fault)
    with pytest.raises(sx.InvalidInput, match="finite"):
        sx.dwave.from_bqm(dimod.BQM.from_ising({"a": np.nan}, {}))


@pytest.mark.parametrize("sweeps", [None, 50])
def test_gibbs_sampler_is_boltzmann_at_the_beta_asked_for(rbm, sweeps):
    bqm, options = sx.dwave.to_bqm(rbm, "BINARY"), {"num_sweeps": sweeps, "seed": 1}
    found = sx.dwave.GibbsSampler().sample(2 * bqm, num_reads=4000, beta=0.5, **options)
    dimod.testing.assert_sampleset_energies(found.truncate(20), 2 * bqm)
    assert fits(rbm, found.record.sample[:, :4])
    colder = sx.dwave.GibbsSampler().sample(2 * bqm, num_reads=4000, **options)
    assert not fits(rbm, colder.record.sample[:, :4])


def test_both_samplers_have_dimods_interfaces():
    qpu = sx.dwave.SimulatedQPU(size=1)
    dimod.testing.assert_sampler_api(sx.dwave.GibbsSampler())
    dimod.testing.assert_sampler_api(qpu)
    dimod.testing.assert_structured_api(qpu)


def embedded_simulator():
    return EmbeddingComposite(sx.dwave.SimulatedQPU(size=1, seed=0))


@dimod.testing.load_sampler_bqm_tests(sx.dwave.GibbsSampler)
@dimod.testing.load_sampler_bqm_tests(embedded_simulator)
class TestConformance(unittest.TestCase):
    pass
