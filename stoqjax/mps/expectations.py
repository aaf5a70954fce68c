"""Expectation values in a matrix product state, by contraction."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from stoqjax.errors import NotConverged
from stoqjax.mps.operators import IDENTITY, OWN
from stoqjax.mps.states import MPS, Tensor
from stoqjax.mps.strings import PAULI, String

# Entries of the matrices that are carried along the chain at once.
_CARRIED = 1 << 24
# Two copies can be joined up to this bond, once weights too small to see are dropped.
_MOST_PAIRED, _UNSEEN = 72, 1e-24


def string_means(
    state: MPS, strings: Iterable[String], bra: MPS | None = None
) -> dict[String, float]:
    """Of strings of `PAULI` letters, placed in the state's own order. `bra` replaces its own.

    Strings that begin alike share their contraction, so all pairs cost one sweep for each site.
    """
    bras, rests = state.tensors, [np.eye(tensor.shape[2]) for tensor in state.tensors]
    if bra is not None:
        bras = bra.along(state.sites)
        for place in range(len(bras) - 1, 0, -1):
            rests[place - 1] = _carry(rests[place][None], bras[place].T, state.tensors[place].T)[0]
    means: dict[String, float] = {(): 1.0 if bra is None else bra.overlap(state)}
    most = max(_CARRIED // (state.bond * (bra or state).bond), 16)
    for group in _groups(sorted(set(strings) - {()}), most):
        means |= _sweep(bras, state.tensors, rests, group)
    return means


def _groups(strings: list[String], most: int) -> Iterator[list[String]]:
    group, beginnings = list[String](), set[String]()
    for string in strings:
        group.append(string)
        beginnings.update(string[:length] for length in range(len(string)))
        if len(beginnings) >= most or string is strings[-1]:
            yield group
            group, beginnings = [], set()


def _sweep(
    bras: list[Tensor], kets: list[Tensor], rests: list[np.ndarray], strings: list[String]
) -> dict[String, float]:
    """`rests` are the overlaps of the two beyond each place."""
    ending: dict[int, list[String]] = defaultdict(list)
    born: dict[int, list[String]] = defaultdict(list)
    # The last place at which each beginning of a string is needed.
    needed: dict[String, int] = defaultdict(int)
    for string in strings:
        ending[string[-1][0]].append(string)
        for length, (place, _) in enumerate(string):
            needed[string[:length]] = max(needed[string[:length]], place)
    for beginning in filter(None, needed):
        born[beginning[-1][0]].append(beginning)

    means, rows, carried = dict[String, float](), dict[String, int]({(): 0}), np.ones((1, 1, 1))
    for place, tensor in enumerate(kets[: max(ending) + 1]):
        acted = np.einsum("lst,asb->latb", PAULI, bras[place])
        if closed := ending.get(place):
            ending_ket = (tensor @ rests[place].T).reshape(len(tensor), -1)
            closers = acted.reshape(*acted.shape[:2], -1) @ ending_ket.T
            values = carried.reshape(len(carried), -1) @ closers.reshape(4, -1).T
            means |= {s: values[rows[s[:-1]], s[-1][1]] for s in closed}
        # Each matrix that goes on, with the one that it comes from and its letter here.
        onward = [(old, row, 0) for old, row in rows.items() if needed[old] > place]
        onward += [(new, rows[new[:-1]], new[-1][1]) for new in born[place]]
        if onward:
            names, sources, letters = zip(*onward, strict=True)
            carried = _carry(carried[list(sources)], acted[list(letters)], tensor)
            rows = {name: row for row, name in enumerate(names)}
    return means


def _carry(matrices: np.ndarray, bras: np.ndarray, ket: Tensor) -> np.ndarray:
    """A stack of matrices between bra and ket, taken one site on."""
    rows = 2 * matrices.shape[1]
    kets = (matrices.reshape(-1, len(ket)) @ ket.reshape(len(ket), -1)).reshape(
        -1, rows, ket.shape[2]
    )
    return bras.reshape(-1, rows, bras.shape[-1]).swapaxes(1, 2) @ kets


def between(
    bras: list[Tensor], operator: list[Float[np.ndarray, "before after 2 2"]], kets: list[Tensor]
) -> float:
    """A matrix element. The operator's tensors lead from the channel `IDENTITY` to `OWN`."""
    carried = np.eye(len(operator[0]))[IDENTITY, :, None, None]
    for bra, site, ket in zip(bras, operator, kets, strict=True):
        mixed = np.tensordot(site, np.tensordot(carried, ket, 1), ([0, 3], [0, 2]))
        carried = np.tensordot(bra, mixed, ([0, 1], [2, 1])).swapaxes(0, 1)
    return carried[OWN].item()


