"""Hamiltonians and time steps acting on whole state vectors, in float64 on the host."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from stoqjax.errors import NotConverged, TooLarge
from stoqjax.quantum.circuit import Circuit
from stoqjax.quantum.hamiltonian import Hamiltonian
from stoqjax.quantum.imaginary_time import Splitting

MAX_SITES = 26
# Terms are fused into matrices on this many sites, which costs about as much as one pass.
_FUSED_SITES = 5
_RESIDUAL = 1e-12
_MAX_LANCZOS_STEPS = 20_000
_KEPT_BASIS_BYTES = 1 << 30

Term = tuple[tuple[int, ...], np.ndarray]


@contextmanager
def one_thread() -> Iterator[None]:
    """BLAS threads gain nothing on these thin products, and stall them when cores are busy."""
    # SciPy has a BLAS of its own, which JAX also calls. It must be loaded to be limited.
    import scipy.linalg  # noqa: F401

    with threadpool_limits(1, user_api="blas"):
        yield


def or_plus(start: np.ndarray | None, n_sites: int) -> np.ndarray:
    return np.full(1 << n_sites, (1 << n_sites) ** -0.5) if start is None else start


def apply_local(sites: tuple[int, ...], matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """A matrix on `sites` times a vector, or times each column of a matrix."""
    if not sites:
        return matrix[0, 0] * vector
    if sites == tuple(range(sites[0], sites[-1] + 1)):
        view = vector.reshape(1 << sites[0], len(matrix), -1)
        if view.shape[2] == 1:
            return (view[:, :, 0] @ matrix.T).reshape(vector.shape)
        if view.shape[2] >= 8:
            return (matrix @ view).reshape(vector.shape)
    gaps = np.diff([-1, *sorted(sites)]) - 1
    view = vector.reshape(*(size for gap in gaps for size in (1 << gap, 2)), -1)
    axes = list(2 * np.argsort(np.argsort(sites)) + 1)
    moved = np.moveaxis(view, axes, range(len(sites)))
    product = (matrix @ moved.reshape(len(matrix), -1)).reshape(moved.shape)
    return np.moveaxis(product, range(len(sites)), axes).reshape(vector.shape)


def diagonal_sum(terms: Iterable[Term], n_sites: int) -> np.ndarray:
    """The sum of tables over sites, for every state. Adding one site at a time keeps it cheap."""
    by_last_site: dict[int, list[Term]] = {}
    for sites, table in terms:
        by_last_site.setdefault(max(sites, default=0), []).append((sites, table))
    total = np.zeros(())
    for last in range(n_sites):
        total = np.stack([total, total], axis=-1)
        for sites, table in by_last_site.get(last, []):
            shape = [1 + (site in sites) for site in range(last + 1)]
            total += table.reshape((2,) * len(sites)).transpose(np.argsort(sites)).reshape(shape)
    return total.ravel()


def _fuse(terms: Iterable[Term], multiply: bool) -> list[Term]:
    """Replace runs of terms on few sites by their sum, or by their product."""
    runs: list[tuple[set[int], list[Term]]] = []
    for term in terms:
        if not runs or len(runs[-1][0] | set(term[0])) > _FUSED_SITES:
            runs.append((set(), []))
        runs[-1][0].update(term[0])
        runs[-1][1].append(term)
    fused = []
    for support, members in runs:
        sites, identity = tuple(sorted(support)), np.eye(1 << len(support))
        total = identity if multiply else 0 * identity
        for own, matrix in members:
            local = tuple(sites.index(site) for site in own)
            total = (
                apply_local(local, matrix, total)
                if multiply
                else total + apply_local(local, matrix, identity)
            )
        fused.append((sites, total))
    return fused


class Operator:
    """A Hamiltonian that multiplies vectors. `norm` bounds it, less its mean diagonal `shift`."""

    def __init__(self, hamiltonian: Hamiltonian) -> None:
        if hamiltonian.n_sites > MAX_SITES:
            raise TooLarge(
                f"a state vector of {hamiltonian.n_sites} sites is past the limit of {MAX_SITES}; "
                "use method='chains'"
            )
        terms = sorted(hamiltonian.terms, key=lambda term: term[0])
        self.shift = sum(float(np.diag(matrix).mean()) for _, matrix in terms)
        tables = [(sites, np.diag(matrix) - np.diag(matrix).mean()) for sites, matrix in terms]
        self.diagonal = diagonal_sum(tables, hamiltonian.n_sites)
        moves = [(sites, matrix - np.diag(np.diag(matrix))) for sites, matrix in terms]
        self.moves = _fuse([move for move in moves if move[1].any()], multiply=False)
        row_sums = (np.abs(matrix).sum(axis=1).max() for _, matrix in self.moves)
        self.norm = float(np.abs(self.diagonal).max() + sum(row_sums))

    def shifted(self, vector: np.ndarray) -> np.ndarray:
        total = self.diagonal * vector
        for sites, matrix in self.moves:
            total += apply_local(sites, matrix, vector)
        return total

    def expectation(self, vector: np.ndarray) -> float:
        return self.shift + float(vector @ self.shifted(vector))


class Spectrum(NamedTuple):
    """What Lanczos iteration finds from a start, which is |+> unless another is given.

    `state` is the start projected on the ground space, and `residual` bounds the error of `energy`.
    `gaps` and `weights` are a quadrature of the rest of the start, relative to that projection.
    """

    energy: float
    state: np.ndarray
    residual: float
    gaps: np.ndarray
    weights: np.ndarray

    @property
    def gap(self) -> float:
        """The gap within the symmetry sector of the start."""
        return float(self.gaps.min(initial=np.inf))

    def distance(self, time: float) -> float:
        """A bound on the 2-norm error of `exp(-time H) start`: the tangent of its angle."""
        return float(np.sqrt(self.weights @ np.exp(-2 * time * self.gaps)))

    def time_to(self, distance: float) -> float:
        """An imaginary time, within 2% of the shortest, that comes this close."""
        if self.distance(0) <= distance:
            return 0.0
        time = np.log(self.distance(0) / distance) / self.gap
        while self.distance(time / 1.02) <= distance:
            time /= 1.02
        return float(time)


def lowest(stoquastic: Hamiltonian, start: np.ndarray | None = None) -> Spectrum:
    """Plain Lanczos. It never leaves the span of H^k start, which a restarting solver would."""
    from scipy.linalg import eigh_tridiagonal

    operator = Operator(stoquastic)
    tolerance, n_kept = _RESIDUAL * operator.norm, _KEPT_BASIS_BYTES // operator.diagonal.nbytes
    diagonal: list[float] = []
    beside: list[float] = []
    basis: list[np.ndarray] = []
    for vector, alpha, beta in islice(_lanczos(operator, start), _MAX_LANCZOS_STEPS):
        diagonal.append(alpha)
        if len(basis) < n_kept:
            basis.append(vector)
        _, ritz = eigh_tridiagonal(diagonal, beside, select="i", select_range=(0, 0))
        if beta * abs(ritz[-1, 0]) <= tolerance:
            break
        beside.append(beta)
    else:
        raise NotConverged(
            f"Lanczos iteration did not converge in {_MAX_LANCZOS_STEPS:,} steps: the gap is tiny "
            "beside the largest terms; cap those terms if they only forbid states"
        )
    values, vectors = eigh_tridiagonal(diagonal, beside)
    # Levels closer than the tolerance are one level, in which the start picks the combination.
    ground = values - values[0] <= tolerance
    amplitudes = vectors[:, ground] @ vectors[0, ground]
    # A basis too large to keep is made a second time.
    again = (
        basis if len(diagonal) <= n_kept else (vector for vector, _, _ in _lanczos(operator, start))
    )
    state = np.zeros_like(operator.diagonal)
    for amplitude, vector in zip(amplitudes, again, strict=False):
        state += amplitude * vector
    weights = vectors[0] ** 2 / np.sum(vectors[0, ground] ** 2)
    excited = ~ground & (weights > _RESIDUAL)
    return Spectrum(
        operator.shift + values[0],
        np.abs(state) / np.linalg.norm(state),
        tolerance + np.spacing(abs(operator.shift)),
        values[excited] - values[0],
        weights[excited],
    )


def _lanczos(
    operator: Operator, start: np.ndarray | None
) -> Iterator[tuple[np.ndarray, float, float]]:
    vector = or_plus(start, len(operator.diagonal).bit_length() - 1)
    previous, beta = np.zeros_like(vector), 0.0
    while True:
        following = operator.shifted(vector) - beta * previous
        alpha = float(vector @ following)
        following -= alpha * vector
        beta = float(np.linalg.norm(following))
        yield vector, alpha, beta
        previous, vector = vector, following / beta


def evolve(splitting: Splitting, step: float, n_steps: int) -> np.ndarray:
    return next(islice(trajectory(splitting, step), n_steps - 1, None))


def trajectory(
    splitting: Splitting, step: float, start: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """The normalised state after one step from `start` or |+>, two steps, and so on."""
    return repeated(splitting.circuit(step, 1), start)


def repeated(circuit: Circuit, start: np.ndarray | None = None) -> Iterator[np.ndarray]:
    stages: list[np.ndarray | Term] = []
    for flips, run in groupby(circuit.operators, lambda operator: bool(operator.flipped)):
        if flips:
            stages += _fuse([(operator.sites, operator.matrix) for operator in run], multiply=True)
        else:
            energies = diagonal_sum([(op.sites, op.energies) for op in run], circuit.n_sites)
            stages.append(np.exp(energies.min() - energies))
    state = or_plus(start, circuit.n_sites)
    while True:
        for stage in stages:
            state = stage * state if isinstance(stage, np.ndarray) else apply_local(*stage, state)
        state = state / np.linalg.norm(state)
        yield state
