"""A spin model in a uniform transverse field: its Hamiltonian, and reads of its thermal state."""

import math
from functools import partial

import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.machines import Ising
from stoqjax.quantum.hamiltonian import Hamiltonian, pauli_terms
from stoqjax.quantum.statevector.thermal import MAX_BLOCK
from stoqjax.runtime.random import next_key
from stoqjax.sampling import Samples

# Callers draw dozens of times, and past so many qubits diagonalising each time is the slower way.
MOST_DIAGONALISED = 10
# The work allowed for one draw: in all, and for each qubit of each read.
_UPDATES, _UPDATES_PER_BIT = 2e10, 2000
_SLICES_PER_FIELD = 4


def transverse_hamiltonian(ising: Ising, field: float) -> Hamiltonian:
    """`E - field sum X`, without the constant. A spin is -Z, so its bits are the model's."""
    sites, h, J = np.arange(ising.n_nodes)[:, None], np.asarray(ising.h), np.asarray(ising.J)
    terms = (
        ("X", sites, np.full(ising.n_nodes, -float(field))),
        ("Z", sites[h != 0], -h[h != 0]),
        ("ZZ", ising.edges[J != 0], J[J != 0]),
    )
    batches = [pauli_terms(letters, at, sizes, "term {}".format) for letters, at, sizes in terms]
    return Hamiltonian.from_batches(batches, ising.n_nodes)


def thermal_shots(ising: Ising, field: float, count: int, rng: np.random.Generator) -> Samples:
    """Measurements of `exp(-E + field sum X)`. Raises `NotConverged` if world lines do not mix."""
    from stoqjax.ground.measurement import shots

    limit = _UPDATES + _UPDATES_PER_BIT * count * ising.n_nodes
    hamiltonian = transverse_hamiltonian(ising, field)
    draw = partial(shots, next_key(rng), hamiltonian, count, 1.0, max_updates=limit, progress=False)
    if ising.n_nodes > MOST_DIAGONALISED:
        try:
            return draw(method="chains")
        except NotConverged:
            if 1 << ising.n_nodes > MAX_BLOCK:
                raise
            return draw(method="exact")
    return draw()


def sliced(ising: Ising, field: float) -> Ising:
    """Suzuki's classical model of that state, in coarse steps. Its first nodes are one slice."""
    n_nodes, n_slices = ising.n_nodes, max(2, math.ceil(_SLICES_PER_FIELD * field))
    nodes = np.arange(n_slices * n_nodes)
    within = (ising.edges + n_nodes * np.arange(n_slices)[:, None, None]).reshape(-1, 2)
    between = np.stack([nodes, np.roll(nodes, n_nodes)], axis=1)
    stiffness = np.full(len(nodes), math.log(math.tanh(field / n_slices)) / 2)
    h, J = (np.tile(weights, n_slices) / n_slices for weights in (ising.h, ising.J))
    return Ising.from_arrays(h, np.concatenate([within, between]), np.append(J, stiffness))
