import os
from pathlib import Path

import jax
import pytest

# Workers inherit this. They fill the cores already, so BLAS threads would only wait for each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")


@pytest.fixture
def reference_data():
    folder = os.environ.get("STOQJAX_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("STOQJAX_REFERENCE_DATA does not name a folder")
    return Path(folder)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def users_promotion():
    """JAX's default rules, for tests that run code as users write it."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def cpu_shapes(monkeypatch):
    """For tests of the host's logic that need a CPU's few chains to miss something."""
    monkeypatch.setenv("STOQJAX_HARDWARE", "cpu")
