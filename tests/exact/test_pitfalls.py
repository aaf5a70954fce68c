"""Overflow, forbidden states, degenerate graphs, limits and bad arguments."""

import jax
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import stoqjax as sx
from stoqjax import exact
from tests.exact.oracles import Enumeration, random_ising

pytestmark = pytest.mark.usefixtures("on_the_card")

KEY = jax.random.key(0)
EQUAL, UNEQUAL = [0, np.inf, np.inf, 0], [np.inf, 0, 0, np.inf]
both_ways = pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])


def chain(n, coupling=1.0):
    return sx.Ising.from_arrays(np.zeros(n), nx.path_graph(n).edges, -coupling)


@both_ways
def test_long_chain(transform):
    log_z = transform(exact.log_z)
    assert_allclose(log_z(chain(1000)), 1126.49, atol=0.005)
    assert_allclose(log_z(chain(1000, 3000.0)), np.log(2) + 999 * 3000, rtol=1e-6)


def test_the_program_does_not_grow_with_the_machine():
    short, long = (jax.jit(exact.marginals).lower(chain(n)).as_text() for n in (500, 5000))
    assert long.count("\n") <= 1.1 * short.count("\n")


@both_ways
def test_a_state_that_underflows_and_then_wins(transform):
    factors = [((node, node + 1), EQUAL) for node in range(59)]
    factors += [((node,), [0, 200.0]) for node in range(30)]
    factors += [((node,), [200.0 + (node == 59), 0]) for node in range(30, 60)]
    machine = sx.HBM.from_factors(60, 0, factors)
    log_z, gradient = transform(jax.value_and_grad(exact.log_z))(machine)
    assert_allclose(log_z, -6000 + np.log(1 + np.exp(-1)), rtol=1e-7)
    # Under jit each energy is a float32, and its rounding is the error of a probability.
    assert_allclose(
        gradient.tables[0][:, 1], -1 / (1 + np.exp(-1)), atol=np.spacing(np.float32(400))
    )


@pytest.mark.usefixtures("accelerator")
@pytest.mark.parametrize("energy", [0.5, 3.0, 7.0])
def test_small_energies_that_add_up_to_an_underflow(energy):
    """One aligned state falls behind by 30 times the energy, and catches up. Only that matters."""
    factors = [((node, node + 1), EQUAL) for node in range(59)]
    factors += [((node,), np.roll([0, energy], node >= 30)) for node in range(60)]
    machine = sx.HBM.from_factors(60, 0, factors)
    assert_allclose(exact.log_z(machine), np.log(2) - 30 * energy, rtol=1e-6)


@pytest.mark.usefixtures("accelerator")
def test_a_card_keeps_to_float32_while_that_is_accurate(monkeypatch):
    types, compiled = [], exact.engine._compiled

    def recorded(*arguments):
        outcome = compiled(*arguments)
        types.append(outcome.log_z.dtype.name)
        return outcome

    monkeypatch.setattr(exact.engine, "_compiled", recorded)
    for scale in (1.0, 100.0):
        machine = random_ising(nx.petersen_graph(), scale=scale)
        assert_allclose(exact.log_z(machine), Enumeration(machine.to_hbm()).log_z, rtol=1e-6)
    assert types[0] == "float32"
    assert set(types[1:]) == {"float64"}


def test_traced_marginals_add_up_beside_large_energies():
    marginals = jax.jit(exact.factor_marginals)
    for seed in range(4):
        machine = random_ising(nx.grid_2d_graph(4, 30), seed, scale=3000.0)
        # Whole numbers are exact in float32, and these make many states nearly as good as the best.
        machine = jax.tree.map(lambda x: 3000 * np.sign(x) + np.round(x / 3000), machine)
        for tables in marginals(machine):
            assert_allclose(tables.sum(axis=1), 1, atol=1e-5)


def test_many_rows_are_not_all_expanded_at_once():
    rows = jax.ShapeDtypeStruct((10_000, 1000), np.int8)
    gradient = jax.jit(jax.grad(lambda machine, rows: exact.log_weight(machine, rows).sum()))
    memory = gradient.lower(chain(1000), rows).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 10 * rows.size


