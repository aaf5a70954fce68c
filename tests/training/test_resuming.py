"""Checkpoints, and training on several devices."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import stoqjax as sx
from stoqjax.training import Persistent, run, streams
from tests.training.cases import KEY, NEW, ROWS, TABLE, assert_same_fit, divergence

# Its state holds a key and bfloat16 moments, which the file format has no types for.
NOISY = optax.chain(optax.add_noise(1e-6, 0.5, KEY), optax.adam(0.02, mu_dtype=jnp.bfloat16))


def interrupted_again_and_again(call, every, path, monkeypatch):
    advance, calls = run.advance, itertools.count(1)

    def unreliable(*arguments):
        if next(calls) % every == 0:
            raise KeyboardInterrupt
        return advance(*arguments)

    monkeypatch.setattr(run, "advance", unreliable)
    for interruptions in range(20):
        try:
            fit = call(checkpoint=path)
        except KeyboardInterrupt:
            continue
        assert interruptions > 2
        return fit
    pytest.fail("resuming made no progress")


def test_trials_chains_and_optimiser_resume_bit_for_bit(tmp_path, monkeypatch):
    def call(**options):
        negative = Persistent(sweeps=1, jumps=False)
        return sx.fit(
            KEY, NEW, ROWS, NOISY, negative=negative, steps=200, validation=TABLE, **options
        )

    unbroken = call()
    assert_same_fit(interrupted_again_and_again(call, 7, tmp_path / "c", monkeypatch), unbroken)


def test_a_stream_resumes_where_it_was(tmp_path, monkeypatch):
    def call(**options):
        return sx.fit(KEY, NEW, iter(np.split(ROWS, 40)), batch_size=10, steps=500, **options)

    monkeypatch.setattr(streams, "POOL_ROWS", 1500)
    unbroken = call()
    assert_same_fit(interrupted_again_and_again(call, 5, tmp_path / "c", monkeypatch), unbroken)


@pytest.mark.parametrize(
    "change", [{"data": ROWS[1:]}, {"steps": 41}, {"decay": 0.1}, {"optimizer": optax.sgd(0.1)}]
)
def test_another_runs_checkpoint_is_refused(change, tmp_path):
    options = {"data": ROWS, "steps": 40, "decay": 0, "checkpoint": tmp_path / "c"}
    sx.fit(KEY, NEW, **options)
    with pytest.raises(sx.InvalidInput, match="another key, model, setting"):
        sx.fit(KEY, NEW, **options | change)


def on_four_devices(folder):
    options = {"negative": Persistent(1, jumps=False), "batch_size": 18, "steps": 500, "decay": 0}
    options |= {"parallel": True, "checkpoint": f"{folder}/c"}
    sx.fit(KEY, NEW, ROWS, callback=lambda fit: fit.settings["steps"] > 200, **options)
    fits = [
        sx.fit(KEY, NEW, ROWS, **options),
        sx.fit(KEY, NEW, ROWS, **options | {"checkpoint": None}),
    ]
    sx.save(f"{folder}/fits.stoq", fits)


def test_four_devices_share_the_rows_and_resume(tmp_path):
    code = f"from tests.training.test_resuming import on_four_devices as f; f({str(tmp_path)!r})"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", code], cwd=root, env=environment, check=True, timeout=180)
    resumed, unbroken = sx.load(tmp_path / "fits.stoq")
    assert_same_fit(resumed, unbroken)
    assert (resumed.settings["devices"], resumed.settings["batch_size"]) == (4, 20)
    assert divergence(TABLE, resumed.model) < 0.05
