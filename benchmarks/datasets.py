"""Binary data sets from the folder STOQJAX_REFERENCE_DATA, and a likelihood in plain NumPy."""

import os
from pathlib import Path

import numpy as np
from scipy.special import logsumexp


def reference_file(name: str) -> Path:
    if not (folder := os.environ.get("STOQJAX_REFERENCE_DATA")):
        raise FileNotFoundError(f"set STOQJAX_REFERENCE_DATA to the folder that holds {name}")
    return Path(folder, name)


def mnist(kind: str) -> list[np.ndarray]:
    """Training and test rows; `kind` is "threshold" or "sampled"."""
    archive = np.load(reference_file("binary/mnist_bits.npz"))
    return [np.unpackbits(archive[f"{part}_{kind}"], axis=1) for part in ("train", "test")]


def density_set(name: str) -> list[np.ndarray]:
    paths = [reference_file(f"binary/{name}.{part}.data") for part in ("train", "test")]
    return [np.loadtxt(path, np.int8, delimiter=",") for path in paths]


def exact_log_likelihood(W: np.ndarray, a: np.ndarray, b: np.ndarray, rows: np.ndarray) -> float:
    """The mean for an RBM with 8 to about 20 hidden nodes, by listing their states."""
    W, a, b = (np.asarray(array, float) for array in (W, a, b))
    logs = []
    for numbers in np.arange(1 << len(b)).reshape(-1, 256):
        hidden = (numbers[:, None] >> np.arange(len(b))) & 1
        logs.append(hidden @ b + np.logaddexp(0, hidden @ W.T + a).sum(axis=1))
    return float(np.mean(rows @ a + np.logaddexp(0, rows @ W + b).sum(axis=1)) - logsumexp(logs))
