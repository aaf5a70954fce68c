import json
import zipfile

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import stoqjax as sx
from stoqjax.arrays import bit_table
from stoqjax.io import LabelledRows

KEY = jax.random.key(0)
H, PATH, ORDER = np.array([-1, 1, 0.3, -0.5]), [(0, 1), (1, 2), (2, 3)], [2, 0, 3, 1]
STATES = bit_table(4)
SPINS = 2 * STATES - 1
ENERGIES = SPINS @ H - 0.2 * (SPINS[:, 1:] * SPINS[:, :-1]).sum(axis=1)
LOGS = -ENERGIES - np.log(np.exp(-ENERGIES).sum())


def path(labels):
    return sx.Ising.from_arrays(H, PATH, -0.2, labels=labels)


def permuted(labels):
    """The same distribution over the labels, with the nodes in another order."""
    edges = np.argsort(ORDER)[np.array(PATH)]
    return sx.Ising.from_arrays(H[ORDER], edges, -0.2, labels=[labels[i] for i in ORDER])


@pytest.mark.parametrize("labels", [(3, 0, 2, 1), (1, 2, 3, 4), tuple("abcd")])
@pytest.mark.parametrize("route", ["rbm", "dbm", "rbm ising", "dbm rbm boltzmann"])
def test_conversions_keep_the_labels_of_visible_nodes(labels, route):
    machine = path(labels)
    for to in route.split():
        machine = sx.convert(machine, to).machine
    assert machine.labels[:4] == labels
    assert len(set(machine.labels)) == machine.n_nodes
    rows = LabelledRows(STATES, labels)[:, ORDER]
    assert_allclose(sx.exact.log_prob(machine, rows), LOGS, atol=2e-3)
    assert list(sx.dwave.to_bqm(machine).variables)[:4] == list(labels)


def test_a_labelled_rbm_matches_rows_and_clamps():
    W, a, b = np.arange(8.0).reshape(4, 2) / 8, H, [0.1, -0.2]
    plain = sx.RBM.from_arrays(W, a, b)
    rows = LabelledRows(STATES, "abcd")[:, ORDER]
    free = -STATES @ a - np.logaddexp(0, STATES @ W + b).sum(axis=1)
    for weights in (W, sparse.csr_array(W)):
        rbm = sx.RBM.from_arrays(weights, a, b, visible_labels="abcd")
        assert rbm.labels == rbm.as_dbm().labels == ("a", "b", "c", "d", 4, 5)
        assert_allclose(rbm.free_energy(rows), free, rtol=1e-5)
        assert_allclose(sx.free_energy(rbm, rows), free, rtol=1e-5)
    expected = sx.exact.log_z(plain, clamp={1: 1, 5: 0})
    for clamp in ({1: 1, 5: 0}, {"b": 1, 5: 0}):
        assert_allclose(sx.exact.log_z(rbm, clamp=clamp), expected, rtol=1e-6)
    with pytest.raises(sx.InvalidInput, match="one for each visible node"):
        sx.RBM.from_arrays(W, a, b, visible_labels="abc")


def test_files_hold_labels_only_if_there_are_any(tmp_path):
    for convert in (sx.to_rbm, sx.to_dbm):
        for labels in (None, tuple("abcd")):
            sx.save(tmp_path / "m", convert(path(labels)))
            assert sx.load(tmp_path / "m").visible_labels == labels
            with zipfile.ZipFile(tmp_path / "m") as archive:
                (fields,) = json.loads(archive.read("manifest.json"))["value"].values()
            assert ("visible_labels" in fields) == bool(labels)


