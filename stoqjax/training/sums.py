"""Exact sums over all nodes, or over the hidden nodes of each row, and their gradients."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from stoqjax import exact
from stoqjax.arrays import Array, Static
from stoqjax.machines import BoltzmannMachine
from stoqjax.training.forms import uncentred
from stoqjax.training.network import Network, States, select

# Node values that are held at once.
_BLOCK_ENTRIES = 1 << 18
_MOST_LISTED = 30
_WIDEST_CONTRACTION = 20
# A unit of a contraction's work takes this long, against one node of a listed state.
_CONTRACTION_PRICE = 1.0


@dataclass(frozen=True, eq=False)
class Sum(Static):
    """Lists the states of the `listed` nodes, and sums the `summed` ones in closed form.

    `work` counts the node values of one sum, and may be inf. Without `listed`, it is a contraction.
    """

    listed: np.ndarray | None
    summed: np.ndarray
    work: float

    @property
    def is_closed_form(self) -> bool:
        return self.listed is not None and not self.listed.any()

    def log_totals(self, network: Network, visible: Array = None) -> Array:
        """The log-weight of each visible row or, with none, log Z as one row.

        All of a network's results share one arbitrary constant.
        """
        if self.listed is None:
            machine = network.plain()
            logs = (
                exact.log_z(machine)[None]
                if visible is None
                else exact.log_weight(machine, visible)
            )
            empty = (jnp.zeros((1, machine.n_nodes)),)
            return logs + machine.offset - network.energy(empty)
        blocks = np.arange(self._n_blocks(visible), dtype=np.int32)
        logs = lax.map(lambda block: self._block(network, visible, block)[0], blocks)
        return jax.nn.logsumexp(logs, axis=(0, 2))

    def statistics(self, network: Network, visible: Array = None, shares: Array = None) -> Any:
        """The gradient of `shares @ log_totals`."""
        shares = jnp.ones(1) if shares is None else shares
        if self.listed is None:
            return jax.grad(lambda n: shares @ self.log_totals(n, visible))(network).parameters
        if self._n_blocks(visible) == 1:
            logs, states = self._block(network, visible, 0)
            return network.statistics(states, (shares[:, None] * jax.nn.softmax(logs)).ravel())
        totals = self.log_totals(network, visible)

        def add_block(block: Array, total: Any) -> Any:
            logs, states = self._block(network, visible, block)
            chances = shares[:, None] * jnp.exp(logs - totals[:, None])
            return jax.tree.map(jnp.add, total, network.statistics(states, chances.ravel()))

        zeros = jax.tree.map(jnp.zeros_like, network.parameters)
        return lax.fori_loop(0, self._n_blocks(visible), add_block, zeros)

    def _n_blocks(self, visible: Array) -> int:
        entries = self.work * (1 if visible is None else len(visible))
        wanted = math.ceil(math.log2(max(entries / _BLOCK_ENTRIES, 1)))
        assert self.listed is not None
        return 1 << min(wanted, int(self.listed.sum()))

    def _block(self, network: Network, visible: Array, block: Array) -> tuple[Array, States]:
        """Log-weights (rows, listed states of this block), and all those states."""
        assert self.listed is not None
        size = (1 << int(self.listed.sum())) // self._n_blocks(visible)
        rows = 1 if visible is None else len(visible)
        numbers = jnp.tile(block * size + jnp.arange(size, dtype=np.int32), rows)[:, None]
        places = network.split(np.maximum(np.cumsum(self.listed, dtype=np.int32) - 1, 0)[None])
        states = tuple(((numbers >> place) & 1).astype(float) for place in places)
        if visible is not None:
            given = network.around(jnp.repeat(visible, size, axis=0), network.means)
            states = select(network.split(self.listed), states, given)
        logs, states = network.marginal(states, self.summed)
        return logs.reshape(rows, size), states


def plan_sum(machine: Any, clamped: bool) -> Sum:
    """The cheapest exact sum over all nodes, or the hidden ones if `clamped`."""
    summed = uncentred(machine).independent(clamped)
    listed = ~summed & (np.arange(machine.n_nodes) >= clamped * machine.n_visible)
    count = int(listed.sum())
    work = machine.n_nodes * 2.0**count if count <= _MOST_LISTED else np.inf
    if isinstance(machine, BoltzmannMachine) and count and work > _BLOCK_ENTRIES / 64**clamped:
        clamp = dict.fromkeys(range(clamped * machine.n_visible), 0)
        cost = exact.cost(machine, clamp=clamp, max_width=_WIDEST_CONTRACTION)
        if cost.width <= _WIDEST_CONTRACTION and _CONTRACTION_PRICE * cost.work < work:
            return Sum(None, summed, _CONTRACTION_PRICE * cost.work)
    return Sum(listed, summed, work)
