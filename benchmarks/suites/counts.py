"""Launches and waits of the hot loops, compiled for an H100. It needs `jax[cuda13]`."""

import numpy as np

from benchmarks.runs import Run

STEPS = 320
ON_CPU = {"JAX_PLATFORMS": "cpu"}


def _each(job, steps: int = STEPS, only: str = "") -> dict[str, float]:
    import jax

    from benchmarks import h100

    counts = h100.count(lambda: job(jax.random.key(0)), only)
    figures = {"launches": counts.launches / steps, "waits": counts.waits / steps}
    return figures | {"MB": counts.memory / 1e6, "uploaded MB": counts.uploaded / 1e6}


def sweep(family: str, sizes: list[int], kernel: str = "gibbs") -> dict[str, float]:
    import stoqjax as sx
    from benchmarks.suites.gibbs import builder

    machine = builder(family, sizes)()
    return _each(lambda key: sx.run_chains(key, machine, chains=64, sweeps=STEPS, kernel=kernel))


def paths(length: int, count: int) -> dict[str, float]:
    """A ring of weakly joined paths, in two colours."""
    import stoqjax as sx

    nodes = np.arange(length * count).reshape(count, length)
    along = np.stack([nodes[:, :-1], nodes[:, 1:]], axis=-1).reshape(-1, 2)
    across = np.stack([nodes, np.roll(nodes, 1, axis=0)], axis=-1).reshape(-1, 2)
    couplings = np.repeat([-2.0, -0.02], [len(along), len(across)])
    machine = sx.Ising.from_arrays(np.zeros(nodes.size), np.vstack([along, across]), couplings)
    return _each(lambda key: sx.run_chains(key, machine, chains=16, sweeps=32, kernel="paths"), 32)


def tempering() -> dict[str, float]:
    import stoqjax as sx
    from benchmarks.suites.gibbs import builder

    machine, betas = builder("torus", [16, 16])(), np.linspace(0, 1, 8)
    return _each(lambda key: sx.temper(key, machine, ladders=32, sweeps=2 * STEPS, betas=betas))


def training(sweeps: int) -> dict[str, float]:
    import stoqjax as sx
    from benchmarks.peers.rbm_training import HIDDEN, WIDTH, sparse_rows

    rows, negative = sparse_rows(20_000), sx.training.Persistent(sweeps)
    options = {"negative": negative, "steps": STEPS, "decay": 1e-4, "checks": 1}
    return _each(lambda key: sx.fit(key, sx.RBM.init(key, WIDTH, HIDDEN), rows, **options))


def world_lines(model: str, side: int, beta: float) -> dict[str, float]:
    from benchmarks.world_lines import chains

    return _each(lambda key: chains(model, side, beta).observe(1, 4), 4)


def ground_state(**options: object) -> dict[str, float]:
    """The README's job."""
    import stoqjax as sx

    return _each(lambda key: sx.measure(key, sx.tfim(sx.lattice(12, 12), 3.0), **options), 1)


def log_z(side: int) -> dict[str, float]:
    import stoqjax as sx
    from benchmarks.graphs import random_ising

    machine = sx.Ising.from_arrays(*random_ising("grid", [side, side]))
    return _each(lambda key: sx.exact.log_z(machine), 1)


_CASES = {
    "Gibbs sweep, Pegasus P14": ("sweep", {"family": "pegasus", "sizes": [14]}),
    "Gibbs sweep, torus 64x64": ("sweep", {"family": "torus", "sizes": [64, 64]}),
    "Gibbs sweep, uneven 10,000": ("sweep", {"family": "uneven", "sizes": [10_000]}),
    "Gibbs sweep, RBM 784x500": ("sweep", {"family": "rbm", "sizes": [784, 500]}),
    "Cluster sweep, torus 32x32": (
        "sweep",
        {"family": "torus", "sizes": [32, 32], "kernel": "cluster"},
    ),
    "Sweep of paths of 512, two colours": ("paths", {"length": 512, "count": 8}),
    "Two sweeps and a round of swaps, torus 16x16": ("tempering", {}),
    "Training step, 784x500, five sweeps": ("training", {"sweeps": 5}),
    "World-line sweep, Ising 16x16": ("world_lines", {"model": "Ising", "side": 16, "beta": 24.0}),
    "World-line sweep, Heisenberg 16x16": (
        "world_lines",
        {"model": "Heisenberg", "side": 16, "beta": 16.0},
    ),
    "The README's job by world lines": ("ground_state", {"method": "chains", "guided": False}),
    "log Z, grid 20x20": ("log_z", {"side": 20}),
}
RUNS = [
    Run(case, "stoqjax", f"{__name__}:{name}", arguments, ON_CPU)
    for case, (name, arguments) in _CASES.items()
]
