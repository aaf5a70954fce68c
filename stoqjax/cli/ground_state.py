"""`stoqjax ground-state`: the energy and other observables of a model or a file of Pauli terms."""

import json
from typing import Any

import click
import jax

from stoqjax.cli.models import OPTIONS, take_settings
from stoqjax.cli.observables import parse_tolerances
from stoqjax.cli.problems import measure_options, state_problem
from stoqjax.ground import Measurement, measure
from stoqjax.quantum.observables import ENERGY
from stoqjax.quantum.sectors import with_ones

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
@measure_options
def ground_state(model: str, seed: int, as_json: bool, **options: Any) -> None:
    """Print the energy of MODEL and other observables, with their error bars.

    MODEL is tfim, xxz, rydberg, a saved Hamiltonian, or a file of Pauli terms like -1.5 [X0 Z1].
    """
    settings = take_settings(options)
    bit_order, observed = options.pop("bit_order"), options.pop("observe")
    operator, observables, title = state_problem(model, settings, observed, bit_order)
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
