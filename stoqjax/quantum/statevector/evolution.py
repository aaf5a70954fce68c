"""Circuits applied to state vectors again and again, and how close they come to a target."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice

import numpy as np

from stoqjax.arrays import Scalar, namespace
from stoqjax.quantum.circuit import Circuit
from stoqjax.quantum.imaginary_time import Splitting
from stoqjax.quantum.statevector.local import Gate, diagonal_sum, fuse
from stoqjax.quantum.statevector.vectors import (
    HostVector,
    Vector,
    VectorProgram,
    or_plus,
    placed,
    read_in_blocks,
)


class Target:
    """A state to measure distances from, in the 2-norm ("l2") or in total variation ("tv")."""

    def __init__(self, state: HostVector, norm: str) -> None:
        self.n_sites = len(state).bit_length() - 1
        self._measure = _two_norm if norm == "l2" else _total_variation
        self._entries = placed(state if norm == "l2" else state**2, self.n_sites)

    def distance(self, state: Vector) -> float:
        return float(self._measure(self._entries, state))

    def distances(self, states: Iterable[Vector]) -> Iterator[float]:
        found = (self._measure(self._entries, state) for state in states)
        return map(float, read_in_blocks(found, self.n_sites))


@VectorProgram
def _two_norm(target: Vector, state: Vector) -> Scalar:
    return namespace(target).linalg.norm(state - target)


@VectorProgram
def _total_variation(probabilities: Vector, state: Vector) -> Scalar:
    return abs(state**2 - probabilities).sum() / 2


def evolve(splitting: Splitting, step: float, n_steps: int) -> HostVector:
    return np.asarray(next(islice(trajectory(splitting, step), n_steps - 1, None)))


def trajectory(splitting: Splitting, step: float, start: Vector | None = None) -> Iterator[Vector]:
    """The normalised state after one step from `start` or |+>, two steps, and so on."""
    return repeated(splitting.circuit(step, 1), start)


def repeated(circuit: Circuit, start: Vector | None = None) -> Iterator[Vector]:
    stages: list[Vector | Gate] = []
    for flips, run in groupby(circuit.operators, lambda operator: bool(operator.flipped)):
        if flips:
            stages += fuse([(operator.sites, operator.matrix) for operator in run], multiply=True)
        else:
            energies = diagonal_sum([(op.sites, op.energies) for op in run], circuit.n_sites)
            stages.append(np.exp(energies.min() - energies))
    state, stages = placed((or_plus(start, circuit.n_sites), stages), circuit.n_sites)
    while True:
        yield (state := _time_step(state, stages))


@VectorProgram
def _time_step(state: Vector, stages: list[Vector | Gate]) -> Vector:
    for stage in stages:
        state = stage(state) if isinstance(stage, Gate) else stage * state
    return state / namespace(state).linalg.norm(state)
