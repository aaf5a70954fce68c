"""`fit_ground_state`: the RBM or DBM wavefunction of lowest energy."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoqjax.arrays import Array, positive_number, whole_number
from stoqjax.errors import InvalidInput
from stoqjax.machines import DBM, HBM, RBM, square
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.scales import symmetry_breaking
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.quantum.statevector import one_thread
from stoqjax.runtime.random import seed_of
from stoqjax.runtime.runner import Runner
from stoqjax.sampling import sample
from stoqjax.sampling.choice import check_method
from stoqjax.stats import Estimate
from stoqjax.storage import storable
from stoqjax.variational.descent import Descent
from stoqjax.variational.sectors import sample_with_count, with_count
from stoqjax.variational.setup import set_up


@storable
@dataclass(frozen=True, eq=False)
class FittedState:
    """`energy` is that of `wavefunction`, so the ground energy lies below it.

    Amplitudes are those after conjugating the sites `signs` by Z. `history` holds the "step",
    "energy" and "error" of each step. `converged` says whether the energy had stopped falling.
    """

    machine: RBM | DBM
    ones: int | None
    energy: Estimate
    history: dict[str, np.ndarray]
    signs: np.ndarray
    method: str
    converged: bool

    @property
    def wavefunction(self) -> RBM | DBM | HBM:
        """The fitted `machine`, confined to states with so many `ones` if that is set."""
        return self.machine if self.ones is None else with_count(self.machine.to_hbm(), self.ones)

    @property
    def distribution(self) -> HBM | RBM:
        """The machine whose output is proportional to the probability."""
        if self.ones is not None:
            return with_count(square(self.machine), self.ones)
        if not isinstance(psi := self.machine, RBM):
            return square(psi)
        weights = np.tile(np.asarray(psi.weights), 2)
        return RBM(weights, 2 * psi.visible_bias, np.tile(psi.hidden_bias, 2), 2 * psi.offset)

    def sample(self, key: Array, n: int) -> np.ndarray:
        """Bits (n, sites) from `distribution`, even where a fixed count would freeze its chains."""
        if self.ones is None:
            return np.asarray(sample(key, self.distribution, n).visible)
        return sample_with_count(key, square(self.machine), self.ones, whole_number(n, "n"))

    def __repr__(self) -> str:
        steps = f"steps={len(self.history['step'])}, converged={self.converged}"
        return f"FittedState(energy={self.energy}, {steps}, method={self.method!r})"


def fit_ground_state(
    key: Array,
    machine: RBM | DBM,
    hamiltonian: Hamiltonian,
    *,
    symmetry: Any = None,
    ones: int | None = None,
    rtol: float = 2e-5,
    max_steps: int = 2000,
    samples: int | None = None,
    method: str | None = None,
    callback: Callable[[dict[str, np.ndarray]], Any] | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> FittedState:
    """Lower the energy of the state whose amplitudes are the machine's output.

    Steps of stochastic reconfiguration go on until the last half of them gained less than `rtol`
    of the energy. `method` is "exact", a sum over all states, or "chains", with `samples` a step.
    `symmetry` is "translation", or permutations of the sites, by which weights are shared. `ones`
    fixes a conserved number of ones; by default chains search for the best.
    `callback(history)` is called every few steps, and ends the descent by returning True.
    """
    seed, rtol = seed_of(key), positive_number(rtol, "rtol")
    max_steps = whole_number(max_steps, "max_steps")
    check_method(method)
    stoquastic, signs = stoquastic_form(hamiltonian)
    dbm = machine.as_dbm() if isinstance(machine, RBM) else machine
    if not isinstance(dbm, DBM) or not dbm.weights or not all(dbm.sizes):
        raise InvalidInput("fit_ground_state needs an RBM or a DBM, with nodes in every layer")
    ansatz, state = set_up(seed, dbm, stoquastic, symmetry, ones, samples, method)
    with Runner(math.inf, progress, "fit_ground_state", checkpoint) as runner, one_thread():
        descent = Descent(seed, ansatz, state, stoquastic, runner)
        # Without a field, the first guess of half or none is hard to beat.
        if ones is None and ansatz.ones is not None and max_steps and symmetry_breaking(stoquastic):
            descent.choose_count(max_steps)
        converged = descent.run(rtol, max_steps, callback)
        energy = descent.measure(rtol)
    fitted: RBM | DBM = (dbm := descent.machine)
    if isinstance(machine, RBM):
        fitted = RBM.from_arrays(dbm.weights[0], dbm.biases[0], dbm.biases[1], dbm.offset)
    method = "exact" if state.spins is None else "chains"
    ones = descent.ansatz.ones
    return FittedState(fitted, ones, energy, descent.history(), signs, method, converged)
