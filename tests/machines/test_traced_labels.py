"""`jit` and `vmap` never change how labelled columns are read."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stoqjax as sx
from stoqjax import inference
from stoqjax.io import LabelledRows

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
W, A, B = RNG.normal(size=(4, 2)), RNG.normal(size=4), RNG.normal(size=2)
RBM = sx.RBM.from_arrays(W, A, B, visible_labels="abcd")
BITS, ORDER = RNG.integers(0, 2, (6, 4), np.int32), [2, 0, 3, 1]
ROWS = LabelledRows(BITS, "abcd")[:, ORDER]
MASK, PICKS = np.int32([[1], [0], [1], [1], [0], [1]]), np.int32([5, 0, 2])


def free_energy(bits):
    return -bits @ A - np.logaddexp(0, bits @ W + B).sum(axis=-1)


@pytest.mark.parametrize("seed", range(2))
def test_tracing_a_call_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    rows = LabelledRows(BITS, "abcd")[:, rng.permutation(4)]
    ising = sx.Ising.from_arrays(A, [(0, 1), (1, 3)], rng.normal(size=2), labels="abcd")

    def calls(x):
        return (
            ising.energy(x),
            RBM.free_energy(x),
            sx.free_energy(RBM, 2 * x - 1),
            sx.exact.log_prob(ising, x),
            inference.mean_field(RBM, x)[0],
        )

    expected = calls(BITS)
    for traced in (jax.jit(calls), jax.jit(jax.vmap(calls))):
        for found, truth in zip(traced(rows), expected, strict=True):
            assert_allclose(found, truth, atol=1e-5)
    assert_allclose(jax.vmap(RBM.free_energy)(rows), free_energy(BITS), rtol=1e-5)
    assert_allclose(jax.lax.map(RBM.free_energy, rows), free_energy(BITS), rtol=1e-5)
    run = jax.jit(lambda start: sx.run_chains(KEY, ising, chains=6, sweeps=0, start=start))
    assert_array_equal(run(rows), BITS)


@pytest.mark.parametrize(
    "operation",
    [
        lambda x, mask, picks: mask * x,
        lambda x, mask, picks: x ^ mask,
        lambda x, mask, picks: MASK & x,
        lambda x, mask, picks: jnp.asarray(mask) > x,
        lambda x, mask, picks: abs(-x).astype(np.float32).round().clip(0, 1),
        lambda x, mask, picks: x[picks],
        lambda x, mask, picks: x[picks[None], :],
        lambda x, mask, picks: x.reshape(2, 3, -1)[1, ::2].copy(),
        lambda x, mask, picks: x * x[:1],
        lambda x, mask, picks: list(x)[3],
    ],
)
def test_the_same_operations_keep_the_labels_when_traced(operation):
    def score(*arguments):
        return RBM.free_energy(operation(*arguments))

    expected = free_energy(np.asarray(operation(BITS, MASK, PICKS), float))
    assert_allclose(score(ROWS, MASK, PICKS), expected, rtol=1e-5)
    assert_allclose(jax.jit(score)(ROWS, MASK, PICKS), expected, rtol=1e-5)
    assert jax.jit(operation)(ROWS, MASK, PICKS).labels == ROWS.labels


def test_rows_in_a_closure_keep_their_labels_beside_tracers():
    found = jax.jit(lambda mask: [RBM.free_energy(x) for x in (mask * ROWS, ROWS * mask)])(MASK)
    assert_allclose(found, [free_energy(BITS * MASK)] * 2, rtol=1e-5)


def test_traced_columns_that_do_not_fit_are_refused():
    with pytest.raises(sx.InvalidInput, match="unknown 'e'"):
        jax.jit(RBM.free_energy)(LabelledRows(BITS, "abce"))
    with pytest.raises(sx.InvalidInput, match="traced index"):
        jax.jit(lambda x, order: RBM.free_energy(x[:, order]))(ROWS, np.array(ORDER))


def test_a_carry_keeps_its_labels_or_is_refused():
    def flip(x):
        return jax.lax.fori_loop(0, 3, lambda _, bits: 1 - bits, x)

    def sweep(_, bits):  # The result is in the machine's order, which is not that of the carry.
        return sx.run_chains(KEY, ising, chains=6, sweeps=0, start=bits).astype(np.int32)

    ising = sx.Ising.from_arrays(A, [], 0, labels="abcd")
    for run in (flip, jax.jit(flip)):
        assert_allclose(RBM.free_energy(run(ROWS)), free_energy(1 - BITS), rtol=1e-5)
    with pytest.raises(TypeError, match="TracedRows"):
        jax.lax.fori_loop(0, 3, sweep, ROWS)


@pytest.mark.parametrize(
    "function",
    [
        jnp.asarray,
        lambda x: jnp.mean(x, axis=0) + x.sum(axis=0) / len(x),
        lambda x: x.T @ x + jnp.ones((4, 6)) @ x,
        lambda x: jnp.concatenate([x, jnp.where(x, 2, x)]),
        lambda x: jnp.einsum("ri,ih->rh", x, W),
        lambda x: jnp.take(jnp.arange(2), x),
        lambda x: jax.nn.one_hot(x, 2).sum(axis=1),
        lambda x: jax.random.permutation(KEY, x),
    ],
)
def test_jax_functions_take_the_columns_as_they_stand(function, users_promotion):
    for run in (function, jax.jit(function)):
        assert_allclose(run(ROWS), function(BITS[:, ORDER]), rtol=1e-6)


def test_flax_modules_keep_and_match_labels():
    module, variables = inference.LinenRBM.from_rbm(RBM)
    assert_allclose(jax.jit(module.apply)(variables, ROWS), -free_energy(BITS), rtol=1e-5)
    means = module.apply(variables, ROWS, method="features")
    assert_allclose(means, 1 / (1 + np.exp(-BITS @ W - B)), rtol=1e-5)
    assert module.to_rbm(variables).visible_labels == tuple("abcd")
    module, variables = inference.SpinRBM.from_rbm(RBM)
    assert_allclose(module.apply(variables, 1 - 2 * ROWS), -free_energy(BITS) / 2, atol=1e-5)
    assert module.to_rbm(variables).visible_labels == tuple("abcd")


def test_an_nnx_module_keeps_and_matches_labels():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    call = nnx.jit(lambda module, rows: module(rows))
    assert_allclose(call(inference.NnxRBM.from_rbm(RBM), ROWS), -free_energy(BITS), rtol=1e-5)
