"""The compiled part of training: many gradient steps in one program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from stoqjax.arrays import Array
from stoqjax.runtime.loops import loop
from stoqjax.training.compiling import Compiled
from stoqjax.training.forms import family
from stoqjax.training.negative import Context, Phase, Strategy
from stoqjax.training.network import Network
from stoqjax.training.noise import Noise
from stoqjax.training.sums import Sum

# The penalty on a weight is quadratic below this size and linear above it.
PENALTY_KNEE = 0.4


class Method(NamedTuple):
    """What fixes the program. `hidden` and `total` are the exact sums that it uses, if any.

    With `needs_loss`, the optimiser is also given the loss and its function.
    """

    optimizer: optax.GradientTransformation
    negative: Strategy
    hidden: Sum | None
    total: Sum | None
    needs_loss: bool
    centre: bool


class State(NamedTuple):
    """`means` are the nodes' means under the data, about which the next chunk is centred."""

    machine: Any
    means: tuple[Array, ...]
    optimizer: Any
    chains: Any


class Chunk(NamedTuple):
    """`count` steps, numbered from `first`.

    `bits` has shape (devices, batches, rows, visible) and `shares` (devices, rows). Step `i` takes
    batch `i % batches` and `seeds[i]`, and multiplies its update by `rates[i]`. `smoothing` is
    the weight of an imagined row of halves, which keeps the bias of a constant column finite.
    """

    first: Array
    count: Array
    seeds: Array
    rates: Array
    decay: Array
    smoothing: Array
    limit: Array
    bits: Array
    shares: Array


def steps(method: Method, state: State, chunk: Chunk) -> tuple[State, Array]:
    """The state after a chunk, and whether all parameters are within its limit."""
    kind, shares = family(state.machine), chunk.shares.ravel()
    start = kind.centre(state.machine, state.means)

    def batch(index: Array) -> Array:
        bits = lax.dynamic_index_in_dim(chunk.bits, index % chunk.bits.shape[1], 1, False)
        return bits.reshape(len(shares), -1).astype(float)

    def step(index: Array, carry: Any) -> Any:
        parameters, optimizer, chains, drift = carry
        network, visible = kind(parameters, state.means), batch(index)
        noise, number = Noise(chunk.seeds[index]), chunk.first + index
        data, model = phases(method, network, noise, number, visible, shares, chains)
        penalties = jax.grad(_penalty)(network, chunk, method.centre).parameters
        gradient = jax.tree.map(
            lambda ours, seen, penalty: ours - (1 - chunk.smoothing) * seen + penalty,
            *(model.statistics, data, penalties),
        )
        extras = _loss(method, network, gradient, visible, chunk) if method.needs_loss else {}
        updates, optimizer = method.optimizer.update(gradient, optimizer, parameters, **extras)
        rate = chunk.rates[index] * model.trusted
        updates = jax.tree.map(lambda update: rate * update, updates)
        drift = jax.tree.map(jnp.add, drift, kind.parts(data)[1])
        return optax.apply_updates(parameters, updates), optimizer, model.chains, drift

    chains = state.chains
    if count := method.negative.n_chains:
        first = start.guess(batch(0)[np.arange(count) % len(shares)])
        chains = jax.tree.map(lambda *pair: jnp.where(chunk.first == 0, *pair), first, chains)
    chains = method.negative.begin(start, Noise(chunk.seeds[-1]), chains)
    drift = jax.tree.map(jnp.zeros_like, state.means)
    parameters, optimizer, chains, drift = loop(
        chunk.count, step, (start.parameters, state.optimizer, chains, drift)
    )
    # Converting the change alone leaves a parameter that the optimiser froze exactly as it was.
    change = kind(jax.tree.map(jnp.subtract, parameters, start.parameters), state.means).plain()
    machine = jax.tree.map(jnp.add, state.machine, change).replace(offset=state.machine.offset)
    means = jax.tree.map(
        lambda old, total: old + method.centre * total / chunk.count, state.means, drift
    )
    bounded = [jnp.all(jnp.abs(leaf) < chunk.limit) for leaf in jax.tree.leaves(machine)]
    return State(machine, means, optimizer, chains if count else ()), jnp.stack(bounded).all()


advance = Compiled(steps)
compile_ahead = advance.ahead


def phases(
    method: Method,
    network: Network,
    noise: Noise,
    step: Array,
    visible: Array,
    shares: Array,
    chains: Any,
) -> tuple[Any, Phase]:
    """The statistics of the data and of the model. The log-likelihood's gradient is their gap."""
    if method.hidden is None:
        states = network.infer(noise.at(0), visible)
        data = network.statistics(states, shares)
    else:
        states = network.guess(visible)
        data = method.hidden.statistics(network, visible, shares)
    context = Context(network, noise.at(1), step, states, shares, method.total)
    return data, method.negative.phase(context, chains)


def _penalty(network: Network, chunk: Chunk, centre: bool) -> Array:
    weights, biases = network.parts(network.parameters)
    # The derivative of Huber's function is the slope itself, which costs no pass of its own.
    slopes = [lax.stop_gradient(jnp.clip(part / PENALTY_KNEE, -1, 1)) for part in weights]
    size = sum(
        (slope * (part - slope * PENALTY_KNEE / 2)).sum()
        for slope, part in zip(slopes, weights, strict=True)
    )
    n_pulled = network.parameters.n_nodes if centre else network.parameters.n_visible
    # Hidden nodes are pulled too, which revives those that are stuck on or off. Without centring
    # their means are unknown, and the pull would never end.
    pulled = network.split(np.arange(network.parameters.n_nodes) < n_pulled)
    halves = sum(
        (mask * (0.5 - means)) @ bias
        for mask, means, bias in zip(pulled, network.means, biases, strict=True)
    )
    return chunk.decay * size - chunk.smoothing * halves


def _loss(method: Method, network: Network, gradient: Any, visible: Array, chunk: Chunk) -> dict:
    def loss(parameters: Any) -> Array:
        assert method.hidden is not None
        assert method.total is not None
        moved = type(network)(parameters, network.means)
        data = (
            (1 - chunk.smoothing) * chunk.shares.ravel() @ method.hidden.log_totals(moved, visible)
        )
        return method.total.log_totals(moved)[0] - data + _penalty(moved, chunk, method.centre)

    return {"value": loss(network.parameters), "grad": gradient, "value_fn": loss}
