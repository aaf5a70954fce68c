"""Running one compiled program on several shares of the chains at once.

Each device gets chains of its own. With a single CPU device each core does, since XLA's own
threads do little for these kernels.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from stoqjax.sampling import devices
from stoqjax.sampling.tiles import on_cpu

# Chains that fill a vector register, and the least work that repays a thread.
LANES = 16
_UPDATES_PER_THREAD = 1 << 18

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # These passes would spread each small tile over threads, drop the barriers that keep loops
    # vectorised, and hand whole loops to an emitter that knows no barriers.
    "xla_disable_hlo_passes": (
        "cpu-parallel-task-assigner,cse_barrier_expander,small-while-loop-hoisting"
    ),
}


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def full_vectors(n_chains: int) -> int:
    """The least number of chains, from `n_chains` up, that a CPU's vector loops suit."""
    if not on_cpu() or n_chains == 1:
        return n_chains
    return n_chains + -n_chains % (LANES if n_chains > LANES // 2 else LANES // 2)


class Spread:
    """How chains are shared out. Every array that it handles has the chains on its last axis.

    With `widest`, a share holds about that many chains at most, and fills whole vectors.
    """

    def __init__(
        self, n_chains: int, updates_per_chain: float = np.inf, widest: int | None = None
    ) -> None:
        self.n_chains = n_chains
        self._n_devices = workers = devices.device_count() if n_chains > 1 else 1
        if workers == 1 and on_cpu():
            busy = n_chains * updates_per_chain / _UPDATES_PER_THREAD
            workers = max(int(min(cores(), -(-n_chains // LANES), busy)), 1)
        count = workers * (1 if widest is None else -(-n_chains // (workers * widest)))
        width = -(-n_chains // count)
        if widest is not None:
            width = min(full_vectors(width), widest)
        # Shares are equal, so the last may hold spare chains.
        self._numbers = np.arange(count * width, dtype=np.uint32).reshape(count, width)

    def scatter(self, tree: Any) -> list[tuple[Any, Any]]:
        """For each share, the numbers of its chains and its part of the arrays."""
        shares = [
            (chains, jax.tree.map(lambda array, chains=chains: _columns(array, chains), tree))
            for chains in self._numbers
        ]
        if self._n_devices == 1:
            return shares
        return [
            jax.tree.map(lambda *a: devices.shard(np.stack(a)), *shares[i : i + self._n_devices])
            for i in range(0, len(shares), self._n_devices)
        ]

    def gather(self, parts: Sequence[Any]) -> Any:
        """One tree of host arrays from the shares' trees."""

        def join(*arrays: Any) -> np.ndarray:
            if self._n_devices > 1:
                arrays = tuple(part for array in arrays for part in devices.fetch(array))
            return np.concatenate(arrays, axis=-1)[..., : self.n_chains]

        return jax.tree.map(join, *parts)


def _columns(array: Any, chains: np.ndarray) -> np.ndarray:
    array = np.asarray(array)
    if chains[-1] < array.shape[-1]:
        return array[..., chains[0] : chains[-1] + 1].copy()
    return np.take(array, chains % array.shape[-1], axis=-1)


class Program:
    """A jitted `function(shared, share)`, whose second argument is donated."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function
        self._jitted = {
            (sharded, cpu): jax.jit(
                devices.on_each_device(function) if sharded else function,
                donate_argnums=1,
                compiler_options=_CPU_OPTIONS if cpu else None,
            )
            for sharded in (False, True)
            for cpu in (False, True)
        }

    def __call__(self, shared: Any, shares: list[Any]) -> list[Any]:
        if devices.is_sharded(shares):
            with jax.set_mesh(devices.mesh()):
                shared = jax.tree.map(devices.replicate, shared)
                return [self._jitted[True, on_cpu()](shared, share) for share in shares]
        shared, shares = jax.device_put((shared, shares))
        jitted = self._jitted[False, on_cpu()]
        if len(shares) == 1 or not on_cpu():
            return [jitted(shared, share) for share in shares]
        # Compiled here, because JAX's settings (x64, say) may be local to this thread.
        compiled = jitted.lower(shared, shares[0]).compile()
        with ThreadPoolExecutor(min(len(shares), cores())) as pool:
            return list(
                pool.map(lambda share: jax.block_until_ready(compiled(shared, share)), shares)
            )
