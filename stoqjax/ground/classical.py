"""The states of a diagonal Hamiltonian, as the distribution of a machine that can be contracted."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import jax
import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax import exact, graphs
from stoqjax.errors import InvalidInput
from stoqjax.machines import HBM
from stoqjax.quantum.hamiltonian import Flips, Hamiltonian
from stoqjax.quantum.observables import Operators
from stoqjax.quantum.properties import Property, Response
from stoqjax.quantum.statevector.states import ROUNDING
from stoqjax.runtime.random import Seed, key_of
from stoqjax.sampling.fixed_count import with_count
from stoqjax.stats import Estimate

WIDEST = 26
# In the ground state, the energy of a minimum above its terms' own minima, over the temperature.
# Rounding then shifts the weights of equal minima by less than 1e-4.
_COLDEST = 1e11
# Without frustration, this share of the deepest term's minimum takes the place of that energy.
_LEAST_SCALE = 1e-3
# A difference changes the logarithms of the weights by about this much.
_STEP = 3e-3
# The contractions that a variance takes.
VARIANCE_WORK = 7

_Bits = Int8[np.ndarray, "draws sites"]


class Classical:
    """`exp(-beta H)`, or without `beta` the even superposition of the minima."""

    def __init__(self, diagonal: Hamiltonian, beta: float | None, ones: int | None) -> None:
        self.n_sites, self.beta, self.ones = diagonal.n_sites, beta, ones
        self._diagonal = diagonal
        self.terms, minima, constant = list[Flips](), [np.zeros(1)], 0.0
        for sites, n_flipped, values in diagonal.flips():
            if n_flipped:
                raise InvalidInput(
                    "method='contraction' needs a Hamiltonian that is diagonal in Z, but this one "
                    f"flips sites {tuple(sites[0, :n_flipped].tolist())}; leave method unset"
                )
            if not sites.shape[1]:
                constant += float(values.sum())
            else:
                minima.append(np.min(values, axis=1))
                self.terms.append(Flips(sites, 0, values - minima[-1][:, None]))
        self._minima = np.concatenate(minima)
        self._floor = constant + math.fsum(self._minima)
        rises = np.concatenate([np.zeros(0), *(part.values for part in self.terms)], axis=None)
        self._least_rise = float(rises[rises > 0].min()) if rises.any() else 1.0
        self._total_rise = float(rises.sum())

    def cost(self, watched: Sequence[Flips] = ()) -> exact.Cost:
        return exact.cost(self._machine(1.0, watched), max_width=WIDEST)

    def _machine(self, beta: float, watched: Sequence[Flips] = (), coefficient: float = 0.0) -> HBM:
        """With each `watched` row times `coefficient` as a factor, so that it has a marginal."""
        groups = [(part.sites, beta * part.values) for part in self.terms]
        groups += [(part.sites, coefficient * part.values) for part in watched]
        machine = HBM.from_groups(self.n_sites, 0, groups)
        return machine if self.ones is None else with_count(machine, self.ones)

    @cached_property
    def _frustration(self) -> float:
        """How far the minimum lies above the sum of the terms' own minima."""
        with jax.enable_x64(True):
            best = np.asarray(exact.most_likely(self._machine(1 / self._least_rise)))
        return sum(float(_entries(part, best[None]).sum()) for part in self.terms)

    @cached_property
    def _beta(self) -> float:
        """The one that is contracted. Past a limit, rounding would tell equal minima apart."""
        if self.beta is not None and self.beta * self._total_rise < _COLDEST:
            return self.beta
        deepest = float(np.abs(self._minima).max())
        scale = max(self._frustration, _LEAST_SCALE * deepest) or self._least_rise
        return min(self.beta or math.inf, _COLDEST / scale)

    def draw(self, seed: Seed, n: int) -> _Bits:
        with jax.enable_x64(True):
            return np.asarray(exact.sample(key_of(seed), self._machine(self._beta), n))

    def expectations(self, arrays: dict[str, Operators]) -> tuple[Estimate, dict[str, Estimate]]:
        """The energy, and the means of the diagonal parts of operators. Errors bound rounding."""
        parts = [(name, *part) for name, array in arrays.items() for part in diagonal_parts(array)]
        is_cold = self._beta != self.beta
        watched = [flips for _, _, flips in parts]
        moments = list(self._moments(watched)) if watched or not is_cold else []
        own = moments[: len(self.terms)]
        excess = self._frustration if is_cold else sum(float(mean.sum()) for mean, _ in own)
        # The relative error of a state's weight.
        rounding = ROUNDING * (self.n_sites + self._beta * excess)
        error = ROUNDING * (
            abs(self._floor) + float(np.abs(self._minima).sum()) + self.n_sites * excess
        )
        error += 0 if is_cold else rounding * sum(float(spread.sum()) for _, spread in own)
        totals = {name: np.zeros((2, math.prod(array.shape))) for name, array in arrays.items()}
        for (name, entries, _), (mean, spread) in zip(parts, moments[len(own) :], strict=True):
            np.add.at(totals[name].T, entries, np.stack([mean, rounding * spread], axis=1))
        return Estimate(self._floor + excess, error), {
            name: Estimate.shaped(mean, errors + ROUNDING * arrays[name].norms, arrays[name].shape)
            for name, (mean, errors) in totals.items()
        }

    def response(self, wanted: Property) -> Estimate:
        """A `Response` or the specific heat, at a temperature. Every transition has the gap 0."""
        assert self.beta is not None
        if isinstance(wanted, Response):
            sources = [one.flips() for one in wanted.sources(self._diagonal)]
            parts = [[part for part in source if part.sites.shape[1]] for source in sources]
            factors = wanted.kernel(np.zeros(1), self.beta) / (2 * self.n_sites)
        elif self._beta == self.beta:
            parts, factors = [self.terms], np.array([self.beta**2 / self.n_sites])
        else:  # Only minima are left, which differ by rounding alone.
            return Estimate(0.0, 0.0)
        variance, error = sum((self._variance(own) for own in parts if own), np.zeros(2))
        return Estimate.shaped(factors * variance, np.abs(factors) * error, wanted.shape)

    def _variance(self, parts: list[Flips]) -> Float[np.ndarray, "2"]:
        """Of their sum, with its error: the slope of its mean against its own coefficient.

        Richardson's differences of marginals need nothing compiled, as a derivative by JAX would.
        """

        def chances(coefficient: float) -> list[np.ndarray]:
            return list(self._chances(parts, coefficient))[len(self.terms) :]

        own = chances(0.0)
        centred = [
            (part.values - np.sum(p * part.values, axis=1, keepdims=True)) * (p > 0)
            for part, p in zip(parts, own, strict=True)
        ]
        spread = sum(np.sqrt(np.sum(p * v**2, 1)).sum() for p, v in zip(own, centred, strict=True))
        if not spread:
            return np.zeros(2)

        def slope(step: float) -> float:
            ends = zip(chances(-step), chances(step), centred, strict=True)
            return sum(np.sum((down - up) * values) for down, up, values in ends) / (2 * step)

        step = _STEP / max(spread, *(np.abs(values).max() for values in centred))
        slopes = np.array([slope(step * factor) for factor in (1, 2, 4)])
        fine, coarse = (4 * slopes[:2] - slopes[1:]) / 3
        size = sum(np.sum(p * np.abs(values)) for p, values in zip(own, centred, strict=True))
        return np.array([fine, abs(fine - coarse) + ROUNDING * self.n_sites * size / step])

    def _moments(self, watched: list[Flips]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The mean and the spread of each row of the terms, and then of the `watched`."""
        for part, chances in zip(self.terms + watched, self._chances(watched), strict=True):
            mean = np.sum(chances * part.values, axis=1)
            yield mean, np.sqrt(np.sum(chances * (part.values - mean[:, None]) ** 2, axis=1))

    def _chances(self, watched: list[Flips], coefficient: float = 0.0) -> Iterator[np.ndarray]:
        machine = self._machine(self._beta, watched, coefficient)
        with jax.enable_x64(True):
            marginals = map(np.asarray, exact.factor_marginals(machine))
        unread = {table.shape[1]: table for table in marginals}
        for _, _, values in self.terms + watched:
            count, size = values.shape
            chances, unread[size] = np.split(unread.get(size, np.ones((count, 1))), [count])
            unread.pop(1, None)  # A constant has no factor.
            yield chances / chances.sum(axis=1, keepdims=True)

    def local_values(self, array: Operators, bits: _Bits) -> Float[np.ndarray, "entries draws"]:
        """Their means over draws are the operators' expectation values."""
        values = np.zeros((math.prod(array.shape), len(bits)))
        for entries, flips in array.flips():
            if not flips.n_flipped:
                np.add.at(values, entries, _entries(flips, bits))
            elif self.beta is None:
                np.add.at(values, entries, _entries(flips, bits) * self._overlaps(flips, bits))
        return values

    def _overlaps(self, flips: Flips, bits: _Bits) -> Float[np.ndarray, "parts draws"]:
        """1 where a flip leads from one minimum to another, and else 0."""
        flipped = flips.sites[:, : flips.n_flipped]
        members = graphs.incidence([flipped], self.n_sites).astype(int)
        rises = np.zeros((len(flipped), len(bits)))
        for term in self.terms:
            digits = graphs.incidence([term.sites], self.n_sites).astype(int)
            digits.data[:] = np.resize(1 << np.arange(term.sites.shape[1])[::-1], digits.nnz)
            # For each flip and each term that it touches, which of the term's bits it changes.
            masks = (members @ digits.T).tocoo()
            before, rows = _local_states(term.sites[masks.col], bits), masks.col[:, None]
            change = term.values[rows, before ^ masks.data[:, None]] - term.values[rows, before]
            np.add.at(rises, masks.row, change)
        keeps_ones = 2 * bits.T[flipped].sum(axis=1) == flips.n_flipped
        return (self._beta * np.abs(rises) < 1) * (keeps_ones | (self.ones is None)).astype(float)


def diagonal_parts(array: Operators) -> list[tuple[Int[np.ndarray, " parts"], Flips]]:
    return [(entries, flips) for entries, flips in array.flips() if not flips.n_flipped]


def _local_states(sites: Int[np.ndarray, "parts k"], bits: _Bits) -> Int[np.ndarray, "parts draws"]:
    states = np.zeros((len(sites), len(bits)), np.int16)
    for column in sites.T:
        states = 2 * states + bits.T[column]
    return states


def _entries(flips: Flips, bits: _Bits) -> Float[np.ndarray, "parts draws"]:
    return np.take_along_axis(np.asarray(flips.values), _local_states(flips.sites, bits), axis=1)
