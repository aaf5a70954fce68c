"""Quantities of a state that are no mean of an operator, each defined once for every method."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
from jaxtyping import Float, Int

from stoqjax.arrays import bit_table, unique_rows
from stoqjax.errors import InvalidInput
from stoqjax.quantum.hamiltonian import Hamiltonian, pauli_terms
from stoqjax.quantum.models.distances import nearest_images
from stoqjax.quantum.sectors import changes_ones
from stoqjax.quantum.signs import conjugate
from stoqjax.stats import Estimate

if TYPE_CHECKING:
    from stoqjax.quantum.observables import Operators


@dataclass(frozen=True, eq=False)
class Context:
    """The call that asks for `name`. Conjugating the sites `signs` gave `stoquastic`."""

    name: str
    stoquastic: Hamiltonian
    signs: Int[np.ndarray, " conjugated"]
    beta: float | None

    def refuse(self, fault: str) -> InvalidInput:
        return InvalidInput(f"observable {self.name!r} {fault}")

    def check_size(self, count: int, what: str, may_be_less: bool = False) -> None:
        n_sites = self.stoquastic.n_sites
        if count > n_sites or (count < n_sites and not may_be_less):
            raise self.refuse(f"{what}, but the Hamiltonian has {n_sites} sites")

    def check_pattern(self, pattern: np.ndarray) -> None:
        self.check_size(pattern.shape[-1], f"has a pattern of {pattern.shape[-1]} numbers")

    def operator(self, given: Hamiltonian) -> Hamiltonian:
        """On all sites, and in the basis with cured signs."""
        self.check_size(given.n_sites, f"has {given.n_sites} sites", may_be_less=True)
        batches = [
            batch._replace(matrices=conjugate(batch.sites, np.asarray(batch.matrices), self.signs))
            for batch in given.batches()
        ]
        return Hamiltonian.from_batches(batches, self.stoquastic.n_sites)


class Property:
    """Only the methods that follow `Knowing` are asked for one."""

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    def checked(self, context: Context) -> Self:
        """Itself in the basis with cured signs, if it means something in this call."""
        return self


@dataclass(frozen=True)
class Renyi(Property):
    """The second Renyi entropy of these sites."""

    sites: tuple[int, ...]

    def checked(self, context: Context) -> Self:
        context.check_size(max(self.sites) + 1, f"names site {max(self.sites)}", may_be_less=True)
        return self


@dataclass(frozen=True)
class Gap(Property):
    """The second lowest level less the lowest."""

    def checked(self, context: Context) -> Self:
        if context.beta is not None:
            raise context.refuse("is a gap, which has no temperature; leave beta out")
        return self


@dataclass(frozen=True)
class SpecificHeat(Property):
    """`beta**2` times the variance of H, for each site."""

    def checked(self, context: Context) -> Self:
        if context.beta is None:
            raise context.refuse("is a specific heat, which needs a temperature; give beta")
        return self


class Derivatives(Property):
    """`d<O>/dx` in the state of `H + x V`, for each operator V of the array `along`.

    O is held fixed. It stands for each entry of the `parts`, which have these `sizes`.
    """

    along: "Operators"
    parts: tuple["Hamiltonian | Operators | Callable", ...]
    sizes: tuple[int, ...]

    def _conjugated(self, context: Context) -> tuple[tuple, "Operators"]:
        size, parts = self.along.n_sites, list[object]()
        context.check_size(size, f"is taken along {size} sites", may_be_less=True)
        for part in self.parts:
            if isinstance(part, Hamiltonian):
                parts.append(context.operator(part))
            else:
                parts.append(part if callable(part) else part.conjugated(context.signs))
        return tuple(parts), self.along.conjugated(context.signs)

    @cached_property
    def sites(self) -> tuple[Int[np.ndarray, "terms k"], ...]:
        """Each row is sorted."""
        return tuple(unique_rows(part.sites)[0] for part in self.along.summands)

    def read(self, flat: Float[np.ndarray, " entries"], error: float | np.ndarray) -> Estimate:
        """`error` is that of each entry, or one number that holds for any operator of norm 1."""
        (values, errors), start = np.zeros((2, math.prod(self.along.shape))), 0
        for (entries, sites, matrices), rows in zip(self.along.summands, self.sites, strict=True):
            own = slice(start, start := start + len(rows) * 4 ** rows.shape[1])
            places, weights = unique_rows(sites)[1], matrices.reshape(len(sites), -1)
            np.add.at(values, entries, (weights * flat[own].reshape(len(rows), -1)[places]).sum(1))
            if isinstance(error, np.ndarray):
                doubts = np.abs(weights) * error[own].reshape(len(rows), -1)[places]
                np.add.at(errors, entries, doubts.sum(axis=1))
        errors = errors if isinstance(error, np.ndarray) else error * self.along.norms
        return Estimate.shaped(values, errors, self.along.shape)


@dataclass(frozen=True, eq=False)
class Gradient(Derivatives):
    """Of one `observable`: an operator, or a function of the bits that gives one number.

    A method finds the flat vector of dO/d(entry), symmetrised, for the concatenated and ravelled
    matrices of terms on `sites`, and `read` turns that into the value. Every entry counts, whether
    H has it or not, unless no operator of `along` does. `jax.grad` asks for H's own terms.

    Whatever the tolerance, an error may be the `share` of the fluctuations that an entry is found
    from, up to `most` for an operator of norm 1. So a gradient of 0 takes finite work.
    """

    observable: Hamiltonian | Callable
    along: "Operators"
    share: float = 0.0
    most: float = 0.0
    sizes = (1,)

    @property
    def parts(self) -> tuple[Hamiltonian | Callable]:  # type: ignore[override]
        return (self.observable,)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.along.shape

    def checked(self, context: Context) -> Self:
        (observable,), along = self._conjugated(context)
        return type(self)(observable, along, self.share, self.most)

    def negligible(self, spreads: float | np.ndarray) -> Float[np.ndarray, " entries"]:
        return np.minimum(self.share * spreads, self.most * self.along.norms)


@dataclass(frozen=True, eq=False)
class Jacobian(Derivatives):
    """A row for each entry of the `parts`."""

    parts: tuple["Hamiltonian | Operators | Callable", ...]
    along: "Operators"
    sizes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(self.sizes), *self.along.shape

    def checked(self, context: Context) -> Self:
        return type(self)(*self._conjugated(context), self.sizes)


class Response(Property, ABC):
    """A sum over transitions, for each site: Lehmann's form of a correlation in imaginary time.

    Take each of the `sources` A less its mean. A pair of levels m and n, a gap w apart, adds
    `|A_mn|**2 * kernel(w)` times the larger of their probabilities, and half as much if m is n. The
    mean of the `contact` operator is added. A ground state has an infinite `beta`.
    """

    @abstractmethod
    def sources(self, stoquastic: Hamiltonian) -> list[Hamiltonian]: ...

    def contact(self, stoquastic: Hamiltonian) -> Hamiltonian | None:
        return None

    @abstractmethod
    def kernel(
        self, gaps: Float[np.ndarray, " gaps"], beta: float
    ) -> Float[np.ndarray, "... gaps"]: ...


@dataclass(frozen=True, eq=False)
class Susceptibility(Response):
    """The connected correlation of `sum_i pattern[i] Z_i`, integrated from 0 to beta."""

    pattern: Float[np.ndarray, " sites"]

    def checked(self, context: Context) -> Self:
        context.check_pattern(self.pattern)
        return self

    def sources(self, stoquastic: Hamiltonian) -> list[Hamiltonian]:
        return [_field(self.pattern)]

    def kernel(self, gaps: np.ndarray, beta: float) -> np.ndarray:
        return 2 * decay_integral(gaps, beta)


@dataclass(frozen=True, eq=False)
class TimeCorrelation(Response):
    """The connected correlation of `sum_i pattern[i] Z_i` at these imaginary times."""

    pattern: Float[np.ndarray, " sites"]
    times: Float[np.ndarray, "..."]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.times.shape

    def checked(self, context: Context) -> Self:
        context.check_pattern(self.pattern)
        if context.beta is not None and self.times.max() > context.beta * (1 + 1e-6):
            raise context.refuse(
                f"has the time {self.times.max():g}, but time ends at beta={context.beta:g}"
            )
        return dataclasses.replace(self, times=np.asarray(self.times.clip(0, context.beta)))

    def sources(self, stoquastic: Hamiltonian) -> list[Hamiltonian]:
        return [_field(self.pattern)]

    def kernel(self, gaps: np.ndarray, beta: float) -> np.ndarray:
        ways = [self.times] if beta == math.inf else [self.times, beta - self.times]
        return np.sum(np.exp(-np.multiply.outer(ways, gaps)), axis=0)


@dataclass(frozen=True, eq=False)
class FidelitySusceptibility(Response):
    """The time times the connected correlation of `perturbation`, integrated from 0 to beta / 2."""

    perturbation: Hamiltonian

    def checked(self, context: Context) -> Self:
        return dataclasses.replace(self, perturbation=context.operator(self.perturbation))

    def sources(self, stoquastic: Hamiltonian) -> list[Hamiltonian]:
        return [self.perturbation]

    def kernel(self, gaps: np.ndarray, beta: float) -> np.ndarray:
        return decay_integral(gaps, beta / 2) ** 2


@dataclass(frozen=True, eq=False)
class Stiffness(Response):
    """The curvature of the free energy in a twist for each unit of length, along `directions`.

    These are orthogonal unit vectors, over which it is averaged.
    """

    positions: Float[np.ndarray, "sites dimensions"]
    periods: Float[np.ndarray, "periods dimensions"]
    directions: Float[np.ndarray, "directions dimensions"]

    def checked(self, context: Context) -> Self:
        context.check_size(len(self.positions), f"has a graph of {len(self.positions)} nodes")
        if term := changes_ones(context.stoquastic):
            raise context.refuse(
                f"is a stiffness, which needs a conserved number of ones, but {term} changes it"
            )
        for sites, n_flipped, _ in context.stoquastic.flips():
            flipped = sites[:, :n_flipped]
            apart = np.abs(self.offsets(flipped) + self.offsets(flipped, -1)).sum(axis=(1, 2))
            if (is_tied := apart > 1e-6 * np.abs(self.periods).max()).any():
                raise context.refuse(
                    f"is a stiffness, but sites {tuple(flipped[is_tied.argmax()].tolist())} lie "
                    "half a period apart, so a hop between them has no direction; make that side "
                    "longer, or choose another axis"
                )
        return self

    def offsets(
        self, sites: Int[np.ndarray, "rows k"], sign: int = 1
    ) -> Float[np.ndarray, "rows k directions"]:
        """The shortest way from the first site of each row to each one, or back."""
        steps = self.positions[sites] - self.positions[sites[:, :1]]
        return nearest_images(sign * steps, self.periods) @ self.directions.T

    def sources(self, stoquastic: Hamiltonian) -> list[Hamiltonian]:
        """Currents over i. Their matrices are antisymmetric."""
        return [self._times(stoquastic, axis, 1) for axis in range(len(self.directions))]

    def contact(self, stoquastic: Hamiltonian) -> Hamiltonian:
        parts = [self._times(stoquastic, axis, 2) for axis in range(len(self.directions))]
        return sum(parts[1:], parts[0]) * (-1 / len(parts))

    def kernel(self, gaps: np.ndarray, beta: float) -> np.ndarray:
        return -2 * decay_integral(gaps, beta) / len(self.directions)

    def _times(self, stoquastic: Hamiltonian, axis: int, power: int) -> Hamiltonian:
        """Each entry times a power of the distance that it moves the ones."""
        products = []
        for sites, matrices, signs, _ in stoquastic.batches():
            bits, moved = bit_table(sites.shape[1]), np.zeros(matrices.shape)
            states = np.arange(len(bits))
            for mask in np.flatnonzero(signs[:, 1:].any(axis=0)) + 1:
                flipped = np.flatnonzero(bits[mask])
                offsets = self.offsets(sites[:, flipped])[:, :, axis]
                moved[:, states ^ mask, states] = offsets @ (1 - 2 * bits[:, flipped].T)
            products.append(matrices * moved**power)
        return dataclasses.replace(stoquastic, matrices=tuple(products))


def _field(pattern: np.ndarray) -> Hamiltonian:
    terms = pauli_terms("Z", np.arange(len(pattern))[:, None], pattern, str)
    return Hamiltonian.from_batches([terms], len(pattern))


def decay_integral(gaps: np.ndarray, time: float) -> np.ndarray:
    """Of `exp(-gap t)` from 0 to `time`."""
    with np.errstate(all="ignore"):
        return np.where(gaps > 0, -np.expm1(-time * gaps) / gaps, time)
