"""The host loop of long runs: compiled chunks, warm-up, convergence, budget and progress bar."""

import os
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.arrays import Array
from stoqjax.errors import InvalidInput, NotConverged
from stoqjax.sampling.journal import Journal, Replay
from stoqjax.sampling.kernels import Kernel, State
from stoqjax.sampling.random import Stream
from stoqjax.sampling.shares import Program, Spread
from stoqjax.sampling.tiles import loop, on_cpu, pad_rows, working_precision
from stoqjax.stats import History, Moments, Summary

_FIRST_DRAWS = 48
_WARM_UP_SHARE = 1 / 3
# Node updates per chunk, which bounds the wait for Ctrl-C and for the progress bar.
_CHUNK_UPDATES = {True: 1 << 26, False: 1 << 31}
# Float32 running means stay accurate over this many draws.
_CHUNK_DRAWS = 1 << 12


class Observer(Protocol):
    """A pytree that maps bits (slots, chains) to the watched quantities (quantities, chains)."""

    def __call__(self, bits: Array) -> Array: ...


class Budget:
    """Counts the node updates of one call, shows them on a progress bar, and keeps its journal."""

    def __init__(
        self,
        limit: float,
        progress: bool | None,
        label: str,
        checkpoint: str | os.PathLike | None = None,
    ) -> None:
        from tqdm.auto import tqdm

        self.limit, self.spent = limit, 0
        self.journal = None if checkpoint is None else Journal(checkpoint)
        hidden = None if progress is None else not progress
        delay = 0 if progress else 1
        self._bar = tqdm(
            desc=label, unit=" updates", unit_scale=True, leave=False, delay=delay, disable=hidden
        )

    def __enter__(self) -> "Budget":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self.journal:
            self.journal.save()

    def reserve(self, updates: float, purpose: str) -> None:
        """Refuse now the work that would overrun the budget."""
        if self.spent + updates > self.limit:
            raise NotConverged(
                f"{purpose} would take {self.spent + updates:.1e} node updates or more, past "
                f"max_updates={self.limit:.1e}; raise that, or ask for less accuracy"
            )
        self._bar.total = self.spent + updates

    def spend(self, updates: int) -> None:
        self.spent += updates
        self._bar.total = max(self._bar.total or 0, self.spent)
        self._bar.update(updates)


class Chunk(NamedTuple):
    """What a program is asked for: `count` steps, numbered from `first`."""

    shared: Any
    seed: Array
    first: Array
    count: Array


class Chains:
    """A pytree with chains on each last axis, advanced by compiled chunks or from the journal.

    `identity` is whatever else fixes the results, and is only read for a checkpoint.
    """

    def __init__(self, seed: Array, state: Any, budget: Budget, identity: Any) -> None:
        self.seed, self.journal, self.steps = seed, budget.journal, 0
        leaves, self._structure = jax.tree.flatten(state)
        self.spread = Spread(leaves[0].shape[-1])
        self.shares = self.spread.scatter(state)
        self._replay = Replay(budget.journal, seed, state, identity)

    @property
    def state(self) -> Any:
        return self.spread.gather([state for _, state in self.shares])

    def advance(self, program: Program, shared: Any, steps: int) -> tuple[np.ndarray, ...]:
        """Run `program(chunk, share) -> (share, *results)`, and return the results."""
        chunk = Chunk(shared, self.seed, np.int32(self.steps), np.int32(steps))
        self.steps += steps

        def compute(_: int) -> tuple[tuple[np.ndarray, ...], Any]:
            shares, *parts = zip(*program(chunk, self.shares), strict=True)
            self.shares, results = list(shares), tuple(map(self.spread.gather, parts))
            return results, jax.tree.leaves(self.state) if self.journal else None

        results, leaves = self._replay(steps, compute)
        if leaves is not None:
            self.shares = self.spread.scatter(jax.tree.unflatten(self._structure, leaves))
        return results


def run_steps(
    program: Program, shared: Any, seed: Array, state: Any, steps: int, cost: float, budget: Budget
) -> Any:
    """The state after a fixed number of steps, each of which costs so many node updates."""
    chains, shared = Chains(seed, state, budget, shared), jax.device_put(shared)
    longest = max(1, int(_CHUNK_UPDATES[on_cpu()] / cost))
    while size := min(longest, steps - chains.steps):
        chains.advance(program, shared, size)
        budget.spend(int(size * cost))
    return chains.state


@Program
def advance(chunk: Chunk, share: tuple[Array, State]) -> tuple[Any, Array, Array]:
    """Sweep and observe, keeping each chain's mean and squared deviations (Welford's method)."""
    ((kernel, observer), seed, first_sweep, draws), (chains, state) = chunk, share

    def draw(done: Array, carry: Any) -> Any:
        state, scratch, mean, squares = carry
        state, scratch = kernel.step(Stream(seed, chains), first_sweep + done, state, scratch)
        values = observer(state.bits)
        updated = mean + (values - mean) / (done + 1)
        return state, scratch, updated, squares + (values - mean) * (values - updated)

    zeros = jnp.zeros(jax.eval_shape(observer, state.bits).shape)
    state, _, mean, squares = loop(draws, draw, (state, kernel.scratch(state), zeros, zeros))
    return (chains, state), mean, squares


class Run:
    """Many chains of one kernel, and the statistics of what an observer sees.

    `start` holds the first bits, shape (slots in use, chains). Memory does not grow with the run.
    """

    def __init__(
        self, kernel: Kernel, observer: Observer, seed: Array, start: np.ndarray, budget: Budget
    ) -> None:
        self.kernel, self.observer = jax.device_put((kernel, observer))
        self.budget = budget
        self.n_chains, self.updates_per_draw = start.shape[1], start.size
        self.history, self.warm_up = History(), 0
        bits, identity = pad_rows(start, kernel.capacity), None
        if budget.journal:
            # The observer's program stands for the user's functions, which have no hash.
            program = jax.make_jaxpr(observer.__call__)(bits[:, :1])
            identity = kernel, program.consts, str(program)
        state = State(bits, working_precision(np.ones(self.n_chains)))
        self.chains = Chains(seed, state, budget, identity)

    @property
    def draws(self) -> int:
        return self.history.draws

    def summary(self) -> Summary:
        return self.history.summary(self.warm_up)

    def extend(self, draws: int) -> None:
        """Take more draws, in batches small enough to place the end of the warm-up."""
        total = self.draws + draws
        longest = min(_CHUNK_DRAWS, _CHUNK_UPDATES[on_cpu()] // self.updates_per_draw)
        while self.draws < total:
            size = max(1, min(longest, total - self.draws, max(8, self.draws // 6)))
            moments = self.chains.advance(advance, (self.kernel, self.observer), size)
            mean, squares = (part.astype(float) for part in moments)
            if not np.isfinite(squares).all():
                raise InvalidInput("an observable is NaN or infinite on a sampled state")
            self.history.append(Moments(size, mean, squares))
            self.budget.spend(size * self.updates_per_draw)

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
            self.budget.reserve(draws * self.updates_per_draw, purpose)
            self.extend(draws)
