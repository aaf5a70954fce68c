"""`stoqjax fit`: train a machine on a file of samples."""

from pathlib import Path
from typing import Any

import click
import jax
import numpy as np

from stoqjax import io, storage, training
from stoqjax.cli.files import FILE, MATCH, SEED, VARTYPE, check_output, matching, read_machine
from stoqjax.machines import DBM, RBM
from stoqjax.machines.labelled_rows import LabelledRows
from stoqjax.machines.labels import in_node_order, labels_of, named_after
from stoqjax.training.recipe import STRATEGIES

_COUNT = click.IntRange(1)
_MOST_DEFAULT_HIDDEN = 500
_LAYOUT = ("header", "columns", "counts", "name", "packed", "bit_order", "orient")


def _columns(_: click.Context, __: click.Parameter, text: str | None) -> list[int | str] | None:
    def position(word: str) -> int | str:
        return int(word) if word.removeprefix("-").isdecimal() else word

    return None if text is None else [position(word.strip()) for word in text.split(",")]


@click.command()
@click.argument("data", type=FILE)
@click.option("-o", "--out", type=FILE, help="Default: NAME.fit.stoq in the current folder.")
@click.option("--hidden", type=_COUNT, multiple=True, help="A layer's size. Repeat it for a DBM.")
@click.option("--start", type=FILE, help="A machine to train, in place of a new one.")
@MATCH
@VARTYPE
@click.option("--validation", type=FILE, help="Rows to validate on. Default: some of DATA.")
@click.option("--steps", type=_COUNT, help="Default: from the size of DATA.")
@click.option("--batch-size", type=_COUNT, help="Default: 100.")
@click.option("--decay", type=click.FloatRange(0), help="Weight decay. Default: by validation.")
@click.option("--negative", type=click.Choice(list(STRATEGIES)), help="Default: by its cost.")
@SEED
@click.option("--checkpoint", type=FILE, help="Default: OUT.checkpoint, deleted on success.")
@click.option(
    "--save-seconds",
    type=click.FloatRange(0),
    default=10.0,
    help="Between checkpoints; default 10.",
)
@click.option("--header/--no-header", default=None, help="Whether a table's first row is names.")
@click.option("--columns", callback=_columns, help="A table's columns of bits, with commas.")
@click.option("--counts", callback=_columns, help="A table's column of counts.")
@click.option("--name", help="The array to take from a .npz file.")
@click.option("--packed", is_flag=True, help="Undo numpy.packbits.")
@click.option("--bit-order", type=click.Choice(["plain", "qiskit"]), help="Bit 0 first, or last.")
@click.option("--orient", type=click.Choice(["columns", "index"]), help="Of pandas' JSON.")
def fit(
    data: Path,
    out: Path | None,
    hidden: tuple[int, ...],
    start: Path | None,
    match: str | None,
    vartype: str | None,
    validation: Path | None,
    seed: int,
    checkpoint: Path | None,
    **options: Any,
) -> None:
    """Train a machine on the bits in DATA.

    By default the machine is an RBM with as many hidden nodes as visible ones, up to 500.
    Repeating an interrupted command resumes it.
    """
    if start and hidden:
        raise click.UsageError("--start gives the layers, so leave --hidden out")
    out = out or Path(f"{data.stem}.fit.stoq")
    journal = checkpoint or out.with_name(f"{out.name}.checkpoint")
    if journal.resolve() == out.resolve():
        raise click.UsageError("--checkpoint and --out must be different files")
    if vartype and not start:
        raise click.UsageError("--vartype applies only to the model of --start")
    for path in (out, journal):
        check_output(path, data, start, validation)
    layout = {name: options.pop(name) for name in _LAYOUT}
    if layout["counts"]:
        if len(layout["counts"]) > 1:
            raise click.UsageError("--counts names one column")
        layout["counts"] = layout["counts"][0]
    rows = _read(data, match, layout)
    held = _read(validation, match, layout) if validation else None

    first_key, key = jax.random.split(jax.random.key(seed))
    sizes = rows.shape[1], *(hidden or [min(rows.shape[1], _MOST_DEFAULT_HIDDEN)])
    if start:
        machine = read_machine(start, vartype, match)
    else:
        machine = RBM.init(first_key, *sizes) if len(sizes) == 2 else DBM.init(first_key, sizes)
    machine = named_after(machine, rows)
    with matching():
        held = in_node_order(machine, held, str(validation))
        rows = in_node_order(machine, rows, str(data))
    resumes = journal.exists()
    result = training.fit(key, machine, rows, validation=held, checkpoint=journal, **options)
    storage.save(out, result)
    if not checkpoint:
        journal.unlink()
    if resumes:
        click.echo(f"resumed from {journal}", err=True)
    click.echo(f"{result}\nsaved to {out}")


def _read(path: Path, match: str | None, layout: dict[str, Any]) -> np.ndarray:
    rows = io.read_samples(path, **layout)
    if match != "label":
        return np.asarray(rows) if match else rows
    if (labels := labels_of(rows)) is None:
        raise click.UsageError(f"--match label needs labels, and {path} has none")
    return LabelledRows(rows, tuple(labels))
