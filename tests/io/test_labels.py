import copy
import pickle

import dimod
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stoqjax as sx
from stoqjax.arrays import CODINGS, as_bits
from stoqjax.io import LabelledRows
from stoqjax.machines.labels import by_position, in_node_order, labels_of

BITS = np.array([[0, 0, 1], [1, 0, 1], [0, 1, 0], [1, 1, 1]], np.int8)


def machine(labels, n_visible=None):
    n = 3 if labels is None else len(labels)
    return sx.Ising.from_arrays(np.zeros(n), [], 0.0, labels=labels, n_visible=n_visible)


def sample_set(bits, labels, vartype="BINARY", **vectors):
    rows = 2 * bits - 1 if vartype == "SPIN" else bits
    return dimod.SampleSet.from_samples((rows, labels), vartype, 0, sort_labels=False, **vectors)


def random_case(seed):
    """A machine's labels, rows in its order, another order, and the rows recoded in that order."""
    rng = np.random.default_rng(seed)
    n = int(rng.integers(3, 12))
    spell = [int, "v{}".format, lambda i: (i, 1), lambda i: 7 * i + 2][seed % 4]
    labels = [spell(i) for i in rng.permutation(n).tolist()]
    bits, order = rng.integers(2, size=(20, n)), rng.permutation(n)
    return labels, bits, order, np.array(CODINGS[seed % 3])[bits[:, order]]


@pytest.mark.parametrize("seed", range(12))
def test_permuting_labelled_columns_and_recoding_bits_change_nothing(seed):
    labels, bits, order, coded = random_case(seed)
    names = [labels[i] for i in order]
    for data in (
        LabelledRows(coded, names),
        LabelledRows(coded, [str(name).upper() for name in names]),
        LabelledRows(bits, labels)[:, order],
        sample_set(bits[:, order], names, ["SPIN", "BINARY"][seed % 2]),
    ):
        rows = in_node_order(machine(labels), data)
        assert type(rows) is np.ndarray
        assert_array_equal(as_bits(rows, "rows"), bits)


@pytest.mark.parametrize("seed", range(12))
def test_frames_and_their_rows_are_matched(seed):
    pd = pytest.importorskip("pandas")
    labels, bits, order, coded = random_case(seed)
    frame = pd.DataFrame(coded, columns=[labels[i] for i in order])
    assert_array_equal(in_node_order(machine(labels), frame) > 0, bits)
    assert_array_equal(in_node_order(machine(labels), frame.iloc[3]) > 0, bits[3])


def test_numbers_that_may_be_labels_or_positions_are_refused():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(BITS)
    for labels, data in [((2, 1, 0), frame), (None, frame[[2, 0, 1]])]:
        with pytest.raises(sx.InvalidInput, match="ambiguous"):
            in_node_order(machine(labels), data)
    for labels in (None, (0, 1, 2), (1, 2, 3), "cab"):
        assert_array_equal(in_node_order(machine(labels), frame), BITS)
    for data in (LabelledRows(frame, [0, 1, 2]), sample_set(BITS, [0, 1, 2])):
        assert_array_equal(in_node_order(machine((2, 1, 0)), data), BITS[:, ::-1])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("abd", "no column for 'c', and has columns for the unknown 'd'"),
        ("aba", "no column for 'c', and repeats 'a'"),
        ([0, 1, 2], "unknown 0, 1, 2"),
    ],
)
def test_a_mismatch_is_refused_by_name(labels, message):
    with pytest.raises(sx.InvalidInput, match=message):
        in_node_order(machine("abc"), LabelledRows(BITS, labels))


def test_hidden_nodes_and_occurrences():
    reads = sample_set(BITS, list("cab"), num_occurrences=[2, 0, 1, 1])
    rows = BITS[[0, 0, 2, 3]][:, [1, 2, 0]]
    assert_array_equal(in_node_order(machine("abc", 2), reads), rows[:, :2])
    assert_array_equal(in_node_order(machine("abc", 2), reads, hidden=True), rows)


def test_a_machine_without_labels():
    plain, named = machine(None), LabelledRows(BITS, "cba")
    assert in_node_order(machine("abc"), BITS) is BITS
    assert_array_equal(in_node_order(plain, named), BITS)
    assert_array_equal(in_node_order(plain, sample_set(BITS, [2, 1, 0])), BITS[:, ::-1])
    assert_array_equal(in_node_order(plain, named, like=named[:, ::-1]), BITS[:, ::-1])


def test_labels_follow_their_columns_or_are_dropped(tmp_path):
    rows = LabelledRows(BITS, "abc")
    sx.save(tmp_path / "rows", [rows, LabelledRows(BITS, range(3))])
    loaded, numbered = sx.load(tmp_path / "rows")
    copies = loaded, copy.deepcopy(rows), pickle.loads(pickle.dumps(rows)), rows.astype(float)
    for kept in (*copies, rows[1:], rows[0], rows[[2, 0]], rows[BITS[:, 0] > 0], 2 * rows - 1):
        assert kept.labels == ("a", "b", "c")
    assert (rows[1:, [2, 0]].labels, numbered.labels) == (("c", "a"), range(3))
    for other in (rows.T, rows[:, 0], rows @ np.eye(3), rows.cumsum(axis=1), numbered[:, ::-1]):
        assert labels_of(other) is None
    assert type(rows.sum()) is type(BITS.sum())
    assert_array_equal(jax.jit(lambda bits: 1 - bits)(rows), 1 - BITS)


def test_clamps_name_labels_or_positions_but_never_both():
    assert by_position(machine("cab"), {"a": 1, "c": 0}) == {1: 1, 0: 0}
    assert by_position(machine("cab"), {2: 1}) == {2: 1}
    assert by_position(machine((9, 4, 7)), {4: 1}) == {1: 1}
    assert by_position(machine((2, 1, 0)), {1: 1}) == {1: 1}
    assert by_position(machine((2, 1, 0)), {"2": 1}) == {0: 1}
    with pytest.raises(sx.InvalidInput, match="2 in clamp is ambiguous"):
        by_position(machine((2, 1, 0)), {2: 1})
    with pytest.raises(sx.InvalidInput, match="names 'd'"):
        by_position(machine("cab"), {"a": 1, "d": 0})


def test_columns_that_may_count_unlabelled_nodes_from_one_are_refused():
    machine = sx.Ising.from_arrays([1, 2, 3], [], [])
    assert in_node_order(machine, LabelledRows([[0, 1, 1]], "123")).tolist() == [[0, 1, 1]]
    with pytest.raises(sx.InvalidInput, match="from 1"):
        in_node_order(machine, LabelledRows([[0, 1, 1]], "231"))
