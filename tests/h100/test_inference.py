import jax
import numpy as np

import stoqjax as sx
from benchmarks import h100
from tests.inference.machines import layered

KEY, RBM = jax.random.key(0), layered((200, 96), 0.1)
ROWS = np.random.default_rng(0).integers(0, 2, (256, 200))
# A float for each node of each row, in bytes.
STATE = 4 * 256 * 296


def test_a_masked_sweep_takes_few_launches_and_no_wait():
    missing = np.random.default_rng(1).random(ROWS.shape) < 0.3
    counts = h100.count(lambda: sx.fill_in(KEY, RBM, ROWS, missing, sweeps=32))
    assert counts.waits == 0
    assert 32 < counts.launches <= 32 * 10
    assert counts.memory < 8 * STATE


def test_scores_are_at_full_precision_and_never_wait():
    for score in sx.features, sx.free_energy, sx.pseudo_likelihood:
        counts = h100.count(lambda score=score: score(RBM, ROWS))
        assert (counts.waits, counts.uses("highest")) == (0, True)
        assert 0 < counts.launches <= 30
        assert counts.memory < 8 * STATE


def test_mean_field_is_at_full_precision_and_never_waits():
    dbm = layered((200, 64, 32), 0.1)
    counts = h100.count(lambda: sx.inference.mean_field(dbm, ROWS, 10))
    assert (counts.waits, counts.uses("highest")) == (0, True)
    assert 10 < counts.launches <= 10 * 7
    assert counts.memory < 8 * STATE
