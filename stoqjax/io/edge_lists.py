"""Lists of weighted edges in text: Gset's MaxCut instances, and dimod's COO form."""

import io
import re
from typing import Any

import numpy as np

from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.io.bqm_files import machine_of
from stoqjax.io.text import without_comments
from stoqjax.machines import BoltzmannMachine, Ising

# A header can claim any number of nodes, and each takes memory.
MAX_GSET_NODES = 2**24

_NUMBER = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf)", re.IGNORECASE)
_FILLED_LINE = re.compile(r"\S.*")
_VARTYPE = re.compile(r"vartype[ \t]*[:=][ \t]*(\w+)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r",(?=[0-9])(?![0-9]{3}\b)|,(?<=\b0,)(?=[0-9])")
_TO_SPACES = str.maketrans(',;|"\N{NO-BREAK SPACE}', "     ")


def parse_edge_list(text: str, vartype: Any = None) -> Ising | BoltzmannMachine | None:
    """None if there are no rows of numbers. A first row of two numbers means Gset."""
    stated = _VARTYPE.search(text)
    text = without_comments(text)
    if ";" in text or ("\t" in text and "," in text):
        text = _DECIMAL_COMMA.sub(".", text)
    text = text.translate(_TO_SPACES)
    if not (first := _first_row(text, 0)):
        return None
    if stated or vartype is not None or len(first[0].split()) != 2:
        return _coo(_Rows(text, first, (3,)), stated and stated[1], vartype)
    return _gset(text, first)


def _first_row(text: str, start: int) -> re.Match | None:
    """The first line that is mostly numbers. Titles and the names of columns are not."""
    for line in _FILLED_LINE.finditer(text, start):
        words = line[0].split(maxsplit=20)
        if 2 * sum(bool(_NUMBER.fullmatch(word)) for word in words) > max(len(words), 2):
            return line
    return None


class _Rows:
    """`nodes` (rows, 2) and `weights` of every line from `first` on."""

    def __init__(self, text: str, first: re.Match | None, widths: tuple[int, ...]) -> None:
        self.text, self.start = text, first.start() if first else len(text)
        width = len(first[0].split()) if first else 3
        try:
            body = io.BytesIO(text[self.start :].encode())
            table = np.loadtxt(body, ndmin=2) if first else np.zeros((0, 3))
        except ValueError:
            table = None
        if table is None or width not in widths:
            rows = (line[0].split() for line in _FILLED_LINE.finditer(text, self.start))
            width = width if width in widths else 3
            faulty = (len(row) != width or not all(map(_NUMBER.fullmatch, row)) for row in rows)
            raise self.fault(
                next((row for row, is_faulty in enumerate(faulty) if is_faulty), 0),
                "expected two nodes and a weight with a decimal point, such as 1 2 -0.5",
            )
        nodes, self.weights = table[:, :2], table[:, 2] if width == 3 else np.ones(len(table))
        is_node = (nodes == np.floor(nodes)) & (nodes >= 0) & (nodes < 2**53)
        self.refuse(~is_node.all(axis=1), "nodes must be whole numbers, none negative")
        self.refuse(~np.isfinite(self.weights), "weights must be finite")
        self.nodes = nodes.astype(np.int64)

    def refuse(self, faulty: np.ndarray, problem: str) -> None:
        if faulty.any():
            raise self.fault(int(faulty.argmax()), problem)

    def fault(self, row: int, problem: str) -> InvalidInput:
        lines = _FILLED_LINE.finditer(self.text, self.start)
        line = next(line for position, line in enumerate(lines) if position == row)
        number = self.text.count("\n", 0, line.start()) + 1
        return InvalidInput(f"line {number}, {line[0].strip()!r:.50}: {problem}")


def _gset(text: str, header: re.Match) -> Ising:
    """`E = sum w s s`, which is lowest at the maximum cut."""
    n_nodes, n_edges = _Rows(text[: header.end()], header, (2,)).nodes[0].tolist()
    if n_nodes > MAX_GSET_NODES:
        raise TooLarge(f"{n_nodes:,} nodes are past the limit of {MAX_GSET_NODES:,} for Gset files")
    rows = _Rows(text, _first_row(text, header.end()), (2, 3))
    if len(rows.nodes) != n_edges:
        raise InvalidInput(
            f"its first row states {n_nodes} nodes and {n_edges} edges, as in Gset, but "
            f"{len(rows.nodes)} edges follow"
        )
    lowest = int(rows.nodes.min(initial=1))  # Gset counts from 1, and some copies from 0.
    edges = rows.nodes - lowest
    rows.refuse(
        (edges >= n_nodes).any(axis=1), f"nodes run from {lowest} to {lowest + n_nodes - 1}"
    )
    rows.refuse(edges[:, 0] == edges[:, 1], "a Gset edge joins two nodes; use COO for biases")
    return Ising.from_arrays(np.zeros(n_nodes), edges, rows.weights)


def _coo(rows: _Rows, stated: str | None, given: Any) -> Ising | BoltzmannMachine:
    """A row `i i bias` is linear. Nodes are the numbers that occur, in rising order."""
    vartypes = {str(getattr(name, "name", name)).upper() for name in (stated, given) if name}
    if vartypes not in ({"SPIN"}, {"BINARY"}):
        raise InvalidInput(
            "rows of 'i j bias' may be over spins or over bits, and must be said to be one: start "
            "the file with '# vartype=SPIN' or '# vartype=BINARY', or pass vartype="
        )
    labels, nodes = np.unique(rows.nodes, return_inverse=True)
    nodes = nodes.reshape(-1, 2)
    is_bias = nodes[:, 0] == nodes[:, 1]
    linear = np.bincount(nodes[is_bias, 0], rows.weights[is_bias], len(labels))
    quadratic = rows.weights[~is_bias]
    return machine_of(vartypes.pop(), labels.tolist(), linear, nodes[~is_bias], quadratic, 0.0)
