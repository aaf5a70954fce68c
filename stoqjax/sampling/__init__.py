"""Markov kernels, and the front doors that run them: samples, tempering and log Z."""

from stoqjax.runtime.hardware import Hardware
from stoqjax.runtime.random import Stream
from stoqjax.sampling.bravyi_terhal import walk, walk_matrix
from stoqjax.sampling.chains import run_chains
from stoqjax.sampling.conformance import check_kernel
from stoqjax.sampling.independent import sample
from stoqjax.sampling.kernels.choosing import compose
from stoqjax.sampling.kernels.planning import Plan, plan_kernel
from stoqjax.sampling.kernels.protocol import Kernel
from stoqjax.sampling.log_z import anneal_log_z, estimate_log_z, log_likelihood
from stoqjax.sampling.minima.minimum import Minimum, minimize
from stoqjax.sampling.parallel_tempering import temper
from stoqjax.sampling.samples import Samples

__all__ = [
    "Hardware",
    "Kernel",
    "Minimum",
    "Plan",
    "Samples",
    "Stream",
    "anneal_log_z",
    "check_kernel",
    "compose",
    "estimate_log_z",
    "log_likelihood",
    "minimize",
    "plan_kernel",
    "run_chains",
    "sample",
    "temper",
    "walk",
    "walk_matrix",
]
