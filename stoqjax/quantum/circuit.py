"""Positive operators, their circuits, and the machine of a circuit (Lemma 3)."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from flax import struct

from stoqjax.arrays import (
    Array,
    Static,
    bit_table,
    is_traced,
    namespace,
    real_array,
    reordering,
    whole_number,
)
from stoqjax.errors import InvalidInput
from stoqjax.machines import HBM, Machine, to_hbm
from stoqjax.machines.topology import MAX_NODES, check_node_count, index_rows, positions_by_key
from stoqjax.quantum.terms import check_size, entry_signs
from stoqjax.storage import storable


@storable
@struct.dataclass
class PositiveOperator:
    """A local matrix with no negative entry, kept as minus the logarithms of its entries.

    It can flip the sites `flipped` and is diagonal on `controls`. `energies` is a flat table over
    the bits of (flipped after, flipped before, controls).
    """

    flipped: tuple[int, ...] = struct.field(pytree_node=False)
    controls: tuple[int, ...] = struct.field(pytree_node=False)
    energies: Array

    @classmethod
    def from_matrix(cls, sites: Any, matrix: Any) -> "PositiveOperator":
        """The first site is the most significant bit. Zeros are allowed and stay zeros."""
        name = f"the operator on sites {tuple(np.ravel(sites).tolist())}"
        sites = index_rows([np.ravel(sites)], MAX_NODES, lambda _: name, "site")[0]
        check_size(1, len(sites), name)
        matrix, size = real_array(matrix, name), 1 << len(sites)
        if matrix.shape != (size, size):
            raise InvalidInput(f"{name} needs a {size} x {size} matrix, not shape {matrix.shape}")
        flips = np.ones(len(sites), bool)
        if not is_traced(matrix):
            if not (np.isfinite(matrix).all() and matrix.min() >= 0 and matrix.any()):
                raise InvalidInput(f"{name} needs finite entries, none negative and not all zero")
            flips = flipped_sites(entry_signs(matrix[None]))[0]
        blocks = control_blocks(matrix[None], flips)
        energies = minus_log(blocks).transpose(0, 2, 3, 1).reshape(-1)
        return cls(tuple(sites[flips].tolist()), tuple(sites[~flips].tolist()), energies)

    @property
    def sites(self) -> tuple[int, ...]:
        return self.flipped + self.controls

    @property
    def matrix(self) -> Array:
        """The dense matrix on `sites`."""
        size, n_blocks = 1 << len(self.flipped), 1 << len(self.controls)
        blocks = namespace(self).exp(-self.energies).reshape(size, 1, size, n_blocks)
        return (blocks * np.eye(n_blocks)[None, :, None]).reshape(size * n_blocks, -1)

    def __repr__(self) -> str:
        return f"PositiveOperator(flipped={self.flipped}, controls={self.controls})"


@storable
@dataclass(frozen=True, eq=False)
class Wiring(Static):
    """The distinct operators of a circuit, in banks of one shape, and the order of their use.

    Bank g acts on the rows of `sites[g]` and can flip the first `n_flipped[g]` of each. `sequence`
    numbers operators through all the banks, so a repeated time step is stored once.
    """

    n_sites: int
    sites: tuple[np.ndarray, ...]
    n_flipped: tuple[int, ...]
    sequence: np.ndarray


class WorldLines(NamedTuple):
    """The nodes of a circuit's machine.

    Site i after v flipping operators is node `nodes[starts[i] + v]`. Per bank, `factors` holds the
    nodes of each use of an operator, `operators` its row in the bank, and `positions` its place in
    the sequence.
    """

    nodes: np.ndarray
    starts: np.ndarray
    factors: tuple[np.ndarray, ...]
    operators: tuple[np.ndarray, ...]
    positions: tuple[np.ndarray, ...]


@storable
@struct.dataclass
class Circuit:
    """The state `exp(-offset) P_T ... P_1 sum_x |x>`, which is `|+>` evolved, not normalised."""

    wiring: Wiring = struct.field(pytree_node=False)
    energies: tuple[Array, ...]
    offset: Array

    @classmethod
    def from_operators(cls, n_sites: int, operators: Iterable[PositiveOperator]) -> "Circuit":
        """The first operator listed is the first applied."""
        n_sites, listed = whole_number(n_sites, "n_sites", 1), list(operators)
        for position, operator in enumerate(listed):
            if not isinstance(operator, PositiveOperator):
                raise InvalidInput(f"operator {position} is not a PositiveOperator")
            if max(operator.sites, default=0) >= n_sites:
                raise InvalidInput(
                    f"operator {position} on sites {operator.sites} has a site outside "
                    f"0..{n_sites - 1}"
                )
        banks = positions_by_key([(len(p.flipped), len(p.controls)) for p in listed])
        members = [[listed[i] for i in positions] for positions in banks.values()]
        wiring = Wiring(
            n_sites,
            tuple(np.array([p.sites for p in bank], np.int32) for bank in members),
            tuple(n_flipped for n_flipped, _ in banks),
            np.argsort([i for positions in banks.values() for i in positions]).astype(np.int32),
        )
        energies = [namespace(bank).stack([p.energies for p in bank]) for bank in members]
        return cls(wiring, tuple(energies), np.zeros(()))

    @property
    def n_sites(self) -> int:
        return self.wiring.n_sites

    @property
    def n_operators(self) -> int:
        return len(self.wiring.sequence)

    def __len__(self) -> int:
        return self.n_operators

    @property
    def banks(self) -> list[tuple[np.ndarray, int, Array]]:
        """The sites, the number of flipped sites and the energies of each bank."""
        return list(zip(self.wiring.sites, self.wiring.n_flipped, self.energies, strict=True))

    @property
    def operators(self) -> list[PositiveOperator]:
        """The operators in the order of their application."""
        wiring = self.wiring
        distinct = [
            PositiveOperator(tuple(row[:n_flipped]), tuple(row[n_flipped:]), energies)
            for sites, n_flipped, bank in self.banks
            for row, energies in zip(sites.tolist(), bank, strict=True)
        ]
        return [distinct[number] for number in wiring.sequence]

    def to_hbm(self) -> HBM:
        """The machine whose output is the state's amplitude.

        Each operator adds one factor, and one node for each site that it can flip. Hidden nodes are
        numbered in time order.
        """
        lines = world_lines(self.wiring)
        tables = [bank[rows] for bank, rows in zip(self.energies, lines.operators, strict=True)]
        groups = zip(lines.factors, tables, strict=True)
        return HBM.from_groups(self.n_sites, len(lines.nodes) - self.n_sites, groups, self.offset)

    def applied_to(self, start: Machine | None) -> HBM:
        """The machine of this circuit acting on the output of `start`, in place of |+>."""
        lines = world_lines(self.wiring)
        return attach(self.to_hbm(), start, lines.nodes[lines.starts[:-1]])

    def __repr__(self) -> str:
        return f"Circuit(n_sites={self.n_sites}, operators={self.n_operators})"


def attach(machine: HBM, factor: Machine | None, nodes: np.ndarray) -> HBM:
    """`machine` times the output of `factor` on `nodes`. The factor's hidden nodes come last."""
    if factor is None:
        return machine
    other = to_hbm(factor)
    places = np.append(nodes, machine.n_nodes + np.arange(other.n_hidden))
    groups = machine.groups + [(places[rows], tables) for rows, tables in other.groups]
    n_hidden = machine.n_hidden + other.n_hidden
    return HBM.from_groups(machine.n_visible, n_hidden, groups, machine.offset + other.offset)


