"""`stoqjax fit`: train a machine on a file of samples."""

from pathlib import Path
from typing import Any

import click
import jax

from stoqjax import io, storage, training
from stoqjax.cli.files import FILE, SEED, check_output, read_machine
from stoqjax.machines import DBM, RBM
from stoqjax.training.recipe import STRATEGIES

_COUNT = click.IntRange(1)
_MOST_DEFAULT_HIDDEN = 500


def _columns(_: click.Context, __: click.Parameter, text: str | None) -> Any:
    def position(word: str) -> int | str:
        return int(word) if word.removeprefix("-").isdecimal() else word

    return None if text is None else [position(word.strip()) for word in text.split(",")]


@click.command()
@click.argument("data", type=FILE)
@click.option("-o", "--out", type=FILE, help="Default: NAME.fit.stoq in the current folder.")
@click.option("--hidden", type=_COUNT, multiple=True, help="A layer's size. Repeat it for a DBM.")
@click.option("--start", type=FILE, help="A machine to train, in place of a new one.")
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
def fit(
    data: Path,
    out: Path | None,
    hidden: tuple[int, ...],
    start: Path | None,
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
    for source in filter(None, (data, start, validation)):
        check_output(out, source)
        check_output(journal, source)
    layout = {name: options.pop(name) for name in ("header", "columns", "counts", "name", "packed")}
    if layout["counts"]:
        if len(layout["counts"]) > 1:
            raise click.UsageError("--counts names one column")
        layout["counts"] = layout["counts"][0]
    rows = io.read_samples(data, **layout)
    held = io.read_samples(validation, **layout) if validation else None

    first_key, key = jax.random.split(jax.random.key(seed))
    sizes = rows.shape[1], *(hidden or [min(rows.shape[1], _MOST_DEFAULT_HIDDEN)])
    if start:
        machine = read_machine(start)
    else:
        machine = RBM.init(first_key, *sizes) if len(sizes) == 2 else DBM.init(first_key, sizes)
    resumes = journal.exists()
    result = training.fit(key, machine, rows, validation=held, checkpoint=journal, **options)
    storage.save(out, result)
    if not checkpoint:
        journal.unlink()
    if resumes:
        click.echo(f"resumed from {journal}", err=True)
    click.echo(f"{result}\nsaved to {out}")
