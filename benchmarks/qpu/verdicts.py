"""How often `compare` says "not Boltzmann", and whether its error bars are honest."""

import json

import dimod
import jax
import numpy as np

import stoqjax as sx
from benchmarks.qpu.machines import random_rbm, reference_data

READS = 4000
MACHINES = {"8x8": (8, 8, 1.0), "peaked 8x8": (8, 8, 3.0), "40x40": (40, 40, 0.4)}


def _exact(key, rbm) -> np.ndarray:
    samples = sx.sample(key, rbm, READS, hidden=True)
    return np.hstack([samples.visible, samples.hidden])


def _gibbs(rbm, starts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Every sweep of chains that start in equilibrium, the chains taking turns."""
    visible, rows = starts[:, : rbm.n_visible], []
    for _ in range(READS // len(starts)):
        hidden = (
            rng.logistic(size=(len(starts), rbm.n_hidden)) < visible @ rbm.weights + rbm.hidden_bias
        )
        visible = rng.logistic(size=visible.shape) < hidden @ rbm.weights.T + rbm.visible_bias
        rows.append(np.hstack([visible, hidden]))
    return np.concatenate(rows).astype(np.int8)


def _reads(kind: str, rbm, seed: int) -> np.ndarray | sx.Samples:
    key, rng = jax.random.key(10_000 + seed), np.random.default_rng(seed)
    if kind == "an ideal simulator":
        return sx.dwave.sample(key, rbm, sx.dwave.SimulatedQPU(size=2, seed=seed), READS)
    if kind == "weights off by 0.1":
        errors = 0.1 * rng.normal(size=rbm.weights.shape)
        biases = rbm.visible_bias - errors.sum(1) / 2, rbm.hidden_bias - errors.sum(0) / 2
        return _exact(key, sx.RBM.from_arrays(rbm.weights + errors, *biases))
    if kind == "betas 0.8 and 1.25 mixed":
        halves = (_exact(key, jax.tree.map(lambda w, b=b: b * w, rbm)) for b in (0.8, 1.25))
        return np.concatenate([half[i::2] for i, half in enumerate(halves)])
    bits = _exact(key, rbm)
    if kind == "visible nodes only":
        return bits[:, : rbm.n_visible]
    if kind == "one Gibbs chain":
        return _gibbs(rbm, bits[:1], rng)
    if kind == "50 Gibbs chains in turn":
        return _gibbs(rbm, bits[:50], rng)
    if kind == "nine reads in ten repeat":
        return bits[np.maximum.accumulate(np.arange(READS) * (rng.random(READS) < 0.1))]
    if kind == "5% of bits flipped":
        return bits ^ (rng.random(bits.shape) < 0.05)
    return bits


def rate(machine: str, kind: str, runs: int) -> dict[str, float]:
    rbm = random_rbm(*MACHINES[machine])
    results = [
        sx.dwave.compare(jax.random.key(seed), rbm, _reads(kind, rbm, seed)) for seed in range(runs)
    ]
    figures: dict[str, float] = {"runs": runs, "rejected": sum(not r.is_boltzmann for r in results)}
    for name in "likelihood", "pseudo-likelihood", "distance":
        pulls = [
            (r.betas[name].value - 1) / r.betas[name].error for r in results if name in r.betas
        ]
        if pulls:
            figures[f"rms pull, {name}"] = float(np.sqrt(np.mean(np.square(pulls))))
    return figures


def false_alarms(side: int, size: float, runs: int) -> dict[str, float]:
    """How often `dwave.sample` takes a simulator with all effects for one that has broken down."""
    rbm, effects, alarms, jobs = random_rbm(side, side, size), sx.dwave.Effects.typical(), 0, 0
    for seed in range(runs):
        device = sx.dwave.SimulatedQPU(size=2, effects=effects, seed=seed)
        try:
            samples = sx.dwave.sample(jax.random.key(seed), rbm, device, 8000)
        except sx.NotConverged as error:
            alarms, samples = alarms + 1, error.partial
        jobs += samples.diagnostics.jobs
    return {"runs": runs, "jobs": jobs, "alarms": alarms}


def real_reads() -> dict[str, str]:
    """25,000 reads of a D-Wave 2000Q, from lanl-ansi/dwisc."""
    problem, reads = (
        json.loads(reference_data(f"qpu-samples/ran1_1{end}.json").read_text())
        for end in ("", "_is_1")
    )
    couplings = {(t["id_head"], t["id_tail"]): t["coeff"] for t in problem["quadratic_terms"]}
    bqm = dimod.BQM.from_ising({}, couplings)
    rows, counts = (
        [s[name] for s in reads["solutions"]] for name in ("solution", "num_occurrences")
    )
    found = dimod.SampleSet.from_samples_bqm(
        (rows, reads["variable_ids"]), bqm, num_occurrences=counts
    )
    result = sx.dwave.compare(jax.random.key(0), sx.dwave.from_bqm(bqm), found)
    return {name: str(beta) for name, beta in result.betas.items()} | {"verdict": result.verdict}
