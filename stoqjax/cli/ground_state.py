"""`stoqjax ground-state`: the energy and other observables of a model or a file of Pauli terms."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import jax

from stoqjax.cli.bit_order import read_problem
from stoqjax.cli.files import BIT_ORDER, SEED
from stoqjax.cli.models import MODELS, OPTIONS, build_model, take_settings
from stoqjax.cli.observables import parse_observables, parse_tolerances
from stoqjax.ground import Measurement, measure, methods
from stoqjax.ground.measurement import MAX_UPDATES
from stoqjax.io.text import BitOrder
from stoqjax.quantum import Hamiltonian, Sector, tfim
from stoqjax.quantum.observables import DEFAULT_RTOL, ENERGY, Observable
from stoqjax.quantum.sectors import with_ones

METHOD_NAMES = list(dict.fromkeys(method.name for method in methods.METHODS))
METHODS = {
    "exact": "exact diagonalisation",
    "chains": "world-line sampler",
    "contraction": "tensor contraction",
    "mps": "matrix product states",
}


@click.command("ground-state", params=list(OPTIONS))
@click.argument("model")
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
def ground_state(model: str, seed: int, as_json: bool, **options: Any) -> None:
    """Print the energy of MODEL and other observables, with their error bars.

    MODEL is tfim, xxz, rydberg, a saved Hamiltonian, or a file of Pauli terms like -1.5 [X0 Z1].
    """
    settings = take_settings(options)
    bit_order, observed = options.pop("bit_order"), options.pop("observe")
    operator, observables, title = _problem(model, settings, observed, bit_order)
    hamiltonian, options["ones"] = with_ones(operator, options["ones"])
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


def _problem(
    model: str, settings: dict[str, Any], observed: Sequence[str], bit_order: BitOrder
) -> tuple[Hamiltonian | Sector, dict[str, Observable], str]:
    if model.lower() not in MODELS:
        if not Path(model).is_file():
            raise click.UsageError(f"{model!r} is neither a file nor one of {', '.join(MODELS)}")
        if settings:
            raise click.UsageError("a file fixes the whole model; drop the lattice and couplings")
        return *read_problem(model, observed, bit_order), model
    if bit_order and not observed:
        raise click.UsageError("--bit-order applies only to a file of Pauli terms")
    hamiltonian, graph, title = build_model(model.lower(), settings)
    # Atoms interact beyond their neighbours, so a staggered order follows the lattice's bonds.
    bonds = tfim(graph, 0.0) if graph and observed else hamiltonian
    return hamiltonian, parse_observables(observed, bonds, bit_order), title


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
        work = f"R-hat {chosen.r_hat:.2f}, {result.updates:.1e} node updates"
        rows.append(("chosen", f"imaginary time {chosen.time:.3g}, {work}"))
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{label:{width}}  {text}" for label, text in rows)
