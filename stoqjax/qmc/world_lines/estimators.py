"""Observables from what a sweep records, for NumPy and JAX arrays alike.

Where clusters flip independently, values are averaged over all their flips.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import jax
import numpy as np
from flax import struct
from jaxtyping import Float, Int, Int8

from stoqjax.arrays import Array, is_traced, namespace
from stoqjax.machines.segments import SegmentSum
from stoqjax.qmc.world_lines.operators import Terms
from stoqjax.quantum.observables import Function, Order, evaluate

N_NOISES = 3
# Higher powers would lose their digits to cancellation.
_HIGHEST_POWER = 8
# For more patterns, sums over clusters would cost more than their lower noise saves.
MOST_CLUSTERED = 8
# Odd, so that the slices of one sweep take different permutations.
_TURN_STRIDE = 40_503


class Snapshots(NamedTuple):
    """Of some sweeps or chains. An array that nothing reads has a second axis of length 0.

    `bits` are those at some slices of time. Sites of a slice share a label, which is one of them,
    if they flip together, and those that cannot flip have the number of sites. `energy` is above
    the model's floor, and `noises` have a mean of 0. `kinks` counts those of each group in the
    window, and `found` holds what moves have measured of each operator. Responses are formulas of
    the averages of `raw`.
    """

    bits: Int8[Array, "draws slices sites"]
    labels: Int[Array, "draws slices sites"]
    energy: Float[Array, " draws"]
    noises: Float[Array, "draws noises"]
    kinks: Int[Array, "draws groups"]
    found: Float[Array, "draws operators"]
    raw: Float[Array, "draws raw"]


class Sum(NamedTuple):
    """`Terms` in a form that adds them up by entry."""

    places: Int[Array, "k terms"]
    values: Float[Array, "terms values"]
    by_entry: SegmentSum

    @classmethod
    def of(cls, terms: Terms, n_entries: int) -> "Sum | None":
        if not len(terms.entries):
            return None
        return cls(terms.places.T.copy(), terms.values, SegmentSum.of(terms.entries, n_entries))

    def __call__(self, factors: Array) -> Float[Array, "entries draws"]:
        return self.by_entry(self.values * factors.astype(self.values.dtype))


@struct.dataclass
class Estimators:
    """Quantities are the energy, the entries of operators and of functions, `raw`, and the noises.

    If it `remembers`, each spin's product and mean over the first and last slice precede `raw`.
    Each slice is read through one of the `permutations`, which leave the state unchanged.
    """

    z: Sum | None
    zz: Sum | None
    loops: Sum | None
    tables: tuple[Sum, ...]
    kinks: Sum | None
    permutations: Int[Array, "sites order"]
    n_operators: int = struct.field(pytree_node=False)
    functions: tuple[Function, ...] = struct.field(pytree_node=False)
    remembers: bool = struct.field(pytree_node=False)

    def __call__(
        self,
        snapshots: Snapshots,
        window: float | Array,
        turns: Int[Array, " draws"],
        evaluate: Callable[[tuple[Function, ...], Array], Array] = evaluate,
    ) -> tuple[Float[Array, "quantities draws"], Float[Array, "quantities draws"]]:
        """The mean and the variance over the slices.

        `window` is the time in which kinks were counted, and `turns` are random and below 2**30.
        """
        xp, (n_draws, n_slices, n_sites) = namespace(snapshots), snapshots.bits.shape
        bits, labels = (part.T.reshape(n_sites, -1) for part in snapshots[:2])
        if (order := self.permutations.shape[1]) > 1:
            turns = (
                turns[None] + _TURN_STRIDE * xp.arange(n_slices, dtype=turns.dtype)[:, None]
            ) % order
            moved = xp.asarray(self.permutations)[:, turns.ravel()]
            bits = xp.take_along_axis(bits, moved, 0)
            labels = xp.take_along_axis(labels, moved, 0) if labels.size else labels
        spins, dtype = 1 - 2 * bits, snapshots.energy.dtype
        parts = [self._operators(bits, spins, labels, dtype)]
        for function in self.functions:
            if has_cluster_form(function):
                parts.append(_orders(function, spins.astype(dtype), labels))
            else:
                parts.append(evaluate((function,), bits).astype(dtype))
        values = xp.concatenate(parts).reshape(-1, n_slices, n_draws)

        swept = xp.zeros((self.n_operators, n_draws), dtype)
        if snapshots.found.size:
            swept += snapshots.found.T
        if self.kinks is not None:
            swept += self.kinks(snapshots.kinks.T[self.kinks.places[0]]) / window
        means = values.mean(axis=1) + xp.pad(swept, ((0, len(values) - len(swept)), (0, 0)))
        rest = [snapshots.raw.T, snapshots.noises.T]
        if self.remembers:
            first, last = (1 - 2 * snapshots.bits[:, end].T.astype(dtype) for end in (0, -1))
            rest = [first * last, (first + last) / 2, *rest]
        return (
            xp.concatenate([snapshots.energy[None], means, *rest]),
            xp.pad(values.var(axis=1), ((1, sum(map(len, rest))), (0, 0))),
        )

    def _operators(self, bits: Array, spins: Array, labels: Array, dtype: np.dtype) -> Array:
        xp, has_labels = namespace(bits), labels.size > 0
        total = xp.zeros((self.n_operators, bits.shape[1]), dtype)
        if self.z is not None:
            pinned = xp.where(labels == len(bits), spins, 0) if has_labels else spins
            total += self.z(pinned[self.z.places[0]])
        if self.zz is not None:
            first, second = self.zz.places
            products = spins[first] * spins[second]
            total += self.zz(
                xp.where(labels[first] == labels[second], products, 0) if has_labels else products
            )
        if self.loops is not None:
            total += self.loops(labels[self.loops.places[0]] == labels[self.loops.places[1]])
        for table in self.tables:
            states = xp.zeros((len(table.values), bits.shape[1]), np.int32)
            for sites in table.places:
                states = 2 * states + bits[sites].astype(np.int32)
            total += table.by_entry(xp.take_along_axis(table.values, states, 1))
        return total


def has_cluster_form(function: Function) -> TypeGuard[Order]:
    return isinstance(function, Order) and function.power <= _HIGHEST_POWER


def _orders(
    order: Order, spins: Float[Array, "sites draws"], labels: Array
) -> Float[Array, "entries draws"]:
    rows, xp = (order.rows / len(spins)).astype(spins.dtype), namespace(spins)
    if labels.size and len(rows) <= MOST_CLUSTERED:
        return xp.stack([_moment(row, order.power, spins, labels) for row in rows])
    with jax.default_matmul_precision("highest"):
        return xp.matmul(rows, spins) ** order.power


def _moment(
    pattern: np.ndarray, power: int, spins: Float[Array, "sites draws"], labels: Array
) -> Float[Array, " draws"]:
    """Of a sum of independent terms, from their cumulants."""
    sums = _cluster_sums(pattern[:, None] * spins, labels, float(np.abs(pattern).sum()))
    squares = powers = sums[:-1] * sums[:-1]
    cumulants, moments = {1: sums[-1]}, [1 + 0 * sums[-1]]
    for degree in range(1, power + 1):
        if degree % 2 == 0:
            powers = powers * squares if degree > 2 else squares
            cumulants[degree] = _COIN_CUMULANTS[degree] * powers.sum(axis=0)
        terms = (
            math.comb(degree - 1, k - 1) * c * moments[degree - k] for k, c in cumulants.items()
        )
        moments.append(sum(terms))
    return moments[-1]


# Of a fair sign: the derivatives of log cosh at 0.
_COIN_CUMULANTS = {2: 1, 4: -2, 6: 16, 8: -272}


def _cluster_sums(weights: Float[Array, "sites draws"], labels: Array, bound: float) -> Array:
    n_sites, n_draws = weights.shape
    size = (n_sites + 1) * n_draws
    places = (labels * n_draws + np.arange(n_draws, dtype=np.int32)[None]).ravel()
    if not is_traced(weights):
        return np.bincount(places, weights.ravel(), size).reshape(-1, n_draws)
    # Sums of integers do not depend on their order.
    unit = (bound or 1.0) * 2.0**-30
    counts = jax.ops.segment_sum((weights / unit).round().astype(np.int32).ravel(), places, size)
    return unit * counts.astype(weights.dtype).reshape(-1, n_draws)
