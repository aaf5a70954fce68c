import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import stoqjax as sx
from stoqjax import exact, io
from tests.exact.oracles import Enumeration, random_hypergraph, random_ising

MARKOV = "MARKOV\n3\n2 2 2\n2\n1 1\n2 2 0\n\n2\n1 3\n\n4\n1 2 0 5e0\n"
BAYES = "BAYES\n2\n2 2\n2\n1 0\n2 0 1\n2\n0.7 0.3\n4\n0.9 0.1 0.2 0.8\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="model.uai"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_the_last_variable_changes_fastest(saved):
    weights = np.einsum("b,ca->abc", [1, 3], [[1, 2], [0, 5]]).ravel()
    machine = io.read_uai(saved(MARKOV))
    assert_allclose(np.exp(-Enumeration(machine).energies), weights)


@pytest.mark.parametrize(
    "text",
    [
        MARKOV.lower(),
        MARKOV.replace("\n", "\r\n"),
        "\ufeff" + MARKOV,
        MARKOV.replace(" ", "\t").replace("\n", " \n\n"),
        MARKOV.replace("\n", " "),
        "# café\n" + MARKOV.replace("1 3", "1 3 // the prior"),
        ("# old Mac\n" + MARKOV).replace("\n", "\r"),
    ],
)
def test_files_as_people_save_them(saved, text):
    assert_allclose(exact.log_z(io.read_uai(saved(text))), np.log(32), rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "ends before the word MARKOV"),
        ("PR\n1.5", "begins with MARKOV or BAYES"),
        (MARKOV.encode("utf-16"), "UTF-8"),
        (MARKOV.replace("2 2 2", "2 3 2"), "variable 1 has 3 values"),
        (MARKOV.replace("2 2 0", "2 2 7"), "outside 0..2"),
        (MARKOV.replace("2 2 0", "2 2 2"), "repeats a node"),
        (MARKOV.replace("2 2 0", "2 2 0.5"), "whole number"),
        (MARKOV.replace("\n4\n", "\n3\n"), "must have 4 entries"),
        (MARKOV.replace("5e0", "-5"), "factor 1 has '-5'"),
        (MARKOV.replace("5e0", "nan"), "finite"),
        (MARKOV.replace("5e0", "0,5"), "'0,5'"),
        (MARKOV.replace("5e0", ""), "ends before the end of the table of factor 1"),
        (MARKOV + "7", "after the last entry"),
        ("MARKOV 99999999999 2 2", "ends before"),
        ("MARKOV 1 2 99999999999 1 0", "ends before"),
    ],
)
def test_faults_are_named(saved, content, message):
    with pytest.raises(sx.InvalidInput, match=r"model\.uai") as error:
        io.read_uai(saved(content))
    assert message in str(error.value)


def test_a_factor_on_no_variables_is_a_constant(saved):
    assert_allclose(io.read_uai(saved("MARKOV 1 2 1 0 1 4")).offset, -np.log(4))
    with pytest.raises(sx.InvalidInput, match="offset"):
        io.read_uai(saved("MARKOV 1 2 1 0 1 0"))


def test_a_huge_factor_is_refused(saved):
    with pytest.raises(sx.TooLarge, match="limit of 20"):
        io.read_uai(saved("MARKOV 1 2 1 40"))


@pytest.mark.parametrize("evidence", ["1 1 1", "1\r\n1 1 1\r\n"])
def test_bayesian_network_with_evidence(saved, evidence):
    model, evidence = saved(BAYES), saved(evidence, "model.evid")
    assert io.read_uai_evidence(evidence) == {1: 1}
    observed = io.read_uai(model, evidence)
    assert_allclose(exact.log_z(observed), np.log(0.31), rtol=1e-6)
    assert_allclose(exact.marginals(observed), [0.24 / 0.31, 1], rtol=1e-6)


@pytest.mark.parametrize("evidence", ["1 0 2", "2 0 1 0 0", "2 0 1", "2 1 0 1 1 0 0", "1 5 1"])
def test_bad_evidence(saved, evidence):
    with pytest.raises(sx.InvalidInput):
        io.read_uai(saved(BAYES), saved(evidence, "model.evid"))


def test_several_cases_of_evidence_are_not_taken_for_one(saved):
    for text in ("2\n1 0 1\n0\n", "2\n0\n1\n1 1", "3\n0\n0\n1 0 1"):
        with pytest.raises(sx.InvalidInput, match=f"holds {text[0]} cases"):
            io.read_uai_evidence(saved(text))
    assert io.read_uai_evidence(saved("2\n0 1\n1 1")) == {0: 1, 1: 1}


@pytest.mark.parametrize("scale", [1.0, 3000.0])
@pytest.mark.parametrize("seed", range(4))
def test_round_trip(tmp_path, seed, scale):
    hbm, clamp = random_hypergraph(seed, n_nodes=7, scale=scale, forbidden=0.1)
    io.write_uai(tmp_path / "model", hbm)
    io.write_uai_evidence(tmp_path / "evidence", clamp)
    again = io.read_uai(tmp_path / "model", tmp_path / "evidence")
    assert_allclose(Enumeration(again).energies, Enumeration(hbm, clamp).energies, atol=1e-9)


def test_writing_bayesian_networks(saved, tmp_path):
    io.write_uai(tmp_path / "copy", io.read_uai(saved(BAYES)), kind="BAYES")
    words = (tmp_path / "copy").read_text().split()
    assert words[0] == "BAYES"
    assert_allclose(np.array(words[1:], float), np.array(BAYES.split()[1:], float))
    fair = np.full(4, np.log(2))
    for machine, cause in [
        (random_ising(nx.path_graph(3)), "exactly one factor"),
        (sx.HBM.from_factors(1, 0, [([0], [0, 0])]), "sum to 1"),
        (sx.HBM.from_factors(2, 0, [((0, 1), fair), ((1, 0), fair)]), "cycle"),
    ]:
        with pytest.raises(sx.InvalidInput, match=cause):
            io.write_uai(tmp_path / "copy", machine, kind="BAYES")
