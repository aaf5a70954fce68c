"""The observer that keeps the latest draws of chains, packed for the test of independence."""

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Float

from stoqjax.arrays import Array
from stoqjax.runtime.ops import working_precision
from stoqjax.sampling.kernels.protocol import Bits, Chains, Kernel, Total
from stoqjax.stats.independence import DRAWS, Block


@struct.dataclass
class Ones:
    """The number of ones among a range of nodes."""

    start: int = struct.field(pytree_node=False)
    stop: int = struct.field(pytree_node=False)

    def __call__(self, bits: Bits) -> Float[Array, " chains"]:
        return bits[self.start : self.stop].sum(axis=0, dtype=np.int32).astype(float)


@struct.dataclass
class Recorder:
    """Shifts each draw of a kernel's bits, and some totals of them, into a `Block`."""

    kernel: Kernel
    totals: tuple[Total, ...]
    n_nodes: int = struct.field(pytree_node=False)

    def init(self, chains: Chains) -> Block:
        totals = np.zeros((DRAWS, len(self.totals), count := len(chains.beta)))
        return Block(np.zeros((self.n_nodes, count), np.uint32), working_precision(totals))

    def update(self, block: Block, chains: Chains) -> Block:
        bits = self.kernel.bits(chains.state)
        latest = jnp.stack([total(bits) for total in self.totals])
        totals = jnp.concatenate([block.totals[1:], latest[None]])
        return Block(block.words << 1 | bits.astype(jnp.uint32), totals)
