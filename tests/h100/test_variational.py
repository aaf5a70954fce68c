import jax
import pytest

import stoqjax as sx
from benchmarks import h100

KEY, TORUS = jax.random.key(0), sx.lattice(6, 6, periodic=True)


@pytest.mark.parametrize(
    ("hamiltonian", "symmetry", "launches"),
    [(sx.tfim(TORUS, 3.0), None, 100), (sx.xxz(TORUS), "translation", 190)],
    ids=["flips", "swaps"],
)
def test_a_step_takes_few_launches_and_no_wait(hamiltonian, symmetry, launches):
    class Stop(Exception):
        pass

    machine = sx.RBM.init(KEY, 36, 72)

    def stop(history):
        raise Stop

    def sixteen_steps():
        with pytest.raises(Stop):
            sx.fit_ground_state(KEY, machine, hamiltonian, symmetry=symmetry, callback=stop)

    counts = h100.count(sixteen_steps)
    assert counts.waits == 0
    assert 16 < counts.launches <= 16 * launches
    # The largest array holds the fields of 72 units and 256 chains after each of 63 outcomes.
    assert counts.memory < 2 * 4 * 72 * 256 * 63
    assert counts.uploaded < 200_000
    assert counts.uses("highest")
    assert not counts.uses(r"= f32\S+ scatter\(")
