import dimod
import numpy as np
import pytest
from dwave.system import EmbeddingComposite
from dwave.system.coupling_groups import coupling_groups
from dwave.system.temperatures import freezeout_effective_temperature

import stoqjax as sx
from stoqjax import dwave
from stoqjax.dwave.adapter.limits import Limits
from tests.dwave.helpers import KEY, fits, random_rbm

RAW = {"auto_scale": False, "answer_mode": "raw"}
# Qubits 0, 4 and 1 of this chip form a path.
PATH = {
    "qubits": [0, 1, 4],
    "couplers": [[0, 4], [1, 4]],
    "problem_run_duration_range": [0, 1e9],
    "num_reads_range": [1, 10**6],
}
ASKED = sx.Ising.from_arrays([0.2, -0.1, 0.05], [(0, 2), (1, 2)], [0.3, -0.2], labels=[0, 1, 4])


def reads(effects, n=100_000, **parameters):
    device = dwave.SimulatedQPU(PATH, beta=2.0, effects=effects, seed=0)
    return device.sample(dwave.to_bqm(ASKED), num_reads=n, **RAW, **parameters)


def realised(effects, **parameters):
    """In the device's units: h on 0, 1 and 4, then J on (0, 1), (0, 4) and (1, 4)."""
    fitted = dwave.fit_ising(ASKED, reads(effects, **parameters), all_pairs=True)
    return np.append(fitted.h, fitted.J) / 2


IDEAL = np.array([0.2, -0.1, 0.05, 0, 0.3, -0.2])
HEATING = 1 + np.sqrt(2 * (0.3**2 + 0.2**2) / 3)


@pytest.mark.parametrize(
    ("effects", "parameters", "expected"),
    [
        ({}, {}, IDEAL),
        ({"problem_heating": 1}, {}, IDEAL / HEATING),
        ({"schedule_cooling": 0.25}, {"annealing_time": 1.25}, IDEAL / 2),
        ({"susceptibility": -0.5}, {}, IDEAL - 0.5 * np.array([0.015, -0.01, 0.08, -0.06, 0, 0])),
        ({"dac_step": 0.16}, {}, [0.16, -0.16, 0, 0, 0.27, -0.18]),
        ({"io_distortion": 0.5}, {"annealing_time": 5}, IDEAL / [2, 2, 2, 1, 1, 1]),
    ],
)
def test_each_systematic_effect_alone(effects, parameters, expected):
    np.testing.assert_allclose(
        realised(dwave.Effects(**effects), **parameters), expected, atol=0.008
    )


@pytest.mark.parametrize("effects", [{"flux_noise": 0.1}, {"gain_spread": 0.8}])
def test_random_control_errors_move_fields_alone(effects):
    errors = np.abs(realised(dwave.Effects(**effects)) - IDEAL)
    assert errors[:3].max() > 0.02 > 2 * errors[3:].max()


def test_photons_and_misreadings_flip_qubits():
    def flipped(effects, **parameters):
        device = dwave.SimulatedQPU(PATH, effects=effects, seed=0)
        return np.mean(
            device.sample_ising(
                {0: 1}, {}, num_reads=50_000, answer_mode="raw", **parameters
            ).record.sample
            > 0
        )

    assert flipped(None) == 0
    assert flipped(dwave.Effects(readout_error=0.02)) == pytest.approx(0.02, rel=0.15)
    for time in 20, 100:
        kicks = flipped(dwave.Effects(photon_flux=5e-4), annealing_time=time)
        assert kicks == pytest.approx(5e-4 * time, rel=0.2)


def test_spin_bath_memory_is_seen_and_a_delay_is_added_by_default():
    effects = dwave.Effects(spin_bath=0.4)
    found = dwave.compare(KEY, ASKED, reads(effects, 5000)).correlations.reads
    assert abs(found.value - 0.4) < 4 * found.error < 0.1
    result = dwave.compare(KEY, ASKED, dwave.SimulatedQPU(PATH, effects=effects, seed=0), 5000)
    assert result.samples.diagnostics.delayed
    assert result.correlations.reads.value < 0.06


def test_gauges_average_stray_fields_and_the_jobs_show_them():
    device, results = dwave.SimulatedQPU(PATH, effects=dwave.Effects(flux_noise=0.02), seed=1), []
    for gauges in 0, 100:
        options = {"gauges": gauges, "device_beta": 4.8, "flux_drift_compensation": False}
        results.append(dwave.compare(KEY, ASKED, device, 20_000, **options))
    plain, gauged = (result.distances["first moments"].value for result in results)
    assert plain > 3 * gauged
    assert results[1].correlations.job_scatter.value > 3
    assert not results[1].is_boltzmann


def test_calibration_follows_a_temperature_that_depends_on_the_problem():
    machine, effects = random_rbm(4, 4, 0.8), dwave.Effects(problem_heating=1.0)
    device = dwave.SimulatedQPU(size=1, beta=3.0, effects=effects, seed=0)
    assert fits(machine, dwave.sample(KEY, machine, device, 30_000).visible)


def test_oceans_defaults_are_wrong_where_ours_are_right():
    machine, device = random_rbm(7, 7, 1.0), dwave.SimulatedQPU("pegasus", size=3, seed=0)
    theirs = EmbeddingComposite(device).sample(dwave.to_bqm(machine), num_reads=3000)
    assert theirs.record.num_occurrences.max() > 1
    assert dwave.compare(KEY, machine, theirs).beta.value > 2
    ours = dwave.compare(KEY, machine, device, 3000)
    assert ours.is_boltzmann
    assert 0 < ours.broken_fraction < 0.25
    assert fits(machine, ours.samples.visible)


