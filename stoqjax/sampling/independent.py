"""`sample`: nearly independent draws, by contraction or by whichever chains mix first.

Plain chains, clusters and tempering take turns, each on trial for one block of draws. A sampler
whose draws are correlated lengthens its stride; the next turn goes to the one that promises to
pass most cheaply. The winner then draws the rest, and is judged again on all of it.
"""

import functools
import math
import os
from typing import Any

import numpy as np

from stoqjax import exact
from stoqjax.arrays import Array, Key, is_traced, positive_number, whole_number
from stoqjax.errors import InvalidInput, NotConverged, TooLarge, Unfinished
from stoqjax.exact.queries import Clamp
from stoqjax.machines import Machine, without_units
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.random import Seed, fork, generator, seed_of
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.chains import run_chains
from stoqjax.sampling.choice import Contraction, method_with
from stoqjax.sampling.dobrushin import sufficient_sweeps
from stoqjax.sampling.fixed_count import sample_with_count
from stoqjax.sampling.kernels.choosing import KernelChoice
from stoqjax.sampling.samplers import Sampler, TemperedSampler
from stoqjax.sampling.samples import Diagnostics, Samples
from stoqjax.sampling.starts import dispersed_starts
from stoqjax.sampling.targets import NO_STATE, Target
from stoqjax.stats.independence import DRAWS, Block, Tally, Verdict, watched_pairs

MAX_SAMPLE_BYTES = 7e9

# Correlations between successive draws: aimed at, passed on trial, and passed over a whole run.
_AIM, _TRIAL_LIMIT, _FINAL_LIMIT = 0.07, 0.14, 0.25
_DISCARDED = 4
_FEWEST_CHAINS = 32
# The default limit on the search for a sampler that mixes: in updates, or in sweeps if more.
_SEARCH_UPDATES, _SEARCH_SWEEPS = 1e11, 2e5
# Once a sampler passes, the others may try for this share of what its run would cost.
_EXPLORATION = 0.3
# A run cheaper than this doubles its stride, for a margin that costs nothing noticeable.
_NEGLIGIBLE = 3e8


def sample(
    key: Key,
    machine: Machine,
    n: int,
    *,
    clamp: Clamp = None,
    hidden: bool = False,
    method: str | None = None,
    kernel: KernelChoice | None = None,
    tempering: bool | None = None,
    max_updates: float | None = None,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
) -> Samples:
    """`n` nearly independent samples, given `clamp={node: bit}`; or `NotConverged`.

    `method` ("exact" or "chains"), `kernel` and `tempering` fix what is otherwise chosen; either
    of the last two implies chains. `max_updates` limits all work on chains; by default only the
    search for chains that mix is limited. A call that is stopped resumes from `checkpoint`.

    >>> import jax, stoqjax as sx
    >>> sample(jax.random.key(0), sx.Ising.from_arrays([0, 0], [(0, 1)], -1), 5).visible.shape
    (5, 2)
    """
    # Hidden nodes may be summed out unless the caller refers to them.
    if clamp is None and isinstance(kernel, str | None) and not (hidden or is_traced(machine)):
        machine = without_units(machine)
    seed, target, n = seed_of(key), Target.of(machine, clamp), whole_number(n, "n")
    n_visible = target.hbm.n_visible
    n_shown = target.n_nodes if hidden else n_visible
    if n * max(n_shown, 1) > MAX_SAMPLE_BYTES:
        raise TooLarge(
            f"{n:,} samples of {n_shown:,} bits are past the limit of {MAX_SAMPLE_BYTES:.0e} "
            "bits; draw fewer at a time"
        )
    if tempering and method == "exact":
        raise InvalidInput("tempering belongs to chains, not to method='exact'")
    method = method_with(kernel, method or ("chains" if tempering else None))
    contraction = Contraction(target.hbm, target.clamp, method, lambda cost: cost.sampling_work(n))
    limit = math.inf if max_updates is None else positive_number(max_updates, "max_updates")

    def result(bits: Array, diagnostics: Diagnostics) -> Samples:
        bits = np.asarray(bits)
        return Samples(bits[:, :n_visible], diagnostics, bits[:, n_visible:] if hidden else None)

    if kernel is None and not tempering and (sweeps := _proven_sweeps(target, n)):
        work = n * sweeps * target.cost("gibbs")
        if work <= limit and not contraction.beats(hardware().compile_cost + work):
            bits = run_chains(key, target.hbm, chains=n, sweeps=sweeps, clamp=target.clamp)
            details: dict[str, Any] = {"chains": n, "stride": sweeps, "updates": work}
            return result(bits, Diagnostics("chains", float(n), kernel="gibbs", **details))
    if not contraction.beats(hardware().compile_cost + n * target.cost("gibbs")):
        options: dict[str, Any] = {"max_updates": max_updates, "checkpoint": checkpoint}
        again = functools.partial(sample, tempering=tempering, progress=progress, **options)
        if kernel is None and (
            counted := sample_with_count(key, target.hbm, n, again, target.clamp, hidden)
        ):
            return counted
        with Runner(limit, progress, "sample", checkpoint) as runner:
            race = _Race(target, seed, runner, n, n_shown, kernel, tempering)
            try:
                if drawn := race.run(contraction):
                    return result(*drawn)
            except Unfinished as error:
                partial = race.best and result(*race.best[1:])
                raise type(error)(race.explain(error), partial) from None
    bits = exact.sample(key, target.hbm, n, clamp=target.clamp, hidden=hidden)
    return result(bits, Diagnostics("exact", float(n)))


