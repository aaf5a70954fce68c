"""What the commands share in handling their file arguments."""

import zipfile
from pathlib import Path

import click

FILE = click.Path(dir_okay=False, path_type=Path)
POSITIVE = click.FloatRange(min=0, min_open=True)


def is_archive(path: Path) -> bool:
    return path.suffix == ".stoq" or zipfile.is_zipfile(path)


def check_output(out: Path, source: Path) -> None:
    """Refuse before the work what would fail, or destroy the input, after it."""
    if not out.resolve().parent.is_dir():
        raise click.UsageError(f"the folder of {out} does not exist")
    if out.exists() and out.samefile(source):
        raise click.UsageError(f"writing to {out} would overwrite the input")
