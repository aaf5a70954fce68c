import numpy as np


def assert_covers(estimate, truth, rtol=None):
    assert np.all(np.abs(estimate.value - truth) <= 3 * estimate.error), (estimate, truth)
    if rtol:
        assert np.max(estimate.error) <= rtol * np.max(np.abs(estimate.value))
