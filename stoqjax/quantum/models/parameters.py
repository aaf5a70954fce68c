"""A model's parameters, one for each site or edge, from arguments and from the graph."""

import numbers
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from stoqjax.arrays import Array, is_traced, namespace, real_array
from stoqjax.errors import InvalidInput
from stoqjax.machines.labels import labels_of
from stoqjax.quantum.models.lattices import check_graph, sublattices

if TYPE_CHECKING:
    import networkx as nx

# A number, a sequence, a mapping or series, or the name of one of the graph's attributes.
Parameter: TypeAlias = ArrayLike | Array | Mapping[Any, Any] | str
Values: TypeAlias = Float[Array, " owners"]

# Attributes that stand for terms. Others, such as positions and indices, describe the drawing.
_TERM_NAMES = {
    "site": {"bias", "field", "h", "hx", "hz", "h_x", "h_z", "mu", "potential", "weight"},
    "edge": {"anisotropy", "delta", "jz", "j_z"},
}


class ModelGraph:
    """Sites follow `list(graph.nodes)`. It notes what is read, so that nothing is passed over."""

    def __init__(self, graph: "nx.Graph", ignore: Iterable[Hashable]) -> None:
        check_graph(graph)
        self._graph = graph
        self.nodes, self.edges = list(graph.nodes), list(graph.edges())
        site_of = {node: site for site, node in enumerate(self.nodes)}
        self.sites = np.arange(len(self.nodes), dtype=np.int32)[:, None]
        ends = [site_of[node] for edge in self.edges for node in edge]
        self.pairs = np.array(ends, np.int32).reshape(-1, 2)
        if len(loops := np.flatnonzero(self.pairs[:, 0] == self.pairs[:, 1])):
            raise InvalidInput(
                f"the term on edge {self.edges[loops[0]]!r} repeats a site: remove self-loops"
            )
        self._attributes = {
            "site": [attributes for _, attributes in graph.nodes(data=True)],
            "edge": [attributes for _, _, attributes in graph.edges(data=True)],
        }
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        self._read: dict[str, list[Values]] = {"site": [], "edge": []}
        self._has_coupling = True

    def couplings(self, coupling: Parameter | None) -> Values:
        """By default each edge's `weight`, which is 1 where it is missing, as in networkx."""
        if coupling is None:
            self._has_coupling, edges = False, self._attributes["edge"]
            is_weighted = "weight" not in self._ignored and any(edges)
            coupling = [edge.get("weight", 1.0) for edge in edges] if is_weighted else 1.0
        return self.values(coupling, "coupling", "edge")

    def values(self, given: Parameter, what: str, owner: str) -> Values:
        owners = self.nodes if owner == "site" else self.edges
        if isinstance(name := given, str):
            for key, attributes in zip(owners, self._attributes[owner], strict=True):
                if name not in attributes:
                    raise InvalidInput(f"{what} is {name!r}, but {owner} {key!r} has no {name!r}")
            given = [attributes[name] for attributes in self._attributes[owner]]
        self._read[owner].append(found := one_each(given, owners, what, owner))
        return found

    def alternating_signs(self) -> Float[np.ndarray, " sites"]:
        """+1 on sublattice 0 and -1 on sublattice 1, where every edge joins the two."""
        labels = sublattices(self._graph)
        if labels.max() > 1 or np.any(labels[self.pairs[:, 0]] == labels[self.pairs[:, 1]]):
            raise InvalidInput(
                "a staggered field needs two sublattices with every edge between them, unlike a "
                "lattice with triangles or an odd periodic side; give `longitudinal` for each site"
            )
        return 1.0 - 2 * labels

    def check_nothing_is_left(self) -> None:
        """Refuse the attributes that look like terms, unless their values have been used."""
        for owner, listed in self._attributes.items():
            for name in dict.fromkeys(name for attributes in listed for name in attributes):
                is_coupling = owner == "edge" and not self._has_coupling and name != "weight"
                is_term = is_coupling or str(name).lower() in _TERM_NAMES[owner]
                if is_term and name not in self._ignored and self._is_left(name, owner):
                    raise InvalidInput(
                        f"the {owner}s of the graph have the attribute {name!r}, which this model "
                        f"would leave out; give its name as a parameter, add its terms with "
                        f"Hamiltonian.from_paulis, or pass ignore=[{name!r}]"
                    )

    def _is_left(self, name: Hashable, owner: str) -> bool:
        found = [attributes.get(name) for attributes in self._attributes[owner]]
        places = [place for place, value in enumerate(found) if isinstance(value, numbers.Number)]
        values = np.array([found[place] for place in places])
        is_used = (is_traced(r) or np.array_equal(r[places], values) for r in self._read[owner])
        return bool(values.any()) and not any(is_used)


def one_each(
    values: Parameter, owners: Sequence[Any] | np.ndarray, what: str, owner: str
) -> Values:
    """Keys of a mapping, or the index of a series, are matched to `owners`."""
    index = labels_of(values)
    if (isinstance(index, range) and set(index) == set(map(_key, owners))) or isinstance(
        index, tuple
    ):
        values = dict(zip(index, np.asarray(values), strict=True))
    if isinstance(values, Mapping):
        values = _matched(values, list(map(_key, owners)), what, owner)
    array = real_array(values, what)
    if array.shape not in ((), (len(owners),)):
        raise InvalidInput(
            f"{what} must be a number or one per {owner} ({len(owners)}), not shape {array.shape}"
        )
    return namespace(array).broadcast_to(array, (len(owners),))


def _key(owner: Any) -> Hashable:
    return tuple(owner.tolist()) if isinstance(owner, np.ndarray) else owner


def _matched(values: Mapping[Any, Any], keys: list[Any], what: str, owner: str) -> list[Any]:
    known, found = set(keys), {}
    for key, value in values.items():
        is_pair = owner in ("edge", "pair") and isinstance(key, tuple | frozenset)
        ways = [tuple(key), tuple(key)[::-1]] if is_pair else [key]
        if not (places := [way for way in ways if way in known]):
            raise InvalidInput(f"{what} has a value for {key!r}, which is no {owner} of the model")
        for place in places:
            if place == key or place not in values:
                found[place] = value
            elif (
                key not in known and not is_traced(value, values[place]) and value != values[place]
            ):
                raise InvalidInput(f"{what} has different values for {place!r} and {key!r}")
    if missing := [key for key in keys if key not in found]:
        raise InvalidInput(f"{what} has no value for {owner} {missing[0]!r}")
    return [found[key] for key in keys]
