"""One column's arithmetic, on the host or, for a large bond, on an accelerator."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from stoqjax.arrays import Array
from stoqjax.runtime.hardware import hardware
from stoqjax.runtime.programs import Program

# Below this bond a column's launches take longer than its arithmetic does on the host.
DEVICE_BOND = 96

Site = Float[Array, "left bit right"]


class Step:
    """A function that suits NumPy and JAX alike. It is compiled only for bonds of full size."""

    def __init__(self, function: Callable[..., Any], static: tuple[int, ...] = ()) -> None:
        self._function, self._program = function, Program(function, static=static)

    def at(self, bond: int) -> Callable[..., Any]:
        """The function for a sweep with this bond. Its first argument is the column's `Site`."""
        if hardware().is_cpu or bond < DEVICE_BOND:
            return self._function

        def placed(site: Site, *arguments: Any) -> Any:
            if site.shape[0] != bond or site.shape[2] != bond:
                return self._function(*jax.device_get((site, *arguments)))
            with jax.enable_x64(True), jax.default_matmul_precision("highest"):
                return self._program(site, *arguments)

        return placed


def aligned(sites: list[Site], operators: list[np.ndarray]) -> list[Site]:
    """A site for each column: the identity where no node enters."""
    remaining, found, bond = iter(sites), [], 1
    for operator in operators:
        found.append(next(remaining) if operator.shape[1] > 1 else np.eye(bond)[:, None])
        bond = found[-1].shape[2]
    return found


def applied(site: Site, operator: Array) -> Site:
    """The operator times the site, with their bonds fused."""
    left, entering, leaving, _ = operator.shape
    product = operator.reshape(left, 1, entering, -1).mT @ site[None]
    return product.reshape(left * len(site), leaving, -1)
