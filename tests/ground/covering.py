import numpy as np


def assert_covers(estimate, truth, rtol=0.0, *, atol=0.0):
    """Within three error bars, which must themselves be within a tolerance."""
    assert np.all(np.abs(estimate.value - truth) <= 3 * estimate.error), (estimate, truth)
    assert np.max(estimate.error) <= max(rtol * np.max(np.abs(estimate.value)), atol), estimate
