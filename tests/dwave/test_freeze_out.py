import json
import subprocess
import sys
from dataclasses import replace

import dimod
import jax
import numpy as np
import pytest

import stoqjax as sx
from stoqjax import dwave
from stoqjax.dwave.adapter.schedules import EnergyScales
from stoqjax.dwave.transverse import sliced
from tests.dwave.helpers import KEY, chances, thermal_chances, thermal_reads

EDGES = [(0, 1), (1, 2), (2, 3), (3, 4), (4, 5), (0, 5), (1, 4)]
H, J = np.array([0.3, -0.5, 0.2, 0.4, -0.1, 0.6]), np.array([0.9, -0.7, 0.6, -1, 0.8, -0.5, 1.1])
GLASS = sx.Ising.from_arrays(H, EDGES, J)
CHIP = {"qubits": list(range(6)), "couplers": EDGES}
RAW = {"auto_scale": False, "answer_mode": "raw"}
# At 24 mK, 2kT is 1 GHz. So at s = 0.6, beta B = 6 and beta A = 0.8.
SCHEDULE = EnergyScales(np.array([0.0, 1.0]), np.array([2.0, 0.0]), np.array([0.0, 10.0]))
MILLIKELVIN = 1 / (2 * 0.020836619)


def device(chip=CHIP, seed=0, **effects):
    return dwave.SimulatedQPU(chip, beta=8.0, effects=dwave.Effects(**effects), seed=seed)


def assert_near(estimate, truth, cap):
    assert abs(estimate.value - truth) < 3.5 * estimate.error < 3.5 * cap


def distance(bits, expected):
    codes = bits @ (1 << np.arange(bits.shape[1])[::-1])
    return np.abs(np.bincount(codes, minlength=len(expected)) / len(bits) - expected).sum() / 2


def read(qpu, machine, n):
    found = qpu.sample(dwave.to_bqm(machine), num_reads=n, **RAW)
    columns = [found.variables.index(node) for node in range(machine.n_nodes)]
    return (found.record.sample[:, columns] + 1) // 2, found.info["equilibrated"]


def test_the_simulator_measures_the_thermal_state_at_the_heated_beta():
    weak = sx.Ising.from_arrays(H / 4, EDGES, J / 4)
    beta = 8 / (1 + np.sqrt(2 * np.sum((J / 4) ** 2) / 6))
    bits, is_thermal = read(device(transverse_field=0.2, problem_heating=1.0), weak, 6000)
    assert is_thermal
    assert distance(bits, thermal_chances(weak, beta, 0.2)) < 0.04
    assert distance(bits, thermal_chances(weak, 8.0, 0.2)) > 0.06
    assert distance(bits, chances(weak, beta)) > 0.1


def test_reads_that_are_only_annealed_keep_the_field(monkeypatch):
    def stuck(*_):
        raise sx.NotConverged("no chains mix")

    pair = sx.Ising.from_arrays([0.3, -0.1], [(0, 1)], 0.2)
    expected = thermal_chances(pair, 8.0, 0.25)
    slices = chances(sliced(sx.Ising.from_arrays([2.4, -0.8], [(0, 1)], 1.6), 2.0))
    np.testing.assert_allclose(slices.reshape(4, -1).sum(axis=1), expected, atol=0.015)
    monkeypatch.setattr("stoqjax.dwave.simulator.qpu.thermal_shots", stuck)
    bits, is_thermal = read(device(transverse_field=0.25), pair, 2000)
    assert not is_thermal
    assert distance(bits, expected) < 0.04 < distance(bits, chances(pair, 8.0)) / 2


def test_the_field_is_typical_only_by_name():
    assert dwave.Effects.typical().transverse_field == 0
    assert dwave.Effects.typical("transverse_field") == dwave.Effects(transverse_field=0.1)
    with pytest.raises(sx.InvalidInput, match="transverse_field"):
        dwave.Effects(transverse_field=-0.1)


def test_a_leftover_field_is_not_boltzmann_and_is_recovered(tmp_path):
    result = dwave.compare(KEY, GLASS, device(transverse_field=0.1), freeze_out="fit")
    found = result.freeze_out
    assert (result.verdict, found.is_thermal) == ("not Boltzmann", True)
    assert_near(found.device_field, 0.1, 0.004)
    assert_near(found.beta, 8 * result.samples.diagnostics.scale, 0.08)
    assert "but" not in found.reason
    assert "Classical verdict" in str(result)
    assert "consistent with a quantum thermal state" in str(result)
    assert json.loads(result.to_json())["freeze_out"]["verdict"] == found.verdict
    sx.save(tmp_path / "result.stoq", result)
    loaded = sx.load(tmp_path / "result.stoq")
    assert (str(loaded), loaded.freeze_out.intervals) == (str(result), found.intervals)


