"""`dwave.sample`: a machine's samples from any dimod sampler."""

import warnings
from dataclasses import replace
from typing import Any, cast

import dimod
import numpy as np

from stoqjax.arrays import Key, whole_number
from stoqjax.dwave.bqm import spin_model
from stoqjax.dwave.experiment import Experiment
from stoqjax.dwave.reads.corrections import made_boltzmann, swept
from stoqjax.dwave.reads.correlation import effective_reads
from stoqjax.dwave.reads.diagnostics import QPUDiagnostics, keeping
from stoqjax.dwave.reads.energies import all_nodes, without_zeros
from stoqjax.dwave.reads.records import check_size
from stoqjax.errors import NotConverged
from stoqjax.machines import Ising, Machine
from stoqjax.runtime.random import generator, seed_of
from stoqjax.sampling import Samples


def sample(key: Key, machine: Machine, sampler: dimod.Sampler, n: int, **options: Any) -> Samples:
    """`n` reads of the machine, scaled to the sampler's own temperature, which is measured.

    `.visible` has shape (n, n_visible), and `.hidden` holds the other variables of `to_bqm`. If a
    job keeps failing, its reads go wrong or the budget ends, `NotConverged.partial` holds the good
    reads so far. Those of a sampler with no temperature, such as an optimiser, are reweighted or
    replaced, with a warning.

    Options, beside the sampler's own parameters such as `annealing_time`:

    - `device_beta`: the sampler's inverse temperature, which is then not measured.
    - `embedding`: one from `find_embedding` or Ocean, or a list of them to run side by side.
    - `copies`: the number of embeddings to find and run side by side.
    - `chain_strength`: in the device's units. By default about a tenth of the reads break.
    - `chain_breaks`: "discard" is exact; "vote" keeps every read, and is biased.
    - `gauges`: the least number of jobs, each in its own gauge. 0 turns gauges off.
    - `sweeps`: Gibbs sweeps to apply to each read. With 0, reads are never corrected.
    - `max_qpu_seconds`: the budget of QPU access time. Jobs whose replies are lost count too.
    - `retry_seconds`: how long to wait in all for a solver that is offline.
    """
    ising, n, rng = (
        without_zeros(spin_model(machine)),
        whole_number(n, "n"),
        generator(seed_of(key)),
    )
    check_size(n, ising.n_nodes)
    experiment = Experiment(ising, sampler, options)
    return corrected_reads(experiment, ising, n, experiment.job_count(n), rng)


def estimate_qpu_seconds(machine: Machine, sampler: dimod.Sampler, n: int, **options: Any) -> float:
    """About how much QPU access time `sample` will take with these arguments. No job is sent."""
    ising, n = without_zeros(spin_model(machine)), whole_number(n, "n")
    experiment = Experiment(ising, sampler, options)
    return experiment.estimate(n, experiment.job_count(n)) if n else 0.0


def corrected_reads(
    experiment: Experiment, ising: Ising, n: int, n_jobs: int, rng: np.random.Generator
) -> Samples:
    samples, sweeps = experiment.collect(ising, n, n_jobs, rng), experiment.settings.sweeps
    if not n or (experiment.is_thermal and not sweeps):
        return samples
    with keeping(lambda: samples):
        return _corrected(ising, samples, n, sweeps, rng)


def _corrected(
    ising: Ising, samples: Samples, n: int, sweeps: int | None, rng: np.random.Generator
) -> Samples:
    bits, report, correction = all_nodes(samples), cast(QPUDiagnostics, samples.diagnostics), None
    if sweeps:
        bits, correction = swept(ising, bits[:n], sweeps, rng), f"{sweeps} sweeps"
    elif sweeps is None:
        fault = f"the reads of {report.sampler} do not follow the scale of the problem"
        if (made := made_boltzmann(ising, bits, n, rng)) is None:
            raise NotConverged(
                f"{fault}, and our own chains do not mix; use stoqjax.sample with a larger "
                "max_updates, or sweeps=0 for the reads as they are"
            )
        bits, correction = made
        warnings.warn(f"{fault}, so they were corrected by {correction}", stacklevel=4)
    bits = bits[:n]
    report = replace(report, ess=effective_reads(ising, bits), correction=correction)
    return Samples(bits[:, : ising.n_visible], report, bits[:, ising.n_visible :])
