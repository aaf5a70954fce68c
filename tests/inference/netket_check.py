"""Run in a process of its own, because importing NetKet changes JAX's settings."""

import dimod
import netket as nk
import networkx as nx
import numpy as np
from scipy.special import softmax

import stoqjax as sx
from stoqjax.inference import SpinRBM

# Three different fields: the same state in stoqjax, NetKet and dimod.
fields, space = np.array([0.3, -0.8, 1.4]), nk.hilbert.Spin(0.5, 3)
module, variables = SpinRBM.from_rbm(sx.RBM.from_arrays(np.zeros((3, 2)), -2 * fields, [0, 0]))
state = nk.vqs.FullSumState(space, module, variables=variables)
reads = dimod.ExactSolver().sample_ising(dict(enumerate(fields)), {})
codes = (reads.record.sample > 0) @ (4 >> np.array(list(reads.variables)))
wanted = softmax(-reads.record.energy)[np.argsort(codes)]
np.testing.assert_allclose(state.to_array() ** 2, wanted, atol=1e-12)
first_z = state.expect(nk.operator.spin.sigmaz(space, 0)).mean
np.testing.assert_allclose(first_z, np.tanh(fields[0]), atol=1e-12)

# A state that NetKet has optimised comes back as the distribution of the ground state.
hamiltonian = nk.operator.IsingJax(space, nk.graph.Chain(3, pbc=False), h=1.0, J=-1.0)
module = SpinRBM(3)
state = nk.vqs.FullSumState(space, module, seed=0)
driver = nk.driver.VMC_SR(
    hamiltonian, nk.optimizer.Sgd(0.05), variational_state=state, diag_shift=1e-4
)
driver.run(150, show_progress=False)
ground = np.linalg.eigh(sx.tfim(nx.path_graph(3), 1.0).to_sparse().toarray())[1][:, 0]
np.testing.assert_allclose(
    sx.exact.probabilities(module.to_rbm(state.variables)), ground**2, atol=2e-3
)
