"""What Lanczos iteration and world lines ask of an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stoqjax as sx
from benchmarks import h100
from stoqjax.ground.methods.protocol import Problem
from stoqjax.ground.methods.world_lines import _ensembles
from stoqjax.qmc.world_lines.runs import Level
from stoqjax.quantum import statevector
from stoqjax.quantum.imaginary_time import split
from stoqjax.quantum.observables import Observables
from stoqjax.runtime.random import seed_of
from stoqjax.runtime.runner import Runner

SEED = seed_of(jax.random.key(0))
FLOAT_SCATTER = r"= f\d+\[[^ ]* scatter\("


def test_lanczos_never_waits_and_holds_a_few_vectors():
    hamiltonian, found = sx.tfim(sx.lattice(4, 4), 3.0), []
    counts = h100.count(lambda: found.append(statevector.lowest(hamiltonian)))
    assert abs(found[0].energy - statevector.lowest(hamiltonian).energy) < 1e-10
    # It takes fewer than 64 iterations.
    assert 0 < counts.launches <= 64 * 7
    assert counts.waits == 0
    assert counts.memory <= 7 * (8 << 16)
    assert counts.uploaded <= 3.1 * (8 << 16)
    assert not counts.uses(r"f32\[\d{3}")


def test_a_time_step_of_a_state_vector_never_waits():
    splitting = split(sx.tfim(sx.lattice(4, 4), 3.0))
    counts = h100.count(lambda: statevector.evolve(splitting, 0.1, 10))
    assert 0 < counts.launches <= 10 * 12
    assert counts.waits == 0
    assert counts.memory <= 7 * (8 << 16)


@pytest.mark.parametrize("sides", [(4,), (8,), (5, 5)])
def test_world_lines_take_memory_in_proportion_to_their_state(sides):
    hamiltonian, runs = sx.tfim(sx.lattice(*sides), 1.0), []
    given = {"x": sx.Hamiltonian.from_paulis([("X", (1,), 1)]), "filling": jnp.mean}
    wanted = Observables.read(given, hamiltonian.n_sites, np.empty(0, int))

    def sweep_and_observe():
        ensembles = _ensembles(Problem(hamiltonian, wanted, None, SEED, "chains"), Runner())
        runs.append(ensembles._build(Level(0, 1)).run)
        runs[0].extend(4)

    counts = h100.count(sweep_and_observe)
    assert 0 < counts.launches <= 4 * 300
    assert counts.waits <= 4 * 2
    # World lines have 24 steps.
    assert counts.memory <= 50 * 25 * hamiltonian.n_sites * runs[0].n_chains
    assert not counts.uses(FLOAT_SCATTER)
