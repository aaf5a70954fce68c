"""Operators that act on a ground state, as matrix products in the Z basis."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.mps.model import Model
from stoqjax.mps.operators import IDENTITY, OWN, compress, power_of_sum
from stoqjax.mps.strings import PAULI
from stoqjax.mps.symmetries import FLIP, NONE
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.observables import Order


class Source(NamedTuple):
    """`tensors` lead from the channel `IDENTITY` to `OWN`, and add one of `shifts` to the charge.

    `size` is about its spread in a product state. It `ignores_flip` if it is the same in any two
    states that flipping every site exchanges.
    """

    tensors: list[Float[np.ndarray, "before after bra ket"]]
    shifts: set[int]
    size: float
    ignores_flip: bool

    @classmethod
    def of(cls, operator: Hamiltonian | Order, model: Model) -> "Source":
        if isinstance(operator, Order):
            weights, power = operator.pattern[model.order.sites] / model.n_sites, operator.power
            shifts, size = {power % 2 * (model.symmetry is FLIP)}, math.hypot(*weights) ** power
            return cls(power_of_sum(weights, power), shifts, size, not power % 2)
        strings = model.strings(operator, PAULI)
        mpo = compress(strings, model.n_sites, NONE)
        tensors = [mpo.scale * mpo.tensors[0], *mpo.tensors[1:]]
        tensors[0][IDENTITY, OWN] += mpo.constant * np.eye(2)
        strings.pop((), None)
        charged = model.strings(operator, model.symmetry.letters).keys() - {()}
        # An antisymmetric string has a mean of 0 in every real state.
        is_blind = all(not FLIP.shift(s) or sum(k == 3 for _, k in s) % 2 for s in strings)
        shifts = set(map(model.symmetry.shift, charged))
        return cls(tensors, shifts, math.hypot(*strings.values()), is_blind)
