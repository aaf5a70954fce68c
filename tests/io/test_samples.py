import io
import json
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stoqjax as sx
from stoqjax.sampling.samples import Diagnostics

BITS = [[0, 0, 1], [1, 0, 1], [0, 1, 0], [1, 1, 1]]
PLAIN = "0,0,1\n1,0,1\n0,1,0\n1,1,1\n"
STRINGS = PLAIN.replace(",", "")
NAMES = ["Ann", "Bo", "Cy", "Di"]
TIMES = [f"2024-01-03 10:0{minute}:00" for minute in range(4)]
COUNTED = [[0, 1]] * 2 + [[1, 1]] * 10


def indexed(text, labels="0123", separator=","):
    return "".join(f"{a}{separator}{b}\n" for a, b in zip(labels, text.splitlines(), strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "shots.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        bits = sx.io.read_samples(path, **options)
        assert bits.dtype == np.int8
        assert bits.flags.writeable
        return bits

    return read


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.strip(),
        STRINGS,
        "0\n" + STRINGS,
        "bitstring\n" + indexed(STRINGS, "''''", ""),
        ",0\n" + indexed(STRINGS),
        "Run 1\n\nExported 3 Jan 2024,,\nsep=,\na,b,c\n-,-,-\n" + PLAIN,
        "2024\n" + PLAIN,
        "Shots of energy\n" + PLAIN.replace(",", " "),
        "0,1,2\n" + PLAIN,
        "1,2,3\n" + PLAIN,
        "4,0,128\n" + PLAIN,
        ",0,1,2\n" + indexed(PLAIN),
        ",a,b,c\n" + indexed(PLAIN, "wxyz"),
        ",Unnamed: 0,a,b,c\n" + indexed(indexed(PLAIN), "7301"),
        "Shot,a,b,c\n" + indexed(PLAIN, "1357"),
        indexed(PLAIN),
        (",0,1,2\n" + indexed(PLAIN, "7301")).replace(",", " "),
        indexed(PLAIN, "1234"),
        indexed(PLAIN, [""] * 4),
        '"V1" "V2" "V3"\n' + indexed(PLAIN.replace(",", " "), ['"1"', '"2"', '"3"', '"4"'], " "),
        ("\tsite 0\tsite 1\tsite 2\n" + indexed(PLAIN)).replace(",", "\t"),
        "a,b,c\n0,0,1\n1,0,1\na,b,c\n0,1,0\n1,1,1",
        "0,0;0,0;1,0\n1,0;0,0;1,0\n0,0;1,0;0,0\n1,0;1,0;1,0",
        '"0,0","0,0","1,0"\n"1,0",0,1\n0,1,0\n1,1,1',
        "% a\n0 0\t 1;  // b\n\n 1  0 1\n# 1 1 1\n0 1 0 \n1 1 1 # c",
        PLAIN.replace("0", "\N{MINUS SIGN}1"),
        PLAIN.replace("1", "255"),
        indexed(PLAIN, NAMES),
        "who,a,b,c\n" + indexed(PLAIN, ['"Lee, Ann"', "Bo", "", "Bo"]),
        "Time (s),a,b,c\n" + indexed(PLAIN, ["0.0", "0.5", "1.0", "1.5"]),
        "taken;a;b;c\n" + indexed(PLAIN.replace(",", ";"), TIMES, ";"),
        "time a b c\n" + indexed(PLAIN.replace(",", " "), TIMES, " "),
        "taken\ta\tb\tc\n" + indexed(PLAIN.replace(",", "\t"), TIMES, "\t"),
        indexed(PLAIN.replace(",", "\t"), [f"Lee, {name}" for name in NAMES], "\t"),
        "a,b,c,note\n0,0,1,cold\n1,0,1,\n0,1,0,warm\n1,1,1,cold",
        "a,who,b,c\n0,Ann,0,1\n1,Bo,0,1\n0,Cy,1,0\n1,Di,1,1",
        json.dumps({"a": [0, 1, 0, 1], "b": [0, 0, 1, 1], "c": [1, 1, 0, 1], "who": NAMES}),
        json.dumps(BITS, indent=1),
        "\n".join(map(str, BITS)),
        str(STRINGS.split()),
        saved(np.save, np.asfortranarray(2.0 * np.array(BITS) - 1)),
        saved(np.save, STRINGS.split()),
        saved(np.save, STRINGS.encode().split()),
        saved(np.savez_compressed, x=np.array(BITS, bool), energy=np.ones(4), shots=4),
        saved(np.savez, weights=np.eye(3), samples=BITS),
    ],
    ids=lambda content: repr(content[:24]),
)
def test_files_as_people_save_them(read, content):
    assert_array_equal(read(content), BITS)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a,b,Count\n0,1,2\n0,0,0\n1,1,10", {}),
        ("0,1,count\n0,1,2\n1,1,10", {}),
        ("# a b counts\n0 1 2.0\n1 1 1.0e+01", {}),
        ("sample;counts;probability\n01;2;0,17\n11;10;0,83", {"bit_order": "plain"}),
        ("count,state\n2,01\n10,11", {"bit_order": "plain"}),
        (",count\n01,2\n11,10", {"bit_order": "plain"}),
        (",0,1,chain_break_fraction,energy,num_occurrences\n0,-1,1,0.0,1,2\n1,1,1,0.0,1,10", {}),
        ("01 2\n11 10", {"counts": -1, "bit_order": "plain"}),
        ("0,1,2\n1,1,10", {"counts": 2, "header": False}),
        ("b,n,label,a\n1,2,cat,0\n1,10,dog,1", {"counts": "n", "columns": ["a", 0]}),
        ('{"1 0": 2, "1 1": 10}', {"bit_order": "qiskit"}),
        ("{'01': 2, '11': 10}", {"bit_order": "plain"}),
        ('{"shots": 12, "counts": {"01": 2, "11": 10}}', {"bit_order": "plain"}),
        ("state,count\n10,2\n11,10", {"bit_order": "qiskit"}),
        ('{"a": {"0": 0, "1": 1}, "b": {"0": 1, "1": 1}, "count": {"0": 2, "1": 10}}', {}),
        ('[{"a": 0, "b": 1, "n": 2}, {"a": 1, "b": 1, "n": 10}]', {"counts": "n"}),
        ("who,state,shots\nAnn,01,2\nBo,11,10", {"bit_order": "plain"}),
        (saved(np.savez, states=[[0, 1], [1, 1]], counts=[2, 10]), {}),
        (saved(np.savez, a=np.packbits(COUNTED, axis=1), b=BITS), {"name": "a", "packed": 2}),
        ("\n".join(f"{a},{b}" for a, b in COUNTED), {"header": False}),
        ("\n".join(f"{a},{b}" for a, b in [(0, 1), *COUNTED]), {"header": True}),
        ("\n".join(f"{a} {b}" for a, b in COUNTED), {}),
        ("0,1\n" + "\n".join(f"{2 * a - 1},{b}" for a, b in COUNTED), {}),
        ("0,1\n" + "\n".join(f"{a}.0,{b}.0" for a, b in COUNTED), {}),
        (",0,1\n" + "\n".join(f"{i},{a},{b}" for i, (a, b) in enumerate(COUNTED)), {}),
        ("\n".join(f"{a} {b} 7" for a, b in COUNTED), {"columns": slice(-1)}),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_counts_and_choices(read, content, options):
    assert_array_equal(read(content, **options), COUNTED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("0,1\n1,1\n0,0", "line 1, '0,1', may be a sample or the header"),
        ("Run 1\n0\t1\n1\t1\n0\t0", "line 2.*may be a sample or the header"),
        ("Run 1\n1 1\n1 0", "line 1.*# if it is a title"),
        ("q0\n1,0\n0,0\n1,0", "line 2.*decimal comma"),
        ("1,0\n0,0\n1,0", "line 1.*decimal comma"),
        ("0,1,2\n1,1,1\n1,0,1", "or a sample with the count 2"),
        (",a,b\n0,0,1\n1,0,0\n2,1,0\nTotal,1,1", "line 5, 'Total', sums up"),
        ("a,b\n0,up\n1,down\n1,up", "line 2, column 2"),
        ("a,b,c\n0,cat,1\n1,dog,1\n1,cat,0", "line 2, column 2"),
        ("0x3,1\n0x1,1", "line 1, column 1"),
        ('{"01": 2}', "bit_order='qiskit'.*bit_order='plain'"),
        ('[{"a": 0, "b": 1}, {"a": 1}]', "records 1 and 2 has 'b'"),
        ('[{"a": 0, "b": 1}, {"a": 1, "b": null}]', "row 2, column 2.*missing"),
        ('{"0": {"0": 0, "1": 1}, "1": {"0": 0, "1": 1}}', "orient="),
        ('{"variable_ids": [1], "solutions": [{"assignment": []}]}', "solution 1 must assign"),
        ("1,1,1\n1,0,7", "line 2, column 3 holds '7'.*counts=-1"),
        ("0101 12\n0111 3", "may be counts.*counts=-1"),
        ("5,0,1\n0,1,1\n4,1,1", "line 1, column 1.*counts=0"),
        ("a,count\n1,0\n0,1", "named as counts but holds only bits"),
        ("a,index\n1,0\n0,1\n1,1", "'index', holds only bits"),
        (",0,1\n" + PLAIN, "holds only bits"),
        ("a;count\n1;1.000", "line 2 has the count '1.000'"),
        ("a,count\n1,-2", "count '-2'"),
        ("state,probability\n01,0.5\n11,0.5", "line 2"),
        ("0,x,1\n" + PLAIN, "line 1, column 2 holds 'x'"),
        (PLAIN + "#N/A,1,1", "line 5, column 1"),
        ("state,count\n01,\n11,\n", "'count' is empty"),
        ("1,,1\n" + PLAIN, "line 1, column 2.*missing"),
        ("NA,NA,NA\n" + PLAIN, "line 1, column 1.*missing"),
        ("0.5,0.5,0.2\n" + PLAIN, "line 1, column 1"),
        ("1,1\n" + PLAIN, "line 1 has 2 cell"),
        ("1;1;0\n" + PLAIN, "line 1 has 1 cell"),
        ("0o1\n" + STRINGS, "line 1"),
        (PLAIN + "\n1,1", "line 6 has 2 cell"),
        (PLAIN + "1,1,0,1\n1,1", "line 5 has 4 cell"),
        (PLAIN + "1,-1,1", "line 5 has -1 after 0 and 1"),
        ("101\n11\n100", "line 2 has 2 bits.*leading zeros"),
        ("0.29 0.5\n0.14 0.3", "no rows of bits"),
        ("", "no rows of bits"),
        ("a,b\n", "no rows of bits"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        ('{"0x3": 5}', "in binary"),
        ('{"01": 0.25}', "probabilities"),
        ('{"01": 1, "01": 2}', "twice"),
        ('// run 1\n[{"a": 0}]', "if it is JSON"),
        ("[[0, 1], [1", "not valid JSON"),
        ("[" * 100_000, "JSON"),
        (saved(np.save, np.ones((2, 2, 2))), r"shape \(2, 2, 2\)"),
        (saved(np.save, np.array([[0, 7]], np.uint8)), "packed=True"),
        (saved(np.save, np.array([{}])), "pickled"),
        (saved(np.save, np.ones((50, 50)))[:300], "cut short"),
        (saved(np.savez, train=BITS, test=BITS), "name=: train, test"),
        (saved(np.savez, train=BITS)[:100], "damaged"),
        (saved(lambda file: zipfile.ZipFile(file, "w").close()), "no arrays"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_faults_and_ambiguities_are_named(read, content, message):
    with pytest.raises(sx.InvalidInput, match=rf"shots\.txt.*{message}"):
        read(content)


SPELLINGS = [
    ("0", "1"),
    ("0.0", "1.0"),
    (" 0", " 1"),
    ('"0"', '"1"'),
    ("-1", "1"),
    ("-1.", "+1."),
    ("False", "TRUE"),
    (f"{0:.18e}", f"{1:.18e}"),
    (f"{-1:.18e}", f"{1:.18e}"),
]


def random_table(rng):
    """Bits, and lines that spell them in one of many styles."""
    bits = rng.random((rng.choice([1, 2, 5, 400]), rng.integers(3, 9))) < rng.choice([0.02, 0.5])
    separator = str(rng.choice([",", ", ", ";", "\t", " ", "  ", "|", ""]))
    words = np.array(SPELLINGS[rng.integers(len(SPELLINGS)) if separator else 0])
    ending = separator * rng.integers(2)
    return bits, [separator.join(row) + ending for row in words[bits.astype(int)]], separator


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("stoqjax.io.samples.table._BLOCK", 300)


@pytest.mark.usefixtures("small_blocks")
def test_random_tables_in_random_styles(read):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        bits, lines, separator = random_table(rng)
        for filler in rng.choice(["", " ", "# 1,0", separator * 2], rng.integers(4)):
            lines.insert(rng.integers(len(lines) + 1), filler)
        if rng.integers(2):
            lines.insert(0, separator.join(f"x{i}" for i in range(bits.shape[1])))
        lines[:0] = ["Shots of the café run, second try"] * rng.integers(2)
        text = "\ufeff" * rng.integers(2) + rng.choice(["\n", "\r\n", "\r"]).join(lines)
        assert_array_equal(read(text), bits, err_msg=f"seed {seed}")


@pytest.mark.usefixtures("small_blocks")
def test_one_wrong_character_anywhere_is_found_on_its_line(read):
    for seed in range(200):
        rng = np.random.default_rng(seed)
        _, lines, _ = random_table(rng)
        lines *= 1 + 4 // len(lines)
        row = rng.integers(len(lines))
        place = rng.choice([i for i, letter in enumerate(lines[row]) if letter.isalnum()])
        lines[row] = lines[row][:place] + rng.choice(["x", "é"]) + lines[row][place + 1 :]
        with pytest.raises(sx.InvalidInput, match=rf"line {row + 1}\b"):
            read("\n".join(lines))


def test_noise_is_read_or_refused_but_never_crashes(read):
    rng = np.random.default_rng(0)
    pieces = [*'0101,,\n\n\n ;\t"#-.e[]{}:\0é', "count", "index", "2", "10"]
    for _ in range(1500):
        try:
            bits = read("".join(rng.choice(pieces, rng.integers(1, 16))))
        except sx.StoqjaxError:
            continue
        assert bits.ndim == 2
        assert set(bits.ravel()) <= {0, 1}


@pytest.mark.parametrize(
    ("content", "bits"),
    [
        ('"V1" "V2"\n"1" 0 1', [[0, 1]]),
        ('"" "V1" "V2"\n"1" 0 1', [[0, 1]]),
        ("0,False,True\n1,True,True", [[0, 1], [1, 1]]),
        ("False,True\nTrue,True", [[0, 1], [1, 1]]),
        ("Run 1\n1\t1\n1\t0", [[1, 1], [1, 0]]),
        ("Shots\n1,1\n0,1", [[1, 1], [0, 1]]),
        ("# shots\n1\n0", [[1], [0]]),
    ],
)
def test_the_smallest_tables_keep_their_shape(read, content, bits):
    assert read(content).tolist() == bits


def test_a_numbered_first_row_is_no_header(read):
    assert_array_equal(read("0,1\n1,-1\n2,1"), [[1], [0], [1]])


def test_many_spellings_in_one_file(read):
    bits = np.random.default_rng(0).integers(2, size=(60, 2))
    assert_array_equal(read("\n".join(f"{a:.{i}f} {b}" for i, (a, b) in enumerate(bits))), bits)


def test_saved_samples(tmp_path):
    sx.save(tmp_path / "a", sx.Samples(np.array(BITS, np.int8), Diagnostics("exact", 4)))
    assert_array_equal(sx.io.read_samples(tmp_path / "a"), BITS)
    sx.save(tmp_path / "a", sx.HBM.from_factors(1, 0, []))
    with pytest.raises(sx.InvalidInput, match="HBM, not samples"):
        sx.io.read_samples(tmp_path / "a")


def test_dimod_sample_sets(read):
    import dimod

    shots = dimod.SampleSet.from_samples([[-1, 1], [1, 1]], "SPIN", 0, num_occurrences=[2, 10])
    assert_array_equal(read(json.dumps(shots.to_serializable())), COUNTED)
    assert_array_equal(read(saved(np.save, shots.record)), COUNTED)


def test_a_sample_set_keeps_the_order_of_its_labels(read):
    import dimod

    labels = ["v1", "v2", "v10"]
    shots = dimod.SampleSet.from_samples(([[1, 0, 1]], labels), "BINARY", 0, sort_labels=False)
    rows = read(json.dumps(shots.to_serializable()))
    assert (rows.tolist(), rows.labels) == ([[1, 0, 1]], tuple(labels))


def test_an_archive_may_list_its_variables(read):
    rows = read(saved(np.savez, reads=BITS, variables=list("cab")))
    assert (rows.tolist(), rows.labels) == (BITS, tuple("cab"))


def test_bqpjson_solutions_follow_the_variable_ids(read):
    values = [{"id": 4, "value": -1}, {"id": 9, "value": 1}]
    solutions = [{"id": 0, "evaluation": 2.0, "assignment": values}]
    rows = read(json.dumps({"variable_ids": [9, 4], "solutions": solutions}))
    assert (rows.tolist(), rows.labels) == ([[1, 0]], (9, 4))


def test_a_result_of_qiskit_is_recognised(read):
    result = {"header": {"memory_slots": 2}, "data": {"counts": {"0x2": 2, "0x3": 10}}}
    for options in ({}, {"bit_order": "qiskit"}):
        assert_array_equal(read(json.dumps({"results": [result]}), **options), COUNTED)


def test_a_transposed_frame_is_not_read_in_silence(read):
    wide = json.dumps(
        {row: dict(enumerate(bits)) for row, bits in enumerate([[0, 1, 1], [1, 1, 0]])}
    )
    with pytest.warns(UserWarning, match="as 3 samples of 2 columns.*orient='index'"):
        assert read(wide).shape == (3, 2)
    assert read(wide, orient="index").tolist() == [[0, 1, 1], [1, 1, 0]]


def test_a_column_of_states_needs_its_order_only_where_it_matters(read):
    with pytest.raises(sx.InvalidInput, match="bit_order"):
        read("state,count\n001,2\n110,1")
    assert read("state,count\n010,2\n101,1").tolist() == [[0, 1, 0], [0, 1, 0], [1, 0, 1]]


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "lines"])
def test_pandas_json(read, orient):
    pd = pytest.importorskip("pandas")
    options = {"orient": "records", "lines": True} if orient == "lines" else {"orient": orient}
    frame = pd.DataFrame(BITS, columns=["b", "A", "c"]).astype({"c": bool})
    frame = frame.assign(who=NAMES, time=pd.to_datetime(TIMES))
    rows = read(frame.to_json(date_format="iso", **options))
    assert (rows.tolist(), rows.labels) == (BITS, ("b", "A", "c"))
    choice = {"orient": orient} if orient in ("columns", "index") else {}
    rows = read(pd.DataFrame(BITS).to_json(**options), **choice)
    assert (rows.tolist(), rows.labels) == (BITS, range(3))


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ("B,a,c", ("B", "a", "c")),
        ("b,a,c\nbit,bit,bit", ("b", "a", "c")),
        ("b a c", ("b", "a", "c")),
        ("# b a c", ("b", "a", "c")),
        ("4,0,128", (4, 0, 128)),
        ("2,0,1", (2, 0, 1)),
        ("0,1,2", range(3)),
        ("Shots of the second run", None),
    ],
)
def test_a_header_gives_labels(read, header, labels):
    rows = read(f"{header}\n{PLAIN if ',' in header else PLAIN.replace(',', ' ')}")
    assert (rows.tolist(), getattr(rows, "labels", None)) == (BITS, labels)