@both_ways
def test_hard_equality(transform):
    machine = sx.HBM.from_factors(2, 0, [((0, 1), EQUAL), ((0,), [0.0, 1.0])])
    log_z, gradient = transform(jax.value_and_grad(exact.log_z))(machine)
    p = 1 / (1 + np.e)
    assert_allclose(log_z, np.log(1 + np.exp(-1)), rtol=1e-6)
    assert_allclose(gradient.tables[1], [[p - 1, 0, 0, -p]], rtol=1e-6)


def test_contradiction():
    machine = sx.HBM.from_factors(2, 0, [((0, 1), EQUAL), ((1, 0), UNEQUAL)])
    queries = [exact.log_z, exact.marginals, exact.probabilities, exact.most_likely]
    queries += [jax.grad(exact.log_z), lambda m: exact.sample(KEY, m, 1)]
    for query in [*queries, lambda m: exact.log_prob(m, [0, 0])]:
        with pytest.raises(sx.InvalidInput, match="every state is forbidden"):
            query(machine)
    with pytest.raises(sx.InvalidInput, match="clamped"):
        exact.log_z(sx.HBM.from_factors(2, 0, [((0, 1), EQUAL)]), clamp={0: 0, 1: 1})
    log_z, samples = jax.jit(lambda m: (exact.log_z(m), exact.sample(KEY, m, 1)))(machine)
    assert log_z == -np.inf
    assert np.all(samples == -1)


PAIR = [0.3, -1.0, 0.5, 2.0]
DEGENERATE = {
    "no nodes": (sx.HBM.from_factors(0, 0, [], offset=2.0), {}),
    "no factors": (sx.HBM.from_factors(3, 6, []), {}),
    "isolated node": (sx.HBM.from_factors(2, 1, [((0, 2), PAIR)]), {}),
    "two components": (sx.HBM.from_factors(2, 2, [((0, 2), PAIR), ((3, 1), PAIR)]), {}),
    "all clamped": (sx.HBM.from_factors(1, 1, [((0, 1), PAIR)]), {0: 1, 1: 0}),
    "no hidden nodes": (sx.HBM.from_factors(2, 0, [((0, 1), PAIR)]), {}),
    "no visible nodes": (sx.HBM.from_factors(0, 2, [((0, 1), PAIR)]), {}),
}


@pytest.mark.parametrize(
    ("name", "transform"),
    [(name, lambda f: f) for name in DEGENERATE]
    + [("no factors", jax.jit), ("all clamped", jax.jit)],
)
def test_degenerate_graphs(name, transform):
    machine, clamp = DEGENERATE[name]
    truth = Enumeration(machine, clamp)

    def ask(machine):
        queries = exact.log_z, exact.marginals, exact.probabilities, exact.most_likely
        samples = exact.sample(KEY, machine, 7, clamp=clamp)
        return *(query(machine, clamp=clamp) for query in queries), samples

    log_z, marginals, probabilities, best, samples = transform(ask)(machine)
    assert_allclose(log_z, truth.log_z, rtol=1e-6)
    assert_allclose(marginals, truth.marginals, rtol=1e-6)
    assert_allclose(probabilities, truth.probabilities, rtol=1e-6)
    assert_allclose(machine.energy(best), truth.energies.min(), rtol=1e-6)
    assert samples.shape == (7, machine.n_visible)
    log_prob = exact.log_prob(machine, truth.visible_states, clamp=clamp)
    assert_allclose(np.exp(log_prob), truth.probabilities, rtol=1e-6)


def test_star():
    star = sx.Ising.from_arrays(np.zeros(10_001), nx.star_graph(10_000).edges, -1.0)
    assert_allclose(exact.log_z(star), np.log(2) + 10_000 * np.log(2 * np.cosh(1)), rtol=1e-6)


def test_rare_states_are_not_drawn():
    machine = sx.BoltzmannMachine.from_arrays([30.0, -30.0] * 4, [], [])
    assert np.all(np.asarray(exact.sample(KEY, machine, 200_000)) == [1, 0] * 4)