def test_classical_reads_give_an_upper_limit():
    reads = thermal_reads(GLASS, 4000, 1.0, 0.0)
    result = dwave.compare(KEY, GLASS, reads, schedule=SCHEDULE, scale=0.2)
    found = result.freeze_out
    assert result.is_boltzmann
    assert found.is_thermal
    low, high = found.intervals["transverse_field"]
    assert low == 0 < high < 0.4
    assert "consistent with 0" in found.described("transverse_field")
    assert found.s.error == found.millikelvin.error == np.inf


def test_the_point_on_a_schedule_is_fitted_or_given():
    reads = thermal_reads(GLASS, 4000, 1.2, 0.8 / 1.2)

    def judged(**options):
        return dwave.compare(KEY, GLASS, reads, schedule=SCHEDULE, scale=0.2, **options).freeze_out

    fitted, free = judged(millikelvin=MILLIKELVIN), judged()
    assert fitted.is_thermal
    assert_near(fitted.s, 0.6, 0.008)
    assert_near(free.s, 0.6, 0.03)
    assert_near(free.millikelvin, MILLIKELVIN, 2.5)
    assert judged(millikelvin=MILLIKELVIN, freeze_out=0.6).is_thermal
    assert judged(millikelvin=MILLIKELVIN, freeze_out=0.65).is_thermal is False
    # The first has a point with the energy of the reads, and the second has none.
    assert judged(millikelvin=2 * MILLIKELVIN).is_thermal is False
    assert judged(millikelvin=5 * MILLIKELVIN).is_thermal is False


@pytest.mark.parametrize("chain_breaks", ["discard", "vote"])
def test_chains_are_part_of_the_state(chain_breaks):
    edges = [(0, 1), (1, 2), (0, 2), (1, 3), (2, 3)]
    machine, qpu = sx.Ising.from_arrays(H[:4], edges, J[:5]), device(transverse_field=0.1)
    options = {"embedding": {0: [0], 1: [1, 2], 2: [4, 5], 3: [3]}, "chain_breaks": chain_breaks}
    samples = dwave.sample(KEY, machine, qpu, 20_000, **options)
    found = dwave.compare(KEY, machine, samples, freeze_out="fit").freeze_out
    assert found.is_thermal
    assert_near(found.device_field, 0.1, 0.005)
    unknown = replace(samples, diagnostics=replace(samples.diagnostics, programming=None))
    with pytest.raises(sx.InvalidInput, match="chains"):
        dwave.compare(KEY, machine, unknown, freeze_out="fit")


def test_unread_nodes_are_traced_out():
    machine = sx.Ising.from_arrays(H, EDGES, J, n_visible=5)
    reads = thermal_reads(machine, 6000, 1.0, 0.8)[:, :5]
    found = dwave.compare(KEY, machine, reads, freeze_out="fit").freeze_out
    assert found.is_thermal
    assert_near(found.transverse_field, 0.8, 0.07)


@pytest.mark.parametrize("effects", [{"readout_error": 0.05}, {"susceptibility": -0.8}])
def test_other_effects_are_not_taken_for_a_field(effects):
    bits, _ = read(device(**effects), sx.Ising.from_arrays(H / 6, EDGES, J / 6), 6000)
    result = dwave.compare(KEY, GLASS, bits, freeze_out="fit")
    assert (result.is_boltzmann, result.freeze_out.is_thermal) == (False, False)
    assert "does not fit" in result.freeze_out.described("transverse_field")


def test_few_misread_spins_are_named_as_another_explanation():
    reads = thermal_reads(GLASS, 4000, 1.0, 0.0)
    reads ^= np.random.default_rng(1).random(reads.shape) < 0.01
    assert "misread spins" in dwave.compare(KEY, GLASS, reads, freeze_out="fit").freeze_out.reason


