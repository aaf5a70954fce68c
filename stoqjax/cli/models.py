"""The standard models and their lattices, as the command line writes them."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np
from jaxtyping import Float

from stoqjax.cli.files import FILE
from stoqjax.errors import InvalidInput
from stoqjax.io.text import TRAILING, read_text, reading, separator_of, without_comments
from stoqjax.quantum import Hamiltonian, lattice, rydberg, tfim, xxz
from stoqjax.quantum.models.lattices import KINDS

if TYPE_CHECKING:
    import networkx as nx


class Model(NamedTuple):
    build: Callable[..., Hamiltonian]
    defaults: dict[str, float]
    # The further options that apply to it.
    optional: tuple[str, ...]


_OF_SPINS = ("longitudinal", "staggered", "rung_coupling")
MODELS = {
    "tfim": Model(tfim, {"field": 1.0, "coupling": 1.0}, _OF_SPINS),
    "xxz": Model(xxz, {"coupling": 1.0, "anisotropy": 1.0}, _OF_SPINS),
    "rydberg": Model(
        rydberg, {"rabi": 1.0, "detuning": 0.0, "c6": 1.0}, ("cutoff", "spacing", "positions")
    ),
}
_SHAPE = ("lattice", "kind", "periodic", "boundaries")
NUMBERS = {
    "--field": "Transverse field of tfim; default 1.",
    "--coupling": "Coupling of tfim or xxz; default 1.",
    "--rung-coupling": "Coupling between legs or layers; default: --coupling.",
    "--anisotropy": "Weight of ZZ in xxz; default 1.",
    "--longitudinal": "Adds -FLOAT sum Z to tfim or xxz.",
    "--staggered": "The same, with the opposite sign on the second sublattice.",
    "--rabi": "Rabi frequency of rydberg; default 1.",
    "--detuning": "Detuning of rydberg; default 0.",
    "--c6": "Atoms at a distance r interact by c6 / r^6; default 1.",
    "--cutoff": "Atoms further apart do not interact; default: all do.",
    "--spacing": "Distance of neighbouring atoms on a lattice; default 1.",
}
SHAPE_OPTIONS = [
    click.Option(["--lattice"], metavar="SIDES", help="Unit cells, such as 10, 12x12 or 4x4x4."),
    click.Option(
        ["--kind"], type=click.Choice(KINDS, case_sensitive=False), help="Default: square."
    ),
    click.Option(["--periodic"], is_flag=True, help="Join opposite sides; the default is open."),
    click.Option(["--boundaries"], metavar="WORDS", help="One a side, such as periodic,open."),
    click.Option(["--positions"], type=FILE, help="Atoms of rydberg: coordinates, one row each."),
]
OPTIONS = [*SHAPE_OPTIONS, *(click.Option([f], type=float, help=t) for f, t in NUMBERS.items())]
_OF_BONDS = ("coupling", "anisotropy")
DISORDERED = (*_OF_BONDS, "field", "longitudinal", "staggered", "rabi", "detuning")


class Disorder(NamedTuple):
    """Options that are drawn for each site or bond, evenly within `widths` of their values."""

    widths: dict[str, float]
    rng: np.random.Generator

    def drawn(self, parameters: dict[str, Any], n_sites: int, n_bonds: int) -> dict[str, Any]:
        found = dict(parameters)
        for name, rng in zip(DISORDERED, self.rng.spawn(len(DISORDERED)), strict=True):
            if name in self.widths:
                shifts = rng.uniform(-1, 1, n_bonds if name in _OF_BONDS else n_sites)
                found[name] = found.get(name, 0.0) + self.widths[name] * shifts
        return found


def take_settings(options: dict[str, Any]) -> dict[str, Any]:
    """Remove `OPTIONS` from a command's options, and return those that were given."""
    taken = {str(option.name): options.pop(str(option.name)) for option in OPTIONS}
    return {
        name: value for name, value in taken.items() if value is not None and value is not False
    }


