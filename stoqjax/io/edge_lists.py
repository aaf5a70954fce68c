"""Lists of weighted edges in text: Gset's MaxCut instances, and dimod's COO form."""

import io
import re

import numpy as np
from jaxtyping import Float, Int

from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.io.bqm_files import machine_of
from stoqjax.io.text import without_comments
from stoqjax.machines import BoltzmannMachine, Ising

# A header can claim any number of nodes, and each takes memory.
MAX_STATED_NODES = 2**24

NUMBER = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf)", re.IGNORECASE)
_FILLED_LINE = re.compile(r"\S.*")
_VARTYPE = re.compile(r"vartype[ \t]*[:=][ \t]*(\w+)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r",(?=[0-9])(?![0-9]{3}\b)|,(?<=\b0,)(?=[0-9])")
_TO_SPACES = str.maketrans(',;|"\N{NO-BREAK SPACE}', "     ")


def parse_edge_list(text: str, vartype: object = None) -> Ising | BoltzmannMachine | None:
    """None if there are no rows of numbers. A first row of two numbers means Gset."""
    vartypes, offset = stated_vartypes(text, vartype), stated_number(text, "offset", 0.0)
    text = spaced(text)
    if not (first := _first_row(text, 0)):
        return None
    if len(first[0].split()) == 2 and vartypes <= {"SPIN"}:
        return _gset(text, first, offset)
    rows = EdgeRows(text, first, (3,))
    if vartypes not in ({"SPIN"}, {"BINARY"}):
        raise InvalidInput(
            "rows of 'i j bias' may be over spins or over bits, and must be said to be one: start "
            "the file with '# vartype=SPIN' or '# vartype=BINARY', or pass vartype="
        )
    return quadratic_model(rows.nodes, rows.weights, vartypes.pop(), offset)


def spaced(text: str) -> str:
    """Without comments, and with spaces between the cells. Lines stay in place."""
    text = without_comments(text)
    if ";" in text or ("\t" in text and "," in text):
        text = _DECIMAL_COMMA.sub(".", text)
    return text.translate(_TO_SPACES)


def stated_vartypes(text: str, given: object) -> set[str]:
    stated = _VARTYPE.search(text)
    names = (stated and stated[1], given)
    return {str(getattr(name, "name", name)).upper() for name in names if name}


def stated_number(text: str, name: str, default: float) -> float:
    """From a comment such as `# offset=1.5` or `c offset : 1.5`."""
    if not (
        found := re.search(rf'(?im)^[ \t"]*(?:[#%c]|//).*?\b{name}[ \t]*[:=][ \t]*([^\s;"]*)', text)
    ):
        return default
    if not NUMBER.fullmatch(number := found[1].rstrip(",")):
        raise InvalidInput(f"its {name}, {number!r:.30}, must be a number with a decimal point")
    return float(number)


def check_stated_nodes(count: int) -> None:
    if count > MAX_STATED_NODES:
        raise TooLarge(f"it states {count:,} nodes, past the limit of {MAX_STATED_NODES:,}")


def filled_line(text: str, start: int) -> re.Match | None:
    return _FILLED_LINE.search(text, start)


def _first_row(text: str, start: int) -> re.Match | None:
    """The first line that is mostly numbers. Titles and the names of columns are not."""
    for line in _FILLED_LINE.finditer(text, start):
        words = line[0].split(maxsplit=20)
        if 2 * sum(bool(NUMBER.fullmatch(word)) for word in words) > max(len(words), 2):
            return line
    return None


class EdgeRows:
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
            faulty = (len(row) != width or not all(map(NUMBER.fullmatch, row)) for row in rows)
            raise self.fault(
                next((row for row, is_faulty in enumerate(faulty) if is_faulty), 0),
                "expected two nodes and a weight with a decimal point, such as 1 2 -0.5",
            )
        nodes, self.weights = table[:, :2], table[:, 2] if width == 3 else np.ones(len(table))
        is_node = (nodes == np.floor(nodes)) & (nodes >= 0) & (nodes < 2**53)
        self.refuse(~is_node.all(axis=1), "nodes must be whole numbers, none negative")
        self.refuse(~np.isfinite(self.weights), "weights must be finite")
        self.nodes = nodes.astype(np.int64)

    def edges(self, n_nodes: int) -> Int[np.ndarray, "edges 2"]:
        """Of a graph whose nodes count from 1, or from 0 if that occurs."""
        lowest = int(self.nodes.min(initial=1))
        edges, highest = self.nodes - lowest, lowest + n_nodes - 1
        self.refuse((edges >= n_nodes).any(axis=1), f"nodes run from {lowest} to {highest}")
        self.refuse(edges[:, 0] == edges[:, 1], "an edge joins two nodes; use COO for biases")
        return edges

    def refuse(self, faulty: np.ndarray | np.bool_, problem: str) -> None:
        if faulty.any():
            raise self.fault(int(faulty.argmax()), problem)

    def fault(self, row: int, problem: str) -> InvalidInput:
        lines = _FILLED_LINE.finditer(self.text, self.start)
        line = next(line for position, line in enumerate(lines) if position == row)
        number = self.text.count("\n", 0, line.start()) + 1
        return InvalidInput(f"line {number}, {line[0].strip()!r:.50}: {problem}")


def _gset(text: str, header: re.Match, offset: float) -> Ising:
    """`E = sum w s s`, which is lowest at the maximum cut."""
    n_nodes, n_edges = EdgeRows(text[: header.end()], header, (2,)).nodes[0].tolist()
    check_stated_nodes(n_nodes)
    rows = EdgeRows(text, _first_row(text, header.end()), (2, 3))
    if len(rows.nodes) != n_edges:
        raise InvalidInput(
            f"its first row states {n_nodes} nodes and {n_edges} edges, as in Gset, but "
            f"{len(rows.nodes)} edges follow"
        )
    return Ising.from_arrays(np.zeros(n_nodes), rows.edges(n_nodes), rows.weights, offset)


def quadratic_model(
    pairs: Int[np.ndarray, "rows 2"],
    biases: Float[np.ndarray, " rows"],
    vartype: str,
    offset: float,
) -> Ising | BoltzmannMachine:
    """A pair `i i` is linear. Nodes are the numbers that occur, in rising order."""
    labels, nodes = np.unique(pairs, return_inverse=True)
    nodes = nodes.reshape(-1, 2)
    is_bias = nodes[:, 0] == nodes[:, 1]
    linear = np.bincount(nodes[is_bias, 0], biases[is_bias], len(labels))
    return machine_of(vartype, labels.tolist(), linear, nodes[~is_bias], biases[~is_bias], offset)
