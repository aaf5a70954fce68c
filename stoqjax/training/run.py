"""The host loop of one run: chunks of steps, checks of the scores, and divergence."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from stoqjax.errors import NotConverged
from stoqjax.runtime import devices
from stoqjax.runtime.checkpoints import plain, restored
from stoqjax.runtime.ops import pad_rows, working_precision
from stoqjax.training.forms import uncentred
from stoqjax.training.noise import generator
from stoqjax.training.recipe import Recipe, is_default
from stoqjax.training.rows import Rows
from stoqjax.training.schedule import Schedule
from stoqjax.training.scores import SCORED_ROWS
from stoqjax.training.session import Session
from stoqjax.training.step import Chunk, State, advance, compile_ahead
from stoqjax.training.streams import Mixed, Stream

# A chunk has at most this many steps, and this many bits of data.
_CHUNK_STEPS, _CHUNK_BITS = 100, 1 << 24
# Parameters that grow by this much have diverged.
_LARGEST_GROWTH = 1e4

Figures = dict[str, float]
# Takes a seed and the machine, and returns samples of it and any figures about them.
Sampler = Callable[[np.ndarray, Any], tuple[np.ndarray, Figures]]


class Run:
    """`history` has an entry for each check. `best` is the machine with the best score.

    Scores are ranked on the validation rows, if there are any.
    """

    def __init__(
        self,
        session: Session,
        seed: np.ndarray,
        machine: Any,
        recipe: Recipe,
        rows: Rows,
        validation: Rows | None = None,
        stream: Stream | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        self.session, self.recipe, self.step = session, recipe, 0
        self.history: list[Figures] = []
        self.state = _first_state(jax.tree.map(working_precision, machine), recipe, rows)
        self.best = self.state.machine
        self._seed, self._rows, self._sampler = seed, rows, sampler
        self._schedule = Schedule(recipe.steps, recipe.schedule)
        self._feed = Mixed(stream, rows, self._rng(0)) if stream else rows.feed(self._rng(0))
        self._scored = {"": rows.sample(self._rng(1), SCORED_ROWS)}
        if validation:
            self._scored["validation_"] = validation.sample(self._rng(2), 2 * SCORED_ROWS)
        self._capacity = _CHUNK_STEPS
        if not recipe.is_full_batch:
            bits = recipe.batch_size * machine.n_visible
            self._capacity = int(np.clip(_CHUNK_BITS // bits, 1, _CHUNK_STEPS))
        largest = max(np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(machine))
        self._limit = _LARGEST_GROWTH + 10 * largest
        self._log = session.log(self._identity() if session.checkpoint else None)

    @property
    def is_validated(self) -> bool:
        return "validation_" in self._scored

    @property
    def is_streamed(self) -> bool:
        return isinstance(self._feed, Mixed)

    @property
    def independent_score(self) -> float:
        return self._scored[""].independent_score

    @property
    def ranked_scores(self) -> np.ndarray:
        scores = self.scores("validation_" if self.is_validated else "")
        if self.recipe.is_stacked:
            # A stack of RBMs weighs its modes wrongly, which the pseudo-likelihood cannot see.
            scores[:1] = -np.inf
        return scores

    def scores(self, prefix: str = "") -> np.ndarray:
        return np.array([figures[prefix + self.recipe.scorer.name] for figures in self.history])

    def first_check(self) -> None:
        """Score the start, and meanwhile compile the steps if their shapes are known."""
        if self._sampler or self.recipe.n_devices > 1:
            return self.check_now()
        with compile_ahead(self.recipe.method, self.state, self._chunk(0, 0)):
            return self.check_now()

    def check_now(self) -> None:
        if not self.history or self.history[-1]["step"] < self.step:
            self.history.append(self._check(self.step))

    def checks(self, count: int, label: str) -> Iterator[bool]:
        """Train, and at each of `count` checks yield whether it is new, and not a replay."""
        self.session.announce(self.recipe.steps, label)
        count = min(count, self.recipe.steps)
        for check in range(1, count + 1):
            end = min(check * self.recipe.steps // count, self._schedule.end)
            if self.step == end:
                return
            while self.step < end:
                figures, is_new = self._next_chunk(end)
            self.history.append(figures)
            if self.is_validated:
                self._schedule.watch(self.step, self.scores(), self.ranked_scores)
            yield is_new

    def finish(self, label: str) -> "Run":
        for _ in self.checks(1, label):
            pass
        return self

    def _next_chunk(self, end: int) -> tuple[Figures, bool]:
        # Early chunks are short, because the means of hidden nodes move quickly then.
        size = end - self.step if self._sampler else min(max(self.step, 10), self._capacity)
        size = min(size, end - self.step)
        # Made even if it is replayed, so that the data move on.
        chunks = [
            self._chunk(first, min(self._capacity, self.step + size - first))
            for first in range(self.step, self.step + size, self._capacity)
        ]
        if isinstance(self._feed, Mixed) and self.step + size == end:
            self._scored[""] = self._feed.sample(SCORED_ROWS)
        is_new = not self._log.is_replaying

        def compute(_: int) -> tuple[Figures, Any]:
            samples, figures = None, {}
            if self._sampler:
                seed = self._seeds(1, 3, self.step)[0]
                samples, figures = self._sampler(seed, self.state.machine)
            for chunk in chunks:
                self._advance(chunk, samples)
            if self.step + size == end:
                figures = figures | self._check(end)
            kept = jax.tree.leaves((self.state, self.best))
            return figures, [plain(leaf) for leaf in kept] if self._log else None

        figures, leaves = self._log.replay(size, compute)
        if leaves is not None and not is_new:
            self.state, self.best = restored(leaves, (self.state, self.best))
        self.step += size
        self.session.spend(size)
        return figures, is_new

    def _chunk(self, first: int, count: int) -> Chunk:
        recipe, size = self.recipe, self.recipe.batch_size
        if recipe.is_full_batch:
            bits = self._rows.bits[np.arange(size) % len(self._rows)]
            shares = pad_rows(self._rows.shares, size)
        else:
            bits = self._feed.take(count * size, first / recipe.steps)
            bits = bits if count == self._capacity else pad_rows(bits, self._capacity * size)
            shares = np.full(size, 1 / size)
        bits = bits.reshape(-1, recipe.n_devices, size // recipe.n_devices, bits.shape[1])
        rates = recipe.rate * self._schedule.factors(first + np.arange(self._capacity))
        return Chunk(
            first=np.int32(first),
            count=np.int32(count),
            seeds=self._seeds(self._capacity + 1, 4, first),
            rates=working_precision(rates),
            decay=working_precision(np.array(recipe.decay)),
            smoothing=working_precision(np.array(1 / (self._rows.size + 1))),
            limit=working_precision(np.array(self._limit)),
            bits=bits.swapaxes(0, 1),
            shares=working_precision(shares.reshape(recipe.n_devices, -1)),
        )

    def _advance(self, chunk: Chunk, samples: np.ndarray | None) -> None:
        first = self.state if samples is None else self.state._replace(chains=samples)
        if self.recipe.n_devices == 1:
            state, is_bounded = advance(self.recipe.method, first, chunk)
        else:
            state, is_bounded = _on_all_devices(self.recipe, first, chunk)
        if not is_bounded:
            raise NotConverged(
                f"training diverged between steps {chunk.first} and {chunk.first + chunk.count}; "
                "lower the optimiser's learning rate, or leave the optimiser to fit"
            )
        self.state = state

    def _check(self, step: int) -> Figures:
        scorer, machine = self.recipe.scorer, self.state.machine
        values = scorer(machine, *self._scored.values())
        if np.all(values[-1] > self.ranked_scores):
            self.best = machine
        names = [prefix + scorer.name for prefix in self._scored]
        return {"step": step} | dict(zip(names, values, strict=True))

    def _rng(self, *purpose: int) -> np.random.Generator:
        return generator(self._seed, *purpose)

    def _seeds(self, count: int, *purpose: int) -> np.ndarray:
        return self._rng(*purpose).integers(1 << 32, size=(count, 2), dtype=np.uint32)

    def _identity(self) -> Any:
        """Whatever fixes the results. The optimiser's program stands for its settings."""
        state, update = self.state, self.recipe.method.optimizer.update
        text = repr(self.recipe)
        if not self.recipe.method.needs_loss:
            text += str(jax.make_jaxpr(update)(state.machine, state.optimizer, state.machine))
        data = [(rows.bits, rows.counts) for rows in (self._rows, *self._scored.values())]
        edges = getattr(state.machine, "edges", None)
        return self._seed, state.machine, edges, data, re.sub("0x[0-9a-f]+", "", text).encode()


