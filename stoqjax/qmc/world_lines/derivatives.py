"""Derivatives and the fidelity susceptibility, from integrals of terms along paths.

Adding `x V` to H changes the logarithm of a path's weight by `-x S(V)`. Here S is the integral over
time of V's diagonal, plus for each kink V's entry over the amplitude of H. An operator O is read as
S(O) in the window, over its length. So `d<O>/dx` is minus the covariance of that with S(V), plus a
contact term from the kinks that both read.
"""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int, Int8

from stoqjax.arrays import Array, ranks_within, unique_rows
from stoqjax.errors import TooLarge
from stoqjax.qmc.world_lines.factors import Batch, Factors, Rows, is_even
from stoqjax.qmc.world_lines.model import Model
from stoqjax.qmc.world_lines.operators import Readout, Terms
from stoqjax.quantum.hamiltonian import Flips, Hamiltonian
from stoqjax.quantum.observables import Function, Operators, Order, function_range
from stoqjax.quantum.properties import Derivatives, FidelitySusceptibility, Property

# Segments of time for a fidelity susceptibility. The window of open time is their middle third.
_SEGMENTS = 12
# Open time cuts correlations short. What they add in this part at each end shows by how much.
_TAIL_PARTS = 6
_MOST_SLICES = 8

Evaluate = Callable[[tuple[Function, ...], Array], Array]
# The entries that some parts add to, and those parts.
_Parts = list[tuple[Int[np.ndarray, " parts"], Flips]]


class Integrands(NamedTuple):
    """Each `diagonal` factor adds to one of the `entries`.

    A site has `touched` some, in whose states it is the bit `masks`. A kink of group g makes the
    `reads` from `read_starts[g]` on: an entry, and two of the `flips` to multiply, or one and -1.
    """

    diagonal: Factors
    entries: Int[np.ndarray, " factors"]
    touched: Rows
    masks: Int[np.ndarray, " items"]
    flips: Factors
    read_starts: Int[np.ndarray, " groups+1"]
    reads: Int[np.ndarray, "reads 3"]
    amplitudes: Factors
    parts: Rows


class Integrated(NamedTuple):
    """What some sweeps are to integrate, and the room for their results."""

    integrands: Integrands
    slice_times: Float[np.ndarray, " slices"]
    sums: Float[np.ndarray, "draws segments entries"]
    bits: Int8[np.ndarray, "draws slices sites"]


class _Covariance(Protocol):
    """Of `size` raw averages, the first `n_watched` show mixing, and their squares follow.

    It `sees_order` unless a symmetry keeps it from answering to a spin that flips slowly.
    """

    size: int
    sees_order: bool
    n_watched: int

    def totals(
        self, found: Integrated, starts: np.ndarray, time: float, evaluate: Evaluate
    ) -> Float[np.ndarray, "bins raw"]:
        """Sums over the draws from each of the `starts` to the next."""

    def read(self, raw: np.ndarray, time: float) -> np.ndarray: ...

    def tail(self, raw: np.ndarray, time: float) -> np.ndarray:
        """The part of the value that comes from near the ends of open time."""

    def jumps(self, raw: np.ndarray, time: float) -> np.ndarray:
        """What a kink that has not been seen yet might add in one draw."""


class Covariances:
    """`members` are the properties that need integrals, each with its place among `size` averages.

    With `is_even`, flipping all bits keeps a path's weight.
    """

    def __init__(
        self, readout: Readout, wanted: Mapping[str, Property], margin: float, is_even: bool
    ) -> None:
        self._tables, self._margin = _Tables(readout), margin
        self.members: dict[str, tuple[_Covariance, slice]] = {}
        self.functions: list[Function] = []
        self.size, self._n_segments = 0, _TAIL_PARTS if margin else 1
        for name, one in wanted.items():
            member: _Covariance
            if isinstance(one, Derivatives):
                member = _Slopes(name, one, self._tables, margin, is_even)
                self.functions += [part for part in one.parts if callable(part)]
            elif isinstance(one, FidelitySusceptibility):
                member = _Halves(name, one, self._tables, margin, is_even)
                self._n_segments = _SEGMENTS
            else:
                continue
            self.members[name] = member, slice(self.size, self.size + member.size)
            self.size += member.size

    @cached_property
    def integrands(self) -> Integrands | None:
        return self._tables.integrands() if self.members else None

    @property
    def width(self) -> int:
        """About how many values a draw takes."""
        bits = _MOST_SLICES * self._tables.model.n_sites * bool(self.functions)
        return self._n_segments * self._tables.size + bits

    def room(self, draws: int, time: float) -> Integrated | None:
        if self.integrands is None:
            return None
        model, share = self._tables.model, 1 - 2 * self._margin
        count = int(np.clip(share * time * model.frequency / 2, 1, _MOST_SLICES))
        count *= bool(self.functions)
        return Integrated(
            self.integrands,
            self._margin + share * (np.arange(count) + 0.5) / max(count, 1),
            np.zeros((draws, self._n_segments, self._tables.size)),
            np.zeros((draws, count, model.n_sites), np.int8),
        )


