"""Reads with the qubits that gave them, and reads of those qubits' thermal states to set beside.

In a transverse field a whole chain is not one spin: it tunnels far less, and its qubits fluctuate.
So the state is that of the qubits, and it is read back as the device's reads were.
"""

import math
from dataclasses import dataclass

import dimod
import numpy as np

from stoqjax.dwave.adapter.device import WorkingGraph
from stoqjax.dwave.adapter.layout import Layout
from stoqjax.dwave.adapter.limits import Limits
from stoqjax.dwave.freeze_out.request import Request
from stoqjax.dwave.reads.diagnostics import Programming, QPUDiagnostics
from stoqjax.dwave.reads.energies import Bits, energies, scaled, without_zeros
from stoqjax.dwave.reads.records import Reads, Record
from stoqjax.dwave.transverse import thermal_shots
from stoqjax.errors import InvalidInput, NotConverged
from stoqjax.machines import Ising
from stoqjax.stats.autocorrelation import by_chain

# Jobs count as alike while their mean energies should differ by so many errors of all the reads.
_ALIKE = 8.0
_LEAST_WHOLE = 0.02
_UNKNOWN_CHAINS = (
    "these reads came through chains that they do not record, and a quantum state depends on "
    "those; take the reads with dwave.sample, or compare the qubits' reads with the embedded model"
)


@dataclass(frozen=True)
class Annealed:
    """`qubits` is the programmed model in the machine's units. Without chains there is no `layout`.

    `scale` turns the machine's units into the device's, if it is known.
    """

    ising: Ising
    reads: Reads
    qubits: Ising
    scale: float | None
    layout: Layout | None = None
    is_voted: bool = False

    @classmethod
    def of(cls, ising: Ising, source: Record, reads: Reads, request: Request) -> "Annealed":
        report = getattr(source, "diagnostics", None)
        if not isinstance(report, QPUDiagnostics):
            if isinstance(source, dimod.SampleSet) and _has_chains(source):
                raise InvalidInput(_UNKNOWN_CHAINS)
            return cls(ising, reads, ising, request.scale or (1.0 if request.schedule else None))
        request.check_sampling(report.correction)
        if (programmed := report.programming) is None:
            if report.longest_chain > 1:
                raise InvalidInput(_UNKNOWN_CHAINS)
            return cls(ising, reads, ising, float(report.scale))
        reads, scale, strength = _alike(ising, reads, programmed)
        if report.longest_chain == 1:
            return cls(ising, reads, ising, scale)
        placed = without_zeros(ising)
        layout = _layout(placed, programmed, int(report.copies))
        h, J = layout.spread(placed, np.ones(ising.n_nodes, int))
        J = np.append(J, np.full(len(layout.bonds), -strength))
        qubits = Ising.from_arrays(h, layout.couplers, J)
        return cls(ising, reads, qubits, scale, layout, bool(programmed.is_voted))

    def on_qubits(self, bits: Bits) -> Bits:
        """Reads of all nodes, as whole chains."""
        return bits if self.layout is None else bits[:, self.layout.node_of]

    def draw(self, beta: float, field: float, count: int, rng: np.random.Generator) -> Bits:
        """Reads like the device's, of `exp(-beta E + field sum X)`, listed by Markov chain."""
        parts: list[Bits] = []
        model, have, taken = scaled(self.qubits, beta), 0, 0
        copies, share = (self.layout.copies, 0.8) if self.layout else (1, 1.0)
        while have < count:
            size = math.ceil((count - have) / share / copies) + 50 * bool(parts)
            shots = thermal_shots(model, field, size, rng)
            bits = np.asarray(shots.visible)[by_chain(size, shots.diagnostics.chains)]
            if self.layout:
                nodes, is_whole = self.layout.unembed(bits, rng)
                bits = nodes[is_whole | self.is_voted]
            parts.append(bits)
            have, taken = have + len(bits), taken + size * copies
            if (share := 0.9 * have / taken) < _LEAST_WHOLE:
                raise NotConverged("nearly every read of that state has a broken chain")
        bits = np.concatenate(parts)
        return bits[np.arange(count) * len(bits) // count, : self.reads.bits.shape[1]]


def _has_chains(sampleset: dimod.SampleSet) -> bool:
    """Ocean's composites leave the share of broken chains, and the embedding if they are asked."""
    if embedding := (sampleset.info.get("embedding_context") or {}).get("embedding"):
        return any(len(chain) > 1 for chain in embedding.values())
    return bool(np.any(sampleset.data_vectors.get("chain_break_fraction", 0)))


def _layout(ising: Ising, programmed: Programming, copies: int) -> Layout:
    lengths = np.asarray(programmed.lengths)
    if len(lengths) != copies * ising.n_nodes:
        raise InvalidInput("the chains of these reads belong to another machine")
    qubits, size = np.arange(lengths.sum()), ising.n_nodes
    chains = [tuple(chain) for chain in np.split(qubits, np.cumsum(lengths)[:-1])]
    graph = WorkingGraph(qubits.tolist(), np.asarray(programmed.couplers), None, ())
    embeddings = tuple(tuple(chains[at : at + size]) for at in range(0, len(chains), size))
    return Layout(ising, Limits({}), graph, embeddings)


def _alike(ising: Ising, reads: Reads, programmed: Programming) -> tuple[Reads, float, float]:
    """The most reads that share a scale and a chain strength, which `sample` adjusts as it goes."""
    scales = np.asarray(programmed.scales)
    strengths = np.asarray(programmed.strengths) / scales
    if len(reads.series) != len(scales) * reads.copies:
        return reads, float(scales.mean()), float(strengths.mean())
    sizes, bits = reads.series.reshape(len(scales), -1).sum(axis=1), reads.bits
    spread = energies(ising, np.pad(bits, ((0, 0), (0, ising.n_nodes - bits.shape[1])))).std()
    gaps = np.maximum(
        np.abs(np.log(scales / scales[:, None])) * spread, np.abs(strengths - strengths[:, None])
    )
    is_near = gaps <= _ALIKE / math.sqrt(len(bits))
    kept = is_near[np.argmax(is_near @ sizes)]
    reads = reads._replace(
        bits=bits[np.repeat(kept, sizes)], series=reads.series[np.repeat(kept, reads.copies)]
    )
    scale, strength = np.average([scales, strengths], axis=1, weights=kept * sizes)
    return reads, float(scale), float(strength)
