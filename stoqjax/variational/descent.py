"""The policy of a variational fit: its schedule, its number of ones, and the final energy."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float

from stoqjax.arrays import Array
from stoqjax.errors import NotConverged
from stoqjax.machines import DBM, RBM
from stoqjax.machines.spin_layers import bit_form
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.local_energy import scaled
from stoqjax.quantum.scales import site_scales
from stoqjax.runtime.ops import working_precision
from stoqjax.runtime.random import Seed, fork, generator
from stoqjax.runtime.runner import Run, Runner
from stoqjax.runtime.sharding import Whole
from stoqjax.stats import Estimate
from stoqjax.stats.chains import summarise_draws
from stoqjax.stats.plateau import FEWEST_STEPS, has_levelled
from stoqjax.variational.ansatz import Ansatz
from stoqjax.variational.reconfiguration import Parameters, Reconfiguration, State
from stoqjax.variational.setup import random_spins

# The steps between two looks at the energy.
CHUNK_STEPS = 16
# The time step times the largest frequency, and the damping. Noise calls for caution in both.
_EXACT_SETTINGS, _SAMPLED_SETTINGS = (0.6, 1e-4), (0.4, 2e-2)
# Sampled steps are half as long after this many, and so on.
_SLOWING_STEPS = 150
_MAX_R_HAT, _MOST_MEASURING_STEPS = 1.1, 4096

Callback: TypeAlias = Callable[[dict[str, np.ndarray]], object]


class _Seen(NamedTuple):
    """The sum of the parameters, and the latest energies, newest last."""

    parameters: Parameters
    energies: Float[Array, "steps chains"]


@struct.dataclass
class _Watcher:
    def init(self, state: State) -> _Seen:
        energies = np.zeros((CHUNK_STEPS, len(state.energies)), state.energies.dtype)
        return _Seen(np.zeros_like(state.parameters), energies)

    def update(self, seen: _Seen, state: State) -> _Seen:
        energies = jnp.concatenate([seen.energies[1:], state.energies[None]])
        return _Seen(seen.parameters + state.parameters, energies)


class Descent:
    """`state` is the host's copy. During a run only its parameters follow, as means of chunks."""

    def __init__(
        self,
        seed: Seed,
        ansatz: Ansatz,
        state: State,
        stoquastic: Hamiltonian,
        runner: Runner,
        is_rbm: bool,
    ) -> None:
        self.seed, self.ansatz, self.state, self.runner = seed, ansatz, state, runner
        self.is_rbm, self.is_sampled, self.ones = is_rbm, state.spins is not None, ansatz.ones
        local, self.constant, self.unit, _ = scaled(stoquastic)
        rate, damping = _SAMPLED_SETTINGS if self.is_sampled else _EXACT_SETTINGS
        self.rate = rate * self.unit / max(site_scales(stoquastic).frequency.max(), self.unit)
        step = Reconfiguration(ansatz, local, working_precision(np.array(damping)))
        self._step, self._energies, self._runs = jax.device_put(step), np.zeros((2, 0)), 0

    @property
    def machine(self) -> RBM | DBM:
        dbm = bit_form(self.ansatz.layers(self.state.parameters.astype(float)))
        return RBM._from_layers(dbm) if self.is_rbm else dbm

    @property
    def steps(self) -> int:
        return self._energies.shape[1]

    def history(self) -> dict[str, np.ndarray]:
        energies, errors = self.unit * self._energies
        return {"step": np.arange(self.steps), "energy": self.constant + energies, "error": errors}

    def choose_count(self, max_steps: int) -> None:
        """Goes from the first number of ones to lower neighbours, judging each by a short fit."""
        first, ones, rng = self.state, self.ones, generator(self.seed, 1)
        assert ones is not None

        def restart(count: int) -> None:
            self.ones, self._energies = count, np.zeros((2, 0))
            self.state = first._replace(spins=self._fresh_spins(rng))

        @cache
        def energy(count: int) -> float:
            restart(count)
            self.descend(0.0, min(FEWEST_STEPS, max_steps), None)
            return self._energies[0, -CHUNK_STEPS:].mean()

        for step in (1, -1):
            while 0 <= ones + step <= self.ansatz.sizes[0] and energy(ones + step) < energy(ones):
                ones += step
        restart(ones)

    def descend(self, rtol: float, max_steps: int, callback: Callback | None) -> bool:
        """Whether the energy stopped falling. Sampled parameters end as a mean, to cut noise."""
        run, converged = self._start(self.runner, self.state, self.rate), False
        means: list[Parameters] = []
        while (steps := self.steps) < max_steps and not converged:
            if self.is_sampled:
                run.switch(self._step.at_rate(self.rate / (1 + steps / _SLOWING_STEPS)))
            mean, energies = self._observe(run, min(CHUNK_STEPS, max_steps - steps))
            noise = energies.std(axis=1) / math.sqrt(max(energies.shape[1] - 1, 1))
            self._energies = np.hstack([self._energies, [energies.mean(axis=1), noise]])
            means = [*means, mean][-max(1, self.is_sampled * steps // CHUNK_STEPS // 4) :]
            self.state = self.state._replace(parameters=np.mean(means, axis=0))
            history = self.history()
            converged = has_levelled(history["energy"], history["error"], rtol)
            if callback and callback(history):
                break
        last = run.finish()
        self.state = last._replace(parameters=self.state.parameters) if self.is_sampled else last
        return converged

    def measure(self, runner: Runner, rtol: float) -> Estimate:
        """Half of the chains start afresh, so that a basin which the others missed shows."""
        if self.state.spins is None:
            return self._estimate(self._observe(self._start(runner, self.state), 1)[1][0, 0], 0.0)
        spins = np.array(self.state.spins)
        spins[:, :, ::2] = self._fresh_spins(generator(self.seed, 2))[:, :, ::2]
        run = self._start(runner, self.state._replace(spins=spins))
        chunks: list[np.ndarray] = []
        while True:
            chunks += [self._observe(run, CHUNK_STEPS)[1] for _ in range(len(chunks) or 3)]
            found = summarise_draws(np.concatenate(chunks[len(chunks) // 3 :]))
            estimate, steps = self._estimate(found.mean[0], found.error[0]), found.draws
            is_precise = estimate.error <= rtol / 2 * abs(estimate.value)
            if found.r_hat[0] <= _MAX_R_HAT and (is_precise or steps >= self.steps / 2):
                # States too rare to be seen can still be off by a local frequency.
                unseen = self.unit / (steps * spins.shape[2])
                return Estimate(estimate.value, max(estimate.error, unseen))
            if steps > max(_MOST_MEASURING_STEPS, self.steps):
                raise NotConverged(
                    f"chains do not mix on the fitted state (R-hat is {found.r_hat[0]:.2f}), so "
                    "its energy is unknown; use method='exact' on a small system, or use measure",
                    self.machine,
                )

    def _fresh_spins(self, rng: np.random.Generator) -> Array:
        return random_spins(rng, replace(self.ansatz, ones=self.ones), len(self.state.energies))

    def _start(self, runner: Runner, state: State, rate: float = 0.0) -> Run:
        chains, n_sites = len(state.energies), self.ansatz.sizes[0]
        rows = chains if self.is_sampled else 2 ** sum(self.ansatz.sizes[::2])
        seed, self._runs = fork(self.seed, self._runs), self._runs + 1
        return runner.start(
            self._step.at_rate(rate),
            state,
            seed,
            _Watcher(),
            cost=rows * n_sites * sum(self.ansatz.sizes[1:]),
            billed=chains * n_sites,
            spread=Whole(chains),
        )

    def _observe(
        self, run: Run, count: int
    ) -> tuple[Parameters, Float[np.ndarray, "count chains"]]:
        """The mean parameters of so many steps, and their energies."""
        total, energies = run.observe(count)
        if not (np.isfinite(total).all() and np.isfinite(energies).all()):
            raise NotConverged(
                f"the descent diverged after step {self.steps}; use more samples, or begin from a "
                "machine with smaller weights",
                self.machine,
            )
        return total / count, energies[-count:].astype(float)

    def _estimate(self, value: float, error: float) -> Estimate:
        rounding = 4 * float(np.finfo(self.state.parameters.dtype).eps) * abs(value)
        total = self.unit * math.hypot(error, rounding)
        return Estimate(float(self.constant + self.unit * value), total)
