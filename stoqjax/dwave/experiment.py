"""Collecting reads of a machine at its own temperature, job after job."""

import math
from typing import Any

import dimod
import numpy as np

from stoqjax.dwave.adapter.chain_strength import ChainStrength
from stoqjax.dwave.adapter.device import Device
from stoqjax.dwave.adapter.jobs import Job, Jobs
from stoqjax.dwave.adapter.settings import Settings
from stoqjax.dwave.calibration import Calibration, pilot_reads, probe_reads
from stoqjax.dwave.reads.correlation import effective_reads
from stoqjax.dwave.reads.diagnostics import QPUDiagnostics, keeping
from stoqjax.dwave.thermometer import Reading, Thermometer
from stoqjax.errors import InvalidInput, NotConverged, StoqjaxError, TooLarge
from stoqjax.machines import Ising
from stoqjax.sampling import Samples
from stoqjax.stats import Estimate

# No QPU so far is colder than 9, so a model that does not fit at this is refused unread.
COLDEST_BETA = 12.0
LEAST_USABLE_SHARE = 0.02
_EXPECTED_SHARE = 0.85
# Programming takes as long as this many reads, so smaller jobs are not worth a gauge.
_READS_PER_GAUGE, _MOST_GAUGES = 250, 16
# Jobs without gauges are still split, so that each corrects the temperature for the next.
_PLAIN_JOBS = 4


