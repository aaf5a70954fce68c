"""A Hamiltonian laid out along a line: its order of sites, its strings and its symmetries."""

from functools import cached_property

import numpy as np

from stoqjax.mps.operators import MPO, compress
from stoqjax.mps.ordering import find_order
from stoqjax.mps.states import MPS
from stoqjax.mps.strings import LADDER, PAULI, Letters, String, expand
from stoqjax.mps.symmetries import FLIP, NONE, ONES, PARITY, Symmetry, is_irreducible
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.scales import site_scales

_ROUNDING = 1e-26


class Model:
    """Each part is made when it is first needed, so that a forecast pays for little."""

    def __init__(self, stoquastic: Hamiltonian, ones: int | None = None) -> None:
        self.stoquastic, self.ones, self.n_sites = stoquastic, ones, stoquastic.n_sites
        self.order = find_order(stoquastic)

    @cached_property
    def paulis(self) -> dict[String, float]:
        return self.strings(self.stoquastic, PAULI)

    @cached_property
    def _ladders(self) -> dict[String, float]:
        return self.strings(self.stoquastic, LADDER)

    @cached_property
    def has_flip(self) -> bool:
        """Whether flipping every site keeps the Hamiltonian, and the number of ones if fixed."""
        is_balanced = self.ones is None or 2 * self.ones == self.n_sites
        return is_balanced and not any(map(FLIP.shift, self.paulis))

    @cached_property
    def symmetry(self) -> Symmetry:
        """The one that splits the tensors."""
        moves = any(letter > 1 for string in self.paulis for _, letter in string)
        if self.ones is None and (not moves or any(map(PARITY.shift, self.paulis))):
            return FLIP if self.has_flip else NONE
        return PARITY if any(map(ONES.shift, self._ladders)) else ONES

    @cached_property
    def is_irreducible(self) -> bool:
        return is_irreducible(self.stoquastic, self.symmetry)

    @cached_property
    def is_local(self) -> bool:
        """Whether every term lies within some two-site update."""
        return all(string[-1][0] - string[0][0] < 2 for string in self.paulis if string)

    @cached_property
    def operators(self) -> tuple[MPO, MPO]:
        """The Hamiltonian and its mirror image."""
        strings = self._ladders if self.symmetry is ONES else self.paulis
        return (mpo := compress(strings, self.n_sites, self.symmetry)), mpo.mirrored()

    @cached_property
    def uncharged(self) -> MPO:
        """The Hamiltonian for states that have no definite charge."""
        return compress(self.paulis, self.n_sites, NONE)

    @cached_property
    def ceiling(self) -> float:
        """Above the energy of any change to two sites, and so above the gap."""
        scales = site_scales(self.stoquastic)
        return 4 * float(np.max(scales.rate + scales.swing)) or 1.0

    def sector(self, total: int) -> int:
        """Two sectors that flipping exchanges go by the lower charge."""
        total, twin = map(self.symmetry.reduced, (total, self.n_sites - total))
        return min(total, twin) if self.has_twin(total) else total

    def has_twin(self, total: int) -> bool:
        """Whether flipping takes this sector to another."""
        is_apart = self.symmetry.reduced(self.n_sites - total) != total
        return is_apart and self.has_flip and self.symmetry is not FLIP

    def even(self, state: MPS) -> MPS:
        """The part that flipping leaves as it is, where the charge does not see to that."""
        if not self.has_flip or self.symmetry is FLIP:
            return state
        return state.plus(state.flipped()).truncated(2 * state.bond, _ROUNDING)

    def strings(self, operator: Hamiltonian, letters: Letters) -> dict[String, float]:
        places = self.order.places
        batches = [
            (np.zeros(len(batch.sites), int), places[batch.sites], np.asarray(batch.matrices))
            for batch in operator.batches()
        ]
        return {string: value for (_, string), value in expand(batches, letters).items()}
