"""Machines whose weights cancel each other too finely for float32."""

import jax
import numpy as np
from flax import struct

from stoqjax.errors import TooLarge
from stoqjax.storage import OPTIONAL


def is_x64() -> bool:
    return jax.dtypes.canonicalize_dtype(float) == np.float64


@struct.dataclass(repr=False)
class Precise:
    """A conversion sets `needs_x64`, and the machine then refuses to work outside that mode.

    Loading, tracing or recasting a machine builds one, so that is where it is checked.
    """

    needs_x64: bool | None = struct.field(
        pytree_node=False, default=None, kw_only=True, metadata=OPTIONAL
    )

    def __post_init__(self) -> None:
        self.check_precision()

    def check_precision(self) -> None:
        if self.needs_x64 and not is_x64():
            raise TooLarge(
                "this machine was converted in JAX's x64 mode, and its weights are too large for "
                "float32, which would blur its distribution; set JAX_ENABLE_X64=1 to use it"
            )
