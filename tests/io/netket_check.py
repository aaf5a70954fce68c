"""Run as a script, because importing NetKet changes JAX's settings."""

import jax
import netket as nk
import numpy as np
import pytest

import stoqjax as sx
from tests.oracles import dense_paulis

jax.config.update("jax_disable_most_optimizations", True)

o, graph = nk.operator, nk.graph.Graph([(0, 1), (1, 2), (1, 3)])
spins, qubits = nk.hilbert.Spin(0.5, 4), nk.hilbert.Qubit(4)
rng = np.random.default_rng(0)
matrix = (square := rng.normal(size=(8, 8))) + square.T
terms = [matrix, np.diag([1.0, 3])], [[3, 0, 2], [1]]
local = o.LocalOperator(spins, *terms, constant=0.25)
strings = o.PauliStrings(qubits, ["XZII", "IYIY", "IIII", "IIZI"], [0.5, -1, 2, 3])
ising = o.Ising(spins, graph, h=0.7, J=-1.3)
dense = [operator.to_dense() for operator in (local, strings, ising)]
inverted = nk.hilbert.Spin(0.5, 4, inverted_ordering=True)
swaps = [(2 * letter, edge, 1) for edge in graph.edges() for letter in "XYZ"]

for operator, truth in [
    *zip((local, strings, ising), dense, strict=True),
    (o.LocalOperator(inverted, *terms, constant=0.25), dense[0]),
    (
        2 * ising - o.PauliStrings(spins, strings.operators, strings.weights),
        2 * dense[2] - dense[1],
    ),
    (o.Heisenberg(spins, graph, sign_rule=False), dense_paulis(swaps, 4)),
]:
    np.testing.assert_allclose(sx.io.from_netket(operator).to_sparse().toarray(), truth, atol=1e-12)
for operator in (local, strings, ising):
    difference = sx.io.from_netket(operator) - sx.io.from_netket(operator.to_numba_operator())
    assert not difference.to_sparse().nnz

sector = o.Heisenberg(nk.hilbert.Spin(0.5, 4, total_sz=0), graph)
assert sx.io.from_netket(sector, ignore_constraint=True).n_sites == 4
key, fields = jax.random.key(0), [0.9, -0.2, 1.5, 0.4]
for space, ones in [
    (nk.hilbert.Spin(0.5, 4, total_sz=1), 1),
    (nk.hilbert.Spin(0.5, 4, total_sz=1, inverted_ordering=True), 3),
    (nk.hilbert.Fock(1, 4, n_particles=1), 1),
]:
    z = o.LocalOperator(space, [np.diag([h, -h]) for h in fields], [[i] for i in range(4)])
    hop = -dense_paulis([("XX", (0, 1), 1), ("YY", (0, 1), 1)], 2).real
    operator = z + o.LocalOperator(space, [hop] * 3, [list(edge) for edge in graph.edges()])
    converted, dense = sx.io.from_netket(operator), operator.to_dense()
    assert converted.ones == ones
    order = np.argsort(space.states_to_local_indices(space.all_states()) @ np.array([8, 4, 2, 1]))
    np.testing.assert_allclose(converted.to_sparse().toarray(), dense[order][:, order], atol=1e-12)
    levels, states = np.linalg.eigh(dense)
    result = sx.measure(key, converted, {"z": sx.io.from_netket(z)})
    assert result["energy"].value == pytest.approx(levels[0])
    assert result["z"].value == pytest.approx(states[:, 0] @ z.to_dense() @ states[:, 0])

halves = nk.hilbert.Spin(0.5, 2, total_sz=0) * nk.hilbert.Spin(0.5, 2, total_sz=1)
for operator, message in [
    (o.spin.sigmaz(halves, 0), "constrained"),
    (o.spin.sigmaz(nk.hilbert.Spin(1, 2), 0), "two states"),
    (o.spin.sigmay(spins, 0), "complex"),
    (o.fermion.number(nk.hilbert.SpinOrbitalFermions(2), 0), "cannot be read"),
]:
    with pytest.raises(sx.InvalidInput, match=message):
        sx.io.from_netket(operator)
