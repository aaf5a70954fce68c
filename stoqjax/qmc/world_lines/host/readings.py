"""What every move is told, and what it reports."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from stoqjax.qmc.world_lines.ends import Ends
from stoqjax.qmc.world_lines.factors import Rows


class Setting(NamedTuple):
    """`sites` are those of each group. Operators are read between `margin` and `1 - margin`.

    If it `is_even`, flipping all nodes keeps the weight. `reach` is a time in which little happens.
    """

    n_sites: int
    sites: Rows
    ends: Ends
    keeps_ones: bool
    is_even: bool
    floor: float
    slice_times: Float[np.ndarray, " slices"]
    margin: float
    reach: float


class Reading(NamedTuple):
    """At a total time T the path has the weight `T**events * exp(-T * potential)`.

    So `potential - events / T` estimates the energy above the floor. `noises` have a mean of 0.
    """

    potential: float
    events: int
    noises: tuple[float, float, float]
