"""What a user attaches to a model, or writes in an observable, is used or refused."""

import jax
import jax.numpy as jnp
import networkx as nx
import numpy as np
import pytest

import stoqjax as sx
from stoqjax.quantum.observables import Observables
from tests.oracles import FreeFermions, dense_paulis

WEIGHTS = [1, 0.2, 3, -1, 0.5]


def path(name="weight", **on_nodes):
    graph = nx.Graph((site, site + 1, {name: value}) for site, value in enumerate(WEIGHTS))
    for attribute, values in on_nodes.items():
        nx.set_node_attributes(graph, dict(enumerate(values)), attribute)
    return graph


def assert_same(first, second):
    np.testing.assert_allclose(first.to_sparse().toarray(), second.to_sparse().toarray())


def test_weights_set_the_couplings_unless_coupling_says_otherwise():
    energy = sx.measure(jax.random.key(0), sx.tfim(path(), 1.0))["energy"].value
    assert energy == pytest.approx(FreeFermions(np.ones(6), np.array(WEIGHTS)).energy, abs=1e-9)
    assert energy == pytest.approx(-8.2589, abs=1e-4)
    plain = sx.tfim(nx.path_graph(6), 1.0)
    assert_same(sx.tfim(path(), 1.0, 1.0), plain)
    assert_same(sx.tfim(path(), 1.0, ignore=["weight"]), plain)


@pytest.mark.parametrize("seed", range(6))
def test_weights_follow_their_edges_in_any_graph(seed):
    rng = np.random.default_rng(seed)
    graph = (nx.Graph, nx.MultiGraph, nx.DiGraph)[seed % 3]()
    graph.add_nodes_from(names := rng.permutation(list("abcde")).tolist())
    for _ in range(8):
        weight = {"weight": rng.normal()} if rng.random() < 0.8 else {}
        graph.add_edge(*rng.choice(names, 2, replace=False).tolist(), **weight, label="bond")
    edges = graph.edges(data="weight", default=1)
    bonds = [((names.index(a), names.index(b)), weight) for a, b, weight in edges]
    fields = {name: rng.normal() for name in "abcde"}
    ising = [("ZZ", sites, -weight) for sites, weight in bonds]
    ising += [("X", (names.index(name),), -value) for name, value in fields.items()]
    axes = {"XX": 1, "YY": 1, "ZZ": 0.3}
    magnet = [(axis, sites, w * share) for sites, w in bonds for axis, share in axes.items()]
    for model, strings in (sx.tfim(graph, fields), ising), (sx.xxz(graph, anisotropy=0.3), magnet):
        np.testing.assert_allclose(
            model.to_sparse().toarray(), dense_paulis(strings, 5), atol=1e-12
        )


def test_attributes_are_read_by_name_or_seen_to_be_used():
    fields = np.arange(1.0, 7)
    graph, expected = path("J", h=fields, pos=fields), sx.tfim(nx.path_graph(6), fields, WEIGHTS)
    assert_same(sx.tfim(graph, "h", "J"), expected)
    assert_same(sx.tfim(graph, nx.get_node_attributes(graph, "h"), WEIGHTS), expected)
    assert_same(sx.tfim(graph, 1.0, "J", ignore=["h"]), sx.tfim(path(), 1.0))


def test_a_series_is_matched_by_its_index():
    series = pytest.importorskip("pandas").Series
    graph = nx.path_graph([2, 0, 1])
    for fields in series([5.0, 6, 7]), series([6.0, 7, 5], [1, 2, 0]):
        assert_same(sx.tfim(graph, fields), sx.tfim(graph, [7, 5, 6]))
    with pytest.raises(sx.InvalidInput, match="index of h"):
        sx.Ising.from_arrays(series([1.0, 2], ["b", "a"]), [(0, 1)], 1.0, labels="ab")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sx.tfim(path("J"), 1.0), "attribute 'J'"),
        (lambda: sx.tfim(path(bias=np.arange(6)), 1.0), "attribute 'bias'"),
        (lambda: sx.xxz(path(h=np.ones(6))), "attribute 'h'"),
        (lambda: sx.xxz(path("Delta"), 1.0), "attribute 'Delta'"),
        (lambda: sx.tfim(path(), "h"), "site 0 has no 'h'"),
        (lambda: sx.tfim(nx.path_graph(2), {0: 1, 1: 1, 2: 1}), "2, which is no site"),
        (lambda: sx.xxz(nx.path_graph(2), {(0, 1): 1, (0, 2): 1}), "which is no edge"),
        (lambda: sx.xxz(nx.path_graph(2), {(0, 1): 1, (1, 0): 2}), "different values"),
    ],
)
def test_what_would_be_left_out_is_refused(build, message):
    with pytest.raises(sx.InvalidInput, match=message):
        build()


def read(function):
    return Observables.read({"f": function}, sx.tfim(sx.lattice(8), 1.0)).shapes["f"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0] * x[8],
        lambda x: (2 * x - 1)[-9],
        lambda x: x * x[jnp.arange(8) + 1],
        lambda x: jnp.take(x, np.array([8])),
        lambda x: x.reshape(2, 4)[2, 0],
        lambda x: jnp.arange(8.0)[x.sum()],
        lambda x: jax.lax.fori_loop(0, 8, lambda i, total: total + x[i + 1], 0),
        lambda x: jax.vmap(lambda i: x[i] * x[i + 1])(jnp.arange(8)),
        lambda x: jax.vmap(jax.vmap(lambda i: x[i]))(jnp.arange(9).reshape(3, 3)),
        lambda x: jax.vmap(lambda row, i: row[i])(x.reshape(2, 4), jnp.array([0, 4])),
    ],
)
def test_an_index_past_the_end_is_refused(function):
    with pytest.raises(sx.InvalidInput, match="'f' indexes past"):
        sx.measure(jax.random.key(0), sx.tfim(sx.lattice(8), 1.0), {"f": function})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[-8] * x[7] + x[2:20].sum(),
        lambda x: x @ x[(jnp.arange(8) + 1) % 8],
        lambda x: jnp.take(x, 8, mode="clip"),
        lambda x: jnp.take(x, 9, mode="wrap"),
        lambda x: jax.vmap(lambda i: x[i] * x[(i + 1) % 8])(jnp.arange(8)).sum(),
        lambda x: jax.vmap(lambda i: jnp.take(x, i + 1, mode="clip"))(jnp.arange(8)).sum(),
        lambda x: jnp.arange(9.0)[x.sum()],
        lambda x: jnp.median(x) + jnp.roll(x, 3)[0] + jnp.bincount(x, length=2)[x[0]],
        lambda x: jnp.sort(x)[jnp.argmax(x)] + jnp.interp(x.mean(), jnp.arange(2), jnp.ones(2)),
    ],
)
def test_indices_within_bounds_pass(function, users_promotion):
    assert read(function) == ()


@pytest.mark.parametrize("seed", range(8))
def test_jax_refuses_the_indices_that_numpy_does(seed):
    index = np.random.default_rng(seed).integers(-11, 11, 3 if seed % 2 else ())
    try:
        shape = np.zeros(8)[index].shape
    except IndexError:
        with pytest.raises(sx.InvalidInput, match="indexes past"):
            read(lambda x: x[index])
    else:
        assert read(lambda x: x[index]) == shape
