"""The result of `dwave.compare`: as fields, as text and as JSON."""

import json
import math
import os
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from stoqjax.dwave.reads.correlation import Correlations
from stoqjax.dwave.reads.distances import Distance, MomentTable
from stoqjax.sampling import Samples
from stoqjax.stats import Estimate
from stoqjax.storage import replacing, storable


@storable
@dataclass(frozen=True, repr=False)
class Comparison:
    """How far reads are from a machine's distribution. What could not be measured is None.

    `beta` is relative to the machine, so 1 is right. It is the first of `betas`, which holds each
    estimator's value. `device_beta` is in the sampler's own units. `is_boltzmann` asks for any
    temperature, while `distances` and `moments` refer to the machine's unless they say otherwise.
    Times are for one effective sample. `samples` keeps the reads that `compare` took itself.
    """

    source: str
    simulated: bool
    reads: int
    effective_reads: float
    beta: Estimate[float]
    betas: dict[str, Estimate[float]]
    is_boltzmann: bool
    p_value: float | None
    reason: str
    distances: dict[str, Distance]
    moments: MomentTable | None
    correlations: Correlations
    device_beta: Estimate[float] | None = None
    broken_fraction: float | None = None
    qpu_seconds: float | None = None
    seconds_per_sample: float | None = None
    own_seconds_per_sample: float | None = None
    samples: Samples | None = None

    @property
    def verdict(self) -> str:
        return "consistent with Boltzmann" if self.is_boltzmann else "not Boltzmann"

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Strict JSON, without the reads and with null for infinity; also written to `path`."""
        return as_json(self, path)

    def __str__(self) -> str:
        source = f"{self.source} (a simulation, not a real QPU)" if self.simulated else self.source
        rows = {"Verdict": f"{self.verdict}: {self.reason}"}
        rows |= {f"Beta by {name}": str(beta) for name, beta in self.betas.items()}
        rows |= {
            name.capitalize(): f"{value:.2g}, noise floor {floor:.2g}"
            for name, (value, floor) in self.distances.items()
        }
        figures = (
            ("Device beta", self.device_beta, "{}"),
            ("Reads with a broken chain", self.broken_fraction, "{:.1%}"),
            ("Correlation between reads", self.correlations.reads, "{}"),
            ("Correlation between jobs", self.correlations.jobs, "{}"),
            ("Scatter of jobs, ideally 1", self.correlations.job_scatter, "{}"),
            ("Effective reads", self.effective_reads, "{:,.0f}"),
            ("QPU time", self.qpu_seconds, "{:.3g} s"),
            ("Time per effective sample", self.seconds_per_sample, "{:.2g} s"),
            ("The same for stoqjax.sample", self.own_seconds_per_sample, "{:.2g} s"),
        )
        rows |= {name: form.format(value) for name, value, form in figures if value is not None}
        width = max(map(len, rows))
        lines = (f"  {name:<{width}}  {text}" for name, text in rows.items())
        return "\n".join([f"{self.reads:,} reads from {source}", *lines])

    __repr__ = __str__


def as_json(value: Any, path: str | os.PathLike[str] | None) -> str:
    text = json.dumps(_plain(value), indent=1, allow_nan=False)
    if path is not None:
        with replacing(path) as file:
            file.write(f"{text}\n".encode())
    return text


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        names = [entry.name for entry in fields(value) if entry.name != "samples"]
        names = ["verdict", *names] if isinstance(value, Comparison) else names
        value = {name: getattr(value, name) for name in names}
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: _plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
