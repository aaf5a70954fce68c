"""Using a trained machine: features, missing bits, scores and flax modules."""

import importlib
from typing import Any

from stoqjax.inference.filling import fill_in
from stoqjax.inference.hidden import features, lower_bound
from stoqjax.inference.mean_field import mean_field
from stoqjax.inference.scores import free_energy, pseudo_likelihood

__all__ = [
    "LinenRBM",
    "SpinRBM",
    "features",
    "fill_in",
    "free_energy",
    "lower_bound",
    "mean_field",
    "pseudo_likelihood",
]


def __getattr__(name: str) -> Any:
    # These load flax.linen and flax.nnx, so they wait until they are used.
    if name in ("LinenRBM", "NnxRBM", "SpinRBM"):
        module = "nnx_module" if name == "NnxRBM" else "modules"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
