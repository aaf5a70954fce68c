"""Observables and their tolerances, as the command line writes them."""

import re
from collections.abc import Iterable
from os.path import isfile

import click
import numpy as np

from stoqjax import graphs, io
from stoqjax.errors import InvalidInput
from stoqjax.io.pauli_text import parse_paulis
from stoqjax.io.text import BitOrder
from stoqjax.observables import order
from stoqjax.quantum import Hamiltonian, Sector
from stoqjax.quantum.observables import ENERGY, Observable

_ORDER = re.compile(r"(staggered[-_ ]?)?m\^?([1-9]?)", re.IGNORECASE)


def parse_observables(
    texts: Iterable[str], hamiltonian: Hamiltonian, bit_order: BitOrder
) -> dict[str, Observable]:
    """Each text is `NAME=WHAT`, or just `WHAT`, which is then the name too."""
    found: dict[str, Observable] = {}
    for text in texts:
        name, what = text.split("=", 1) if "=" in text and not isfile(text) else (text, text)
        if (name := name.strip()) in found or not name:
            raise click.UsageError(f"--observe {text} needs a name of its own, as in NAME={what}")
        found[name] = _observable(what.strip(), hamiltonian, bit_order)
    return found


def _observable(what: str, hamiltonian: Hamiltonian, bit_order: BitOrder) -> Observable:
    if named := _ORDER.fullmatch(what):
        pattern = _staggered(hamiltonian) if named[1] else np.ones(hamiltonian.n_sites)
        return order(pattern, int(named[2] or 1))
    if isfile(what):
        operator = io.read_model(what, bit_order=bit_order)
        if not isinstance(operator, Hamiltonian | Sector):
            raise InvalidInput(f"{what} holds a {type(operator).__name__}, not Pauli terms")
        return operator
    if (is_label := bool(re.fullmatch("[IXYZ]+", what, re.IGNORECASE))) and len(
        what
    ) != hamiltonian.n_sites:
        raise click.UsageError(
            f"--observe {what} needs one letter for each of the {hamiltonian.n_sites} sites, or "
            "their numbers, as in 'Z0 Z5'"
        )
    try:
        return parse_paulis("1 " * is_label + what, hamiltonian.n_sites, bit_order)
    except InvalidInput as error:
        raise InvalidInput(
            f"--observe {what!r} is no name such as m2 or staggered-m2, and no file. As Pauli "
            f"terms such as 'Z0 Z5': {error}"
        ) from None


def _staggered(hamiltonian: Hamiltonian) -> np.ndarray:
    """+1 on the sublattice of site 0, and -1 on the other."""
    n_sites, edges = hamiltonian.n_sites, graphs.clique_edges(hamiltonian.layout.sites)
    colours = graphs.colour(n_sites, edges)
    if colours.max() > 1 or graphs.components(n_sites, edges).any():
        raise click.UsageError(
            "a staggered order needs terms that join all sites into two sublattices, unlike a "
            "periodic lattice with an odd side; give the observable as a file of Pauli terms"
        )
    return np.where(colours == colours[0], 1, -1)


def parse_tolerances(texts: Iterable[str], option: str) -> dict[str, float]:
    """Each text is `NAME=NUMBER`, or a number for the energy."""
    found = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        try:
            found[name.strip() or ENERGY] = float(number)
        except ValueError:
            raise click.UsageError(f"{option} takes NUMBER or NAME=NUMBER, not {text!r}") from None
    return found
