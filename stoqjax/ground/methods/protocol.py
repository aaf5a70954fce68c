"""What `measure` asks of a method, and what it hands over."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

from stoqjax.ground.result import Measurement
from stoqjax.machines import Machine
from stoqjax.quantum import Hamiltonian
from stoqjax.quantum.observables import Observables, Tolerance
from stoqjax.quantum.properties import Property
from stoqjax.quantum.scales import rough_energy
from stoqjax.runtime.random import Seed
from stoqjax.runtime.runner import Runner
from stoqjax.sampling import Samples

# By the observable's name. The energy always has one.
Tolerances = Mapping[str, Tolerance]

_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class Problem:
    """One call of `measure` or `shots`, in the basis with cured signs.

    The state is `exp(-beta H)`, or without `beta` the projection of the start on the lowest level
    that it overlaps. `ones`, if given, is a number of ones that H conserves, and only states with
    so many count. `method` and `guided` are as given.
    """

    stoquastic: Hamiltonian
    observables: Observables
    start: Machine | None
    seed: Seed
    method: str | None = None
    guided: bool | None = None
    beta: float | None = None
    ones: int | None = None
    _built: dict[tuple, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def n_sites(self) -> int:
        return self.stoquastic.n_sites

    def once(self, build: Callable[..., _Value], *arguments: Any) -> _Value:
        """`build(self, *arguments)`, made once for all the forecasts and runs that need it."""
        if (key := (build, *arguments)) not in self._built:
            self._built[key] = build(self, *arguments)
        return self._built[key]

    def relative(self, tolerance: Tolerance) -> float:
        """The energy's allowed error over the energy without its constant, which adds no noise."""
        mean, depth = rough_energy(self.stoquastic)
        return max(tolerance.at(np.array(mean - depth)) / depth, 1e-30) if depth else 1.0


class Method(Protocol):
    """`name` is the `method=` that allows it. It `is_sure` if its work is known beforehand."""

    name: str
    is_sure: bool

    def forecast(self, problem: Problem, tolerances: Tolerances) -> float:
        """The node updates that would take as long as a run, or infinity if it does not apply.

        A forecast of 0 is for work too small to compare or to checkpoint, and ends the choice.
        """

    def run(self, runner: Runner, problem: Problem, tolerances: Tolerances) -> Measurement:
        """Raise `NotConverged` to hand over to the next method, with any result in `.partial`."""


@runtime_checkable
class Shooting(Method, Protocol):
    """A method that can also draw measurements of every site in the Z basis."""

    def forecast_shots(self, problem: Problem, n: int) -> float:
        """Like `Method.forecast`."""

    def shots(self, runner: Runner, problem: Problem, n: int) -> Samples: ...


@runtime_checkable
class Knowing(Method, Protocol):
    """A method that can also give some `properties` of the observables. No other is handed any."""

    def knows(self, problem: Problem, wanted: Property) -> bool: ...