class _Tables:
    """Gathers integrands. `size` counts their entries."""

    def __init__(self, readout: Readout) -> None:
        self.model, self._readout, self.size = readout.model, readout, 0
        self._diagonal: list[Batch] = []
        self._flips: list[Batch] = []
        self._entries = [np.empty(0, int)]
        # A group, an entry and two flips.
        self._reads = [np.empty((0, 4), int)]

    def allowed(self, name: str, parts: _Parts) -> tuple[_Parts, bool]:
        """Without the entries that change a conserved charge, and whether there were any."""
        kept, has_changed = [], False
        for entries, (sites, n_flipped, values) in parts:
            terms = Terms(entries, sites, np.asarray(values))
            if n_flipped:
                terms = self._readout.allowed(name, terms, n_flipped)
                has_changed |= bool(np.count_nonzero(terms.values) < np.count_nonzero(values))
            kept.append((terms.entries, Flips(terms.places, n_flipped, terms.values)))
        return kept, has_changed

    def add(
        self, name: str, parts: _Parts, count: int
    ) -> tuple[slice, Int[np.ndarray, "flips 3"], Float[np.ndarray, "2 count"]]:
        """Where these entries go, the group, entry and number of each flip, and two bounds.

        The bounds are on a diagonal term and on the weight of a kink.
        """
        model, first, bounds = self.model, self.size, np.zeros((2, count))
        self.size, listed = first + count, [np.empty((0, 3), int)]
        for entries, part in parts:
            rows = np.asarray(part.values).any(axis=1) & (part.sites.shape[1] > 0)
            if not rows.any():
                continue
            entries, sites, values = entries[rows], part.sites[rows], np.asarray(part.values)[rows]
            if not part.n_flipped:
                self._diagonal.append((sites, values))
                self._entries.append(first + entries)
                np.maximum.at(bounds[0], entries, np.ptp(values, axis=1))
                continue
            groups = model.groups_of(np.sort(sites[:, : part.n_flipped]))
            least = _least_amplitudes(model, sites, part.n_flipped, groups)
            if (is_missing := ((values != 0) & (least == 0)).any(axis=1)).any():
                flipped = tuple(sites[is_missing.argmax(), : part.n_flipped].tolist())
                raise _unreadable(name, f"a flip of sites {flipped} that H does not make")
            weights = np.abs(values) / np.where(least > 0, least, 1)
            np.maximum.at(bounds[1], entries, weights.max(axis=1))
            numbers = sum(len(nodes) for nodes, _ in self._flips) + np.arange(len(sites))
            self._flips.append((sites, values))
            listed.append(np.stack([groups, entries, numbers], axis=1))
        flips = np.concatenate(listed)
        self._reads.append(np.pad(flips + np.array([[0, first, 0]]), ((0, 0), (0, 1))))
        self._reads[-1][:, 3] = -1
        return slice(first, self.size), flips, bounds

    def add_contacts(
        self, ones: Int[np.ndarray, "flips 3"], others: Int[np.ndarray, "more 3"]
    ) -> tuple[slice, Int[np.ndarray, "contacts 2"]]:
        """Products of flips of one group: where they go, and the two entries of each."""
        others = others[np.argsort(others[:, 0], kind="stable")]
        low, high = (np.searchsorted(others[:, 0], ones[:, 0], side) for side in ("left", "right"))  # type: ignore[call-overload]
        ones = np.repeat(ones, high - low, axis=0)
        others = others[np.repeat(low, high - low) + ranks_within(high - low)]
        pairs, places = unique_rows(np.stack([ones[:, 1], others[:, 1]], axis=1))
        self._reads.append(np.stack([ones[:, 0], self.size + places, ones[:, 2], others[:, 2]], 1))
        self.size += len(pairs)
        return slice(self.size - len(pairs), self.size), pairs

    def integrands(self) -> Integrands:
        model, diagonal, reads = self.model, Factors.of(self._diagonal), np.concatenate(self._reads)
        (_, sites), sizes = diagonal.nodes, diagonal.nodes.sizes
        owners, order = np.repeat(np.arange(len(sizes)), sizes), np.argsort(sites, kind="stable")
        starts = np.searchsorted(sites[order], np.arange(model.n_sites + 1))
        reads = reads[np.argsort(reads[:, 0], kind="stable")]
        return Integrands(
            diagonal,
            np.concatenate(self._entries),
            Rows(starts, owners[order].astype(np.int32)),
            (1 << sizes[owners] - 1 - ranks_within(sizes))[order],
            Factors.of(self._flips),
            np.searchsorted(reads[:, 0], np.arange(len(model.groups.highest) + 1)),
            np.ascontiguousarray(reads[:, 1:]),
            model.amplitudes,
            model.groups.parts,
        )


