"""Every public function and command, first call and warm, on small, usual and large inputs."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time

import jax

from benchmarks.calls import CALLS
from benchmarks.runs import Run

SIZES = "small", "usual", "large"
# A longer call is not repeated, since compiling is a small part of it.
LONGEST_REPEATED = 5.0


def time_call(name: str) -> dict[str, object]:
    """Sizes run in one process, so only the smallest pays for imports that the call makes."""
    sizes, unit, build = CALLS[name]
    figures: dict[str, object] = {"sizes": f"{', '.join(map(str, sizes))} {unit}"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for label, size in zip(SIZES, sizes, strict=False):
            call = build(size)
            for state in ("first", "warm"):
                start = time.perf_counter()
                jax.block_until_ready(call())
                seconds = figures[f"{label} {state}"] = time.perf_counter() - start
                if seconds > LONGEST_REPEATED or name.startswith("stoqjax "):
                    break
    return figures


def time_import() -> dict[str, float]:
    """The median of five new processes that have already imported JAX, flax and optax."""
    script = "import time, jax, flax, optax; start = time.time(); import stoqjax"
    words = [sys.executable, "-c", f"{script}; print(time.time() - start)"]
    return {"seconds": statistics.median(float(subprocess.check_output(words)) for _ in range(5))}


RUNS = [Run("import", "stoqjax", "benchmarks.suites.wide:time_import")]
RUNS += [Run(name, "stoqjax", "benchmarks.suites.wide:time_call", {"name": name}) for name in CALLS]
