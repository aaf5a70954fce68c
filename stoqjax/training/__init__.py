"""Fitting machines to data and to distributions."""

from stoqjax.training import inference as inference
from stoqjax.training.fitting import fit
from stoqjax.training.negative import Contrastive, Exact, External, Persistent, Tempering
from stoqjax.training.result import Fit

__all__ = ["Contrastive", "Exact", "External", "Fit", "Persistent", "Tempering", "fit"]
