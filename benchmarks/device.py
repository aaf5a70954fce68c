"""Test and time stoqjax on this machine's accelerator, and write a report, within ten minutes."""

import argparse
import importlib
import os
import re
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.runs import Run, run_process

ROOT = Path(__file__).parent.parent
TESTS_SHARE, RUN_SHARE = 0.5, 0.1
# The suite and a pattern of 'CASE CONTENDER', in the order in which time is given out. A peer that
# is not installed is reported as failed.
CHOSEN = [
    ("ground_state", r"^Ising (12x12|6x6 to 1e-4) stoqjax, seed 0"),
    ("training", r"^784x500, sweeps"),
    ("exact", r"20x20"),
    ("gibbs", r"(?i)pegasus"),
    ("variational", r"^Translations.*seed 0"),
    ("ground_state", r"^Ising 32x32|^Heisenberg 10x10 stoqjax, seed 0"),
    ("wide", r""),
]


def run_tests(seconds: float) -> dict[str, object]:
    workers = min(8, os.cpu_count() or 1)
    start, words = time.perf_counter(), [sys.executable, "-m", "pytest", "-n", str(workers), ROOT]
    status, output = run_process(words, {}, seconds)
    lines = output.strip().splitlines() or [""]
    failures = "; ".join(line for line in lines if line.startswith(("FAILED", "ERROR")))
    outcome = {0: "passed", None: "out of time"}.get(status, "failed")
    figures = {"outcome": outcome, "seconds": time.perf_counter() - start}
    return figures | {"last line": lines[-1], "failures": failures}


def chosen_runs() -> list[tuple[str, Run]]:
    return [
        (suite, run)
        for suite, pattern in CHOSEN
        for run in importlib.import_module(f"benchmarks.suites.{suite}").RUNS
        if re.search(pattern, f"{run.case} {run.contender}")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.device", description=__doc__)
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks" / "results")
    options = parser.parse_args()
    # Several processes share the card.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    seconds = 60 * options.minutes
    end = time.monotonic() + seconds
    results, skipped = {"tests": [run_tests(TESTS_SHARE * seconds)]}, []
    for suite, run in chosen_runs():
        row = {"case": run.case, "contender": run.contender}
        if (left := end - time.monotonic()) < 5:
            skipped.append(row | {"suite": suite})
        else:
            results.setdefault(suite, []).append(row | run.execute(min(left, RUN_SHARE * seconds)))
    report.write(options.out, results | ({"left out for lack of time": skipped} if skipped else {}))
    sys.exit(results["tests"][0]["outcome"] != "passed")


if __name__ == "__main__":
    main()
