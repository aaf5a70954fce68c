"""Tensor contraction for large systems whose machines stay narrow however long the time is.

That is so when the sites that can flip form small groups: in classical models, for example.
"""

import math

import jax
import numpy as np

from stoqjax import exact, graphs
from stoqjax.errors import NotConverged
from stoqjax.machines import HBM
from stoqjax.quantum.imaginary_time import Schedule, Splitting

_WIDEST = 20
_LARGEST_GROUP = 8
# Contraction work that takes about as long as the shortest run of chains.
_MOST_WORK = 1e9
_TRIAL_STEPS = 24
_MOST_REFINEMENTS = 16
_BITS_PER_CALL = 1 << 26


def is_narrow(splitting: Splitting) -> bool:
    flippable = np.zeros(splitting.n_sites, bool)
    for bank in splitting.generators:
        flippable[bank.sites[:, : bank.n_flipped]] = True
    edges = graphs.clique_edges([bank.sites for bank in splitting.generators])
    groups = graphs.components(splitting.n_sites, edges[flippable[edges].all(axis=1)])
    if np.bincount(groups).max() > _LARGEST_GROUP:
        return False
    trial = splitting.circuit(1.0, 1 if splitting.commutes else _TRIAL_STEPS).to_hbm()
    cost = exact.cost(trial, max_width=_WIDEST)
    return cost.width <= _WIDEST and cost.work <= _MOST_WORK


def refine_by_overlaps(splitting: Splitting, guess: Schedule, epsilon: float) -> Schedule:
    """Lengthen and refine a circuit until it is close to a much longer and finer one."""

    def wavefunction(time: float, n_steps: int) -> HBM:
        n_steps = 1 if splitting.commutes else n_steps
        return splitting.circuit(time / n_steps, n_steps).to_hbm()

    n_steps = max(guess.n_steps, 1)
    time = guess.step * n_steps
    for _ in range(_MOST_REFINEMENTS):
        # A single layer costs the same at any time, so its reference can be far longer.
        stretch = 1000 if splitting.commutes else 3
        ours, reference = wavefunction(time, n_steps), wavefunction(stretch * time, 9 * n_steps)
        log_cosine = (
            _overlap(ours, reference) - (_overlap(ours, ours) + _overlap(reference, reference)) / 2
        )
        # The reference keeps a ninth of the Trotter error.
        error = 9 / 8 * math.sqrt(max(-2 * math.expm1(log_cosine), 0))
        if error <= epsilon:
            return Schedule(time / n_steps, n_steps, error)
        time, n_steps = (2 * time, 1) if splitting.commutes else (1.5 * time, 2 * n_steps)
    raise NotConverged(
        f"the error is still {error:.1e} at imaginary time {time:.3g}; raise epsilon"
    )


def _overlap(first: HBM, second: HBM) -> float:
    """The logarithm of the inner product of two wavefunctions."""
    shifted = [
        (nodes + first.n_hidden * (nodes >= first.n_visible), tables)
        for nodes, tables in second.groups
    ]
    joined = HBM.from_groups(
        first.n_visible, first.n_hidden + second.n_hidden, first.groups + shifted
    )
    with jax.enable_x64(True):
        return float(exact.log_z(joined))