class _Slopes:
    """The raw averages are those of the observables, their squares, each S(V), and the products.

    In open time the last two follow again, for the tails of the time alone.
    """

    def __init__(
        self, name: str, wanted: Derivatives, tables: _Tables, margin: float, is_even: bool
    ) -> None:
        self._margin, self._shape, n_sites = margin, wanted.shape, tables.model.n_sites
        self._m, self._n = m, n = sum(wanted.sizes), math.prod(wanted.along.shape)
        self.size, self.n_watched = 2 * m + (n + m * n) * (2 if margin else 1), m
        self._functions: list[tuple[Function, slice]] = []
        observed: _Parts = []
        steps, first = np.zeros(m), 0
        for part, size in zip(wanted.parts, wanted.sizes, strict=True):
            if callable(part):
                self._functions.append((part, own := slice(first, first + size)))
                share = 2 * part.power / n_sites if isinstance(part, Order) else 1 / n_sites
                steps[own] = share * function_range(part, n_sites)
            else:
                array = Operators.of(part) if isinstance(part, Hamiltonian) else part
                observed += [(first + entries, flips) for entries, flips in array.flips()]
            first += size
        observed, may_change = tables.allowed(name, observed)
        along = list(wanted.along.flips())
        self.sees_order = not (is_even and _are_even(observed, [f for f, _ in self._functions]))
        if not self.sees_order:
            along = [(e, f._replace(values=(f.values + f.values[:, ::-1]) / 2)) for e, f in along]
        along, changes = tables.allowed(name, along)
        if may_change and changes:
            raise _unreadable(name, "a flip that changes a charge which H conserves")
        self._observed, flips, self._steps = tables.add(name, observed, m)
        self._along, others, (_, self._weights) = tables.add(name, along, n)
        self._contacts, pairs = tables.add_contacts(flips, others)
        self._places, self._steps[0] = pairs @ np.array([n, 1]), self._steps[0] + steps

    def totals(
        self, found: Integrated, starts: np.ndarray, time: float, evaluate: Evaluate
    ) -> np.ndarray:
        skipped, window = round(self._margin * found.sums.shape[1]), time * (1 - 2 * self._margin)
        inside = found.sums[:, skipped : found.sums.shape[1] - skipped]
        values = inside[:, :, self._observed].sum(axis=1) / window
        for function, own in self._functions:
            bits = found.bits.reshape(-1, found.bits.shape[2]).T
            if isinstance(function, Order):
                read = (function.rows @ (1.0 - 2 * bits) / len(bits)) ** function.power
            else:
                read = np.asarray(evaluate((function,), bits), float)
            values[:, own] = read.reshape(len(read), len(values), -1).mean(axis=2).T
        scores, count = found.sums[:, :, self._along], found.sums.shape[1] // _TAIL_PARTS
        spans = [scores, *[np.hstack([scores[:, :count], scores[:, -count:]])] * bool(skipped)]
        columns = [np.add.reduceat(part, starts) for part in (values, values * values)]
        for sums in (span.sum(axis=1) for span in spans):
            bins = zip(np.split(values, starts[1:]), np.split(sums, starts[1:]), strict=True)
            columns.append(np.add.reduceat(sums, starts))
            columns.append(np.stack([np.dot(one.T, other).ravel() for one, other in bins]))
        contacts = inside[:, :, self._contacts].sum(axis=1) / window
        columns[3][:, self._places] -= np.add.reduceat(contacts, starts)
        return np.hstack(columns)

    def read(self, raw: np.ndarray, time: float) -> np.ndarray:
        return self._slopes(raw[: self._m], raw[2 * self._m :])

    def tail(self, raw: np.ndarray, time: float) -> np.ndarray:
        return self._slopes(raw[: self._m], raw[-self._n * (1 + self._m) :])

    def _slopes(self, means: np.ndarray, raw: np.ndarray) -> np.ndarray:
        products = raw[self._n : self._n * (1 + self._m)]
        return (np.outer(means, raw[: self._n]).ravel() - products).reshape(self._shape)

    def jumps(self, raw: np.ndarray, time: float) -> np.ndarray:
        m, window = self._m, time * (1 - 2 * self._margin)
        spreads = np.sqrt(np.maximum(raw[m : 2 * m] - raw[:m] ** 2, 0))
        steps = spreads + self._steps[0] + 2 * self._steps[1] / window
        return np.outer(steps, self._weights).reshape(self._shape)


