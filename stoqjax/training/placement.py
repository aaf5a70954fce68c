"""Where the state of a run lies, and how its programs are compiled.

On several devices each takes a part of the rows and of the chains, and XLA adds their gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import Partial

from stoqjax.runtime import devices
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.programs import Options
from stoqjax.runtime.sharding import ShareProgram, Whole, copied

# A machine with up to so many parameters spends more time on compiling than on arithmetic.
_SMALL_MACHINE = 30_000
_LARGE_OPTIONS: Options = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_backend_optimization_level": 1,
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
_SMALL_OPTIONS: Options = {
    **_LARGE_OPTIONS,
    # Handing a small loop to other threads takes longer than running it.
    "xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner",
    # The plain loop emitter compiles twice as quickly.
    "xla_cpu_use_fusion_emitters": False,
}

_Tree = TypeVar("_Tree")


class Placed(Whole):
    """A state that is left on its devices when it is read, so that checks copy nothing.

    The change that is `light` suits NumPy too, and a CPU would take longer to compile it than to
    run it.
    """

    def __init__(self, n_devices: int, light: Callable) -> None:
        super().__init__(place=lambda state: copied(state).on_devices(n_devices))
        self._light = light if hardware().is_cpu and n_devices == 1 else None

    def map(self, program: ShareProgram, shared: Any, *parts: Sequence[Any]) -> list[Any]:
        if isinstance(shared, Partial) and shared.func is self._light:
            return [shared(parts[0][0])]
        return super().map(program, shared, *parts)

    def gather(self, parts: Sequence[Any]) -> Any:
        return parts[0]


def cpu_options(machine: Any) -> Options:
    size = sum(leaf.size for leaf in jax.tree.leaves(machine))
    return _SMALL_OPTIONS if size <= _SMALL_MACHINE else _LARGE_OPTIONS


def laid_out(tree: _Tree, n_devices: int, *, split: bool) -> _Tree:
    """Whole on every device or, with `split`, shared out by the last axis where that divides."""

    def place(leaf: jax.Array) -> jax.Array:
        is_split = split and leaf.ndim and leaf.shape[-1] % n_devices == 0
        axes = [None] * (leaf.ndim - 1) + [*devices.mesh().axis_names] if is_split else []
        sharding = NamedSharding(devices.mesh(), PartitionSpec(*axes))
        if isinstance(leaf, jax.core.Tracer):
            return jax.lax.with_sharding_constraint(leaf, sharding)
        return jax.device_put(leaf, sharding)

    return tree if n_devices == 1 else jax.tree.map(place, tree)