@pytest.mark.parametrize("labels", [(3, 0, 2, 1), "abcd"])
def test_distances_match_two_machines_by_label(labels):
    one, other = path(labels), permuted(labels)
    assert sx.exact.total_variation(one, other) < 1e-6
    assert abs(sx.exact.kl_divergence(other, one, clamp={str(labels[0]): 1})) < 1e-6
    assert_allclose(sx.exact.fidelity(one, other), 1, atol=1e-6)
    by_position = np.exp(LOGS).reshape(2, 2, 2, 2).transpose(ORDER).ravel()
    expected = np.abs(by_position - np.exp(LOGS)).sum() / 2
    assert_allclose(sx.exact.total_variation(one, sx.to_hbm(other)), expected, rtol=1e-5)


def test_distances_refuse_what_does_not_pair_off():
    with pytest.raises(sx.InvalidInput, match="see 'd', 'e'"):
        sx.exact.fidelity(path("abcd"), path("abce"))
    with pytest.raises(sx.InvalidInput, match="another node in each"):
        sx.exact.fidelity(path("abcd"), permuted("abcd"), clamp={0: 1})


def test_a_position_that_is_the_label_of_another_node_is_refused():
    with pytest.raises(sx.InvalidInput, match="3 in clamp is ambiguous"):
        sx.exact.log_z(path((1, 2, 3, 4)), clamp={0: 1, 3: 0})
    expected = np.log(np.exp(-ENERGIES[STATES[:, 0] == 1]).sum())
    assert_allclose(sx.exact.log_z(path((1, 2, 3, 4)), clamp={0: 1}), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "operation",
    [
        lambda rows: np.concatenate([rows, rows[:3]]),
        lambda rows: np.vstack([rows[0], rows]),
        lambda rows: np.stack([rows, 1 - rows]),
        lambda rows: np.where(rows > 0, 0, 1),
        lambda rows: np.array_split(rows, 3)[1],
        lambda rows: np.roll(np.repeat(rows, 2, axis=0), 3, 0),
        lambda rows: np.unique(rows[[2, 2]], axis=0, return_counts=True)[0],
        lambda rows: rows.reshape(2, -1, 4),
        np.copy,
        list,
    ],
)
def test_joined_and_rearranged_rows_keep_their_labels(operation):
    machine, rows = path("abcd"), LabelledRows(STATES, "abcd")[:, ORDER]
    expected = ENERGIES[np.array(operation(STATES)) @ [8, 4, 2, 1]]
    assert_allclose(machine.energy(operation(rows)), expected, atol=1e-5)


def test_rows_with_other_columns_are_not_mixed():
    rows = LabelledRows(STATES, "abcd")
    for join in (np.concatenate, np.vstack, lambda pair: np.where(STATES, *pair)):
        with pytest.raises(sx.InvalidInput, match="different columns"):
            join([rows, rows[:, ORDER]])
    for xor in (np.bitwise_xor, jax.jit(lambda first, second: first ^ second)):
        with pytest.raises(sx.InvalidInput, match="mixed from different columns"):
            path("abcd").energy(xor(rows, rows[:, ORDER]))
    assert getattr(np.roll(rows, 1, axis=1), "labels", None) is None
    assert_array_equal(np.hstack([rows[:, :1], rows[:, 1:]]), STATES)


def test_a_list_of_a_frames_rows_is_matched():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(STATES, columns=list("abcd"))
    rows = [frame.iloc[3, ORDER], frame.iloc[5], frame.iloc[8, ::-1]]
    assert_allclose(path("abcd").energy(rows), ENERGIES[[3, 5, 8]], atol=1e-5)


def test_rows_left_to_sample_are_clamped_by_position(monkeypatch):
    monkeypatch.setattr("stoqjax.inference.filling._MOST_SWEEPS", 0)
    monkeypatch.setattr(
        "stoqjax.inference.filling._Filler._draw_exactly",
        lambda self, rows, *_: np.zeros(len(rows), bool),
    )
    machine = sx.Ising.from_arrays(np.zeros(4), [(0, 1), (2, 3)], -9.0, labels=(3, 2, 1, 0))
    assert_array_equal(sx.fill_in(KEY, machine, [[np.nan, 1, 0, np.nan]]), [[1, 1, 0, 0]])