class _Halves:
    """The covariance of S(V) on the two sides of a cut, after Wang, Liu, Imriska, Ma and Troyer.

    The raw averages are S(V) on each segment, and the product of the sides over several cuts,
    with the tails of the time and without.
    """

    size, n_watched = _SEGMENTS + 2, 0

    def __init__(
        self,
        name: str,
        wanted: FidelitySusceptibility,
        tables: _Tables,
        margin: float,
        is_even: bool,
    ) -> None:
        source, hamiltonian = wanted.perturbation, tables.model.hamiltonian
        # H causes no transition from its ground state, so it may cancel the noise of kinks.
        if margin and (share := _mean_flip(source) / (_mean_flip(hamiltonian) or math.inf)):
            source = source - share * hamiltonian
        parts, changes = tables.allowed(name, list(Operators.of(source).flips()))
        self.sees_order = not (is_even and _are_even(parts, []))
        if changes:
            raise _unreadable(name, "a flip that changes a charge which H conserves")
        self._own, _, self._steps = tables.add(name, parts, 1)
        self._model, segments = tables.model, np.arange(_SEGMENTS)[:, None]
        if margin:
            cuts = _SEGMENTS // 2 + np.arange(-1, 2)
            self._is_before = 1.0 * (segments < cuts[None])
        else:
            cuts = np.arange(_SEGMENTS // 2)
            self._is_before = 1.0 * ((segments - cuts[None]) % _SEGMENTS < _SEGMENTS // 2)
        # Periodic time is cut in two places.
        self._scale = (1 if margin else 0.5) / tables.model.n_sites

    def _products(self, sums: Float[np.ndarray, "... segments"]) -> Float[np.ndarray, "... 2"]:
        count, inner = _SEGMENTS // _TAIL_PARTS, sums.copy()
        inner[..., :count] = inner[..., -count:] = 0
        both = np.stack([sums, inner], axis=-2)
        return np.mean((both @ self._is_before) * (both @ (1 - self._is_before)), axis=-1)

    def totals(
        self, found: Integrated, starts: np.ndarray, time: float, evaluate: Evaluate
    ) -> np.ndarray:
        sums = found.sums[:, :, self._own.start]
        return np.add.reduceat(np.hstack([sums, self._products(sums)]), starts)

    def read(self, raw: np.ndarray, time: float) -> np.ndarray:
        return self._scale * (raw[-2:] - self._products(raw[:-2]))[0]

    def tail(self, raw: np.ndarray, time: float) -> np.ndarray:
        return self._scale * np.subtract(*raw[-2:] - self._products(raw[:-2]))

    def jumps(self, raw: np.ndarray, time: float) -> np.ndarray:
        step, weight = self._steps[:, 0]
        return self._scale * (step / self._model.frequency + weight) ** 2


def _mean_flip(operator: Hamiltonian) -> float:
    parts = (np.asarray(part.values) for part in operator.flips() if part.n_flipped)
    return sum(float(values.mean(axis=1).sum()) for values in parts)


def _are_even(parts: _Parts, functions: list[Function]) -> bool:
    return all(is_even(np.asarray(flips.values)).all() for _, flips in parts) and all(
        isinstance(function, Order) and function.power % 2 == 0 for function in functions
    )


def _least_amplitudes(
    model: Model, sites: Int[np.ndarray, "parts k"], n_flipped: int, groups: np.ndarray
) -> Float[np.ndarray, "parts states"]:
    """A lower bound on the amplitude of each group's flip, in each state of a row of sites."""
    states, known = np.arange(1 << sites.shape[1]), model.groups
    least = np.tile(known.lowest[groups, None], (1, len(states)))
    if n_flipped == 2:
        pair = states >> sites.shape[1] - 2
        least = np.maximum(least, known.amplitudes[groups][:, (pair ^ pair >> 1) & 1])
    for own in model.flips:
        if (own.n_flipped, own.sites.shape[1]) == (n_flipped, sites.shape[1]):
            rows, owners = unique_rows(np.concatenate([own.sites, sites]))
            amplitudes = np.zeros((len(rows), len(states)))
            amplitudes[owners[: len(own.sites)]] = own.values
            least = np.maximum(least, amplitudes[owners[len(own.sites) :]])
    return least * (groups >= 0)[:, None]


def _unreadable(name: str, flip: str) -> TooLarge:
    return TooLarge(
        f"{name!r} needs {flip}, and world lines read only the flips that they hold; give H such a "
        "term with a coefficient that is not 0, or leave that flip out, as expectation does with "
        "hold_zeros=True"
    )
