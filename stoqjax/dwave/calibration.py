"""Finding a sampler's temperature, or that it has none, with a few small jobs.

A probe is the model rescaled until single flips are common, which is where they say most. A second
probe, half as strong, shows whether the reads follow the scale at all. Pilots of the model itself
then close in on the temperature that the device has for this problem.
"""

import math

import numpy as np

from stoqjax.dwave.adapter.chain_strength import ChainStrength
from stoqjax.dwave.adapter.jobs import Job, Jobs
from stoqjax.dwave.adapter.limits import DELAY
from stoqjax.dwave.reads.correlation import read_correlation
from stoqjax.dwave.reads.energies import coupling_spreads, reweighed, scaled
from stoqjax.dwave.reads.records import Reads
from stoqjax.dwave.reads.reference import Reference
from stoqjax.dwave.screening import Screen
from stoqjax.dwave.thermometer import Calorimeter, Reading, Thermometer
from stoqjax.machines import Ising
from stoqjax.stats import Estimate

_USUAL_QPU_BETA = 6.0
_PROBES, _PILOTS, _STEP = 7, 5, 3.0
# Relative errors: enough for a probe, and small enough to leave to the tracking.
_ROUGH, _CLOSE = 0.15, 0.05
_FEWEST_USABLE = 30
# How much colder than its probes a device may yet turn out to be.
_MARGIN = 1.3


def probe_reads(n_nodes: int) -> int:
    return int(np.clip(4000 / n_nodes, 200, 1500))


def pilot_reads(n_nodes: int, n: int) -> int:
    return max(probe_reads(n_nodes), n // 10)


class Calibration:
    """Feeds `thermometer` and tunes `chains`. `pilot` is a job at about the right scale."""

    def __init__(
        self, jobs: Jobs, chains: ChainStrength, thermometer: Thermometer, rng: np.random.Generator
    ) -> None:
        self.jobs, self.chains, self.thermometer, self.rng = jobs, chains, thermometer, rng
        self.pilot: Job | None = None

    def run(self, ising: Ising, n: int) -> bool:
        """Whether the sampler has a temperature. It is then known well enough to start n reads."""
        probe, size = _probe(ising), probe_reads(ising.n_nodes)
        if (found := self._search(probe, size)) is None:
            return False
        scale, first = found
        rough = first.estimate()
        second = self._read(probe, scale / 2, rough.value, size)[1]
        if not _agree(rough, second.estimate()):
            return False
        for reading in first, second:
            self.thermometer.add(reading, is_pilot=True)
        if not (ising.h.any() or ising.J.any()):
            return True
        self._refuse_if_hopeless(ising)
        if (pilot := self._close_in(ising, n)) is None:
            return False
        self._refuse_if_hopeless(ising)
        # Few spins of a peaked model ever flip, yet the weights of its peaks need the temperature.
        beta = self.thermometer.beta.value
        is_peaked = pilot.flips.information(beta) * beta**2 < pilot.reads / 2
        left = n // 2 if is_peaked and _typical_field(ising) > 1 else 0
        screen = Screen(is_measured=True, is_for_one_machine=True)
        while left > size:
            job, reading = self._read(probe, scale, beta, left)
            if fault := screen.judge(scaled(probe, scale * rough.value), reading.bits, job.intact):
                raise fault.error(self.jobs.device.name, self.jobs.count)
            self.thermometer.add(reading, is_pilot=True)
            left -= job.intact.size
        return True

    def _refuse_if_hopeless(self, ising: Ising) -> None:
        """More reads would not make the model fit, so none are paid for."""
        beta = self.thermometer.beta
        if (_MARGIN * beta.value + 4 * beta.error) * self.jobs.largest_scale(ising) < 1:
            self.jobs.require_fit(ising, beta.value)

    def _search(self, probe: Ising, size: int) -> tuple[float, Reading] | None:
        """A scale at which the probe's reads give a rough temperature."""
        largest = self.jobs.largest_scale(probe)
        scale = min(1 / _USUAL_QPU_BETA if self.jobs.device.limits.is_qpu else 1.0, largest)
        for _ in range(_PROBES):
            job, reading = self._read(probe, scale, 1 / scale, size)
            if job.is_listing:
                return None
            estimate = reading.estimate()
            is_cold, is_known = (
                estimate.value * scale > 0.5,
                estimate.error < _ROUGH * estimate.value,
            )
            if is_known and (scale == largest or estimate.value * scale > 0.35):
                return scale, reading
            if is_cold:
                scale /= _STEP
            elif scale == largest:
                return None
            else:
                scale = min(1 / estimate.value if is_known else scale * _STEP, largest)
        return None

    def _close_in(self, ising: Ising, n: int) -> Reading | None:
        for _ in range(_PILOTS):
            beta = self.thermometer.beta.value
            # A rough temperature may be too low, so it is too early to refuse the model.
            scale = min(1 / beta, self.jobs.largest_scale(ising))
            job, reading = self._read(ising, scale, beta, pilot_reads(ising.n_nodes, n))
            self.chains.adapt(job.intact)
            self._delay_if_correlated(job, n)
            is_close = not reading.flips.rejects(beta, _CLOSE)
            if is_close and self.thermometer.is_for_one_machine:
                reference = Reference(ising, 1, self.rng)
                self.thermometer.calorimeter = (
                    Calorimeter(reference) if reference.is_exact else None
                )
            if not is_close:
                self.thermometer.forget()
            self.thermometer.add(reading, is_pilot=True)
            if is_close:
                self.pilot = job if scale == 1 / beta else None
                return reading
        return None

    def _read(self, ising: Ising, scale: float, beta: float, reads: int) -> tuple[Job, Reading]:
        strength = self.chains.thermal(scaled(ising, scale * beta)) / beta
        job = self.jobs.run(ising, scale, strength, reads / self.jobs.layout.copies, self.rng)
        vote = self.jobs.settings.chain_breaks == "vote" or job.intact.sum() < _FEWEST_USABLE
        return job, Reading(ising, scale, np.concatenate(job.usable(vote)))

    def _delay_if_correlated(self, job: Job, n: int) -> None:
        jobs = self.jobs
        if DELAY in jobs.parameters or DELAY not in jobs.device.parameters:
            return
        if not jobs.device.limits.delay(jobs.parameters):
            return
        correlation = read_correlation(Reads(job.bits[0], np.array(job.intact.shape[1:])))
        if job.in_time_order and correlation.value > 0.1 + 3 * correlation.error:
            jobs.parameters[DELAY] = True
            if jobs.seconds + 1.5 * jobs.estimate(n / jobs.layout.copies) > jobs.settings.budget:
                del jobs.parameters[DELAY]


def _typical_field(ising: Ising) -> float:
    sizes = np.hypot(ising.h, coupling_spreads(ising))
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0


def _probe(ising: Ising) -> Ising:
    if size := _typical_field(ising):
        return scaled(ising, 1 / size)
    return reweighed(ising, np.ones(ising.n_nodes), ising.J)


def _agree(full: Estimate[float], half: Estimate[float]) -> bool:
    """A sampler that ignores the scale seems twice as cold at half of it."""
    if not 0 < half.value < math.inf:
        return False
    noise = math.hypot(full.error / full.value, half.error / half.value)
    return math.log(half.value / full.value) < max(math.log(1.5), 3 * noise)
