import os
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import stoqjax as sx
from stoqjax import storage
from stoqjax.runtime import hardware as hardware_module
from stoqjax.runtime.random import Stream
from stoqjax.runtime.runner import Runner
from stoqjax.runtime.sharding import Whole
from tests.interruptions import Chunks
from tests.runtime.hosts import run_alone

SEED, CHAINS = np.uint32([1, 2]), 40
# So dear that a chunk holds at most this many steps, on either kind of hardware.
LONGEST = 20


class Hash(NamedTuple):
    """A walk in which every step's numbers, and their order, show in the state."""

    factor: np.uint32

    def __call__(self, stream, state):
        return state * self.factor + stream.words(1)[0]


class Sum(NamedTuple):
    def init(self, state):
        return {"sum": np.zeros(state.shape, np.uint32)}

    def update(self, totals, state):
        return {"sum": totals["sum"] + state}


@pytest.fixture(params=["cpu", "accelerator"])
def each_hardware(request, monkeypatch):
    monkeypatch.setenv("STOQJAX_HARDWARE", request.param)


def start(runner, factor=3):
    cost = hardware_module.hardware().chunk / LONGEST
    state = np.zeros((1, CHAINS), np.uint32)
    return runner.start(Hash(np.uint32(factor)), state, SEED, Sum(), cost=cost, billed=1)


def by_hand(steps):
    words = jax.vmap(lambda step: Stream.of(SEED, CHAINS).at(step).words(1)[0])(np.arange(steps))
    states = [np.zeros((1, CHAINS), np.uint32)]
    for word in np.asarray(words):
        states.append(states[-1] * np.uint32(3) + word)
    return np.array(states)


def doubled(state):
    return 2 * state


def job(path, factor=3, draws=9, **options):
    """Two runs that take turns, with every kind of request."""
    with Runner(checkpoint=path, **options) as runner:
        first, second = start(runner, factor), start(runner, 5)
        first.advance(25)
        seen = [first.observe(draws, 5), second.observe(2, 30), first.read()]
        first.change(Partial(doubled))
        seen += [second.finish(doubled), first.observe(3), first.read(doubled)]
        return seen, runner.spent


@pytest.mark.parametrize(("draws", "stride"), [(50, 1), (7, 6), (2, 47)])
def test_chunks_take_each_step_once_and_observe_at_the_stride(each_hardware, draws, stride):
    runner, states = Runner(), by_hand(23 + draws * stride)
    run = start(runner)
    run.advance(23)
    seen = run.observe(draws, stride)["sum"]
    np.testing.assert_array_equal(seen, states[23 + stride :: stride].sum(0, dtype=np.uint32))
    np.testing.assert_array_equal(run.read(), states[-1])
    assert runner.spent == run.steps == len(states) - 1


def test_the_state_stays_on_the_device_between_chunks(each_hardware, tmp_path, monkeypatch):
    with Runner(checkpoint=tmp_path / "run.stoq") as runner:
        run = start(runner)
        with monkeypatch.context() as patch:
            for name in "scatter", "gather":
                patch.setattr(run._spread, name, None)
            run.advance(5 * LONGEST)
        np.testing.assert_array_equal(run.read(), by_hand(5 * LONGEST)[-1])


def test_short_requests_are_queued_without_waiting(monkeypatch):
    monkeypatch.setenv("STOQJAX_HARDWARE", "accelerator")
    run, waits = start(Runner()), []
    monkeypatch.setattr(jax, "block_until_ready", waits.append)
    for _ in range(LONGEST):
        run.advance(2)
        run.change(Partial(doubled))
    assert len(waits) == 2


def test_a_call_that_is_stopped_at_any_chunk_resumes_there(each_hardware, tmp_path, monkeypatch):
    chunks = Chunks(monkeypatch)
    unbroken, n_chunks = job(None), chunks.count
    for stop in range(1, n_chunks + 1):
        path, chunks.count, chunks.stop = tmp_path / f"{stop}.stoq", 0, stop
        with pytest.raises(KeyboardInterrupt):
            job(path)
        jax.tree.map(np.testing.assert_array_equal, job(path), unbroken)
        jax.tree.map(np.testing.assert_array_equal, job(path), unbroken)
        assert chunks.count == n_chunks + 1


