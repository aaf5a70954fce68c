"""Any dimod sampler, seen as a graph, a set of limits and a way to run one job."""

import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dimod
import numpy as np
from jaxtyping import Int

from stoqjax.arrays import Static
from stoqjax.dwave.adapter.limits import Limits, lattice_of
from stoqjax.errors import InvalidInput

# Composites with these attributes or parameters embed, rescale or gauge, which is our job here.
_REPLACED_ATTRIBUTES = "embeddings", "largest_clique"
_REPLACED_PARAMETERS = {"chain_strength", "bias_range", "spin_reversal_variables"}


@dataclass(frozen=True, eq=False, repr=False)
class WorkingGraph(Static):
    """`couplers` are pairs of positions in `qubits`. `family` is None on an unknown lattice."""

    qubits: list[Hashable]
    couplers: Int[np.ndarray, "couplers 2"]
    family: str | None
    shape: tuple[int, ...]

    @cached_property
    def positions(self) -> dict[Hashable, int]:
        return {qubit: position for position, qubit in enumerate(self.qubits)}


class Device:
    """`graph` is None if the sampler takes any model. `embedding` is that of a fixed composite."""

    def __init__(self, sampler: dimod.Sampler) -> None:
        if isinstance(sampler, type) or not callable(getattr(sampler, "sample", None)):
            raise InvalidInput(f"expected a dimod sampler, not {sampler!r:.60}")
        layers = [sampler]
        while (child := _child(layers[-1])) is not None:
            layers.append(child)
        replaced = [depth for depth, layer in enumerate(layers[:-1]) if _is_replaced(layer)]
        fixed = (getattr(layers[depth], "embedding", None) for depth in replaced)
        self.embedding = next((found for found in fixed if found), None)
        layers = layers[max(replaced, default=-1) + 1 :]
        self.sampler = layers[0]
        properties: dict[str, Any] = {}
        for layer in reversed(layers):
            properties |= getattr(layer, "properties", None) or {}
        self.limits = Limits(properties)
        self.name = str(properties.get("chip_id", type(layers[-1]).__name__))
        self.is_simulated = bool(properties.get("simulated"))
        self.parameters = {
            *(getattr(self.sampler, "parameters", None) or ()),
            *inspect.signature(self.sampler.sample).parameters,
        }
        structured = (layer for layer in layers if getattr(layer, "nodelist", None) is not None)
        self.graph = _working_graph(next(structured, None), properties.get("topology") or {})

    def run(
        self, bqm: dimod.BinaryQuadraticModel, reads: int, seed: int, parameters: Mapping[str, Any]
    ) -> dimod.SampleSet:
        """One job, with nothing rescaled or merged where the sampler allows that."""
        wanted = {"num_reads": reads, "auto_scale": False, "answer_mode": "raw", "seed": seed}
        ours = {name: value for name, value in wanted.items() if name in self.parameters}
        sampleset = self.sampler.sample(bqm, **ours, **parameters)
        sampleset.resolve()  # A server's errors appear only now.
        return sampleset


def _child(sampler: dimod.Sampler) -> dimod.Sampler | None:
    children = getattr(sampler, "children", None)
    return children[0] if children else getattr(sampler, "child", None)


def _is_replaced(layer: dimod.Sampler) -> bool:
    parameters = getattr(layer, "parameters", None) or ()
    return any(hasattr(layer, name) for name in _REPLACED_ATTRIBUTES) or any(
        name in parameters for name in _REPLACED_PARAMETERS
    )


def _working_graph(sampler: Any, topology: Mapping[str, Any]) -> WorkingGraph | None:
    if sampler is None:
        return None
    qubits = list(sampler.nodelist)
    position = {qubit: at for at, qubit in enumerate(qubits)}
    ends = [position[end] for coupler in sampler.edgelist for end in coupler]
    couplers = np.array(ends, np.int32).reshape(-1, 2)
    return WorkingGraph(qubits, couplers, *lattice_of(topology, qubits))
