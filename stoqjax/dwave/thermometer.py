"""A device's inverse temperature, pooled over the jobs that agree with the latest ones."""

import math

from stoqjax.dwave.reads.energies import Bits, energies, scaled
from stoqjax.dwave.reads.flips import Flips, read_scores
from stoqjax.dwave.reads.reference import Reference
from stoqjax.machines import Ising
from stoqjax.stats import Estimate

_CHECKED_READS = 1000
# Later jobs overrule a pilot once they know the temperature to about this share.
_OVERRULING_ERROR = 0.1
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
    """A real device's temperature depends on the problem, so pilots at other scales may be dropped.

    `memory` is the weight that earlier jobs keep when one more arrives.
    """

    def __init__(self, memory: float = 1.0) -> None:
        self._memory, self._pilots, self._main = memory, list[Flips](), Flips.joined([])
        self.beta = Estimate(math.nan, math.inf)
        self.is_for_one_machine = memory == 1
        self.calorimeter: Calorimeter | None = None

    def add(self, reading: Reading, *, is_pilot: bool = False) -> None:
        self._add_flips(reading, is_pilot)
        found = self.calorimeter.add(reading) if self.calorimeter else None
        if found and found.error < self.beta.error:
            self.beta = found

    def _add_flips(self, reading: Reading, is_pilot: bool) -> None:
        if is_pilot:
            self._pilots.append(reading.flips)
        else:
            *self._pilots, main = (
                Flips(costs, counts * self._memory) for costs, counts in (*self._pilots, self._main)
            )
            self._main = Flips.joined([main, reading.flips])
        while True:
            estimate = reading.estimate(Flips.joined([*self._pilots, self._main]))
            if not 0 < estimate.value < math.inf:
                return
            if (stale := self._newest_stale(estimate.value)) is None:
                self.beta = estimate
                return
            del self._pilots[: stale + 1]

    def _newest_stale(self, beta: float) -> int | None:
        """A score test of each pilot against all that came after it, at about four sigma."""
        score, information = self._main.score(beta), self._main.information(beta)
        for index in reversed(range(len(self._pilots))):
            its_score, its = self._pilots[index].score(beta), self._pilots[index].information(beta)
            if information * (beta * _OVERRULING_ERROR) ** 2 > 2 and its > 0:
                gap = its_score / its - score / information
                if gap**2 > 32 * (1 / its + 1 / information):
                    return index
            score, information = score + its_score, information + its
        return None
