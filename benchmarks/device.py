"""Time stoqjax beside its peers on this machine's accelerator, and test it, within ten minutes.

The table comes first, and the core tests get the time that is left.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import references, report
from benchmarks.runs import Run, run_process
from benchmarks.suites.exact import X64
from benchmarks.suites.ground_state import OURS, task

ROOT = Path(__file__).parent.parent
CORE_TESTS = ["sampling/test_kernels.py", "sampling/test_tempering.py", "exact/test_enumeration.py"]
CORE_TESTS += ["training/test_gradients.py", "runtime/test_runner.py", "qmc/test_device.py"]
SUITES, PEERS = "benchmarks.suites.", "benchmarks.peers."


class Race(NamedTuple):
    """`ours` and the `peers`, by name, are functions with their arguments, and give `figure`."""

    case: str
    figure: str
    ours: tuple[str, dict[str, Any]]
    peers: dict[str, tuple[str, dict[str, Any]]]
    environment: dict[str, str] | None = None

    @property
    def is_rate(self) -> bool:
        return "/s" in self.figure


def races(small: bool) -> list[Race]:
    """A card needs thousands of chains and long calls. A rehearsal on a CPU has neither."""
    chains, scale, steps, side = (64, 0.2, 100, 12) if small else (4096, 100, 3000, 20)
    work, rate = {"chain_counts": [chains], "scale": scale}, f"M/s at {chains}"

    def sweeps(case: str, family: str, sizes: list[int]) -> Race:
        model = work | {"family": family, "sizes": sizes}
        thrml = PEERS + "gibbs:block_gibbs", model | {"library": "thrml"}
        return Race(case, rate, (SUITES + "gibbs:throughput", model), {"THRML": thrml})

    layers, fit = work | {"sizes": [784, 500]}, {"sweeps": 5, "steps": steps}
    grid, pegasus = {"family": "grid", "sizes": [side, side]}, 4 if small else 16
    ising = task([12, 12], False, 3.0, references.OPEN_12X12_ENERGY)
    lines, length = "benchmarks.world_lines:throughput", 4 if small else 16
    loops = {"model": "Heisenberg", "side": length, "beta": 16.0, "sweeps": steps // 3}
    return [
        sweeps(f"Gibbs, Pegasus P{pegasus}", "pegasus", [pegasus]),
        sweeps("Gibbs, torus 64x64", "torus", [64, 64]),
        Race(
            "Gibbs, RBM 784x500",
            rate,
            (SUITES + "gibbs:throughput", layers | {"family": "rbm"}),
            {"PyTorch": (PEERS + "gibbs:pytorch", layers)},
        ),
        Race(
            "Training 784x500, five sweeps",
            "rows/s",
            (SUITES + "training:throughput", fit),
            {"PyTorch": (PEERS + "rbm_training:torch_throughput", fit)},
        ),
        Race(
            f"log Z, grid {side}x{side}",
            "log Z s",
            (SUITES + "exact:ising", grid | {"everything": False}),
            {"cotengra": (PEERS + "contraction:cotengra_log_z", grid | {"on_card": True})},
            X64,
        ),
        Race(
            f"World lines, Heisenberg {length}x{length}",
            "sweeps/s",
            (lines, loops),
            {"the host's cores": (lines, loops | {"on_host": True})},
        ),
        Race("The README's job, with compiling", "seconds", (OURS, ising), {}),
    ]


def side_by_side(chosen: list[Race], end: float) -> list[dict[str, Any]]:
    """A contender may take twice its even share of the time, so long as the rest keep half."""
    left, rows = sum(1 + len(race.peers) for race in chosen), []
    for race in chosen:
        row: dict[str, Any] = {"case": race.case, "figure": race.figure}
        for name, (function, arguments) in ({"stoqjax": race.ours} | race.peers).items():
            seconds, left = 2 * (end - time.monotonic()) / (left + 1), left - 1
            run = Run(race.case, name, function, arguments, race.environment or {})
            found = run.execute(max(seconds, 1))
            column = "stoqjax" if name == "stoqjax" else "peer"
            row[column] = found.get(race.figure, f"failed: {found.get('failed')}")
            row |= {} if name == "stoqjax" else {"which is": name}
        if all(isinstance(row.get(column), float) for column in ("stoqjax", "peer")):
            row["stoqjax is faster by"] = (row["stoqjax"] / row["peer"]) ** (2 * race.is_rate - 1)
        print(row, flush=True)
        rows.append(row)
    return rows


def run_tests(seconds: float) -> dict[str, object]:
    workers, paths = min(8, os.cpu_count() or 1), [ROOT / "tests" / name for name in CORE_TESTS]
    start, words = time.perf_counter(), [sys.executable, "-m", "pytest", "-n", str(workers), *paths]
    status, output = run_process(words, {}, max(seconds, 1))
    lines = output.strip().splitlines() or [""]
    failures = "; ".join(line for line in lines if line.startswith(("FAILED", "ERROR")))
    outcome = {0: "passed", None: "out of time"}.get(status, "failed")
    figures = {"outcome": outcome, "seconds": time.perf_counter() - start}
    return figures | {"last line": lines[-1], "failures": failures}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--small", action="store_true", help="sizes for a rehearsal on a CPU")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results")
    options = parser.parse_args()
    # Several processes share the card.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    end = time.monotonic() + 60 * options.minutes
    rows = side_by_side(races(options.small), end)
    tests = run_tests(end - time.monotonic())
    report.write(options.out, {"side by side": rows, "tests": [tests]})
    is_whole = not any(str(cell).startswith("failed") for row in rows for cell in row.values())
    sys.exit(not is_whole or tests["outcome"] != "passed")


if __name__ == "__main__":
    main()
