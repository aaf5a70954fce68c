from math import comb, log

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import stoqjax as sx
from stoqjax.sampling.fixed_count import sample_with_count, with_count, without_count
from tests.inference.machines import MACHINES, layered
from tests.oracles import all_bits, log_weights

KEY = jax.random.key(0)


@pytest.mark.parametrize(("n_sites", "ones"), [(5, 0), (8, 8), (40, 3), (40, 35)])
def test_a_fixed_count_leaves_the_binomial_number_of_states_and_is_recognised(n_sites, ones):
    machine = with_count(sx.HBM.from_factors(n_sites, 0, []), ones)
    assert sx.exact.log_z(machine) == pytest.approx(log(comb(n_sites, ones)), abs=1e-4)
    assert without_count(machine)[1] == ones


def test_other_machines_are_left_alone():
    counted = with_count(MACHINES["rbm"].to_hbm(), 2)
    altered = counted.replace(tables=(*counted.tables[:-1], np.minimum(counted.tables[-1], 9)))
    for machine in MACHINES["hbm"], altered, with_count(MACHINES["graph"].to_hbm(), 2):
        assert sample_with_count(KEY, machine, 5, sx.sample) is None


@pytest.mark.parametrize(("clamp", "tempering"), [({}, False), ({1: 1, 7: 0}, True)])
def test_swaps_match_enumeration(clamp, tempering):
    def sample(*arguments, **options):
        return sx.sample(*arguments, tempering=tempering, **options)

    machine, n = layered((6, 3, 2)).to_hbm(), 4000
    counted, states = with_count(machine, 3), all_bits(11)
    drawn = sample_with_count(KEY, counted, n, sample, clamp, hidden=True)
    bits = np.hstack([drawn.visible, drawn.hidden])
    assert np.isfinite(counted.energy(bits)).all()
    agrees = (states[:, list(clamp)] == np.array([[*clamp.values()]])).all(axis=1)
    logs = np.where(agrees & (states[:, :6].sum(axis=1) == 3), log_weights(machine), -np.inf)
    seen = np.bincount(bits[:, :11] @ (1024 >> np.arange(11)), minlength=len(states))

    def p_value(expected):
        common = expected >= 5
        found, wanted = (np.append(x[common], x[~common].sum()) for x in (seen, expected))
        return stats.chi2.sf(((found - wanted) ** 2 / wanted.clip(1)).sum(), common.sum())

    assert not seen[logs == -np.inf].any()
    assert p_value(n * softmax(0.8 * logs)) < 1e-6 < 1e-3 < p_value(n * softmax(logs))


def test_a_clamp_that_breaks_the_count_is_refused():
    with pytest.raises(sx.InvalidInput, match="exactly 1 ones"):
        sample_with_count(KEY, with_count(MACHINES["rbm"].to_hbm(), 1), 5, sx.sample, {0: 1, 1: 1})


def tied_state():
    """36 sites, each pinned by a unit of its own, under weak units that join them all."""
    weights = np.hstack([12 * np.eye(36), np.random.default_rng(0).normal(0, 0.2, (36, 36))])
    rbm = sx.RBM.from_arrays(weights, -weights.sum(axis=1) / 2, -weights.sum(axis=0) / 2)
    return sx.FittedState(rbm, 18, sx.Estimate(0.0, 0.0), {}, np.zeros(0, int), "chains", True)


def test_a_state_too_wide_to_contract_is_sampled():
    bits = tied_state().sample(KEY, 1000)
    assert set(bits.sum(axis=1)) == {18}
    # Flipping all sites leaves the state as it is.
    np.testing.assert_allclose(bits.mean(axis=0), 0.5, atol=0.08)
    assert len(np.unique(bits, axis=0)) > 990


def test_sample_recognises_a_fixed_count():
    drawn = sx.sample(KEY, tied_state().distribution, 1000, max_updates=1e10)
    assert set(drawn.visible.sum(axis=1)) == {18}
    np.testing.assert_allclose(drawn.visible.mean(axis=0), 0.5, atol=0.08)
