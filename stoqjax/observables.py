"""Observables in forms that the methods of `measure` can read, and so estimate with less noise."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from stoqjax.arrays import real_array, whole_number
from stoqjax.errors import InvalidInput
from stoqjax.machines.topology import MAX_NODES
from stoqjax.quantum.observables import Gap, Operators, Order, Renyi, Summands

__all__ = ["correlation", "gap", "order", "renyi"]

_PAULIS = dict(
    zip(
        "IXYZ",
        np.array([np.eye(2), [[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]),
        strict=True,
    )
)


def order(pattern: ArrayLike, power: int = 2) -> Order:
    """`(sum_i pattern[i] Z_i / n_sites) ** power`, with one number in `pattern` for each site.

    A pattern with several axes is read row by row, which is how `lattice` numbers its sites.

    >>> float(order([1, -1, 1, -1])(np.array([0, 1, 0, 0])))
    0.25
    """
    weights = np.asarray(real_array(pattern, "pattern"))
    if not weights.ndim or not weights.size or not np.isfinite(weights).all():
        raise InvalidInput("pattern must hold one finite number for each site")
    return Order(weights.ravel(), whole_number(power, "power", 1))


def correlation(paulis: str, pairs: ArrayLike) -> Operators:
    """Two-letter Pauli strings, such as "ZZ" or "XX+YY", on each pair `(i, j)` of sites.

    The result has the shape of `pairs` without its last axis. Nothing is subtracted or scaled, so
    where `i == j`, "ZZ" is 1 and "XX+YY" is 2.

    >>> correlation("XX+YY", [(0, j) for j in range(8)]).shape
    (8,)
    """
    apart, together = _pair_matrices(paulis)
    sites = _pairs(pairs)
    shape, sites = sites.shape[:-1], sites.reshape(-1, 2)
    (distinct,), (same,) = (np.nonzero(test(*sites.T)) for test in (np.not_equal, np.equal))
    if len(same) and np.any(together != together.T):
        raise InvalidInput(
            f"{paulis} is not Hermitian on the pair {tuple(sites[same[0]].tolist())}; leave out "
            "the pairs of a site with itself"
        )
    swap = [0, 2, 1, 3]
    is_swapped = (sites[distinct, 0] > sites[distinct, 1]).astype(int)
    matrices = np.stack([apart, apart[swap][:, swap]])[is_swapped]
    parts = (
        Summands(distinct, np.sort(sites[distinct]), matrices),
        Summands(same, sites[same, :1], np.tile(together, (len(same), 1, 1))),
    )
    return Operators(shape, tuple(part for part in parts if len(part.entries)))


def renyi(sites: ArrayLike) -> Renyi:
    """The second Renyi entropy of these sites: `-log tr rho**2`, with `rho` their density matrix.

    >>> renyi(range(3)).sites
    (0, 1, 2)
    """
    try:
        listed = np.asarray(sites)
    except ValueError:
        listed = np.zeros(0)
    if listed.dtype == object and not listed.ndim and isinstance(listed.item(), Iterable):
        listed = np.asarray(list(listed.item()))  # A set, or an iterator.
    is_whole = listed.size and listed.ndim <= 1 and listed.dtype.kind in "iu"
    if not is_whole or listed.min() < 0 or len(np.unique(listed)) < listed.size:
        raise InvalidInput("sites must hold one site or more, as distinct whole numbers from 0")
    return Renyi(tuple(np.unique(listed).tolist()))


def gap() -> Gap:
    """The second lowest level less the lowest, among the states with `ones` if that is given.

    Every symmetry sector counts, and a degenerate ground state gives 0.
    """
    return Gap()


def _pair_matrices(paulis: str) -> tuple[np.ndarray, np.ndarray]:
    """The operator on two sites, and on one site that is named twice."""
    text = paulis.upper().replace(" ", "") if isinstance(paulis, str) else ""
    if not re.fullmatch(r"[+-]?[IXYZ]{2}([+-][IXYZ]{2})*", text):
        raise InvalidInput(
            f"paulis must be pairs of the letters I, X, Y, Z joined by + or -, such as 'ZZ' or "
            f"'XX+YY', not {paulis!r}"
        )
    apart, together = np.zeros((4, 4), complex), np.zeros((2, 2), complex)
    for sign, first, second in re.findall(r"([+-]?)(.)(.)", text):
        left, right = int(f"{sign}1") * _PAULIS[first], _PAULIS[second]
        apart += np.kron(left, right)
        together += left @ right
    if apart.imag.any():
        raise InvalidInput(
            f"{paulis} is imaginary, so it is 0 in every state of a real Hamiltonian"
        )
    return apart.real, together.real


def _pairs(pairs: ArrayLike) -> np.ndarray:
    try:
        sites = np.asarray(pairs)
        if sites.dtype == object and not sites.ndim:  # An iterator, or a graph's edges.
            sites = np.asarray(list(sites.item()))
    except (TypeError, ValueError):
        sites = np.zeros(0)
    if sites.shape[-1:] != (2,) or not sites.size or sites.dtype.kind not in "iu":
        raise InvalidInput("pairs must hold one pair (i, j) of sites or more, as whole numbers")
    if sites.min() < 0 or sites.max() >= MAX_NODES:
        outside = sites[(sites < 0) | (sites >= MAX_NODES)][0]
        raise InvalidInput(f"pairs names site {outside}; sites are numbered from 0 to n_sites - 1")
    return sites.astype(np.int64)
