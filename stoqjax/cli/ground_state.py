"""`stoqjax ground-state`: the energy and other observables of a model or a file of Pauli terms."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax

from stoqjax import io
from stoqjax.cli.files import BIT_ORDER, SEED
from stoqjax.cli.observables import parse_observables, parse_tolerances
from stoqjax.errors import InvalidInput
from stoqjax.ground import Measurement, measure, methods
from stoqjax.ground.measurement import MAX_UPDATES
from stoqjax.io.text import BitOrder
from stoqjax.quantum import Hamiltonian, Sector, lattice, tfim, xxz
from stoqjax.quantum.observables import DEFAULT_RTOL, ENERGY
from stoqjax.quantum.sectors import with_ones

MODELS: dict[str, tuple[Callable[..., Hamiltonian], dict[str, float]]] = {
    "tfim": (tfim, {"field": 1.0, "coupling": 1.0}),
    "xxz": (xxz, {"coupling": 1.0, "anisotropy": 1.0}),
}
METHOD_NAMES = list(dict.fromkeys(method.name for method in methods.METHODS))
METHODS = {
    "exact": "exact diagonalisation",
    "chains": "world-line sampler",
    "contraction": "tensor contraction",
    "mps": "matrix product states",
}


@click.command("ground-state")
@click.argument("model")
@click.option("--lattice", "sides", metavar="SIDES", help="Such as 10 (a chain), 12x12 or 4x4x4.")
@click.option("--periodic", is_flag=True, help="Join opposite sides; the default is open.")
@click.option("--field", type=float, help="Transverse field of tfim; default 1.")
@click.option("--coupling", type=float, help="Coupling of tfim or xxz; default 1.")
@click.option("--anisotropy", type=float, help="Weight of ZZ in xxz; default 1.")
@click.option("--beta", type=float, help="Inverse temperature; default: the ground state.")
@click.option("--ones", type=int, help="Fix a conserved number of ones.")
@click.option(
    "--observe",
    multiple=True,
    metavar="[NAME=]WHAT",
    help="m, m2, m4, staggered-m2 and so on, Pauli terms such as 'Z0 Z5', or a file of them. "
    "May be repeated.",
)
@click.option(
    "--rtol",
    multiple=True,
    metavar="[NAME=]NUMBER",
    help=f"Relative error of the energy, by default {DEFAULT_RTOL:g}, or of an observable.",
)
@click.option(
    "--atol", multiple=True, metavar="[NAME=]NUMBER", help="An absolute error that is also enough."
)
@BIT_ORDER
@SEED
@click.option("--method", type=click.Choice(METHOD_NAMES), help="Default: the cheapest.")
@click.option("--max-updates", type=float, default=MAX_UPDATES, help="Work limit; default 1e11.")
@click.option("--checkpoint", type=click.Path(dir_okay=False), help="Save here, and resume.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def ground_state(
    model: str, sides: str | None, periodic: bool, seed: int, as_json: bool, **options: Any
) -> None:
    """Print the energy of MODEL and other observables, with their error bars.

    MODEL is tfim, xxz, a saved Hamiltonian, or a file of Pauli terms such as -1.5 [X0 Z1].
    """
    given = {name: options.pop(name) for name in ("field", "coupling", "anisotropy")}
    parameters = {name: value for name, value in given.items() if value is not None}
    bit_order, observed = options.pop("bit_order"), options.pop("observe")
    if bit_order and model.lower() in MODELS and not observed:
        raise click.UsageError("--bit-order applies only to a file of Pauli terms")
    operator, title = _hamiltonian(model, sides, periodic, parameters, bit_order)
    hamiltonian, options["ones"] = with_ones(operator, options["ones"])
    observables = parse_observables(observed, hamiltonian, bit_order)
    options |= {name: parse_tolerances(options[name], f"--{name}") for name in ("rtol", "atol")}
    result = measure(jax.random.key(seed), hamiltonian, observables, **options)
    state = {name: options[name] for name in ("beta", "ones") if options[name] is not None}
    if as_json:
        entries = {name: _entry(result, name) for name in (ENERGY, *observables)}
        entries[ENERGY] |= {"method": result.method, "sites": hamiltonian.n_sites, **state}
        click.echo(json.dumps(entries))
    else:
        title = ", ".join([title, *(f"{name} {value:g}" for name, value in state.items())])
        click.echo(_report(title, hamiltonian.n_sites, list(observables), result))


def _entry(result: Measurement, name: str) -> dict[str, Any]:
    chosen = result.choices[name]._asdict() if name in result.choices else {}
    return {"value": result[name].value, "error": result[name].error} | chosen


def _hamiltonian(
    model: str, sides: str | None, periodic: bool, parameters: dict[str, float], bit_order: BitOrder
) -> tuple[Hamiltonian | Sector, str]:
    if model.lower() not in MODELS:
        if not Path(model).is_file():
            raise click.UsageError(f"{model!r} is neither a file nor one of {', '.join(MODELS)}")
        if sides or periodic or parameters:
            raise click.UsageError("a file fixes the whole model; drop the lattice and couplings")
        if not isinstance(found := io.read_model(model, bit_order=bit_order), Hamiltonian | Sector):
            raise InvalidInput(
                f"expected a Hamiltonian, but {model} holds a {type(found).__name__}"
            )
        return found, model
    build, defaults = MODELS[model.lower()]
    if foreign := parameters.keys() - defaults.keys():
        raise click.UsageError(f"--{foreign.pop()} does not apply to {model}")
    if not sides or not re.fullmatch(r"[0-9]{1,12}([xX][0-9]{1,12})*", sides):
        raise click.UsageError("--lattice must give the sides, such as 10 or 12x12")
    graph = lattice(*map(int, sides.lower().split("x")), periodic=periodic)
    settings = defaults | parameters
    words = [f"{model.lower()} {sides}", "periodic" if periodic else "open"]
    words += [f"{name} {value:g}" for name, value in settings.items()]
    return build(graph, **settings), ", ".join(words)


def _report(title: str, n_sites: int, names: list[str], result: Measurement) -> str:
    method = METHODS.get(result.method, result.method) if result.guide is None else "guided walkers"
    rows = [
        ("model", title),
        ("energy", result[ENERGY]),
        ("per site", jax.tree.map(lambda part: part / n_sites, result[ENERGY])),
        *((name, result[name]) for name in names),
        ("method", f"{method}, {n_sites} sites"),
    ]
    if result.moves:
        rows.append(
            ("moves", ", ".join(result.moves) + f" on {result.device}" * bool(result.device))
        )
    if chosen := result.choices.get(ENERGY):
        step = f"time step {chosen.step:.3g}" if chosen.step else "continuous time"
        work = f"R-hat {chosen.r_hat:.2f}, {result.updates:.1e} node updates"
        rows.append(("chosen", f"{step}, imaginary time {chosen.time:.3g}, {work}"))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:{width}}  {text}" for label, text in rows)
