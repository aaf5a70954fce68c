"""Whether a noisy series, such as the energy of a descent, has stopped changing."""

import numpy as np
from jaxtyping import Float

# A shorter series may not have left its starting point yet.
FEWEST_STEPS = 96


def has_levelled(
    values: Float[np.ndarray, " steps"], errors: Float[np.ndarray, " steps"], rtol: float
) -> bool:
    """Whether the means of the second quarter and of the last agree within `rtol`.

    The error of their difference counts against them, so noise alone never passes.
    """
    if len(values) < FEWEST_STEPS:
        return False
    size = len(values) // 4
    before, now = slice(size, 2 * size), slice(-size, None)
    doubt = np.linalg.norm([errors[before], errors[now]]) / size
    change = abs(values[before].mean() - values[now].mean())
    return bool(change + doubt <= rtol * abs(values[now].mean()))
