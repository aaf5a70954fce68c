"""Fits of ever new shapes do not pile up compiled programs."""

import gc
from pathlib import Path

import jax.extend
import numpy as np
import optax
import pytest

import stoqjax as sx
from stoqjax.runtime import programs
from tests.training.cases import KEY

MAPS = Path("/proc/self/maps")


def held():
    gc.collect()
    maps = len(MAPS.read_text().splitlines()) if MAPS.exists() else 0
    return np.array([len(jax.extend.backend.get_backend().live_executables()), maps])


def fit_of_width(width):
    rng = np.random.default_rng(width)
    machine = sx.RBM.from_arrays(rng.normal(0, 0.01, (width, 2)), np.zeros(width), np.zeros(2))
    if width % 3 == 1:
        machine = sx.Ising.from_arrays(np.zeros(width), [(0, 1), (1, 2)], 0.1)
    options = [
        {"negative": sx.training.Persistent(1, jumps=False)},
        {},
        {"optimizer": optax.sgd(0.1)},
    ]
    rows = rng.integers(0, 2, (50, width))
    sx.fit(KEY, machine, rows, steps=2, decay=0, checks=1, **options[width % 3])


@pytest.mark.slow
def test_a_dozen_new_shapes_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(programs, "MOST_PROGRAMS", 4)
    monkeypatch.setattr(programs, "_programs", type(programs._programs)())
    counts = []
    for width in range(3, 15):
        fit_of_width(width)
        counts.append(held())
    executables, maps = counts[-1] - counts[2]
    assert executables <= 0
    # A single fit that stayed would hold some 200.
    assert maps < 100
