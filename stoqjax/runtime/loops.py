"""Compiled loops, and the working memory that they carry.

An accelerator waits for the host at each turn of a loop whose length is data, and at each branch.
So hot loops have lengths that are known when they are compiled.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from stoqjax.arrays import Scalar
from stoqjax.runtime.hardware import hardware

# The turns between two waits, where an accelerator is given a length as data.
_TURNS_PER_WAIT = 128

_Carry = TypeVar("_Carry")
_Body = Callable[[jax.Array, _Carry], _Carry]


def loop(count: Scalar, body: _Body[_Carry], carry: _Carry) -> _Carry:
    """`fori_loop` with an int32 index, whether or not x64 is on."""
    return lax.fori_loop(
        np.int32(0), np.int32(count) if isinstance(count, int) else count, body, carry
    )


def repeat(count: Scalar, body: _Body[_Carry], carry: _Carry) -> _Carry:
    """`loop` for many turns, in which an accelerator seldom waits even if `count` is traced."""
    if not isinstance(count, jax.core.Tracer):
        return loop(int(count), body, carry)
    if hardware().is_cpu:
        return loop(jnp.int32(count), body, carry)
    blocks, rest = jnp.divmod(jnp.int32(count), _TURNS_PER_WAIT)

    def turns(block: jax.Array, count: Scalar, carry: _Carry) -> _Carry:
        return loop(count, lambda turn, carry: body(block * _TURNS_PER_WAIT + turn, carry), carry)

    carry = loop(blocks, lambda block, carry: turns(block, _TURNS_PER_WAIT, carry), carry)
    return turns(blocks, rest, carry)


def once_if(condition: Scalar, change: Callable[[_Carry], _Carry], carry: _Carry) -> _Carry:
    """A loop of one turn or none. It updates in place, where a conditional would copy."""
    return loop(jnp.int32(condition), lambda _, carry: change(carry), carry)


@struct.dataclass
class Scratch:
    """Working memory in a kernel's state, with chains on the last axes.

    The runner allocates it once for a chunk of steps. Between chunks it is `closed`: each array
    then has a leading axis of length 0, and so keeps its shape without taking room.
    """

    arrays: Any
    closed: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def shaped(cls, shapes: Any) -> "Scratch":
        """From a tree of `jax.ShapeDtypeStruct`."""
        return cls(jax.tree.map(lambda like: np.zeros((0, *like.shape), like.dtype), shapes))

    def read(self) -> Any:
        if not self.closed:
            return self.arrays
        return jax.tree.map(lambda empty: jnp.zeros(empty.shape[1:], empty.dtype), self.arrays)

    def written(self, arrays: Any) -> "Scratch":
        return self if self.closed else Scratch(arrays, closed=False)


def with_scratch(work: Callable[[_Carry], _Carry], carry: _Carry) -> _Carry:
    """Do `work` with every `Scratch` in the tree allocated."""

    def each(change: Callable[[Scratch], Scratch], tree: _Carry) -> _Carry:
        def is_scratch(node: object) -> bool:
            return isinstance(node, Scratch)

        return jax.tree.map(lambda n: change(n) if is_scratch(n) else n, tree, is_leaf=is_scratch)

    carry = work(each(lambda scratch: Scratch(scratch.read(), closed=False), carry))
    return each(lambda scratch: Scratch.shaped(scratch.arrays), carry)
