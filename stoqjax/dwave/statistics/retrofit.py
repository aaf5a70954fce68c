"""The Ising model that best explains some reads."""

import numpy as np
from scipy import optimize
from scipy.special import log_expit

from stoqjax.dwave.statistics.energies import distinct_rows, reweighed, spins_and_fields
from stoqjax.dwave.statistics.flips import residual_sums
from stoqjax.errors import NotConverged
from stoqjax.machines import Ising

# A prior this wide keeps the weights of spins that never flip finite, and moves no others.
_PRIOR_WIDTH = 10.0


def best_weights(ising: Ising, bits: np.ndarray) -> Ising:
    """Fields and couplings on the graph of `ising` with the highest pseudo-likelihood."""
    first, _, counts = distinct_rows(bits)
    states, shares, n_nodes = bits[first], counts / len(bits), ising.n_nodes
    ridge = 1 / (_PRIOR_WIDTH**2 * len(bits))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient, done = ridge * weights @ weights / 2, ridge * weights, 0
        model = reweighed(ising, weights[:n_nodes], weights[n_nodes:])
        for spins, fields in spins_and_fields(model, states):
            share, done = shares[done : done + spins.shape[1]], done + spins.shape[1]
            value -= (log_expit(-2 * spins * fields) @ share).sum()
            gradient += residual_sums(spins, (spins + np.tanh(fields)) * share, ising.edges)
        return value, gradient

    options = {"maxiter": 2000, "ftol": 1e-12, "gtol": 0.003 / np.sqrt(len(bits))}
    start = np.zeros(n_nodes + len(ising.edges))
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
    fitted = reweighed(ising, found.x[:n_nodes], found.x[n_nodes:])
    if found.status == 1:
        raise NotConverged("the fit did not settle; take more reads, or hotter ones", fitted)
    return fitted
