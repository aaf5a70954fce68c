"""`measure`: ground-state expectation values with error bars."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stoqjax.arrays import Array, positive_number
from stoqjax.errors import InvalidInput, NotConverged
from stoqjax.ground.diagonalisation import measure_exactly
from stoqjax.machines import Machine
from stoqjax.qmc.projection.projection import Projection
from stoqjax.qmc.trial_states import check_start
from stoqjax.qmc.world_lines import ergodicity as reach
from stoqjax.qmc.world_lines.contraction import is_narrow
from stoqjax.qmc.world_lines.extrapolation import Extrapolation
from stoqjax.qmc.world_lines.runs import Ensembles, Level
from stoqjax.quantum import Hamiltonian, statevector
from stoqjax.quantum.imaginary_time import split
from stoqjax.quantum.observables import DEFAULT_RTOL, ENERGY, Observables, Tolerance
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.runtime.random import seed_of
from stoqjax.runtime.runner import Runner
from stoqjax.sampling.choice import check_method
from stoqjax.stats import Estimate
from stoqjax.storage import storable

ALWAYS_EXACT_SITES = 20
MAX_UPDATES = 1e11
# Node updates that take as long as diagonalising, per amplitude.
_UPDATES_PER_AMPLITUDE = 200
# Error bars between the energies of walkers and of world lines, past which the walkers are dropped.
_DISAGREEMENT = 4


@storable
class Choices(NamedTuple):
    """What was chosen for one observable, and the parts of its error (the largest, for an array).

    `step` is the finest of three, and `time` the total imaginary time of bra and ket. `r_hat` and
    `ess` are the worst over the runs that were combined. Guided walkers have a step of 0.
    """

    step: float
    time: float
    r_hat: float
    ess: float
    noise: float
    step_error: float
    time_error: float


@storable
@dataclass(frozen=True, eq=False)
class Measurement(Mapping[str, Estimate]):
    """Estimates by name. `method` is "exact", "chains" or "contraction".

    `guide` is the fitted wavefunction, if the energy came from guided walkers.
    """

    estimates: dict[str, Estimate]
    method: str
    choices: dict[str, Choices]
    updates: int
    guide: Machine | None = None

    def __getitem__(self, name: str) -> Estimate:
        return self.estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}: {estimate}" for name, estimate in self.items())
        return f"Measurement({listed}; method={self.method!r})"


def measure(
    key: Array,
    hamiltonian: Hamiltonian,
    observables: Mapping[str, Any] | None = None,
    rtol: float | Mapping[str, float] = DEFAULT_RTOL,
    *,
    atol: float | Mapping[str, float] | None = None,
    method: str | None = None,
    start: Machine | None = None,
    guided: bool | None = None,
    max_updates: float = MAX_UPDATES,
    progress: bool | None = None,
    checkpoint: str | os.PathLike | None = None,
) -> Measurement:
    """The ground-state energy and other observables, each with a one-sigma error.

    An observable is a `Hamiltonian`, or a `jax.numpy` function of one vector of bits. A tolerance
    is a number, for the energy, or a mapping by name; an error must meet `rtol` or `atol`.
    Observables without one are measured to about 2%. `method` is "exact" or "chains"; by default
    the cheaper is used. With `checkpoint`, a path, the same call resumes an interrupted run.

    `start` is a machine whose output replaces |+> as the first wavefunction. Where that is quicker,
    the energy comes from walkers guided by a fitted state; `guided` forces or forbids that.

    Raises `NotConverged` if chains do not mix, or would need more than `max_updates` node updates.
    """
    seed, limit = seed_of(key), positive_number(max_updates, "max_updates")
    check_method(method)
    stoquastic, signs = stoquastic_form(hamiltonian)
    n_sites = stoquastic.n_sites
    check_start(start, n_sites)
    wanted = Observables.read({} if observables is None else observables, n_sites, signs)
    tolerances = wanted.tolerances(rtol, atol)

    if guided and method == "exact":
        raise InvalidInput("guided=True asks for chains, so it cannot go with method='exact'")
    method = "chains" if guided else method
    can_fall_back = method is None and n_sites <= statevector.MAX_SITES
    if method == "chains" or (method is None and n_sites > ALWAYS_EXACT_SITES):
        if can_fall_back:
            limit = min(limit, _UPDATES_PER_AMPLITUDE * 2.0**n_sites)
        try:
            with Runner(limit, progress, "measure", checkpoint) as runner:
                lines = partial(Ensembles, seed, stoquastic, wanted, runner, method is None, start)
                walkers = Projection(stoquastic, tolerances[ENERGY], start, seed, runner)
                if guided or (guided is None and _is_quicker(walkers, wanted, method)):
                    return _guide(walkers, lines, wanted, tolerances, bool(guided))
                return _sample(lines(), tolerances)
        except NotConverged:
            if not can_fall_back:
                raise
    return Measurement(measure_exactly(stoquastic, wanted, start), "exact", {}, 0)


def _is_quicker(walkers: Projection, wanted: Observables, method: str | None) -> bool:
    if not walkers.is_possible:
        return False
    rtol, landscape = walkers.relative_tolerance, walkers.landscape
    is_loose = max(rtol, walkers.tolerance.rtol) >= DEFAULT_RTOL
    may_contract = is_loose and method is None and walkers.machine is None
    if may_contract and is_narrow(split(walkers.stoquastic)):
        return False  # Independent samples cannot be trapped.
    world_lines = reach.expected_updates(walkers.stoquastic, rtol)
    if world_lines == np.inf:
        return len(wanted.shapes) == 1
    # Loose tolerances come soon enough from world lines that other observables need anyway, and
    # whose cluster moves are the safer way through disorder and frustration.
    is_plain = landscape.is_tame and not (landscape.is_connected and landscape.is_disordered)
    if is_loose and (len(wanted.shapes) > 1 or not is_plain):
        return False
    return not landscape.is_rugged and walkers.expected_updates() < world_lines


def _guide(
    walkers: Projection,
    lines: Callable[[], Ensembles],
    wanted: Observables,
    tolerances: dict[str, Tolerance],
    insist: bool,
) -> Measurement:
    """The energy from walkers, and the rest from world lines, which also take over on failure."""
    try:
        found = walkers.run()
    except NotConverged as failure:
        if insist:
            raise
        try:
            return _sample(lines(), tolerances)
        except NotConverged as error:
            raise NotConverged(f"{error}. Before that, {failure}", error.partial) from None
    energy, rest = Estimate(found.value, found.error), Measurement({}, "chains", {}, 0)
    if len(wanted.shapes) > 1:
        loose = Tolerance(max(DEFAULT_RTOL, tolerances[ENERGY].rtol), tolerances[ENERGY].atol)
        ensembles = lines()
        rest = _sample(ensembles, tolerances | {ENERGY: loose})
        apart = abs(rest[ENERGY].value - energy.value)
        if apart > _DISAGREEMENT * np.hypot(rest[ENERGY].error, energy.error):
            return _sample(ensembles, tolerances)
    choice = Choices(0.0, found.time, found.r_hat, found.ess, found.noise, 0.0, found.bias)
    return Measurement(
        rest.estimates | {ENERGY: energy},
        rest.method,
        rest.choices | {ENERGY: choice},
        walkers.runner.spent,
        found.guide,
    )


def _sample(ensembles: Ensembles, tolerances: dict[str, Tolerance]) -> Measurement:
    observables = ensembles.observables
    searches: dict[str, Extrapolation] = {}
    level = Level(-1, max(ensembles.shortest_length, 1))
    for name in observables.shapes:
        if searches:  # The energy comes first, and the time that it needed is a lower bound.
            level = Level(-1, searches[ENERGY].level.length)
        entries = observables.entries(name)
        searches[name] = Extrapolation(ensembles, entries, level, tolerances.get(name))
        try:
            searches[name].run()
        except NotConverged as error:
            raise NotConverged(
                f"{name}: {error}. Near a value of zero, give atol in place of rtol"
                if _is_near_zero(searches[name])
                else f"{name}: {error}",
                _collect(ensembles, searches),
            ) from None
    return _collect(ensembles, searches)


def _is_near_zero(search: Extrapolation) -> bool:
    reading = search.reading
    return reading is not None and np.abs(reading.value).max() < 10 * reading.error.max()


def _collect(ensembles: Ensembles, searches: dict[str, Extrapolation]) -> Measurement:
    estimates, choices = {}, {}
    for name, search in searches.items():
        if reading := search.reading:
            shape = ensembles.observables.shapes[name]
            estimates[name] = Estimate.shaped(reading.value, reading.error, shape)
            summaries = [ensembles.built[level].run.summary() for level in reading.weights]
            finest = max(reading.weights)
            figures = (
                ensembles.time(finest) / ensembles.n_steps(finest),
                ensembles.time(finest),
                max(summary.r_hat[search.entries].max() for summary in summaries),
                min(summary.ess[search.entries].min() for summary in summaries),
                *(part.max() for part in (reading.noise, reading.step.size, reading.time.size)),
            )
            choices[name] = Choices(*map(float, figures))
    method = "contraction" if ensembles.contracts else "chains"
    return Measurement(estimates, method, choices, ensembles.runner.spent)
