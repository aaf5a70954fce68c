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
from jaxtyping import Float, Int8

from stoqjax.arrays import Array, bit_table, is_traced, namespace
from stoqjax.machines.finite import FORBIDDEN
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import (
    column,
    get_rows,
    look_up,
    pad_rows,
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

_Scratch = tuple[Array, ...]


@struct.dataclass
class Bonds:
    """Factors of one arity. A tile is (slots, energies, highest energy, lower ends, upper ends)."""

    tiles: Tiles
    lopsided: bool = struct.field(pytree_node=False)


@struct.dataclass
class Clusters:
    """`fields` holds each slot's log-odds. Without fields, every cluster flips on a fair coin."""

    bonds: tuple[Bonds, ...]
    fields: Tiles
    n_clamped: int = struct.field(pytree_node=False)
    biased: bool = struct.field(pytree_node=False)

    def scratch(self, slots: int, chains: int) -> tuple[jax.ShapeDtypeStruct, ...] | None:
        """A CPU's forest, log-odds of flipping each slot or cluster, and bonds left undone."""
        if not hardware().is_cpu:
            return None
        n_edges = max((bonds.tiles.arrays[-1].size for bonds in self.bonds), default=0)
        return (
            jax.ShapeDtypeStruct((slots, chains), np.int32),
            jax.ShapeDtypeStruct((slots if self.biased else 0, chains), jnp.result_type(float)),
            jax.ShapeDtypeStruct((n_edges // union_find.WORD, chains), np.uint32),
        )

    def move(
        self,
        stream: Stream,
        bits: Int8[Array, "slots chains"],
        beta: Float[Array, "1 chains"],
        scratch: _Scratch | None,
    ) -> tuple[Int8[Array, "slots chains"], _Scratch | None]:
        if scratch is None:
            return self._move_at_once(stream, bits, beta), None
        return self._move_by_tiles(stream, bits, beta, scratch)

    def _move_at_once(self, stream: Stream, bits: Array, beta: Array) -> Array:
        """An accelerator's form, in which each array is a single tile."""
        (slots, chains), edges = bits.shape, []
        own = union_find.own_indices(column(0, slots), chains)
        fields = pad_rows(self.fields.arrays[0], slots)
        odds, owners = (
            [beta * fields[:, None] * (1 - 2 * bits).astype(float)],
            [jnp.arange(slots, dtype=np.int32)],
        )
        for group, bonds in enumerate(self.bonds):
            tile = bonds.tiles[0]
            tied, log_odds = _draw_ties(stream.fork(group), 0, tile, bits, beta, bonds.lopsided)
            edges.append((*tile[-2:], tied))
            if log_odds is not None:
                odds, owners = [*odds, log_odds], [*owners, tile[0][0]]
        roots = own
        if edges:
            lower, upper, tied = map(jnp.concatenate, zip(*edges, strict=True))
            roots = union_find.label(lower, upper, tied, slots)
        if not self.biased:
            return bits ^ self._flips(stream, roots, None)
        terms = jnp.clip(jnp.concatenate(odds), -FORBIDDEN, FORBIDDEN)
        sums = repeatable_sums(terms, take(roots, jnp.concatenate(owners)), bits.size, len(terms))
        return bits ^ self._flips(stream, roots, sums)

    def _flips(self, stream: Stream, roots: Array, odds: Array | None) -> Array:
        """Clamped slots come first, so one of them is the root of any cluster that holds some."""
        slots = (roots.astype(jnp.uint32) // roots.shape[1]).astype(jnp.int32)
        flips = stream.coins(slots) if odds is None else stream.bernoulli(take(odds, roots), slots)
        return jnp.where(slots < self.n_clamped, 0, flips) if self.n_clamped else flips

    def _move_by_tiles(
        self, stream: Stream, bits: Array, beta: Array, scratch: _Scratch
    ) -> tuple[Array, _Scratch]:
        width, chains = self.fields.arrays.shape[1], bits.shape[1]

        def reset(index: Array, fields: Array, scratch: _Scratch) -> _Scratch:
            parents, odds = scratch
            start = index * width
            slots = column(start, width)
            if self.biased:
                signs = (1 - 2 * get_rows(bits, start, width)).astype(float)
                odds = put_rows(odds, start, beta * fields[:, None] * signs)
            return put_rows(parents, start, union_find.own_indices(slots, chains)), odds

        def flatten(parents: Array) -> Array:
            return self.fields.fold(
                lambda i, _, p: union_find.flatten(p, i * width, width), parents
            )

        (parents, odds), words = self.fields.fold(reset, scratch[:2]), scratch[2].ravel()
        for group, bonds in enumerate(self.bonds):
            tying = stream.fork(group)
            parents, odds, words = _tie(bonds, tying, bits, beta, (parents, odds, words))
            slots, *_, lower, upper = bonds.tiles.arrays
            if slots.shape[1] == 4:  # Loops are long and thin, so their trees are deep.
                parents = flatten(parents)
            n_words = bonds.tiles.count * (lower.shape[1] * chains // union_find.WORD)
            parents = union_find.unite(parents, lower.ravel(), upper.ravel(), words, n_words)
        parents = flatten(parents)

        def gather_odds(index: Array, _: Array, flat: jax.Array) -> jax.Array:
            start = index * width
            roots = get_rows(parents, start, width)
            local = get_rows(flat, start * chains, width * chains).reshape(width, chains)
            is_root = roots == union_find.own_indices(column(start, width), chains)
            return flat.at[roots].add(jnp.where(is_root, 0, local), mode="promise_in_bounds")

        if self.biased:
            odds = self.fields.fold(gather_odds, jnp.ravel(odds)).reshape(odds.shape)

        def flip(index: Array, _: Array, bits: Array) -> Array:
            roots = get_rows(parents, index * width, width)
            flips = self._flips(stream, roots, odds.reshape(-1) if self.biased else None)
            return put_rows(bits, index * width, get_rows(bits, index * width, width) ^ flips)

        return self.fields.fold(flip, bits), (parents, odds, words.reshape(scratch[2].shape))


@jax.default_matmul_precision("highest")
def bind_clusters(
    plan: SweepPlan, factors: tuple[np.ndarray, ...], tables: list[Array], width: int | None = None
) -> Clusters:
    """Split `finite_tables` into fields and the rest. `width` fixes the size of a CPU's tiles."""
    xp = namespace(tables)
    fields, bonds = np.zeros(plan.n_slots), []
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
            # In this order, most unions attach a node that is still alone.
            order = np.argsort(slots.max(axis=1), kind="stable")
            arrays = slots, working_precision(energies), working_precision(energies.max(axis=1))
            tiles = tuple(cut(array[order], _width(len(slots), width)) for array in arrays)
            ends = np.sort(tiles[0][:, _edges(arity)], axis=2).swapaxes(1, 2)
            lower, upper = ends.reshape(len(ends), 2, -1).swapaxes(0, 1)
            bonds.append(Bonds(Tiles.of((*tiles, lower, upper)), bool(lopsided)))
    biased = is_traced(fields) or np.abs(fields).max(initial=0) > _NEGLIGIBLE
    return Clusters(
        tuple(bonds),
        Tiles.of(cut(working_precision(fields), _width(plan.n_slots, width))),
        plan.n_clamped,
        bool(biased) or any(group.lopsided for group in bonds),
    )


def _width(count: int, chosen: int | None) -> int:
    return (chosen or tile_width(count)) if hardware().is_cpu else max(count, 1)


def _tie(bonds: Bonds, stream: Stream, bits: Array, beta: Array, scratch: _Scratch) -> _Scratch:
    def tie_tile(index: Array, tile: tuple[Array, ...], scratch: _Scratch) -> _Scratch:
        slots, *_, lower, upper = tile = unfused(tile)
        parents, odds, words = scratch
        tied, log_odds = _draw_ties(stream, index, tile, bits, beta, bonds.lopsided)
        parents, undone = union_find.hook(parents, lower, upper, tied)
        odds = odds if log_odds is None else jnp.asarray(odds).at[slots[0]].add(log_odds)
        return parents, odds, put_rows(words, index * len(undone), undone)

    return bonds.tiles.fold(tie_tile, scratch)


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
