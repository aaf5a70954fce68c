"""`stoqjax ground-state`: the ground-state energy of a model or of a file of Pauli terms."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import jax

from stoqjax import io
from stoqjax.cli.files import BIT_ORDER, SEED
from stoqjax.errors import InvalidInput
from stoqjax.ground import Measurement, measure
from stoqjax.ground.measurement import MAX_UPDATES
from stoqjax.io.text import BitOrder
from stoqjax.quantum import Hamiltonian, lattice, tfim, xxz
from stoqjax.quantum.observables import DEFAULT_RTOL

MODELS: dict[str, tuple[Callable[..., Hamiltonian], dict[str, float]]] = {
    "tfim": (tfim, {"field": 1.0, "coupling": 1.0}),
    "xxz": (xxz, {"coupling": 1.0, "anisotropy": 1.0}),
}
METHODS = {
    "exact": "exact diagonalisation",
    "chains": "world-line sampler",
    "contraction": "exact samples by tensor contraction",
}


@click.command("ground-state")
@click.argument("model")
@click.option("--lattice", "sides", metavar="SIDES", help="Such as 10 (a chain), 12x12 or 4x4x4.")
@click.option("--periodic", is_flag=True, help="Join opposite sides; the default is open.")
@click.option("--field", type=float, help="Transverse field of tfim; default 1.")
@click.option("--coupling", type=float, help="Coupling of tfim or xxz; default 1.")
@click.option("--anisotropy", type=float, help="Weight of ZZ in xxz; default 1.")
@click.option("--rtol", type=float, default=DEFAULT_RTOL, show_default=True, help="Relative error.")
@click.option("--atol", type=float, help="An absolute error that is also enough.")
@BIT_ORDER
@SEED
@click.option("--method", type=click.Choice(["exact", "chains"]), help="Default: the cheaper.")
@click.option("--max-updates", type=float, default=MAX_UPDATES, help="Work limit; default 1e11.")
@click.option("--checkpoint", type=click.Path(dir_okay=False), help="Save here, and resume.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def ground_state(
    model: str, sides: str | None, periodic: bool, seed: int, as_json: bool, **options: Any
) -> None:
    """Print the ground-state energy of MODEL, with its error bar.

    MODEL is tfim, xxz, a saved Hamiltonian, or a file of Pauli terms such as -1.5 [X0 Z1].
    """
    given = {name: options.pop(name) for name in ("field", "coupling", "anisotropy")}
    parameters = {name: value for name, value in given.items() if value is not None}
    hamiltonian, title = _hamiltonian(model, sides, periodic, parameters, options.pop("bit_order"))
    result = measure(jax.random.key(seed), hamiltonian, **options)
    if as_json:
        energy = {"value": result["energy"].value, "error": result["energy"].error}
        energy |= {"method": result.method, "sites": hamiltonian.n_sites}
        energy |= result.choices["energy"]._asdict() if result.choices else {}
        click.echo(json.dumps({"energy": energy}))
    else:
        click.echo(_report(title, hamiltonian.n_sites, result))


def _hamiltonian(
    model: str, sides: str | None, periodic: bool, parameters: dict[str, float], bit_order: BitOrder
) -> tuple[Hamiltonian, str]:
    if model.lower() not in MODELS:
        if not Path(model).is_file():
            raise click.UsageError(f"{model!r} is neither a file nor one of {', '.join(MODELS)}")
        if sides or periodic or parameters:
            raise click.UsageError("a file fixes the whole model; drop the lattice and couplings")
        if not isinstance(found := io.read_model(model, bit_order=bit_order), Hamiltonian):
            raise InvalidInput(
                f"expected a Hamiltonian, but {model} holds a {type(found).__name__}"
            )
        return found, model
    build, defaults = MODELS[model.lower()]
    if foreign := parameters.keys() - defaults.keys():
        raise click.UsageError(f"--{foreign.pop()} does not apply to {model}")
    if bit_order:
        raise click.UsageError("--bit-order applies only to a file of Pauli terms")
    if not sides or not re.fullmatch(r"[0-9]{1,12}([xX][0-9]{1,12})*", sides):
        raise click.UsageError("--lattice must give the sides, such as 10 or 12x12")
    graph = lattice(*map(int, sides.lower().split("x")), periodic=periodic)
    settings = defaults | parameters
    words = [f"{model.lower()} {sides}", "periodic" if periodic else "open"]
    words += [f"{name} {value:g}" for name, value in settings.items()]
    return build(graph, **settings), ", ".join(words)


def _report(title: str, n_sites: int, result: Measurement) -> str:
    method = METHODS[result.method] if result.guide is None else "guided walkers"
    lines = [
        f"model     {title}",
        f"energy    {result['energy']}",
        f"per site  {jax.tree.map(lambda part: part / n_sites, result['energy'])}",
        f"method    {method}, {n_sites} sites",
    ]
    if chosen := result.choices.get("energy"):
        step = f"time step {chosen.step:.3g}" if chosen.step else "continuous time"
        lines.append(
            f"chosen    {step}, imaginary time {chosen.time:.3g}, "
            f"R-hat {chosen.r_hat:.2f}, {result.updates:.1e} node updates"
        )
    return "\n".join(lines)
