"""`run_chains`: a fixed number of sweeps, with no checks of convergence."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array, is_traced, whole_number
from stoqjax.machines import Machine, to_hbm
from stoqjax.sampling.kernels import Plan, State, plan_kernel
from stoqjax.sampling.random import Stream, fork, seed_of
from stoqjax.sampling.shares import Program, Spread
from stoqjax.sampling.tiles import column, loop, take


def run_chains(
    key: Array, machine: Machine, *, chains: int, sweeps: int, kernel: str | Plan = "gibbs"
) -> Array:
    """Bits (chains, nodes), int8, after `sweeps` sweeps from uniformly random states.

    `kernel` is "gibbs", "paths", "cluster" or the result of `plan_kernel`.
    """
    seed, hbm = seed_of(key), to_hbm(machine)
    chains, sweeps = whole_number(chains, "chains", 1), whole_number(sweeps, "sweeps")
    plan = kernel if isinstance(kernel, Plan) else plan_kernel(hbm, kernel)
    shared = plan.bind(hbm), plan.sweep.slots, seed, fork(seed, 0), np.int32(sweeps)
    if is_traced(shared):
        return _run.function(shared, (np.arange(chains, dtype=np.uint32), None))[0].T
    spread = Spread(chains, sweeps * hbm.n_nodes)
    return spread.gather(_run(shared, spread.scatter(None)))[0].T


@Program
def _run(shared: Any, share: Any) -> tuple[Array, Array]:
    chains, _ = share
    kernel, slots, seed, start_seed, sweeps = shared
    bits = Stream(start_seed, chains).coins(column(0, kernel.capacity))
    state = State(bits, jnp.ones(len(chains)))
    state, _ = loop(
        sweeps,
        lambda sweep, carry: kernel.step(Stream(seed, chains), sweep, *carry),
        (state, kernel.scratch(state)),
    )
    return take(state.bits, slots), chains
