"""Cluster moves: Swendsen-Wang on couplings, and loops on hopping factors.

Each factor's weight is a sum of patterns that tie some of its nodes together, and that stay the
same when tied nodes flip together (Kandel and Domany). One pattern is drawn per factor, and each
cluster of tied nodes then flips with the odds left by fields and lopsided factors.
"""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float, Int, Int8

from stoqjax.arrays import Array, bit_table, is_traced, namespace
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import (
    column,
    get_rows,
    look_up,
    put_rows,
    take,
    unfused,
    working_precision,
)
from stoqjax.runtime.random import Stream
from stoqjax.runtime.tiles import Tiles, cut, tile_width
from stoqjax.sampling.kernels import union_find
from stoqjax.sampling.kernels.fixed_point import repeatable_sums
from stoqjax.sampling.kernels.gibbs import SweepPlan

# The three ways to pair four nodes: node 0's partner, and the other two.
_PAIRINGS = ((2, (1, 3)), (1, (2, 3)), (3, (1, 2)))
# Fields and asymmetries below this are rounding.
_NEGLIGIBLE = 1e-12

_Drawn = tuple[jax.Array, jax.Array | None]


@struct.dataclass
class Bonds:
    """Factors of one arity. A tile is (slots, energies, highest energy, lower ends, upper ends)."""

    tiles: Tiles
    lopsided: bool = struct.field(pytree_node=False)

    def draw(self, stream: Stream, bits: Array, beta: Array) -> tuple[Array, Array | None, Array]:
        """Which edges are tied; and log-odds of a flip from lopsided factors, with their slots."""
        if not hardware().is_cpu:
            tile = self.tiles[0]
            return *_draw_ties(stream, 0, tile, bits, beta, self.lopsided), tile[0][0]

        # A CPU goes tile by tile, and may add floats as it goes, since its order is fixed.
        def draw_tile(index: Array, tile: tuple[Array, ...], drawn: _Drawn) -> _Drawn:
            tile, (ties, odds) = unfused(tile), drawn
            tied, log_odds = _draw_ties(stream, index, tile, bits, beta, self.lopsided)
            if odds is not None:
                odds = odds.at[tile[0][0]].add(log_odds)
            return put_rows(ties, index * len(tied), tied), odds

        ties = jnp.zeros((self.tiles.arrays[-1].size, bits.shape[1]), bool)
        odds = jnp.zeros(bits.shape) if self.lopsided else None
        return *self.tiles.fold(draw_tile, (ties, odds)), np.arange(len(bits), dtype=np.int32)


