"""Factors as the nodes and the links of paths see them, which both layouts of a sweep share."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from stoqjax import graphs
from stoqjax.arrays import Array, Scalar, is_traced, namespace, reordering
from stoqjax.errors import TooLarge
from stoqjax.machines.finite import finite_tables
from stoqjax.machines.topology import Topology
from stoqjax.runtime.ops import working_precision

_MAX_INCIDENCES = 2**31 - 2


class View(NamedTuple):
    """Rows of one group of factors, with columns reordered to put a block's nodes first."""

    group: int
    rows: np.ndarray | range
    columns: tuple[int, ...]


def pieces(views: list[View]) -> Iterator[tuple[View, np.ndarray | slice, slice]]:
    """Views in pieces that fit the cache: the rows of the group, and their numbers from 1."""
    first = 1
    for view in views:
        for part in graphs.chunks(len(view.rows)):
            rows = part if isinstance(view.rows, range) else view.rows[part]
            yield view, rows, slice(first + part.start, first + part.stop)
        first += len(view.rows)


class Kind(NamedTuple):
    """Factors that hold `n_own` nodes of a block (2 for a link of a path) and `n_others` more."""

    n_own: int
    n_others: int


Views = dict[Kind, list[View]]


class Incidences(NamedTuple):
    """Factors of one kind, placed by the nodes that they act on.

    `sources` (rows, factors, width) counts through the kind's views from 1; 0 is padding.
    `others` (rows, factors, n_others, width) holds the slots of the other nodes.
    """

    kind: Kind
    sources: np.ndarray
    others: np.ndarray

    @classmethod
    def empty(cls, kind: Kind, rows: int, factors: int, width: int) -> "Incidences":
        others = np.zeros((rows, factors, kind.n_others, width), np.uint32)
        return cls(kind, np.zeros((rows, factors, width), np.int32), others)


def find_views(
    topology: Topology, path: np.ndarray, position: np.ndarray, free: np.ndarray
) -> Views:
    if sum(nodes.size for nodes in topology.factors) > _MAX_INCIDENCES:
        raise TooLarge(f"the factors list more than the limit of {_MAX_INCIDENCES:,} nodes")
    views: Views = {}
    has_paths, is_free = position.any(), free[path]
    for group, nodes in enumerate(topology.factors):
        arity, on = nodes.shape[1], path[nodes.T] if has_paths else nodes.T
        for own in range(arity):
            alone = np.ones(len(nodes), bool) if free.all() else is_free[nodes[:, own]]
            selections: dict[tuple[int, ...], np.ndarray] = {(own,): alone}
            for other in sorted(set(range(arity)) - {own}) if has_paths else ():
                together = on[other] == on[own]
                if together.any():
                    alone &= ~together
                    earlier = position[nodes[:, other]] < position[nodes[:, own]]
                    selections[other, own] = together & earlier
            for first, selected in selections.items():
                if selected.any():
                    columns = (*first, *(i for i in range(arity) if i not in first))
                    rows = range(len(nodes)) if selected.all() else np.flatnonzero(selected)
                    kind = Kind(len(first), arity - len(first))
                    views.setdefault(kind, []).append(View(group, rows, columns))
    return dict(sorted(views.items()))


def members(topology: Topology, view: View, rows: np.ndarray | slice, first: int) -> np.ndarray:
    """Shape (columns, rows): the nodes of a view, from its column `first` on."""
    return topology.factors[view.group][rows].T[list(view.columns[first:])]


def node_degrees(topology: Topology, views: Views) -> np.ndarray:
    """Shape (kinds, nodes). A link belongs to its later node."""
    counts = np.zeros((len(views), topology.n_nodes), np.int32)
    for row, (kind, found) in zip(counts, views.items(), strict=True):
        for view, rows, _ in pieces(found):
            np.add.at(row, members(topology, view, rows, kind.n_own - 1)[0], np.int32(1))
    return counts


def colour_blocks(
    blocks: np.ndarray, path: np.ndarray, edges: np.ndarray, **options: bool
) -> np.ndarray:
    """Colours for some of the paths, given each node's `path` and the edges between nodes."""
    numbers = np.full(len(path), -1, np.int32)
    numbers[blocks] = np.arange(len(blocks), dtype=np.int32)
    numbers = numbers[path]
    if not np.array_equal(numbers, np.arange(len(path), dtype=np.int32)):
        edges = numbers[edges]
        edges = edges[(edges[:, 0] | edges[:, 1]) >= 0]
    return graphs.colour(len(blocks), edges, **options)


def conditional_tables(kind: Kind, views: list[View], tables: tuple[Array, ...]) -> Array:
    """Shape (1 + factors, 1 or 4, 2**n_others): log-odds of a node, or log-weights of a link."""

    def entries(view: View, rows: np.ndarray | slice) -> Array:
        energies = finite_tables(tables[view.group][rows])[:, reordering(np.array(view.columns))]
        energies = energies.reshape(len(energies), 1 << kind.n_own, -1)
        return energies[:, :1] - energies[:, 1:] if kind.n_own == 1 else -energies

    shape = kind.n_own**2, 1 << kind.n_others
    if is_traced(tables):
        parts = [entries(v, slice(None) if isinstance(v.rows, range) else v.rows) for v in views]
        return working_precision(jnp.concatenate([jnp.zeros((1, *shape)), *parts]))
    tables = tuple(map(np.asarray, tables))
    result = np.zeros((1 + sum(len(view.rows) for view in views), *shape), jnp.result_type(float))
    for view, rows, numbers in pieces(views):
        result[numbers] = entries(view, rows)
    return result


def arrange(conditionals: Array, sources: np.ndarray) -> Array:
    """The tables of `sources`, shape (rows, factors, 1 or 4, 2**n_others, width)."""

    def arranged(part: np.ndarray) -> Array:
        return namespace(conditionals).take(conditionals, part, axis=0).transpose(0, 1, 3, 4, 2)

    if is_traced(conditionals):
        return arranged(sources)
    shape = *sources.shape[:2], *conditionals.shape[1:], sources.shape[2]
    result = np.empty(shape, conditionals.dtype)
    for part in graphs.chunks(len(sources), sources[0].size):
        result[part] = arranged(sources[part])
    return result


def own_slice(array: Array, *index: Scalar) -> Array:
    """`array[index]` as a slice of its own: a CPU does not vectorise slices of a shared one."""
    rest = array.shape[len(index) :]
    corner = [np.int32(i) if isinstance(i, int) else i for i in (*index, *(0 for _ in rest))]
    part = lax.dynamic_slice(array, corner, (1,) * len(index) + rest, allow_negative_indices=False)
    return lax.reshape(part, rest)


def pass_on(log_odds: Array, link: Array | list[Array]) -> Array:
    """What a node's log-odds give the next, through log-weights of the pairs 00, 01, 10 and 11."""
    zero, one = jnp.minimum(-log_odds, 0), jnp.minimum(log_odds, 0)
    a, b, c, d = zero + link[1], one + link[3], zero + link[0], one + link[2]
    # log((e^a + e^b) / (e^c + e^d)), with a single logarithm.
    ratio = (1 + jnp.exp(-jnp.abs(a - b))) / (1 + jnp.exp(-jnp.abs(c - d)))
    return jnp.maximum(a, b) - jnp.maximum(c, d) + jnp.log(ratio)
