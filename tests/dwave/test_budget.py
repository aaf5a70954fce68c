"""QPU time is never spent past the budget, and what is spent is reported."""

import itertools
import warnings

import dimod
import jax
import numpy as np
import pytest
from dwave.cloud.exceptions import SolverOfflineError
from dwave.preprocessing import ConnectedComponentsComposite, ScaleComposite
from dwave.system import EmbeddingComposite

import stoqjax as sx
from stoqjax import dwave
from tests.dwave.helpers import KEY, TRIANGLE, ThermalMock, exact_reads, fits, random_rbm
from tests.dwave.server import LOST_REPLIES, MISHAPS, Solver, connected, small_definition

BETA = 6.3


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    solver = Solver(small_definition(), BETA)
    with connected(solver, monkeypatch, tmp_path) as sampler:
        yield solver, sampler


@pytest.fixture
def hasty_cloud(monkeypatch, tmp_path):
    """On a busy host any reply may come too late for this client, which must be harmless."""
    solver = Solver(small_definition(), BETA)
    with connected(solver, monkeypatch, tmp_path, request_timeout=(30, 0.25)) as sampler:
        yield solver, sampler


def whatever_comes(*arguments, **options):
    try:
        return dwave.sample(*arguments, **options)
    except sx.NotConverged as error:
        return error.partial


def in_turn(*mishaps):
    return itertools.chain(mishaps, itertools.repeat(None)).__next__


@pytest.mark.parametrize("seed", range(6))
def test_a_line_that_fails_at_random_is_billed_as_reported_and_within_budget(hasty_cloud, seed):
    (solver, sampler), rng = hasty_cloud, np.random.default_rng(seed)
    mishaps = [None, None, None, *rng.permutation(MISHAPS).tolist()]
    solver.mishap = lambda: rng.choice(mishaps) if solver.jobs and rng.random() < 0.7 else None
    solver.fails, solver.overrun = lambda _: rng.random() < 0.1, rng.uniform(0.9, 1.5)
    options = {"device_beta": BETA, "gauges": 10}
    budget = dwave.estimate_qpu_seconds(TRIANGLE, sampler, 1500, **options) * rng.uniform(1, 1.6)
    key = jax.random.key(seed)
    samples = whatever_comes(key, TRIANGLE, sampler, 1500, max_qpu_seconds=budget, **options)
    assert samples.diagnostics.failed_jobs
    assert samples.diagnostics.qpu_seconds == pytest.approx(solver.billed)
    assert 0 < solver.billed <= budget
    assert fits(TRIANGLE, samples.visible)


@pytest.mark.parametrize("mishap", LOST_REPLIES)
def test_a_lost_reply_is_fetched_and_not_bought_again(hasty_cloud, mishap):
    solver, sampler = hasty_cloud
    solver.mishap = in_turn(mishap)
    samples = dwave.sample(KEY, TRIANGLE, sampler, 400, device_beta=BETA, chain_breaks="vote")
    assert (len(samples.visible), samples.diagnostics.reads) == (400, pytest.approx(400, abs=99))
    assert solver.jobs == samples.diagnostics.jobs
    assert samples.diagnostics.qpu_seconds == pytest.approx(solver.billed)


@pytest.mark.parametrize("mishap", LOST_REPLIES)
def test_a_lost_job_that_cannot_be_looked_up_counts(hasty_cloud, mishap):
    solver, sampler = hasty_cloud
    solver.mishap, solver.lists = lambda: mishap, False
    with pytest.raises(sx.NotConverged, match=r"budget of 0\.4 s.*replies were lost") as caught:
        dwave.sample(KEY, TRIANGLE, sampler, 1600, device_beta=BETA, gauges=2, max_qpu_seconds=0.4)
    assert caught.value.partial.diagnostics.qpu_seconds == pytest.approx(solver.billed)
    assert 0 < solver.billed <= 0.4


def test_an_interrupted_job_counts():
    device = ThermalMock(3.0, fails={1: KeyboardInterrupt()})
    with pytest.raises(KeyboardInterrupt) as caught:
        dwave.sample(KEY, TRIANGLE, device, 1000, device_beta=3.0)
    assert caught.value.partial.diagnostics.qpu_seconds > 0.02


