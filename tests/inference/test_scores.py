import warnings

import jax
import numpy as np
import pytest
from scipy.special import expit, logsumexp, softmax

import stoqjax as sx
from stoqjax import inference
from stoqjax.machines import SparseWeights
from stoqjax.machines.labelled_rows import LabelledRows
from tests.inference.machines import LABELLED, MACHINES, layered, on_graph
from tests.oracles import all_bits, log_output, log_weights
from tests.sampling.test_kernels import CONSTRAINED

KEY, ROWS = jax.random.key(0), all_bits(6)
REPEATED = SparseWeights.from_entries((6, 2), [0, 0, 3], [1, 1, 0], np.array([1.0, 2.0, -1.0]))
SCORED = MACHINES | {
    "huge weights": layered((6, 3), scale=200.0),
    "repeated entries": sx.RBM.from_arrays(REPEATED, np.ones(6), np.ones(2)),
}


def pseudo_likelihoods(logs):
    flipped = np.arange(len(logs))[:, None] ^ (1 << np.arange(len(logs).bit_length() - 1))
    return (logs[:, None] - np.logaddexp(logs[:, None], logs[flipped])).sum(axis=1)


@pytest.mark.parametrize("name", SCORED)
def test_scores_and_features_match_enumeration(name):
    machine = SCORED[name]
    logs, joint = log_output(machine.to_hbm()), log_weights(machine.to_hbm()).reshape(64, -1)
    close = {"rtol": 1e-5, "atol": 1e-5}
    np.testing.assert_allclose(inference.free_energy(machine, ROWS), -logs, **close)
    found = inference.pseudo_likelihood(machine, ROWS)
    np.testing.assert_allclose(found, pseudo_likelihoods(logs), **close)
    means = softmax(joint, axis=1) @ all_bits(machine.n_hidden)
    np.testing.assert_allclose(inference.features(machine, ROWS), means, **close)


def test_many_rows_and_groups_of_hidden_nodes(x64):
    rbm = layered((300, 37), scale=0.3)
    rows = np.random.default_rng(0).integers(0, 2, (2, 301, 300))
    found = inference.pseudo_likelihood(rbm, 2 * rows - 1)
    assert found.shape == (2, 301)
    for row, score in zip(rows[1, -3:], found[1, -3:], strict=True):
        states = np.vstack([row ^ np.eye(300, dtype=int), row])
        fields = states @ rbm.weights + rbm.hidden_bias
        logs = states @ rbm.visible_bias + np.logaddexp(0, fields).sum(axis=1)
        assert score == pytest.approx(-np.logaddexp(0, logs[:-1] - logs[-1]).sum(), rel=1e-10)


def test_forbidden_rows_and_neighbours():
    machine = CONSTRAINED["equalities"]
    found = inference.pseudo_likelihood(machine, [[0, 0, 1, 0], [0, 1, 0, 0]])
    np.testing.assert_array_equal(found, [0, -np.inf])


@pytest.mark.parametrize("name", ["rbm", "hbm", "ising without hidden nodes"])
def test_one_row_and_no_rows(name):
    machine = MACHINES[name]
    for rows, shape in (ROWS[5], ()), (ROWS[:0], (0,)):
        assert inference.free_energy(machine, rows).shape == shape
        assert inference.pseudo_likelihood(machine, rows).shape == shape
        assert inference.features(machine, rows).shape == (*shape, machine.n_hidden)


@pytest.mark.parametrize(
    "machine",
    [layered((6, 3, 4, 2), 0.8), MACHINES["sparse dbm"], on_graph(sx.Ising, 12, 0.3)],
    ids=["deep", "sparse", "graph"],
)
def test_mean_field_solves_its_equations(machine):
    means = inference.features(machine, ROWS, method="mean_field")
    states = all_bits(machine.n_hidden)
    logs = log_weights(machine.to_hbm()).reshape(64, -1)
    factors = np.where(states[None], means[:, None], 1 - means[:, None]).astype(float)
    for node, signs in enumerate(2 * states.T - 1):
        others = np.delete(factors, node, axis=2).prod(axis=2)
        np.testing.assert_allclose(means[:, node], expit((others * logs) @ signs), atol=3e-3)


