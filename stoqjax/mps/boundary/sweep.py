"""A boundary state carried through the layers, and truncated after each.

The product of a layer and the boundary is factored by QR from the right. Then, from the left, each
bond keeps its leading singular vectors. Density matrices would be a little quicker, but they halve
the digits, and a cold glass needs them all.
"""

import math
from collections.abc import Container
from functools import lru_cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array
from stoqjax.mps.boundary.gauge import Network
from stoqjax.mps.boundary.layers import Stack
from stoqjax.mps.boundary.steps import Site, Step, aligned, applied
from stoqjax.mps.truncation import split

# In node updates: a column's overhead, and the factorisations by powers of their size.
_COLUMN_WORK, _SVD_SQUARE, _SVD_CUBE, _QR_CUBE = 35_000, 60, 0.5, 0.25
# Singular values below the root of this are noise, which later layers could amplify.
_ROUNDING = 1e-31
_TINY = 1e-300
_lower = lru_cache(maxsize=128)(np.tri)


class Boundary(NamedTuple):
    """`sign * exp(log_norm)` times a matrix product state of norm 1, over the nodes of a cut."""

    sites: list[Site]
    log_norm: float
    sign: float


class Sweep(NamedTuple):
    """Cut k lies before layer k. `discarded` sums the shares of squared norm that were lost.

    `log_z` is NaN if nothing was left of the boundary, or if its sum came out negative. Unless
    some bond `is_full`, a larger one would change nothing.
    """

    bond: int
    log_z: float
    discarded: float
    cuts: dict[int, Boundary]
    is_full: bool


def sweep(network: Network, bond: int, kept: Container[int], backwards: bool = False) -> Sweep:
    """Contract all layers, and keep the boundaries at the cuts listed."""
    sites: list[Site] = []
    log_norm, discarded, sign, cuts, widest = 0.0, 0.0, 1.0, {}, 1
    for layer in range(network.stack.n_layers)[:: -1 if backwards else 1]:
        operators = network.operators(layer)
        if backwards:
            operators = [operator.swapaxes(1, 2) for operator in operators]
        sites, log_gain, share = absorb(sites, operators, bond)
        if not abs(share) > _TINY:
            return Sweep(bond, math.nan, math.inf, {}, widest == bond)
        log_norm, discarded = log_norm + log_gain, discarded + abs(1 - share**2)
        sign *= math.copysign(1, share)
        if (cut := layer + (not backwards)) in kept:
            cuts[cut] = Boundary([np.asarray(site) for site in sites], log_norm, sign)
        widest = max([widest, *map(len, sites)])
    log_z = log_norm + network.log_scale if sign > 0 else math.nan
    return Sweep(bond, log_z, discarded, cuts, widest == bond)


def log_overlap(first: Boundary, second: Boundary) -> float:
    """NaN unless the overlap is positive."""
    environment: Array = np.ones((1, 1))
    total = first.log_norm + second.log_norm
    for ours, theirs in zip(first.sites, second.sites, strict=True):
        half = (environment @ theirs.reshape(len(theirs), -1)).reshape(-1, theirs.shape[2])
        environment = ours.reshape(len(half), -1).T @ half
        environment /= (scale := math.sqrt(np.vdot(environment, environment)) + _TINY)
        total += math.log(scale)
    return total if first.sign * second.sign * environment.item() > 0 else math.nan


def full_bonds(stack: Stack, bond: int) -> np.ndarray:
    """The boundary's bond at each column, which near the ends of a cut is less than `bond`."""
    counts = np.diff(stack.starts)
    inward = np.arange(stack.starts[-1]) - np.repeat(stack.starts[:-1], counts)
    inward = np.minimum(inward + 1, np.repeat(counts, counts) - inward)
    return np.minimum(2.0 ** np.minimum(inward, 30), bond)


def sweep_work(stack: Stack, bond: int) -> float:
    return absorb_work(full_bonds(stack, bond), stack.bonds[1:])


def absorb_work(bonds: np.ndarray, operator_bonds: np.ndarray) -> float:
    """In node updates, from each column's bonds."""
    rows, fused = 2.0 * bonds, 1.0 * bonds * operator_bonds
    svd = rows * np.maximum(rows, fused) * (_SVD_SQUARE + _SVD_CUBE * rows)
    return float(np.sum(_COLUMN_WORK + svd + _QR_CUBE * fused**3))


def absorb(
    sites: list[Site], operators: list[np.ndarray], bond: int, cutoff: float = _ROUNDING
) -> tuple[list[Site], float, float]:
    """The next boundary, the log of its norm, and the signed share of the norm that was kept.

    A bond stays below `bond` where that discards only `cutoff` of the squared norm.
    """
    extend, project = _extend.at(bond), _project.at(bond)
    right: Array = np.ones((1, 1))
    columns = []
    for site, operator in zip(aligned(sites, operators)[::-1], operators[::-1], strict=True):
        product, following, norm = extend(site, operator, right)
        columns.append((site, product, right, norm))
        right = following
    carry: Array = np.ones((1, 1))
    found = []
    for column in columns[::-1]:
        isometry, carry = project(*column, carry, bond, cutoff)
        if isometry is not None:
            found.append(isometry)
    share = carry.item()
    norms = [abs(share) + _TINY, *(float(column[3]) for column in columns)]
    return found, float(np.log(norms).sum()), share


def _extended(site: Site, operator: Array, right: Array) -> tuple[Site, Array, Array]:
    """The column's product, the triangular factor from here on, and the norm taken out of that."""
    product = applied(site, operator)
    rows = product.reshape(-1, len(right)).dot(right).reshape(len(product), -1)
    if rows.shape[1] > len(rows):
        rows = _triangular(rows)
    norm = abs(rows).max() + _TINY
    # The leftmost factor is one number, so the whole product is left with norm 1.
    return product, rows / norm, norm


def _triangular(rows: Array) -> Array:
    """The L of LQ. NumPy's wrapper would take longer than a small matrix does."""
    if not isinstance(rows, np.ndarray):
        return jnp.linalg.qr(rows.T, mode="r").T
    from scipy.linalg import lapack

    return lapack.dgeqrf(rows.T, 32 * len(rows))[0].T[:, : len(rows)] * _lower(len(rows))


def _projected(
    _: Site, product: Site, right: Array, norm: Array, carry: Array, bond: int, cutoff: float
) -> tuple[Site | None, Array]:
    matrix = carry.dot(product.reshape(len(product), -1)).reshape(-1, len(right)) / norm
    if product.shape[1] == 1:
        return None, matrix
    vectors = split(matrix.dot(right), bond, cutoff).left
    return vectors.reshape(len(carry), product.shape[1], -1), vectors.T.dot(matrix)


_extend, _project = Step(_extended), Step(_projected, static=(5,))
