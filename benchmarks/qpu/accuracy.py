"""What each correction gains, on simulated devices."""

import time

import jax
import numpy as np
from dwave.system import EmbeddingComposite

import stoqjax as sx
from benchmarks.qpu.machines import errors, random_rbm, reference_data, trained_rbm

_UNCORRECTED = {"chain_breaks": "vote", "gauges": 0, "reduce_intersample_correlation": False}
# Each step keeps those before it.
LADDER = {
    "scaled to the nominal temperature": _UNCORRECTED | {"device_beta": 8.6},
    "temperature measured": _UNCORRECTED,
    "broken reads discarded": _UNCORRECTED | {"chain_breaks": "discard"},
    "delays between reads": {"gauges": 0},
    "16 gauges (the default)": {},
    "5 Gibbs sweeps": {"sweeps": 5},
}


def _device(flawed: bool) -> sx.dwave.SimulatedQPU:
    if flawed:
        return sx.dwave.SimulatedQPU(effects=sx.dwave.Effects.typical(), seed=0)
    return sx.dwave.SimulatedQPU("pegasus", beta=5.7, seed=0)


def ours(flawed: bool, n: int, step: str = "16 gauges (the default)") -> dict[str, float]:
    rbm, device = trained_rbm(), _device(flawed)
    start = time.process_time()
    samples = sx.dwave.sample(jax.random.key(0), rbm, device, n, **LADDER[step])
    report = samples.diagnostics
    return errors(rbm, np.hstack([samples.visible, samples.hidden])) | {
        "qubits": report.qubits,
        "broken": report.broken_fraction,
        "QPU s": report.qpu_seconds,
        "CPU s": time.process_time() - start,
    }


def ocean(flawed: bool, n: int) -> dict[str, float]:
    """`EmbeddingComposite` as it comes, in the largest round jobs that the device takes."""
    rbm, sampler = trained_rbm(), EmbeddingComposite(_device(flawed))
    bqm, rows = sx.dwave.to_bqm(rbm), []
    for _ in range(n // 5000):
        found = sampler.sample(bqm, num_reads=5000)
        columns = [found.variables.index(node) for node in range(rbm.n_nodes)]
        rows.append(np.repeat(found.record.sample[:, columns], found.record.num_occurrences, 0))
    return errors(rbm, (np.concatenate(rows) > 0).astype(int))


def large(chain_breaks: str, chain_strength: float | None = None) -> dict[str, float | str]:
    """A 64x64 RBM on the recorded Advantage2 graph."""
    rbm, key = random_rbm(64, 64, 0.3), jax.random.key(0)
    device = sx.dwave.SimulatedQPU(reference_data("solver/Advantage2_system1.5.json"), seed=0)
    options = {"chain_breaks": chain_breaks, "chain_strength": chain_strength}
    # With weakened chains the temperature is given, or calibration would hide part of the bias.
    options["device_beta"] = chain_strength and 8.6
    result = sx.dwave.compare(key, rbm, device, 10_000, **options)
    report, moments = result.samples.diagnostics, result.moments.distance()
    return {
        "qubits": report.qubits,
        "reads": report.reads,
        "chain strength": report.chain_strength,
        "broken": report.broken_fraction,
        "beta": str(result.beta),
        "moment error": moments.value,
        "moment floor": moments.floor,
        "verdict": result.verdict,
    }


def training() -> dict[str, float]:
    """The exact log-likelihood of an 8x8 RBM, trained with and without a flawed QPU."""
    keys = jax.random.split(jax.random.key(0), 3)
    teacher = random_rbm(8, 8, 2.0)
    data, held_out = np.split(np.asarray(sx.exact.sample(keys[0], teacher, 10_000)), 2)
    start, phase = sx.RBM.init(keys[1], 8, 8), sx.dwave.NegativePhase(_device(flawed=True))
    models = {
        "teacher": teacher,
        "untrained": start,
        "default fit": sx.fit(keys[2], start, data).model,
        "QPU fit": sx.fit(keys[2], start, data, negative=phase).model,
    }
    scores = {name: float(sx.exact.log_prob(m, held_out).mean()) for name, m in models.items()}
    return scores | phase.metrics()