def test_published_files(reference_data):
    for name, separator in [("binary/dna.valid.data", ","), ("tomography/tfim1d_data.txt", None)]:
        path = reference_data / name
        assert_array_equal(sx.io.read_samples(path), np.loadtxt(path, delimiter=separator))
    path = reference_data / "binary/mnist_bits.npz"
    images = sx.io.read_samples(path, name="test_sampled", packed=True)
    assert np.array_equal(images, np.unpackbits(np.load(path)["test_sampled"], axis=1))
    reads = sx.io.read_samples(reference_data / "dwave/qpu-samples/ran1_1_is_1.json")
    assert reads.shape == (25_000, 32)


@pytest.mark.parametrize(
    "content",
    [
        "bitstring,count\n001,2\n110,1\n",
        '[{"bits": "001", "count": 2}, {"bits": "110", "count": 1}]',
        saved(np.savez, states=["001", "110"], counts=[2, 1]),
    ],
)
def test_strings_with_counts_must_state_their_order(read, content):
    with pytest.raises(sx.InvalidInput, match="bit_order='qiskit'"):
        read(content)
    assert read(content, bit_order="plain").tolist() == [[0, 0, 1], [0, 0, 1], [1, 1, 0]]
    assert read(content, bit_order="qiskit").tolist() == [[1, 0, 0], [1, 0, 0], [0, 1, 1]]


@pytest.mark.parametrize("words", [("present", "absent"), ("M", "F"), ("alive", "dead")])
def test_a_column_of_two_words_is_not_dropped_in_silence(read, words):
    content = "a,b,c\n" + indexed("{0}\n{1}\n{0}".format(*words), ["0,1", "1,1", "0,0"])
    with pytest.raises(sx.InvalidInput, match=r"column 3.*columns="):
        read(content)
    assert read(content, columns=["a", "b"]).tolist() == [[0, 1], [1, 1], [0, 0]]
