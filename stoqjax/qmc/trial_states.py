"""A machine in place of |+>, as the state that imaginary time begins from."""

import math

import jax
import numpy as np

from stoqjax import exact
from stoqjax.errors import InvalidInput, NotConverged, TooLarge
from stoqjax.machines import HBM, Machine, square, to_hbm
from stoqjax.quantum import Hamiltonian
from stoqjax.sampling import sample

_SAMPLES, _BITS_PER_CALL = 256, 1 << 22
_WIDEST = 22


def check_start(start: Machine | None, n_sites: int) -> None:
    if start is not None and (n_visible := to_hbm(start).n_visible) != n_sites:
        raise InvalidInput(
            f"start has {n_visible} visible nodes, but the Hamiltonian has {n_sites} sites"
        )


def start_vector(start: Machine | None) -> np.ndarray | None:
    """The normalised amplitudes, or None for |+>."""
    if start is None:
        return None
    with jax.enable_x64(True):
        amplitudes = np.asarray(exact.probabilities(start))
    return amplitudes / np.linalg.norm(amplitudes)


def only_count(start: Machine) -> int | None:
    """The number of ones in every state that the start allows, if that can be shown cheaply."""
    hbm = to_hbm(start)
    hard = [(nodes, np.isinf(tables)) for nodes, tables in hbm.groups]
    groups = [(nodes[bans.any(1)], np.where(bans[bans.any(1)], np.inf, 0)) for nodes, bans in hard]
    sites, counts = np.arange(hbm.n_visible)[:, None], set()
    for sign in (1.0, -1.0):
        pull = sites, np.tile([0, sign], (len(sites), 1))
        bounded = HBM.from_groups(hbm.n_visible, hbm.n_hidden, [*groups, pull])
        if exact.cost(bounded, max_width=_WIDEST).width > _WIDEST:
            return None
        counts.add(int(np.asarray(exact.most_likely(bounded))[: hbm.n_visible].sum()))
    return counts.pop() if len(counts) == 1 else None


def roughness(start: Machine, stoquastic: Hamiltonian) -> tuple[float, float]:
    """The spread of the start's energy, and its distance from a state that is even under flipping.

    Both come from samples with a fixed key, so that a circuit depends only on its arguments.
    """
    try:
        bits = np.asarray(sample(jax.random.key(0), square(start), _SAMPLES).visible)
        energies, states, entries = np.zeros(len(bits)), [bits, 1 - bits], []
        for sites, n_flipped, values in stoquastic.flips():
            index = bits[:, sites] @ (1 << np.arange(sites.shape[1])[::-1])
            found = values[np.arange(len(sites)), index]
            if not n_flipped:
                energies += found.sum(axis=1)
                continue
            entries += list(found.T)
            states += [bits ^ np.isin(range(bits.shape[1]), row) for row in sites[:, :n_flipped]]
        size = max(1, _BITS_PER_CALL // bits.size)
        with jax.enable_x64(True):
            logs = np.concatenate(
                [
                    exact.log_weight(start, np.stack(states[i : i + size]))
                    for i in range(0, len(states), size)
                ]
            )
    except (NotConverged, TooLarge) as error:
        raise TooLarge(
            f"the start's own error cannot be estimated ({error}); give gap and overlap"
        ) from None
    ratios = np.exp(logs[1:] - logs[0])
    energies += (np.reshape(entries, ratios[1:].shape) * ratios[1:]).sum(axis=0)
    # Each pair of opposite states is counted from its heavier side, where the ratio is at most 1.
    odd = math.sqrt(np.mean((1 - np.minimum(ratios[0], 1)) ** 2) / 2)
    return float(energies.std()), odd
