"""Whether world-line and cluster moves can reach every state."""

import numpy as np

from stoqjax.arrays import bit_table
from stoqjax.errors import NotConverged
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.circuit import Circuit, flipped_sites
from stoqjax.quantum.imaginary_time import Splitting
from stoqjax.quantum.scales import site_scales
from stoqjax.quantum.statevector import MAX_SITES

REMEDY = f"use method='exact', which takes up to {MAX_SITES} sites"


def share_single_flips(stoquastic: Hamiltonian) -> Hamiltonian:
    """The same operator, with half of each single flip moved into the terms that flip more sites.

    Their time steps then have no zeros, so one world line can move without the others.
    """
    batches = stoquastic.batches()
    matrices = [batch.matrices.copy() for batch in batches]
    givers: list[tuple] = []
    takers: list[tuple] = []
    for batch, own in zip(batches, matrices, strict=True):
        flips, states = flipped_sites(batch.signs), np.arange(own.shape[1])
        for position, flipping in enumerate(flips.T):
            partners = states ^ 1 << (flips.shape[1] - 1 - position)
            for role, chosen in ((givers, flips.sum(axis=1) == 1), (takers, flips.sum(axis=1) > 1)):
                rows = np.flatnonzero(flipping & chosen)
                role.append((own, (rows[:, None], states, partners), batch.sites[rows, position]))
    pool, n_takers = np.zeros((2, stoquastic.n_sites))
    for _, _, sites in takers:
        np.add.at(n_takers, sites, 1)
    for own, entries, sites in givers:
        given = own[entries].max(axis=1) / 2 * (n_takers[sites] > 0)
        own[entries] -= given[:, None]
        np.add.at(pool, sites, given)
    for own, entries, sites in takers:
        own[entries] += (pool[sites] / n_takers[sites])[:, None]
    return Hamiltonian(stoquastic.layout, tuple(matrices))


def can_move(stoquastic: Hamiltonian, splitting: Splitting) -> bool:
    try:
        check_moves(splitting.circuit(1 / (site_scales(stoquastic).frequency.max() or 1), 1))
    except NotConverged:
        return False
    return True


def check_moves(step: Circuit) -> None:
    """Each operator must have no zeros, or flip two sites together, which loops can undo."""
    for sites, n_flipped, energies in step.banks:
        allowed = np.isfinite(energies)
        movable = allowed.all(axis=1)
        if n_flipped == sites.shape[1] == 2:
            movable |= ~allowed[:, bit_table(4).sum(axis=1) % 2 == 1].any(axis=1)
        if not movable.all():
            raise NotConverged(
                f"the term on sites {tuple(sorted(sites[movable.argmin()].tolist()))} forbids some "
                f"flips of single sites, so world lines and loops cannot mix; {REMEDY}, or add a "
                "transverse field on those sites"
            )
