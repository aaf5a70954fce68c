"""`stoqjax ground-state` at a temperature, in a sector, and with observables."""

import json
import shlex

import numpy as np
import pytest
from scipy.linalg import expm

import stoqjax as sx
from stoqjax.cli import main
from tests.oracles import all_bits, dense_paulis


def run(capsys, command):
    status = main(["ground-state", *shlex.split(command)])
    return status, *capsys.readouterr()


def test_observables_at_a_temperature_in_a_sector(capsys, tmp_path):
    (tmp_path / "hop.txt").write_text("0.5 [X0 X4] + 0.5 [Y0 Y4]")
    observed = ["m", "staggered-m2", "four=staggered_m4", "Z0 Z5", "Z0Z1", "ZIIZII"]
    observed += [f"hop={tmp_path / 'hop.txt'}", "sum=X0*X1 - 2 Z2"]
    flags = " ".join(f"--observe {shlex.quote(text)}" for text in observed)
    flags += " --bit-order plain --json"
    found = json.loads(run(capsys, f"xxz --lattice 2x3 --beta 0.4 --ones 2 {flags}")[1])
    bits, matrix = all_bits(6), sx.xxz(sx.lattice(2, 3)).to_sparse().toarray()
    rho = expm(-0.4 * matrix) * (bits.sum(axis=1) == 2)
    staggered = (1 - 2 * bits) @ np.array([1, -1, 1, -1, 1, -1]) / 6
    operators = {
        "energy": matrix,
        "m": np.eye(64) / 3,
        "staggered-m2": np.diag(staggered**2),
        "four": np.diag(staggered**4),
        "Z0 Z5": dense_paulis([("ZZ", (0, 5), 1)], 6),
        "Z0Z1": dense_paulis([("ZZ", (0, 1), 1)], 6),
        "ZIIZII": dense_paulis([("ZZ", (0, 3), 1)], 6),
        "hop": dense_paulis([("XX", (0, 4), 0.5), ("YY", (0, 4), 0.5)], 6),
        "sum": dense_paulis([("XX", (0, 1), 1), ("Z", (2,), -2)], 6),
    }
    assert list(found) == list(operators)
    assert (found["energy"]["beta"], found["energy"]["ones"]) == (0.4, 2)
    for name, operator in operators.items():
        assert found[name]["value"] == pytest.approx(np.sum(rho * operator) / np.trace(rho))


def test_a_tolerance_by_name_and_the_text(capsys):
    out = run(capsys, "tfim --lattice 30 --field 0 --beta 0.5 --observe m2 --rtol m2=0.008")[1]
    lines = dict(line.split("  ", 1) for line in out.splitlines())
    value, error = map(float, lines["m2"].split("+-"))
    distances = np.abs(np.subtract.outer(np.arange(30), np.arange(30)))
    assert abs(value - np.mean(np.tanh(0.5) ** distances)) < 3 * error < 3 * 0.008 * value
    assert "beta 0.5" in lines["model"]
    assert "contraction" in lines["method"]


def test_a_saved_sector(capsys, tmp_path):
    sx.save(tmp_path / "h.stoq", sx.Sector(sx.xxz(sx.lattice(5)), 0))
    energy = json.loads(run(capsys, f"{tmp_path / 'h.stoq'} --json")[1])["energy"]
    assert (energy["value"], energy["ones"]) == (pytest.approx(4), 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--beta inf", "leave it out"),
        ("--beta -1", "positive"),
        ("--ones 2", "conserves"),
        ("--observe magnetisation", "no name such as m2"),
        ("--observe missing.txt", "no file"),
        ("--observe Z9", "site"),
        ("--observe ZZIII", "--bit-order qiskit"),
        ("--observe ZZ", "each of the 5 sites"),
        ("--observe m2 --observe m2", "name of its own"),
        ("--observe energy=m2", "kept for the Hamiltonian"),
        ("--observe staggered-m2 --periodic", "two sublattices"),
        ("--observe m2 --rtol m4=0.1", "not among"),
        ("--rtol tight", "NAME=NUMBER"),
    ],
)
def test_bad_input_gets_one_line(capsys, options, message):
    status, out, err = run(capsys, f"tfim --lattice 5 {options}")
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert message in err
