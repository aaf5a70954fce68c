"""Files with a line such as `p edge 5 4`: DIMACS graphs and formulas, and qbsolv's QUBO."""

import re

import numpy as np

from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.io.edge_lists import (
    EdgeRows,
    check_stated_nodes,
    filled_line,
    quadratic_model,
    spaced,
    stated_number,
)
from stoqjax.machines import HBM, BoltzmannMachine, Ising
from stoqjax.machines.topology import MAX_ARITY, positions_by_key

MAX_TABLE_ENTRIES = 2**26

_FLAGS = re.IGNORECASE | re.MULTILINE
PROBLEM_LINE = re.compile(
    r'^[ \t"]*p[ \t,;|"\xa0]+(edges?|col|w?cnf|qubo|sp|max|min|asn|sat|tw)[ \t,;|"\xa0].*[0-9].*',
    _FLAGS,
)
# SATLIB's files end in a line "%" and a line "0".
_COMMENT = re.compile(r'^[ \t"]*c.*|^%\s*^0\s*\Z', _FLAGS)
_EDGE_MARK = re.compile(r"^[ \t]*e\b", _FLAGS)
_UNUSED = re.compile(
    r"^[ \t]*(?:(?P<node_weights>[nv][ \t]+[0-9])|(?P<XOR_clauses>x[ \t]*-?[0-9])"
    r"|(?P<weights_of_literals>(c[ \t]+p[ \t]+weight|w)[ \t]+-?[0-9])"
    r"|(?P<projections>c[ \t]+(p[ \t]+show|ind)[ \t]+[0-9]))",
    _FLAGS,
)


def parse_dimacs(text: str) -> HBM | Ising | BoltzmannMachine:
    if unused := _UNUSED.search(text):
        line = text.count("\n", 0, unused.start()) + 1
        feature = str(unused.lastgroup).replace("_", " ")
        raise InvalidInput(f"line {line}: {feature} have no meaning here; remove such lines")
    bare = spaced(_COMMENT.sub("", text))
    if not (problem := PROBLEM_LINE.search(bare)):
        raise InvalidInput("it lacks the problem line of DIMACS, such as 'p cnf 3 2'")
    kind, *words = problem[0].lower().split()[1:]

    def sizes(words: list[str], usage: str) -> list[int]:
        if len(words) != len(usage.split()) or not all(
            w.isdecimal() and len(w) < 30 for w in words
        ):
            raise InvalidInput(f"its line {problem[0].strip()!r:.50} must end in: {usage}")
        check_stated_nodes(int(words[0]))
        return list(map(int, words))

    if kind == "qubo":
        n_nodes, n_linear, n_pairs = sizes(words[1:], "maxNodes nNodes nCouplers")
        rows = EdgeRows(bare, filled_line(bare, problem.end()), (3,))
        _check_count(n_linear + n_pairs, len(rows.nodes), "entries")
        rows.refuse((rows.nodes >= n_nodes).any(axis=1), f"nodes run from 0 to {n_nodes - 1}")
        scale, offset = stated_number(text, "scale", 1.0), stated_number(text, "offset", 0.0)
        return quadratic_model(rows.nodes, scale * rows.weights, "BINARY", scale * offset)
    if kind in ("edge", "edges", "col"):
        n_nodes, n_edges = sizes(words, "nodes edges")
        bare = bare[: problem.end()] + _EDGE_MARK.sub("", bare[problem.end() :])
        return _graph(EdgeRows(bare, filled_line(bare, problem.end()), (2, 3)), n_nodes, n_edges)
    if kind in ("cnf", "wcnf"):
        has_top = kind == "wcnf" and len(words) == 3
        n_nodes, n_clauses, *top = sizes(words, "variables clauses" + " top" * has_top)
        clauses = _clauses(bare, problem.end(), n_nodes, is_weighted=kind == "wcnf")
        _check_count(n_clauses, len(clauses), "clauses")
        return _formula(clauses, n_nodes, top[0] if top else np.inf)
    raise InvalidInput(f"of DIMACS' problems, edge, col, cnf, wcnf and qubo are read, not {kind}")


def _check_count(stated: int, found: int, noun: str) -> None:
    if stated != found:
        raise InvalidInput(f"its problem line states {stated:,} {noun}, but {found:,} follow")


def _graph(rows: EdgeRows, n_nodes: int, n_edges: int) -> Ising:
    """As Gset. Many files list an edge in both directions, and count it once or twice."""
    edges = np.sort(rows.edges(n_nodes), axis=1)
    keys = edges[:, 0] * n_nodes + edges[:, 1]
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    rows.refuse(rows.weights != rows.weights[first][which], "this edge had another weight before")
    if n_edges != len(first):
        _check_count(n_edges, len(edges), "edges")
    first.sort()
    return Ising.from_arrays(np.zeros(n_nodes), edges[first], rows.weights[first])


def _clauses(
    text: str, start: int, n_nodes: int, is_weighted: bool
) -> list[tuple[float, set[int]]]:
    """The weight and the literals of each. A clause ends in 0, and may span lines."""
    clauses: list[tuple[float, set[int]]] = []
    usage = "a weight and " * is_weighted + f"literals from -{n_nodes} to {n_nodes}"
    is_open, entries = False, 0
    for number, line in enumerate(text[start:].split("\n"), text.count("\n", 0, start) + 1):
        for word in line.split():
            try:
                if not is_open:
                    clauses.append((float(word) if is_weighted else np.inf, set()))
                    is_open = True
                    if is_weighted and not 0 <= float(word) < np.inf:
                        raise ValueError
                    if is_weighted:
                        continue
                if abs(literal := int(word)) > n_nodes:
                    raise ValueError
            except ValueError:
                raise InvalidInput(
                    f"line {number} has {word!r:.30}; a clause lists {usage}, and ends in 0"
                ) from None
            if is_open := literal != 0:
                clauses[-1][1].add(literal)
                if len(clauses[-1][1]) > MAX_ARITY:
                    raise TooLarge(
                        f"line {number}: a clause is past the limit of {MAX_ARITY} literals"
                    )
            elif (entries := entries + 2 ** len(clauses[-1][1])) > MAX_TABLE_ENTRIES:
                raise TooLarge(
                    f"the clauses' tables are past the limit of {MAX_TABLE_ENTRIES:,} entries"
                )
    if is_open:
        raise InvalidInput("its last clause does not end in 0")
    return clauses


def _formula(clauses: list[tuple[float, set[int]]], n_nodes: int, top: float) -> HBM:
    """The energy is the weight of the broken clauses, and infinite from the weight `top` on."""
    clauses = [
        (w, literals) for w, literals in clauses if not any(-x in literals for x in literals)
    ]
    lengths = [len(literals) for _, literals in clauses]
    groups = []
    for length, members in positions_by_key(lengths).items():
        literals = np.array([sorted(clauses[i][1], key=abs) for i in members], np.int64)
        weights = np.array([clauses[i][0] for i in members])
        broken = (literals < 0) @ (1 << np.arange(length)[::-1])
        tables = np.zeros((len(members), 1 << length))
        tables[np.arange(len(members)), broken] = np.where(weights < top, weights, np.inf)
        groups.append((np.abs(literals) - 1, tables))
    machine = HBM.from_groups(n_nodes, 0, groups)
    if not np.isfinite(machine.offset):
        raise InvalidInput("it has an empty clause, which no state satisfies")
    return machine
