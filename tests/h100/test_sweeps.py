"""What the built-in kernels ask of an H100."""

import jax
import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from benchmarks import h100
from benchmarks.spin_models import spin_model
from stoqjax.runtime.hardware import VARIABLE
from stoqjax.sampling import plan_kernel
from tests.sampling.models import hypergraph_with_hubs, random_ising, torus

KEY, CHAINS, SWEEPS = jax.random.key(0), 256, 1000
# Launches that start and end a call.
SET_UP = 100
FLOAT_SCATTER_ADD = r"= f32\[[^\n]* scatter\([^\n]*scatter-add"


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setenv(VARIABLE, "accelerator")


def counted(machine, kernel):
    """The counts of a run, the colours of its sweep, and the bytes for each bit of its state."""
    plan = plan_kernel(machine, kernel)

    def run(key, machine):
        return sx.run_chains(key, machine, chains=CHAINS, sweeps=SWEEPS, kernel=plan)

    counts = h100.count_jitted(run, KEY, machine)
    colours = sum(len(run.positions) for run in plan.sweep.tapes)
    return counts, colours, counts.memory / (CHAINS * machine.n_nodes)


@pytest.mark.parametrize(
    ("build", "most_colours"),
    [
        pytest.param(lambda: random_ising(spin_model("pegasus", [6]).factors), 4, id="pegasus"),
        pytest.param(
            lambda: random_ising(nx.barabasi_albert_graph(2000, 2, 0).edges), 3, id="hubs"
        ),
        pytest.param(lambda: random_ising(nx.star_graph(10_000).edges), 2, id="star"),
        pytest.param(lambda: random_ising(nx.complete_graph(40).edges), 40, id="complete"),
        pytest.param(lambda: hypergraph_with_hubs(1000, 1000, [1, 2, 3, 4]), 12, id="hypergraph"),
    ],
)
def test_a_gibbs_sweep_takes_three_launches_a_colour(build, most_colours):
    counts, colours, size = counted(build(), "gibbs")
    assert colours <= most_colours
    assert counts.launches <= SWEEPS * (3 * colours + 2) + SET_UP
    assert counts.waits == 0
    assert size < 12
    assert not counts.uses(r"opt-barrier|c64\[")


def test_a_plain_call_takes_two_launches_a_colour_and_never_waits():
    machine = torus(16)
    counts = h100.count(lambda: sx.run_chains(KEY, machine, chains=32, sweeps=99))
    assert counts.launches <= 99 * (2 * 2 + 2) + SET_UP
    assert counts.waits == 0


def test_a_traced_number_of_sweeps_runs_in_blocks_without_waits():
    machine = torus(16)

    def run(key, sweeps):
        return sx.run_chains(key, machine, chains=32, sweeps=sweeps)

    counts = h100.count_jitted(run, KEY, np.int32(SWEEPS))
    # Each open loop is counted for one turn, in which one of them makes 100 sweeps or more.
    assert counts.open_loops <= 4
    assert counts.launches >= 100 * 2 * 2


def test_paths_of_512_nodes_take_60_launches_a_colour():
    nodes = np.arange(8 * 512).reshape(8, 512)
    along = np.stack([nodes[:, :-1], nodes[:, 1:]], -1).reshape(-1, 2)
    across = np.stack([nodes, np.roll(nodes, 1, 0)], -1).reshape(-1, 2)
    couplings = np.repeat([-2.0, -0.05], [len(along), len(across)])
    machine = sx.Ising.from_arrays(np.zeros(nodes.size), np.r_[along, across], couplings)
    assert plan_kernel(machine, "paths").paths.lengths.tolist() == [512] * 8
    counts, colours, size = counted(machine, "paths")
    assert colours == 2
    assert counts.launches <= SWEEPS * 60 * colours
    assert counts.waits == 0
    assert size < 32


def test_a_cluster_move_has_one_open_loop_and_adds_no_floats_by_scatter():
    machine = sx.square(sx.trotter(sx.xxz(nx.cycle_graph(8)), 0.2, 8))
    counts, _, size = counted(machine, "cluster")
    assert counts.open_loops == SWEEPS
    assert counts.launches <= SWEEPS * 250
    assert size < 100
    assert not counts.uses(FLOAT_SCATTER_ADD)
    # The pattern does find such additions.
    plain = h100.count_jitted(lambda x, i: x.at[i].add(x), np.ones(9, "f"), np.ones(9, "i"))
    assert plain.uses(FLOAT_SCATTER_ADD)
