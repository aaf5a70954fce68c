"""Run stoqjax beside its peers: `python -m benchmarks [SUITE ...]`.

A suite is a module of `benchmarks.suites` with a list `RUNS`, and perhaps a function `summary` of
their rows.
"""

import argparse
import importlib
import json
import pkgutil
import re
from dataclasses import replace
from pathlib import Path

from benchmarks import report, suites


def main() -> None:
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(known)}; default all")
    parser.add_argument("--only", default="", help="a pattern that 'CASE CONTENDER' must contain")
    parser.add_argument("--runs", type=int, help="calibration: the seeded runs of each family")
    parser.add_argument("--seconds", type=float, help="qmc: a longer call of ours is scaled")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(known):
        parser.error(f"unknown suite {unknown.pop()!r}; choose from {', '.join(known)}")

    given = {"calibration": {"runs": options.runs}, "qmc": {"seconds": options.seconds}}
    results: dict[str, list[dict]] = {}
    for suite in options.suites or known:
        module = importlib.import_module(f"benchmarks.suites.{suite}")
        for run in module.RUNS:
            if re.search(options.only, f"{run.case} {run.contender}"):
                changes = {
                    k: v for k, v in given.get(suite, {}).items() if v and k in run.arguments
                }
                figures = replace(run, arguments=run.arguments | changes).execute()
                row = {"case": run.case, "contender": run.contender} | figures
                print(json.dumps(row), flush=True)
                results.setdefault(suite, []).append(row)
        if hasattr(module, "summary") and (lines := module.summary(results.get(suite, []))):
            results[f"{suite}, summary"] = lines

    report.write(options.out, results)


if __name__ == "__main__":
    main()
