"""Strategies for the negative phase: the statistics of the model's own distribution."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stoqjax.arrays import Array, whole_number
from stoqjax.training.network import Network, States, draw, softplus
from stoqjax.training.noise import Noise
from stoqjax.training.sums import Sum

# Steps between jumps. Large machines seldom accept one, so they try less often.
_JUMP_PERIODS, _MANY_NODES = (4, 32), 1000
_JUMP_ROWS = 64
# Samples from outside are reused until reweighting leaves this share of them.
_LEAST_EFFECTIVE_SHARE = 0.3


class Context(NamedTuple):
    """What a step offers its strategy. `states` and `shares` are the data's."""

    network: Network
    noise: Noise
    step: Array
    states: States
    shares: Array
    total: Sum | None


class Phase(NamedTuple):
    """The step is taken only if the statistics are `trusted`."""

    statistics: Any
    chains: Any
    trusted: Array = True


class Strategy(ABC):
    """Strategies are hashable settings. Their chains are part of the state of a run."""

    @property
    def n_chains(self) -> int:
        return 0

    def begin(self, network: Network, noise: Noise, chains: Any) -> Any:
        """The chains as `phase` takes them, at the start of a compiled chunk."""
        return chains

    @abstractmethod
    def phase(self, context: Context, chains: Any) -> Phase: ...

    def __post_init__(self) -> None:
        for name in vars(self).keys() & {"sweeps", "chains", "levels", "samples", "calls"}:
            whole_number(getattr(self, name), name, 2 if name == "levels" else 1)


@dataclass(frozen=True)
class Exact(Strategy):
    """Sums over the smaller side of a layered machine, or contracts a graph."""

    def phase(self, context: Context, chains: Any) -> Phase:
        assert context.total is not None
        return Phase(context.total.statistics(context.network), chains)


@dataclass(frozen=True)
class Contrastive(Strategy):
    """Contrastive divergence (Hinton, 2002): chains start from the data at each step."""

    sweeps: int = 10

    def phase(self, context: Context, chains: Any) -> Phase:
        network, noise = context.network, context.noise
        states = network.sweep(noise.at(0), draw(noise.at(1), context.states), self.sweeps)
        return Phase(network.statistics(states, context.shares), chains)


@dataclass(frozen=True)
class Persistent(Strategy):
    """Chains that continue from step to step (Tieleman, 2008).

    With `jumps`, they also get Metropolis proposals near the rows of the batch. That lets them
    cross between distant clusters of data, whose weights would otherwise be wrong.
    """

    sweeps: int = 5
    chains: int = 100
    jumps: bool = True

    @property
    def n_chains(self) -> int:
        return self.chains

    def phase(self, context: Context, chains: States) -> Phase:
        if self.jumps:
            is_due = (
                context.step % _JUMP_PERIODS[context.network.parameters.n_nodes > _MANY_NODES] == 0
            )
            chains = lax.cond(is_due, lambda: _jump(context, chains), lambda: chains)
        chains = context.network.sweep(context.noise.at(0), chains, self.sweeps)
        return Phase(_mean_statistics(context.network, chains), chains)


@dataclass(frozen=True)
class Tempering(Strategy):
    """Persistent ladders of `levels` inverse temperatures, from 1 down towards 0, which swap."""

    levels: int = 10
    sweeps: int = 1
    chains: int = 100

    @property
    def n_chains(self) -> int:
        return self.chains * self.levels

    def phase(self, context: Context, chains: States) -> Phase:
        network, noise, levels = context.network, context.noise, jnp.arange(self.levels)
        betas = np.tile(1 - np.arange(self.levels) / self.levels, self.chains)
        chains = network.sweep(noise.at(0), chains, self.sweeps, jnp.asarray(betas))
        cold = tuple(group[:: self.levels] for group in chains)
        chains = draw(noise.at(1), chains)
        energies = network.energy(chains).reshape(self.chains, self.levels)
        partners = jnp.clip(levels + 1 - 2 * ((levels + context.step) % 2), 0, self.levels - 1)
        gains = (energies - energies[:, partners]) * ((partners - levels) / self.levels)[None]
        uniforms = noise.at(2).uniform(*energies.shape)[:, jnp.minimum(levels, partners)]
        moves = jnp.where(jnp.log(uniforms) <= gains, (partners - levels)[None], 0)
        sources = jnp.arange(self.n_chains) + moves.ravel()
        return Phase(_mean_statistics(network, cold), tuple(group[sources] for group in chains))


@dataclass(frozen=True)
class External(Strategy):
    """Samples from `sampler(key, machine, samples)`, a host function that is called `calls` times.

    It returns bits of all nodes, or of the visible ones. Between calls the samples are reweighted
    to the changing machine, and steps are skipped once too few of them carry the weight.
    """

    sampler: Callable[[Array, Any, int], Any] = field(compare=False, repr=False)
    samples: int = 1000
    calls: int = 100

    def begin(self, network: Network, noise: Noise, chains: Array) -> tuple[States, Array]:
        bits = chains.astype(float)
        if bits.shape[1] == network.parameters.n_nodes:
            states = network.split(bits)
        else:
            states = draw(noise.at(0), network.infer(noise.at(1), bits))
        return states, self._reweigh(network, states)[0]

    def phase(self, context: Context, chains: tuple[States, Array]) -> Phase:
        logs, states = self._reweigh(context.network, chains[0])
        shares = jax.nn.softmax(logs - chains[1])
        trusted = _LEAST_EFFECTIVE_SHARE * len(shares) * (shares @ shares) < 1
        return Phase(context.network.statistics(states, shares), chains, trusted)

    @staticmethod
    def _reweigh(network: Network, states: States) -> tuple[Array, States]:
        return network.marginal(states, network.independent(clamped=True))


def _mean_statistics(network: Network, states: States) -> Any:
    return network.statistics(states, jnp.full(len(states[0]), 1 / len(states[0])))


def _jump(context: Context, chains: States) -> States:
    """An independence move. The proposal mixes the conditionals of some of the data's states."""
    network, noise, count = context.network, context.noise.at(1), len(chains[0])
    summed = network.independent(clamped=False)
    rows = _pick(noise.at(0), _JUMP_ROWS, len(context.shares))
    fields = network.fields(tuple(group[rows] for group in context.states))
    parts = _pick(noise.at(1), count, _JUMP_ROWS)
    proposed = tuple(
        noise.at(2).at(index).bits_with_odds(field[parts]) for index, field in enumerate(fields)
    )
    both = tuple(map(jnp.concatenate, zip(draw(noise.at(3), chains), proposed, strict=True)))
    chances = jnp.zeros((2 * count, _JUMP_ROWS))
    for mask, bits, odds in zip(network.split(~summed), both, fields, strict=True):
        if mask.any():
            chances += (
                bits @ (mask[None] * odds).T - (mask[None] * softplus(odds)).sum(axis=1)[None]
            )
    logs, both = network.marginal(both, summed)
    old, new = (logs - jax.nn.logsumexp(chances, axis=1)).reshape(2, count)
    accepted = jnp.log(noise.at(4).uniform(count)) <= new - old
    return draw(
        noise.at(5), tuple(jnp.where(accepted[:, None], g[count:], g[:count]) for g in both)
    )


def _pick(noise: Noise, count: int, bound: int) -> Array:
    return jnp.minimum((bound * noise.uniform(count)).astype(np.int32), bound - 1)
