"""Run stoqjax beside its peers: `python -m benchmarks [SUITE ...]`.

A suite is a module of `benchmarks.suites` with a list `RUNS`.
"""

import argparse
import importlib
import json
import pkgutil
import re
from pathlib import Path

from benchmarks import report, suites


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(known)}; default all")
    parser.add_argument("--only", default="", help="a pattern that 'CASE CONTENDER' must contain")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(known):
        parser.error(f"unknown suite {unknown.pop()!r}; choose from {', '.join(known)}")

    results: dict[str, list[dict]] = {}
    for suite in options.suites or known:
        for run in importlib.import_module(f"benchmarks.suites.{suite}").RUNS:
            if re.search(options.only, f"{run.case} {run.contender}"):
                row = {"case": run.case, "contender": run.contender} | run.execute()
                print(json.dumps(row), flush=True)
                results.setdefault(suite, []).append(row)

    report.write(options.out, results)


if __name__ == "__main__":
    main()
