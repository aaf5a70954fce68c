"""The leaf tables of a tree, made from the free entries of the energy vector.

Each entry of a small factor adds to a subcube of its leaf, so all leaves of one size are one matrix
product: their coefficients of each subcube, times the subcubes' indicator functions.
"""

from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array, bit_table, is_traced, namespace, ranks_within
from stoqjax.exact.plan.clamping import FreeFactors
from stoqjax.exact.plan.tree import LEAF_BITS, SMALL_ARITY, Nodes, Tree
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import take

# Leaves are padded to a few sizes, since each size lengthens the compiled program.
SIZE_CLASSES = (5, 8, LEAF_BITS)
TERMS_AT_ONCE = 8


def placed(size: int, index: Array, values: Array) -> Array:
    """A vector of zeros with `values` at distinct positions."""
    if is_traced(index, values):
        return jnp.zeros(size, values.dtype).at[index].set(values, unique_indices=True)
    vector = np.zeros(size)
    vector[index] = values
    return vector


def sums_at(size: int, index: np.ndarray, values: Array) -> Array:
    """A vector of zeros with `values` added at `index`, always in the same order."""
    if not is_traced(values):
        return np.bincount(index, values, size).astype(float, copy=False)
    if hardware().is_cpu:
        return jnp.zeros(size, values.dtype).at[index].add(values)
    # A card's scatter would add in any order. So terms are gathered and added a few at a time.
    while True:
        order = np.argsort(index, kind="stable")
        counts = np.bincount(index, minlength=size)
        is_last = counts.max(initial=0) <= TERMS_AT_ONCE
        place = ranks_within(counts) % TERMS_AT_ONCE
        rows = index[order] if is_last else np.cumsum(place == 0) - 1
        shape = place.max(initial=0) + 1, size if is_last else rows[-1] + 1
        terms = np.full(shape, len(index), np.int32)
        terms[place, rows] = order
        values = take(jnp.pad(values, (0, 1)), terms).sum(axis=0)
        if is_last:
            return values
        index = index[order][place == 0]


def tree_factors(groups: list[FreeFactors], free_nodes: np.ndarray) -> list[Nodes]:
    """The scopes that the tree must place. One-node factors just join some leaf of their node."""
    scopes = [group.nodes for group in groups if group.nodes.shape[1] > 1]
    in_small = [nodes.ravel() for nodes in scopes if nodes.shape[1] <= SMALL_ARITY]
    lonely = free_nodes[~np.isin(free_nodes, np.concatenate([free_nodes[:0], *in_small]))]
    return [tuple(row) for nodes in (*scopes, lonely[:, None]) for row in nodes.tolist()]


class Block(NamedTuple):
    """Leaves that are stored as the rows of one matrix."""

    leaves: np.ndarray
    size: int
    sources: np.ndarray
    targets: np.ndarray
    # None when each leaf is the table of one large factor.
    subcubes: np.ndarray | None

    def energies(self, xp: ModuleType, entries: Array) -> Array:
        values = entries[self.sources]
        if self.subcubes is None:
            return values.reshape(-1, self.size)

        # 0 times inf is NaN, so forbidden entries are counted in a second copy of the leaves.
        forbidden, count = values == np.inf, len(self.leaves)
        rows, targets, width = count, self.targets, len(self.subcubes)
        if xp is not np or forbidden.any():
            values = xp.concatenate(
                [xp.where(forbidden, 0.0, values), forbidden.astype(values.dtype)]
            )
            rows, targets = 2 * count, np.concatenate([targets, targets + np.int32(count * width)])
        coefficients = sums_at(rows * width, targets, values)
        sums = coefficients.reshape(rows, width) @ self._indicators(values)
        return sums if rows == count else xp.where(sums[count:] > 0, np.inf, sums[:count])

    def _indicators(self, like: Array) -> Array:
        return namespace(like).asarray(self.subcubes, like.dtype)

    def source_probabilities(self, beliefs: Array) -> Array:
        if self.subcubes is None:
            return beliefs.reshape(-1)
        return (beliefs @ self._indicators(beliefs).T).reshape(-1)[self.targets]


