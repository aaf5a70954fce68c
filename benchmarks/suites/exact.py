"""Exact contraction in float64, beside cotengra and Ocean's tree decomposition."""

from typing import Any

import numpy as np

from benchmarks.graphs import random_ising
from benchmarks.runs import Run
from benchmarks.timing import first_and_warm

N_SAMPLES = 10_000
X64 = {"JAX_ENABLE_X64": "1"}
GRAPHS = {
    "grid 16x16": ("grid", [16, 16]),
    "grid 20x20": ("grid", [20, 20]),
    "grid 8x400": ("grid", [8, 400]),
    "3-regular 130": ("regular", [3, 130]),
    "4-regular 76": ("regular", [4, 76]),
    "random 100": ("random", [100, 200]),
    "random 140": ("random", [140, 240]),
    "triangulation 300": ("triangulation", [300]),
}
SCALE = {"chain 100,000": ("chain", [100_000]), "grid 28x28": ("grid", [28, 28])}


def _timed(machine: Any, jit: bool, everything: bool) -> dict[str, float]:
    import jax

    from stoqjax import exact

    def time(function: Any, *arguments: Any) -> tuple[float, float, Any]:
        function = jax.jit(function) if jit else function
        return first_and_warm(lambda: jax.block_until_ready(function(*arguments)))

    first, warm, log_z = time(exact.log_z, machine)
    figures = {"width": exact.cost(machine).width, "first s": first, "log Z s": warm}
    if everything:
        figures["marginals s"] = time(exact.marginals, machine)[1]
        draws = time(lambda key, m: exact.sample(key, m, N_SAMPLES), jax.random.key(0), machine)
        figures["samples s"] = draws[1]
    return figures | {"log Z": float(log_z)}


def ising(family: str, sizes: list[int], jit: bool = False, everything: bool = True) -> dict:
    import stoqjax as sx

    return _timed(sx.Ising.from_arrays(*random_ising(family, sizes)), jit, everything)


def rbm(scale: float) -> dict[str, float]:
    """A 784x20 RBM, checked against the plain sum over its hidden states."""
    from scipy.special import logsumexp

    import stoqjax as sx

    rng = np.random.default_rng(0)
    weights, a, b = scale * rng.normal(size=(784, 20)), rng.normal(size=784), rng.normal(size=20)
    figures = _timed(sx.RBM.from_arrays(weights, a, b), jit=False, everything=False)
    sums = []
    for states in np.arange(2**20).reshape(-1, 128):
        hidden = ((states[:, None] >> np.arange(20)) & 1).astype(float)
        sums.append(hidden @ b + np.log(1 + np.exp(hidden @ weights.T + a)).sum(axis=1))
    return figures | {"relative error": abs(figures["log Z"] / logsumexp(sums) - 1)}


def _runs(case: str, family: str, sizes: list[int]) -> list[Run]:
    model, peers = {"family": family, "sizes": sizes}, "benchmarks.peers.contraction"
    ours = [Run(case, "stoqjax", f"{__name__}:ising", model | {"everything": case in GRAPHS}, X64)]
    if case in SCALE:
        return ours
    return [
        *ours,
        Run(case, "stoqjax under jit", f"{__name__}:ising", model | {"jit": True}, X64),
        Run(case, "cotengra", f"{peers}:cotengra_log_z", model),
        Run(case, "Ocean", f"{peers}:ocean", model | {"n_samples": N_SAMPLES}),
    ]


RUNS = [run for case, model in (GRAPHS | SCALE).items() for run in _runs(case, *model)] + [
    Run(f"RBM 784x20, weights {scale}", "stoqjax", f"{__name__}:rbm", {"scale": scale}, X64)
    for scale in (0.1, 1.0)
]