def test_empty_batches():
    assert exact.sample(KEY, chain(3), 0).shape == (0, 3)
    assert exact.log_prob(chain(3), np.zeros((0, 3))).shape == (0,)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: exact.log_z(chain(3), clamp={3: 1}), "outside 0..2"),
        (lambda: exact.log_z(chain(3), clamp={0: -1}), "0 or 1"),
        (lambda: exact.log_z(chain(3), clamp=[0]), "map nodes to bits"),
        (lambda: exact.log_z(chain(3), clamp={(0, 1): 1}), "not labels"),
        (lambda: exact.log_z(chain(3), clamp={0: [0, 1], 1: 1}), "bits of clamp"),
        (lambda: exact.log_z(jax.tree.map(lambda x: np.stack([x, x]), chain(3))), "jax.vmap"),
        (lambda: exact.log_z(chain(3).replace(h=np.zeros(4))), "do not fit the graph"),
        (lambda: exact.log_z(chain(3).replace(J=1.0)), "do not fit the graph"),
        (lambda: exact.log_z(chain(3), max_memory=-1), "max_memory"),
        (lambda: exact.log_z(chain(3).replace(J=np.full(2, np.nan))), "NaN"),
        (lambda: exact.log_z(np.ones(3)), "expected a machine"),
        (lambda: exact.log_prob(chain(3), [0, 1]), "shape"),
        (lambda: exact.log_prob(chain(3), [1, 1, -1]), "bits"),
        (lambda: exact.sample(KEY, chain(3), 2.5), "whole number"),
        (lambda: exact.fidelity(chain(2), [0.5, 0.5]), "4 and 2 states"),
        (lambda: exact.fidelity(chain(1), [0.6, 0.8]), "square amplitudes"),
    ],
)
def test_faults_are_named(ask, message):
    with pytest.raises(sx.InvalidInput, match=message):
        ask()


@pytest.mark.parametrize(
    "ask",
    [
        lambda: exact.log_z(random_ising(nx.grid_2d_graph(60, 60))),
        lambda: exact.marginals(sx.RBM.init(KEY, 784, 500)),
        lambda: exact.probabilities(chain(33)),
        lambda: exact.log_z(chain(100), max_work=1000),
    ],
)
def test_refusals_name_the_cost_and_the_alternative(ask):
    with pytest.raises(sx.TooLarge, match=r"width \d+, work .* GB .*stoqjax\.sample") as error:
        ask()
    assert "stoqjax.estimate_log_z" in str(error.value)


@both_ways
def test_divergence_from_a_state_too_rare_for_a_float(transform):
    rare = sx.BoltzmannMachine.from_arrays([-3000.0, 0.0], [], [])
    assert_allclose(exact.kl_divergence([0, 0, 0.5, 0.5], rare), 3000, rtol=1e-6)
    divergence = jax.value_and_grad(lambda machine: exact.kl_divergence([0, 0, 0.2, 0.8], machine))
    value, gradient = transform(divergence)(rare)
    assert_allclose(value, 3000 + 0.2 * np.log(0.4) + 0.8 * np.log(1.6), rtol=1e-6)
    assert_allclose(gradient.biases, [-1, -0.3], rtol=1e-6)


def test_too_many_rows_are_refused():
    with pytest.raises(sx.TooLarge, match="fewer"):
        exact.log_weight(chain(100), np.eye(100), max_work=1e5)
    with pytest.raises(sx.TooLarge, match="fewer"):
        exact.sample(KEY, chain(100), 10**12)


def test_large_concrete_weights_that_cancel_are_not_rounded_to_float32():
    factors = [((0, 1), [1e6, 1e6 + 0.03, 1e6 + 0.03, 1e6 + 0.7]), ((0,), [-1e6, -1e6])]
    machine, weights = sx.HBM.from_factors(2, 0, factors), np.exp([0, -0.03, -0.03, -0.7])
    chances = weights / weights.sum()
    np.testing.assert_allclose(sx.exact.probabilities(machine), chances, rtol=1e-5)
    np.testing.assert_allclose(sx.exact.marginals(machine), chances[2:].sum(), rtol=1e-5)
    np.testing.assert_allclose(sx.exact.log_z(machine), np.log(weights.sum()), rtol=1e-5)
