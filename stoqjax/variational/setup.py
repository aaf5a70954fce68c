"""The ansatz, the first parameters and the first chains of a variational fit."""

from dataclasses import replace

import numpy as np

from stoqjax.arrays import whole_number
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines import DBM
from stoqjax.machines.spin_layers import Layers, spin_form
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.scales import symmetry_breaking
from stoqjax.quantum.symmetry import Symmetry, symmetry_group
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import working_precision
from stoqjax.runtime.random import Seed, generator
from stoqjax.sampling.kernels.collapsed import Spins
from stoqjax.variational.ansatz import Ansatz
from stoqjax.variational.reconfiguration import State
from stoqjax.variational.sectors import keeps_count, likely_count

# The memory to set aside for each entry of a step's largest array, in bytes.
_BYTES_PER_ENTRY = 50
_SAMPLES = 256
# The solve is cubic in the samples, so beyond about this many a card no longer takes them freely.
_WIDE_SOLVE = 2048
# Summing over all states is the default while a step takes no more multiplications than this.
_EXACT_WORK = 3e8
# An untrained machine sits on a saddle point, so its weights are drawn again at a useful size.
_UNTRAINED_WEIGHT, _FIRST_SCALE = 0.02, 0.3


def set_up(
    seed: Seed,
    dbm: DBM,
    stoquastic: Hamiltonian,
    symmetry: Symmetry,
    ones: int | None,
    samples: int | None,
    method: str | None,
) -> tuple[Ansatz, State]:
    n_sites, rng = stoquastic.n_sites, generator(seed, 0)
    if dbm.n_visible != n_sites:
        raise InvalidInput(
            f"the machine has {dbm.n_visible} visible nodes, but there are {n_sites} sites"
        )
    if ones is not None and (whole_number(ones, "ones") > n_sites or not keeps_count(stoquastic)):
        raise InvalidInput(f"ones must be at most {n_sites}, and a count that hopping conserves")
    chains = _SAMPLES if samples is None else whole_number(samples, "samples", 8)
    _check_size(dbm.n_visible * dbm.n_hidden, "the dense weights")

    layers = _first_layers(rng, dbm)
    # Without biases a state keeps the Hamiltonian's symmetry under flipping all sites.
    is_even = not symmetry_breaking(stoquastic) and np.abs(np.concatenate(layers[1])).max() < 1e-5
    ansatz = Ansatz.of(dbm.sizes, symmetry_group(stoquastic, symmetry), not is_even)
    parameters = working_precision(ansatz.parameters(layers))

    size = len(parameters)
    n_states, n_summed = (2.0 ** min(n, 99) for n in (n_sites, sum(dbm.sizes[::2])))
    work = size * (n_states * min(n_states, size) + 50 * n_summed)
    if method == "exact" or (method is None and work <= _EXACT_WORK):
        _check_size(n_summed * size, "a sum over all states")
        return replace(ansatz, ones=ones), State.at_rest(parameters, None)
    shared = max(size, ansatz.order * max(dbm.sizes[:-1])) if ansatz.order > 1 else 0
    _check_size(chains * max(min(chains, size), shared), f"{chains:,} samples")
    if samples is None:
        chains = hardware().chains(chains, max(min(_WIDE_SOLVE, size), shared, dbm.n_nodes))
    if ones is None and keeps_count(stoquastic):
        ones = likely_count(stoquastic)
    ansatz = replace(ansatz, ones=ones)
    return ansatz, State.at_rest(parameters, random_spins(rng, ansatz, chains))


def random_spins(rng: np.random.Generator, ansatz: Ansatz, chains: int) -> Spins:
    sizes = ansatz.sizes
    spins = rng.choice([-1.0, 1.0], (1 + (len(sizes) > 2), sum(sizes[::2]), chains))
    if ansatz.ones is not None:
        ranks = rng.random((sizes[0], chains)).argsort(axis=0)
        spins[0, : sizes[0]] = np.where(ranks < ansatz.ones, 1, -1)
    spins[-1, : sizes[0]] = spins[0, : sizes[0]]
    return working_precision(spins)


def _first_layers(rng: np.random.Generator, dbm: DBM) -> Layers:
    weights, biases = spin_form(dbm)
    if not all(np.isfinite(part).all() for part in weights + biases):
        raise InvalidInput("the machine has a weight that is NaN or infinite")
    has_biases = any(np.asarray(bias).any() for bias in dbm.biases)
    if has_biases or max(np.abs(w).max() for w in weights) > _UNTRAINED_WEIGHT:
        return weights, biases
    weights = [rng.normal(0, _FIRST_SCALE / matrix.size**0.25, matrix.shape) for matrix in weights]
    return weights, [0 * bias for bias in biases]


def _check_size(entries: float, what: str) -> None:
    if entries > (limit := hardware().memory / _BYTES_PER_ENTRY):
        raise TooLarge(
            f"{what} would take an array of {entries:.1e} numbers, past the limit of "
            f"{limit:.1e}; use method='chains', fewer samples or a smaller machine"
        )
