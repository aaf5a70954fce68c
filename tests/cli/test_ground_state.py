import json
import subprocess
import sys

import numpy as np
import pytest

from stoqjax.cli import main


def energy(capsys, command):
    assert main(["ground-state", *command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["energy"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("tfim --lattice 10 --field 1", -12.381489999654734),
        ("tfim --lattice 1x8 --periodic", -2 / np.sin(np.pi / 16)),
        ("tfim --lattice 2x2 --periodic --field 0 --coupling 2", -8),
        ("xxz --lattice 4x4 --periodic", -44.9139328),
    ],
)
def test_models(capsys, command, expected):
    assert energy(capsys, command)["value"] == pytest.approx(expected, abs=1e-7)


def test_a_file(capsys, tmp_path):
    (tmp_path / "h.txt").write_text("3.0 [Z0] +\n4.0 [X0]")
    assert energy(capsys, str(tmp_path / "h.txt"))["value"] == pytest.approx(-5)


def test_the_main_job_in_a_process_of_its_own():
    command = [sys.executable, "-m", "stoqjax", "ground-state", "tfim", "--lattice", "12x12"]
    run = subprocess.run([*command, "--field", "3"], capture_output=True, text=True, check=True)
    lines = dict(line.split("  ", 1) for line in run.stdout.splitlines())
    value, error = map(float, lines["energy"].split("+-"))
    assert abs(value + 457.041866) < 3 * error < 3 * 0.46
    assert "guided walkers" in lines["method"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ising --lattice 4", "neither a file nor"),
        ("tfim", "--lattice"),
        ("tfim --lattice 4y4", "--lattice"),
        ("tfim --lattice 0x4", "side"),
        ("tfim --lattice 99999x99999", "limit"),
        ("tfim --lattice 4 --field nan", "NaN"),
        ("tfim --lattice 4 --field big", "--field"),
        ("tfim --lattice 4 --rtol -1", "rtol"),
        ("tfim --lattice 40 --method exact", "40 sites"),
        ("xxz --lattice 4 --field 1", "--field does not apply"),
        ("xxz --lattice 3 --periodic", "sign problem"),
    ],
)
def test_bad_input_gets_one_line(capsys, command, message):
    assert main(["ground-state", *command.split()]) != 0
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
