"""A device's inverse temperature, pooled over its jobs."""

import math

from stoqjax.dwave.reads.energies import Bits, energies, scaled
from stoqjax.dwave.reads.flips import Flips, read_scores
from stoqjax.dwave.reads.reference import Reference
from stoqjax.machines import Ising
from stoqjax.stats import Estimate

_CHECKED_READS = 1000
# The mean energy is linear in beta to within this many of its standard deviations.
_LINEAR_REACH = 0.4


class Reading:
    """What some reads of `scale` times a model say about the device."""

    def __init__(self, ising: Ising, scale: float, bits: Bits) -> None:
        self._model, self._few, self.reads = scaled(ising, scale), bits[:_CHECKED_READS], len(bits)
        self.ising, self.scale, self.bits = ising, scale, bits
        self.flips = Flips.of(self._model, bits)

    def overcount(self, beta: float) -> float:
        """How much the pseudo-likelihood overstates its evidence: spins of a read share it."""
        information = self.flips.information(beta) / max(self.reads, 1)
        if information * beta**2 * len(self._few) < 30:
            return 2.0
        return max(1.0, float(read_scores(self._model, self._few, beta).var() / information))

    def estimate(self, flips: Flips | None = None) -> Estimate[float]:
        """From these reads, or from pooled `flips` that are like them."""
        flips = self.flips if flips is None else flips
        if not math.isfinite(beta := flips.best_beta()):
            return Estimate(beta, math.inf)
        return Estimate(beta, math.sqrt(self.overcount(beta) / flips.information(beta)))


class Calorimeter:
    """The likelihood's estimate, from the mean energy of reads of one contractible machine.

    Unlike single flips, it sees how the weights of distant modes change with the temperature.
    """

    def __init__(self, reference: Reference) -> None:
        self._ising = reference.ising
        self._mean, self._variance = reference.mean_energy(1.0), reference.energy_variance(1.0)
        self._reads, self._sum = 0, 0.0

    def add(self, reading: Reading) -> Estimate[float] | None:
        if reading.ising is self._ising and self._variance > 1e-3:
            gap = self._mean - float(energies(self._ising, reading.bits).mean())
            reach = _LINEAR_REACH + 4 / math.sqrt(reading.reads)
            if abs(gap) < reach * math.sqrt(self._variance):
                self._reads += reading.reads
                self._sum += reading.reads * (1 + gap / self._variance) / reading.scale
        if self._sum <= 0:
            return None
        beta = self._sum / self._reads
        return Estimate(beta, beta / math.sqrt(self._reads * self._variance))


class Thermometer:
    """`memory` is the weight that earlier jobs keep when one more arrives, after the pilots."""

    def __init__(self, memory: float = 1.0) -> None:
        self._memory, self._flips = memory, Flips.joined([])
        self.beta = Estimate(math.nan, math.inf)
        self.is_for_one_machine = memory == 1
        self.calorimeter: Calorimeter | None = None

    def forget(self) -> None:
        """A real device's temperature depends on the problem, so other scales can mislead."""
        self._flips = Flips.joined([])

    def add(self, reading: Reading, *, is_pilot: bool = False) -> None:
        costs, counts = self._flips
        earlier = Flips(costs, counts if is_pilot else counts * self._memory)
        self._flips = Flips.joined([earlier, reading.flips])
        if 0 < (estimate := reading.estimate(self._flips)).value < math.inf:
            self.beta = estimate
        found = self.calorimeter.add(reading) if self.calorimeter else None
        if found and found.error < self.beta.error:
            self.beta = found
