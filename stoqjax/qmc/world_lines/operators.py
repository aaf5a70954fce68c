"""How each part of an operator is read from world lines."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from stoqjax.arrays import bit_table, unique_rows
from stoqjax.errors import TooLarge
from stoqjax.qmc.world_lines.factors import ROUNDING
from stoqjax.qmc.world_lines.model import Model
from stoqjax.quantum.hamiltonian import Flips


class Terms(NamedTuple):
    """For each term, the entry that it adds to, its sites or its group, and its values."""

    entries: Int[np.ndarray, " terms"]
    places: Int[np.ndarray, "terms k"]
    values: Float[np.ndarray, "terms values"]

    def chosen(self, rows: Bool[np.ndarray, " terms"]) -> "Terms":
        return Terms(self.entries[rows], self.places[rows], self.values[rows])


def merged(listed: list[Terms], n_places: int, n_values: int = 1) -> Terms:
    """Sorted by place, with one term for each place and entry."""
    none = Terms(np.empty(0, int), np.empty((0, n_places), int), np.empty((0, n_values)))
    entries, places, values = map(np.concatenate, zip(none, *listed, strict=True))
    rows, owners = unique_rows(np.column_stack([places, entries]))
    sums = np.stack([np.bincount(owners, column, len(rows)) for column in values.T], axis=1)
    return Terms(rows[:, -1], rows[:, :-1].astype(np.int32), sums).chosen(
        np.abs(sums).sum(axis=1) > 0
    )


@dataclass
class Readout:
    """Parts of operators, by the estimator that serves them.

    With `has_loops`, two sites on one loop can trade a particle. With `has_sector`, the state is
    known to have definite charges. With `is_symmetric`, it keeps the model's flips of all sites.
    """

    model: Model
    has_loops: bool
    has_sector: bool
    is_symmetric: bool
    constants: list[Terms] = field(default_factory=list)
    z: list[Terms] = field(default_factory=list)
    zz: list[Terms] = field(default_factory=list)
    tables: list[Terms] = field(default_factory=list)
    loops: list[Terms] = field(default_factory=list)
    kinks: list[Terms] = field(default_factory=list)
    sightings: list[Terms] = field(default_factory=list)
    # With the number of sites that they flip, and whether those are a group of the model.
    insertions: list[tuple[Terms, int, bool]] = field(default_factory=list)

    def add(self, name: str, entries: Int[np.ndarray, " terms"], part: Flips) -> None:
        terms = Terms(entries, part.sites, np.asarray(part.values))
        if part.n_flipped:
            self._add_flips(name, self.allowed(name, terms, part.n_flipped), part.n_flipped)
        elif (locality := part.sites.shape[1]) > 2:
            self.tables.append(terms)
        else:
            signs, values = 1 - 2.0 * bit_table(locality), terms.values / 2**locality
            self.constants.append(Terms(entries, part.sites[:, :0], values.sum(1, keepdims=True)))
            for sites, column in zip(part.sites.T, signs.T, strict=True):
                single = Terms(entries, sites[:, None], values @ column[:, None])
                self.z.append(single.chosen(~(self.model.is_even[sites] & self.is_symmetric)))
            if locality == 2:
                couplings = values @ signs.prod(axis=1, keepdims=True)
                self.zz.append(Terms(entries, np.sort(part.sites), couplings))

    def allowed(self, name: str, terms: Terms, n_flipped: int) -> Terms:
        """Without the entries that change a conserved charge."""
        model, sites = self.model, terms.places[:, :n_flipped]
        changes = np.zeros(terms.values.shape, bool)
        changes |= model.is_still[sites].any(axis=1)[:, None]
        if model.only_hops:
            labels = model.hopping_components[sites]
            changes |= ((labels[:, :, None] == labels[:, None]).sum(axis=2) % 2).any(axis=1)[
                :, None
            ]
        if model.keeps_ones:
            ones = bit_table(terms.places.shape[1])[:, :n_flipped].sum(axis=1)
            changes |= (2 * ones != n_flipped)[None]
        if not self.has_sector and terms.values[changes].any():
            row = (changes & (terms.values != 0)).any(axis=1).argmax()
            raise TooLarge(
                f"observable {name!r} flips sites {tuple(sites[row].tolist())}, which changes a "
                "conserved charge, and world lines cannot tell whether the ground state mixes "
                "its values; give beta= or ones=, or measure a part that keeps it, such as XX+YY"
            )
        values = terms.values * ~changes
        return terms._replace(values=values).chosen(values.any(axis=1))

    def _add_flips(self, name: str, terms: Terms, n_flipped: int) -> None:
        model, groups = self.model, self.model.groups
        sites = np.sort(terms.places[:, :n_flipped])
        values = terms.values.reshape(
            len(sites), 1 << n_flipped, terms.values.shape[1] >> n_flipped
        )
        is_simple = (np.ptp(values, axis=2) == 0).all(axis=1) & (n_flipped <= 2)
        simple, numbers = Terms(terms.entries, sites, values[:, :2, 0]), model.groups_of(sites)
        amplitudes = groups.amplitudes[numbers] * (numbers >= 0)[:, None]
        ratios = simple.values.sum(axis=1) / np.where(
            amplitudes.any(axis=1), amplitudes.sum(axis=1), 1
        )
        is_multiple = np.isclose(ratios[:, None] * amplitudes, simple.values, ROUNDING, 0).all(
            axis=1
        )
        is_covered = (numbers >= 0) & (groups.lowest[numbers] > 0)
        if n_flipped == 2:
            is_covered |= ((amplitudes > 0) | ~values[:, :2].any(axis=2)).all(axis=1)
        left = np.ones(len(sites), bool)

        def take(suits: np.ndarray) -> np.ndarray:
            rows = left & suits
            left[rows] = False
            return rows

        if (rows := take(is_simple & self.has_loops)).any():
            self.loops.append(simple._replace(values=simple.values[:, 1:]).chosen(rows))
        if (rows := take(is_simple & is_multiple)).any():
            self.kinks.append(Terms(terms.entries, numbers[:, None], ratios[:, None]).chosen(rows))
        if (rows := take(is_simple & (model.only_hops and not model.wide))).any():
            self.sightings.append(simple.chosen(rows))
        for is_direct, suits in ((True, is_covered), (False, model.is_free[sites].all(axis=1))):
            if (rows := take(suits)).any():
                self.insertions.append((terms.chosen(rows), n_flipped, is_direct))
        if left.any():
            raise TooLarge(
                f"observable {name!r} flips sites {tuple(sites[left.argmax()].tolist())}, which "
                "no move of the world lines does; they can measure the Hamiltonian's own flips, "
                "flips of sites that have a transverse field, and hops where all terms are on pairs"
            )

    def rates(self, terms: Terms, n_flipped: int, is_direct: bool) -> Float[np.ndarray, " terms"]:
        """Per unit of time, about how often an insertion finds its kinks if its value is 1."""
        sites, highest = np.sort(terms.places[:, :n_flipped]), self.model.groups.highest
        if is_direct:
            return highest[self.model.groups_of(sites)]
        fastest = self.model.frequencies[sites].max(axis=1)
        return np.prod(highest[sites] / fastest[:, None], axis=1) * fastest
