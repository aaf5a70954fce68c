import jax
import numpy as np

import stoqjax as sx
from benchmarks import h100
from benchmarks.graphs import random_ising
from stoqjax import exact

# A scatter whose indices may repeat, and a product that may be rounded to TF32.
UNREPEATABLE = r"= f\d+\S* scatter\((?!.*unique_indices=true)"
ROUNDED = r"= f32\S* dot\((?!.*highest)"


def ising(family, *sizes):
    return sx.Ising.from_arrays(*random_ising(family, list(sizes)))


def test_log_z_of_a_grid_runs_on_the_card_without_jit():
    grid = ising("grid", 20, 20)
    counts = h100.count(lambda: exact.log_z(grid))
    assert 100 < counts.launches <= 600, counts
    assert counts.waits == 0, counts
    assert counts.memory <= 12 * 4 * 2 ** exact.cost(grid).width, counts
    assert not counts.uses(f"{UNREPEATABLE}|{ROUNDED}|f64")


def test_marginals_and_samples_are_repeatable_and_hardly_wait():
    def ask(machine, key):
        return exact.marginals(machine), exact.sample(key, machine, 100)

    counts = h100.count_jitted(ask, ising("grid", 4, 4).to_hbm(), jax.random.key(0))
    # Each of the two asks whether it must go again in logarithms.
    assert counts.open_loops == 2, counts
    assert counts.waits <= 4, counts
    assert not counts.uses(f"{UNREPEATABLE}|{ROUNDED}")


def test_a_long_strip_is_a_loop_of_static_length():
    strip = jax.tree.map(np.float32, ising("grid", 4, 600).to_hbm())
    counts = h100.count_jitted(exact.marginals, strip)
    assert counts.waits <= 2, counts
    assert counts.texts[0].count(" fusion(") < 200
    assert counts.memory < 4 * exact.cost(strip).memory, counts
    assert not counts.uses(f"{UNREPEATABLE}|{ROUNDED}")
