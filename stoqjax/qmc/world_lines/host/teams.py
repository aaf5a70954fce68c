"""Chains dealt to the cores of every host, run in chunks under the budget and the checkpoint."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int8

from stoqjax.qmc.world_lines.host.sweeps import Ladder
from stoqjax.qmc.world_lines.host.worms import HISTORY
from stoqjax.runtime import devices
from stoqjax.runtime.checkpoints import Log
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.runner import Runner
from stoqjax.runtime.sequential import counters

# Takes so many draws from a first one on, and adds them to the totals.
Work = Callable[[Ladder, np.ndarray, int, int], Ladder]


class _Chain(NamedTuple):
    """`totals` are those of the current request."""

    ladder: Ladder
    totals: np.ndarray


def team_size(needed: int) -> int:
    """At least so many chains, and as many on each core."""
    cores = int(devices.from_each_host(np.array([hardware().cores], np.int32)).sum())
    return -(-needed // cores) * cores


class Team:
    """Chains that begin from straight lines of these bits."""

    def __init__(
        self,
        bits: Int8[np.ndarray, "chains rungs nodes"],
        rng: np.random.Generator,
        runner: Runner,
        log: Log,
    ) -> None:
        # Having freed one large block, glibc keeps smaller ones and so spares their page faults.
        np.empty(30 << 20, np.uint8)
        (n_chains, rungs, _), self._runner, self._log = bits.shape, runner, log
        self._own = range(n_chains)[devices.host_number() :: devices.host_count()]
        no_kinks = np.zeros(rungs + 1, np.int64), np.empty(0), np.empty(0, np.int32)
        rngs, history = counters(rng, n_chains), np.ones((rungs, HISTORY))
        self._chains = [
            _Chain(Ladder(rngs[chain], bits[chain].copy(), *no_kinks, history), np.empty(0))
            for chain in self._own
        ]

    def run(
        self, work: Work, draws: int, updates: float, nothing: np.ndarray, *request: Any
    ) -> None:
        """Totals begin as `nothing`. A draw counts `updates`, and `request` tells runs apart."""

        def advanced(first: int, count: int, chain: _Chain) -> _Chain:
            totals = (chain.totals if first else nothing).copy()
            return _Chain(work(chain.ladder, totals, first, count), totals)

        longest = max(int(hardware().chunk / updates), 1)
        for first in range(0, draws, longest):
            count = min(longest, draws - first)
            chunk = partial(self._chunk, partial(advanced, first, count))
            self._log.work((first, count, *request, nothing.shape), chunk, self._restore)
            self._runner.spend(count * updates)

    def totals(self) -> np.ndarray:
        """Those of the last run, with all hosts' chains on a new first axis."""
        own = [[chain.totals] for chain in self._chains]
        return self._log.result(lambda: np.stack([one[0] for one in devices.gather_dealt(own)]))

    def least(self, view: Callable[[Ladder], float]) -> float:
        own = [[view(chain.ladder)] for chain in self._chains]
        return self._log.result(lambda: float(np.min(devices.gather_dealt(own))))

    def _chunk(self, advanced: Callable[[_Chain], _Chain]) -> Callable[[], Any]:
        with ThreadPoolExecutor(hardware().cores) as pool:
            self._chains = chains = list(pool.map(advanced, self._chains))
        return lambda: devices.gather_dealt([[*chain.ladder, chain.totals] for chain in chains])

    def _restore(self, saved: list[list[np.ndarray]]) -> None:
        arrays = ([np.array(array) for array in saved[chain]] for chain in self._own)
        self._chains = [_Chain(Ladder(*own[:-1]), own[-1]) for own in arrays]
