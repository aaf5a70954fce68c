import jax
import numpy as np
import pytest

from stoqjax.mps.truncation import split

VALUES = 0.1 ** np.arange(5)


def matrix():
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(rows, 5)))[0] for rows in (7, 6))
    return left * VALUES @ right.T


@pytest.mark.parametrize("function", [split, jax.jit(split, static_argnums=1)])
@pytest.mark.parametrize(("most", "cutoff", "rank"), [(3, 0.0, 3), (4, 1e-3, 2), (4, 2.0, 1)])
def test_the_discarded_weight_is_the_squared_error(function, most, cutoff, rank):
    left, values, right, discarded = map(np.asarray, function(matrix(), most, cutoff))
    assert len(values) == (rank if function is split else most)
    np.testing.assert_allclose(values[values > 0], VALUES[:rank], rtol=1e-4)
    error = np.sum((left * values @ right - matrix()) ** 2) / np.sum(VALUES**2)
    assert discarded == pytest.approx(error, rel=1e-3)


def test_a_zero_matrix_keeps_one_state():
    found = split(np.zeros((3, 4)), 2)
    assert (found.values.tolist(), found.discarded) == ([0.0], 0.0)
