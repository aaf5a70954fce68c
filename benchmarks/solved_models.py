"""Families of seeded models, with answers from dense diagonalisation or free fermions."""

import itertools
from typing import Any, NamedTuple

import numpy as np

import stoqjax as sx
from benchmarks.qmc import pattern, positions
from tests import oracles

Strings = list[tuple[str, tuple[int, ...], float]]


class Solved(NamedTuple):
    """`truths` has the energy and each of the `observables`."""

    hamiltonian: sx.Hamiltonian
    observables: dict[str, Any]
    truths: dict[str, float]
    ones: int | None = None


def _dense(
    hamiltonian: sx.Hamiltonian,
    matrix: np.ndarray,
    beta: float | None,
    signs: np.ndarray,
    off_diagonal: Strings,
    ones: int | None = None,
) -> Solved:
    n = len(signs)
    bits = oracles.all_bits(n)
    kept = np.flatnonzero(bits.sum(axis=1) == ones) if ones else np.arange(2**n)
    sector, spins = np.ix_(kept, kept), 1 - 2 * bits[kept]
    levels, states = np.linalg.eigh(matrix[sector])
    weights = np.arange(len(levels)) == 0 if beta is None else np.exp(-beta * (levels - levels[0]))
    weights = weights / weights.sum()
    density = states * weights @ states.T
    truths = {
        "energy": weights @ levels,
        "order": np.diag(density) @ (spins @ signs / n) ** 2,
        "correlation": np.diag(density) @ (spins[:, 0] * spins[:, n // 2]),
        "off-diagonal": np.sum(density * oracles.dense_paulis(off_diagonal, n)[sector]),
    }
    return Solved(hamiltonian, _observables(signs, (0, n // 2), off_diagonal), truths, ones)


def _observables(signs: np.ndarray, pair: tuple[int, int], off_diagonal: Strings) -> dict[str, Any]:
    return {
        "order": sx.observables.order(signs),
        "correlation": sx.observables.correlation("ZZ", pair),
        "off-diagonal": sx.Hamiltonian.from_paulis(off_diagonal),
    }


def _of_strings(strings: Strings, beta: float | None, signs: np.ndarray, *rest: Any) -> Solved:
    matrix = oracles.dense_paulis(strings, len(signs))
    return _dense(sx.Hamiltonian.from_paulis(strings), matrix, beta, signs, *rest)


def _on_sites(letter: str, strengths: np.ndarray) -> Strings:
    return [(letter, (site,), strength) for site, strength in enumerate(strengths)]


def _on_pairs(letters: str, pairs: Any, strengths: np.ndarray) -> Strings:
    return [(letters, tuple(pair), value) for pair, value in zip(pairs, strengths, strict=True)]


def _hopping(pairs: Any, strengths: np.ndarray) -> Strings:
    return _on_pairs("XX", pairs, strengths) + _on_pairs("YY", pairs, strengths)


_X0: Strings = [("X", (0,), 1.0)]
_RING = [(site, (site + 1) % 8) for site in range(8)]
# Each chord joins an even site to an odd one, so that antiferromagnets have no sign problem.
_CHORDS = [*_RING, (0, 3), (1, 4), (2, 5), (4, 7)]


def fields(rng: np.random.Generator, beta: float | None) -> Solved:
    """Ising couplings in random transverse and longitudinal fields."""
    strings = _on_pairs("ZZ", _CHORDS, -rng.uniform(0.2, 1, len(_CHORDS)))
    strings += _on_sites("X", -rng.uniform(0.5, 2, 8)) + _on_sites("Z", rng.normal(0, 0.4, 8))
    return _of_strings(strings, beta, np.ones(8), _X0)


def frustrated(rng: np.random.Generator, beta: float | None) -> Solved:
    """An Ising antiferromagnet on a ring of triangles that share edges."""
    pairs = _RING + [(site, (site + 2) % 8) for site in range(8)]
    strings = _on_pairs("ZZ", pairs, rng.uniform(0.7, 1.3, 16))
    strings += _on_sites("X", -rng.uniform(0.7, 1.3, 8))
    return _of_strings(strings, beta, np.tile([1, 1, -1, -1], 2), _X0)


def three_site(rng: np.random.Generator, beta: float | None) -> Solved:
    terms = oracles.random_terms(rng, 8, 4)
    matrix = oracles.dense_terms(terms, 8)
    return _dense(sx.Hamiltonian.from_terms(terms), matrix, beta, np.ones(8), _X0)


def hopping_in_a_field(rng: np.random.Generator, beta: float | None) -> Solved:
    """Hard-core bosons that repel, at random chemical potentials."""
    strings = _hopping(_CHORDS, -rng.uniform(0.5, 1, len(_CHORDS)))
    strings += _on_pairs("ZZ", _CHORDS, rng.uniform(0, 0.8, len(_CHORDS)))
    strings += _on_sites("Z", rng.normal(1, 0.7, 8))
    return _of_strings(strings, beta, np.ones(8), _hopping([(0, 1)], np.ones(1)))


def fixed_ones(rng: np.random.Generator, beta: float | None) -> Solved:
    """A random Heisenberg antiferromagnet with three or four ones, and a distant pair's hopping."""
    couplings = rng.uniform(0.3, 1, len(_CHORDS))
    strings = _hopping(_CHORDS, couplings) + _on_pairs("ZZ", _CHORDS, couplings)
    apart, ones = _hopping([(0, 5)], np.ones(1)), int(rng.integers(3, 5))
    return _of_strings(strings, beta, np.tile([1, -1], 4), apart, ones)


def long_range(rng: np.random.Generator, beta: float | None) -> Solved:
    """An Ising chain whose couplings fall as a power of the distance."""
    pairs = list(itertools.combinations(range(8), 2))
    strings = _on_pairs("ZZ", pairs, -(np.diff(pairs).ravel() ** -rng.uniform(1, 3)))
    strings += _on_sites("X", np.full(8, -rng.uniform(1, 2.5)))
    return _of_strings(strings, beta, np.ones(8), [("XX", (1, 6), 1.0)])


def rydberg(rng: np.random.Generator, beta: float | None) -> Solved:
    points, detuning, c6 = positions(3), rng.uniform(0, 2), rng.uniform(2, 8)
    bits, (first, second) = oracles.all_bits(9), np.triu_indices(9, 1)
    repulsions = c6 / ((points[first] - points[second]) ** 2).sum(axis=1) ** 3
    matrix = np.diag(bits[:, first] * bits[:, second] @ repulsions - detuning * bits.sum(axis=1))
    matrix += oracles.dense_paulis(_on_sites("X", np.full(9, 0.5)), 9)
    return _dense(sx.rydberg(points, 1, detuning, c6), matrix, beta, pattern("Rydberg", 3), _X0)


def _chain(transverse: np.ndarray, couplings: np.ndarray, beta: float | None) -> Solved:
    n, exact = len(transverse), oracles.FreeFermions(transverse, couplings, beta)
    bonds = [(site, (site + 1) % n) for site in range(len(couplings))]
    strings = _on_sites("X", -transverse) + _on_pairs("ZZ", bonds, -couplings)
    pair = 0, n // 2 if len(couplings) == n else n - 1
    truths = {"energy": exact.energy, "order": exact.squared_magnetisation()}
    truths |= {"correlation": exact.zz(*pair), "off-diagonal": exact.x(n // 2)}
    observables = _observables(np.ones(n), pair, [("X", (n // 2,), 1.0)])
    return Solved(sx.Hamiltonian.from_paulis(strings), observables, truths)


def critical_ring(_: np.random.Generator, beta: None) -> Solved:
    return _chain(np.ones(24), np.ones(24), beta)


def disordered_chain(rng: np.random.Generator, beta: float | None) -> Solved:
    """The critical random Ising chain, whose gaps can be exponentially small."""
    return _chain(rng.uniform(0, 1, 24), rng.uniform(0, 1, 23), beta)


def weak_link(rng: np.random.Generator, beta: float | None) -> Solved:
    """Two ordered halves, which align through a stretch of strong field only in a long time."""
    transverse = np.full(24, 0.3)
    transverse[10:14] = rng.uniform(1.5, 3.5)
    return _chain(transverse, np.ones(23), beta)
