import json

import dimod
import numpy as np
import pytest
from dimod.serialization import coo
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.io import mmwrite

import stoqjax as sx
from stoqjax.arrays import bit_table
from stoqjax.cli import main
from tests.exact.oracles import Enumeration

GSET = "4 3\n1 2 1\n2 3 -1.5\n4 1 2\n"
MATRIX = "%%MatrixMarket matrix coordinate real symmetric\n% a\n4 4 3\n2 1 1\n3 2 -1.5\n4 1 +2\n"
QUBO = "p qubo 0 8 2 1\n2 2 1.5\n7 7 -1\n2 7 3\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "model.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def energies(machine):
    return Enumeration(sx.to_hbm(machine)).energies


def bqm_energies(bqm, labels):
    bits = bit_table(len(labels))
    return bqm.energies((2 * bits - 1 if bqm.vartype is dimod.SPIN else bits, labels))


def binary(bqm, **options):
    with bqm.to_file(**options) as file:
        return file.read()


@pytest.mark.parametrize(
    "text",
    [
        GSET,
        "\ufeff" + GSET.replace("\n", " \r\n\r\n"),
        GSET.replace(" ", "\t").replace("\n", "\r"),
        GSET.replace(" ", ";").replace(".", ",").replace("\n", ";\n;;\n"),
        'Graph 1 [weighted],,\n4,3,\nfrom,to,weight\n"1","2","1"\n2,3,-1.5\n4,1,2E0',
        "% rudy\n# seed 1 2 3\n" + GSET.replace("-", "\N{MINUS SIGN}"),
        "4 3\n0 1 1\n1 2 -1.5\n3 0 2\n",
    ],
)
def test_gset_is_lowest_at_the_maximum_cut(saved, text):
    x = bit_table(4).T
    cut = (x[0] ^ x[1]) - 1.5 * (x[1] ^ x[2]) + 2 * (x[3] ^ x[0])
    assert_allclose(energies(sx.io.read_model(saved(text))), 1.5 - 2 * cut)


def test_gset_without_weights_or_without_edges(saved):
    assert sx.io.read_model(saved("3 2\n1 2\n2 3")).J.tolist() == [1, 1]
    assert sx.io.read_model(saved("3 0")).n_nodes == 3


@pytest.mark.parametrize("seed", range(8))
def test_every_form_of_dimod_keeps_energies_and_labels(saved, seed):
    rng = np.random.default_rng(seed)
    bqm = dimod.generators.gnp_random_bqm(
        1 + seed,
        0.6,
        ["SPIN", "BINARY"][seed % 2],
        random_state=seed,
        bias_generator=lambda n: rng.integers(1, 64, n) * rng.choice([-1, 1], n) / 8,
    )
    bqm.relabel_variables(dict(enumerate(rng.permutation(200)[: 1 + seed].tolist())))
    named = bqm.relabel_variables({v: ("é", (v, 1)) for v in list(bqm.variables)[::2]}, False)
    bqm.offset = 0
    for truth, content in [
        (named, binary(named)),
        (named, binary(dimod.BQM(named, dtype=np.float32), version=1)),
        (named, json.dumps(named.to_serializable(), indent=1)),
        (bqm, coo.dumps(bqm, vartype_header=True)),
    ]:
        machine = sx.io.read_model(saved(content))
        assert set(machine.labels) == set(truth.variables)
        assert_allclose(energies(machine), bqm_energies(truth, list(machine.labels)), atol=1e-12)


def test_coo_takes_a_vartype_and_any_notation(saved):
    machine = sx.io.read_model(saved("7 7 1e-1\n7 2 +2\n2 7 1."), vartype=dimod.BINARY)
    assert machine.labels == (2, 7)
    assert_allclose(energies(machine), [0, 0.1, 0, 3.1])
    with pytest.raises(sx.InvalidInput, match="must be said to be one"):
        sx.io.read_model(saved("# vartype=SPIN\n0 1 1"), vartype="BINARY")


@pytest.mark.parametrize(
    "text",
    [
        "c a graph [X0]\np edge 4 3\ne 1 2 1\ne 2 3 -1.5\nc half way\ne 4 1 2\n",
        "My graph\n\nP;EDGE;4;3\nE;1;2;1\n;;;\nE;2;3;-1,5\nE;4;1;2",
        "p col 4 4\ne 1 2 1\ne 2 1 1\ne 2 3 -1.5\ne 4 1 2",
        MATRIX,
        "My graph\n"
        + MATRIX.upper().replace(" ", "\t").replace(".", ",").replace("\n", "\r\n\r\n"),
        MATRIX.replace("symmetric", "general").replace("real", "integer").strip(),
    ],
)
def test_dimacs_and_matrix_market_graphs_are_as_gset(saved, text):
    truth = energies(sx.io.read_model(saved(GSET)))
    assert_allclose(energies(sx.io.read_model(saved(text))), truth)


