"""The accelerator's form of the products that draw dense layers."""

import jax
import numpy as np
import pytest

from stoqjax.sampling.kernels.dense import DenseGibbs


@pytest.mark.parametrize("is_traced", [False, True])
def test_three_bfloat16_parts_lose_no_bit_of_a_weight(is_traced, monkeypatch):
    monkeypatch.setenv("STOQJAX_HARDWARE", "accelerator")
    rng = np.random.default_rng(0)
    weights = np.float32(rng.normal(size=(8, 12)) * 10.0 ** rng.integers(-9, 9, (8, 12)))

    def make(weights):
        return DenseGibbs.stacked([weights], [np.zeros(8), np.zeros(12)])

    kernel = (jax.jit(make) if is_traced else make)(weights)
    assert kernel.weights[0][1].dtype == "bfloat16"
    pull = jax.jit(DenseGibbs.pull, static_argnums=2)
    np.testing.assert_array_equal(pull(kernel, [None, np.eye(12, dtype=np.int8)], 0), weights)
    np.testing.assert_allclose(pull(kernel, [np.eye(8) / 3, None], 1), weights.T / 3, rtol=1e-6)
