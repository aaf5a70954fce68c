"""Exact answers for any machine, by tensor contraction."""

from stoqjax.exact.distances import fidelity, kl_divergence, total_variation
from stoqjax.exact.plan import Cost
from stoqjax.exact.queries import (
    cost,
    factor_marginals,
    log_prob,
    log_weight,
    log_z,
    marginals,
    most_likely,
    probabilities,
    sample,
)

__all__ = [
    "Cost",
    "cost",
    "factor_marginals",
    "fidelity",
    "kl_divergence",
    "log_prob",
    "log_weight",
    "log_z",
    "marginals",
    "most_likely",
    "probabilities",
    "sample",
    "total_variation",
]
