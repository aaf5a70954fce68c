"""A weak coupling between all pairs of sites, which ties nearly free clusters together for a while.

Sweeps cannot build up the correlation of two far clusters from nothing: a flipped cluster leaves
the basis before the sweep has reached the other. But they can wear one down. So the clusters are
first tied, and then let go.
"""

import numpy as np
from jaxtyping import Int

from stoqjax.mps.operators import IDENTITY, MPO, OWN
from stoqjax.mps.strings import PAULI

# In units of the largest coupling. Each tie lets go of the clusters that cost more to flip.
STRENGTHS = 1e-5, 1e-7, 1e-9, 1e-11


def tied(mpo: MPO, bits: Int[np.ndarray, " places"], strength: float) -> MPO:
    """With `-strength * s[i] s[j] Z[i] Z[j]` on the pairs within each part that flips on its own.

    `s` are the spins of `bits`, an ordered state, so that the terms of a cluster do not cancel.
    """
    size, basis = len(mpo.tensors), mpo.symmetry.basis
    spin = (basis.T @ PAULI[1] @ basis).round()
    weights = np.sqrt(abs(strength)) * (1 - 2 * bits)
    crosses = [int(not mpo.flips_apart(cut)) for cut in range(size + 1)]
    tensors = []
    for place, tensor in enumerate(mpo.tensors):
        enters, leaves = crosses[place : place + 2]
        made = np.pad(tensor, ((0, enters), (0, leaves), (0, 0), (0, 0)))
        if leaves:
            made[IDENTITY, -1] = weights[place] * spin
        if enters:
            made[-1, OWN] = -np.sign(strength) * weights[place] * spin
        if enters and leaves:
            made[-1, -1] = np.eye(2)
        tensors.append(made)
    shifts = [own + (1,) * count for own, count in zip(mpo.shifts, crosses, strict=True)]
    return mpo._replace(tensors=tensors, shifts=shifts)