@pytest.mark.parametrize("seed", range(4))
def test_matrices_as_scipy_writes_them(tmp_path, seed):
    matrix, path = np.random.default_rng(seed).normal(size=(4, 4)).round(), tmp_path / "q.mtx"
    bits, symmetric = bit_table(4), matrix + matrix.T
    spins, form = 2 * bits - 1, [np.array, sparse.coo_array][seed % 2]
    for qubo in (matrix, symmetric):
        mmwrite(path, form(qubo))
        found = energies(sx.io.read_model(path, vartype="BINARY"))
        assert_allclose(found, ((bits @ qubo) * bits).sum(axis=1), atol=1e-12)
    truth = spins @ symmetric.diagonal() + ((spins @ np.triu(symmetric, 1)) * spins).sum(axis=1)
    for couplings in (symmetric, np.triu(symmetric), np.tril(symmetric)):
        mmwrite(path, form(couplings), comment=" vartype=SPIN, offset=2.5")
        assert_allclose(energies(sx.io.read_model(path)), truth + 2.5)


def test_qubo_files_keep_their_labels_offset_and_scale(saved, tmp_path):
    machine = sx.io.read_model(saved("c scale : 2.0\nc offset : 0.5\n" + QUBO))
    assert machine.labels == (2, 7)
    assert_allclose(energies(machine), [1, -1, 4, 8])
    (tmp_path / "bare.qubo").write_text("# offset=1\n" + QUBO.split("\n", 1)[1])
    assert_allclose(energies(sx.io.read_model(tmp_path / "bare.qubo")), [1, 0, 2.5, 4.5])


def test_a_formula_forbids_or_weighs_its_broken_clauses(saved):
    a, b, c = bit_table(3).T.astype(bool)
    first, second = ~(a | ~c), ~(~a | b | c)
    formula = sx.io.read_model(saved("c x\np cnf 3 3\n1 -3 0 2 -2 0\n3 -1\n2 2 0\n%\n0\n"))
    assert_allclose(energies(formula), np.where(first | second, np.inf, 0))
    weighted = sx.io.read_model(saved("p wcnf 3 2 9\n9 1 -3 0\n4 3 -1 2 0"))
    assert_allclose(energies(weighted), np.where(first, np.inf, 4 * second))


def test_bqpjson(saved):
    pair = {"id_tail": 9, "id_head": 4, "coeff": 3}
    document = {"variable_ids": [9, 4], "variable_domain": "boolean", "scale": 2, "offset": 1}
    document |= {"linear_terms": [{"id": 4, "coeff": -1}], "quadratic_terms": [pair]}
    assert_allclose(energies(sx.io.read_model(saved(json.dumps(document)))), [2, 0, 2, 6])


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("Markov chain, 1 node\n\nmarkov\n1\n2\n1\n1 0\n2\n1 2", sx.HBM),
        ("QubitOperator:\n-1 [Z0 Z1]", sx.Hamiltonian),
        ("-1.0 Z0 Z1", sx.Hamiltonian),
        ("-1.0 ZIZ", sx.Hamiltonian),
        ('"ZIZ",-1.0', sx.Hamiltonian),
        ("[X0] + [Z0]", sx.Hamiltonian),
        ('[["ZZ", [0, 1], -1.0]]', sx.Hamiltonian),
    ],
)
def test_the_format_is_found_from_the_content(saved, content, kind):
    assert type(sx.io.read_model(saved(content))) is kind


