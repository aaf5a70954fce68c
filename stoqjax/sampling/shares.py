"""Running one compiled program on several shares of the chains at once.

XLA's own threads do little for these kernels, so on a CPU each core gets chains of its own.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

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


class Spread:
    """How chains are shared out. Every array that it handles has the chains on its last axis."""

    def __init__(self, n_chains: int, updates_per_chain: float = np.inf) -> None:
        most = min(cores(), n_chains // LANES, n_chains * updates_per_chain / _UPDATES_PER_THREAD)
        count = max(int(most), 1) if on_cpu() else 1
        self.n_chains = n_chains
        # Shares are equal, so the last may hold spare chains.
        self._numbers = np.arange(count * -(-n_chains // count), dtype=np.uint32).reshape(count, -1)

    def scatter(self, tree: Any) -> list[tuple[np.ndarray, Any]]:
        """For each share, the numbers of its chains and its part of the arrays."""

        def part(chains: np.ndarray) -> Any:
            return jax.tree.map(lambda array: np.take(array, chains, axis=-1, mode="wrap"), tree)

        return [(chains, part(chains)) for chains in self._numbers]

    def gather(self, parts: Sequence[Any]) -> Any:
        """One tree of host arrays from the shares' trees."""
        return jax.tree.map(lambda *a: np.concatenate(a, axis=-1)[..., : self.n_chains], *parts)


class Program:
    """A jitted `function(shared, share)`, whose second argument is donated."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self.function = function
        self._on_cpu = jax.jit(function, donate_argnums=1, compiler_options=_CPU_OPTIONS)
        self._elsewhere = jax.jit(function, donate_argnums=1)

    def __call__(self, shared: Any, shares: list[Any]) -> list[Any]:
        shared, shares = jax.device_put((shared, shares))
        jitted = self._on_cpu if on_cpu() else self._elsewhere
        if len(shares) == 1:
            return [jitted(shared, shares[0])]
        # Compiled here, because JAX's settings (x64, say) may be local to this thread.
        compiled = jitted.lower(shared, shares[0]).compile()
        with ThreadPoolExecutor(len(shares)) as pool:
            return list(
                pool.map(lambda share: jax.block_until_ready(compiled(shared, share)), shares)
            )
