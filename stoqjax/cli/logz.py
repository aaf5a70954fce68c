"""`stoqjax logz`: the exact partition function of a machine."""

import json
import math
from pathlib import Path
from typing import Any

import click
import jax

from stoqjax import exact
from stoqjax.cli.files import (
    FILE,
    MATCH,
    POSITIVE,
    VARTYPE,
    labels,
    read_clamp,
    read_machine,
)
from stoqjax.exact.plan import MAX_WORK
from stoqjax.machines import to_hbm
from stoqjax.machines.labels import with_labels


@click.command()
@click.argument("file", type=FILE)
@click.option("--evidence", type=FILE, help="A UAI evidence file of observed variables.")
@MATCH
@VARTYPE
@click.option("--marginals", is_flag=True, help="Also print P(variable = 1) for each variable.")
@click.option("--max-memory", type=POSITIVE, help="In bytes; default 7e9, or a sixth of a card.")
@click.option("--max-work", type=POSITIVE, default=MAX_WORK, help="In entries; default 1e12.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def logz(
    file: Path,
    evidence: Path | None,
    match: str | None,
    vartype: str | None,
    marginals: bool,
    as_json: bool,
    **limits: float | None,
) -> None:
    """Print the exact log Z of FILE.

    FILE is a saved machine, fit or ground state, or a UAI, Gset, DIMACS, MatrixMarket, .qubo
    or dimod file.
    """
    found = read_machine(file, vartype, match)
    options: dict[str, Any] = {"clamp": read_clamp(evidence, found, match), **limits}
    machine, names = with_labels(found, None), labels(found)
    with jax.enable_x64(True):
        log_z = float(exact.log_z(machine, **options))
        ones = exact.marginals(machine, **options).tolist() if marginals else []
    n_nodes = to_hbm(machine).n_nodes
    width, log10_z = exact.cost(machine, **options).width, log_z / math.log(10)
    if as_json:
        result = {"log_z": log_z, "log10_z": log10_z, "variables": n_nodes, "width": width}
        listed = {"marginals": ones} | ({"labels": names} if names else {})
        click.echo(json.dumps(result | (listed if marginals else {}), default=str))
        return
    lines = [f"log Z    {log_z:.12g}", f"log10 Z  {log10_z:.12g}"]
    lines.append(f"{n_nodes} variables, contracted at width {width}")
    lines += [f"P({names[at] if names else at} = 1)  {one:.9g}" for at, one in enumerate(ones)]
    click.echo("\n".join(lines))