def test_the_bound_is_the_likelihood_less_the_divergence():
    dbm = MACHINES["dbm"]
    means = inference.features(dbm, ROWS, method="mean_field").astype(float)
    q = np.where(all_bits(5)[None], means[:, None], 1 - means[:, None]).prod(axis=2)
    logs = log_weights(dbm.to_hbm()).reshape(64, -1)
    truth = (q * (logs - np.log(q))).sum(axis=1).mean() - logsumexp(logs)
    bound = inference.lower_bound(KEY, dbm, ROWS)
    assert (bound.value, bound.error) == (pytest.approx(truth, abs=1e-4), 0)
    assert bound.value < sx.log_likelihood(KEY, dbm, ROWS).value - 0.01


def test_the_bound_of_an_rbm_is_its_likelihood():
    bound, full = (
        f(KEY, MACHINES["rbm"], ROWS) for f in (inference.lower_bound, sx.log_likelihood)
    )
    assert bound.value == pytest.approx(full.value, abs=1e-4)


def test_free_energy_can_be_differentiated():
    rbm = MACHINES["rbm"]
    slopes = jax.grad(lambda machine: inference.free_energy(machine, ROWS[9]))(rbm)
    means = expit(ROWS[9] @ rbm.weights + rbm.hidden_bias)
    np.testing.assert_allclose(slopes.weights, -np.outer(ROWS[9], means), atol=1e-6)


def test_wide_hidden_layers_are_refused_with_the_remedy():
    dbm = layered((6, 60, 60), 0.1)
    with pytest.raises(sx.TooLarge, match="lower_bound"):
        inference.free_energy(dbm, ROWS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: inference.features(MACHINES["rbm"], ROWS[:, :5]), r"\(\.\.\., 6\)"),
        (lambda: inference.features(MACHINES["rbm"], ROWS / 2), "threshold"),
        (lambda: inference.features(MACHINES["hbm"], ROWS, method="mean_field"), "mean field"),
        (lambda: inference.features(MACHINES["rbm"], ROWS, method="chains"), "method"),
        (lambda: inference.pseudo_likelihood(ROWS, MACHINES["rbm"]), "expected a machine"),
        (lambda: inference.free_energy(MACHINES["rbm"].replace(offset=np.nan), ROWS), "NaN"),
        (lambda: inference.lower_bound(KEY, MACHINES["hbm"], ROWS), "log_likelihood"),
        (lambda: inference.lower_bound(KEY, MACHINES["dbm"], ROWS[:0]), "at least one row"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(sx.InvalidInput, match=message):
        call()


def test_a_row_has_the_same_features_in_any_company():
    for machine in layered((6, 3, 4, 2)), on_graph(sx.Ising, 12):
        together = inference.features(machine, ROWS, method="mean_field")
        alone = [inference.features(machine, row, method="mean_field") for row in ROWS[:8]]
        np.testing.assert_allclose(alone, together[:8], atol=1e-6)


@pytest.mark.parametrize(
    "function", [inference.features, inference.free_energy, inference.pseudo_likelihood]
)
def test_labelled_columns_may_come_in_any_order(function):
    machine, order = LABELLED, np.random.default_rng(0).permutation(6)
    shuffled = LabelledRows(ROWS, "abcdef")[:, order]
    np.testing.assert_array_equal(function(machine, shuffled), function(machine, ROWS))
    with pytest.raises(sx.InvalidInput, match="no column for 'f'"):
        function(machine, LabelledRows(ROWS, "abcdez"))


def test_features_warn_once_if_mean_field_is_unasked_and_inexact():
    wide = layered((6, 24, 24), scale=0.2)
    with pytest.warns(UserWarning, match="method=") as caught:
        means = inference.features(wide, ROWS)
    assert len(caught) == 1
    first, second = wide.weights
    apart = sx.DBM.from_arrays([first, 0 * second], wide.biases)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(inference.features(wide, ROWS, method="mean_field"), means)
        inference.features(MACHINES["dbm"], ROWS)
        exact = inference.features(apart, ROWS)
    np.testing.assert_allclose(exact[:, :24], expit(ROWS @ first + wide.biases[1]), atol=1e-5)
