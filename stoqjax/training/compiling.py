"""The compiler's settings for training programs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax

from stoqjax.runtime.hardware import hardware

# A machine with up to so many parameters spends more time on compiling than on arithmetic.
_SMALL_MACHINE = 30_000
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 1}


class Compiled:
    """`jax.jit` with a static first argument, and a second that is a machine or starts with one.

    It is made on first use, so that import starts no device.
    """

    def __init__(self, function: Callable) -> None:
        self._jitted = cache(
            lambda is_small: jax.jit(
                function, static_argnums=0, compiler_options=_options(is_small)
            )
        )

    def __call__(self, *arguments: Any) -> Any:
        return self._suited(arguments[1])(*arguments)

    @contextmanager
    def ahead(self, *arguments: Any) -> Iterator[None]:
        """Compile for such arguments on another core, while the block runs."""
        lowered = self._suited(arguments[1]).lower(*arguments)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lowered.compile)
            yield

    def _suited(self, second: Any) -> Any:
        machine = second[0] if isinstance(second, tuple) else second
        return self._jitted(sum(leaf.size for leaf in jax.tree.leaves(machine)) <= _SMALL_MACHINE)


def _options(is_small: bool) -> dict[str, Any] | None:
    if not hardware().is_cpu:
        return None
    if not is_small:
        return _CPU_OPTIONS | {"xla_disable_hlo_passes": "cse_barrier_expander"}
    # Handing a small loop to other threads takes longer than running it.
    options = _CPU_OPTIONS | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
    # XLA's plain loop emitter compiles twice as quickly, but later versions do not have it.
    has_plain_emitter = jax.__version_info__ <= (0, 10, 2)
    return options | {"xla_cpu_use_fusion_emitters": False} if has_plain_emitter else options
