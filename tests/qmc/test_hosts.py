import json
from pathlib import Path

import jax
import pytest

import stoqjax as sx
from stoqjax.runtime.hardware import Hardware
from tests.runtime.hosts import run_alone, run_pair


def measure_into(folder, cores):
    """Two hosts of one core run the chains of one host of two."""
    Hardware.cores = cores
    ring, path = sx.tfim(sx.lattice(32, periodic=True), 1.0), Path(folder) / f"{cores}.stoq"
    for _ in range(2):  # The second call reads the checkpoint.
        found = sx.measure(jax.random.key(0), ring, rtol=3e-3, beta=4.0, checkpoint=path)["energy"]
    (Path(folder) / f"{cores}-{jax.process_index()}.json").write_text(json.dumps(found.value))


@pytest.mark.slow
def test_chains_spread_over_hosts(tmp_path, monkeypatch):
    monkeypatch.setenv("STOQJAX_HARDWARE", "cpu")
    assert run_alone(measure_into, str(tmp_path), 2) == 0
    assert run_pair(measure_into, str(tmp_path), 1) == [0, 0]
    values = [json.loads(path.read_text()) for path in tmp_path.glob("*.json")]
    assert values == [values[0]] * 3
