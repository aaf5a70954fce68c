"""Responses as formulas of raw averages over paths.

Where clusters flip independently, each raw product is a sum over the clusters, and each raw mean
belongs to the cluster that cannot flip.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from stoqjax.errors import TooLarge
from stoqjax.qmc.world_lines.derivatives import Covariances
from stoqjax.qmc.world_lines.model import Model
from stoqjax.quantum.properties import (
    Derivatives,
    FidelitySusceptibility,
    Property,
    SpecificHeat,
    Stiffness,
    Susceptibility,
    TimeCorrelation,
)

# Raw averages begin with the energy and an estimate of its square, if there are any.
N_MOMENTS = 2
# An integral has three: its mean in the window, its mean in the whole time, and their product.
PER_INTEGRAL = 3
_MOST_ORIGINS, _MOST_PROBED_SPINS = 16, 1 << 24

# Of the raw averages and the total time.
Reader = Callable[[Float[np.ndarray, " raw"], float], np.ndarray]


@dataclass(frozen=True, eq=False)
class CorrelationMatrix(Property):
    """Connected correlations at these times, between the parts of a pattern in each class."""

    pattern: Float[np.ndarray, " sites"]
    classes: Int[np.ndarray, " sites"]
    times: Float[np.ndarray, " times"]

    @property
    def n_classes(self) -> int:
        return int(self.classes.max()) + 1

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.times), self.n_classes, self.n_classes


READABLE = (
    SpecificHeat,
    Susceptibility,
    Stiffness,
    TimeCorrelation,
    CorrelationMatrix,
    Derivatives,
    FidelitySusceptibility,
)


class Integrals(NamedTuple):
    """Averages over time of `sum_i fields[i] Z_i`, and then of how far the ones have moved.

    A kink that takes a one from the first site of its group to the other moves it by `hops`.
    """

    fields: Float[np.ndarray, "sites fields"]
    hops: Float[np.ndarray, "groups directions"]

    @property
    def size(self) -> int:
        return self.fields.shape[1] + self.hops.shape[1]


class Probes(NamedTuple):
    """The times of all slices, of which the other estimators read those that are `shown`.

    A pair names two slices, its matrix, where its means and its products go, and its classes.
    """

    times: Float[np.ndarray, " slices"]
    shown: Int[np.ndarray, " shown"]
    pairs: Int[np.ndarray, "pairs 6"]
    patterns: Float[np.ndarray, "matrices sites"]
    classes: Int[np.ndarray, "matrices sites"]
    n_origins: int


class Responses:
    """`readers` turn the raw averages into values. A rare event adds up to `jumps` to those.

    The raw averages of the `covariances` come last. `tails` read the part of a value that is
    due to the ends of open time.
    """

    def __init__(
        self, model: Model, wanted: Mapping[str, Property], is_open: bool, covariances: Covariances
    ) -> None:
        n_sites, self._model, self._is_open = model.n_sites, model, is_open
        fields = {n: w.pattern[:, None] for n, w in wanted.items() if isinstance(w, Susceptibility)}
        hops = {n: _hops(n, model, w) for n, w in wanted.items() if isinstance(w, Stiffness)}
        is_connected = any(isinstance(w, Susceptibility | TimeCorrelation) for w in wanted.values())
        may_reverse = not is_open and (model.ones is None or 2 * model.ones == n_sites)
        is_biased = is_connected and may_reverse and model.bonds.fields.any()
        bias = model.bonds.fields[:, None][:, : int(is_biased)]
        self.integrals = Integrals(
            np.hstack([*fields.values(), bias]),
            np.hstack([np.empty((len(model.groups.highest), 0)), *hops.values()]),
        )
        self.jumps = np.zeros(N_MOMENTS * bool(wanted))
        readers: dict[str, Reader] = dict.fromkeys(wanted, partial(_specific_heat, n_sites))
        self._products: dict[str, slice] = {}
        for name, pattern in fields.items():
            step = 2 * np.abs(pattern).max()
            own = self._reserve([step, step, step**2])
            readers[name] = partial(_susceptibility, n_sites, own)
            self._products[name] = slice(own.stop - 1, own.stop)
        self._bias = self._reserve([0.0] * PER_INTEGRAL) if is_biased else None
        for name, steps in hops.items():
            lap = np.linalg.norm(wanted[name].periods, axis=1).min()  # type: ignore[attr-defined]
            own = self._reserve([0, 0, lap**2] * steps.shape[1])
            readers[name] = partial(_stiffness, n_sites, own)
        self.matrices: list[tuple[CorrelationMatrix, slice]] = []
        for name, one in wanted.items():
            if matrix := _as_matrix(one):
                # Most entries of a large matrix are never seen, and do not matter.
                step, size = (
                    2 * np.abs(matrix.pattern).max() * (matrix is not one),
                    matrix.n_classes,
                )
                own = self._reserve([step] * size + [step**2] * (len(matrix.times) * size**2))
                self.matrices.append((matrix, own))
                self._products[name] = slice(own.start + size, own.stop)
                readers[name] = partial(_correlations, matrix, one.shape, own)
        self.covariances, self._last = covariances, self._reserve([0.0] * covariances.size)
        self.tails: dict[str, Reader] = {}
        for name, (member, own) in covariances.members.items():
            readers[name] = partial(self._covariance, member.read, own)
            if is_open:
                self.tails[name] = partial(self._covariance, member.tail, own)
        self.readers = readers
        if sum(len(matrix.times) for matrix, _ in self.matrices) * n_sites > _MOST_PROBED_SPINS:
            raise TooLarge(
                f"times and sites may multiply to {_MOST_PROBED_SPINS:,}; give fewer times"
            )

    def _covariance(self, read: Reader, own: slice, raw: np.ndarray, time: float) -> np.ndarray:
        return read(raw[self._last][own], time)

    def kink_jumps(self, name: str, raw: np.ndarray, time: float) -> np.ndarray | float:
        """What a kink that has not been seen yet might add to a value in one draw."""
        if name not in self.covariances.members:
            return 0.0
        member, own = self.covariances.members[name]
        return member.jumps(raw[self._last][own], time)

    def reversals(self, name: str, raw: np.ndarray, time: float, draws: int) -> np.ndarray | float:
        """What the opposite of an ordered state would add, as far as it is too rare to be seen.

        Flipping a whole path changes its weight by the longitudinal fields alone. Two cumulants of
        their energy give that chance, which is near 1 where the opposite is no separate valley.
        """
        if self._bias is None or name not in self._products:
            return 0.0
        mean, _, square = raw[self._bias]
        chance = np.exp(min(2 * time * mean + 2 * time**2 * (square - mean**2), 0))
        means = raw.copy()
        means[self._products[name]] = 0
        return (
            4 * np.abs(self.readers[name](means, time)) * chance / (1 + (chance * draws / 3) ** 2)
        )

    def _reserve(self, jumps: list[float]) -> slice:
        self.jumps = np.append(self.jumps, jumps)
        return slice(len(self.jumps) - len(jumps), len(self.jumps))

    @property
    def size(self) -> int:
        return len(self.jumps)

    @property
    def unwatched(self) -> Int[np.ndarray, " some"]:
        """Products between classes are many and mostly rare, so their R-hat says nothing."""
        places = [np.empty(0, int)]
        for matrix, own in self.matrices:
            lag, first, second = np.indices(matrix.shape).reshape(3, -1)
            is_minor = (first != second) | ((lag > 1) & (matrix.n_classes > 1))
            places.append(own.start + matrix.n_classes + np.flatnonzero(is_minor))
        for member, own in self.covariances.members.values():
            places.append(self._last.start + np.arange(own.start + member.n_watched, own.stop))
        return np.concatenate(places)

    @property
    def longest_lag(self) -> float:
        return max((float(matrix.times.max()) for matrix, _ in self.matrices), default=0.0)

    def probes(self, slice_times: np.ndarray, time: float, margin: float, events: float) -> Probes:
        """Each lag is read from as many origins as cost less than the sweep."""
        n_sites, matrices = self._model.n_sites, [matrix for matrix, _ in self.matrices]
        work = sum(len(m.times) * n_sites * (2 + m.n_classes / 8) for m in matrices)
        count = int(np.clip(events / max(work, 1), 1, _MOST_ORIGINS))
        origins, times, rows = (np.arange(count) + 0.5) / count, [slice_times], []
        for number, (matrix, own) in enumerate(self.matrices):
            for index, lag in enumerate(matrix.times / time):
                first = margin + origins * (1 - 2 * margin - lag * self._is_open)
                times.append(np.stack([first, (first + lag) % 1], axis=1).ravel())
                products = own.start + matrix.n_classes * (1 + index * matrix.n_classes)
                rows += [(number, own.start, products, matrix.n_classes)] * count
        distinct, places = np.unique(np.concatenate(times), return_inverse=True)
        return Probes(
            distinct,
            places[: len(slice_times)],
            np.hstack(
                [places[len(slice_times) :].reshape(-1, 2), np.array(rows, int).reshape(-1, 4)]
            ),
            np.array([matrix.pattern for matrix in matrices], float).reshape(-1, n_sites),
            np.array([matrix.classes for matrix in matrices], np.int32).reshape(-1, n_sites),
            count,
        )


def _hops(name: str, model: Model, wanted: Stiffness) -> Float[np.ndarray, "groups directions"]:
    (starts, items), moves = model.groups.sites, model.groups.highest > 0
    if (model.groups.sites.sizes[moves] != 2).any():
        raise TooLarge(f"for {name!r}, world lines need every flip to be a hop between two sites")
    return wanted.offsets(np.stack([items[starts[:-1]], items[starts[1:] - 1]], axis=1))[:, 1]


def _as_matrix(wanted: Property) -> CorrelationMatrix | None:
    if isinstance(wanted, TimeCorrelation):
        pattern = wanted.pattern / np.sqrt(len(wanted.pattern))
        return CorrelationMatrix(pattern, np.zeros(len(pattern), int), wanted.times.ravel())
    return wanted if isinstance(wanted, CorrelationMatrix) else None


def _specific_heat(n_sites: int, raw: np.ndarray, time: float) -> np.ndarray:
    return time**2 * (raw[1] - raw[0] ** 2) / n_sites


def _susceptibility(n_sites: int, own: slice, raw: np.ndarray, time: float) -> np.ndarray:
    """How the window's mean answers a field that acts all the time."""
    inside, whole, product = raw[own]
    return time * (product - inside * whole) / n_sites


def _stiffness(n_sites: int, own: slice, raw: np.ndarray, time: float) -> np.ndarray:
    """In periodic time this is Pollock and Ceperley's squared winding number."""
    return raw[own][2::PER_INTEGRAL].mean() / (time * n_sites)


def _correlations(
    matrix: CorrelationMatrix, shape: tuple[int, ...], own: slice, raw: np.ndarray, time: float
) -> np.ndarray:
    sums, products = np.split(raw[own], [matrix.n_classes])
    means, products = sums / len(matrix.times), products.reshape(matrix.shape)
    return ((products + products.swapaxes(1, 2)) / 2 - np.outer(means, means)[None]).reshape(shape)