PAIR = dimod.BQM({"a": 1, "b": 2}, {("a", "b"): 3}, 0, "SPIN")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "none of these"),
        ('{"a": 1}', "none of these"),
        (GSET[:-6], "3 edges, as in Gset, but 2"),
        (GSET.replace("4 1", "5 1"), "line 4, '5 1 2': nodes run from 1 to 4"),
        (GSET.replace("4 1", "1 1"), "line 4.*two nodes"),
        (GSET.replace("4 1", "1.5 1"), "line 4.*whole"),
        (GSET.replace("-1.5", "-1,5"), "line 3.*decimal point"),
        (GSET.replace("-1.5", "nan"), "line 3.*finite"),
        (GSET.replace(" ", ";").replace("-1.5", "1,500"), "line 3"),
        ("0 1 1\n1 1 2", "vartype=SPIN"),
        ("# vartype=SPIN\n0 1 x\n1 1 2", "line 2"),
        ("# vartype=SPIN\n0 nan nan\n1 1 2", "line 2"),
        ("p edge 3 2\ne 1 2", "states 2 edges, but 1"),
        ("p edge 3 1\nn 1 5\ne 1 2", "line 2: node weights"),
        ("p edge 3 2\ne 1 2 1\ne 2 1 3", "line 3.*another weight"),
        ("p sp 3 1\na 1 2 1", "not sp"),
        ("p cnf 2 1\nc p weight 1 0.3 0\n1 2 0", "line 2: weights of literals"),
        ("p cnf 2 1\n1 3 0", "line 2 has '3'"),
        ("p cnf 2 1\n1 2", "does not end in 0"),
        ("p cnf 2 1\n0", "empty clause"),
        (QUBO[:-6], "states 3 entries, but 2"),
        ("c offset : 1,5\n" + QUBO, "offset, '1,5'"),
        (MATRIX.replace("-1.5", "-1,5"), "line 5.*decimal point"),
        (MATRIX.replace("2 1 1", "1 1 1"), "must be said to be one"),
        (MATRIX.replace("3 2 -", "1 2 -"), "each pair once"),
        (MATRIX.replace("3 2 -", "1 2 -").replace("symmetric", "general"), "or triangular"),
        (MATRIX.replace("4 4 3", "4 5 3"), "square"),
        (MATRIX.replace("real", "complex"), "must begin like"),
        ("1 [Q0]", "not a string of Pauli"),
        (binary(PAIR)[:-70], "too short"),
        (b"DIMODCQM\2\0", "only a BinaryQuadraticModel"),
        (json.dumps(PAIR.to_serializable() | {"quadratic_head": [2**30]}), "outside 0..1"),
        (
            json.dumps(PAIR.to_serializable() | {"variable_labels": ["a", "a"]}),
            "each variable once",
        ),
        (json.dumps({"quadratic_biases": []}), "variable_type"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_faults_are_named(saved, content, message):
    with pytest.raises(sx.InvalidInput, match=rf"model\.txt.*{message}"):
        sx.io.read_model(saved(content))


@pytest.mark.parametrize(
    "content",
    [
        GSET.encode(),
        b"# vartype=SPIN\n0 0 1.5\n0 7 -2",
        b"MARKOV\n2\n2 2\n1\n2 0 1\n4\n1 2 3 4e-1",
        b"ZZI -1.0\n0.5 XII",
        b"-1.0 [Z0 Z1] +\n(0.5+0j) [X0]",
        binary(PAIR),
        json.dumps(PAIR.to_serializable()).encode(),
        MATRIX.encode(),
        QUBO.encode(),
        b"p wcnf 3 2 9\n9 1 -3 0\n4 3 -1 2 0",
    ],
    ids=["gset", "coo", "uai", "labels", "pauli", "bqm", "json", "matrix", "qubo", "wcnf"],
)
def test_damage_is_read_or_refused_but_never_crashes(saved, content):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        damaged = bytearray(content)
        for place in rng.integers(len(content), size=rng.integers(1, 3)):
            damaged[place : place + 1] = bytes(rng.choice([*b'019-e. \n,"[\0\xff'], 1).tolist())
        try:
            outcomes.add(type(sx.io.read_model(saved(bytes(damaged)))))
        except sx.StoqjaxError as error:
            outcomes.add(type(error))
    assert sx.InvalidInput in outcomes


@pytest.mark.parametrize("text", [GSET, MATRIX, "p edge " + GSET.replace("\n", "\ne ", 3)])
def test_every_command_uses_the_front_door(saved, tmp_path, capsys, text):
    path, out = str(saved(text)), str(tmp_path / "out.stoq")
    assert main(["convert", path, out, "--to", "boltzmann"]) == 0
    assert main(["sample", path, "-n", "7", "-o", str(tmp_path / "shots.csv")]) == 0
    assert sx.io.read_samples(tmp_path / "shots.csv").shape == (7, 4)
    capsys.readouterr()
    assert main(["logz", out, "--json"]) == 0
    truth = np.log(16 * np.cosh([1, 1.5, 2]).prod())
    assert_allclose(json.loads(capsys.readouterr().out)["log_z"], truth)
    assert main(["ground-state", path]) == 1
    assert "expected a Hamiltonian" in capsys.readouterr().err
    sx.save(out, sx.Hamiltonian.from_paulis([("X", 0, -2.0)]))
    assert main(["ground-state", out, "--json"]) == 0
    assert_allclose(json.loads(capsys.readouterr().out)["energy"]["value"], -2)


def test_recorded_reads_have_their_recorded_energies(reference_data):
    folder = reference_data / "dwave/qpu-samples"
    machine = sx.io.read_model(folder / "ran1_1.json")
    reads = json.loads((folder / "ran1_1_is_1.json").read_text())["solutions"]
    recorded = np.repeat(*zip(*((r["energy"], r["num_occurrences"]) for r in reads), strict=True))
    assert_allclose(machine.energy(sx.io.read_samples(folder / "ran1_1_is_1.json")), recorded)
