"""Which release of stoqjax is running."""

import tomllib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path


@cache
def version() -> str:
    """A checkout states its own, which need not be the one that is installed."""
    with suppress(OSError, ValueError, KeyError):
        project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
        if project["project"]["name"] == "stoqjax":
            return project["project"]["version"]
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("stoqjax")
    return "unknown"
