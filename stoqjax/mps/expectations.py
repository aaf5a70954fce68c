"""Expectation values in a matrix product state, by contraction."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from jaxtyping import Float

from stoqjax.mps.states import MPS, Tensor
from stoqjax.mps.strings import PAULI, String

# Entries of the matrices that are carried along the chain at once.
_CARRIED = 1 << 24


def string_means(state: MPS, strings: Iterable[String]) -> dict[String, float]:
    """Of strings of `PAULI` letters, placed in the state's own order.

    Strings that begin alike share their contraction, so all pairs cost one sweep for each site.
    """
    means: dict[String, float] = {(): 1.0}
    for group in _groups(sorted(set(strings) - {()}), max(_CARRIED // state.bond**2, 16)):
        means |= _sweep(state, group)
    return means


def _groups(strings: list[String], most: int) -> Iterator[list[String]]:
    group, beginnings = list[String](), set[String]()
    for string in strings:
        group.append(string)
        beginnings.update(string[:length] for length in range(len(string)))
        if len(beginnings) >= most or string is strings[-1]:
            yield group
            group, beginnings = [], set()


def _sweep(state: MPS, strings: list[String]) -> dict[String, float]:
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
    for place, tensor in enumerate(state.tensors[: max(ending) + 1]):
        acted = np.einsum("lst,asb->latb", PAULI, tensor)
        if closed := ending.get(place):
            closers = acted.reshape(4, len(tensor), -1) @ tensor.reshape(len(tensor), -1).T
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
    shape = -1, 2 * len(ket), ket.shape[2]
    kets = matrices.reshape(-1, len(ket)) @ ket.reshape(len(ket), -1)
    return bras.reshape(shape).swapaxes(1, 2) @ kets.reshape(shape)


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
