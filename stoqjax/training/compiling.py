"""The compiler's settings for training programs."""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax

from stoqjax.sampling.tiles import on_cpu

# A machine with up to so many parameters spends more time on compiling than on arithmetic.
_SMALL_MACHINE = 30_000
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}


def compiled(function: Callable) -> Callable:
    """`jax.jit` with a static first argument, and a second that is a machine or starts with one.

    It is made on first use, so that import starts no device.
    """

    @cache
    def jitted(is_small: bool) -> Callable:
        return jax.jit(function, static_argnums=0, compiler_options=_options(is_small))

    def call(static: Any, first: Any, *others: Any) -> Any:
        machine = first[0] if isinstance(first, tuple) else first
        size = sum(leaf.size for leaf in jax.tree.leaves(machine))
        return jitted(size <= _SMALL_MACHINE)(static, first, *others)

    return call


def _options(is_small: bool) -> dict[str, Any] | None:
    if not on_cpu():
        return None
    if not is_small:
        return _CPU_OPTIONS
    # Handing a small loop to other threads takes longer than running it.
    options = _CPU_OPTIONS | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    # XLA's plain loop emitter compiles twice as quickly, but later versions do not have it.
    has_plain_emitter = jax.__version_info__ <= (0, 10, 2)
    return options | {"xla_cpu_use_fusion_emitters": False} if has_plain_emitter else options
