"""Standard models on networkx graphs. Sites follow `list(graph.nodes)`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoqjax.arrays import Array, is_traced, namespace, positive_number, real_array, whole_number
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.quantum.hamiltonian import Hamiltonian, pauli_terms
from stoqjax.quantum.terms import NEGATIVE, Terms, check_size

MAX_LATTICE_SITES = 2**20


def lattice(*sides: int, periodic: bool = False) -> Any:
    """The networkx graph of a box, with the last coordinate changing fastest.

    Periodic boundaries add nothing along a side of 1 or 2: each pair of sites has at most one bond.
    """
    import networkx as nx

    lengths = [whole_number(side, "a lattice's side", 1) for side in sides]
    if math.prod(lengths) > MAX_LATTICE_SITES:
        raise TooLarge(f"the lattice is past the limit of {MAX_LATTICE_SITES:,} sites")
    lengths = [length for length in reversed(lengths) if length > 1] or [1]
    return nx.grid_graph(lengths, periodic=[periodic and length > 2 for length in lengths])


def tfim(graph: Any, field: Any, coupling: Any = 1.0) -> Hamiltonian:
    """The transverse-field Ising model, `-coupling sum ZZ - field sum X`.

    `field` is a number or one per site, and `coupling` a number or one per edge: a sequence in the
    order of `graph.nodes` or `graph.edges`, or a mapping from them.
    """
    nodes, edges, pairs = _read_graph(graph)
    sites = np.arange(len(nodes), dtype=np.int32)[:, None]
    batches = [
        _strings("ZZ", pairs, -_one_each(coupling, edges, "coupling", "edge"), edges),
        _strings("X", sites, -_one_each(field, nodes, "field", "site"), nodes),
    ]
    return Hamiltonian.from_batches(batches, len(nodes))


def xxz(graph: Any, coupling: Any = 1.0, anisotropy: Any = 1.0) -> Hamiltonian:
    """`coupling sum (XX + YY + anisotropy ZZ)`, each a number or one per edge as in `tfim`."""
    nodes, edges, pairs = _read_graph(graph)
    exchange = _one_each(coupling, edges, "coupling", "edge")
    axial = exchange * _one_each(anisotropy, edges, "anisotropy", "edge")
    strengths = {"XX": exchange, "YY": exchange, "ZZ": axial}
    batches = [_strings(letters, pairs, values, edges) for letters, values in strengths.items()]
    return Hamiltonian.from_batches(batches, len(nodes))


def rydberg(
    positions: Any, rabi: Any, detuning: Any, c6: Any, cutoff: float | None = None
) -> Hamiltonian:
    """Atom arrays: `sum (rabi / 2) X - sum detuning n + sum over pairs of c6 / r**6 n n`.

    Bit 1 is the Rydberg state, `n = |1><1|`. `positions` has shape (atoms,) or (atoms, dimensions).
    `rabi` and `detuning` are numbers or one per atom. Every pair interacts, unless it is further
    apart than `cutoff`.
    """
    points = real_array(positions, "positions")
    if points.ndim not in (1, 2) or not len(points):
        raise InvalidInput("positions must have shape (atoms,) or (atoms, dimensions)")
    points = points.reshape(len(points), -1)
    atoms = range(len(points))
    if not is_traced(points) and not np.isfinite(points).all():
        raise InvalidInput("positions must be finite")
    if cutoff is None:
        check_size(len(atoms) * (len(atoms) - 1) // 2, 2, "a pair")
        pairs = np.stack(np.triu_indices(len(atoms), 1), axis=1).astype(np.int32)
    else:
        from scipy.spatial import KDTree

        # The margin keeps pairs that lie at the cutoff but for rounding.
        radius = positive_number(cutoff, "cutoff") * (1 + 1e-9)
        pairs = KDTree(points).query_pairs(radius, output_type="ndarray")
    squared = ((points[pairs[:, 0]] - points[pairs[:, 1]]) ** 2).sum(axis=1)
    if not is_traced(squared) and not squared.all():
        raise InvalidInput(f"atoms {tuple(pairs[squared.argmin()].tolist())} share a position")

    def excited(sites: np.ndarray, energies: Array) -> Terms:
        projector = np.diag(np.arange(1 << sites.shape[1]) == (1 << sites.shape[1]) - 1)
        signs = np.tile(NEGATIVE * projector[-1, ::-1], (len(sites), 1))
        return Terms(sites, energies[:, None, None] * projector[None], signs)

    sites = np.arange(len(atoms), dtype=np.int32)[:, None]
    batches = [
        _strings("X", sites, _one_each(rabi, atoms, "rabi", "atom") / 2, atoms),
        excited(sites, -_one_each(detuning, atoms, "detuning", "atom")),
        excited(pairs.astype(np.int32), _one_each(c6, squared, "c6", "pair") / squared**3),
    ]
    return Hamiltonian.from_batches(batches, len(atoms))


def _read_graph(graph: Any) -> tuple[list[Any], list[Any], np.ndarray]:
    if not hasattr(graph, "nodes") or not hasattr(graph, "edges"):
        raise InvalidInput(f"expected a networkx graph, not {type(graph).__name__}")
    nodes, edges = list(graph.nodes), list(graph.edges())
    site_of = {node: site for site, node in enumerate(nodes)}
    pairs = np.array([site_of[node] for edge in edges for node in edge], np.int32).reshape(-1, 2)
    loops = np.flatnonzero(pairs[:, 0] == pairs[:, 1])
    if len(loops):
        raise InvalidInput(
            f"the term on edge {edges[loops[0]]!r} repeats a site: remove self-loops"
        )
    return nodes, edges, pairs


def _one_each(values: Any, owners: Any, what: str, owner: str) -> Array:
    if isinstance(values, Mapping):
        if owner == "edge":
            values = {tuple(edge)[::-1]: value for edge, value in values.items()} | dict(values)
        if missing := [key for key in owners if key not in values]:
            raise InvalidInput(f"{what} has no value for {owner} {missing[0]!r}")
        values = [values[key] for key in owners]
    array = real_array(values, what)
    if array.shape not in ((), (len(owners),)):
        raise InvalidInput(
            f"{what} must be a number or one per {owner} ({len(owners)}), not shape {array.shape}"
        )
    return namespace(array).broadcast_to(array, (len(owners),))


def _strings(letters: str, sites: np.ndarray, coefficients: Array, owners: Any) -> Terms:
    return pauli_terms(letters, sites, coefficients, lambda row: f"{letters} on {owners[row]!r}")
