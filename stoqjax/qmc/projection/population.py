"""Islands of walkers that share a guide: fitting it, and moving them through imaginary time."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jaxtyping import Float

from stoqjax.errors import NotConverged
from stoqjax.qmc.projection.guides import Family
from stoqjax.qmc.projection.landscape import States
from stoqjax.qmc.projection.walkers import N_ISLANDS, Islands, Leg, Sums
from stoqjax.quantum.local_energy import Amplitude, LocalEnergy
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import working_precision
from stoqjax.runtime.programs import KERNEL_OPTIONS, Options
from stoqjax.runtime.random import Seed, fork
from stoqjax.runtime.runner import Run, Runner
from stoqjax.runtime.sharding import Spread

LEAST_WALKERS = 32 * N_ISLANDS
_WALKERS_PER_CORE = 128
# With its working memory.
_BYTES_PER_SPIN = 118
_FITTING_LEG, _FITTING_ROUNDS, _FITTING_SAMPLES = 2.5, 12, (512, 4096)
# The most that a leg may gather.
_LEG_VARIANCE, _LEG_JUMPS, _LEG_MUTATIONS = 0.5, 2000, 0.25
# These halve the time of compiling, and the legs run as fast.
_CPU_OPTIONS: Options = {
    **KERNEL_OPTIONS,
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
}


def first_size(local: LocalEnergy, n_sites: int) -> int:
    """The walkers of the smallest population: `LEAST_WALKERS`, or as many as fill a card."""
    n_moves = sum(terms.sites.shape[1] for terms in local.moves)
    return hardware().chains(LEAST_WALKERS, n_sites + n_moves)


def unguided_rate(local: LocalEnergy) -> float:
    return sum(float(terms.tables.mean(axis=0).sum()) for terms in local.moves)


def jump_cost(local: LocalEnergy, n_sites: int, guide: Amplitude | None) -> float:
    """The node updates that take as long as one jump."""
    n_moves = sum(terms.sites.shape[1] for terms in local.moves)
    looked_up = sum(terms.sites.size for terms in local.moves + local.diagonal)
    n_units = 0 if guide is None or guide.weights is None else len(guide.weights)
    return n_moves + looked_up / 5 + n_sites**2 / 100 + n_moves * n_units / 5


class Population:
    """Of its `size` walkers, only those that a CPU would need are `billed`.

    The latest stretch of time leaves its mean `energy`, a walker's `jump_rate`, the `noise` (the
    variance of a log-weight per unit of time), and the `profile` of mean spins on the first half of
    the islands. Walkers stay on the device within a stretch.
    """

    def __init__(
        self, local: LocalEnergy, guide: Amplitude, spins: States, seed: Seed, runner: Runner
    ) -> None:
        self.local, self.guide, self.seed, self.runner = jax.device_put(local), guide, seed, runner
        self.spins, self.size, self.billed = spins, spins.shape[1], LEAST_WALKERS
        self.energy, self.noise, self.jump_rate = 0.0, 0.0, unguided_rate(local)
        self.profile, self._stretches = np.ones(len(spins)), 0
        self._cost = jump_cost(local, len(spins), guide)

    def work(self, time: float) -> float:
        return self.billed * (self.jump_rate * time + 1) * self._cost

    def grow(self, needed: float) -> None:
        """To a power of two, so that few programs are compiled."""
        self.billed = max(self.billed, 1 << math.ceil(math.log2(max(needed, 1))))
        if self.billed > max(self.size, hardware().memory / _BYTES_PER_SPIN / len(self.spins)):
            raise NotConverged(f"{self.billed:.1e} walkers would not fit in memory; loosen rtol")
        self.size = max(self.size, self.billed)

    def fit(self, family: Family, ahead: float) -> None:
        """Improve the guide until the noise stops falling. The work `ahead` is for the bar."""
        n_samples, best = np.clip(4 * family.n_local, *_FITTING_SAMPLES), (math.inf, self.guide)
        for turn in range(_FITTING_ROUNDS):
            # Early steps are large, and need few samples.
            n_legs = 1 if turn < 2 else max(round(n_samples / self.size), 1)
            self.runner.reserve(self.work(n_legs * _FITTING_LEG), "fitting a guide")
            self.runner.announce(self.work(n_legs * _FITTING_LEG) + ahead)
            stretch = self._stretch(_FITTING_LEG, n_legs, 1, mildness=1.0)
            samples = np.hstack([_flat(run.read().spins) for run, _ in stretch])
            is_done = turn > 3 and self.noise > 0.9 * best[0]
            if turn > 1 and self.noise <= best[0]:
                best = self.noise, self.guide
            if is_done:
                break
            self.guide = family.improved(self.guide, samples[:, : _FITTING_SAMPLES[1]])
        self.noise, self.guide = best

    def advance(
        self, time: float, n_batches: int, mutation: float = 0.0
    ) -> Float[np.ndarray, "batches islands"]:
        """The energies that the growth of the weights implies, in batches of this `time` each.

        `mutation` is the rate at which a walker has a site flipped.
        """
        paces = self.noise / _LEG_VARIANCE, self.jump_rate / _LEG_JUMPS, mutation / _LEG_MUTATIONS
        n_legs = max(math.ceil(time * max(paces)), 1)
        stretch = self._stretch(time / n_legs, n_batches, n_legs, mutation=mutation)
        return np.array([energies for _, energies in stretch])

    def _stretch(
        self, time: float, n_batches: int, n_legs: int, mildness: float = 0, mutation: float = 0
    ) -> Iterator[tuple[Run, Float[np.ndarray, " islands"]]]:
        """The run and its energies after each batch of `n_legs` legs."""
        numbers = np.array([time, self.energy, mildness, mutation * time])
        guide, numbers = jax.tree.map(working_precision, (self.guide, numbers))
        # Walker number w is on island w % N_ISLANDS, so further walkers are copies from their own.
        spins = self.spins[:, np.arange(self.size) % self.spins.shape[1]]
        state = Islands(spins.reshape(len(spins), -1, N_ISLANDS), np.zeros((4, N_ISLANDS)))
        per_core = max(N_ISLANDS * _WALKERS_PER_CORE // self.size, 1)
        self._stretches += 1
        run = self.runner.start(
            Leg(self.local, guide, *numbers),
            jax.tree.map(working_precision, state),
            fork(self.seed, self._stretches),
            Sums(),
            cost=self.work(time) * self.size / self.billed,
            billed=self.work(time),
            spread=Spread(N_ISLANDS, widest=per_core if hardware().is_cpu else None),
            cpu_options=_CPU_OPTIONS,
        )
        records, profile = [], np.zeros(len(spins))
        for _ in range(n_batches):
            sums = run.observe(n_legs)
            growth, variance, jumps, time_left = sums.record.astype(float) / (n_legs * time)
            if time_left.any() or not np.isfinite(growth).all():
                raise NotConverged("the guide gives some moves enormous rates; give guided=False")
            records.append((energies := float(numbers[1]) - growth, variance, jumps))
            profile += sums.spins[..., : N_ISLANDS // 2].mean(axis=(1, 2)) / (n_legs * n_batches)
            yield run, energies
        self.energy, self.noise, self.jump_rate = np.mean(records, axis=(0, 2)).tolist()
        self.spins, self.profile = _flat(run.finish().spins), profile


def _flat(spins: Float[np.ndarray, "sites walkers islands"]) -> States:
    return spins.reshape(len(spins), -1).astype(np.int8)
