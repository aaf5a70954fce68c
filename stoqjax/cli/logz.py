"""`stoqjax logz`: the exact partition function of a machine."""

import json
import math
from pathlib import Path
from typing import Any

import click
import jax

from stoqjax import exact, io
from stoqjax.cli.files import FILE, POSITIVE, read_machine
from stoqjax.exact.plan import MAX_MEMORY, MAX_WORK
from stoqjax.machines import to_hbm


@click.command()
@click.argument("file", type=FILE)
@click.option("--evidence", type=FILE, help="A UAI evidence file of observed variables.")
@click.option("--marginals", is_flag=True, help="Also print P(variable = 1) for each variable.")
@click.option("--max-memory", type=POSITIVE, default=MAX_MEMORY, help="In bytes; default 7e9.")
@click.option("--max-work", type=POSITIVE, default=MAX_WORK, help="In entries; default 1e12.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def logz(file: Path, evidence: Path | None, marginals: bool, as_json: bool, **limits: Any) -> None:
    """Print the exact log Z of FILE.

    FILE is a saved machine, fit or ground state, or a UAI, Gset or dimod file.
    """
    machine = read_machine(file)
    options: dict[str, Any] = limits | {
        "clamp": io.read_uai_evidence(evidence) if evidence else None
    }
    with jax.enable_x64(True):
        log_z = float(exact.log_z(machine, **options))
        ones = exact.marginals(machine, **options).tolist() if marginals else []
    n_nodes = to_hbm(machine).n_nodes
    width, log10_z = exact.cost(machine, **options).width, log_z / math.log(10)
    if as_json:
        result = {"log_z": log_z, "log10_z": log10_z, "variables": n_nodes, "width": width}
        click.echo(json.dumps(result | ({"marginals": ones} if marginals else {})))
        return
    lines = [f"log Z    {log_z:.12g}", f"log10 Z  {log10_z:.12g}"]
    lines.append(f"{n_nodes} variables, contracted at width {width}")
    lines += [f"P({node} = 1)  {probability:.9g}" for node, probability in enumerate(ones)]
    click.echo("\n".join(lines))