@pytest.mark.parametrize("outage", ["offline", "unavailable"])
def test_an_offline_solver_is_waited_for_and_costs_nothing(cloud, waits, outage):
    solver, sampler = cloud
    solver.mishap = lambda: outage if sum(waits) < 20 else None
    samples = dwave.sample(KEY, TRIANGLE, sampler, 400, device_beta=BETA, max_qpu_seconds=0.2)
    assert waits == [1, 3, 9, 15]
    assert samples.diagnostics.qpu_seconds == pytest.approx(solver.billed)
    solver.mishap = lambda: outage
    waits.clear()
    with pytest.raises(sx.NotConverged, match="retry_seconds=10") as caught:
        dwave.sample(KEY, TRIANGLE, sampler, 400, retry_seconds=10)
    assert (sum(waits), caught.value.partial.diagnostics.qpu_seconds) == (10, 0)


@pytest.mark.parametrize("error", [SolverOfflineError("gone"), ConnectionRefusedError()])
def test_training_outlasts_an_outage(rbm, error):
    device = ThermalMock(3.0, fails=dict.fromkeys(range(6, 11), error))
    phase = dwave.NegativePhase(device)
    assert [len(phase(jax.random.key(step), rbm, 200)) for step in range(6)] == [200] * 6
    assert len(device.jobs) > 11


class Opaque(dimod.Sampler):
    """Says nothing of what is inside."""

    parameters, properties = {"num_reads": []}, {}

    def __init__(self, info):
        self.info, self.bills = info, []

    def sample(self, bqm, num_reads=1):
        found = dwave.GibbsSampler(len(self.bills)).sample(bqm, num_reads=num_reads)
        self.bills.append(0.03 + 4e-4 * num_reads)
        found.info.update(self.info(1e6 * self.bills[-1]))
        return found


@pytest.mark.parametrize("wrap", [lambda x: x, dimod.TrackingComposite, ScaleComposite])
def test_a_hybrid_solver_is_refused_before_any_job(wrap):
    hybrid = Opaque(dict)
    hybrid.properties = {"category": "hybrid"}
    for call in (
        lambda sampler: dwave.sample(KEY, TRIANGLE, sampler, 1000, max_qpu_seconds=1),
        lambda sampler: dwave.compare(KEY, TRIANGLE, sampler),
        lambda sampler: dwave.sweep(KEY, TRIANGLE, sampler, "scale", [1]),
        dwave.NegativePhase,
    ):
        with pytest.raises(sx.InvalidInput, match="hybrid solver"):
            call(wrap(hybrid))
    assert not hybrid.bills


def test_a_hidden_hybrid_solver_is_refused_at_its_first_bill():
    hybrid = Opaque(lambda microseconds: {"charge_time": microseconds})
    with pytest.raises(sx.InvalidInput, match="hybrid solver") as caught:
        dwave.sample(KEY, TRIANGLE, hybrid, 1000)
    assert [caught.value.partial.diagnostics.qpu_seconds] == pytest.approx(hybrid.bills)


@pytest.mark.parametrize("budget", [0.1, 0.5, 3.0])
def test_a_hidden_qpu_keeps_to_the_budget(budget):
    qpu = Opaque(lambda microseconds: {"timing": {"qpu_access_time": microseconds}})
    samples = whatever_comes(KEY, TRIANGLE, qpu, 20_000, max_qpu_seconds=budget)
    assert samples.diagnostics.qpu_seconds == pytest.approx(sum(qpu.bills))
    assert sum(qpu.bills) <= budget


def test_a_composite_that_splits_jobs_is_stepped_past(cloud):
    (solver, sampler), machine = cloud, sx.Ising.from_arrays([0.3, 0.2, -0.1], [], [])
    split = ConnectedComponentsComposite(EmbeddingComposite(sampler))
    for wrapped in split, ConnectedComponentsComposite(sampler):
        solver.billed = 0.0
        samples = dwave.sample(KEY, machine, wrapped, 500, device_beta=BETA)
        assert samples.diagnostics.qpu_seconds == pytest.approx(solver.billed)


def test_a_real_qpu_without_a_budget_is_not_spent_in_silence(cloud):
    (solver, sampler), options = cloud, {"device_beta": BETA, "chain_strength": 0.01}
    with pytest.warns(UserWarning, match="set max_qpu_seconds"):
        dwave.NegativePhase(sampler)
    path = sx.Ising.from_arrays([0.1, 0.2], [(0, 1)], 0.1)
    chains = [[sampler.nodelist[0]]]
    for _ in range(6):
        chains.append([min(sampler.adjacency[chains[-1][0]] - {chain[0] for chain in chains})])
    first, *others = (chain[0] for chain in chains)
    with pytest.warns(UserWarning, match="raise the QPU time"):
        dwave.sample(KEY, path, sampler, 1000, embedding={0: [first], 1: others[:3]}, **options)
    options["embedding"], solver.billed = {0: [first], 1: others}, 0.0
    estimate = dwave.estimate_qpu_seconds(path, sampler, 4000, **options)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(sx.NotConverged, match="raise the QPU"),
    ):
        dwave.sample(KEY, path, sampler, 4000, **options)
    assert solver.billed < estimate


