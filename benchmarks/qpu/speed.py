"""Our dimod sampler, the host side of `dwave.sample` and the simulator, beside Ocean's."""

import time

import dimod
import dwave.graphs
import jax
import numpy as np
from dwave.preprocessing import SpinReversalTransformComposite
from dwave.samplers import TreeDecompositionSampler
from dwave.system import EmbeddingComposite, FixedEmbeddingComposite

import stoqjax as sx
from benchmarks.qpu.machines import random_rbm
from benchmarks.timing import first_and_warm

GAUGES = 16


def _timed(function) -> dict[str, float]:
    first, warm, _ = first_and_warm(function)
    return {"first s": first, "warm s": warm}


def dimod_sampler(contender: str, size: int, reads: int) -> dict[str, float]:
    """Exact samples of a Pegasus spin glass. The suite `gibbs` times sweeps."""
    bqm = dimod.generators.uniform(dwave.graphs.pegasus_graph(size), "SPIN", -0.3, 0.3, seed=0)
    if contender == "stoqjax":
        sampler = sx.dwave.GibbsSampler(seed=0)
        return _timed(lambda: sampler.sample(bqm, num_reads=reads))
    tree = TreeDecompositionSampler()
    return _timed(lambda: tree.sample(bqm, num_reads=reads, beta=1.0, marginals=False))


class _Instant(sx.dwave.SimulatedQPU):
    """Answers at once with whole chains, so that only the host's work is timed."""

    def sample(self, bqm, num_reads=1, **_):
        coins = np.random.default_rng(0).integers(0, 2, (num_reads, 1), np.int8)
        spins = np.repeat(2 * coins - 1, len(bqm.variables), axis=1)
        return dimod.SampleSet.from_samples(
            (spins, list(bqm.variables)), "SPIN", np.zeros(num_reads), sort_labels=False
        )


def host(contender: str, side: int, reads: int) -> dict[str, float]:
    """Embedding, 16 gauges and unembedding. Like Ocean, this takes the reads as they are."""
    rbm, device = random_rbm(side, side, 0.3), _Instant()
    if contender == "stoqjax":
        options = {"device_beta": 8.6, "gauges": GAUGES, "sweeps": 0}
        return _timed(lambda: sx.dwave.sample(jax.random.key(0), rbm, device, reads, **options))
    embedded = EmbeddingComposite(device)
    if contender == "Ocean, fixed embedding":
        embedded = FixedEmbeddingComposite(device, sx.dwave.find_embedding(rbm, device))
    sampler, bqm = SpinReversalTransformComposite(embedded), sx.dwave.to_bqm(rbm)
    options = {"num_reads": reads // GAUGES, "num_spin_reversal_transforms": GAUGES}
    return _timed(lambda: sampler.sample(bqm, chain_strength=1.0, **options).resolve())


def simulator(side: int, size: float, flawed: bool) -> dict[str, float]:
    """A whole default `compare`, from building the device to the verdict."""
    rbm, effects = random_rbm(side, side, size), sx.dwave.Effects.typical() if flawed else None
    figures = {}
    for call in "first", "warm":
        start = time.process_time()
        sx.dwave.compare(jax.random.key(0), rbm, sx.dwave.SimulatedQPU(effects=effects, seed=0))
        figures[f"{call} CPU s"] = time.process_time() - start
    return figures
