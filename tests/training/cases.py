"""One small problem that most tests share, so that they share compiled programs too."""

import jax
import numpy as np
from scipy.special import logsumexp

import stoqjax as sx
from tests.oracles import all_bits, log_output

KEY = jax.random.key(0)
STATES = all_bits(6)
NEW = sx.RBM.from_arrays(np.random.default_rng(0).normal(0, 0.01, (6, 4)), np.zeros(6), np.zeros(4))


def log_table(machine):
    logs = log_output(sx.to_hbm(machine))
    return logs - logsumexp(logs)


def divergence(table, machine):
    return table @ (np.log(table) - log_table(machine))


def random_rbm(seed, n_visible, n_hidden, scale):
    rng = np.random.default_rng(seed)
    weights = rng.normal(0, scale, (n_visible, n_hidden))
    return sx.RBM.from_arrays(weights, -weights.sum(axis=1) / 2, 0.3 - weights.sum(axis=0) / 2)


TRUTH = random_rbm(1, 6, 4, 3.5)
TABLE = np.exp(log_table(TRUTH))
ROWS = STATES[np.random.default_rng(2).choice(64, 4000, p=TABLE)]


def assert_same_fit(first, second):
    trees = ((fit.model, fit.history, fit.trials) for fit in (first, second))
    jax.tree.map(np.testing.assert_array_equal, *trees)
    assert first.settings == second.settings