def test_auto_scale_also_scales_up():
    device = dwave.SimulatedQPU(PATH, beta=0.1, seed=0)
    found = device.sample_ising({0: 0.001}, {}, num_reads=20_000, answer_mode="raw")
    assert found.record.sample.mean() == pytest.approx(-np.tanh(0.4), abs=0.025)


@pytest.mark.parametrize(
    ("h", "J", "parameters", "message"),
    [
        (6.1, 0, {}, "h is"),
        (0, 1.1, {}, "J is"),
        (0, -2.0, {}, "summed coupling"),
        (np.nan, 0, {}, "finite"),
        (0, 0, {"num_reads": 10_001}, "num_reads"),
        (0, 0, {"num_reads": 2000, "reduce_intersample_correlation": True}, "past the limit"),
        (0, 0, {"annealing_time": 0.1}, "annealing_time"),
        (0, 0, {"annealing_time": 5, "anneal_schedule": [[0, 0], [5, 1]]}, "not both"),
        (0, 0, {"anneal_schedule": [[t, t / 12] for t in range(13)]}, "2 to 12"),
        (0, 0, {"anneal_schedule": [[0, 0], [5, 0.6], [9, 0.5], [20, 1]]}, "never lower"),
        (0, 0, {"chain_strength": 1}, "not a parameter"),
    ],
)
def test_limits_are_enforced(h, J, parameters, message):
    device = dwave.SimulatedQPU(size=2)
    hub = max(device.nodelist, key=lambda qubit: len(device.adjacency[qubit]))
    bqm = dimod.BQM.from_ising({hub: h}, {(hub, other): J for other in device.adjacency[hub]})
    with pytest.raises(sx.InvalidInput, match=message):
        device.sample(bqm, auto_scale=False, **parameters)


def test_only_working_couplers_can_be_used(recorded):
    device = dwave.SimulatedQPU(recorded)
    assert device.nodelist == recorded["properties"]["qubits"]
    with pytest.raises(dimod.exceptions.BinaryQuadraticModelStructureError):
        device.sample_ising({21: 1}, {})


def test_the_annealing_hamiltonian_is_equation_4(tmp_path):
    path = tmp_path / "schedule.csv"
    path.write_bytes("\ufeffs,A(s) (GHz),B(s) (GHz),C\r\n0,8,0,0\r\n1,0,12,1\r\n,,,\r\n".encode())
    machine = sx.Ising.from_arrays([0.3, -0.5], [(0, 1)], 0.7, offset=5.0)
    flip, one = np.array([[0, 1], [1, 0]]), np.eye(2)
    energies = np.diag([0.9, -1.5, 0.1, 0.5])
    expected = -(np.kron(flip, one) + np.kron(one, flip)) + 4.5 * energies
    H = dwave.annealing_hamiltonian(machine, path, 0.75)
    np.testing.assert_allclose(H.to_sparse().toarray(), expected, atol=1e-12)
    found = sx.exact.probabilities(sx.ground_state(H).distribution)
    np.testing.assert_allclose(found, np.linalg.eigh(expected)[1][:, 0] ** 2, atol=0.01)
    path.write_text("0,6,0\n1,0,9")
    with pytest.raises(sx.InvalidInput, match="names the columns"):
        dwave.read_energy_scales(path)


def test_a_real_schedule_gives_oceans_temperature(reference_data):
    scales = dwave.read_energy_scales(
        reference_data / "dwave/schedules/Advantage_system4_standard.csv"
    )
    expected = 1 / freezeout_effective_temperature(3.91, 15.4)
    assert scales.beta(0.612, 15.4) == pytest.approx(expected, rel=0.01)


def test_zephyr_sums_couplings_in_the_groups_that_ocean_names():
    qpu = dwave.SimulatedQPU(size=3)
    couplers = np.searchsorted(qpu.nodelist, qpu.edgelist)
    rows = Limits(qpu.properties).coupling_sums(qpu.nodelist, couplers).tolil().rows
    groups = coupling_groups(qpu.to_networkx_graph())
    assert sorted(sorted(qpu.edgelist[at] for at in row) for row in rows if row) == sorted(
        sorted(tuple(sorted(pair)) for pair in group) for group in groups if group
    )


def test_second_neighbours_couple_on_many_qubits_as_on_few():
    qpu = dwave.SimulatedQPU(size=2, beta=1.0, effects=dwave.Effects(susceptibility=-0.1), seed=0)
    centre = qpu.nodelist[0]
    first, second = sorted(qpu.adjacency[centre])[:2]
    fields = dict.fromkeys([*qpu.nodelist[-20:], centre, first, second], 0.0)
    couplings = {(centre, first): 1.0, (centre, second): 1.0}
    found = qpu.sample_ising(fields, couplings, num_reads=4000, auto_scale=False, answer_mode="raw")
    spins = found.samples(sorted_by=None)[:, [first, second]]
    expected = np.tanh(np.arctanh(np.tanh(1.0) ** 2) + 0.1)
    assert spins.prod(axis=1).mean() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    "text",
    [
        "s,A(s) (GHz),B(s) (GHz),C\n0,6.5,0.25,0\n1,0,9,1\n",
        'Standard schedule;;\r\n\r\n"S";"a(s)";"b(s)"\r\n0;6,5;0,25\r\n;;\r\n1;0;9\r\n',
        "\ufeffs\tA\tB\n0\t6.5\t0.25\n1\t0\t9",
    ],
)
def test_a_schedule_reads_as_spreadsheets_save_it(text, tmp_path):
    (tmp_path / "schedule.csv").write_bytes(text.encode())
    scales = sx.dwave.read_energy_scales(tmp_path / "schedule.csv")
    np.testing.assert_array_equal(scales, [[0, 1], [6.5, 0], [0.25, 9]])
