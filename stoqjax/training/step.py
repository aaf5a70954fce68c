"""The compiled part of training: a gradient step, and the upkeep between stretches of steps."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import lax
from jaxtyping import Float

from stoqjax.arrays import Array, Scalar, namespace
from stoqjax.errors import InvalidInput
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.ops import get
from stoqjax.runtime.random import Seed, Stream
from stoqjax.training.data.batches import Batches
from stoqjax.training.negative.strategy import Context, Phase, Strategy
from stoqjax.training.networks.network import (
    Network,
    Parameters,
    Vectors,
    Visible,
    for_chains,
    full_precision,
    total,
)
from stoqjax.training.networks.parametrisation import Form, family
from stoqjax.training.networks.sums import Sum
from stoqjax.training.placement import laid_out
from stoqjax.training.schedule import update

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
    n_devices: int


class State(NamedTuple):
    """Steps move the centred `network`, which `settle` then turns into the plain `machine`.

    That is the machine after `settled` steps, and had the centred biases `origin`. `drift` sums
    the data's deviations from the network's means since then. `best` is an earlier machine.
    """

    network: Network
    optimizer: optax.OptState
    chains: Any
    drift: Vectors
    origin: Vectors
    machine: Parameters
    settled: Scalar
    best: Parameters

    @classmethod
    def of(cls, machine: Parameters, means: Vectors, optimizer: Any, chains: Any) -> "State":
        network, xp = family(machine).centre(machine, means), namespace(machine)
        drift = tuple(map(xp.zeros_like, means))
        return cls(network, optimizer, chains, drift, network.biases, machine, np.int32(0), machine)

    def on_devices(self, count: int) -> "State":
        """Every program leaves it so, or a resumed run would take other programs."""
        whole = laid_out(self._replace(chains=()), count, split=False)
        return whole._replace(chains=laid_out(self.chains, count, split=True))


@struct.dataclass
class Step:
    """The runner's step, for the stretch from step `first`. `rates` multiply its updates.

    `smoothing` is the weight of an imagined row of halves, which keeps the bias of a constant
    column finite.
    """

    method: Method = struct.field(pytree_node=False)
    form: Form = struct.field(pytree_node=False)
    batches: Batches
    first: Scalar
    rates: Float[Array, " steps"]
    decay: Scalar
    smoothing: Scalar

    def __call__(self, stream: Stream, state: State) -> State:
        with full_precision() if self.method.total else nullcontext():
            return self._advanced(stream, state).on_devices(self.method.n_devices)

    def _advanced(self, stream: Stream, state: State) -> State:
        method, network, chains = self.method, state.network, state.chains
        visible, data, context = self._positive_phase(stream, network)
        if hardware().is_cpu and (period := method.negative.period(network.parameters.n_nodes)):
            is_due = jnp.uint32(stream.step) % period == 0
            chains = lax.cond(is_due, lambda: self._refreshed(context, chains), lambda: chains)
        model = method.negative.phase(context, chains)
        _check_phase(model, network, chains)
        gradient = self._gradient(network, model.statistics, data)
        extras = self._loss(network, gradient, visible) if method.needs_loss else {}
        parameters = network.parameters
        updates, optimizer = update(
            method.optimizer, gradient, state.optimizer, parameters, **extras
        )
        rate = jnp.where(model.trusted, get(self.rates, self._index(stream)), 0)
        moved = optax.apply_updates(parameters, jax.tree.map(lambda part: rate * part, updates))
        return state._replace(
            network=type(network)(moved, network.means),
            optimizer=optimizer,
            chains=model.chains,
            drift=jax.tree.map(jnp.add, state.drift, network.parts(data)[1]),
        )

    def refresh(self, seed: Seed, number: Scalar, state: State) -> State:
        """An accelerator does this between steps, since it would wait at a branch within them."""
        context = self._positive_phase(Stream.of(seed, 1).at(number), state.network)[2]
        chains = self._refreshed(context, state.chains)
        return state._replace(chains=chains).on_devices(self.method.n_devices)

    def receive(self, seed: Seed, fetched: Any, state: State) -> State:
        context = self._positive_phase(Stream.of(seed, 1).at(self.first), state.network)[2]
        chains = self.method.negative.receive(context.forked(3), state.chains, fetched)
        return state._replace(chains=chains).on_devices(self.method.n_devices)

    def _refreshed(self, context: Context, chains: Any) -> Any:
        return self.method.negative.refresh(context.forked(2), chains)

    def _index(self, stream: Stream) -> Array:
        return jnp.int32(stream.step) - self.first

    def _positive_phase(
        self, stream: Stream, network: Network
    ) -> tuple[Visible, Parameters, Context]:
        """The batch, its statistics, and what the negative phase may know."""
        method, shares = self.method, self.batches.shares
        visible = self.batches.pick(self._index(stream), network.parameters.n_visible)
        visible = laid_out(visible, method.n_devices, split=True)
        if method.hidden is None:
            states = network.infer(for_chains(stream.fork(0), len(shares)), visible)
            data = network.statistics(states, shares)
        else:
            states = network.guess(visible)
            data = method.hidden.statistics(network, visible, shares)
        context = Context(network, self.form, stream.fork(1), states, shares, method.total)
        return visible, data, context

    def _gradient(self, network: Network, model: Parameters, data: Parameters) -> Parameters:
        """That of the negative log-likelihood is the gap between the two statistics."""
        penalties = jax.grad(self._penalty)(network).parameters
        return jax.tree.map(
            lambda ours, seen, penalty: ours - (1 - self.smoothing) * seen + penalty,
            *(model, data, penalties),
        )

    def _penalty(self, network: Network) -> Array:
        machine = network.parameters
        weights, biases = network.parts(machine)
        # The derivative of Huber's function is the slope itself, which costs no pass of its own.
        slopes = [lax.stop_gradient(jnp.clip(part / PENALTY_KNEE, -1, 1)) for part in weights]
        size = sum(
            (slope * (part - slope * PENALTY_KNEE / 2)).sum()
            for slope, part in zip(slopes, weights, strict=True)
        )
        # Hidden nodes are pulled too, which revives those that are stuck on or off. Without
        # centring their means are unknown, and the pull would never end.
        n_pulled = machine.n_nodes if self.method.centre else machine.n_visible
        pulled = network.split(np.arange(machine.n_nodes) < n_pulled)
        terms = zip(pulled, network.means, biases, strict=True)
        halves = total([((0.5 - means) * bias).sum(where=mask) for mask, means, bias in terms])
        return self.decay * size - self.smoothing * halves

    def _loss(self, network: Network, gradient: Parameters, visible: Visible) -> dict[str, Any]:
        hidden, everything, shares = self.method.hidden, self.method.total, self.batches.shares
        assert hidden is not None
        assert everything is not None

        @jax.custom_jvp
        def loss(parameters: Parameters) -> Array:
            moved = type(network)(parameters, network.means)
            data = (1 - self.smoothing) * (shares * hidden.log_totals(moved, visible)).sum()
            return everything.log_totals(moved)[0] - data + self._penalty(moved)

        # Differentiating a graph's gathers would give scatter-adds.
        @loss.defjvp
        def slope(primals: tuple[Parameters], tangents: tuple[Parameters]) -> tuple[Array, Array]:
            moved = type(network)(*primals, network.means)
            data = hidden.statistics(moved, visible, shares)
            gradient = self._gradient(moved, everything.statistics(moved), data)
            terms = jax.tree.map(lambda a, b: (a * b).sum(), gradient, *tangents)
            return loss(*primals), total(jax.tree.leaves(terms))

        return {"value": loss(network.parameters), "grad": gradient, "value_fn": loss}


@struct.dataclass
class Settling:
    """The end of the stretch from step `first` to `end`: a new machine, and new means.

    Once a parameter has passed the `limit`, the machine stays as it was. It becomes the best first
    if it `is_best`.
    """

    first: np.int32
    end: np.int32
    limit: Array
    is_best: Scalar
    centre: bool = struct.field(pytree_node=False)
    n_devices: int = struct.field(pytree_node=False)

    @np.errstate(all="ignore")
    def __call__(self, state: State) -> State:
        xp, kept = namespace(state), (state.optimizer, state.chains)
        state = jax.tree.map(xp.asarray, state._replace(optimizer=(), chains=()))
        network, old = state.network, state.machine
        (weights, biases), (old_weights, old_biases) = map(network.parts, (network.parameters, old))
        # Converting the change alone leaves a parameter that the optimiser froze exactly as it was.
        moves = jax.tree.map(xp.subtract, (weights, biases), (old_weights, state.origin))
        change = type(network)(network.with_parts(old, *moves), network.means).plain()
        biases = jax.tree.map(xp.add, old_biases, network.parts(change)[1])
        new = network.with_parts(old, weights, biases)
        bounded = [(xp.abs(leaf) < self.limit).all() for leaf in (*weights, *biases)]
        is_good = xp.stack(bounded).all() & (state.settled == self.first)
        share = float(self.centre) / xp.maximum(self.end - self.first, 1).astype(self.limit.dtype)
        means = jax.tree.map(lambda mean, drift: mean + share * drift, network.means, state.drift)
        settled = State.of(new, means, *kept)._replace(
            machine=_either(is_good, new, old),
            settled=xp.where(is_good, self.end, state.settled),
            best=_either(self.is_best, old, state.best),
        )
        return settled.on_devices(self.n_devices)


def _either(condition: Scalar, one: Parameters, other: Parameters) -> Parameters:
    return jax.tree.map(partial(namespace(one).where, condition), one, other)


def _check_phase(phase: object, network: Network, chains: Any) -> None:
    def types(tree: Any) -> Any:
        return jax.tree.map(lambda leaf: (jnp.shape(leaf), jnp.result_type(leaf).name), tree)

    if not isinstance(phase, Phase) or type(phase.statistics) is not type(network.parameters):
        raise InvalidInput("a strategy's phase must return Phase(context.statistics(bits), chains)")
    if types(phase.chains) != types(chains):
        raise InvalidInput(
            f"a strategy's phase must return chains like those that it got, {types(chains)}, "
            f"not {types(phase.chains)}; make the first ones in its init"
        )
