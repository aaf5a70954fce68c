"""Markov kernels, and the host driver that runs them."""

from stoqjax.sampling.kernels import Plan, plan_kernel
from stoqjax.sampling.raw import run_chains

__all__ = ["Plan", "plan_kernel", "run_chains"]
