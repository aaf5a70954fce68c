"""A user's moves, written against the public names alone."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import stoqjax as sx


class Metropolis(NamedTuple):
    """Tries to flip a random set of the free nodes. It needs only the machine's energy."""

    machine: sx.HBM
    free: jax.Array

    @classmethod
    def of(cls, machine, clamped=()):
        return cls(machine, ~np.isin(np.arange(machine.n_nodes), clamped))

    def init(self, bits):
        return bits

    def step(self, stream, bits, beta):
        flips = (stream.fork(0).uniform(len(bits)) < 1.5 / len(bits)) & self.free[:, None]
        tried = jnp.where(flips, 1 - bits, bits)
        accepted = self.accepts(
            stream, beta, self.machine.energy(tried.T) - self.machine.energy(bits.T)
        )
        return jnp.where(accepted[None], tried, bits), {"accepted": accepted}

    def accepts(self, stream, beta, rise):
        return jnp.log(stream.fork(1).uniform(1)[0]) < -beta * rise

    def bits(self, state):
        return state

    def cost(self, hardware):
        return 4 * len(self.free)


class FlipAll(NamedTuple):
    """Offers to turn every spin over, with `jax.random` and a state that holds spins."""

    fields: jax.Array

    @classmethod
    def of(cls, ising):
        return cls(ising.h)

    def init(self, bits):
        return {"spins": 2.0 * bits.astype(np.float32) - 1}

    def step(self, stream, state, beta):
        log_odds = 2 * beta * (self.fields @ state["spins"])
        turned = jax.vmap(jax.random.bernoulli)(stream.keys(), jax.nn.sigmoid(log_odds))
        return {"spins": jnp.where(turned[None], -state["spins"], state["spins"])}, {}

    def bits(self, state):
        return (state["spins"] > 0).astype(np.int8)

    def cost(self, hardware):
        return len(self.fields)
