"""Effective samples a second on hard models, and log Z by annealing."""

import time

import numpy as np

from benchmarks.mixing import hard_model, rates
from benchmarks.runs import Run

TORUS, GLASS = "critical torus 128x128", "spin glass 6x6x6"
CLUSTERS = "clusters in CPU seconds, critical torus 128x128"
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


def warm_sample(side: int, n: int) -> dict[str, float | str]:
    """CPU seconds of a second default call, with its search for a sampler and its warm-up."""
    import jax

    import stoqjax as sx

    machine = _machine("torus", side)
    sx.sample(jax.random.key(0), machine, 1)
    start = time.process_time()
    samples = sx.sample(jax.random.key(1), machine, n)
    seconds, chains = time.process_time() - start, samples.diagnostics.chains
    bits = samples.visible.reshape(-1, chains, machine.n_nodes).swapaxes(0, 1)
    return rates("torus", side, bits, seconds) | {"setting": str(samples.diagnostics)}


def cluster_kernel(side: int, chains: int, draws: int, stride: int) -> dict[str, float]:
    """CPU seconds of chains that are told their kernel and are in equilibrium, like the peer's."""
    import jax

    import stoqjax as sx

    machine = _machine("torus", side)
    options = {
        "chains": chains,
        "kernel": sx.sampling.plan_kernel(machine, "cluster").bind(machine),
    }
    keys = list(jax.random.split(jax.random.key(0), 1 + draws))
    states = [sx.run_chains(keys[0], machine, sweeps=200, **options)]
    start = time.process_time()
    for key in keys[1:]:
        states.append(sx.run_chains(key, machine, sweeps=stride, start=states[-1], **options))
    seconds = time.process_time() - start
    return rates("torus", side, np.stack(states[1:], axis=1), seconds)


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
    Run(CLUSTERS, "stoqjax sample", f"{__name__}:warm_sample", {"side": 128, "n": 4096}),
    Run(
        CLUSTERS,
        "stoqjax run_chains",
        f"{__name__}:cluster_kernel",
        {"side": 128, "chains": 16, "draws": 512, "stride": 5},
    ),
    Run(
        CLUSTERS,
        "peapods",
        "benchmarks.peers.peapods_clusters:critical_torus",
        {"side": 128, "chains": 16, "draws": 1024, "stride": 3},
        {"RAYON_NUM_THREADS": "1"},
    ),
    Run(GLASS, "stoqjax", f"{__name__}:sample", {"name": "glass", "side": 6, "n": 32768}),
    *(
        Run(GLASS, f"hamon from beta {hottest}", f"{PEERS}:hamon_tempering", arguments)
        for hottest in (0.0, 0.55)
        for arguments in [{"side": 6, "hottest": hottest, "seconds": 3}]
    ),
    Run("log Z, critical torus 32x32", "stoqjax", f"{__name__}:log_z", {"name": "torus"}),
    Run("log Z, RBM 784x20", "stoqjax", f"{__name__}:log_z", {"name": "rbm"}),
]
