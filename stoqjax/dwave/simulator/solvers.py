"""Solver definitions: a perfect chip with D-Wave's documented limits, or a recorded one."""

import json
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from stoqjax.arrays import whole_number
from stoqjax.dwave.adapter.lattices import LATTICES
from stoqjax.dwave.adapter.limits import TYPICAL_TIMING
from stoqjax.errors import InvalidInput, TooLarge

_LARGEST_SIZE = 32
_COMMON = {
    "category": "qpu",
    "supported_problem_types": ["ising", "qubo"],
    "j_range": [-1.0, 1.0],
    "extended_j_range": [-2.0, 1.0],
    "num_reads_range": [1, 10_000],
    "problem_run_duration_range": [0.0, 1e6],
    "annealing_time_range": [0.5, 2000.0],
    "default_annealing_time": 20.0,
    "max_anneal_schedule_points": 12,
    "programming_thermalization_range": [0.0, 10_000.0],
    "readout_thermalization_range": [0.0, 10_000.0],
    "problem_timing_data": TYPICAL_TIMING,
}
_FAMILIES: dict[str, tuple[list[int], dict[str, Any]]] = {
    "pegasus": ([16], {"h_range": [-4.0, 4.0], "per_qubit_coupling_range": [-18.0, 15.0]}),
    "zephyr": ([12, 4], {"h_range": [-6.0, 6.0], "per_group_coupling_range": [-13.0, 10.0]}),
}

Solver = str | os.PathLike[str] | Mapping[str, Any]


def solver_properties(solver: Solver, size: int | None) -> dict[str, Any]:
    if isinstance(solver, str) and solver in _FAMILIES:
        least = 1 + (solver == "pegasus")
        return _perfect_chip(solver, size if size is None else whole_number(size, "size", least))
    if size is not None:
        raise InvalidInput(f"size belongs to the perfect chips, {' and '.join(_FAMILIES)}")
    try:
        recorded = solver if isinstance(solver, Mapping) else _read(solver)
        properties = dict(recorded.get("properties", recorded))
        qubits = set(properties["qubits"])
        if not all(a in qubits and b in qubits for a, b in properties["couplers"]):
            raise ValueError("a coupler joins a qubit that is not listed")
    except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError) as error:
        raise InvalidInput(
            "the solver must be 'pegasus', 'zephyr', or a solver's properties with 'qubits' and "
            f"'couplers', as a mapping or a JSON file ({type(error).__name__}: {error})"
        ) from None
    return _COMMON | {"h_range": [-4.0, 4.0]} | properties


def _read(path: str | os.PathLike[str]) -> Any:
    with open(os.fspath(path), encoding="utf-8-sig") as file:
        return json.load(file)


@lru_cache(maxsize=4)
def _perfect_chip(family: str, size: int | None) -> dict[str, Any]:
    shape, limits = _FAMILIES[family]
    if size is not None:
        shape = [size, *shape[1:]]
    if shape[0] > _LARGEST_SIZE:
        raise TooLarge(f"size {size} is past the limit of {_LARGEST_SIZE}")
    graph = LATTICES[family].build(*shape, data=False)
    return {
        **_COMMON,
        **limits,
        "chip_id": f"{family.title()} {shape[0]}",
        "topology": {"type": family, "shape": shape},
        "num_qubits": max(graph) + 1,
        "qubits": sorted(graph),
        "couplers": list(graph.edges),
    }
