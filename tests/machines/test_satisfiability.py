import itertools

import numpy as np
import pytest

import stoqjax as sx
from stoqjax.machines import satisfiability
from stoqjax.machines.satisfiability import check_satisfiable
from tests.oracles import log_weights


def is_satisfiable(machine):
    try:
        check_satisfiable(machine)
    except sx.InvalidInput:
        return False
    return True


def pigeons(n_pigeons, n_holes):
    nodes = np.arange(n_pigeons * n_holes).reshape(n_pigeons, n_holes)
    factors = [(row, np.where(np.arange(1 << n_holes), 0, np.inf)) for row in nodes]
    pairs = (pair for hole in nodes.T for pair in itertools.combinations(hole, 2))
    return sx.HBM.from_factors(nodes.size, 0, factors + [(p, [0, 0, 0, np.inf]) for p in pairs])


def test_the_verdict_matches_enumeration():
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(150):
        factors = []
        for arity in rng.choice([1, 2, 3, 4], 30, p=[0.02, 0.08, 0.5, 0.4]):
            table = np.where(rng.random(1 << arity) < 0.2, np.inf, 0)
            table[rng.integers(1 << arity)] = 0
            factors.append((rng.choice(10, arity, replace=False), table))
        machine = sx.HBM.from_factors(10, 0, factors)
        verdicts.append(np.isfinite(log_weights(machine)).any())
        assert is_satisfiable(machine) == verdicts[-1]
    assert 30 < sum(verdicts) < 120


def test_problems_that_need_learning():
    assert is_satisfiable(pigeons(7, 7))
    assert not is_satisfiable(pigeons(7, 6))
    rng, factors = np.random.default_rng(0), []
    planted = rng.integers(0, 2, 120)
    for _ in range(520):
        nodes, table = rng.choice(120, 3, replace=False), np.zeros(8)
        table[planted[nodes] @ [4, 2, 1] ^ rng.integers(1, 8)] = np.inf
        factors.append((nodes, table))
    assert is_satisfiable(sx.HBM.from_factors(120, 0, factors))


def test_what_the_search_cannot_decide_is_refused(monkeypatch):
    monkeypatch.setattr(satisfiability, "_MOST_WORK", 1e4)
    with pytest.raises(sx.TooLarge, match="soften"):
        check_satisfiable(pigeons(10, 9))
