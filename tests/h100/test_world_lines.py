"""What a sweep of the world lines asks of an H100."""

import pytest

from benchmarks import h100, world_lines
from stoqjax.qmc.world_lines.device.chains import _BYTES_PER_SLOT

FLOAT_SCATTER = r"= f\d+\[[^ ]* scatter\("


@pytest.mark.parametrize("model", ["Ising", "Heisenberg"])
def test_an_observed_sweep_never_waits(model):
    made = []

    def job():
        made.append(world_lines.chains(model, 8, 4.0))
        made[0].observe(2, 1)

    counts, limits = h100.count(job), made[0]._limits
    assert 0 < counts.launches <= 2 * 120
    assert counts.waits == 0
    assert counts.memory <= _BYTES_PER_SLOT * made[0].n_chains * (limits.offers + limits.kinks)
    assert not counts.uses(FLOAT_SCATTER)
