"""Any finite machine as a Boltzmann machine, with new hidden units for its factors (Theorem 9)."""

import math
from typing import NamedTuple

import numpy as np

from stoqjax.arrays import ranks_within
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines.hbm import HBM
from stoqjax.machines.pairwise import BoltzmannMachine, Ising
from stoqjax.machines.reduction.units import (
    MAX_EXACT_ARITY,
    Units,
    exact_units,
    sharp_units,
    sharpness,
)
from stoqjax.machines.spins import quadratic_part, to_bits
from stoqjax.machines.tables import distinct_rows
from stoqjax.machines.topology import Topology

METHODS = (None, "exact", "paper")
MAX_WEIGHTS = 2**27


class Expansion(NamedTuple):
    """The new units follow the old nodes. `error` bounds the total variation."""

    machine: BoltzmannMachine
    error: float


class _Placed(NamedTuple):
    """`units` of distinct tables, and the factors on `nodes` that have table `which`."""

    nodes: np.ndarray
    which: np.ndarray
    units: Units


def expand(hbm: HBM, epsilon: float, method: str | None, kept: np.ndarray) -> Expansion:
    """Replace interactions by units, except those of pairs with a node marked in `kept`."""
    wide, narrow, offset, rounding = [], [], float(hbm.offset), 0.0
    for nodes, given in hbm.groups:
        lowest = np.min(given, axis=1, keepdims=True)
        tables, offset = np.asarray(given) - lowest, offset + float(lowest.sum())
        # Weights mix a table's entries, so its largest one blurs the others.
        rounding += np.finfo(float).eps * nodes.shape[1] * tables.max(axis=1).sum()
        is_wide = np.full(len(nodes), nodes.shape[1] > 2)
        if nodes.shape[1] == 2 and method == "paper":
            is_wide[:] = ~kept[nodes].any(axis=1)
        wide += [(nodes[is_wide], tables[is_wide])] if is_wide.any() else []
        narrow += [] if is_wide.all() else [(nodes[~is_wide], tables[~is_wide])]
    # Ranges of the errors in logarithms add, and total variation is at most tanh(range / 4).
    budget = 3.99 * math.atanh(epsilon)
    slack = max(budget - rounding, budget / 10) / max(sum(len(nodes) for nodes, _ in wide), 1)
    placed = [part for group in wide for part in _place(*group, slack, method)]

    rests = [(part.nodes, part.units.rest[part.which]) for part in placed]
    rest = quadratic_part(hbm.topology, narrow + rests, offset)
    direct = kept[rest.edges].any(axis=1)
    couplings, which = np.unique(rest.J[~direct], return_inverse=True)
    pairs = exact_units(np.outer(couplings, [1.0, -1, -1, 1]), 2)
    placed.append(_Placed(rest.edges[~direct], which, pairs))
    fields = quadratic_part(hbm.topology, [(rest.edges[~direct], pairs.rest[which])], 0.0)
    topology = Topology(hbm.n_visible, hbm.n_hidden, (rest.edges[direct],))
    base = Ising(topology, None, rest.h + fields.h, rest.J[direct], rest.offset + fields.offset)

    error = math.tanh((rounding + sum(part.units.slack[part.which].sum() for part in placed)) / 4)
    if error > epsilon:
        raise InvalidInput(
            f"rounding alone allows an error of {error:.1e}, past epsilon={epsilon:g}; raise "
            "epsilon, write huge energies as inf, or use machines.soften to give forbidden states "
            "a penalty of your own"
        )
    return Expansion(_attach(to_bits(base), placed), error)


def _place(
    nodes: np.ndarray, tables: np.ndarray, slack: float, method: str | None
) -> list[_Placed]:
    """By default each table takes the construction with the smaller largest weight."""
    arity = nodes.shape[1]
    if method == "exact" and arity > MAX_EXACT_ARITY:
        raise TooLarge(
            f"a factor on {arity} nodes is past the limit of {MAX_EXACT_ARITY} for exact units; "
            "leave method unset"
        )
    _check_weights(tables.size * arity // 4)
    distinct, which = distinct_rows(tables)
    if method == "paper" or arity > MAX_EXACT_ARITY:
        return [_Placed(nodes, which, sharp_units(distinct, slack))]
    exact = exact_units(distinct, 3)
    is_sharp = (exact.largest_weights() > sharpness(distinct, slack) / 2) & (method is None)
    chosen, rows = is_sharp[which], np.cumsum(is_sharp) - 1
    return [
        _Placed(nodes[~chosen], which[~chosen], exact),
        _Placed(nodes[chosen], rows[which[chosen]], sharp_units(distinct[is_sharp], slack)),
    ]


def _attach(base: BoltzmannMachine, placed: list[_Placed]) -> BoltzmannMachine:
    edges, weights, biases = [base.edges], [base.weights], [base.biases]
    for nodes, which, units in placed:
        counts = np.bincount(units.owners, minlength=len(units.rest))
        sizes = np.bincount(units.owners, np.count_nonzero(units.weights, axis=1), len(counts))
        _check_weights(sum(map(len, weights)) + int(sizes[which].sum()))
        owners = np.repeat(np.arange(len(nodes)), counts[which])
        places = (np.cumsum(counts) - counts)[which[owners]] + ranks_within(counts[which])
        rows = np.argsort(units.owners, kind="stable")[places]
        new, columns = np.nonzero((units.weights != 0)[rows])
        ends = nodes[owners[new], columns], sum(map(len, biases)) + new
        edges.append(np.stack(ends, axis=1, dtype=np.int32))
        weights.append(units.weights[rows[new], columns])
        biases.append(units.biases[rows])
    n_hidden = sum(map(len, biases)) - base.n_visible
    topology = Topology(base.n_visible, n_hidden, (np.concatenate(edges),))
    return BoltzmannMachine(
        topology, None, np.concatenate(biases), np.concatenate(weights), base.offset
    )


def _check_weights(count: int) -> None:
    if count > MAX_WEIGHTS:
        raise TooLarge(
            f"the hidden units need {count:,} weights or more, past the limit of {MAX_WEIGHTS:,}; "
            "use the machine as it is, or fit a smaller one"
        )