def build_model(
    name: str, given: dict[str, Any], disorder: Disorder | None = None
) -> tuple[Hamiltonian, "nx.Graph | np.ndarray", str]:
    """The model, its lattice or else its positions, and a title that states every setting."""
    build, defaults, optional = MODELS[name]
    named = [*given, *(disorder.widths if disorder else ())]
    if foreign := [key for key in named if key not in (*_SHAPE, *defaults, *optional)]:
        raise click.UsageError(f"--{foreign[0].replace('_', '-')} does not apply to {name}")
    numbers = defaults | {key: value for key, value in given.items() if isinstance(value, float)}
    stated = [f"{key.replace('_', ' ')} {value:g}" for key, value in numbers.items()]
    if path := given.get("positions"):
        if clash := [key for key in (*_SHAPE, "spacing") if key in given]:
            raise click.UsageError(f"--positions places every atom; drop --{clash[0]}")
        points = _read_positions(path)
        numbers = disorder.drawn(numbers, len(points), 0) if disorder else numbers
        return build(points, **numbers), points, ", ".join([f"{name} {path}", *stated])
    graph, shape = _lattice(given, numbers.pop("spacing", 1.0))
    parameters: dict[str, Any] = dict(numbers)
    if (rung := parameters.pop("rung_coupling", None)) is not None:
        if given.get("kind") not in ("ladder", "bilayer"):
            raise click.UsageError("--rung-coupling needs --kind ladder or --kind bilayer")
        is_rung = [first[-1] != second[-1] for first, second in graph.edges]
        parameters["coupling"] = np.where(is_rung, rung, numbers["coupling"])
    if disorder:
        parameters = disorder.drawn(parameters, len(graph), len(graph.edges))
    return build(graph, **parameters), graph, ", ".join([f"{name} {shape}", *stated])


def _lattice(given: dict[str, Any], spacing: float) -> tuple["nx.Graph", str]:
    text, kind = given.get("lattice", ""), given.get("kind", "square")
    if not re.fullmatch(r"[0-9]{1,12}([xX][0-9]{1,12})*", text):
        raise click.UsageError("--lattice must give the sides, such as 10 or 12x12")
    sides = [int(side) for side in text.lower().split("x")]
    periodic: bool | list[bool] = "periodic" in given
    words = ["periodic" if periodic else "open"]
    if "boundaries" in given:
        if periodic:
            raise click.UsageError("give either --periodic or --boundaries")
        words = [word.strip() for word in given["boundaries"].lower().split(",")]
        if len(words) != len(sides) or set(words) - {"periodic", "open"}:
            raise click.UsageError(
                f"--boundaries needs periodic or open for each side of {text}, joined by commas"
            )
        periodic = [word == "periodic" for word in words]
    graph = lattice(*sides, periodic=periodic, kind=kind, spacing=spacing)
    return graph, f"{text}{f' {kind}' * (kind != 'square')}, {' x '.join(words)}"


def _read_positions(path: Path) -> Float[np.ndarray, "atoms dimensions"]:
    """The only header allowed names the axes, so that a column of indices is not read as one."""
    rows: list[list[float]] = []
    with reading(path) as file:
        for number, line in enumerate(without_comments(read_text(file)).split("\n"), 1):
            cells = line.rstrip(TRAILING).lower().split(separator_of(line).strip() or None)
            if not cells or (not rows and [c.strip(' "') for c in cells] == [*"xyz"][: len(cells)]):
                continue
            try:
                rows.append([float(cell) for cell in cells])
            except ValueError:
                raise InvalidInput(
                    f"line {number}: expected coordinates such as 0.5 1.0, not {line!r:.40}"
                ) from None
            if len(cells) > 3 or len(cells) != len(rows[0]):
                raise InvalidInput(
                    f"line {number}: every atom needs the same number of coordinates, three at most"
                )
        if not rows:
            raise InvalidInput("it holds no atoms; give one row of coordinates for each")
    return np.array(rows)
