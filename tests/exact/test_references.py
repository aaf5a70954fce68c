"""Published values and closed forms, in float32."""

import jax
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import stoqjax as sx
from benchmarks.suites.boundary import kaufman
from stoqjax import exact, io
from tests.oracles import all_bits

NETWORKS = "DBN_11 DBN_14 Grids_11 Grids_12 Grids_15 Grids_17 Segmentation_11 Segmentation_12"


@pytest.mark.parametrize("name", NETWORKS.split())
@pytest.mark.slow
def test_uai_competition(reference_data, name):
    path = reference_data / "uai" / f"{name}.uai"
    machine, answers = io.read_uai(path), path.with_suffix(".uai.MAR")
    published = float(path.with_suffix(".uai.PR").read_text().split()[1])
    # Under jit the arithmetic itself is in float32, and not only the result.
    for transform in (lambda function: function, jax.jit):
        if answers.exists():
            log_z, marginals = transform(lambda m: (exact.log_z(m), exact.marginals(m)))(machine)
            ones = np.array(answers.read_text().split()[4::3], float)
            assert_allclose(marginals, ones, atol=1e-5)
        else:
            log_z = transform(exact.log_z)(machine)
        assert log_z.dtype == np.float32
        assert_allclose(float(log_z) / np.log(10), published, rtol=5e-6)


@pytest.mark.parametrize("side", range(2, 9))
def test_critical_torus(side):
    coupling = np.log(1 + np.sqrt(2)) / 2
    sites = np.arange(side**2).reshape(side, side)
    edges = [np.stack([sites, np.roll(sites, 1, axis)], -1).reshape(-1, 2) for axis in (0, 1)]
    torus = sx.Ising.from_arrays(np.zeros(side**2), np.concatenate(edges), -coupling)
    truth = {4: 15.521915458755, 8: 60.141780789069}.get(side, kaufman(side, coupling))
    assert_allclose(kaufman(side, coupling), truth, rtol=1e-12)
    assert_allclose(exact.log_z(torus), truth, rtol=1e-6)
    with jax.enable_x64(True):
        assert_allclose(exact.log_z(torus), truth, rtol=1e-12)


@pytest.mark.parametrize("scale", [0.05, 2.0])
def test_wide_rbm(scale):
    rng = np.random.default_rng(0)
    weights, a, b = scale * rng.normal(size=(784, 13)), rng.normal(size=784), rng.normal(size=13)
    hidden = all_bits(13)
    logs = hidden @ b + np.logaddexp(0, hidden @ weights.T + a).sum(axis=1)
    rbm = sx.RBM.from_arrays(weights, a, b)
    assert_allclose(exact.log_z(rbm), logsumexp(logs), rtol=1e-6)
    assert_allclose(exact.marginals(rbm)[784:], np.exp(logs - logsumexp(logs)) @ hidden, atol=1e-6)


@pytest.mark.usefixtures("x64")
def test_irregular_graph_against_ocean():
    import dimod
    from dwave.samplers import TreeDecompositionSampler

    rng, edges = np.random.default_rng(1), np.array(nx.random_regular_graph(3, 110, seed=1).edges)
    h, couplings = rng.normal(size=110), rng.normal(size=len(edges))
    model = dimod.BQM.from_numpy_vectors(h, (*edges.T, couplings), 0.0, "SPIN")
    info = TreeDecompositionSampler().sample(model, beta=1.0).info
    machine = sx.Ising.from_arrays(h, edges, couplings)
    ones = [info["variable_marginals"][node] for node in range(110)]
    assert_allclose(exact.log_z(machine), info["log_partition_function"], rtol=1e-12)
    for marginals in (exact.marginals, jax.jit(exact.marginals)):
        assert_allclose(marginals(machine), ones, atol=1e-10)
    samples = np.asarray(exact.sample(jax.random.key(0), machine, 4000))
    assert_allclose(samples.mean(axis=0), ones, atol=4.5 * 0.5 / np.sqrt(4000))
