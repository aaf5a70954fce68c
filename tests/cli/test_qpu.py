import json
from pathlib import Path

import dimod
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.cli import main
from tests.dwave.helpers import exact_reads, fits, random_rbm
from tests.dwave.server import Solver, serving, small_definition

MACHINE = random_rbm(4, 3)


@pytest.fixture(autouse=True)
def solver(tmp_path, monkeypatch):
    """Every test runs with Ocean pointed at loopback."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stoqjax.dwave.adapter.transport.sleep", lambda _: None)
    sx.save("model.stoq", MACHINE)
    solver = Solver(small_definition(), 6.3)
    with serving(solver, monkeypatch, tmp_path):
        yield solver


def test_the_simulator_is_the_default_and_says_so(solver, capsys):
    assert main(["qpu", "model.stoq", "-n", "2000", "-o", "reads.stoq", "--plot", "a.svg"]) == 0
    assert "a simulation" in capsys.readouterr().out
    assert fits(MACHINE, sx.load("reads.stoq").visible)
    assert "<svg" in Path("a.svg").read_text()
    assert not solver.jobs


def test_an_interrupted_picture_leaves_the_earlier_one(monkeypatch):
    def interrupt(_, file, **__):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", interrupt)
    Path("a.png").write_text("earlier")
    assert main(["qpu", "model.stoq", "-n", "2000", "--plot", "a.png"])
    assert Path("a.png").read_text() == "earlier"


def test_a_named_solver_comes_from_oceans_configuration(capsys):
    assert main(["qpu", "model.stoq", "-n", "1000", "--solver", "Loopback", "--json"]) == 0
    out, err = capsys.readouterr()
    result = json.loads(out)
    assert (result["source"], result["simulated"]) == ("Loopback", False)
    assert result["device_beta"]["value"] == pytest.approx(6.3, rel=0.1)
    assert "s of QPU time" in err


def test_paid_reads_are_saved_without_replacing_an_earlier_file(solver, capsys):
    solver.fails = lambda number: number > 5
    Path("reads.stoq").write_text("earlier")
    assert main(["qpu", "model.stoq", "--solver", "Loopback", "-o", "reads.stoq"]) == 1
    (kept,) = Path().glob("reads.*.stoq")
    assert kept.name in capsys.readouterr().err
    assert fits(MACHINE, sx.load(kept).visible)
    assert Path("reads.stoq").read_text() == "earlier"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--solver", "Other"], "cannot use the solver Other"),
        (["--solver", "Loopback", "-n", "1000000"], "budget of 60 s"),
        (["--solver", "Loopback", "--effects"], "belong to the simulator"),
        (["--solver", "Loopback", "--plot", "a.doc"], "--plot must end"),
        (["--solver", "Loopback", "-o", "model.stoq"], "overwrite the input"),
        (["reads.csv", "--solver", "Loopback"], "--solver is for taking reads"),
        (["--simulate", "model.stoq"], "'pegasus', 'zephyr'"),
    ],
)
def test_faults_get_a_message_and_cost_nothing(solver, capsys, arguments, message):
    assert main(["qpu", "model.stoq", *arguments]) != 0
    assert message in capsys.readouterr().err
    assert not solver.jobs


def test_recorded_reads_are_matched_by_label(solver, capsys):
    named = sx.Ising.from_arrays([0.9, -0.5, 0.1], [(0, 1), (1, 2)], [0.7, -0.4], labels="abc")
    sx.save("named.stoq", named)
    bits = exact_reads(named, 1500)[:, [2, 0, 1]]
    np.savetxt("reads.csv", bits, "%d", ",", header="c,a,b", comments="")
    np.savetxt("other.csv", bits, "%d", ",", header="c,a,x", comments="")
    found = dimod.SampleSet.from_samples_bqm(
        (2 * bits - 1, "cab"), sx.dwave.to_bqm(named), sort_labels=False
    )
    Path("reads.json").write_text(json.dumps(found.aggregate().to_serializable()))
    for arguments, is_right in (
        (["reads.csv"], True),
        (["reads.json"], True),
        (["other.csv", "--match", "position"], False),
    ):
        assert main(["qpu", "named.stoq", *arguments, "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert (result["reads"], result["is_boltzmann"]) == (1500, is_right)
    assert main(["qpu", "named.stoq", "other.csv"]) == 1
    assert "no column for 'b', and has columns for the unknown 'x'" in capsys.readouterr().err
    assert not solver.jobs


def test_saved_reads_are_judged_again_with_their_cost(capsys):
    results = []
    for arguments in ["-n", "1000", "-o", "reads.stoq"], ["reads.stoq"]:
        assert main(["qpu", "model.stoq", *arguments, "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    for name in "simulated", "qpu_seconds", "beta", "p_value":
        assert results[0][name] == results[1][name]


def test_the_quantum_verdict_of_taken_and_of_saved_reads(capsys):
    taking = ["--transverse-field", "0.1", "-n", "4000", "-o", "reads.stoq", "--plot", "a.svg"]
    assert main(["qpu", "model.stoq", "--freeze-out", "fit", *taking]) == 0
    assert "consistent with a quantum thermal state" in capsys.readouterr().out
    assert "quantum verdict" in Path("a.svg").read_text()
    # At 24 mK and s = 0.5, this has the simulator's beta of 8.6 and its field.
    Path("schedule.csv").write_text("s,A,B\n0,1.72,0\n1,0,17.2\n")
    device = ["--schedule", "schedule.csv", "--millikelvin", "24", "--json"]
    assert main(["qpu", "model.stoq", "reads.stoq", *device]) == 0
    s = json.loads(capsys.readouterr().out)["freeze_out"]["s"]
    assert abs(s["value"] - 0.5) < 3.5 * s["error"] < 0.04


@pytest.mark.parametrize(
    "options",
    [
        ["--freeze-out", "soon"],
        ["--freeze-out", "0.5"],
        ["--freeze-out", "fit", "--sweeps", "1"],
        ["--transverse-field", "0.1"],
    ],
)
def test_bad_quantum_options_cost_no_qpu_time(solver, options):
    assert main(["qpu", "model.stoq", "--solver", "Loopback", *options])
    assert not solver.jobs