@struct.dataclass
class Clusters:
    """A tile of `slots` holds their log-odds, and their ranks: the numbers that edges give them.

    Without fields, every cluster flips on a fair coin.
    """

    bonds: tuple[Bonds, ...]
    slots: Tiles
    n_clamped: int = struct.field(pytree_node=False)
    biased: bool = struct.field(pytree_node=False)

    @property
    def capacity(self) -> int:
        return self.slots.arrays[0].size

    def move(
        self, stream: Stream, bits: Int8[Array, "slots chains"], beta: Float[Array, "1 chains"]
    ) -> Int8[Array, "slots chains"]:
        (fields, ranks), rows = map(jnp.ravel, self.slots.arrays), bits[: self.capacity]
        terms, owners = [beta * fields[:, None] * (1 - 2 * rows).astype(float)], [ranks]
        edges: list[tuple[Array, ...]] = [(ranks[:0], ranks[:0], rows[:0] != 0)]
        for group, bonds in enumerate(self.bonds):
            tied, log_odds, slots = bonds.draw(stream.fork(group), rows, beta)
            edges.append((*map(jnp.ravel, bonds.tiles.arrays[-2:]), tied))
            if log_odds is not None:
                terms, owners = [*terms, log_odds], [*owners, take(ranks, slots)]
        lower, upper, tied = map(jnp.concatenate, zip(*edges, strict=True))
        roots, sums = union_find.label(lower, upper, tied, self.capacity), None
        if self.biased:
            odds = jnp.clip(jnp.concatenate(terms), -FORBIDDEN, FORBIDDEN)
            clusters = take(roots, jnp.concatenate(owners))
            sums = repeatable_sums(odds, clusters, roots.size, len(odds))

        def flip(index: Array, tile: tuple[Array, Array], bits: Array) -> Array:
            width = len(tile[1])
            flips = self._flips(stream, take(roots, tile[1]), sums)
            return put_rows(bits, index * width, get_rows(bits, index * width, width) ^ flips)

        return self.slots.fold(flip, bits)

    def _flips(self, stream: Stream, roots: Array, odds: Array | None) -> Array:
        """Clamped slots rank first, so one of them is the root of any cluster that holds some."""
        ranks = (roots.astype(jnp.uint32) // roots.shape[1]).astype(jnp.int32)
        flips = stream.coins(ranks) if odds is None else stream.bernoulli(take(odds, roots), ranks)
        return jnp.where(ranks < self.n_clamped, 0, flips) if self.n_clamped else flips


@jax.default_matmul_precision("highest")
def bind_clusters(
    plan: SweepPlan, factors: tuple[np.ndarray, ...], tables: list[Array]
) -> Clusters:
    """Split `finite_tables` into fields and the rest."""
    xp = namespace(tables)
    fields, ranks, bonds = np.zeros(plan.n_slots), _ranks(plan), []
    for nodes, energies in zip(factors, tables, strict=True):
        slots, arity = plan.slots[nodes], nodes.shape[1]
        spins = 2.0 * bit_table(arity) - 1
        highest = energies.max(axis=1)
        # A forbidden state has no finite average, so such a factor keeps its own fields.
        separable = (arity == 1) | (highest < FORBIDDEN / 2)
        linear = xp.where(separable[:, None], energies, 0) @ spins / len(spins)
        fields = fields - 2 * repeatable_sums(linear, slots, plan.n_slots)
        if arity > 1:
            energies = energies - linear @ spins.T
            lopsided = (
                is_traced(energies) or np.abs(energies - energies[:, ::-1]).max() > _NEGLIGIBLE
            )
            order = np.argsort(ranks[slots].max(axis=1), kind="stable")
            arrays = slots, working_precision(energies), working_precision(energies.max(axis=1))
            tiles = tuple(cut(array[order], _width(len(slots))) for array in arrays)
            ends = np.sort(ranks[tiles[0]][:, _edges(arity)], axis=2).swapaxes(1, 2)
            lower, upper = ends.reshape(len(ends), 2, -1).swapaxes(0, 1)
            bonds.append(Bonds(Tiles.of((*tiles, lower, upper)), bool(lopsided)))
    biased = is_traced(fields) or np.abs(fields).max(initial=0) > _NEGLIGIBLE
    width = _width(plan.n_slots)
    return Clusters(
        tuple(bonds),
        Tiles.of((cut(working_precision(fields), width), cut(ranks, width))),
        plan.n_clamped,
        bool(biased) or any(group.lopsided for group in bonds),
    )


def _width(count: int) -> int:
    return tile_width(count) if hardware().is_cpu else max(count, 1)


def _ranks(plan: SweepPlan) -> Int[np.ndarray, " slots"]:
    """Clamped slots, and then the nodes in their own order.

    That order tends to follow the edges, where slots go colour by colour. On a square lattice it
    leaves a third as many unions of two trees.
    """
    keys = np.full(plan.n_slots, len(plan.slots))
    keys[plan.slots] = np.arange(len(plan.slots))
    keys[: plan.n_clamped] = -1
    ranks = np.empty(plan.n_slots, np.int32)
    ranks[np.argsort(keys, kind="stable")] = np.arange(plan.n_slots)
    return ranks


def _draw_ties(
    stream: Stream,
    index: Array | int,
    tile: tuple[Array, ...],
    bits: Array,
    beta: Array,
    lopsided: bool,
) -> tuple[Array, Array | None]:
    """Which edges of a tile are tied, and the log-odds that lopsided factors give their flip."""
    slots, energies, highest, lower, _ = tile
    arity, width = slots.shape
    state = list(take(bits, slots))
    energy = look_up(energies, state)

    def weight(flipped: int) -> Array:
        """The weight after flipping some nodes, relative to the present one."""
        return jnp.exp(jnp.minimum(beta * (energy - look_up(energies, state, flipped)), 80))

    # The lowest weight of the table needs no ties.
    untied = jnp.exp(beta * (energy - highest[:, None]))
    shares = _pairing_shares(weight, untied, lopsided) if arity == 4 else []
    bounds = list(accumulate([untied, *shares]))
    uniform, bound = stream.uniform(column(index * width, width)), bounds[-1]
    pattern = unfused(reduce(jnp.add, ((uniform >= b).astype(jnp.int8) for b in bounds)))
    tied = (_ties(arity)[:, None, None] >> pattern[None] & 1).reshape(len(lower), -1) != 0
    if not lopsided:
        return tied, None
    # What the other patterns leave of each weight, in logarithms to keep forbidden states.
    gain = beta * (energy - look_up(energies, state, (1 << arity) - 1))
    left = jnp.log(jnp.maximum(1 - bound * jnp.exp(jnp.minimum(-gain, 80)), 0))
    log_odds = jnp.maximum(gain + left - jnp.log1p(-bound), -FORBIDDEN)
    return tied, jnp.where(pattern == len(bounds), log_odds, 0)


def _edges(arity: int) -> list[tuple[int, int]]:
    """The pairs of a factor's nodes that its patterns can tie."""
    star = [(0, node) for node in range(1, arity)]
    return star + [rest for _, rest in _PAIRINGS] if arity == 4 else star


def _ties(arity: int) -> np.ndarray:
    """Per edge, a bit for each pattern that ties it: no ties, the pairings if any, all tied."""
    pairings = [{(0, partner), rest} for partner, rest in _PAIRINGS] if arity == 4 else []
    patterns = [set(), *pairings, {(0, node) for node in range(1, arity)}]
    bits = [sum((edge in ties) << i for i, ties in enumerate(patterns)) for edge in _edges(arity)]
    return np.array(bits, np.int8)


def _pairing_shares(weight: Callable[[int], Array], untied: Array, lopsided: bool) -> list[Array]:
    """The part of a four-node factor's weight that each pairing carries.

    Up to a flip of all nodes, flipping pairs leads to four states, and each pairing joins them two
    by two. The first share is chosen so that three states can share all their weight, as hopping
    needs. The others take what they can. The rule reads the same from each of the four states.
    """
    masks = [0] + [8 | 8 >> partner for partner, _ in _PAIRINGS]
    left = [
        jnp.maximum((jnp.minimum(weight(m), weight(15 ^ m)) if lopsided else weight(m)) - untied, 0)
        for m in masks
    ]
    shares: list[Array] = [jnp.zeros_like(untied)] * 3
    for turn, pairing in enumerate((1, 2, 3, 1)):
        ours, theirs = (0, pairing), tuple(i for i in (1, 2, 3) if i != pairing)
        sums = {pair: left[pair[0]] + left[pair[1]] for pair in (ours, theirs)}
        for pair, other in ((ours, theirs), (theirs, ours)):
            taken = jnp.minimum(left[pair[0]], left[pair[1]])
            if turn == 0:
                taken = jnp.clip((sums[pair] - sums[other]) / 2, 0, taken)
            for member in pair:
                left[member] = left[member] - taken
            if pair == ours:
                shares[pairing - 1] = shares[pairing - 1] + taken
    return shares
