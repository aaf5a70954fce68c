"""Markov kernels, and the host driver that runs them."""

from stoqjax.sampling.bravyi_terhal import walk, walk_matrix
from stoqjax.sampling.chains import run_chains
from stoqjax.sampling.independent import sample
from stoqjax.sampling.kernels.planning import Plan, plan_kernel
from stoqjax.sampling.log_z import anneal_log_z, estimate_log_z, log_likelihood
from stoqjax.sampling.parallel_tempering import temper
from stoqjax.sampling.samples import Samples

__all__ = [
    "Plan",
    "Samples",
    "anneal_log_z",
    "estimate_log_z",
    "log_likelihood",
    "plan_kernel",
    "run_chains",
    "sample",
    "temper",
    "walk",
    "walk_matrix",
]
