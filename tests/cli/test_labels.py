import json
from pathlib import Path

import dimod
import numpy as np
import pytest
from numpy.testing import assert_allclose

import stoqjax as sx
from stoqjax.cli import main

ORDER = [3, 0, 2, 1]
# Column i is the variable labelled i.
BITS = (np.random.default_rng(0).random((200, 4)) < [0.1, 0.3, 0.6, 0.9]).astype(np.int8)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bqm = dimod.BQM("BINARY")
    bqm.add_linear_from((label, float(label)) for label in ORDER)
    with bqm.to_file() as file:
        Path("model.bqm").write_bytes(file.read())
    reads = dimod.SampleSet.from_samples((BITS, range(4)), "BINARY", 0)
    Path("reads.json").write_text(json.dumps(reads.to_serializable()))
    table("numbered.csv", BITS, range(4))
    sx.io.write_uai_evidence("three.evid", {3: 1})


def table(name, bits, labels):
    np.savetxt(name, bits, "%d", ",", header=",".join(map(str, labels)), comments="")


@pytest.fixture
def fitted(monkeypatch):
    """The rows, and those for validation, that the command trains on."""

    def fitted(*arguments):
        def fit(key, machine, rows, validation, checkpoint, **options):
            seen.extend([rows, validation])
            checkpoint.touch()

        seen = []
        monkeypatch.setattr("stoqjax.training.fit", fit)
        assert main(["fit", *arguments]) == 0
        return seen

    return fitted


def test_a_fit_learns_each_label_from_its_own_column():
    assert main(["fit", "reads.json", "--start", "model.bqm", "--decay", "0"]) == 0
    model = sx.load("reads.fit.stoq").model
    assert model.labels == tuple(ORDER)
    assert_allclose(sx.exact.marginals(model), BITS.mean(axis=0)[ORDER], atol=0.07)


@pytest.mark.parametrize("seed", range(4))
def test_the_order_and_coding_of_a_files_columns_change_nothing(fitted, seed):
    order = np.random.default_rng(seed + 2).permutation(4)
    table("spins.csv", 2 * BITS[:, order] - 1, order)
    for rows in fitted("spins.csv", "--start", "model.bqm", "--validation", "reads.json"):
        assert np.array_equal(rows, BITS[:, ORDER])
    table("named.csv", BITS, "abcd")
    table("held.csv", BITS[:, order], np.array(list("abcd"))[order])
    assert np.array_equal(*fitted("named.csv", "--validation", "held.csv"))


def test_match_settles_numbered_columns(fitted):
    for match, order in ("label", ORDER), ("position", range(4)):
        rows, _ = fitted("numbered.csv", "--start", "model.bqm", "--match", match)
        assert np.array_equal(rows, BITS[:, order])


@pytest.mark.parametrize(("match", "place"), [("label", 0), ("position", 3)])
def test_evidence_and_outputs_name_the_labels(capsys, match, place):
    evidence = ["model.bqm", "--evidence", "three.evid", "--match", match]
    assert main(["logz", *evidence, "--marginals", "--json"]) == 0
    result, truth = json.loads(capsys.readouterr().out), 1 / (1 + np.exp(ORDER))
    truth[place] = 1
    assert result["labels"] == ORDER
    assert_allclose(result["marginals"], truth)
    assert main(["logz", *evidence, "--marginals"]) == 0
    assert f"P({ORDER[place]} = 1)  1\n" in capsys.readouterr().out
    assert main(["sample", *evidence, "-n", "50"]) == 0
    rows, report = capsys.readouterr()
    assert np.loadtxt(rows.splitlines()).all(axis=0).tolist() == list(truth == 1)
    assert "3, 0, 2, 1" in report
    assert main(["convert", "model.bqm", "model.uai"]) == 0
    assert "3, 0, 2, 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit numbered.csv --start model.bqm", "ambiguous"),
        ("fit other.csv --start model.bqm", "no column for 3, and has columns for the unknown 9"),
        ("logz model.bqm --evidence three.evid", "--match label or --match position"),
        ("sample model.bqm --evidence three.evid", "3 in three.evid is ambiguous"),
        ("fit counts.json", "--bit-order qiskit"),
        ("logz model.coo", "'# vartype=BINARY', or pass --vartype"),
        ("logz model.bqm --vartype spin", "holds a BINARY model"),
        ("sample model.coo --vartype spin -o kept", "write-protected"),
        ("convert model.bqm kept", "write-protected"),
        ("fit reads.json -o kept", "write-protected"),
    ],
)
def test_doubts_are_refused_with_the_option_that_settles_them(capsys, arguments, message):
    table("other.csv", np.c_[BITS, np.ones(200)], [0, 1, 2, 9, "count"])
    Path("counts.json").write_text('{"01": 3}')
    Path("model.coo").write_text("0 1 1.0")
    Path("kept").touch(0o444)
    assert main(arguments.split()) != 0
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    "command",
    [
        "logz plain.stoq --evidence three.evid",
        "sample plain.stoq --evidence three.evid",
        "fit numbered.csv --start plain.stoq",
        "qpu plain.stoq numbered.csv",
    ],
)
def test_a_machine_without_labels_cannot_be_matched_by_label(command, capsys):
    sx.save("plain.stoq", sx.RBM.from_arrays(np.ones((4, 1)), np.zeros(4), [0]))
    assert main([*command.split(), "--match", "label"]) != 0
    assert "plain.stoq has none" in capsys.readouterr().err


@pytest.mark.parametrize("labels", [(3, 0, 2), ("a", (1, 2), 7)])
def test_samples_in_an_archive_carry_their_labels(labels):
    machine = sx.Ising.from_arrays([-9, 9, 9], [], 0.0, labels=labels)
    sx.save("named.stoq", machine)
    assert main(["sample", "named.stoq", "-n", "5", "-o", "rows.npz"]) == 0
    rows = sx.io.read_samples("rows.npz")
    assert list(map(str, rows.labels)) == list(map(str, labels))
    assert_allclose(machine.energy(rows[:, ::-1]), -27)
