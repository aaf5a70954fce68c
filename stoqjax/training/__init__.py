"""Fitting machines to data and to distributions."""

from stoqjax.training import inference as inference
from stoqjax.training.fitting import fit
from stoqjax.training.negative.chains import Contrastive, Persistent, Tempering
from stoqjax.training.negative.external import External
from stoqjax.training.negative.strategy import Context, Exact, Phase, Strategy
from stoqjax.training.result import Fit

__all__ = [
    "Context",
    "Contrastive",
    "Exact",
    "External",
    "Fit",
    "Persistent",
    "Phase",
    "Strategy",
    "Tempering",
    "fit",
]
