"""A sampler that breaks down is noticed, and a merely imperfect one is let be."""

import warnings

import jax
import numpy as np
import pytest

import stoqjax as sx
from stoqjax import dwave
from stoqjax.dwave.screening import Screen
from tests.dwave.helpers import KEY, TRIANGLE, ThermalMock, exact_reads, fits, random_rbm

PEAKS = sx.Ising.from_arrays([0.3, 0, 0, 0], [(0, 1), (1, 2), (2, 3), (0, 3)], -2.5)
MACHINES = {"triangle": TRIANGLE, "chains": random_rbm(6, 5), "two peaks": PEAKS}


class Breaking(ThermalMock):
    def __init__(self, fault, first=13):
        super().__init__(3.0)
        self.fault, self.first = fault, first

    def sample(self, bqm, **parameters):
        found = super().sample(bqm, **parameters)
        spins = found.record.sample
        if len(self.jobs) < self.first:
            return found
        if self.fault == "random":
            spins[:] = self.rng.choice([-1, 1], spins.shape)
        elif self.fault == "one qubit":
            spins[:, found.variables.index(min(found.variables))] = 1
        else:
            spins[:] = {"up": 1, "first": spins[0], "lowest": spins[found.record.energy.argmin()]}[
                self.fault
            ]
        return found


@pytest.mark.parametrize("device_beta", [None, 3.0])
@pytest.mark.parametrize("fault", ["random", "up", "first", "lowest", "one qubit"])
@pytest.mark.parametrize("name", MACHINES)
def test_a_breakdown_raises_and_keeps_the_good_jobs(name, fault, device_beta):
    device = Breaking(fault)
    with pytest.raises(sx.NotConverged, match="went wrong at job 13") as caught:
        dwave.sample(KEY, MACHINES[name], device, 8000, device_beta=device_beta, gauges=16)
    assert len(device.jobs) <= 14
    assert len(caught.value.partial.visible) > 2500
    assert fits(MACHINES[name], caught.value.partial.visible)


@pytest.mark.parametrize("fault", ["random", "first"])
def test_small_jobs_are_pooled_and_the_start_of_the_fault_is_found(fault):
    with pytest.raises(sx.NotConverged, match=r"went wrong at job 1[234],") as caught:
        dwave.sample(KEY, TRIANGLE, Breaking(fault), 2000, device_beta=3.0, gauges=50)
    assert 400 < len(caught.value.partial.visible) < 560


@pytest.mark.parametrize("fault", ["random", "up"])
def test_training_stops_at_a_breakdown(rbm, fault):
    device = Breaking(fault)
    phase = dwave.NegativePhase(device)
    with pytest.raises(sx.NotConverged, match="went wrong"):
        [phase(jax.random.key(step), rbm, 100) for step in range(20)]
    assert 13 <= len(device.jobs) <= 14


def test_random_reads_are_caught_on_a_weak_machine_too():
    weak = sx.Ising.from_arrays(np.full(8, 0.2), [(i, i + 1) for i in range(7)], 0.15)
    with pytest.raises(sx.NotConverged, match="went wrong at job 13"):
        dwave.sample(KEY, weak, Breaking("random"), 10_000)


def test_a_breakdown_during_calibration_does_not_spoil_the_temperature():
    with pytest.raises(sx.NotConverged, match="went wrong at job 4") as caught:
        dwave.sample(KEY, PEAKS, Breaking("random", first=4), 8000)
    assert caught.value.partial.diagnostics.device_beta.value == pytest.approx(3, rel=0.1)


def test_a_wrong_device_beta_is_named_unless_reads_are_wanted_as_they_are(rbm):
    with pytest.warns(UserWarning, match="do not fit device_beta=12: they are far too hot"):
        dwave.sample(KEY, rbm, ThermalMock(3.0), 2000, device_beta=12.0)
    with warnings.catch_warnings(action="error", category=UserWarning):
        dwave.sample(KEY, rbm, ThermalMock(3.0), 2000, device_beta=12.0, sweeps=0)


@pytest.mark.parametrize("size", [0.02, 0.5, 1.5, 6.0])
def test_imperfect_jobs_raise_no_alarm(size):
    """Each job has its own temperature, stray fields, repeated reads and misread spins."""
    ising, rng = dwave.bqm.spin_model(random_rbm(4, 3, size)), np.random.default_rng(0)
    screen = Screen(is_measured=True, is_for_one_machine=True)
    for job in range(250):
        reads = rng.choice([1, 20, 100, 2000])
        real = ising.replace(h=ising.h + 0.1 * rng.normal(size=7))
        bits = exact_reads(real, reads, rng.uniform(0.8, 1.25), seed=job)
        bits = bits[np.maximum.accumulate(np.arange(reads) * (rng.random(reads) > 0.5))]
        bits ^= rng.random(bits.shape) < 0.002
        assert screen.judge(ising, bits, rng.random((1, reads)) < rng.uniform(0.6, 1)) is None
