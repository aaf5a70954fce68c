"""The options of `compare` that ask for a quantum verdict, checked before any read is paid for."""

import os
from typing import NamedTuple

import numpy as np

from stoqjax.arrays import positive_number
from stoqjax.dwave.adapter.schedules import EnergyScales, read_energy_scales
from stoqjax.errors import InvalidInput

OPTIONS = "freeze_out", "schedule", "millikelvin", "scale"


class Request(NamedTuple):
    """What is None is to be fitted, or unknown."""

    s: float | None
    schedule: EnergyScales | None
    millikelvin: float | None
    scale: float | None

    @classmethod
    def of(
        cls,
        freeze_out: float | str | None = None,
        schedule: EnergyScales | str | os.PathLike[str] | None = None,
        millikelvin: float | None = None,
        scale: float | None = None,
    ) -> "Request | None":
        """None if the classical verdict is all that is wanted."""
        if isinstance(freeze_out, bool) or (isinstance(freeze_out, str) and freeze_out != "fit"):
            raise InvalidInput(f"freeze_out must be 'fit' or a point s, not {freeze_out!r}")
        s = None if isinstance(freeze_out, str) else freeze_out
        if s is not None and (schedule is None or millikelvin is None):
            raise InvalidInput("a given freeze_out point needs the schedule and millikelvin")
        if millikelvin is not None and schedule is None:
            raise InvalidInput("millikelvin needs the schedule of A(s) and B(s)")
        if freeze_out is None and schedule is None:
            if scale is not None:
                raise InvalidInput("scale belongs to the quantum verdict; give freeze_out too")
            return None
        scales = None if schedule is None else _checked(schedule)
        if scales and s is not None and not scales.at(s)[1]:
            raise InvalidInput(f"B is 0 at s = {s}, so the problem plays no part; give a later s")
        return cls(
            None if s is None else float(s),
            scales,
            None if millikelvin is None else positive_number(millikelvin, "millikelvin"),
            None if scale is None else positive_number(scale, "scale"),
        )

    def check_sampling(self, correction: object) -> None:
        """For reads of `dwave.sample`."""
        if correction:
            raise InvalidInput(
                "corrected reads are not the annealer's, so they have no freeze-out point; "
                "take them with sweeps=0"
            )
        if self.scale is not None:
            raise InvalidInput("reads of dwave.sample know their own scale; leave scale out")


def _checked(schedule: EnergyScales | str | os.PathLike[str]) -> EnergyScales:
    if isinstance(schedule, str | os.PathLike):
        schedule = read_energy_scales(schedule)
    if not isinstance(schedule, EnergyScales):
        raise InvalidInput(
            "schedule must be a CSV file of s, A and B, or the result of read_energy_scales, not "
            f"{schedule!r:.60}; points (time, s) are an anneal_schedule"
        )
    s, a, b = (np.asarray(column, float) for column in schedule)
    if len(s) < 2 or min(a.min(), b.min()) < 0 or np.any(np.diff(b) < 0) or b[0] == b[-1]:
        raise InvalidInput("in a schedule B must rise with s, and neither A nor B be negative")
    return EnergyScales(s, a, b)
