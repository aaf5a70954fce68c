"""From whatever a user gives as `kernel=` to a kernel for one machine."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import jax
import numpy as np

from stoqjax.errors import InvalidInput
from stoqjax.machines import Machine
from stoqjax.sampling.kernels.planning import KERNELS, Plan, plan_kernel
from stoqjax.sampling.kernels.protocol import Composed, Kernel

# A name, a plan, a kernel that holds its weights, or a function that makes one from a machine.
KernelChoice: TypeAlias = str | Plan | Kernel | Callable[..., Kernel]

_PASS_A_FUNCTION = "give kernel= a function that makes it"


@dataclass(frozen=True)
class _Composition:
    choices: tuple[KernelChoice, ...]

    def __call__(self, machine: Machine, clamped: Sequence[int] = ()) -> Kernel:
        return Composed(tuple(bind_kernel(choice, machine, clamped) for choice in self.choices))


def compose(*kernels: KernelChoice) -> KernelChoice:
    """One step of each in turn, as in `compose("gibbs", MyMove.of)`.

    The result serves as `kernel=`. It is a `Kernel` itself if all of its parts are.
    """
    if not kernels:
        raise InvalidInput("compose needs at least one kernel")
    for kernel in kernels:
        check_choice(kernel)
    bound = [kernel for kernel in kernels if _is_bound(kernel) and isinstance(kernel, Kernel)]
    return Composed(tuple(bound)) if len(bound) == len(kernels) else _Composition(kernels)


def check_choice(choice: object) -> None:
    is_ours = isinstance(choice, Plan) or (isinstance(choice, str) and choice in KERNELS)
    if not (is_ours or _is_bound(choice) or callable(choice)):
        raise InvalidInput(
            f"kernel must be one of {KERNELS}, a plan, a Kernel (with init, step, bits and cost), "
            f"or a function that makes a Kernel from a machine; not {choice!r:.60}"
        )


def holds_weights(choice: KernelChoice) -> bool:
    """Whether it, or a part of it, cannot follow a change of the machine."""
    if isinstance(choice, _Composition):
        return any(map(holds_weights, choice.choices))
    return _is_bound(choice)


def takes_clamped(choice: KernelChoice) -> bool:
    """Whether it can be told which nodes are clamped."""
    if isinstance(choice, _Composition):
        return all(map(takes_clamped, choice.choices))
    if _is_bound(choice) or not callable(choice):
        return isinstance(choice, str)
    return "clamped" in inspect.signature(choice).parameters


def refuse_fixed_weights(choice: KernelChoice, reason: str) -> None:
    if holds_weights(choice):
        raise InvalidInput(f"{reason}, which a finished kernel cannot follow; {_PASS_A_FUNCTION}")


def bind_kernel(choice: KernelChoice, machine: Machine, clamped: Sequence[int] = ()) -> Kernel:
    """The kernel for this machine that leaves the `clamped` nodes alone."""
    check_choice(choice)
    nodes = tuple(map(int, clamped))
    if isinstance(choice, str):
        return plan_kernel(machine, choice, clamped=nodes).bind(machine)
    if isinstance(choice, Plan):
        if sorted(choice.clamped) != sorted(nodes):
            raise InvalidInput("the kernel was planned with other clamped nodes")
        return choice.bind(machine)
    if _is_bound(choice) or not callable(choice):
        kernel, may_clamp = choice, False
    else:
        may_clamp = bool(nodes) and takes_clamped(choice)
        kernel = choice(machine, clamped=nodes) if may_clamp else choice(machine)
    if nodes and not may_clamp:
        raise InvalidInput(
            f"the kernel is not told which nodes are clamped; {_PASS_A_FUNCTION}, which takes the "
            "machine and clamped="
        )
    return _checked(kernel)


def _is_bound(choice: object) -> bool:
    return isinstance(choice, Kernel) and not isinstance(choice, type)


def _checked(kernel: object) -> Kernel:
    if not isinstance(kernel, Kernel):
        raise InvalidInput(
            f"a Kernel has the methods init, step, bits and cost, which {kernel!r:.60} lacks"
        )
    for leaf in jax.tree.leaves(kernel):
        if not isinstance(leaf, np.ndarray | np.generic | jax.Array | int | float):
            raise InvalidInput(
                f"a Kernel must be a pytree of arrays, but this one is or holds a "
                f"{type(leaf).__name__}; make its class a NamedTuple or a flax.struct.dataclass, "
                "and mark other fields with pytree_node=False"
            )
    return kernel