def test_parameters_follow_the_solvers_rules(cloud):
    solver, sampler = cloud
    schedule = np.array([[0, 0], [10.004, 0.5], [30, 0.5], [40, 1]], np.float32)
    for points in schedule, list(schedule), jax.numpy.asarray(schedule):
        samples = dwave.sample(KEY, TRIANGLE, sampler, 50, device_beta=BETA, anneal_schedule=points)
        assert len(samples.visible) == 50
    assert not solver.rejections


FAST = {"fast_anneal": True}


@pytest.mark.parametrize(
    ("fields", "parameters", "message"),
    [
        (0.1, FAST, "no fields"),
        (0, FAST | {"anneal_schedule": [[0, 0], [1, 0.5], [2, 1]]}, r"\(t, 1\)"),
        (0, FAST | {"anneal_schedule": [[0, 0], [0.001, 1]]}, "0.005 to"),
        (0, FAST | {"annealing_time": 0.001}, "0.005 to"),
        (0, FAST | {"h_gain_schedule": [[0, 1], [20, 1]]}, "no h_gain_schedule"),
        (0, {"anneal_schedule": [[0, 0], [10, 0.5], [10.004, 0.5], [20, 1]]}, "rounded"),
        (0, {"anneal_schedule": [[0, 0], [0.0549, 0.109], [20, 1]]}, "at most 2"),
        (0, {"annealing_time": np.float32(0.49)}, "0.5 to"),
    ],
)
def test_illegal_parameters_are_refused_before_any_job(fields, parameters, message):
    ranges = {"fast_anneal_time_range": [0.005, 2000], "annealing_time_range": [0.5, 2000]}
    device = ThermalMock(3.0, properties=ranges)
    device.parameters.update(fast_anneal=[], h_gain_schedule=[])
    pair = sx.Ising.from_arrays([fields, 0], [(0, 1)], 0.5)
    with pytest.raises(sx.InvalidInput, match=message):
        dwave.sample(KEY, pair, device, 100, **parameters)
    assert not device.jobs
    dwave.sample(KEY, pair.replace(h=np.zeros(2)), device, 100, annealing_time=0.008, **FAST)
    assert {parameters["annealing_time"] for _, parameters in device.jobs} == {0.008}


def test_a_pause_is_rounded_as_the_solver_rounds_it():
    assert dwave.pause_schedule(1 / 3, 1.001)[1:3] == [[6.67, 1 / 3], [7.67, 1 / 3]]
    with pytest.raises(sx.InvalidInput, match="rounded"):
        dwave.pause_schedule(0.5, 0.004)


@pytest.mark.parametrize("asked", [None, True])
def test_no_delay_is_claimed_of_a_solver_that_adds_none(asked):
    properties = dwave.SimulatedQPU(size=1).properties
    properties["problem_timing_data"]["decorrelation_time_range"] = [0.0, 0.0]
    device = dwave.SimulatedQPU(properties, effects=dwave.Effects(spin_bath=0.5), seed=0)
    options = {"reduce_intersample_correlation": asked}
    report = dwave.sample(KEY, random_rbm(3, 3), device, 2000, **options).diagnostics
    assert not report.delayed
    assert report.ess < 1000


def test_a_budget_holds_over_all_resumptions_of_a_fit(cloud, tmp_path):
    (solver, sampler), path, data = cloud, tmp_path / "fit.stoq", exact_reads(TRIANGLE, 200)

    def steps_with(phase, path=path):
        with pytest.raises(sx.NotConverged, match="budget") as caught:
            sx.fit(KEY, TRIANGLE, data, negative=phase, decay=0.0, checkpoint=path)
        history = caught.value.partial.history
        assert history["qpu_seconds"][-1] == pytest.approx(solver.billed)
        return history["step"][-1]

    first = dwave.NegativePhase(sampler, max_qpu_seconds=2)
    steps = steps_with(first)
    for phase in first, dwave.NegativePhase(sampler, max_qpu_seconds=2):
        assert steps_with(phase) == steps > 0
        assert 1.5 < solver.billed <= 2

    # What a process would leave if it were killed while a job runs.
    left = tmp_path / "killed.stoq"
    solver.fails = lambda _: not left.write_bytes(path.read_bytes())
    assert steps_with(dwave.NegativePhase(sampler, max_qpu_seconds=4.5)) > steps
    assert 4 < solver.billed <= 4.5
    steps_with(dwave.NegativePhase(sampler, max_qpu_seconds=4.5), left)
    assert solver.billed <= 4.5
