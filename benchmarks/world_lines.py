"""Sweeps of the world lines' cluster move at a given temperature, in either of its forms."""

import time
from typing import TYPE_CHECKING

from benchmarks import qmc

if TYPE_CHECKING:
    from stoqjax.qmc.world_lines.plan import Chains

NEEDED = 4


def chains(model: str, side: int, beta: float, on_host: bool = False) -> "Chains":
    """Of a torus, with the energy and the order parameter as observables."""
    import jax

    import stoqjax as sx
    from stoqjax.qmc.world_lines.device.chains import DeviceChains
    from stoqjax.qmc.world_lines.host.chains import HostChains
    from stoqjax.qmc.world_lines.plan import Plan
    from stoqjax.quantum.observables import Observables
    from stoqjax.quantum.signs import stoquastic_form
    from stoqjax.runtime.random import seed_of
    from stoqjax.runtime.runner import Runner

    system, signs = stoquastic_form(qmc.hamiltonian(model, side))
    wanted = {"m2": sx.observables.order(qmc.pattern(model, side))}
    observables = Observables.read(wanted, system, signs)
    plan = Plan.of(system, observables, beta, None, None, seed_of(jax.random.key(0)))
    made = (HostChains if on_host else DeviceChains)(plan, False, NEEDED, Runner())
    made.set_time(beta)
    return made


def throughput(
    model: str, side: int, beta: float, sweeps: int, on_host: bool = False
) -> dict[str, float]:
    """Observed sweeps of all chains together, in a second on the clock, after compiling."""
    made = chains(model, side, beta, on_host)
    made.observe(1, 16)
    start = time.perf_counter()
    made.observe(1, sweeps)
    return {"sweeps/s": made.n_chains * sweeps / (time.perf_counter() - start)}
