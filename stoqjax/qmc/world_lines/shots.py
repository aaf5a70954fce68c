"""Measurements of every site, from the middle of world lines that are shown to be long enough."""

import math
from typing import cast

import numpy as np
from jaxtyping import Float, Int8

from stoqjax.qmc.world_lines.plan import Chains, Plan
from stoqjax.qmc.world_lines.search import Search
from stoqjax.quantum.observables import ENERGY, Tolerance
from stoqjax.runtime.random import generator
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.samples import Diagnostics, Samples
from stoqjax.stats.autocorrelation import autocorrelation_time

_PILOT_SWEEPS = 256
# The pilot must hold so many autocorrelation times.
_PILOT_TIMES = 24


def draw_shots(plan: Plan, runner: Runner, n: int) -> Samples:
    """The plan's observables must be known to within the noise of so many shots."""
    search = Search(plan, runner, {ENERGY: Tolerance(0.0, math.inf)}, min(0.1, n**-0.5))
    found, everyone = search.run(), [cast(Chains, e.chains) for e in search.ensembles]
    updates = sum(chains.updates(found.time) for chains in everyone)

    def draw(count: int, stride: int) -> Int8[np.ndarray, "count chains sites"]:
        runner.reserve(count * stride * updates, "drawing the shots")
        return np.concatenate([chains.shots(count, stride) for chains in everyone], axis=1)

    stride = 1
    while (slowest := _slowest(plan, draw(_PILOT_SWEEPS, stride))) * _PILOT_TIMES > _PILOT_SWEEPS:
        stride *= 4
    stride = math.ceil(stride * (2 * slowest - 1))
    n_chains, rng = sum(chains.n_chains for chains in everyone), generator(plan.seed, 5)
    bits = draw(-(-n // n_chains), stride).reshape(-1, plan.model.n_sites)[:n]
    # The ends may break symmetries that the state has.
    bits = np.take_along_axis(bits, rng.choice(plan.permutations, n), axis=1)
    diagnostics = Diagnostics(
        "chains",
        float(n),
        float(found.r_hat.max()),
        kernel="world-line",
        chains=n_chains,
        stride=stride,
        updates=float(runner.spent),
    )
    return Samples(bits, diagnostics)


def _slowest(plan: Plan, bits: Int8[np.ndarray, "draws chains sites"]) -> float:
    aligned: Float[np.ndarray, "draws chains sites"] = 1.0 - 2 * (bits ^ plan.pattern[None, None])
    order = aligned.mean(axis=2)
    watched = order, order**2, bits.mean(axis=2), aligned[:, :, :: -(-bits.shape[2] // 64)]
    return max(autocorrelation_time(values) for values in watched)