def _first_state(machine: Any, recipe: Recipe, rows: Rows) -> State:
    network, optimizer = uncentred(machine), recipe.method.optimizer
    means = np.append(rows.means, np.full(machine.n_hidden, 0.5)) * recipe.method.centre
    if is_default(optimizer):
        # Zeros, made without compiling anything.
        shapes = jax.eval_shape(optimizer.init, machine)
        moments = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
    else:
        moments = jax.device_get(jax.jit(optimizer.init)(machine))
    count = recipe.method.negative.n_chains
    chains = network.split(working_precision(np.zeros((count, machine.n_nodes)))) if count else ()
    return State(machine, network.split(working_precision(means)), moments, chains)


def _on_all_devices(recipe: Recipe, state: State, chunk: Chunk) -> Any:
    """Each device takes a part of the rows and of the chains, and XLA adds their gradients."""

    def split(array: Any) -> Any:
        return devices.replicate(array) if len(array) % recipe.n_devices else devices.shard(array)

    chains, bits, shares = jax.tree.map(split, (state.chains, chunk.bits, chunk.shares))
    state, chunk = state._replace(chains=chains), chunk._replace(bits=bits, shares=shares)
    # Back on the host, the state is the same whether it was just computed or read from a file.
    return jax.tree.map(_fetch, advance(recipe.method, state, chunk))


def _fetch(array: Any) -> Any:
    return jax.device_get(array) if array.is_fully_addressable else devices.fetch(array)
