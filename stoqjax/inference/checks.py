"""Checks of the machine, and of data in which bits are missing."""

from typing import Any

import jax
import numpy as np

from stoqjax.arrays import Array, as_bits, is_traced
from stoqjax.errors import InvalidInput
from stoqjax.machines import HBM
from stoqjax.sampling.log_z import visible_rows


def n_visible_of(machine: Any) -> int:
    """The number of visible nodes of one concrete machine whose weights are all valid."""
    if not (hasattr(machine, "n_visible") and hasattr(machine, "offset")):
        hint = "; a fit holds its machine in .model" * hasattr(machine, "model")
        raise InvalidInput(f"expected a machine, not {type(machine).__name__}{hint}")
    if is_traced(machine):
        raise InvalidInput(
            "this function cannot be traced; inside jit, vmap or grad, use mean_field, "
            "free_energy or stoqjax.exact"
        )
    if np.ndim(machine.offset):
        raise InvalidInput("expected one machine, not a stack of them")
    for leaf in map(np.asarray, jax.tree.leaves(machine)):
        if not np.all(leaf > -np.inf if isinstance(machine, HBM) else np.isfinite(leaf)):
            raise InvalidInput("the machine has a weight that is NaN or infinite")
    return machine.n_visible


def with_gaps(data: Array, missing: Array, n_visible: int) -> tuple[np.ndarray, np.ndarray]:
    """Bits and the mask of the missing ones, which read 0, in one shape (..., n_visible)."""
    try:
        values = np.asarray(data.toarray() if hasattr(data, "toarray") else data)
        values = values if values.dtype.kind in "biuf" else values.astype(float)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"data must be a rectangular array of bits ({error})") from None
    mask = np.isnan(values) | (np.ma.getmask(data) if np.ma.isMaskedArray(data) else False)
    if missing is not None:
        marked = _checked_mask(missing, n_visible)
        try:
            values, mask = np.broadcast_arrays(values, mask | marked)
        except ValueError:
            raise InvalidInput(
                f"missing has shape {marked.shape}, which does not fit data of {values.shape}"
            ) from None
    # Whatever stands under the mask gives way to a value in the data's own coding.
    stand_in = 0 if mask.all() else values.flat[mask.argmin()]
    bits = visible_rows(np.where(mask, stand_in, values), n_visible)[0].reshape(mask.shape)
    return bits * ~mask, mask


def _checked_mask(missing: Array, n_visible: int) -> np.ndarray:
    fault = f"missing must be a mask of shape (..., {n_visible}), true where a bit is to be drawn"
    try:
        mask = as_bits(missing, "missing")
    except InvalidInput:
        raise InvalidInput(f"{fault}, and not a list of columns or other numbers") from None
    if mask.shape[-1:] != (n_visible,):
        raise InvalidInput(f"{fault}, not {mask.shape}")
    return mask != 0
