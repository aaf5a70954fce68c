"""Chains of world lines, run until the two halves of their history agree."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from flax import struct
from jaxtyping import Float, Int8

from stoqjax.arrays import Array
from stoqjax.errors import InvalidInput
from stoqjax.runtime.ops import working_precision
from stoqjax.runtime.random import Seed
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.kernels.protocol import Chains, Sweeping
from stoqjax.sampling.kernels.sweep import Sweep
from stoqjax.stats.chains import History, Moments, Summary

_FIRST_DRAWS = 48
_WARM_UP_SHARE = 1 / 3
# Float32 running means stay accurate over this many draws.
_BATCH_DRAWS = 1 << 12

# A pytree that maps bits to the watched quantities.
Quantities = Callable[[Int8[Array, "slots chains"]], Float[Array, "quantities chains"]]


class _Running(NamedTuple):
    draws: Float[Array, "1 chains"]
    mean: Float[Array, "quantities chains"]
    squares: Float[Array, "quantities chains"]


@struct.dataclass
class Welford:
    """The observer of each chain's mean and squared deviations."""

    quantities: Quantities
    count: int = struct.field(pytree_node=False)

    def init(self, chains: Chains) -> _Running:
        zeros = working_precision(np.zeros((self.count, len(chains.beta))))
        return _Running(zeros[:1], zeros, zeros)

    def update(self, totals: _Running, chains: Chains) -> _Running:
        values, draws = self.quantities(chains.state.bits), totals.draws + 1
        mean = totals.mean + (values - totals.mean) / draws
        return _Running(draws, mean, totals.squares + (values - totals.mean) * (values - mean))


class Draws(ABC):
    """The statistics of draws from many chains, in a memory that does not grow with the run."""

    def __init__(self, runner: Runner, n_chains: int, updates_per_draw: int) -> None:
        self.runner, self.n_chains, self.updates_per_draw = runner, n_chains, updates_per_draw
        self.history, self.warm_up = History(), 0

    @property
    def draws(self) -> int:
        return self.history.draws

    def summary(self) -> Summary:
        return self.history.summary(self.warm_up)

    def extend(self, draws: int) -> None:
        total = self.draws + draws
        while self.draws < total:
            for batch in self._batches(total - self.draws):
                if not np.isfinite(batch.squares).all():
                    raise InvalidInput("an observable is NaN or infinite on a sampled state")
                self.history.append(batch)

    @abstractmethod
    def _batches(self, wanted: int) -> list[Moments]:
        """Some more draws, of which about so many are still wanted."""


class WatchedChains(Draws):
    """Many chains of one kernel, and the statistics of `count` quantities.

    Only `billed` of the chains count towards the budget.
    """

    def __init__(
        self,
        kernel: Sweep,
        observer: Welford,
        seed: Seed,
        start: Int8[np.ndarray, "slots chains"],
        billed: int,
        runner: Runner,
    ) -> None:
        super().__init__(runner, start.shape[1], len(start) * billed)
        self.kernel = jax.device_put(kernel)
        chains, identity = Chains.of(kernel, start), None
        if runner.checkpoint:
            # The observer's program stands for the user's functions, which have no hash.
            program = jax.make_jaxpr(lambda bits: observer.quantities(bits))(
                chains.state.bits[:, :1]
            )
            identity = program.consts, str(program)
        step, cost = Sweeping(self.kernel), self.updates_per_draw
        self._run = runner.start(step, chains, seed, observer, cost=cost, identity=identity)

    def set_cluster_period(self, period: int) -> None:
        self._run.switch(Sweeping(replace(self.kernel, cluster_period=np.int32(period))))

    def _batches(self, wanted: int) -> list[Moments]:
        """Small enough to place the end of the warm-up."""
        size = min(_BATCH_DRAWS, wanted, max(8, self.draws // 6))
        _, mean, squares = (part.astype(float) for part in self._run.observe(size))
        return [Moments(size, mean, squares)]

    def converge(self, max_r_hat: float, max_draws: float = np.inf) -> bool:
        """Run until every quantity's R-hat is low enough, or `max_draws` are taken.

        The first third is discarded. Once the chains agree, the warm-up stops growing.
        """
        if self.draws and self.summary().r_hat.max() <= max_r_hat:
            return True
        while True:
            if self.draws:
                self.warm_up = int(_WARM_UP_SHARE * self.draws)
                r_hat = self.summary().r_hat.max()
                if r_hat <= max_r_hat or self.draws >= max_draws:
                    return bool(r_hat <= max_r_hat)
                # R-hat squared exceeds 1 by about the autocorrelation time over the run's length.
                growth = np.clip((r_hat**2 - 1) / (max_r_hat**2 - 1), 1.2, 2) - 1
                draws, purpose = int(growth * self.draws), f"mixing (R-hat is {r_hat:.2f})"
            else:
                draws, purpose = _FIRST_DRAWS, "the shortest run"
            self.runner.reserve(draws * self.updates_per_draw, purpose)
            self.extend(draws)
