import networkx as nx
import numpy as np
import pytest

from benchmarks.spin_models import spin_model
from stoqjax import graphs


@pytest.mark.parametrize("seed", range(40))
def test_colourings_are_proper_and_use_two_colours_where_they_can(seed, monkeypatch):
    monkeypatch.setattr(graphs, "_CHUNK", 16)
    rng = np.random.default_rng(seed)
    edges = rng.integers(120, size=(rng.integers(1, 400), 2))
    if seed % 2:
        edges = rng.permutation(240)[2 * edges + np.array([0, 1])]
    colours = graphs.colour(240, edges, balanced=seed % 4 == 0, thorough=seed % 3 == 0)
    edges = edges[edges[:, 0] != edges[:, 1]]
    assert np.all(colours[edges[:, 0]] != colours[edges[:, 1]])
    assert (colours.max() < 2) == nx.is_bipartite(nx.Graph(edges.tolist()))


def test_a_thorough_colouring_of_pegasus_has_four_colours_in_any_order_of_nodes():
    edges = spin_model("pegasus", [6]).factors
    shuffled = np.random.default_rng(0).permutation(edges.max() + 1)[edges]
    for pairs in edges, shuffled:
        colours = graphs.colour(edges.max() + 1, pairs, balanced=True, thorough=True)
        assert colours.max() == 3
        assert np.all(np.not_equal(*colours[pairs].T))


def test_ranks_count_earlier_occurrences_across_calls():
    labels, seen = np.random.default_rng(0).integers(7, size=50), np.zeros(7, np.int32)
    ranks = np.concatenate([graphs.next_ranks(part, seen) for part in np.split(labels, [0, 20])])
    assert ranks.tolist() == [labels[:i].tolist().count(label) for i, label in enumerate(labels)]
