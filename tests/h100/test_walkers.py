"""What guided walkers ask of an H100."""

import jax
import numpy as np

import stoqjax as sx
from benchmarks import h100
from stoqjax.qmc.projection.population import Population, first_size
from stoqjax.quantum.local_energy import Amplitude, scaled
from stoqjax.runtime.random import seed_of
from stoqjax.runtime.runner import Runner

SEED = seed_of(jax.random.key(0))
FLOAT_SCATTER = r"= f\d+\[[^ ]* scatter\("


def test_walkers_wait_once_in_many_jumps():
    local, sizes = scaled(sx.tfim(sx.lattice(6, 6), 3.0)).local, []

    def leg():
        sizes.append(first_size(local, 36))
        guide, spins = Amplitude(np.zeros(36), np.zeros((36, 36))), np.ones((36, *sizes), np.int8)
        Population(local, guide, spins, SEED, Runner()).advance(0.1, 1)

    counts = h100.count(leg)
    # One turn of the open loop is 16 jumps.
    assert counts.open_loops == 1
    assert 16 < counts.launches <= 16 * 10 + 30
    assert counts.memory <= 40 * 36 * sizes[0]
    assert not counts.uses(FLOAT_SCATTER)
