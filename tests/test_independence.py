import numpy as np
import pytest

from stoqjax.stats.independence import DRAWS, Block, Tally, watched_pairs

NODES, CHAINS = 2000, 32
CHAIN_OF_NODES = [np.arange(NODES - 1)[:, None] + np.array([[0, 1]])]


def independent(rng, rates=0.5):
    return rng.random((DRAWS, NODES, CHAINS)) < rates


def as_block(bits):
    words = (bits * 2 ** np.arange(DRAWS)[::-1, None, None]).sum(axis=0).astype(np.uint32)
    return Block(words, bits.sum(axis=1, keepdims=True))


def judge(*blocks):
    tally = Tally(watched_pairs(np.random.default_rng(0), NODES, CHAIN_OF_NODES))
    for bits in blocks:
        tally.add(as_block(bits))
    return tally.verdict()


def test_a_block_unpacks_in_order_of_time():
    bits = independent(np.random.default_rng(0))
    np.testing.assert_array_equal(as_block(bits).bits(5), bits[:, :5].swapaxes(1, 2).reshape(-1, 5))


@pytest.mark.parametrize("seed", range(8))
def test_independent_draws_pass_however_rare_some_bits_are(seed):
    rng = np.random.default_rng(seed)
    rates = 1 / (1 + np.exp(rng.normal(0, seed, (1, NODES, 1))))
    verdict = judge(*(independent(rng, rates) for _ in range(1 + seed % 2)))
    assert verdict.correlation < 0.09
    assert verdict.r_hat < 1.1
    assert verdict.ess_per_draw > 0.8


@pytest.mark.parametrize("stuck_chains", [1, 16])
def test_one_frozen_node_among_thousands_is_seen(stuck_chains):
    bits = independent(np.random.default_rng(0))
    bits[:, 77] = np.arange(CHAINS) < stuck_chains
    assert judge(bits)[1:] == (np.inf, 0)


def test_a_frozen_pair_is_seen_under_flips_of_both_its_nodes():
    bits = independent(np.random.default_rng(0))
    bits[:, 78] = bits[:, 77] ^ (np.arange(CHAINS) % 2 == 0)[None]
    assert judge(bits).correlation > 0.9


def test_a_slow_mode_too_faint_for_any_node_is_seen_in_the_totals():
    rng = np.random.default_rng(0)
    assert (
        judge(independent(rng, 0.5 + 0.01 * rng.choice([-1, 1], (1, 1, CHAINS)))).correlation > 0.3
    )


@pytest.mark.parametrize("kept", [0.3, 0.7])
def test_the_correlation_of_a_markov_chain_is_recovered(kept):
    rng = np.random.default_rng(0)
    bits = independent(rng)
    for draw in range(1, DRAWS):
        bits[draw] = np.where(rng.random(bits.shape[1:]) < kept, bits[draw - 1], bits[draw])
    assert judge(bits).correlation == pytest.approx(kept, abs=0.06)