def zz_matrix(state: MPS) -> Float[np.ndarray, "sites sites"]:
    """`<Z_i Z_j>` for all pairs."""
    n_sites, most = len(state.sites), max(_CARRIED // state.bond**2, 16)
    found = np.eye(n_sites) / 2
    for first in range(0, n_sites, most):
        # The identity, and then Z on each place of this group so far.
        carried = np.ones((1, 1, 1))
        for place, tensor in enumerate(state.tensors):
            acted = PAULI[1] @ tensor
            closer = np.tensordot(acted, tensor, ([1, 2], [1, 2]))
            found[place, first : first + len(carried) - 1] = np.tensordot(carried[1:], closer)
            opened = [_carry(carried[:1], acted, tensor)] if first <= place < first + most else []
            carried = np.concatenate([_carry(carried, tensor, tensor), *opened])
    return (found + found.T)[np.ix_(state.places, state.places)]


def moment(state: MPS, weights: Float[np.ndarray, " sites"], power: int) -> float:
    """The mean of `(sum_i weights[i] Z_i) ** power`, from the moments of the sum so far."""
    orders = np.arange(power + 1)
    binomials = np.array([[math.comb(total, part) for part in orders] for total in orders], float)
    added = np.abs(orders[:, None] - orders)
    moments = np.eye(power + 1, 1)[:, :, None]
    for weight, tensor in zip(weights[state.sites], state.tensors, strict=True):
        up, down = (
            np.tensordot(binomials * (spin * weight) ** added, half.T @ moments @ half, 1)
            for spin, half in zip((1, -1), tensor.swapaxes(0, 1).copy(), strict=True)
        )
        moments = up + down
    return moments[power].item()


def purity(state: MPS, sites: Sequence[int]) -> float:
    """`tr rho**2` of these sites, from two copies of the state that swap kets on them.

    The copies are joined only between the first and the last border of the sites, so a single cut
    is cheap, and anything else costs the fifth power of the bond.
    """
    is_inside = np.isin(state.sites, sites)
    if len(borders := np.flatnonzero(np.diff(is_inside)) + 1) > 1:
        state = state.truncated(state.bond, _UNSEEN)
        if state.bond > _MOST_PAIRED:
            raise NotConverged(
                f"the entropy of sites with several borders would need bonds above {_MOST_PAIRED}; "
                "ask for less accuracy, or for all sites up to one cut"
            )
        is_inside = is_inside[::-1]
        borders = len(is_inside) - borders[::-1]
    density = np.ones((1, 1, 1))
    for tensor in state.tensors[: min(borders, default=0)]:
        density = _carry(density, tensor, tensor)
    if len(borders) < 2:
        return float(np.sum(density**2))
    # The first two axes, and the last two, are the bras and kets that meet at the next site.
    pair = np.multiply.outer(density[0], density[0])
    for place in range(borders[0], borders[-1]):
        tensor, size = state.tensors[place], state.tensors[place].shape[2]
        pair = pair.transpose(0, 3, 2, 1) if place in borders else pair
        for _ in range(2):
            carried = _carry(pair.reshape(-1, *pair.shape[2:]), tensor, tensor)
            pair = carried.reshape(*pair.shape[:2], size, size).transpose(2, 3, 0, 1)
    return float(np.einsum("abba", pair))
