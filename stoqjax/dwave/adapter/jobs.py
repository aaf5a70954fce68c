"""Legal jobs on one device: gauges, ranges and chains, and reads back in the order of the nodes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import dimod
import numpy as np
from jaxtyping import Bool, Int8

from stoqjax.dwave.adapter.device import Device
from stoqjax.dwave.adapter.embedding import find_chains, given_chains
from stoqjax.dwave.adapter.layout import Layout
from stoqjax.dwave.adapter.settings import Settings
from stoqjax.dwave.adapter.transport import Transport
from stoqjax.dwave.reads.energies import Bits, distinct_rows, idle_nodes, scaled
from stoqjax.dwave.reads.records import sampleset_bits
from stoqjax.errors import InvalidInput, NotConverged, TooLarge
from stoqjax.machines import Ising

_GAUGES_TRIED = 16


class Job(NamedTuple):
    """`bits` are voted where they are not `intact`.

    A listing holds every state once, as an exhaustive solver gives them.
    """

    bits: Int8[np.ndarray, "copies reads nodes"]
    intact: Bool[np.ndarray, "copies reads"]
    scale: float
    strength: float
    gauge: bytes
    in_time_order: bool
    is_listing: bool

    def usable(self, vote: bool) -> list[Bits]:
        """The reads of each copy."""
        return [b if vote else b[kept] for b, kept in zip(self.bits, self.intact, strict=True)]


class Jobs:
    """Runs models with the topology of `ising`, and counts what they cost."""

    def __init__(self, device: Device, ising: Ising, settings: Settings) -> None:
        self.device, self.settings = device, settings
        self.layout = _layout(device, ising, settings)
        self.transport = Transport(device, len(self.layout.qubits), settings)
        self.parameters = self.transport.parameters
        self.uses_gauges = (
            device.graph is not None if settings.gauges is None else settings.gauges > 0
        )
        self.count = self.reads = 0
        self.strength = 0.0
        # The gauge that would complete a pair, if one is open.
        self.opposite: list[np.ndarray] = []

    @property
    def seconds(self) -> float:
        return self.transport.budget.spent

    @property
    def most_reads(self) -> float:
        return self.device.limits.most_reads(len(self.layout.qubits), self.parameters)

    def estimate(self, reads: float, jobs: int = 1) -> float:
        """The QPU seconds of so many reads, in at least so many jobs."""
        jobs = max(jobs, math.ceil(reads / self.most_reads))
        each = math.ceil(reads / jobs)
        return jobs * self.transport.seconds(each)

    def largest_scale(self, ising: Ising) -> float:
        load = max(self._lightest_loads(ising).values())
        return (1 - 1e-9) / load if load else math.inf

    def require_legal(self, ising: Ising) -> None:
        if self.parameters.get("fast_anneal") and ising.h.any():
            raise InvalidInput(
                f"fast_anneal allows no fields, but this job has some of up to "
                f"{np.abs(ising.h).max():.3g} in spins; use the standard anneal"
            )

    def require_fit(self, ising: Ising, beta: float, *, is_measured: bool = True) -> None:
        name, load = max(self._lightest_loads(ising).items(), key=lambda item: item[1])
        if load > beta:
            whose = "this device's" if is_measured else "even an"
            colder = "" if is_measured else "give the device_beta of a colder device, "
            raise TooLarge(
                f"the weights are too strong for {self.device.name}: at {whose} inverse "
                f"temperature of {beta:.3g}, {name} is {load / beta:.3g} times its range. "
                f"Train with weight decay, {colder}or use stoqjax.sample"
            )

    def _lightest_loads(self, ising: Ising) -> dict[str, float]:
        loads = (self.layout.loads(*self.layout.spread(ising, g), 0) for g in self._fixed_gauges())
        return min(loads, key=lambda each: max(each.values()))

    def _fixed_gauges(self) -> np.ndarray:
        """The same every time, so that a model which was found to fit always has a gauge."""
        matters = self.uses_gauges and self.device.limits.is_qpu
        shape = _GAUGES_TRIED // 2 * matters, self.layout.n_nodes
        return np.vstack([np.random.default_rng(0).choice([-1, 1], shape), np.ones(shape[1], int)])

    def _gauges(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        yield from self.opposite
        for _ in range(_GAUGES_TRIED * self.uses_gauges):
            yield rng.choice([-1, 1], self.layout.n_nodes)
        yield from self._fixed_gauges()

    def _programmed(
        self, model: Ising, strength: float, rng: np.random.Generator
    ) -> tuple[dimod.BinaryQuadraticModel, np.ndarray]:
        """In the first gauge that fits. Chains give way to the ranges, but the model never does."""
        layout, best = self.layout, None
        strength = min(strength, -self.device.limits.j_range[0]) if len(layout.bonds) else 0.0
        for gauge in self._gauges(rng):
            h, J = layout.spread(model, gauge)
            if max(layout.loads(h, J, 0).values()) <= 1:
                room = min(strength, layout.strongest_chains(J))
                best = (room, h, J, gauge) if best is None or room > best[0] else best
                if room == strength:
                    break
        if best is None or (self.settings.chain_strength and best[0] < strength):
            raise TooLarge(
                f"the weights and chains exceed the ranges of {self.device.name}; weaken them"
            )
        self.strength, h, J, gauge = best
        # A gauge and its opposite cancel the qubits' own fields exactly.
        self.opposite = [-gauge] if self.uses_gauges and not self.opposite else []
        return layout.bqm(h, J, self.strength), gauge

    def run(
        self, ising: Ising, scale: float, strength: float, reads: float, rng: np.random.Generator
    ) -> Job:
        """At most one legal job's worth of `reads`, of `scale` times the model."""
        self.require_legal(ising)
        reads = int(min(math.ceil(reads), self.most_reads))
        strength = self.settings.chain_strength or strength
        bqm, gauge = self._programmed(scaled(ising, scale), strength, rng)
        bits, is_timed = self._submit(bqm, reads, rng)
        takes_reads = "num_reads" in self.device.parameters
        is_listing = not takes_reads and len(bits) == 2 ** bits.shape[1] == len(
            distinct_rows(bits)[0]
        )
        if is_listing:
            bits, is_timed = np.tile(rng.permutation(bits), (-(-reads // len(bits)), 1)), False
        elif not takes_reads:
            more = (self._submit(bqm, len(bits), rng)[0] for _ in range((reads - 1) // len(bits)))
            bits = np.concatenate([bits, *more])
        nodes, intact = self.layout.unembed(bits, rng)
        nodes = np.ascontiguousarray(nodes) ^ (gauge < 0).astype(np.int8)
        # A node without terms is a fair coin, but some samplers leave it at a fixed value.
        if (idle := idle_nodes(ising)).any():
            nodes[..., idle] ^= rng.integers(0, 2, (*intact.shape, idle.sum()), np.int8)
        return Job(nodes, intact, scale, self.strength, gauge.tobytes(), is_timed, is_listing)

    def _submit(
        self, bqm: dimod.BinaryQuadraticModel, reads: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, bool]:
        sampleset = self.transport.answer(bqm, reads, rng)
        if not sampleset.record.num_occurrences.sum():
            raise NotConverged(f"{self.device.name} returned no reads")
        column_of = {qubit: column for column, qubit in enumerate(sampleset.variables)}
        if lacking := [qubit for qubit in self.layout.qubits if qubit not in column_of]:
            raise NotConverged(f"{self.device.name} returned reads without {lacking[0]!r}")
        bits, is_timed = sampleset_bits(sampleset, rng)
        columns = [column_of[qubit] for qubit in self.layout.qubits]
        self.count, self.reads = self.count + 1, self.reads + len(bits)
        return bits if columns == list(range(bits.shape[1])) else bits.take(columns, 1), is_timed


def _layout(device: Device, ising: Ising, settings: Settings) -> Layout:
    if device.graph is None:
        return Layout(ising, device.limits)
    embedding = settings.embedding
    if embedding is None and settings.copies == 1 and device.embedding:
        is_for_us = all(label in device.embedding for label in ising.labels or ())
        embedding = device.embedding if is_for_us else None
    if embedding is None:
        copies = find_chains(ising, device.graph, settings.copies)
    else:
        copies = given_chains(ising, device.graph, embedding)
    return Layout(ising, device.limits, device.graph, copies)