def test_what_the_reads_cannot_tell_is_said():
    # Its states have two energies, so any field is the same as some temperature.
    pair = sx.Ising.from_arrays([0.0, 0.0], [(0, 1)], 0.7)
    found = dwave.compare(KEY, pair, thermal_reads(pair, 4000, 1, 0.5), freeze_out="fit").freeze_out
    assert "cannot tell a field from heat" in found.reason
    assert found.beta.error == np.inf
    assert found.intervals["transverse_field"][0] == 0
    for beta, is_thermal, words in (
        (0.0, None, "near random"),
        (40.0, None, "too few reads are excited"),
        (-1.0, False, "high energies"),
    ):
        reads = thermal_reads(pair, 4000, beta, 0.0)
        found = dwave.compare(KEY, pair, reads, freeze_out="fit").freeze_out
        assert (found.is_thermal, found.transverse_field) == (is_thermal, None)
        assert words in str(found)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"freeze_out": True}, "'fit' or a point"),
        ({"freeze_out": 0.5}, "needs the schedule"),
        ({"millikelvin": 15}, "needs the schedule"),
        ({"scale": 0.5}, "give freeze_out"),
        ({"freeze_out": "fit", "scale": 0.5}, "their own scale"),
        ({"freeze_out": "fit", "sweeps": 2}, "sweeps=0"),
        ({"schedule": [(0, 0), (20, 1)]}, "anneal_schedule"),
        ({"schedule": SCHEDULE._replace(B=SCHEDULE.A)}, "B must rise"),
        ({"schedule": SCHEDULE, "millikelvin": -1}, "millikelvin"),
        ({"schedule": SCHEDULE, "millikelvin": 15, "freeze_out": 1.5}, "from 0 to 1"),
        ({"schedule": SCHEDULE, "millikelvin": 15, "freeze_out": 0.0}, "B is 0"),
    ],
)
def test_bad_options_are_refused_before_any_job(options, words):
    sampler = dimod.TrackingComposite(device())
    with pytest.raises(sx.InvalidInput, match=words):
        dwave.compare(KEY, GLASS, sampler, **options)
    assert not sampler.inputs


def test_oceans_unembedded_reads_are_refused():
    spins = 2 * thermal_reads(GLASS, 100, 1.0, 0.5) - 1
    record = dimod.SampleSet.from_samples(spins, "SPIN", 0, chain_break_fraction=np.eye(100)[0])
    with pytest.raises(sx.InvalidInput, match="embedded model"):
        dwave.compare(KEY, GLASS, record, freeze_out="fit")


def test_a_sweep_gives_both_verdicts():
    qpu = device(transverse_field=0.1)
    curve = dwave.sweep(KEY, GLASS, qpu, "scale", [0.2], 3000, freeze_out="fit")
    assert_near(curve.comparisons[0].freeze_out.transverse_field, 0.5, 0.05)
    assert "quantum verdict" in str(curve)


@pytest.mark.slow
def test_errors_are_calibrated_on_correlated_reads():
    pulls, alarms = [], 0
    for seed in range(30):
        is_new = np.random.default_rng([seed, 1]).random(8000) < 0.4
        reads = thermal_reads(GLASS, 8000, 1.0, 0.8, seed)
        reads = reads[np.maximum.accumulate(np.arange(8000) * is_new)]
        found = dwave.compare(jax.random.key(seed), GLASS, reads, freeze_out="fit").freeze_out
        pulls.append((found.transverse_field.value - 0.8) / found.transverse_field.error)
        alarms += not found.is_thermal
    assert 0.6 < np.sqrt(np.mean(np.square(pulls))) < 1.35
    assert alarms <= 1


@pytest.mark.slow
def test_world_lines_give_and_judge_reads_of_separate_blocks():
    edges = np.concatenate([EDGES, np.add(EDGES, 6)])
    machine = sx.Ising.from_arrays(np.tile(H, 2) / 8, edges, np.tile(J, 2) / 8)
    qpu = device({"qubits": list(range(12)), "couplers": edges.tolist()}, transverse_field=0.1)
    bits, is_thermal = read(qpu, machine, 3000)
    assert is_thermal
    assert distance(bits.reshape(-1, 6), thermal_chances(GLASS, 1.0, 0.8)) < 0.045
    found = dwave.compare(KEY, machine, bits, freeze_out="fit").freeze_out
    assert found.is_thermal
    assert_near(found.transverse_field, 0.1, 0.007)


@pytest.mark.slow
def test_importing_needs_no_numba():
    code = "import sys, stoqjax.dwave; assert 'numba' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
