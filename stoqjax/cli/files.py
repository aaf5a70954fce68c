"""What the commands share in handling their arguments."""

from pathlib import Path
from typing import Any

import click

from stoqjax import io
from stoqjax.errors import InvalidInput
from stoqjax.variational import FittedState

FILE = click.Path(dir_okay=False, path_type=Path)
POSITIVE = click.FloatRange(min=0, min_open=True)
SEED = click.option(
    "--seed",
    type=click.IntRange(0, 2**31 - 1),
    default=0,
    show_default=True,
    help="The same seed gives the same result.",
)


def read_source(path: Path) -> Any:
    """What `io.read_model` finds. A saved fit stands for the machine of its distribution."""
    found = io.read_model(path)
    if isinstance(found, FittedState):
        return found.distribution
    return getattr(found, "model", found)


def read_machine(path: Path) -> Any:
    """The machine in any model file. A saved ground state stands for its distribution."""
    found = read_source(path)
    machine = getattr(found, "distribution", found)
    if not hasattr(machine, "to_hbm"):
        raise InvalidInput(
            f"expected a machine, but {path} holds a {type(found).__name__}; "
            "`stoqjax convert` makes one from a Hamiltonian"
        )
    return machine


def check_output(out: Path, source: Path) -> None:
    """Refuse before the work what would fail, or destroy the input, after it."""
    if not out.resolve().parent.is_dir():
        raise click.UsageError(f"the folder of {out} does not exist")
    if out.exists() and out.samefile(source):
        raise click.UsageError(f"writing to {out} would overwrite the input")
