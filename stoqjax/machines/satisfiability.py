"""Whether any state breaks no constraint, by conflict-driven clause learning.

See Marques-Silva and Sakallah (1999) and Een and Sorensson (2003). The literal `2 * node + bit`
says that a node holds a bit.
"""

import heapq
from collections.abc import Iterator

import numpy as np

from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.machines.constraints import constraints, has_safe_values
from stoqjax.machines.hbm import HBM

# Visits to clauses and literals, beyond a few for each clause: some ten seconds.
_MOST_WORK, _WORK_PER_CLAUSE = 2e7, 20
_FIRST_RESTART, _RESTART_GROWTH, _ACTIVITY_GROWTH = 100, 1.5, 1.05

_Clause = list[int]


def check_satisfiable(hbm: HBM) -> None:
    """Raises unless some state is shown to be allowed. No one factor may forbid all."""
    hard = constraints(hbm)
    if has_safe_values(hbm) or any(not any(m[:, end].any() for _, m in hard) for end in (0, -1)):
        return
    clauses: list[_Clause] = []
    for nodes, forbidden in hard:
        patterns, which = np.unique(np.packbits(forbidden, axis=1), axis=0, return_inverse=True)
        cubes = [list(_cubes(np.unpackbits(row)[: forbidden.shape[1]])) for row in patterns]
        for row, pattern in zip(nodes.tolist(), which.ravel().tolist(), strict=True):
            clauses += [[2 * row[at] + 1 - bit for at, bit in cube] for cube in cubes[pattern]]
    if not _Solver(hbm.n_nodes).solve(clauses):
        raise InvalidInput("every state is forbidden: the constraints contradict each other")


def _cubes(forbidden: np.ndarray, column: int = 0) -> Iterator[list[tuple[int, int]]]:
    """Settings of some of a table's columns, which together cover what it forbids and no more."""
    if forbidden.all():
        yield []
    elif forbidden.any():
        halves = forbidden.reshape(2, -1)
        if np.array_equal(*halves):
            yield from _cubes(halves[0], column + 1)
        else:
            for bit, half in enumerate(halves):
                yield from ([(column, bit), *cube] for cube in _cubes(half, column + 1))


class _Solver:
    """A clause watches its first two literals. One that has implied a literal has it first."""

    def __init__(self, n_nodes: int) -> None:
        self.holds, self.bits = [False] * (2 * n_nodes), [0] * n_nodes
        self.watches: list[list[_Clause]] = [[] for _ in self.holds]
        self.levels, self.reasons = [0] * n_nodes, [_Clause()] * n_nodes
        # What holds, in order; where each decision stands in that; and how much has propagated.
        self.trail: list[int] = []
        self.decisions: list[int] = []
        self.head = self.work = 0
        # Nodes of recent conflicts are decided first.
        self.activity, self.bump = [0.0] * n_nodes, 1.0
        self.queue = [(0.0, node) for node in range(n_nodes)]

    def solve(self, clauses: list[_Clause]) -> bool:
        for clause in clauses:
            if len(clause) > 1:
                self._watch(clause)
            elif self.holds[clause[0] ^ 1]:
                return False
            elif not self.holds[clause[0]]:
                self._assign(clause[0], clause)
        limit, conflicts, patience = _MOST_WORK + _WORK_PER_CLAUSE * len(clauses), 0, _FIRST_RESTART
        while self.work < limit:
            if conflict := self._propagate():
                if not self.decisions:
                    return False
                self._learn(conflict)
                conflicts += 1
            elif len(self.trail) == len(self.bits):
                return True
            elif conflicts > patience:
                conflicts, patience = 0, int(patience * _RESTART_GROWTH)
                self._undo(0)
            else:
                self._decide()
        raise TooLarge(
            "a long search neither found a state that the constraints allow nor showed that they "
            "contradict each other; if you know of one, give forbidden states a penalty of your "
            "own with machines.soften"
        )

    def _watch(self, clause: _Clause) -> None:
        for literal in clause[:2]:
            self.watches[literal].append(clause)

    def _assign(self, literal: int, reason: _Clause) -> None:
        node = literal >> 1
        self.holds[literal], self.bits[node] = True, literal & 1
        self.levels[node], self.reasons[node] = len(self.decisions), reason
        self.trail.append(literal)

    def _decide(self) -> None:
        node = heapq.heappop(self.queue)[1]
        if not self.holds[literal := 2 * node + self.bits[node]]:
            self.decisions.append(len(self.trail))
            self._assign(literal, [])

    def _propagate(self) -> _Clause | None:
        """Assigns all that is implied, or returns a broken clause."""
        holds, watches = self.holds, self.watches
        while self.head < len(self.trail):
            false, self.head = self.trail[self.head] ^ 1, self.head + 1
            watchers, watches[false] = watches[false], []
            self.work += len(watchers) + 1
            for number, clause in enumerate(watchers):
                if clause[0] == false:
                    clause[0], clause[1] = clause[1], false
                if not holds[clause[0]]:
                    for at in range(2, len(clause)):
                        if not holds[clause[at] ^ 1]:
                            clause[1], clause[at] = clause[at], false
                            break
                    else:
                        if holds[clause[0] ^ 1]:
                            watches[false] += watchers[number:]
                            return clause
                        self._assign(clause[0], clause)
                watches[clause[1]].append(clause)
        return None

    def _learn(self, conflict: _Clause) -> None:
        """Resolves back to the first unique implication point, and jumps to where that is new."""
        seen: set[int] = set()
        earlier: _Clause = []
        n_open, at, causes = 0, len(self.trail), conflict
        while True:
            for literal in causes:
                if (node := literal >> 1) not in seen and self.levels[node]:
                    seen.add(node)
                    self.activity[node] += self.bump
                    if self.levels[node] == len(self.decisions):
                        n_open += 1
                    else:
                        earlier.append(literal)
            at = next(place for place in range(at - 1, -1, -1) if self.trail[place] >> 1 in seen)
            if not (n_open := n_open - 1):
                break
            causes = self.reasons[self.trail[at] >> 1]
        earlier.sort(key=lambda literal: -self.levels[literal >> 1])
        learnt = [self.trail[at] ^ 1, *earlier]
        self._undo(self.levels[earlier[0] >> 1] if earlier else 0)
        if earlier:
            self._watch(learnt)
        self._assign(learnt[0], learnt)
        self.work, self.bump = self.work + 5 * len(seen), self.bump * _ACTIVITY_GROWTH
        if self.bump > 1e100:
            self.activity, self.bump = [value / self.bump for value in self.activity], 1.0
            self.queue = sorted((-value, node) for node, value in enumerate(self.activity))

    def _undo(self, level: int) -> None:
        if level < len(self.decisions):
            self.head = self.decisions[level]
            for literal in self.trail[self.head :]:
                self.holds[literal] = False
                heapq.heappush(self.queue, (-self.activity[literal >> 1], literal >> 1))
            self.work += 3 * (len(self.trail) - self.head)
            del self.trail[self.head :], self.decisions[level:]
