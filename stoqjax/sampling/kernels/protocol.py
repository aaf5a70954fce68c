"""What a Markov kernel is, and the plain ways to run and to combine kernels."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np
from flax import struct
from jaxtyping import Float, Int8

from stoqjax.arrays import Array, Scalar, namespace
from stoqjax.errors import InvalidInput
from stoqjax.runtime.hardware import Hardware
from stoqjax.runtime.ops import working_precision
from stoqjax.runtime.random import Stream
from stoqjax.runtime.sharding import is_key

Bits: TypeAlias = Int8[Array, "nodes chains"]
Betas: TypeAlias = Float[Array, " chains"]
Info: TypeAlias = Mapping[str, Float[Array, " chains"]]
# A pytree that gives one number for each chain, such as its energy.
Total: TypeAlias = Callable[[Bits], Float[Array, " chains"]]


@runtime_checkable
class Kernel(Protocol):
    """A Markov move on many chains at once, which keeps the weights `exp(-beta * energy)`.

    A kernel is a pytree that holds its weights. Its state is any pytree of arrays that each have
    the chains on their last axis. Chains must not read each other, since they may be shared out
    among cores and devices. `check_kernel` tests all of this.
    """

    def init(self, bits: Bits, /) -> Any:
        """The state of chains that hold these bits."""

    def step(self, stream: Stream, state: Any, beta: Betas, /) -> tuple[Any, Info]:
        """One sweep, and any figures about it by name, such as the share of accepted moves."""

    def bits(self, state: Any, /) -> Bits: ...

    def cost(self, hardware: Hardware, /) -> float:
        """The time of one step of one chain, in node updates of Gibbs sampling on a lattice."""


def first_state(kernel: Kernel, bits: Bits) -> Any:
    """`kernel.init(bits)`, if the runner can share that state out."""
    leaves = jax.tree.leaves(state := kernel.init(bits))
    if not leaves or any(np.shape(leaf)[-1:] != bits.shape[-1:] for leaf in leaves):
        raise InvalidInput("every array of a kernel's state must have the chains last")
    if any(map(is_key, leaves)):
        raise InvalidInput("a kernel's state cannot hold keys; take them from stream.keys()")
    return state


class Chains(NamedTuple):
    """A kernel's state, and each chain's inverse temperature."""

    state: Any
    beta: Betas

    @classmethod
    def of(cls, kernel: Kernel, bits: Bits, beta: Scalar = 1.0) -> "Chains":
        xp = namespace(beta)
        betas = xp.broadcast_to(working_precision(xp.asarray(beta)), bits.shape[-1:])
        return cls(first_state(kernel, bits), betas)


@struct.dataclass
class Sweeping:
    """The runner's step for `Chains` of a kernel."""

    kernel: Kernel

    def __call__(self, stream: Stream, chains: Chains) -> Chains:
        return Chains(self.kernel.step(stream, *chains)[0], chains.beta)


def chain_bits(kernel: Kernel, chains: Chains) -> Bits:
    return kernel.bits(chains.state)


@struct.dataclass
class Composed:
    """Kernels that take turns. Each starts afresh from the bits that the last one left."""

    kernels: tuple[Kernel, ...]

    def init(self, bits: Bits) -> Bits:
        return bits

    def step(self, stream: Stream, bits: Bits, beta: Betas) -> tuple[Bits, Info]:
        infos: dict[str, Array] = {}
        for index, kernel in enumerate(self.kernels):
            state, info = kernel.step(stream.fork(index), kernel.init(bits), beta)
            bits = kernel.bits(state)[: len(bits)].astype(np.int8)
            infos |= {f"{index}.{name}": value for name, value in info.items()}
        return bits, infos

    def bits(self, bits: Bits) -> Bits:
        return bits

    def cost(self, hardware: Hardware) -> float:
        return sum(kernel.cost(hardware) for kernel in self.kernels)