def test_a_whole_state_of_keys_and_narrow_floats_resumes(each_hardware, tmp_path, monkeypatch):
    def run(path):
        state = {"key": jax.random.key(3), "half": np.ones((2, 3), jnp.bfloat16)}
        with Runner(checkpoint=path) as runner:
            started = runner.start(Partial(wander), state, SEED, cost=1, spread=Whole())
            for _ in range(3):
                started.advance(2)
            end = started.finish()
        return jax.random.key_data(end["key"]), end["half"]

    unbroken, chunks = run(None), Chunks(monkeypatch)
    chunks.stop = 2
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "run.stoq")
    for _ in range(2):
        jax.tree.map(np.testing.assert_array_equal, run(tmp_path / "run.stoq"), unbroken)


def wander(stream, state):
    key, other = jax.random.split(state["key"])
    return {"key": key, "half": state["half"] + jax.random.normal(other, (2, 3), jnp.bfloat16)}


@pytest.mark.parametrize("change", [{"factor": 7}, {"draws": 10}, {"draws": 3}])
def test_another_call_s_checkpoint_is_refused_and_left_alone(change, tmp_path):
    job(path := tmp_path / "run.stoq")
    before = path.read_bytes(), path.stat().st_ino
    with pytest.raises(sx.InvalidInput, match=r"run\.stoq was made with another"):
        job(path, save_seconds=0, **change)
    assert (path.read_bytes(), path.stat().st_ino) == before


def test_a_released_checkpoint_loads_and_is_refused_by_name_and_left_alone(tmp_path):
    path = Path(shutil.copy(Path(__file__).parents[1] / "data/version-1-checkpoint.stoq", tmp_path))
    before, pair = path.read_bytes(), sx.Ising.from_arrays([0, 0], [(0, 1)], -1.0)
    assert sx.load(path)["runs"]
    with pytest.raises(sx.InvalidInput, match=r"version-1-checkpoint\.stoq comes from a release"):
        sx.sample(jax.random.key(0), pair, 10, tempering=True, checkpoint=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(("seconds", "many"), [(0, True), (600, False)])
def test_saves_come_as_often_as_asked(seconds, many, tmp_path, monkeypatch):
    saves, save = [], storage.save
    monkeypatch.setattr(storage, "save", lambda *given: saves.append(save(*given)))
    job(tmp_path / "run.stoq", save_seconds=seconds)
    assert len(saves) > 8 if many else len(saves) == 2


def test_a_full_disk_stops_the_work_but_never_costs_a_finished_result(tmp_path, monkeypatch):
    def full(path, content):
        if content["runs"]:
            raise OSError("No space left on device")
        save(path, content)

    save = storage.save
    monkeypatch.setattr(storage, "save", full)
    with pytest.raises(sx.NotSaved, match="No space left"):
        job(tmp_path / "a.stoq", save_seconds=0)
    with pytest.warns(UserWarning, match="No space left"):
        jax.tree.map(np.testing.assert_array_equal, job(tmp_path / "b.stoq"), job(None))


def terminated(path):
    with Runner(checkpoint=path) as runner:
        run = start(runner)
        run.advance(LONGEST)
        os.kill(os.getpid(), signal.SIGTERM)
        run.advance(100 * LONGEST)


def test_sigterm_saves_at_the_next_chunk_and_then_ends_the_process(tmp_path, monkeypatch):
    path = str(tmp_path / "run.stoq")
    assert run_alone(terminated, path) == -signal.SIGTERM
    chunks, handler = Chunks(monkeypatch), signal.getsignal(signal.SIGTERM)
    with Runner(checkpoint=path) as runner:
        run = start(runner)
        run.advance(3 * LONGEST)
        np.testing.assert_array_equal(run.read(), by_hand(3 * LONGEST)[-1])
    assert chunks.count == 1
    assert signal.getsignal(signal.SIGTERM) == handler
