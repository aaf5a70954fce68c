"""What a solver accepts and how long it takes, read from its `properties`."""

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from dwave.cloud.solver import StructuredSolver
from scipy import sparse

from stoqjax.arrays import Array, real_array
from stoqjax.dwave.adapter.schedules import TIME_DECIMALS, checked_schedule
from stoqjax.errors import InvalidInput

# Rounded from an Advantage2 system. It stands in where a solver states no timing of its own.
TYPICAL_TIMING = {
    "version": "1.0.0",
    "typical_programming_time": 33600.0,
    "default_programming_thermalization": 1000.0,
    "default_annealing_time": 20.0,
    "default_readout_thermalization": 0.0,
    "readout_time_model": "pwl_log_log",
    "readout_time_model_parameters": [0, 0.86, 1.64, 2.53, 3.66, 1.37, 1.65, 1.79, 1.99, 1.99],
    "qpu_delay_time_per_sample": 60.6,
    "decorrelation_max_nominal_anneal_time": 2000.0,
    "decorrelation_time_range": [500.0, 10000.0],
    "reverse_annealing_with_reinit_prog_time_delta": 0.0,
    "reverse_annealing_without_reinit_prog_time_delta": 28.2,
    "reverse_annealing_with_reinit_delay_time_delta": -44.5,
    "reverse_annealing_without_reinit_delay_time_delta": -41.5,
}

DELAY = "reduce_intersample_correlation"
_ANY = (-math.inf, math.inf)
_TIMES = "annealing_time", "programming_thermalization", "readout_thermalization"


def lattice_of(
    topology: Mapping[str, Any], qubits: Sequence[Hashable]
) -> tuple[str | None, tuple[int, ...]]:
    """The family and shape of a solver's lattice, if they tell where each of its qubits lies."""
    shape = tuple(topology.get("shape") or ())
    is_known = shape and all(isinstance(qubit, int | np.integer) for qubit in qubits)
    return (topology.get("type"), shape) if is_known else (None, ())


def _zephyr_halves(qubits: np.ndarray, others: np.ndarray, m: int, tile: int = 4) -> np.ndarray:
    """The half of each qubit that the other one couples to.

    These are the groups of `dwave.system.coupling_groups`, whose import takes most of a second.
    """
    (u, _, _, j, z), (u2, w2, _, j2, z2) = (
        np.unravel_index(part, (2, 2 * m + 1, tile, 2, m)) for part in (qubits, others)
    )
    return np.select([u != u2, j != j2], [2 * z + j + 1 - w2, z + j - z2], (z2 - z) // 2) % 2


def _plain(value: Any) -> Any:
    """Ocean's checks and its JSON know no arrays."""
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


class Limits:
    """Whatever the properties leave out is unlimited."""

    def __init__(self, properties: Mapping[str, Any]) -> None:
        self.properties = properties
        self.h_range = self._range("h_range")
        self.j_range = self._range("extended_j_range", "j_range")
        self.sum_range = self._range("per_group_coupling_range", "per_qubit_coupling_range")
        self.max_reads = self._range("num_reads_range")[1]
        self.max_seconds = self._range("problem_run_duration_range")[1] * 1e-6
        is_limited = self.j_range != _ANY or self.max_seconds < math.inf
        self.is_qpu = is_limited or properties.get("category") == "qpu"

    def _range(self, *names: str) -> tuple[float, float]:
        stated = (tuple(self.properties[name]) for name in names if self.properties.get(name))
        return next(stated, _ANY)

    def checked(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The parameters as the solver will use them: plain numbers and lists, times rounded."""
        plain = {name: _plain(value) for name, value in parameters.items() if value is not None}
        is_fast = bool(plain.get("fast_anneal"))
        for name in _TIMES:
            if (value := plain.get(name)) is None:
                continue
            is_anneal = name == "annealing_time"
            if is_anneal and not is_fast and isinstance(value, float):
                value = plain[name] = round(value, TIME_DECIMALS)
            self._check_time(name, value, is_anneal and is_fast)
        if is_fast and "h_gain_schedule" in plain:
            raise InvalidInput("fast_anneal allows no h_gain_schedule; drop one of them")
        if "anneal_schedule" in plain:
            if "annealing_time" in plain:
                raise InvalidInput("give annealing_time or anneal_schedule, not both")
            if is_fast:
                points = real_array(plain["anneal_schedule"], "anneal_schedule")
                if points.shape != (2, 2) or points[0].any() or points[1, 1] != 1:
                    raise InvalidInput("with fast_anneal, anneal_schedule must be [(0, 0), (t, 1)]")
                self._check_time("the end of anneal_schedule", float(points[1, 0]), True)
            else:
                points = plain["anneal_schedule"]
                plain["anneal_schedule"] = checked_schedule(points, self.properties)
        return plain

    def _check_time(self, name: str, value: object, is_fast: bool) -> None:
        low, high = self._range("fast_anneal_time_range" if is_fast else f"{name}_range")
        if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
            raise InvalidInput(f"{name} must be {low:g} to {high:g} microseconds, not {value}")

    def delay(self, parameters: Mapping[str, Any]) -> float:
        """The seconds that `reduce_intersample_correlation` would add between two reads."""
        on, off = (self.seconds(1, 1, {**parameters, DELAY: flag}) for flag in (True, False))
        return on - off

    def seconds(self, n_qubits: int, reads: int, parameters: Mapping[str, Any]) -> float:
        """The QPU access time of one job by Ocean's model."""
        given = {**parameters, "num_reads": reads}
        return 1e-6 * float(self._timer.estimate_qpu_access_time(max(n_qubits, 1), **given))

    @cached_property
    def _timer(self) -> StructuredSolver:
        """An unconnected solver with this one's timing."""
        stated = {
            "problem_timing_data": self.properties.get("problem_timing_data") or TYPICAL_TIMING,
            "supported_problem_types": ["ising"],
            "qubits": [],
            "couplers": [],
        }
        definition = {"status": "OFFLINE", "description": "", "avg_load": 0, "properties": stated}
        return StructuredSolver(None, definition | {"identity": {"name": "timing model"}})

    def most_reads(self, n_qubits: int, parameters: Mapping[str, Any]) -> float:
        """Of one job. A little time is kept in hand, because the model is an estimate."""
        if self.max_seconds == math.inf:
            return self.max_reads
        fixed, one = (self.seconds(n_qubits, reads, parameters) for reads in (0, 1))
        return min(self.max_reads, max(1, int((0.98 * self.max_seconds - fixed) / (one - fixed))))

    def coupling_sums(self, qubits: Sequence[Hashable], couplers: np.ndarray) -> sparse.csr_array:
        """The matrix from the couplings to those sums of them that are limited."""
        count, rows = len(couplers), couplers.ravel()
        family, size = lattice_of(self.properties.get("topology") or {}, qubits)
        if "per_group_coupling_range" in self.properties and family == "zephyr":
            ends = np.array(qubits, int)[couplers]
            rows = 2 * rows + _zephyr_halves(ends.ravel(), ends[:, ::-1].ravel(), *size)
        columns = np.repeat(np.arange(count), 2)
        shape = rows.max(initial=0) + 1, count
        return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)

    def loads(self, h: Array, J: Array, sums: Array) -> dict[str, float]:
        """The share of each range that is used. `auto_scale` divides a problem by the largest."""
        return {
            name: float(max(values.min(initial=0) / low, values.max(initial=0) / high))
            for name, values, (low, high) in (
                ("h", h, self.h_range),
                ("J", J, self.j_range),
                ("the summed coupling", sums, self.sum_range),
            )
        }
