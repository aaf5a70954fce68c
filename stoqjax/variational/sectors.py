"""States with a fixed number of ones, for Hamiltonians that conserve it."""

import jax
import numpy as np

from stoqjax.arrays import Array, bit_table
from stoqjax.errors import NotConverged, TooLarge
from stoqjax.machines import HBM, BoltzmannMachine
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.circuit import attach
from stoqjax.sampling import sample

MAX_SITES = 1024
_COUNTER_BITS = 5
# Energies a squared excess of ones, and the draws for each one that is wanted.
_PENALTIES, _SURPLUS = (0.5, 1, 2, 4, 8, 16, 32, 64), 4


def keeps_count(hamiltonian: Hamiltonian) -> bool:
    """Whether there are moves, and each turns as many bits off as on."""
    moves = [part for part in hamiltonian.flips() if part.n_flipped]
    for sites, n_flipped, values in moves:
        ones = bit_table(sites.shape[1])[:, :n_flipped].sum(axis=1)
        if values[:, 2 * ones != n_flipped].any():
            return False
    return bool(moves)


def likely_count(stoquastic: Hamiltonian) -> int:
    """The number of ones in the best state that gives all sites the same qubit."""
    fillings = np.linspace(0, 1, stoquastic.n_sites + 1)[:, None]
    energies = np.zeros(len(fillings))
    for batch in stoquastic.batches():
        locality = batch.sites.shape[1]
        ones = bit_table(locality).sum(axis=1)[None]
        states = np.sqrt(fillings**ones * (1 - fillings) ** (locality - ones))
        energies += np.einsum("fi,ij,fj->f", states, batch.matrices.sum(axis=0), states)
    return int(energies.argmin())


def sample_with_count(key: Array, machine: HBM, ones: int, n: int) -> np.ndarray:
    """Samples of `with_count(machine, ones)`, whose counters would freeze chains.

    A penalty that is zero at the right count lets them move, and other counts are thrown away.
    """
    n_sites = machine.n_visible
    pairs = np.argwhere(np.tri(n_sites, k=-1))
    for turn, penalty in enumerate(_PENALTIES):
        biases = np.full(n_sites, penalty * (2.0 * ones - 1))
        spring = BoltzmannMachine.from_arrays(biases, pairs, np.full(len(pairs), -2.0 * penalty))
        held = attach(machine, spring, np.arange(n_sites))
        bits = np.asarray(sample(jax.random.fold_in(key, turn), held, _SURPLUS * n + 64).visible)
        if len(kept := bits[bits.sum(axis=1) == ones]) >= n:
            return kept[:n]
    raise NotConverged(f"the machine almost never has {ones} ones; fit it again with ones={ones}")


def with_count(machine: HBM, ones: int) -> HBM:
    """The machine with every other number of visible ones forbidden.

    Hidden counters run along the sites, modulo coprime numbers whose product exceeds any count.
    """
    n_sites = machine.n_visible
    if n_sites > MAX_SITES:
        raise TooLarge(f"a fixed count on {n_sites:,} sites is past the limit of {MAX_SITES:,}")
    width = min(n_sites.bit_length(), _COUNTER_BITS)
    moduli = [1 << width, 31, 29][: 1 + (n_sites >= 32) + (n_sites >= 32 * 31)]
    counters = n_sites + np.arange((n_sites + 1) * width).reshape(-1, width)
    links = np.concatenate([counters[:-1], np.arange(n_sites)[:, None], counters[1:]], axis=1)
    before, bit, after = np.indices((1 << width, 2, 1 << width)).reshape(3, -1)
    values = np.arange(1 << width)
    for modulus in moduli:
        adds = np.where((before + bit) % modulus == after, 0, np.inf)
        ends = np.where(values[None] == np.array([[0], [ones % modulus]]), 0, np.inf)
        groups = [(links, np.tile(adds, (n_sites, 1))), (counters[[0, -1]], ends)]
        counting = HBM.from_groups(n_sites, counters.size, groups)
        machine = attach(machine, counting, np.arange(n_sites))
    return machine
