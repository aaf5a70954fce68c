"""What a notebook shows of each type is its `repr`, which must stay short."""

import jax
import networkx as nx
import numpy as np
import pytest

import stoqjax as sx

EDGES = list(nx.path_graph(300).edges)
ISING = sx.Ising.from_arrays(np.ones(300), EDGES, 1.0, n_visible=200, labels=range(300))
HAMILTONIAN = sx.tfim(nx.path_graph(300), 1.0)
MANY = sx.Estimate(np.full((20, 20), 0.5), np.full((20, 20), 0.01))


@pytest.mark.parametrize(
    ("shown", "text"),
    [
        (ISING, "Ising(n_visible=200, n_hidden=100, edges=299)"),
        (sx.BoltzmannMachine.from_arrays(np.ones(300), EDGES, 1.0), "edges=299"),
        (sx.to_hbm(ISING), "factors=599"),
        (HAMILTONIAN, "Hamiltonian(n_sites=300, terms=599, locality=2)"),
        (sx.trotter(HAMILTONIAN, 0.1, 2), "n_sites=300"),
        (sx.Estimate(-1.23456, 0.0123), "Estimate(-1.235 +- 0.012)"),
        (sx.Estimate(np.array([1.0, 2]), np.array([0.5, 0.25])), "[1.00 +- 0.50, 2.00 +- 0.25]"),
        (MANY, "0.500 +- 0.010, ...] of shape (20, 20)"),
        (sx.Measurement({"zz": MANY}, "exact", {}, 0), "zz: [0.500 +- 0.010"),
        (jax.tree.map(lambda _: None, MANY), "None"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_summary_and_no_dump(shown, text):
    assert text in repr(shown)
    assert len(repr(shown)) < 160


def test_an_estimate_can_be_shown_while_it_is_traced():
    texts = []
    jax.eval_shape(lambda estimate: texts.append(repr(estimate)), MANY)
    assert "[20,20]" in texts[0]
