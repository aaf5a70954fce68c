"""Standard models on networkx graphs. Sites follow `list(graph.nodes)`."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from stoqjax.arrays import Array, is_traced, positive_number, real_array, whole_number
from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.quantum.hamiltonian import Hamiltonian, pauli_terms
from stoqjax.quantum.models.parameters import ModelGraph, Parameter, one_each
from stoqjax.quantum.terms import NEGATIVE, Terms, check_size

if TYPE_CHECKING:
    import networkx as nx

MAX_LATTICE_SITES = 2**20


def lattice(*sides: int, periodic: bool = False) -> "nx.Graph":
    """The networkx graph of a box, with the last coordinate changing fastest.

    Periodic boundaries add nothing along a side of 1 or 2: each pair of sites has at most one bond.
    """
    import networkx as nx

    lengths = [whole_number(side, "a lattice's side", 1) for side in sides]
    if math.prod(lengths) > MAX_LATTICE_SITES:
        raise TooLarge(f"the lattice is past the limit of {MAX_LATTICE_SITES:,} sites")
    lengths = [length for length in reversed(lengths) if length > 1] or [1]
    return nx.grid_graph(lengths, periodic=[periodic and length > 2 for length in lengths])


def tfim(
    graph: "nx.Graph",
    field: Parameter,
    coupling: Parameter | None = None,
    *,
    ignore: Iterable[Hashable] = (),
) -> Hamiltonian:
    """The transverse-field Ising model, `-coupling sum ZZ - field sum X`.

    `field` is a number or one per site, and `coupling` a number or one per edge: a sequence in the
    order of `graph.nodes` or `graph.edges`, a mapping from them, or the name of an attribute. By
    default the coupling is each edge's `weight`, or 1. Other attributes that look like terms are
    refused, unless they are listed in `ignore`.
    """
    model = ModelGraph(graph, ignore)
    batches = [
        _strings("ZZ", model.pairs, -model.couplings(coupling), model.edges),
        _strings("X", model.sites, -model.values(field, "field", "site"), model.nodes),
    ]
    model.check_nothing_is_left()
    return Hamiltonian.from_batches(batches, len(model.nodes))


def xxz(
    graph: "nx.Graph",
    coupling: Parameter | None = None,
    anisotropy: Parameter = 1.0,
    *,
    ignore: Iterable[Hashable] = (),
) -> Hamiltonian:
    """`coupling sum (XX + YY + anisotropy ZZ)`, each a number or one per edge as in `tfim`."""
    model = ModelGraph(graph, ignore)
    exchange = model.couplings(coupling)
    axial = exchange * model.values(anisotropy, "anisotropy", "edge")
    model.check_nothing_is_left()
    strengths = {"XX": exchange, "YY": exchange, "ZZ": axial}
    batches = [
        _strings(name, model.pairs, values, model.edges) for name, values in strengths.items()
    ]
    return Hamiltonian.from_batches(batches, len(model.nodes))


def rydberg(
    positions: ArrayLike | Array,
    rabi: Parameter,
    detuning: Parameter,
    c6: Parameter,
    cutoff: float | None = None,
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
        return Terms(sites, energies[:, None, None] * projector[None].astype(float), signs)

    sites = np.arange(len(atoms), dtype=np.int32)[:, None]
    batches = [
        _strings("X", sites, one_each(rabi, atoms, "rabi", "atom") / 2, atoms),
        excited(sites, -one_each(detuning, atoms, "detuning", "atom")),
        excited(pairs.astype(np.int32), one_each(c6, pairs, "c6", "pair") / squared**3),
    ]
    return Hamiltonian.from_batches(batches, len(atoms))


def _strings(
    letters: str, sites: np.ndarray, coefficients: Array, owners: Sequence[Hashable]
) -> Terms:
    return pauli_terms(letters, sites, coefficients, lambda row: f"{letters} on {owners[row]!r}")
