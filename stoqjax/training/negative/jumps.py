"""An independence sampler whose proposal mixes the conditionals of some of the data's states."""

import jax
import jax.numpy as jnp
import numpy as np

from stoqjax.runtime.ops import unfused
from stoqjax.sampling.kernels.protocol import Bits
from stoqjax.training.negative.strategy import Context
from stoqjax.training.networks.network import full_precision, select, sigmoid, softplus, total

# Steps between jumps. Large machines seldom accept one, so they try less often.
_PERIODS, _MANY_NODES = (4, 32), 1000
_ROWS = 64


def jump_period(n_nodes: int) -> int:
    return _PERIODS[n_nodes > _MANY_NODES]


def jump(context: Context, chains: Bits) -> Bits:
    """The test sums out the largest set of independent nodes, which are then drawn afresh."""
    network, (n_nodes, count), n_rows = context.network, chains.shape, len(context.shares)
    summed = network.independent(clamped=False)
    # A node is either proposed or drawn afresh, so one number serves it.
    numbers = jax.lax.optimization_barrier(context.stream(count).uniform(n_nodes + 3))
    uniforms, (shift, choice, test) = network.split(numbers), numbers[n_nodes:]
    rows = _below((jnp.arange(_ROWS, dtype=float) + shift[0]) / _ROWS, n_rows)
    with full_precision():
        fields = network.fields(tuple(group[:, rows] for group in context.states))
        parts, both, densities = _below(choice, _ROWS), [], []
        groups = zip(network.split(chains), fields, uniforms, network.split(~summed), strict=True)
        for old, odds, uniform, mask in groups:
            new = unfused((uniform <= unfused(sigmoid(odds))[:, parts]).astype(float))
            both.append(jnp.concatenate([unfused(old.astype(float)), new], axis=1))
            if mask.any():
                norms = jnp.where(mask[:, None], softplus(odds), 0).sum(axis=0)
                densities.append(jnp.where(mask[:, None], odds, 0).T @ both[-1] - norms[:, None])
    logs, states = network.marginal(tuple(both), summed)
    if densities:
        logs -= jax.nn.logsumexp(total(densities), axis=0)
    accepted = jnp.log(test) <= logs[count:] - logs[:count]
    kept = tuple(jnp.where(accepted[None], group[:, count:], group[:, :count]) for group in states)
    drawn = tuple(uniform <= group for uniform, group in zip(uniforms, kept, strict=True))
    bits = select(network.split(summed), drawn, tuple(group > 0.5 for group in kept))
    return jnp.concatenate(unfused([group.astype(np.int8) for group in bits]))


def _below(fractions: jax.Array, bound: int) -> jax.Array:
    return jnp.minimum((bound * fractions).astype(np.int32), bound - 1)