def _proven_sweeps(target: Target, n: int) -> int:
    """The sweeps of one chain for each sample, if Dobrushin's bound beats a dear trial; else 0."""
    trial = 2 * DRAWS * _FEWEST_CHAINS
    if not 0 < n < trial or trial * target.cost("gibbs") < _NEGLIGIBLE:
        return 0
    sweeps = sufficient_sweeps(target.influence, n * target.n_nodes)
    return int(sweeps) if n * sweeps <= trial else 0


class _Entry:
    """A sampler, and what its last trial showed."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.correlation = sampler, 0.7
        self.passed: tuple[Block, np.ndarray] | None = None

    @property
    def trial_cost(self) -> float:
        sampler = self.sampler
        block = (_DISCARDED + DRAWS) * sampler.stride * sampler.step_cost
        return block + (sampler.start_cost if not sampler.is_started else 0)

    @property
    def shortfall(self) -> float:
        """How many times longer the stride of the last trial should have been."""
        return math.log(_AIM) / math.log(min(max(self.correlation, _AIM), 0.97))

    def run_cost(self, n: int) -> float:
        """Of the blocks after the first, at the present stride."""
        sampler = self.sampler
        return (_blocks(n, sampler) - 1) * DRAWS * sampler.stride * sampler.step_cost

    def bid(self, n: int) -> float:
        if self.passed:
            return _EXPLORATION * self.run_cost(n)
        return (self.sampler.spent + self.trial_cost) * math.sqrt(self.shortfall)


def _blocks(n: int, sampler: Sampler) -> int:
    return max(1, -(-n // (DRAWS * sampler.chains)))


class _Race:
    def __init__(
        self,
        target: Target,
        seed: Seed,
        runner: Runner,
        n: int,
        n_shown: int,
        kernel: KernelChoice | None,
        tempering: bool | None,
    ) -> None:
        self.target, self.runner, self.n, self.n_shown = target, runner, n, n_shown
        self.rng = generator(fork(seed, 0))
        self.pairs = watched_pairs(self.rng, target.n_nodes, target.hbm.topology.factors)
        self.entries = [_Entry(s) for s in _samplers(target, seed, runner, kernel, tempering)]
        self.allowance = runner.limit
        if runner.limit == math.inf:
            self.allowance = max(_SEARCH_UPDATES, _SEARCH_SWEEPS * target.cost("gibbs"))
        self.best: tuple[Any, np.ndarray, Diagnostics] | None = None

    def run(self, contraction: Contraction) -> tuple[np.ndarray, Diagnostics] | None:
        """The samples, or None as soon as contraction is the cheaper way."""
        while True:
            entry = self._next()
            if entry is None:
                if contraction.beats(max(self.allowance, self.runner.spent)):
                    return None
                raise NotConverged(
                    f"no chains mixed within {self.allowance:.1e} node updates; raise max_updates, "
                    "or try method='exact'"
                )
            ahead = entry.run_cost(self.n) + (0 if entry.passed else entry.trial_cost)
            if contraction.beats(hardware().compile_cost + self.runner.spent + ahead):
                return None
            if not entry.passed:
                self._try(entry)
                continue
            before = self.runner.spent
            if drawn := self._finish(entry, entry.passed):
                return drawn
            # A long run that fails late must not use up the search for a better one.
            self.allowance = min(self.allowance + self.runner.spent - before, self.runner.limit)

    def _next(self) -> _Entry | None:
        winners = [entry for entry in self.entries if entry.passed]
        to_beat = min((entry.run_cost(self.n) for entry in winners), default=math.inf)
        left = self.allowance - self.runner.spent + hardware().compile_cost
        # The first entry explores for the others, so it goes first.
        hopeful = [
            entry
            for entry in self.entries[: 1 if not self.entries[0].sampler.is_started else None]
            if not entry.passed and entry.trial_cost <= left and entry.run_cost(self.n) < to_beat
        ]
        return min(winners + hopeful, key=lambda entry: entry.bid(self.n), default=None)

    def _try(self, entry: _Entry) -> None:
        sampler, first = entry.sampler, self.entries[0].sampler
        compiling = hardware().compile_cost * (not sampler.is_started)
        self.runner.reserve(entry.trial_cost - compiling, "the next trial")
        if not first.is_started:
            starts = dispersed_starts(self.rng, self.target, sampler.chains)
            sampler.start(self.target.with_clamps(starts))
        elif not sampler.is_started:
            sampler.start_from(first)
        block, allowed = sampler.draw(_DISCARDED)
        tally = Tally(self.pairs)
        tally.add(block)
        if self._judge(entry, tally.verdict(), _TRIAL_LIMIT, block, allowed):
            entry.passed = block, allowed

    def _finish(
        self, entry: _Entry, trial: tuple[Block, np.ndarray]
    ) -> tuple[np.ndarray, Diagnostics] | None:
        sampler, tally = entry.sampler, Tally(self.pairs)
        count, size = _blocks(self.n, sampler), DRAWS * sampler.chains
        cost = count * DRAWS * sampler.stride * sampler.step_cost
        is_cheap = cost < _NEGLIGIBLE and self.runner.spent + 2 * cost < self.allowance
        sampler.stride *= 1 + is_cheap
        ahead = 2 * cost if is_cheap else entry.run_cost(self.n)
        if self.runner.spent + ahead > self.runner.limit:
            tally.add(trial[0])
            self._keep((-1, 0), sampler, tally.verdict(), *trial)
        self.runner.reserve(ahead, f"{self.n:,} samples")
        bits = np.empty((self.n, self.n_shown), np.int8)
        for number in range(count):
            block, allowed = sampler.draw(0) if number or is_cheap else trial
            tally.add(block)
            rows = bits[number * size : (number + 1) * size]
            rows[:] = block.bits(self.n_shown, len(rows))
            # Judging at every doubling stops a bad run early, at little cost.
            if number + 1 == count or number & (number + 1) == 0 or not allowed.all():
                verdict = tally.verdict()
                if not self._judge(entry, verdict, _FINAL_LIMIT, block, allowed):
                    return None
        return bits, self._diagnostics(sampler, verdict, self.n, True)

    def _judge(
        self, entry: _Entry, verdict: Verdict, limit: float, block: Block, allowed: np.ndarray
    ) -> bool:
        """Whether the draws pass. If not, they may serve as the partial result."""
        if verdict.correlation <= limit and allowed.all():
            return True
        entry.passed, entry.correlation = None, max(verdict.correlation, 1 - allowed.mean())
        rank = entry.correlation, -entry.sampler.stride
        self._keep(rank, entry.sampler, verdict, block, allowed)
        entry.sampler.adapt(min(max(entry.shortfall, 1.5), 4), not allowed.all())
        return False

    def _keep(
        self, rank: Any, sampler: Sampler, verdict: Verdict, block: Block, allowed: np.ndarray
    ) -> None:
        """The draws of the lowest rank are the partial result."""
        if self.best is None or rank < self.best[0]:
            bits = block.bits(self.n_shown)[allowed][: self.n]
            self.best = rank, bits, self._diagnostics(sampler, verdict, len(bits), False)

    def _diagnostics(self, sampler: Sampler, verdict: Verdict, n: int, good: bool) -> Diagnostics:
        figures = n * verdict.ess_per_draw, verdict.r_hat, good
        return Diagnostics(
            "chains", *figures, updates=float(self.runner.spent), **sampler.details()
        )

    def explain(self, error: Unfinished) -> str:
        best = f" The best try was {self.best[2]}." if self.best else ""
        if self.best and self.n and not len(self.best[1]):
            best = NO_STATE
        return f"{error}.{best}"


def _samplers(
    target: Target, seed: Seed, runner: Runner, kernel: KernelChoice | None, tempering: bool | None
) -> list[Sampler]:
    kernels = [target.local_kernel, "cluster"] if kernel is None else [kernel]
    chains = min(max((1 << 17) >> target.n_nodes.bit_length(), _FEWEST_CHAINS), 128)
    ways: list[tuple[type[Sampler], KernelChoice]] = []
    if not tempering:
        ways += [(Sampler, name) for name in kernels]
    if tempering is not False:
        # Under hard constraints, single nodes may be stuck at every temperature that matters.
        ways += [(TemperedSampler, name) for name in kernels[: 1 + target.has_zeros]]
    samplers: list[Sampler] = []
    for way, name in ways[:1] if tempering else ways:
        count = _FEWEST_CHAINS if samplers or tempering else chains
        samplers.append(way(target, name, count, fork(seed, 1, len(samplers)), runner))
    target.check_room(samplers[0].replicas)
    return [sampler for sampler in samplers if target.fits(sampler.replicas)]
