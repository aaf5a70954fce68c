"""The models of the quantum Monte Carlo suite, in Pauli units, and stoqjax's side of it."""

import time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from stoqjax import Hamiltonian

CRITICAL_FIELD = 3.044
RABI, DETUNING, C6 = 1.0, 1.0, 7.0
RTOL = {"energy": 1e-4, "m2": 1e-2}
# A first call is this much looser. It compiles, and tells how long the real one would take.
_PILOT = 10.0


def positions(side: int) -> np.ndarray:
    return np.indices((side, side)).reshape(2, -1).T


def pattern(model: str, side: int) -> np.ndarray:
    """The signs of the order parameter: uniform for the ferromagnet, or else staggered."""
    return np.ones(side**2) if model == "Ising" else (-1.0) ** positions(side).sum(axis=1)


def hamiltonian(model: str, side: int) -> "Hamiltonian":
    import stoqjax as sx

    if model == "Rydberg":
        return sx.rydberg(positions(side), RABI, DETUNING, C6)
    torus = sx.lattice(side, side, periodic=True)
    return sx.xxz(torus) if model == "Heisenberg" else sx.tfim(torus, CRITICAL_FIELD)


def time_to_error(
    model: str, side: int, beta: float | None, observable: str, seconds: float
) -> dict[str, float]:
    """A warm call of `measure`. One that would outlast `seconds` is loosened, and then scaled."""
    import jax

    import stoqjax as sx

    system, rtol = hamiltonian(model, side), RTOL[observable]
    wanted = {} if observable == "energy" else {"m2": sx.observables.order(pattern(model, side))}

    def call(seed: int, loosening: float) -> _Call:
        # The energy always has a tolerance, which must not be what a row of m2 waits for.
        tolerances = {"energy": 0.1} | {observable: loosening * rtol}
        key, start = jax.random.key(seed), time.process_time()
        found = sx.measure(key, system, wanted, tolerances, beta=beta, method="chains")[observable]
        share = (rtol * found.value / found.error) ** 2
        return _Call(time.process_time() - start, share, float(found.value), float(found.error))

    first, pilot = call(0, _PILOT), call(0, _PILOT)
    loosening = float(np.clip(np.sqrt(pilot.seconds / pilot.share / seconds), 1, _PILOT))
    timed = call(1, loosening)
    warm_up = _warm_up(pilot, timed)
    return {
        observable: timed.value,
        f"{observable} error": timed.error,
        f"{observable} CPU s": warm_up + (timed.seconds - warm_up) * loosening**2,
        "CPU s run": timed.seconds,
        "loosened by": loosening,
        "first call adds s": first.seconds - pilot.seconds,
    }


class _Call(NamedTuple):
    """`share` is the part of the needed samples that the call drew, by its error."""

    seconds: float
    share: float
    value: float
    error: float


def _warm_up(short: _Call, long: _Call) -> float:
    """The time of no samples, on the line through two calls. Calls too alike get no credit."""
    if long.share < 2 * short.share:
        return 0.0
    slope = (long.seconds - short.seconds) / (long.share - short.share)
    return float(np.clip(short.seconds - slope * short.share, 0, min(short.seconds, long.seconds)))
