"""`stoqjax scan`, and the names of observables that it shares with `ground-state`."""

import csv
import json
import shlex

import jax
import numpy as np
import pytest

import stoqjax as sx
from stoqjax import observables as ob
from stoqjax.cli import main
from stoqjax.cli.ranges import parse_numbers


def run(capsys, command):
    status = main(shlex.split(command))
    return status, *capsys.readouterr()


def lowest(hamiltonian):
    return np.linalg.eigvalsh(hamiltonian.to_sparse().toarray())[0]


def test_ranges():
    assert parse_numbers("2.9:3.2", "") == [2.9, 2.95, 3, 3.05, 3.1, 3.15, 3.2]
    assert parse_numbers("0.3:-0.1:0.1,7", "") == [0.3, 0.2, 0.1, 0, -0.1, 7]


def test_a_crossing_with_its_table_and_figure(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = "scan tfim --lattice 4:6 --periodic --field 0.6:1.4:0.2 --beta L/2 --crossing binder"
    found = json.loads(run(capsys, f"{command} --json --csv t.csv --plot t.svg -o t.stoq")[1])
    assert abs(found["crossing"]["value"] - 1) < found["crossing"]["error"] < 0.2
    assert sx.load("t.stoq").crossing().value == found["crossing"]["value"]
    rows = list(csv.DictReader((tmp_path / "t.csv").read_text().splitlines()))
    assert [float(row["binder"]) for row in rows] == [row["binder"] for row in found["points"]]
    assert [rows[-1][name] for name in ("model", "L", "beta")] == ["tfim", "6", "3.0"]
    assert "Crossing at field" in (tmp_path / "t.svg").read_text()


def test_a_figure_needs_a_range(capsys, tmp_path):
    status, out, err = run(capsys, f"scan tfim --lattice 4 --field 1 --plot {tmp_path / 't.svg'}")
    assert (status, out, "several values" in err) == (2, "", True)


def test_disorder_and_sectors(capsys):
    command = "scan xxz --lattice 2,4 --ones N/2 --disorder coupling=0,0.5 --samples 12 --json"
    clean, random, longer, _ = json.loads(run(capsys, command)[1])["points"]
    assert clean["energy"] == pytest.approx(-3)
    assert (longer["energy"], longer["ones"]) == (pytest.approx(lowest(sx.xxz(sx.lattice(4)))), 2)
    assert abs(random["energy"] + 3) < 3 * random["energy_error"]
    assert 0.6 < random["energy_error"] / (1.5 / 3**0.5 / 12**0.5) < 1.6


def test_a_failed_point_is_shown_and_the_rest_is_written(capsys, tmp_path):
    command = f"scan xxz --lattice 3,4 --ones N/2 --temperature 2 --csv {tmp_path / 't.csv'}"
    status, out, err = run(capsys, command)
    assert (status, err.count("\n"), out.count("FAILED"), out.count("exact")) == (1, 1, 1, 1)
    assert "1 of 2 points failed: L=3" in err
    assert "no whole number for 3 sites" in (tmp_path / "t.csv").read_text()


def test_names_of_observables(capsys):
    graph, signs = sx.lattice(6, periodic=True), (-1) ** np.arange(6)
    field = sx.Hamiltonian.from_paulis([("X", (site,), -1) for site in range(6)])
    warm = {
        "binder": ob.binder(np.ones(6)),
        "staggered-binder": ob.binder(signs),
        "staggered_susceptibility": ob.susceptibility(signs),
        "staggered-time-correlation(0.2)": ob.time_correlation(signs, 0.2),
        "specific-heat": ob.specific_heat(),
        "stiffness": ob.stiffness(graph),
        "structure-factor(2pi/3)": ob.structure_factor(graph, 2 * np.pi / 3),
    }
    cold = {"gap": ob.gap(), "renyi": ob.renyi([0, 1, 2]), "renyi(0-1,4)": ob.renyi([0, 1, 4])}
    cold["fidelity-susceptibility"] = ob.fidelity_susceptibility(field)
    for named, beta, model in (warm, 0.5, "xxz"), (cold, None, "tfim"):
        flags = " ".join(f"--observe '{name}'" for name in named) + " --beta 0.5" * bool(beta)
        found = json.loads(
            run(capsys, f"ground-state {model} --lattice 6 --periodic --json {flags}")[1]
        )
        expected = sx.measure(jax.random.key(0), getattr(sx, model)(graph, 1.0), named, beta=beta)
        for name in named:
            assert found[name]["value"] == pytest.approx(expected[name].value), name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--field 1:2:11", "a step that fits"),
        ("--field 1-2", "takes finite numbers"),
        ("--field 1,1", "repeats"),
        ("--rabi 1,2", "does not apply"),
        ("--beta 0:1", "positive"),
        ("--beta 1 --temperature 1", "either"),
        ("--samples 3", "go together"),
        ("--samples 3 --disorder c6=1", "OPTION=WIDTHS"),
        ("--field 1,2 --crossing binder", "several sizes"),
        ("--observe staggered-gap", "must have the form gap"),
        ("--observe 'renyi(a)'", "must have the form"),
        ("--observe 'structure-factor(pi,0)'", "each axis"),
        ("--observe stiffness", "periodic axis"),
        ("--plot figure.doc", ".png"),
        ("--csv a.csv --checkpoint a.csv", "different files"),
    ],
)
def test_bad_input_gets_one_line(capsys, options, message):
    status, out, err = run(capsys, f"scan tfim --lattice 3 {options}")
    assert (bool(status), out, err.count("\n")) == (True, "", 1)
    assert message in err


@pytest.mark.slow
def test_the_square_lattice_s_critical_field(capsys):
    command = "scan tfim --lattice 6x6,10x10 --periodic --field 2.9:3.2:0.1 --beta L/2"
    found = json.loads(run(capsys, f"{command} --crossing binder --atol crossing=0.005 --json")[1])
    assert abs(found["crossing"]["value"] - 3.04438) < 0.02
    assert found["crossing"]["error"] <= 0.005
