"""`measure`: ground-state expectation values with error bars."""

import math
import os
from collections.abc import Mapping

from stoqjax.arrays import Key, positive_number
from stoqjax.errors import InvalidInput, NotConverged, NotSaved
from stoqjax.ground.methods import METHODS, WORLD_LINES
from stoqjax.ground.methods.protocol import Method, Problem, Tolerances
from stoqjax.ground.result import Choices, Measurement
from stoqjax.machines import Machine
from stoqjax.qmc.trial_states import check_start
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.observables import DEFAULT_RTOL, Function, Observables
from stoqjax.quantum.signs import stoquastic_form
from stoqjax.runtime.random import seed_of
from stoqjax.runtime.runner import Runner

__all__ = ["MAX_UPDATES", "Choices", "Measurement", "measure"]

MAX_UPDATES = 1e11


def measure(
    key: Key,
    hamiltonian: Hamiltonian,
    observables: Mapping[str, Hamiltonian | Function] | None = None,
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
    if method not in (names := (None, *dict.fromkeys(known.name for known in METHODS))):
        raise InvalidInput(f"method must be one of {names}, not {method!r}")
    if guided and method not in (None, "chains"):
        raise InvalidInput(f"guided=True asks for chains, so it cannot go with method={method!r}")
    stoquastic, signs = stoquastic_form(hamiltonian)
    check_start(start, stoquastic.n_sites)
    wanted = Observables.read({} if observables is None else observables, stoquastic.n_sites, signs)
    problem = Problem(stoquastic, wanted, start, seed, "chains" if guided else method, guided)
    tolerances = wanted.tolerances(rtol, atol)

    ranked = _ranked(problem, tolerances)
    if ranked[0][0] == 0:
        return ranked[0][1].run(Runner(), problem, tolerances)
    with Runner(limit, progress, "measure", checkpoint) as runner:
        return _first_to_succeed(ranked, runner, problem, tolerances)


def _ranked(problem: Problem, tolerances: Tolerances) -> list[tuple[float, Method]]:
    """The methods to try in turn, with their forecasts."""
    allowed, ranked = [m for m in METHODS if problem.method in (None, m.name)], []
    for method in allowed:
        if (work := method.forecast(problem, tolerances)) == 0:
            return [(work, method)]
        if work < math.inf:
            ranked.append((work, method))
    # Monte Carlo often beats its forecast, so it is tried first, on a sure method's budget.
    ranked.sort(key=lambda entry: (entry[1].is_sure, entry[0]))
    # If none applies, one is run so that it says why.
    return ranked or [(math.inf, allowed[0] if problem.method else WORLD_LINES)]


def _first_to_succeed(
    ranked: list[tuple[float, Method]], runner: Runner, problem: Problem, tolerances: Tolerances
) -> Measurement:
    limit, causes, partial = runner.limit, [], None
    sure_work = min((work for work, method in ranked if method.is_sure), default=math.inf)
    for _, method in ranked:
        runner.limit = limit if method.is_sure else min(limit, sure_work)
        try:
            return method.run(runner, problem, tolerances)
        except NotSaved as error:
            error.partial = error.partial or partial
            raise
        except NotConverged as error:
            causes.append(str(error))
            partial = error.partial or partial
    raise NotConverged(". Before that, ".join(dict.fromkeys(reversed(causes))), partial)
