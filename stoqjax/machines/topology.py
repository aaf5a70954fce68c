"""The hypergraph of a machine, and checks on the node lists that users give."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoqjax.arrays import Static
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.storage import storable

MAX_NODES = 2**28
MAX_ARITY = 20


@storable
@dataclass(frozen=True, eq=False, repr=False)
class Topology(Static):
    """`factors` holds one int32 array of shape (factors, arity) per arity, in rising order."""

    n_visible: int
    n_hidden: int
    factors: tuple[np.ndarray, ...]

    def __post_init__(self) -> None:
        check_node_count(self.n_nodes)

    @property
    def n_nodes(self) -> int:
        return self.n_visible + self.n_hidden

    @property
    def n_factors(self) -> int:
        return sum(len(nodes) for nodes in self.factors)

    def __repr__(self) -> str:
        return f"Topology({self.n_visible} + {self.n_hidden} nodes, {self.n_factors} factors)"


class NodeCounts:
    """The node counts of a machine that has a `topology`."""

    topology: Topology

    @property
    def n_visible(self) -> int:
        return self.topology.n_visible

    @property
    def n_hidden(self) -> int:
        return self.topology.n_hidden

    @property
    def n_nodes(self) -> int:
        return self.topology.n_nodes


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise TooLarge(f"{count:,} nodes are past the limit of {MAX_NODES:,}")


def index_rows(rows: Any, bound: int, describe: Callable[[int], str], noun: str) -> np.ndarray:
    """Equally long rows of distinct indices below `bound`, as int32. `describe` names a bad row."""
    indices = np.asarray(rows)
    if indices.size and indices.dtype.kind not in "iu":
        row = next((i for i, row in enumerate(rows) if np.asarray(row).dtype.kind not in "iu"), 0)
        raise InvalidInput(f"{describe(row)}: {noun}s must be integers")
    ordered = np.sort(indices, axis=1)
    for faulty, fault in (
        ((indices < 0) | (indices >= bound), f"has a {noun} outside 0..{bound - 1}"),
        (ordered[:, 1:] == ordered[:, :-1], f"repeats a {noun}"),
    ):
        if faulty.any():
            raise InvalidInput(f"{describe(int(faulty.any(axis=1).argmax()))} {fault}")
    return indices.astype(np.int32)


def positions_by_key(keys: Sequence[Any]) -> dict[Any, list[int]]:
    """Where each distinct key occurs, in rising order of keys."""
    positions = defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    return dict(sorted(positions.items()))
