import dimod
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import stoqjax as sx
from stoqjax.io import LabelledRows
from stoqjax.training.data.targets import read_target

pd = pytest.importorskip("pandas")

KEY, NAMES, ORDER = jax.random.key(0), tuple("abcd"), [2, 0, 3, 1]
BITS = (np.random.default_rng(0).random((400, 4)) < [0.1, 0.3, 0.6, 0.9]).astype(np.int8)
FRAME = pd.DataFrame(BITS, columns=list(NAMES))
RBM = sx.RBM.init(KEY, 4, 2)
QUICK = {"steps": 40, "decay": 0.0, "checks": 2}


def means(data, weights=None, model=RBM):
    rows, _, named = read_target(KEY, data, weights, model)
    return named.labels and named.labels[:4], np.average(rows.bits, 0, rows.counts)


@pytest.mark.parametrize(
    "start",
    [
        RBM,
        sx.RBM.from_arrays(sparse.eye(4, 2) / 9, np.zeros(4), np.zeros(2), visible_labels="cadb"),
        sx.DBM.init(KEY, (4, 2, 2)).replace(visible_labels=tuple("cadb")),
        sx.Ising.from_arrays(np.zeros(5), [(0, 4)], 0.0, n_visible=4),
    ],
)
def test_a_fit_knows_its_columns_by_name(start, tmp_path):
    seen = []
    result = sx.fit(KEY, start, FRAME, callback=seen.append, **QUICK)
    sx.save(tmp_path / "fit", result)
    model, labels = sx.load(tmp_path / "fit").model, (start.labels or NAMES)[:4]
    assert model.labels[:4] == seen[0].model.labels[:4] == labels
    assert_allclose(sx.exact.marginals(model)[:4], FRAME[list(labels)].mean(), atol=0.05)
    expected = sx.exact.log_prob(sx.to_hbm(model), FRAME[list(labels)].to_numpy())
    assert_allclose(sx.exact.log_prob(model, FRAME.iloc[:, ::-1]), expected, rtol=1e-5)


def test_a_sampler_sees_the_machine_as_it_was_given():
    def sampler(key, machine, n):
        assert machine.labels is None
        return dimod.SampleSet.from_samples((BITS, range(4)), "BINARY", 0)

    assert sx.fit(KEY, RBM, FRAME, negative=sampler, **QUICK).model.visible_labels == NAMES


def test_only_distinct_names_become_labels():
    for columns in (None, [0, 1, 2, 3], list("0123"), list("aabc")):
        assert means(pd.DataFrame(BITS, columns=columns))[0] is None
    dated = pd.DataFrame(BITS, columns=pd.date_range("2020", periods=4))
    labels, found = means([dated[:200], dated.iloc[200:, ORDER]])
    assert labels == tuple(map(str, dated.columns))
    assert_allclose(found, BITS.mean(axis=0))


@pytest.mark.parametrize("collect", [list, iter])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda frame: frame,
        lambda frame: LabelledRows(frame, frame.columns),
        lambda frame: dimod.SampleSet.from_samples(
            (frame.to_numpy(), list(frame)), "BINARY", 0, sort_labels=False
        ),
    ],
)
def test_batches_are_matched_to_the_first(collect, wrap):
    labels, found = means(collect(map(wrap, [FRAME[:150], FRAME.iloc[150:, ORDER]])))
    assert labels == NAMES
    assert_allclose(found, BITS.mean(axis=0))
    with pytest.raises(sx.InvalidInput, match="unknown 'e'"):
        means(collect(map(wrap, [FRAME, FRAME.rename(columns={"d": "e"})])))


def test_a_series_of_weights_is_matched_by_its_index():
    weights, shuffled = 1 + 8 * FRAME["a"], FRAME.sample(frac=1, random_state=0)
    assert_allclose(means(shuffled, weights)[1], np.average(BITS, 0, weights))
    assert_allclose(means(shuffled, weights.to_numpy())[1], np.average(shuffled, 0, weights))
    with pytest.raises(sx.InvalidInput, match="no entry for the row 0"):
        means(FRAME, weights.set_axis(range(1, 401)))


@pytest.mark.parametrize("widest", [0, 20])
def test_a_target_machine_is_matched_by_label(widest, monkeypatch):
    monkeypatch.setattr("stoqjax.training.data.targets._WIDEST_TABLE", widest)
    biases = np.array([-2.0, -1, 0.5, 2])
    chances = 1 / (1 + np.exp(-biases))
    target = sx.BoltzmannMachine.from_arrays(biases[ORDER], [], 0.0, labels=ORDER)
    named = RBM.replace(visible_labels=(0, 1, 2, 3))
    assert_allclose(means(target, model=named)[1], chances, atol=0.01)
    labels, found = means(target)
    assert labels == tuple(ORDER)
    assert_allclose(found, chances[ORDER], atol=0.01)
