"""Critical fields from Binder crossings, and the time of many small points side by side."""

import time
from typing import Any

from benchmarks.runs import Run

# From Blote and Deng, Phys. Rev. E 66, 066110: the field, and then the sizes and range to scan.
LATTICES = {
    "square": (3.04438, [8, 12, 16], 2.9, 3.2),
    "honeycomb": (2.13250, [6, 9, 12], 2.0, 2.3),
}


def critical_field(kind: str, seed: int) -> dict[str, Any]:
    """The time includes the imports and loading the compiled moves."""
    start = time.perf_counter()
    import jax
    import numpy as np

    import stoqjax as sx

    known, sizes, low, high = LATTICES[kind]
    found = sx.scan(
        jax.random.key(seed),
        lambda L, h: sx.tfim(sx.lattice(L, L, periodic=True, kind=kind), h),
        {"L": sizes, "h": np.linspace(low, high, 7)},
        lambda n_sites: {"binder": sx.observables.binder(np.ones(n_sites))},
        beta=lambda L: L / 4,
        crossing="binder",
    ).crossing()
    figures = {"field": found.value, "error": found.error, "miss": found.value - known}
    return figures | {"drift": found.drift, "seconds": time.perf_counter() - start}


def small_points(sites: int, count: int, method: str, workers: int | None) -> dict[str, Any]:
    import jax
    import numpy as np

    import stoqjax as sx

    def run(count: int) -> float:
        start, fields = time.perf_counter(), np.linspace(0.5, 1.5, count)
        options = {"method": method, "workers": workers}
        sx.scan(jax.random.key(0), lambda h: sx.tfim(sx.lattice(sites), h), fields, **options)
        return time.perf_counter() - start

    run(2)
    return {"seconds": run(count)}


RUNS = [
    Run(
        f"{kind} lattice", f"key {seed}", f"{__name__}:critical_field", {"kind": kind, "seed": seed}
    )
    for kind in LATTICES
    for seed in range(3)
] + [
    Run(
        f"{count} chains of {sites} sites, {method}",
        "one worker" if workers else "all cores",
        f"{__name__}:small_points",
        {"sites": sites, "count": count, "method": method, "workers": workers},
    )
    for sites, count, method in [(10, 40, "exact"), (17, 8, "exact"), (40, 8, "mps")]
    for workers in (1, None)
]
