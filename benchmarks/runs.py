"""One benchmark run: a function called in a process of its own."""

import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Run:
    """`function` is "module:name". It takes `arguments` and returns a flat dict of figures."""

    case: str
    contender: str
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)

    def execute(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "result.json")
            process = subprocess.run(
                [
                    sys.executable,
                    "-m",
                    "benchmarks.runs",
                    self.function,
                    json.dumps(self.arguments),
                    result,
                ],
                env=os.environ | self.environment,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                lines = process.stderr.strip().splitlines()
                return {"failed": lines[-1] if lines else f"exit status {process.returncode}"}
            return json.loads(result.read_text())


def _work(function: str, arguments: str, result: str) -> None:
    module, name = function.split(":")
    figures = getattr(importlib.import_module(module), name)(**json.loads(arguments))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    Path(result).write_text(json.dumps(figures | {"peak GB": peak / 1e9}))


if __name__ == "__main__":
    _work(*sys.argv[1:])