class Experiment:
    """Keeps the embedding, the temperature and the bill between calls of `collect`."""

    def __init__(
        self, ising: Ising, sampler: dimod.Sampler, options: dict[str, Any], memory: float = 1.0
    ) -> None:
        if not ising.n_nodes:
            raise InvalidInput("the machine has no nodes to read")
        device = Device(sampler)
        self.settings = Settings.of(device, options)
        self.jobs = Jobs(device, ising, self.settings)
        self.chains, self.thermometer = ChainStrength(self.jobs.layout), Thermometer(memory)
        self.is_thermal: bool | None = True if self.settings.device_beta else None
        self._share = _EXPECTED_SHARE if len(self.jobs.layout.bonds) else 1.0
        self._kept: list[Job] = []

    @property
    def beta(self) -> Estimate[float] | None:
        if self.settings.device_beta:
            return Estimate(self.settings.device_beta, 0.0)
        return self.thermometer.beta if self.is_thermal else None

    @property
    def _votes(self) -> bool:
        return self.settings.chain_breaks == "vote" or not self.is_thermal

    def job_count(self, n: int) -> int:
        if self.settings.gauges:
            return self.settings.gauges
        pairs = n // (2 * _READS_PER_GAUGE * self.jobs.layout.copies)
        if self.jobs.uses_gauges:
            return min(2 * max(pairs, 1), _MOST_GAUGES)
        return 1 if self.settings.device_beta else min(max(pairs, 1), _PLAIN_JOBS)

    def estimate(self, n: int, n_jobs: int) -> float:
        """The QPU seconds that n more samples will take, calibration included."""
        jobs, layout = self.jobs, self.jobs.layout
        seconds = jobs.estimate(n / self._share / layout.copies, n_jobs)
        if self.is_thermal is None:
            probe = probe_reads(layout.n_nodes)
            for reads in probe, probe, pilot_reads(layout.n_nodes, n):
                seconds += jobs.estimate(min(reads / layout.copies, jobs.most_reads))
        return seconds

    def check(self, ising: Ising, n: int, n_jobs: int) -> None:
        """Refuse what cannot work, before it costs anything."""
        if self.is_thermal is None:
            self.jobs.require_fit(ising, COLDEST_BETA, is_measured=False)
        elif self.beta:
            self.jobs.require_fit(ising, self.beta.value)
        if not self.jobs.count and (seconds := self.estimate(n, n_jobs)) > self.settings.budget:
            raise TooLarge(
                f"{n:,} samples need about {seconds:.3g} s of QPU time, past the budget of "
                f"{self.settings.budget:g} s; raise max_qpu_seconds, or take fewer"
            )

    def collect(self, ising: Ising, n: int, n_jobs: int, rng: np.random.Generator) -> Samples:
        """At least n reads. Whatever stops it carries the reads so far as `.partial`."""
        self._kept = []
        if not n:
            return self.samples(ising)
        self.check(ising, n, n_jobs)
        with keeping(lambda: self.samples(ising, converged=False)):
            try:
                self._calibrate_and_fill(ising, n, n_jobs, rng)
            except StoqjaxError as error:
                if not self._kept:
                    raise
                count = sum(len(rows) for job in self._kept for rows in job.usable(self._votes))
                message = f"{error}. The {count:,} reads so far are kept as the partial result"
                raise NotConverged(message) from error
        return self.samples(ising, None if self._kept[-1].is_listing else n)

    def _calibrate_and_fill(
        self, ising: Ising, n: int, n_jobs: int, rng: np.random.Generator
    ) -> None:
        calibration = Calibration(self.jobs, self.chains, self.thermometer, rng)
        try:
            if self.is_thermal is None:
                self.is_thermal = calibration.run(ising, n)
                self.jobs.opposite.clear()
            self._fill(ising, n, n_jobs, rng)
        except TooLarge:
            raise
        except BaseException:
            # A pilot's temperature is only right to a few percent, so it is the last resort.
            if calibration.pilot and not self._kept:
                self._kept, self.is_thermal = [calibration.pilot], True
            raise

    def _fill(self, ising: Ising, n: int, n_jobs: int, rng: np.random.Generator) -> None:
        have = taken = 0
        while have < n:
            wanted = (n - have) / max(n_jobs - len(self._kept), 1)
            if len(self._kept) + 1 >= n_jobs and self._share < 1:
                wanted += 3 * math.sqrt(wanted * (1 - self._share))
            job = self._job(ising, wanted / self._share / self.jobs.layout.copies, rng)
            self._kept.append(job)
            usable = np.concatenate(job.usable(self._votes))
            have, taken = have + len(usable), taken + job.intact.size
            self._share = max(len(usable) / job.intact.size, LEAST_USABLE_SHARE)
            self.chains.adapt(job.intact)
            if self.is_thermal and not self.settings.device_beta and len(usable):
                self.thermometer.add(Reading(ising, job.scale, usable))
            if have < n and len(self._kept) > 2 and have + 10 < LEAST_USABLE_SHARE * taken:
                raise NotConverged(
                    f"chains of strength {self.jobs.strength:.3g} broke in {1 - have / taken:.1%} "
                    "of the reads; strengthen them if the device allows, or accept the bias of "
                    "chain_breaks='vote'"
                )

    def _job(self, ising: Ising, reads: float, rng: np.random.Generator) -> Job:
        largest = self.jobs.largest_scale(ising)
        beta = self.beta.value if self.beta else max(1.0, 1 / largest)
        if 1 / beta > largest:
            self.jobs.require_fit(ising, beta)
        return self.jobs.run(ising, 1 / beta, self.chains.thermal(ising) / beta, reads, rng)

    def samples(self, ising: Ising, n: int | None = None, converged: bool = True) -> Samples:
        jobs, kept = self.jobs, self._kept
        series = [rows for job in kept for rows in job.usable(self._votes)]
        bits = np.concatenate([np.zeros((0, ising.n_nodes), np.int8), *series])[:n]
        ends = np.minimum(np.cumsum([0, *map(len, series)]), len(bits))
        taken = sum(job.intact.size for job in kept)
        report = QPUDiagnostics(
            method="reads",
            ess=effective_reads(ising, bits),
            converged=converged,
            sampler=jobs.device.name,
            simulated=jobs.device.is_simulated,
            device_beta=self.beta,
            scale=float(kept[-1].scale) if kept else 1.0,
            qubits=len(jobs.layout.qubits),
            longest_chain=int(jobs.layout.lengths.max()),
            chain_strength=float(jobs.strength),
            broken_fraction=sum(int((~job.intact).sum()) for job in kept) / max(taken, 1),
            copies=jobs.layout.copies,
            gauges=len({job.gauge for job in kept}) if jobs.uses_gauges else 0,
            reads=jobs.reads,
            jobs=jobs.count,
            failed_jobs=jobs.failures,
            qpu_seconds=jobs.seconds,
            delayed=bool(jobs.parameters.get("reduce_intersample_correlation")),
            in_time_order=all(job.in_time_order for job in kept),
            series=np.diff(ends),
        )
        return Samples(bits[:, : ising.n_visible], report, bits[:, ising.n_visible :])
