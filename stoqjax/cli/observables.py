"""Observables and their tolerances, as the command line writes them."""

import math
import re
from collections.abc import Iterable
from os.path import isfile
from typing import Any

import click
import numpy as np

from stoqjax import graphs, io, observables
from stoqjax.cli.ranges import parse_multiple
from stoqjax.errors import InvalidInput
from stoqjax.io.pauli_text import parse_paulis
from stoqjax.io.text import BitOrder
from stoqjax.quantum import Hamiltonian, Sector, positions, tfim
from stoqjax.quantum.observables import ENERGY, Observable

# Each name, and what may follow it in brackets.
_OF_PATTERNS = {"binder": "", "susceptibility": "", "time-correlation": "(TIME)"}
_OTHERS = {
    "specific-heat": "",
    "stiffness": "(AXIS)",
    "gap": "",
    "renyi": "(0-3,7)",
    "structure-factor": "(pi,pi/2)",
    "fidelity-susceptibility": "",
}
_NAMES = "|".join([*_OF_PATTERNS, *_OTHERS]).replace("-", "[-_ ]")
_NAMED = re.compile(
    rf"(staggered[-_ ]?)?(?:m\^?([1-9]?)|({_NAMES}))\s*(?:\((.*)\))?", re.IGNORECASE
)


def split_name(text: str) -> tuple[str, str]:
    """`NAME=WHAT`, or just `WHAT`, which is then the name too."""
    name, what = text.split("=", 1) if "=" in text and not isfile(text) else (text, text)
    return name.strip(), what.strip()


def parse_observables(
    texts: Iterable[str], hamiltonian: Hamiltonian, bit_order: BitOrder, sites: Any = None
) -> dict[str, Observable]:
    """`sites` is the model's lattice or its positions, if it has any."""
    found: dict[str, Observable] = {}
    for text in texts:
        name, what = split_name(text)
        if name in found or not name:
            raise click.UsageError(f"--observe {text} needs a name of its own, as in NAME={what}")
        named = _NAMED.fullmatch(what)
        found[name] = (
            _named(named, hamiltonian, sites) if named else _operator(what, hamiltonian, bit_order)
        )
    return found


def _named(parts: re.Match, hamiltonian: Hamiltonian, sites: Any) -> Observable:
    name, n_sites = re.sub("[_ ]", "-", parts[3] or "m").lower(), hamiltonian.n_sites
    words = [word.strip() for word in parts[4].split(",")] if parts[4] is not None else []
    brackets, is_lattice = (_OF_PATTERNS | _OTHERS).get(name, ""), hasattr(sites, "edges")
    wrong = click.UsageError(f"--observe {parts[0]} must have the form {name}{brackets}")
    if (parts[1] and name in _OTHERS) or (words and not brackets):
        raise wrong
    if (name == "stiffness" and not is_lattice) or (name == "structure-factor" and sites is None):
        raise click.UsageError(f"--observe {name} needs a model with a --lattice")
    pattern = np.ones(n_sites)
    if parts[1]:  # Atoms interact beyond their neighbours, so it follows the lattice's bonds.
        pattern = _staggered(tfim(sites, 0.0) if is_lattice else hamiltonian)
    match name, words:
        case "m", []:
            return observables.order(pattern, int(parts[2] or 1))
        case "binder", []:
            return observables.binder(pattern)
        case "susceptibility", []:
            return observables.susceptibility(pattern)
        case "time-correlation", [time]:
            return observables.time_correlation(pattern, _number(time, wrong))
        case "specific-heat", []:
            return observables.specific_heat()
        case "stiffness", [] | [_] if all(word.isdecimal() for word in words):
            return observables.stiffness(sites, *map(int, words))
        case "gap", []:
            return observables.gap()
        case "renyi", [] | ["half"]:
            return observables.renyi(range(max(n_sites // 2, 1)))
        case "renyi", _ if all(re.fullmatch("[0-9]{1,7}(-[0-9]{1,7})?", word) for word in words):
            ends = [[int(end) for end in word.split("-")] for word in words]
            return observables.renyi([i for e in ends for i in range(min(e), max(e) + 1)])
        case "structure-factor", [_, *_]:
            q, points = (
                [_number(w, wrong) for w in words],
                positions(sites) if is_lattice else sites,
            )
            if len(q) != points.shape[1]:
                raise click.UsageError(f"--observe {parts[0]} needs one number for each axis")
            return observables.structure_factor(points, q if q[1:] else q[0])
        case "fidelity-susceptibility", []:
            field = Hamiltonian.from_paulis([("X", (site,), -1.0) for site in range(n_sites)])
            return observables.fidelity_susceptibility(field)
    raise wrong


def _number(word: str, wrong: Exception) -> float:
    if (factor := parse_multiple(word, "pi")) is not None:
        return factor * math.pi
    try:
        return float(word)
    except ValueError:
        raise wrong from None


def _operator(what: str, hamiltonian: Hamiltonian, bit_order: BitOrder) -> Observable:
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
            f"--observe {what!r} is no name such as m2 or binder, and no file. As Pauli "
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
