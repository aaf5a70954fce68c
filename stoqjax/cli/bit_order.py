"""Reads a Hamiltonian and its observables, and asks for a bit order only if the results need it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from stoqjax import io
from stoqjax.cli.observables import parse_observables
from stoqjax.errors import InvalidInput
from stoqjax.io.pauli_text import UNKNOWN_ORDER
from stoqjax.io.text import BitOrder
from stoqjax.quantum import Hamiltonian, Sector
from stoqjax.quantum.observables import Derived, Observable, Order
from stoqjax.quantum.properties import (
    FidelitySusceptibility,
    Gap,
    SpecificHeat,
    Susceptibility,
    TimeCorrelation,
)

_Found = TypeVar("_Found")
_PATTERNED = (Order, Susceptibility, TimeCorrelation)


def read_problem(
    path: str, observed: Sequence[str], bit_order: BitOrder
) -> tuple[Hamiltonian | Sector, dict[str, Observable]]:
    """The other order numbers the sites backwards. No mean changes if all operators follow suit."""
    try:
        found = io.read_model(path, bit_order=bit_order)
    except InvalidInput as error:
        if UNKNOWN_ORDER not in str(error):
            raise
        plain, found = (io.read_model(path, bit_order=order) for order in ("plain", "qiskit"))
        if not _are_mirrored(plain, found, found.n_sites):
            raise
        for text in observed:
            (one,) = _if_needed(partial(parse_observables, [text], plain), "plain").values()
            (other,) = _if_needed(partial(parse_observables, [text], found), "qiskit").values()
            if not _are_mirrored(one, other, found.n_sites):
                raise InvalidInput(f"--observe {text!r} depends on the order in {error}") from None
        return found, _if_needed(partial(parse_observables, observed, found), "qiskit")
    if not isinstance(found, Hamiltonian | Sector):
        raise InvalidInput(f"expected a Hamiltonian, but {path} holds a {type(found).__name__}")
    hamiltonian = found.hamiltonian if isinstance(found, Sector) else found
    return found, parse_observables(observed, hamiltonian, bit_order)


def _if_needed(read: Callable[[BitOrder], _Found], order: BitOrder) -> _Found:
    """Text that states its own order, as Qiskit's does, keeps it."""
    try:
        return read(None)
    except InvalidInput as error:
        if UNKNOWN_ORDER not in str(error):
            raise
        return read(order)


def _are_mirrored(one: Observable, other: Observable, n_sites: int) -> bool:
    if isinstance(one, Gap | SpecificHeat):
        return True
    if isinstance(one, Derived) and isinstance(other, Derived):
        return all(_are_mirrored(part, other.parts[n], n_sites) for n, part in one.parts.items())
    if isinstance(one, FidelitySusceptibility) and isinstance(other, FidelitySusceptibility):
        one, other = one.perturbation, other.perturbation
    if isinstance(one, _PATTERNED) and isinstance(other, _PATTERNED):
        signs = (1,) if isinstance(one, Order) and one.power % 2 else (1, -1)
        return any(np.array_equal(sign * one.pattern[::-1], other.pattern) for sign in signs)
    one, other = (part.hamiltonian if isinstance(part, Sector) else part for part in (one, other))
    if not isinstance(one, Hamiltonian) or not isinstance(other, Hamiltonian):
        return False
    if max(one.n_sites, other.n_sites) > n_sites:
        raise InvalidInput(f"an observable has more sites than the Hamiltonian's {n_sites}")
    backwards = [batch._replace(sites=n_sites - 1 - batch.sites) for batch in one.batches()]
    difference = Hamiltonian.from_batches(backwards, n_sites) - other
    return _largest(difference) <= 1e-14 * _largest(other)


def _largest(operator: Hamiltonian) -> float:
    return max((float(np.abs(part).max(initial=0)) for part in operator.matrices), default=0.0)
