"""Small irregular models for the Renyi entropy, one family for each set of moves."""

from collections.abc import Callable

import networkx as nx
import numpy as np

import stoqjax as sx

N = 8
_BLOCKADE = -np.kron(np.kron(np.diag([1, 0]), [[0, 1], [1, 0]]), np.diag([1, 0]))

Rng = np.random.Generator


def _graph(rng: Rng, strides: list[int]) -> nx.Graph:
    """A ring with two chords, of these lengths, whose sites are numbered at random."""
    graph = nx.cycle_graph(N)
    graph.add_edges_from((i, (i + rng.choice(strides)) % N) for i in rng.choice(N, 2))
    return nx.relabel_nodes(graph, dict(enumerate(rng.permutation(N).tolist())))


def _each(letter: str, values: np.ndarray) -> sx.Hamiltonian:
    return sx.Hamiltonian.from_paulis([(letter, (i,), value) for i, value in enumerate(values)])


def _ising(rng: Rng, sign: float) -> sx.Hamiltonian:
    graph = _graph(rng, [2, 4])
    return sx.tfim(graph, rng.uniform(0.7, 1.7, N), sign * rng.uniform(0.5, 1.3, len(graph.edges)))


def _xxz(rng: Rng) -> sx.Hamiltonian:
    graph = _graph(rng, [3])
    return sx.xxz(graph, rng.uniform(0.5, 1.5, len(graph.edges)), rng.choice([0.3, 1.0, 1.6]))


def _bosons(rng: Rng) -> sx.Hamiltonian:
    graph = _graph(rng, [2, 4])
    hops = sx.xxz(graph, -rng.uniform(0.5, 1.5, len(graph.edges)), -0.6)
    return hops + _each("Z", rng.normal(0, 0.4, N))


def _rydberg(rng: Rng) -> sx.Hamiltonian:
    places = np.indices((2, N // 2)).reshape(2, N).T + rng.uniform(-0.08, 0.08, (N, 2))
    return sx.rydberg(rng.permutation(places), 2.0, rng.uniform(0, 2), 4.0)


def _blockade(rng: Rng) -> sx.Hamiltonian:
    terms = [((i - 1) % N, i, (i + 1) % N) for i in range(N)]
    flips = sx.Hamiltonian.from_terms(
        [(sites, rng.uniform(0.7, 1.3) * _BLOCKADE) for sites in terms]
    )
    return flips + _each("Z", rng.normal(0, 0.2, N))


def _triples(rng: Rng) -> sx.Hamiltonian:
    strings = [(p, rng.permutation(N)[:3], -rng.uniform(0.4, 1)) for p in ["XXX", "ZZZ"] * 2]
    return _ising(rng, 0.6) + sx.Hamiltonian.from_paulis(strings, N)


def _only_triples(rng: Rng) -> sx.Hamiltonian:
    strings = [("XXX", (i, i + 1, i + 2), -rng.uniform(0.7, 1.3)) for i in range(N - 2)]
    return sx.Hamiltonian.from_paulis(strings) + _each("Z", rng.uniform(0.5, 1.2, N))


# The Hamiltonian, and a number of ones.
FAMILIES: dict[str, tuple[Callable[[Rng], sx.Hamiltonian], int | None]] = {
    "Ising": (lambda rng: _ising(rng, 1), None),
    "Ising in a field": (lambda rng: _ising(rng, 1) + _each("Z", -rng.uniform(0, 0.1, N)), None),
    "XXZ": (_xxz, None),
    "frustrated": (lambda rng: _ising(rng, -1) + _each("Z", rng.normal(0, 0.3, N)), None),
    "Rydberg": (_rydberg, None),
    "blockade": (_blockade, None),
    "three sites": (_triples, None),
    "triple flips": (_only_triples, None),
    "bosons": (_bosons, None),
    "three bosons": (_bosons, 3),
    "hops and flips": (lambda rng: _bosons(rng) + _each("X", -rng.uniform(0.3, 0.7, N)), None),
}
