"""Any dimod sampler, seen as a graph, a set of limits and a way to run one job."""

import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import dimod
import numpy as np
from dwave.cloud import Client
from jaxtyping import Int

from stoqjax.arrays import Static
from stoqjax.dwave.adapter.limits import Limits, lattice_of
from stoqjax.errors import InvalidInput

# Composites with these attributes or parameters embed, rescale, gauge or split a job. We do that.
_REPLACED_ATTRIBUTES = "embeddings", "largest_clique"
_REPLACED_PARAMETERS = {"chain_strength", "bias_range", "spin_reversal_variables", "components"}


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
    """`graph` is None if the sampler takes any model. `embedding` is that of a fixed composite.

    `client` is Ocean's connection, if the jobs go to D-Wave's cloud.
    """

    def __init__(self, sampler: dimod.Sampler) -> None:
        if isinstance(sampler, type) or not is_sampler(sampler):
            raise InvalidInput(f"expected a dimod sampler, not {sampler!r:.60}")
        layers = [sampler]
        while (child := _child(layers[-1])) is not None:
            layers.append(child)
        if _is_hybrid(sampler):
            refuse_hybrid(type(layers[-1]).__name__)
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
        self.parameters = _parameters(self.sampler)
        client = getattr(layers[-1], "client", None)
        self.client = client if isinstance(client, Client) and "label" in self.parameters else None
        structured = (layer for layer in layers if getattr(layer, "nodelist", None) is not None)
        self.graph = _working_graph(next(structured, None), properties.get("topology") or {})

    def submit(
        self, bqm: dimod.BinaryQuadraticModel, reads: int, seed: int, parameters: Mapping[str, Any]
    ) -> dimod.SampleSet:
        """One job, with nothing rescaled or merged where the sampler allows that."""
        wanted = {"num_reads": reads, "auto_scale": False, "answer_mode": "raw", "seed": seed}
        ours = {name: value for name, value in wanted.items() if name in self.parameters}
        return self.sampler.sample(bqm, **ours, **parameters)

    def may_have_queued(self, failed: dimod.SampleSet | None) -> bool:
        """Whether the server took a job before it failed. A composite may hide the job's id."""
        if self.client is None:
            return False
        if getattr(self.sampler, "client", None) is not self.client:
            return True
        return failed is not None and failed.wait_id(timeout=0) is not None


def is_sampler(source: object) -> bool:
    """A data frame has a `sample` method too."""
    return callable(getattr(source, "sample", None)) and not hasattr(source, "__array__")


def refuse_hybrid(name: str) -> NoReturn:
    raise InvalidInput(
        f"{name} is a hybrid solver: it returns one optimised state a job, bills seconds for each "
        "and gives no samples; use a QPU, such as DWaveSampler(), or stoqjax.sample"
    )


def _is_hybrid(layer: dimod.Sampler) -> bool:
    properties = getattr(layer, "properties", None)
    while isinstance(properties, Mapping):
        if properties.get("category") == "hybrid" or "minimum_time_limit" in properties:
            return True
        properties = properties.get("child_properties")
    children = getattr(layer, "children", None) or filter(None, [_child(layer)])
    # Ocean's own hybrid workflows call a QPU that is not among their children.
    return "qpu_sampler" in _parameters(layer) or any(map(_is_hybrid, children))


def _parameters(layer: dimod.Sampler) -> set[str]:
    named = inspect.signature(layer.sample).parameters if hasattr(layer, "sample") else ()
    return {*(getattr(layer, "parameters", None) or ()), *named}


def _child(sampler: dimod.Sampler) -> dimod.Sampler | None:
    children = getattr(sampler, "children", None)
    return children[0] if children else getattr(sampler, "child", None)


def _is_replaced(layer: dimod.Sampler) -> bool:
    has_attribute = any(hasattr(layer, name) for name in _REPLACED_ATTRIBUTES)
    return has_attribute or not _REPLACED_PARAMETERS.isdisjoint(_parameters(layer))


def _working_graph(sampler: Any, topology: Mapping[str, Any]) -> WorkingGraph | None:
    if sampler is None:
        return None
    qubits = list(sampler.nodelist)
    position = {qubit: at for at, qubit in enumerate(qubits)}
    ends = [position[end] for coupler in sampler.edgelist for end in coupler]
    couplers = np.array(ends, np.int32).reshape(-1, 2)
    return WorkingGraph(qubits, couplers, *lattice_of(topology, qubits))
