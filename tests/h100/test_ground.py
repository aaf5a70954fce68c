"""What state vectors ask of an H100."""

import stoqjax as sx
from benchmarks import h100
from stoqjax.quantum import statevector
from stoqjax.quantum.imaginary_time import split


def test_lanczos_never_waits_and_holds_a_few_vectors():
    hamiltonian, found = sx.tfim(sx.lattice(4, 4), 3.0), []
    counts = h100.count(lambda: found.append(statevector.lowest(hamiltonian)))
    assert abs(found[0].energy - statevector.lowest(hamiltonian).energy) < 1e-10
    # It takes fewer than 64 iterations.
    assert 0 < counts.launches <= 64 * 7
    assert counts.waits == 0
    assert counts.memory <= 7 * (8 << 16)
    assert counts.uploaded <= 3.1 * (8 << 16)
    assert not counts.uses(r"f32\[\d{3}")


def test_a_time_step_of_a_state_vector_never_waits():
    splitting = split(sx.tfim(sx.lattice(4, 4), 3.0))
    counts = h100.count(lambda: statevector.evolve(splitting, 0.1, 10))
    assert 0 < counts.launches <= 10 * 12
    assert counts.waits == 0
    assert counts.memory <= 7 * (8 << 16)
