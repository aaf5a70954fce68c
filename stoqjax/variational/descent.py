"""The host loop of a variational fit: its schedule, when it stops, and the final energy."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import jax
import numpy as np

from stoqjax.arrays import Array
from stoqjax.errors import NotConverged
from stoqjax.machines import DBM
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.local_energy import scaled
from stoqjax.quantum.scales import site_scales
from stoqjax.runtime.ops import working_precision
from stoqjax.runtime.random import fork
from stoqjax.runtime.runner import Runner
from stoqjax.stats import Estimate
from stoqjax.stats.chains import summarise_draws
from stoqjax.variational.ansatz import Ansatz, bit_form
from stoqjax.variational.reconfiguration import CHUNK_STEPS, State, Task, descend
from stoqjax.variational.setup import random_spins

# The time step times the largest frequency, and the damping. Noise calls for caution in both.
_EXACT_SETTINGS, _SAMPLED_SETTINGS = (0.6, 1e-4), (0.4, 2e-2)
# Sampled steps are half as long after this many, and so on.
_SLOWING_STEPS = 150
_FEWEST_STEPS = 96
_MAX_R_HAT, _MOST_MEASURING_STEPS = 1.1, 4096


class Descent:
    def __init__(
        self, seed: Array, ansatz: Ansatz, state: State, stoquastic: Hamiltonian, runner: Runner
    ) -> None:
        self.seed, self.ansatz, self.state, self.runner = seed, ansatz, state, runner
        local, self.constant, self.unit, _ = scaled(stoquastic)
        rate, self.damping = _EXACT_SETTINGS if state.spins is None else _SAMPLED_SETTINGS
        self.rate = rate * self.unit / max(site_scales(stoquastic).frequency.max(), self.unit)
        self.energies = np.zeros((2, 0))
        self._placed = jax.device_put((ansatz, local))
        self._replay = runner.log(seed, ansatz, local, state).replay

    @property
    def machine(self) -> DBM:
        return bit_form(self.ansatz.layers(self.state.parameters.astype(float)))

    def history(self) -> dict[str, np.ndarray]:
        energies, errors = self.unit * self.energies
        return {"step": np.arange(len(errors)), "energy": self.constant + energies, "error": errors}

    def choose_count(self, max_steps: int) -> None:
        """Goes from the first number of ones to lower neighbours, judging each by a short fit."""
        first, ones = self.state, self.ansatz.ones
        assert ones is not None
        assert first.spins is not None
        rng, chains = np.random.default_rng(fork(self.seed, 0, 2)), first.spins.shape[2]

        def restart(count: int) -> None:
            self.ansatz, self.energies = replace(self.ansatz, ones=count), np.zeros((2, 0))
            self.state = first._replace(spins=random_spins(rng, self.ansatz, chains))

        @cache
        def energy(count: int) -> float:
            restart(count)
            self.run(0.0, min(_FEWEST_STEPS, max_steps), None)
            return self.energies[0, -CHUNK_STEPS:].mean()

        for step in (1, -1):
            while 0 <= ones + step <= self.ansatz.sizes[0] and energy(ones + step) < energy(ones):
                ones += step
        restart(ones)

    def run(self, rtol: float, max_steps: int, callback: Callable | None) -> bool:
        """Whether the energy stopped falling. Sampled parameters end as a mean, to cut noise."""
        means: list[np.ndarray] = []
        converged, is_sampled = False, self.state.spins is not None
        while (steps := self.energies.shape[1]) < max_steps and not converged:
            rate = self.rate / (1 + is_sampled * steps / _SLOWING_STEPS)
            mean, energies = self._advance(min(CHUNK_STEPS, max_steps - steps), rate)
            noise = energies.std(axis=1) / math.sqrt(max(energies.shape[1] - 1, 1))
            self.energies = np.concatenate([self.energies, [energies.mean(axis=1), noise]], axis=1)
            means = [*means, mean][-max(1, steps // CHUNK_STEPS // 4) :]
            converged = self._has_levelled(rtol)
            if callback and callback(self.history()):
                break
        if is_sampled and means:
            self.state = self.state._replace(parameters=np.mean(means, axis=0))
        return converged

    def measure(self, rtol: float) -> Estimate:
        """Half of the chains start afresh, so that a basin which the others missed shows."""
        if self.state.spins is None:
            return self._estimate(self._advance(1, 0.0)[1][0, 0], 0.0)
        spins, rng = np.array(self.state.spins), np.random.default_rng(fork(self.seed, 0, 1))
        spins[:, :, ::2] = random_spins(rng, self.ansatz, spins.shape[2])[:, :, ::2]
        self.state = self.state._replace(spins=spins)
        chunks: list[np.ndarray] = []
        while True:
            chunks += [self._advance(CHUNK_STEPS, 0.0)[1] for _ in range(len(chunks) or 3)]
            found = summarise_draws(np.concatenate(chunks[len(chunks) // 3 :]))
            estimate, steps = self._estimate(found.mean[0], found.error[0]), found.draws
            is_precise = estimate.error <= rtol / 2 * abs(estimate.value)
            if found.r_hat[0] <= _MAX_R_HAT and (is_precise or steps >= self.energies.shape[1] / 2):
                # States too rare to be seen can still be off by a local frequency.
                unseen = self.unit / (steps * spins.shape[2])
                return Estimate(estimate.value, max(estimate.error, unseen))
            if steps > max(_MOST_MEASURING_STEPS, self.energies.shape[1]):
                raise NotConverged(
                    f"chains do not mix on the fitted state (R-hat is {found.r_hat[0]:.2f}), so "
                    "its energy is unknown; use method='exact' on a small system, or use measure",
                    self.machine,
                )

    def _has_levelled(self, rtol: float) -> bool:
        """Compares the second quarter of the steps with the last."""
        if (size := self.energies.shape[1] // 4) < _FEWEST_STEPS // 4:
            return False
        quarters = np.stack([self.energies[:, size : 2 * size], self.energies[:, -size:]])
        (before, now), doubt = quarters[:, 0].mean(axis=1), np.linalg.norm(quarters[:, 1]) / size
        return bool(abs(before - now) + doubt <= rtol * abs(now + self.constant / self.unit))

    def _advance(self, count: int, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """The mean parameters of these steps, and their energies (steps, chains)."""

        def compute(number: int) -> tuple[tuple, tuple]:
            pace, damping = working_precision(np.array([rate, self.damping]))
            ansatz, local = self._placed
            task = Task(ansatz, local, fork(self.seed, number), np.int32(count), pace, damping)
            state, mean, energies = jax.device_get(descend(task, self.state))
            if not (np.isfinite(state.parameters).all() and np.isfinite(energies).all()):
                raise NotConverged(
                    f"the descent diverged after step {self.energies.shape[1]}; use more samples, "
                    "or begin from a machine with smaller weights",
                    self.machine,
                )
            return (mean, energies[:count]), tuple(state)

        (mean, energies), state = self._replay((count, rate), compute)
        self.state = self.state if state is None else State(*state)
        self.runner.spend(energies.size * self.ansatz.sizes[0])
        return mean, energies.astype(float)

    def _estimate(self, value: float, error: float) -> Estimate:
        rounding = 4 * float(np.finfo(self.state.parameters.dtype).eps) * abs(value)
        total = self.unit * math.hypot(error, rounding)
        return Estimate(float(self.constant + self.unit * value), total)
