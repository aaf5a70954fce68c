from pathlib import Path

import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.cli import main
from tests.sampling.test_kernels import MACHINES, fit_p_value

MACHINE = MACHINES["pairs"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sx.save("model.stoq", MACHINE)
    sx.save("hamiltonian.stoq", sx.tfim(nx.path_graph(2), 1.0))
    sx.io.write_uai("model.uai", MACHINE)
    sx.io.write_uai_evidence("model.evid", {3: 1})
    Path("cut.stoq").write_bytes(Path("model.stoq").read_bytes()[:200])


@pytest.mark.parametrize("arguments", [["model.uai"], ["model.stoq", "--hidden"]])
def test_rows_go_to_standard_output_and_the_report_to_standard_error(arguments, capsys):
    assert main(["sample", *arguments, "-n", "5000"]) == 0
    rows, report = capsys.readouterr()
    assert fit_p_value(np.loadtxt(rows.splitlines()), MACHINE) > 1e-4
    assert "5000 samples" in report


def test_every_format_holds_the_same_samples():
    for name in ("out.txt", "out.npy", "out.NPZ", "out.stoq"):
        assert main(["sample", "model.stoq", "--evidence", "model.evid", "-o", name]) == 0
    saved = sx.load("out.stoq").visible
    assert saved.shape == (1000, 6)
    assert saved[:, 3].all()
    np.testing.assert_array_equal(np.load("out.npy"), saved)
    with np.load("out.NPZ") as arrays:
        np.testing.assert_array_equal(arrays["samples"], saved)
    np.testing.assert_array_equal(np.loadtxt("out.txt"), saved)


def test_chains_with_a_checkpoint(capsys):
    arguments = ["sample", "model.stoq", "-n", "20", "--method", "chains", "--checkpoint", "run"]
    assert main(arguments) == 0
    first = capsys.readouterr()
    assert "R-hat" in first.err
    assert main(arguments) == 0
    assert capsys.readouterr() == first


def test_a_saved_ground_state_is_sampled(capsys):
    sx.save("state.stoq", sx.ground_state(sx.tfim(nx.path_graph(3), 1.0), 0.1))
    assert main(["sample", "state.stoq", "-n", "4"]) == 0
    assert np.loadtxt(capsys.readouterr().out.splitlines()).shape == (4, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.uai"], "absent.uai"),
        (["cut.stoq"], "damaged"),
        (["hamiltonian.stoq"], "expected a machine"),
        (["model.stoq", "-o", "absent/out.npy"], "folder"),
        (["model.stoq", "--method", "chains", "--max-updates", "10"], "max_updates"),
    ],
)
def test_failures_are_one_line(arguments, message, capsys):
    assert main(["sample", *arguments]) != 0
    rows, report = capsys.readouterr()
    assert not rows
    assert message in report
    assert report.count("\n") == 1


def test_the_model_is_not_overwritten(tmp_path, capsys):
    path = tmp_path / "model.stoq"
    sx.save(path, sx.HBM.from_factors(2, 0, []))
    assert main(["sample", str(path), "-o", str(path)]) != 0
    assert "overwrite" in capsys.readouterr().err
    assert sx.load(path).n_visible == 2
