import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import stoqjax as sx
from stoqjax.cli import main
from tests.oracles import dense_paulis, log_output, lowest_state
from tests.quantum.machines import random_machine

MACHINE = random_machine(np.random.default_rng(0), 4, 0, [2, 3, 3], zeros=0.2)
STRINGS = [("ZZ", (0, 1), -1.0), ("X", (0,), -1.0), ("X", (1,), -0.5)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sx.io.write_uai("model.uai", MACHINE)
    Path("terms.txt").write_text("-1.0 [Z0 Z1] +\n-1.0 [X0] +\n-0.5 [X1]\n")
    sx.save("numbers.stoq", [1, 2])


def variation(path, truth):
    return np.abs(np.asarray(sx.exact.probabilities(sx.load(path))) - truth).sum() / 2


@pytest.mark.parametrize("target", ["dbm", "rbm", "ising", "boltzmann", "hbm"])
def test_a_network_converts_within_the_printed_error(capsys, target):
    assert main(["convert", "model.uai", "out.stoq", "--to", target, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["type"].lower().startswith(target)
    assert variation("out.stoq", softmax(log_output(MACHINE))) - 1e-5 <= report["error"] <= 1e-3


@pytest.mark.parametrize("options", [[], ["--literal"], ["--gap", "0.4"]])
def test_a_hamiltonian_stands_for_its_ground_state(capsys, options):
    arguments = ["terms.txt", "out.stoq", "--to", "dbm", "--epsilon", "0.05", "--json"]
    assert main(["convert", *arguments, *options]) == 0
    report, truth = json.loads(capsys.readouterr().out), lowest_state(dense_paulis(STRINGS, 2))[1]
    assert report["kind"] == ("certified" if "--gap" in options else "exact")
    assert variation("out.stoq", truth**2) - 1e-5 <= report["error"] <= 0.05


def test_other_outputs(capsys):
    assert main(["convert", "model.uai", "parent.stoq", "--to", "parent"]) == 0
    assert capsys.readouterr().out.split()[:4] == ["type", "Hamiltonian", "sites", "4"]
    state = lowest_state(sx.load("parent.stoq").to_sparse().toarray())[1]
    assert np.abs(state**2 - softmax(log_output(MACHINE))).sum() / 2 <= 1e-3
    assert main(["convert", "model.uai", "pairs.uai", "--to", "ising"]) == 0
    assert sx.io.read_uai("pairs.uai").topology.factors[-1].shape[1] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.uai", "out.stoq"], "absent.uai"),
        (["model.uai", "nowhere/out.stoq"], "folder"),
        (["model.uai", "out.uai", "--to", "parent"], "cannot hold"),
        (["model.uai", "out.stoq", "--gap", "1"], "only to a Hamiltonian"),
        (["numbers.stoq", "out.stoq"], "expected a machine"),
    ],
)
def test_a_failure_is_one_line(capsys, arguments, message):
    assert main(["convert", *arguments]) != 0
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert message in error
    assert not Path("out.stoq").exists()


def test_a_fitted_state_stands_for_its_distribution(tmp_path):
    source, out = tmp_path / "state.stoq", tmp_path / "out.stoq"
    psi = sx.RBM.from_arrays([[1.0], [2.0]], [0.5, 0.0], [0.0])
    sx.save(source, sx.FittedState(psi, None, sx.Estimate(0.0, 0.0), {}, (), "exact", True))
    assert main(["convert", str(source), str(out), "--to", "rbm"]) == 0
    assert sx.load(out).visible_bias.tolist() == [1, 0]
