"""These tests compile for an H100, which needs `jax[cuda13]` but no card."""

import os

import pytest

from benchmarks import h100


@pytest.fixture(autouse=True)
def cuda_compiler():
    if not h100.is_available():
        assert not os.environ.get("STOQJAX_NEEDS_CUDA_COMPILER"), "jax[cuda13] does not work"
        pytest.skip("jax[cuda13] is not installed")
