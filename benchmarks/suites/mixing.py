"""Effective samples a second on hard models, and log Z by annealing."""

import time

import numpy as np

from benchmarks.mixing import hard_model, rates
from benchmarks.runs import Run

TORUS, GLASS = "critical torus 128x128", "spin glass 6x6x6"
PEERS = "benchmarks.peers.tempering"


def _machine(name: str, side: int):
    import stoqjax as sx

    n_nodes, edges, couplings = hard_model(name, side)
    return sx.Ising.from_arrays(np.zeros(n_nodes), edges, couplings)


def sample(name: str, side: int, n: int) -> dict[str, float | str]:
    """One default call, timed whole: planning, compiling, the search for a sampler and warm-up."""
    import jax

    import stoqjax as sx

    machine, key, start = _machine(name, side), jax.random.key(0), time.perf_counter()
    samples = sx.sample(key, machine, n)
    seconds, chains = time.perf_counter() - start, samples.diagnostics.chains
    bits = samples.visible.reshape(-1, chains, machine.n_nodes).swapaxes(0, 1)
    return rates(name, side, bits, seconds) | {"setting": str(samples.diagnostics)}


def log_z(name: str) -> dict[str, float | str]:
    import jax

    import stoqjax as sx

    key = jax.random.key(0)
    if name == "torus":
        machine, truth = _machine(name, 32), 952.648079548543
    else:
        weights = np.random.default_rng(0).normal(size=(784, 20))
        machine = sx.RBM.from_arrays(weights, -weights.sum(axis=1) / 2, -weights.sum(axis=0) / 2)
        truth = sx.estimate_log_z(key, machine, method="exact").value
    start = time.perf_counter()
    estimate = sx.estimate_log_z(key, machine, method="chains")
    return {"s": time.perf_counter() - start, "log Z": str(estimate), "exact": f"{truth:.4f}"}


RUNS = [
    Run(TORUS, "stoqjax", f"{__name__}:sample", {"name": "torus", "side": 128, "n": 4096}),
    *(
        Run(TORUS, peer, f"{PEERS}:block_gibbs", {"library": peer, "side": 128, "seconds": 12})
        for peer in ("thrml", "hamon")
    ),
    Run(TORUS, "Ocean", f"{PEERS}:ocean", {"side": 128, "seconds": 20}),
    Run(GLASS, "stoqjax", f"{__name__}:sample", {"name": "glass", "side": 6, "n": 32768}),
    *(
        Run(GLASS, f"hamon from beta {hottest}", f"{PEERS}:hamon_tempering", arguments)
        for hottest in (0.0, 0.55)
        for arguments in [{"side": 6, "hottest": hottest, "seconds": 3}]
    ),
    Run("log Z, critical torus 32x32", "stoqjax", f"{__name__}:log_z", {"name": "torus"}),
    Run("log Z, RBM 784x20", "stoqjax", f"{__name__}:log_z", {"name": "rbm"}),
]
