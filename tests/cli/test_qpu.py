import json
from pathlib import Path

import pytest

import stoqjax as sx
from stoqjax.cli import main
from tests.dwave.helpers import fits, random_rbm
from tests.dwave.server import Solver, serving, small_definition

MACHINE = random_rbm(4, 3)


@pytest.fixture(autouse=True)
def solver(tmp_path, monkeypatch):
    """Every test runs with Ocean pointed at loopback."""
    monkeypatch.chdir(tmp_path)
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
        (["--simulate", "model.stoq"], "'pegasus', 'zephyr'"),
    ],
)
def test_faults_get_a_message_and_cost_nothing(solver, capsys, arguments, message):
    assert main(["qpu", "model.stoq", *arguments]) != 0
    assert message in capsys.readouterr().err
    assert not solver.jobs
