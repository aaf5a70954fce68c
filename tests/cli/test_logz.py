import json

import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

from stoqjax import io
from stoqjax.cli import main
from tests.exact.oracles import Enumeration, random_ising

MACHINE = random_ising(nx.petersen_graph()).to_hbm()


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    io.write_uai("model.uai", MACHINE)
    io.write_uai_evidence("model.evid", {3: 1})
    io.write_uai_evidence("other.evid", {30: 1})


def test_text(capsys):
    assert main(["logz", "model.uai"]) == 0
    first, second, _ = capsys.readouterr().out.splitlines()
    truth = Enumeration(MACHINE).log_z
    assert_allclose(
        [float(line.split()[-1]) for line in (first, second)], truth / np.log([np.e, 10])
    )


def test_json_with_evidence_and_marginals(capsys):
    assert main(["logz", "model.uai", "--evidence", "model.evid", "--marginals", "--json"]) == 0
    result, truth = json.loads(capsys.readouterr().out), Enumeration(MACHINE, {3: 1})
    assert_allclose(result["log_z"], truth.log_z, rtol=1e-12)
    assert_allclose(result["marginals"], truth.marginals, atol=1e-12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.uai"], "absent.uai"),
        (["model.evid"], "vartype"),
        (["model.uai", "--evidence", "other.evid"], "outside 0..9"),
        (["model.uai", "--max-work", "10"], "width"),
    ],
)
def test_a_failure_is_one_line(capsys, arguments, message):
    assert main(["logz", *arguments]) != 0
    out, error = capsys.readouterr()
    assert not out
    assert error.count("\n") == 1
    assert message in error
