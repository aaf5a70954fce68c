"""What training and the dense kernel ask of an H100."""

import re
from itertools import combinations

import jax
import numpy as np
import optax
import pytest

import stoqjax as sx
from benchmarks import h100
from stoqjax.training import Tempering, recipe

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
WIDE = sx.RBM.from_arrays(RNG.normal(0, 0.01, (784, 500)), np.zeros(784), np.zeros(500))


def adds_floats_in_any_order(text):
    scatters = re.findall(
        r"= f\d+\S* scatter\((?!.*unique_indices=true).*to_apply=(%[\w.-]+)", text
    )
    bodies = (text.partition(f"\n{name} ")[2].partition("\n}")[0] for name in scatters)
    return any(" add(" in body for body in bodies)


def rounded_products(counts):
    """Products of float32 that may use TF32."""
    lines = (line for text in counts.texts for line in text.splitlines())
    products = [line for line in lines if re.search(r"= \(?f32.*( dot\(|__cublas)", line)]
    return [line for line in products if not re.search("highest|dot_f32_f32_f32", line, re.I)]


@pytest.mark.parametrize(("steps", "checks"), [(200, 20), (320, 20)])
def test_a_whole_fit_of_a_wide_rbm(steps, checks):
    rows = RNG.random((30_000, 784), np.float32) < 0.13
    counts = h100.count(lambda: sx.fit(KEY, WIDE, rows, steps=steps, checks=checks).history)
    assert counts.launches <= 40 * steps
    assert counts.waits == 0
    data, weights = rows.size / 8, 4 * WIDE.weights.size
    # Beside them go the scored rows, the first chains, and the numbers of each batch's rows.
    assert data + weights < counts.uploaded < data + weights + 2e6
    assert counts.memory < data + 20 * weights


@pytest.mark.parametrize("options", [{"negative": "exact"}, {"optimizer": optax.lbfgs()}])
def test_exact_gradients_and_scores_keep_full_precision(options):
    rbm = sx.RBM.from_arrays(RNG.normal(0, 0.01, (40, 8)), np.zeros(40), np.zeros(8))
    rows = RNG.integers(0, 2, (100, 40))
    counts = h100.count(lambda: sx.fit(KEY, rbm, rows, steps=1, decay=0, **options).history)
    assert counts.uses(r" dot\(|__cublas")
    assert not rounded_products(counts)


def test_jumps_keep_full_precision():
    rows = RNG.integers(0, 2, (600, 784))
    counts = h100.count(lambda: sx.fit(KEY, WIDE, rows, steps=1, decay=0).history, "view_state")
    assert counts.uses(r" dot\(|__cublas")
    assert not rounded_products(counts)


@pytest.mark.parametrize(
    ("edges", "negative"),
    [
        ([(i, (i + step) % 200) for i in range(200) for step in (1, 7)], None),
        ([(i, j) for i, j in combinations(range(48), 2) if (i + j) % 2], Tempering(levels=3)),
    ],
    ids=["sparse", "dense"],
)
def test_training_on_a_graph_repeats_and_never_waits(edges, negative, monkeypatch):
    monkeypatch.setattr(recipe, "_CHECK_WORK", 0)
    size = np.max(edges) + 1
    ising = sx.Ising.from_arrays(np.zeros(size), edges, 0.01, n_visible=size - 12)
    rows = RNG.integers(0, 2, (100, size - 12))
    counts = h100.count(
        lambda: sx.fit(KEY, ising, rows, negative=negative, steps=1, decay=0).history
    )
    assert not any(map(adds_floats_in_any_order, counts.texts))
    assert counts.waits == 0


def test_a_scatter_add_would_be_noticed():
    counts = h100.count_jitted(lambda *a: jax.ops.segment_sum(*a, 5), np.ones(99), np.arange(99))
    assert adds_floats_in_any_order(counts.texts[0])


def test_dense_sweeps_use_tensor_cores_in_few_launches():
    sweeps = 64
    counts = h100.count(lambda: sx.sampling.run_chains(KEY, WIDE, chains=256, sweeps=sweeps))
    assert counts.launches <= 8 * sweeps
    assert counts.waits == 0
    assert counts.uses(r"bf16\[(1500,784|2352,500)\]")
    assert counts.memory < 8 * 4 * WIDE.weights.size + 50 * 256 * WIDE.n_nodes
