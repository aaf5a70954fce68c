"""A machine in place of |+>, as the state that imaginary time begins from."""

import math
from typing import NamedTuple

import jax
import numpy as np

from stoqjax import exact
from stoqjax.arrays import Array
from stoqjax.errors import InvalidInput, NotConverged, TooLarge
from stoqjax.machines import HBM, Machine, square, to_hbm
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.local_energy import LocalEnergy, scaled
from stoqjax.runtime.programs import Program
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
        with jax.enable_x64(True):
            local, _, unit, _ = scaled(stoquastic)
            groups = [np.asarray(terms.flipped) for terms in local.moves]
            everything = np.arange(stoquastic.n_sites)[:, None]
            opposite, *ratios = _ratios(start, bits, [everything, *groups])
            energies = np.asarray(_local_energies(local, _Known(ratios), 2.0 * bits.T - 1))
    except (NotConverged, TooLarge) as error:
        raise TooLarge(
            f"the start's own error cannot be estimated ({error}); give gap and overlap"
        ) from None
    # Each pair of opposite states is counted from its heavier side, where the ratio is at most 1.
    odd = math.sqrt(np.mean((1 - np.minimum(opposite, 1)) ** 2) / 2)
    return unit * float(energies.std()), odd


def _ratios(machine: Machine, bits: np.ndarray, groups: list[np.ndarray]) -> list[np.ndarray]:
    """The change in the output when each column of each group of sites flips, by contraction."""
    flips = [(), *(sites for group in groups for sites in group.T)]
    masks = np.stack([np.isin(range(bits.shape[1]), sites) for sites in flips])[:, None]
    size = max(1, _BITS_PER_CALL // bits.size)
    logs = np.concatenate(
        [exact.log_weight(machine, bits ^ masks[i : i + size]) for i in range(0, len(masks), size)]
    )
    return np.split(np.exp(logs[1:] - logs[0]), np.cumsum([g.shape[1] for g in groups])[:-1])


class _Known(NamedTuple):
    """Stands in for an amplitude in closed form."""

    found: list[np.ndarray]

    def ratios(self, spins: Array, groups: list[Array]) -> list[np.ndarray]:
        return self.found


_local_energies = Program(LocalEnergy.__call__)
