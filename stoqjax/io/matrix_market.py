"""A square matrix in the MatrixMarket format, as the couplings of spins or as a QUBO."""

import io
import re
from dataclasses import replace
from typing import Any

import numpy as np

from stoqjax.errors import InvalidInput
from stoqjax.io.bqm_files import machine_of
from stoqjax.io.edge_lists import (
    NUMBER,
    check_stated_nodes,
    spaced,
    stated_number,
    stated_vartypes,
)
from stoqjax.io.text import parsing
from stoqjax.machines import BoltzmannMachine, Ising

BANNER = re.compile(r'^[ \t"]*%%?(MatrixMarket\W+matrix.*)', re.IGNORECASE | re.MULTILINE)


def parse_matrix_market(text: str, vartype: object = None) -> Ising | BoltzmannMachine:
    """Over bits `E = x Q x`. Over spins the diagonal holds fields, and a pair counts once."""
    from scipy import sparse

    matrix = _matrix(text)
    if not np.isfinite(matrix.data).all():
        raise InvalidInput("the matrix must be finite")
    linear, upper, lower = matrix.diagonal(), sparse.triu(matrix, 1), sparse.triu(matrix.T, 1)
    vartypes = stated_vartypes(text, vartype) or ({"SPIN"} if not linear.any() else set())
    if vartypes not in ({"SPIN"}, {"BINARY"}):
        raise InvalidInput(
            "a matrix with a diagonal may be over spins or a QUBO over bits, and must be said to "
            "be one: add a line '% vartype=SPIN' or '% vartype=BINARY', or pass vartype="
        )
    pairs = upper + lower
    if vartypes == {"SPIN"} and upper.nnz and lower.nnz:
        if abs(upper - lower).max() > 1e-12 * abs(upper).max():
            raise InvalidInput(
                "the couplings of spins must be symmetric or triangular; for a QUBO add a line "
                "'% vartype=BINARY', or pass vartype="
            )
        pairs = pairs / 2
    pairs, offset = pairs.tocoo(), stated_number(text, "offset", 0.0)
    edges, nodes = np.stack([pairs.row, pairs.col], axis=1), list(range(len(linear)))
    return replace(
        machine_of(vartypes.pop(), nodes, linear, edges, pairs.data, offset), labels=None
    )


def _matrix(text: str) -> Any:
    """SciPy reads 1,5 as 1, ignores further cells and trusts the sizes, so those are checked."""
    from scipy import io as scipy_io
    from scipy import sparse

    banner = BANNER.search(text)
    words = spaced(banner[1]).lower().split() if banner else []
    if not banner or len(words) != 5 or words[3] not in ("real", "double", "integer", "pattern"):
        raise InvalidInput("it must begin like '%%MatrixMarket matrix coordinate real general'")
    _, _, layout, field, symmetry = words
    is_listed, field = layout == "coordinate", "pattern" if field == "pattern" else "real"
    row = (
        "[0-9]+ [0-9]+" + f" {NUMBER.pattern}" * (field == "real") if is_listed else NUMBER.pattern
    )
    usage = "two nodes" + " and a weight" * (field == "real") if is_listed else "one number"
    shape = re.compile("[0-9]{1,18} [0-9]{1,18}" + " [0-9]{1,18}" * is_listed)
    entry, lines = re.compile(row, re.IGNORECASE), list[str]()
    body = spaced(text[banner.end() :]).split("\n")
    for number, line in enumerate(body, text.count("\n", 0, banner.end()) + 1):
        if (line := " ".join(line.split())) and line[0] != "%":
            if not (entry if lines else shape).fullmatch(line):
                expected = f"{usage}, with a decimal point" if lines else "the matrix's sizes"
                raise InvalidInput(f"line {number}, {line!r:.50}: expected {expected}")
            if not lines:
                check_stated_nodes(int(line.split()[0]))
            lines.append(line.replace(" +", " ").removeprefix("+"))
    if not lines:
        raise InvalidInput("it holds no matrix")
    n, n_columns, *listed = map(int, lines[0].split())
    if n != n_columns or not n:
        raise InvalidInput(f"the matrix must be square and not empty, but is {n} by {n_columns}")
    count = listed[0] if listed else n * n if symmetry == "general" else n * (n + 1) // 2
    if count != len(lines) - 1:
        raise InvalidInput(f"it states {count:,} entries, but {len(lines) - 1:,} follow")
    content = "\n".join([f"%%MatrixMarket matrix {layout} {field} {symmetry}", *lines, ""])
    with parsing("a MatrixMarket file"):
        entries = sparse.coo_array(scipy_io.mmread(io.BytesIO(content.encode()), spmatrix=False))
    matrix = entries.tocsr()
    if symmetry != "general" and matrix.nnz < entries.nnz:
        raise InvalidInput(f"a {symmetry} matrix must list each pair once, in one triangle")
    matrix.eliminate_zeros()
    return matrix
