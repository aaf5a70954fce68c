"""Random machines, and the visible weights of layered ones worked out without stoqjax."""

import numpy as np
from scipy.special import logsumexp

import stoqjax as sx
from tests.oracles import all_bits


def random_machine(rng, n_visible, n_hidden, arities, scale=1.5, zeros=0.0):
    """One random state is never forbidden."""
    witness, factors = rng.integers(0, 2, n_visible + n_hidden), []
    for arity in arities:
        nodes = rng.choice(n_visible + n_hidden, arity, replace=False)
        table = np.where(rng.random(2**arity) < zeros, np.inf, rng.normal(0, scale, 2**arity))
        table = table.reshape((2,) * arity)
        table[tuple(witness[nodes])] = rng.normal(0, scale)
        factors.append((nodes, table))
    return sx.HBM.from_factors(n_visible, n_hidden, factors, offset=rng.normal())


def layered_log_output(machine):
    """log f(x) of an RBM or a DBM of three layers, with the middle layer summed in closed form."""
    if isinstance(machine, sx.RBM):
        biases = machine.visible_bias, machine.hidden_bias, np.zeros(0)
        machine = sx.DBM((machine.weights, np.zeros((machine.n_hidden, 0))), biases, machine.offset)
    lower, upper = (w.toarray() if hasattr(w, "toarray") else w for w in machine.weights)
    a, b, c = machine.biases
    x, deep = all_bits(len(a)), all_bits(len(c))
    fields = (x @ lower)[:, None] + (deep @ upper.T)[None] + b
    total = np.logaddexp(0, fields).sum(axis=2) + (x @ a)[:, None] + deep @ c
    return logsumexp(total, axis=1) - machine.offset


def total_variation(first, second):
    """Between two vectors of unnormalised logarithms."""
    return np.abs(np.exp(first - logsumexp(first)) - np.exp(second - logsumexp(second))).sum() / 2


def degrees(machine):
    """How many hyperedges of two or more nodes hold each node."""
    wide = [nodes.ravel() for nodes in sx.to_hbm(machine).topology.factors if nodes.shape[1] > 1]
    return np.bincount(np.concatenate(wide), minlength=machine.n_nodes)