@lru_cache(maxsize=4)
def world_lines(wiring: Wiring) -> WorldLines:
    n_sites, n_operators = wiring.n_sites, len(wiring.sequence)
    bounds = np.cumsum([0, *map(len, wiring.sites)])
    bank_of = np.searchsorted(bounds, wiring.sequence, side="right") - 1
    times = [np.flatnonzero(bank_of == bank) for bank in range(len(wiring.sites))]
    operators = [wiring.sequence[when] - bounds[bank] for bank, when in enumerate(times)]
    sites = [
        bank[rows].astype(np.int64) for bank, rows in zip(wiring.sites, operators, strict=True)
    ]

    # An event is the birth of a node: at time 0, or from the operator at position time - 1.
    period = n_operators + 1
    keys = [rows * period + when[:, None] + 1 for rows, when in zip(sites, times, strict=True)]
    flips = [key[:, :count].ravel() for key, count in zip(keys, wiring.n_flipped, strict=True)]
    events = np.sort(np.concatenate([np.arange(n_sites) * period, *flips]))
    check_node_count(len(events))
    starts = np.searchsorted(events, np.arange(n_sites + 1) * period)
    birth = events % period
    birth[starts[1:] - 1] = -1  # The last node of each site is visible, and comes first.
    nodes = np.empty(len(events), np.int32)
    nodes[np.argsort(birth, kind="stable")] = np.arange(len(events))

    factors = []
    for key, count in zip(keys, wiring.n_flipped, strict=True):
        following = np.searchsorted(events, key.T).T
        factors.append(nodes[np.concatenate([following[:, :count], following - 1], axis=1)])
    return WorldLines(nodes, starts, tuple(factors), tuple(operators), tuple(times))


def flipped_sites(signs: np.ndarray) -> np.ndarray:
    """Which of its sites each matrix can flip, from its `entry_signs`."""
    return (signs != 0) @ bit_table(signs.shape[1].bit_length() - 1).astype(bool)


def control_blocks(matrices: Array, flips: np.ndarray) -> Array:
    """Matrices that flip only the sites marked in `flips`, as (matrix, controls, after, before)."""
    index = reordering(np.argsort(flips, kind="stable")).reshape(-1, 1 << int(flips.sum()))
    return matrices[:, index[:, :, None], index[:, None, :]]


def minus_log(weights: Array) -> Array:
    """`-log(weights)`: +inf at zeros, where the gradient is 0 rather than NaN."""
    xp = namespace(weights)
    return xp.where(weights > 0, -xp.log(xp.where(weights > 0, weights, 1.0)), xp.inf)
