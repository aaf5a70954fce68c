import numpy as np
import pytest

import stoqjax as sx
from stoqjax.cli import main
from tests.oracles import dense_paulis

EXPECTED = dense_paulis([("ZZ", (0, 1), -1), ("X", (2,), -0.5), ("", (), 2)], 3)


def read(tmp_path, content, **options):
    path = tmp_path / "terms.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sx.io.read_paulis(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        "-1.0 [Z0 Z1] +\n-0.5 [X2] +\n2.0 []",
        "# saved\nQubitOperator:\n(-1+0j) [Z0 Z1] +\n(-0.5-0j) [X2] +\n(2+0j) []\n",
        "\ufeffMy chain, 3 sites\r\n\r\n-1\t[z0\tz1]\r\n\r\n-5E-1 [x2]  # field\r\n2 [ ]\r\n",
        "# [a comment]\n- [Z0, Z1] - 0.5 * [X2] + [] + 1 [I0] +\n",
        "\N{MINUS SIGN}1 [Z0Z1];-.5+0j [X2],2. []",
        ',\nA Z2 chain,\nweight,term\n-1,"[Z0, Z1]"\n,\n-0.5,[X2]\n2,[]',
        "XXZ chain\n-1.0 Z0 Z1\n\n-5e-1\tx2\n2 I",
        "H = -Z0*Z1 - 0.5X2 + 2 * I",
        "Ising 3\n-ZZI - 0.5 IIX + 2 III",
        "XXZ 3\nH = -J ZZ - h X\nH = -1 [Z0 Z1] - 0.5 [X2] + 2 []",
        "Z0 Z1 -1.0\nX2 -0.5\nI0 2",
        "\ufeffpauli;weight\r\nZZI;-1.0\r\n;\r\niix;(-0.5+0j);\r\nIII;2\r\n",
        "-1.0 * ZZI\n- 0.5 * IIX\n+ 2.0 * III",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    found = read(tmp_path, text, bit_order="plain" if "ZZI" in text else None)
    np.testing.assert_allclose(found.to_sparse().toarray(), EXPECTED)


def test_labels_need_their_order_only_where_it_matters(tmp_path):
    chain = "-1 ZZI\n-1 IZZ\n-0.5 XII\n-0.5 IXI\n"
    with pytest.raises(sx.InvalidInput, match=r"terms\.txt.*bit_order='qiskit'"):
        read(tmp_path, chain + "-0.4 IIX")
    found = read(tmp_path, chain + "-0.5 IIX").to_sparse().toarray()
    np.testing.assert_allclose(found, sx.tfim(sx.lattice(3), 0.5).to_sparse().toarray())


@pytest.mark.parametrize("seed", range(5))
def test_random_sums_survive_printing(tmp_path, seed):
    rng = np.random.default_rng(seed)
    strings = [
        ("".join(rng.choice(["X", "Z"], k)), rng.permutation(4)[:k], rng.normal() * 10.0**power)
        for k, power in zip([4, 1, 2, 3], rng.integers(-8, 3, 4), strict=True)
    ]
    lines = [f"{c} [{' '.join(map('{}{}'.format, word, sites))}]" for word, sites, c in strings]
    found = read(tmp_path, " +\n".join(lines)).to_sparse().toarray()
    np.testing.assert_allclose(found, dense_paulis(strings, 4), atol=1e-12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 [X0] +\n1 [Q1]", r"line 2: \[Q1\]"),
        ("1 [X0] +\n0,5 [X1]", "line 2: '.*0,5' is not a coefficient"),
        ("1 [X0]\n3\n2 [X1]", "line 3: .* is not a coefficient"),
        ("1 [X0] +\n1 [X1", "line 2: expected a term"),
        ("-1 [Z0][Z1]", "joined by"),
        ("Z0 Z1\n1 [X0]", "not a coefficient"),
        ("ZZI -1\n1 [X0]", "not a coefficient"),
        ("3\nX0", "line 2: .* is not a coefficient"),
        ("J Z0 Z1\n1 X0", "line 1: 'J' is not a coefficient"),
        ("ZZQ -1\nXII 1", "is not a coefficient"),
        ("ZZI -1\nXI 1", "line 2: 'XI' is unlike"),
        ("ZZI;-1,5", "'-1,5' is not a coefficient"),
        ("XXZ\n1 ZZI", "line 1: 'XXZ' needs a coefficient"),
        ("J ZZI\n1 XII", "line 1: 'J' is not a coefficient"),
        ("Z0 Z1 + 2", "expected a term"),
        ("-1,Z0,Z1", "joined by"),
        ("1 [0^ 1]", "not a string of Pauli"),
        ("1 [X0 Z0]", "repeats a site"),
        ("nan [X0]", "NaN"),
        ("\n", "no terms"),
        ("1 [X0]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_faults_are_located(tmp_path, content, message):
    with pytest.raises(sx.InvalidInput, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "text",
    [
        "SparsePauliOp(['IZZ', 'XII', 'III'],\n   coeffs=[-1. +0.j, -0.5+0.j,  2. +0.j])\n",
        "[('IZZ', (-1+0j)), ('XII', (-0.5+0j)), ('III', (2+0j))]",
        "[('IZZ', np.complex128(-1+0j)),\n ('XII', np.float64(-0.5)), ('III', 2)]",
        'H = SparsePauliOp.from_list([("IZZ", -1), ("XII", -0.5), ("III", 2.0)])',
        "-1.0 * Pauli('IZZ') - 0.5 * Pauli('XII') + 2 * Pauli('III')",
        "Pauli('-IZZ')\nPauli('XII') -0.5\n2 Pauli('III')",
    ],
)
def test_what_qiskit_prints_has_site_0_last(tmp_path, text):
    for found in read(tmp_path, text), sx.io.read_model(tmp_path / "terms.txt"):
        np.testing.assert_allclose(found.to_sparse().toarray(), EXPECTED)


def test_an_operator_that_qiskit_cut_short_is_refused(tmp_path):
    with pytest.raises(sx.InvalidInput, match="to_list"):
        read(tmp_path, "SparsePauliOp(['IZ', ..., 'XI'], coeffs=[1.+0.j, ..., 2.+0.j])")


def test_the_order_of_labels_can_be_stated(tmp_path):
    text, pairs, out = tmp_path / "terms.txt", tmp_path / "terms.json", tmp_path / "out.stoq"
    text.write_text("-1 IZZ\n-0.5 XII\n2 III")
    pairs.write_text('[["IZZ", -1], ["XII", -0.5], ["III", 2]]')
    with pytest.raises(sx.InvalidInput, match="bit_order='qiskit'"):
        sx.io.read_model(pairs)
    for reader, path in (sx.io.read_paulis, text), (sx.io.read_model, pairs):
        np.testing.assert_allclose(reader(path, bit_order="qiskit").to_sparse().toarray(), EXPECTED)
    plain = sx.io.read_model(pairs, bit_order="plain").to_sparse().toarray()
    np.testing.assert_allclose(
        plain, sx.io.read_paulis(text, bit_order="plain").to_sparse().toarray()
    )
    text.write_text("1 IZ\n-1 ZI")
    assert main(["convert", str(text), str(out), "--bit-order", "qiskit"]) == 0
    np.testing.assert_allclose(sx.exact.marginals(sx.load(out))[:2], [1, 0], atol=2e-3)
    assert main(["ground-state", str(pairs), "--bit-order", "qiskit"]) == 0
