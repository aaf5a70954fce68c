"""The Ising model that best explains some reads."""

import numpy as np
from scipy import optimize
from scipy.special import expit, log_expit

from stoqjax.dwave.statistics.energies import distinct_rows, reweighed, spins_and_fields
from stoqjax.errors import NotConverged
from stoqjax.machines import Ising

# A prior this wide keeps the weights of spins that never flip finite, and moves no others.
_PRIOR_WIDTH = 10.0


def best_weights(ising: Ising, bits: np.ndarray) -> Ising:
    """Fields and couplings on the graph of `ising` with the highest pseudo-likelihood."""
    first, _, counts = distinct_rows(bits)
    states, shares, n_nodes = bits[first], counts / len(bits), ising.n_nodes
    a, b = ising.edges.T
    is_dense, ridge = n_nodes**2 <= 64 * len(a), 1 / (_PRIOR_WIDTH**2 * len(bits))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient, done = ridge * weights @ weights / 2, ridge * weights, 0
        model = reweighed(ising, weights[:n_nodes], weights[n_nodes:])
        for spins, fields in spins_and_fields(model, states):
            share, done = shares[done : done + spins.shape[1]], done + spins.shape[1]
            costs = -2 * spins * fields
            value -= (log_expit(costs) @ share).sum()
            pulls = 2 * spins * expit(-costs) * share
            gradient[:n_nodes] += pulls.sum(axis=1)
            if is_dense:
                products = pulls @ spins.T
                gradient[n_nodes:] += products[a, b] + products[b, a]
            else:
                gradient[n_nodes:] += (pulls[a] * spins[b] + pulls[b] * spins[a]).sum(axis=1)
        return value, gradient

    options = {"maxiter": 2000, "ftol": 1e-12, "gtol": 0.003 / np.sqrt(len(bits))}
    start = np.zeros(n_nodes + len(a))
    found = optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
    fitted = reweighed(ising, found.x[:n_nodes], found.x[n_nodes:])
    if found.status == 1:
        raise NotConverged("the fit did not settle; take more reads, or hotter ones", fitted)
    return fitted
