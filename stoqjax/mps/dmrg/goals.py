"""What a search is asked for, and what it finds."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from stoqjax.mps.dmrg.extrapolation import Values
from stoqjax.mps.states import MPS


class Reading(NamedTuple):
    """Numbers to take from the state, and the error `allowed` for given values.

    They are of about the size `spread`. It `is_neutral` if it joins no two sectors.
    """

    read: Callable[[MPS], Values]
    allowed: Callable[[Values], float]
    spread: float
    is_neutral: bool = True


class Goal(NamedTuple):
    """The errors allowed in the energy, in the readings, and in the state in the 2-norm.

    `identity` is whatever fixes those, for the checkpoint.
    """

    energy: Callable[[float], float]
    readings: Mapping[str, Reading] = {}
    distance: float = math.inf
    identity: Any = None

    @property
    def needs_state(self) -> bool:
        return bool(self.readings) or self.distance < math.inf


class Found(NamedTuple):
    """Values and errors by name, the energy's among them, and the error of the state."""

    estimates: dict[str, tuple[Values, Values]]
    distance: float
    bond: int