class Leaves:
    def __init__(self, groups: list[FreeFactors], tree: Tree, n_nodes: int) -> None:
        leaves = tree.leaves
        factors = np.array([number for leaf in leaves for number in leaf.factors], int)
        owners = np.repeat(np.arange(len(leaves)), [len(leaf.factors) for leaf in leaves])
        leaf_of_factor = owners[np.argsort(factors)]
        bits = np.array([len(leaf.nodes) for leaf in leaves])
        self.blocks: list[Block] = []
        is_sum = np.ones(len(leaves), bool)
        small, constants, first_factor, first_entry = [], [], 0, 0
        for group in groups:
            count, arity = group.nodes.shape
            sources = np.arange(first_entry, first_entry + (count << arity), dtype=np.int32)
            first_entry += len(sources)
            owner = leaf_of_factor[first_factor : first_factor + count]
            first_factor += count * (arity > 1)
            if arity == 0:
                constants.append(sources)
            elif arity > SMALL_ARITY:
                self.blocks.append(Block(owner, 1 << arity, sources, sources[:0], None))
                is_sum[owner] = False
            else:
                small.append((group.nodes, owner, sources))
        self.constants = np.concatenate(constants)
        self.blocks += _summed_blocks(tree, np.flatnonzero(is_sum), bits, small, n_nodes)

    @cached_property
    def _entry_order(self) -> np.ndarray:
        sources = np.concatenate([*(block.sources for block in self.blocks), self.constants])
        return np.argsort(sources).astype(np.int32)

    def by_leaf(self, xp: ModuleType, numbers: list[Array]) -> Array:
        """One number for each row of each block, put in the order of the leaves."""
        order = np.argsort(np.concatenate([block.leaves for block in self.blocks]))
        return xp.concatenate(numbers)[order]

    def log_weights(self, xp: ModuleType, entries: Array) -> tuple[list[Array], Array]:
        """Each block's log-weights, with every leaf's largest at 0, and the sum taken out."""
        tables, total = [], -entries[self.constants].sum()
        for block in self.blocks:
            energies = block.energies(xp, entries)
            lowest = energies.min(axis=1, keepdims=True)
            lowest = xp.where(lowest == np.inf, 0.0, lowest)
            tables.append(lowest - energies)
            total = total - lowest.sum()
        return tables, total

    def entry_probabilities(self, xp: ModuleType, beliefs: list[Array], total: Array) -> Array:
        """From the probabilities of each block's entries, which add up to `total` in each leaf."""
        parts = [
            block.source_probabilities(b) for block, b in zip(self.blocks, beliefs, strict=True)
        ]
        parts.append(xp.broadcast_to(total, self.constants.shape))
        return xp.concatenate(parts)[self._entry_order]


def _summed_blocks(
    tree: Tree,
    members: np.ndarray,
    bits: np.ndarray,
    small: list[tuple[np.ndarray, np.ndarray, np.ndarray]],
    n_nodes: int,
) -> list[Block]:
    node_at_bit = np.full((len(bits), LEAF_BITS), n_nodes)
    nodes = [node for leaf in members.tolist() for node in reversed(tree.layouts[leaf])]
    rows, places = np.nonzero(np.arange(LEAF_BITS) < bits[members, None])
    node_at_bit[members[rows], places] = nodes
    leaf_of_node = np.zeros(n_nodes, int)
    leaf_of_node[nodes] = members[rows]

    columns = [np.zeros((3, 0), int)]
    for scopes, owner, sources in small:
        arity = scopes.shape[1]
        owner = leaf_of_node[scopes[:, 0]] if arity == 1 else owner
        strides = 1 << (node_at_bit[owner][:, None, :] == scopes[:, :, None]).argmax(axis=2)
        cubes = (strides.sum(axis=1, keepdims=True) << LEAF_BITS) + strides @ bit_table(arity).T
        columns.append(np.stack([np.repeat(owner, 1 << arity), cubes.ravel(), sources]))
    owners, cubes, sources = np.concatenate(columns, axis=1)

    blocks = []
    size_class = np.searchsorted(SIZE_CLASSES, bits)
    for index in np.unique(size_class[members]):
        leaves = members[size_class[members] == index]
        chosen = size_class[owners] == index
        distinct, column = np.unique(cubes[chosen], return_inverse=True)
        size = 1 << int(bits[leaves].max())
        masks, values = np.divmod(distinct[:, None], 1 << LEAF_BITS)
        subcubes = ((np.arange(size) & masks) == values).astype(float)
        targets = np.searchsorted(leaves, owners[chosen]) * len(distinct) + column
        blocks.append(
            Block(
                leaves, size, sources[chosen].astype(np.int32), targets.astype(np.int32), subcubes
            )
        )
    return blocks
