"""The machines of the D-Wave suite, and an oracle that shares no code with stoqjax."""

import itertools
import os
from pathlib import Path

import jax
import numpy as np
from scipy.special import expit

import stoqjax as sx


def reference_data(name: str) -> Path:
    if not (folder := os.environ.get("STOQJAX_REFERENCE_DATA")):
        raise FileNotFoundError("set STOQJAX_REFERENCE_DATA to the folder that holds dwave/")
    return Path(folder, "dwave", name)


def random_rbm(n_visible: int, n_hidden: int, size: float, seed: int = 0) -> sx.RBM:
    rng = np.random.default_rng(seed)
    weights = size * rng.normal(size=(n_visible, n_hidden))
    a, b = (0.3 * rng.normal(size=weights.shape[1 - i]) - weights.sum(axis=i) / 2 for i in (1, 0))
    return sx.RBM.from_arrays(weights, a, b)


def trained_rbm() -> sx.RBM:
    """12x12, fitted to 3x4 bars and stripes with 5% of the pixels flipped."""
    rng = np.random.default_rng(0)
    bars = np.repeat(rng.integers(0, 2, (2000, 3, 1)), 4, axis=2)
    stripes = np.repeat(rng.integers(0, 2, (2000, 1, 4)), 3, axis=1)
    data = np.concatenate([bars, stripes]).reshape(-1, 12) ^ (rng.random((4000, 12)) < 0.05)
    return sx.fit(jax.random.key(0), sx.RBM.init(jax.random.key(1), 12, 12), data).model


def errors(rbm: sx.RBM, bits: np.ndarray) -> dict[str, float]:
    """Against enumeration: the visible distribution, and the moments of all spins and all pairs."""
    weights, a, b = (np.asarray(x, float) for x in (rbm.weights, rbm.visible_bias, rbm.hidden_bias))
    visible = np.array(list(itertools.product((0, 1), repeat=len(a))))
    fields = visible @ weights + b
    chances = np.exp(visible @ a + np.logaddexp(0, fields).sum(axis=1))
    chances /= chances.sum()
    means = np.column_stack([2 * visible - 1, 2 * expit(fields) - 1, np.ones(len(visible))])
    spins = np.column_stack([2.0 * bits - 1, np.ones(len(bits))])
    pairs = np.triu_indices(spins.shape[1], 1)
    exact = (means.T @ (means * chances[:, None]))[pairs]
    misses, variances = (spins.T @ spins)[pairs] / len(bits) - exact, (1 - exact**2) / len(bits)
    counts = np.bincount(bits[:, : len(a)] @ (1 << np.arange(len(a))[::-1]), minlength=len(chances))
    perfect = np.random.default_rng(0).multinomial(len(bits), chances, 50)
    return {
        "total variation": float(np.abs(counts / len(bits) - chances).sum() / 2),
        "its floor": float(np.abs(perfect / len(bits) - chances).sum(axis=1).mean() / 2),
        "moment error": float(np.sqrt(np.mean(misses**2))),
        "moment floor": float(np.sqrt(variances.mean())),
        "worst moment, sigma": float(np.abs(misses / np.sqrt(variances)).max()),
    }
