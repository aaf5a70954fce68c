"""The matrix-product kernel, against sums over the thin layers of a machine."""

import dataclasses
from itertools import pairwise

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax

import stoqjax as sx
from stoqjax.runtime.hardware import Hardware
from stoqjax.sampling import plan_kernel
from tests.oracles import all_bits
from tests.sampling.test_kernels import KEY

CHAINS = 8192
SIZES = (41, 10, 50, 9, 45)


def random_dbm(sizes, scale=0.3):
    """Random in spins, so that no layer is frozen."""
    rng = np.random.default_rng(0)
    weights = [rng.normal(0, scale, shape) for shape in pairwise(sizes)]
    biases = [rng.normal(0, 1, size) for size in sizes]
    for layer, matrix in enumerate(weights):
        biases[layer] -= matrix.sum(axis=1) / 2
        biases[layer + 1] -= matrix.sum(axis=0) / 2
    return sx.DBM.from_arrays(weights, biases)


DEEP = random_dbm(SIZES)


def second_layer_weights(dbm, beta=1.0, clamp=None):
    """P(layer 1) of a five-layer machine: enumerate layers 1 and 3, and sum the others out."""
    (w0, w1, w2, w3), b = ([beta * a for a in arrays] for arrays in (dbm.weights, dbm.biases))
    low, high = all_bits(len(b[1])), all_bits(len(b[3]))
    fields = b[0] + low @ w0.T
    terms = np.logaddexp(0, fields)
    for node, bit in (clamp or {}).items():
        terms[:, node] = bit * fields[:, node]
    top = high @ b[3] + np.logaddexp(0, b[4] + high @ w3).sum(axis=1)
    # prod(1 + e^a e^c) for every pair of states, one middle node at a time.
    joint = np.ones((len(low), len(high)))
    for below, above in zip(np.exp(b[2] + low @ w1).T, np.exp(high @ w2.T).T, strict=True):
        joint *= 1 + np.outer(below, above)
    return softmax(low @ b[1] + terms.sum(axis=1) + np.log(joint @ softmax(top)))


def p_value(bits, weights):
    """Chi-squared over the states of layer 1, in 30 bins of like weight."""
    codes = bits[:, SIZES[0] : sum(SIZES[:2])].astype(int) @ (1 << np.arange(SIZES[1]))[::-1]
    order, bins = np.argsort(weights), np.empty(len(weights), int)
    bins[order] = np.unique((29.9 * np.cumsum(weights[order])).astype(int), return_inverse=True)[1]
    expected = len(bits) * np.bincount(bins, weights)
    return stats.chisquare(np.bincount(bins[codes], minlength=len(expected)), expected).pvalue


def uses_products(machine, **options):
    return plan_kernel(machine, **options).sweep.layers is not None


@pytest.fixture(autouse=True)
def thin_layers_count_as_dense(monkeypatch):
    monkeypatch.setattr("stoqjax.sampling.kernels.dense_layout._LEAST_DEGREE", 12)


def test_a_deep_machine_matches_its_sum():
    assert uses_products(DEEP)
    bits = sx.run_chains(KEY, DEEP, chains=CHAINS, sweeps=40)
    assert p_value(bits, second_layer_weights(DEEP)) > 1e-4
    assert p_value(bits, second_layer_weights(DEEP, beta=0.9)) < 1e-6


@pytest.mark.parametrize(("as_hbm", "clusters"), [(False, False), (True, False), (False, True)])
def test_clamps_and_temperatures_by_chain(as_hbm, clusters):
    machine, odd = DEEP.to_hbm() if as_hbm else DEEP, np.arange(1024) % 2
    clamp = dict.fromkeys(range(30, 3, -2), odd)
    plan = dataclasses.replace(plan_kernel(machine, clamped=clamp), clusters=clusters)
    assert plan.sweep.layers
    bits = sx.run_chains(
        KEY, machine, chains=len(odd), sweeps=20, kernel=plan, beta=0.7 + 0.5 * odd, clamp=clamp
    )
    for bit in (0, 1):
        weights = second_layer_weights(DEEP, 0.7 + 0.5 * bit, dict.fromkeys(clamp, bit))
        assert (bits[bit::2, list(clamp)] == bit).all()
        assert p_value(bits[bit::2], weights) > 1e-4


def test_one_chain_draws_the_same_bits_as_the_first_of_many():
    def run(chains):
        return sx.run_chains(KEY, DEEP, chains=chains, sweeps=5, start=np.ones(DEEP.n_nodes))

    np.testing.assert_array_equal(run(1)[0], run(CHAINS)[0])


def test_layers_are_found_in_a_shuffled_ising_model(x64):
    rng = np.random.default_rng(1)
    order, couplings = rng.permutation(70), rng.normal(0, 0.2, (30, 40))
    fields = rng.normal(size=70)
    edges = rng.permuted(order[np.indices((30, 40)).reshape(2, -1).T + np.array([0, 30])], axis=1)
    machine, bits = sx.Ising.from_arrays(fields, edges, couplings.ravel()), rng.integers(2, size=30)
    clamp = dict(zip(order[:30].tolist(), bits, strict=True))
    assert uses_products(machine, clamped=clamp)
    drawn = sx.run_chains(KEY, machine, chains=CHAINS, sweeps=1, clamp=clamp)[:, order[30:]]
    expected = expit(-2 * (fields[order[30:]] + (2 * bits - 1) @ couplings))
    np.testing.assert_allclose(drawn.mean(axis=0), expected, atol=2 / np.sqrt(CHAINS))


def test_a_thin_tail_is_folded_into_two_layers_with_the_same_weights():
    dbm = random_dbm((40, 40, *[1] * 14))
    plan = plan_kernel(dbm)
    assert len(plan.sweep.layers.nodes) == 2
    jax.tree.map(np.testing.assert_array_equal, plan.bind(dbm), plan.bind(dbm.to_hbm()))


def test_every_node_may_be_clamped():
    clamp = {node: node % 2 for node in range(DEEP.n_nodes)}
    assert (sx.run_chains(KEY, DEEP, chains=2, sweeps=1, clamp=clamp) == [*clamp.values()]).all()


def test_forbidden_pairs_and_sparse_graphs_keep_the_sparse_kernel():
    hbm = DEEP.to_hbm()
    pairs = hbm.tables[1].copy()
    pairs[0, 0] = np.inf
    hard = hbm.replace(tables=(hbm.tables[0], pairs))
    assert not uses_products(hard)
    with pytest.raises(sx.InvalidInput, match="cannot forbid"):
        plan_kernel(hbm).bind(hard)
    edges = np.unique(np.random.default_rng(0).integers(1000, size=(20_000, 2)), axis=0)
    assert not uses_products(sx.Ising.from_arrays(np.zeros(2000), edges + np.array([0, 1000]), 1.0))


def test_an_rbm_gives_the_same_bits_traced_and_on_any_cores(monkeypatch):
    rbm = sx.RBM._from_layers(random_dbm((300, 70)))

    def run(key, rbm):
        return sx.run_chains(key, rbm, chains=48, sweeps=60)

    traced = jax.jit(run)(KEY, rbm)
    for count in (1, 3):
        monkeypatch.setattr(Hardware, "cores", count)
        np.testing.assert_array_equal(run(KEY, rbm), traced)
