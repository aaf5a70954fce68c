"""The circuit behind a machine, read back from its factors (Lemmas 3 and 4 in reverse)."""

import heapq
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.machines import HBM
from stoqjax.machines.tables import distinct_rows

# Gates are read and measured one by one. With this many, the penalty would be huge anyway.
_MOST_SITES, _MOST_TABLES = 10_000, 20_000


class Gate(NamedTuple):
    """An operator whose table, over (flipped after, flipped before, controls), has a number."""

    flipped: tuple[int, ...]
    controls: tuple[int, ...]
    table: int


def square_root(hbm: HBM) -> HBM | None:
    """The machine whose `square` this is, if no factor on visible nodes alone forbids anything."""
    n_hidden, odd = divmod(hbm.n_hidden, 2)
    groups = []
    for nodes, tables in hbm.groups:
        is_hidden = nodes >= hbm.n_visible
        own, copied = nodes.max(axis=1) < hbm.n_visible + n_hidden, is_hidden.any(axis=1)
        if (
            odd
            or not np.array_equal((nodes + n_hidden * is_hidden)[own & copied], nodes[~own])
            or not np.array_equal(tables[own & copied], tables[~own])
            or np.isinf(tables[~copied]).any()
        ):
            return None
        groups.append((nodes[own], (tables * np.where(copied, 1.0, 0.5)[:, None])[own]))
    return HBM.from_groups(hbm.n_visible, n_hidden, groups)


def read_gates(hbm: HBM) -> tuple[list[Gate], list[Float[np.ndarray, " states"]]] | None:
    """Gates that turn |+> into the machine's output, first to last, and their distinct tables.

    Factors are peeled off from the visible end. Any order of peeling gives the same state; taking
    the highest hidden node first gives the order in which a circuit made them.
    """
    tables: list[np.ndarray] = []
    numbers: list[int] = []
    for energies in hbm.tables:
        distinct, which = distinct_rows(np.asarray(energies))
        numbers += (which + len(tables)).tolist()
        tables += list(distinct)
    n_sites, n_nodes = hbm.n_visible, hbm.n_nodes
    if n_sites > _MOST_SITES or len(tables) > _MOST_TABLES:
        return None
    rows = [row for nodes in hbm.topology.factors for row in nodes.tolist()]
    site_of = {node: node for node in range(n_sites)}
    waiting: list[set[int]] = [set() for _ in range(n_nodes)]
    for factor, row in enumerate(rows):
        for node in row:
            waiting[node].add(factor)

    def n_flipped(factor: int) -> int | None:
        """How many sites the factor flips, if it can be the last gate of those that are left."""
        row = rows[factor]
        unseen = [column for column, node in enumerate(row) if node not in site_of]
        count = len(unseen)
        is_last = all(len(waiting[node]) == 1 for node in row[:count])
        return count if is_last and unseen == list(range(count, 2 * count)) else None

    ready: list[tuple[int, int]] = []
    gates, peeled = [], set()

    def offer(factors: set[int]) -> None:
        for factor in factors:
            if (count := n_flipped(factor)) is not None:
                born = [node for node in rows[factor][:count] if node >= n_sites]
                heapq.heappush(ready, (-max(born, default=n_nodes + (count == 0)), factor))

    offer(set().union(*waiting[:n_sites]))
    while ready:
        factor = heapq.heappop(ready)[1]
        if factor in peeled or (count := n_flipped(factor)) is None:
            continue
        peeled.add(factor)
        row = rows[factor]
        flipped = tuple(site_of[node] for node in row[:count])
        controls = tuple(site_of[node] for node in row[2 * count :])
        gates.append(Gate(flipped, controls, numbers[factor]))
        site_of.update(zip(row[count : 2 * count], flipped, strict=True))
        for node in row:
            waiting[node].discard(factor)
        for column, node in enumerate(row):
            if count <= column < 2 * count or len(waiting[node]) == 1:
                offer(waiting[node])
    return (gates[::-1], tables) if len(gates) == len(rows) else None
