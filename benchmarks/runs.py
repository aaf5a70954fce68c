"""One benchmark run: a function called in a process of its own."""

import contextlib
import importlib
import json
import os
import resource
import signal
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

    def execute(self, seconds: float | None = None) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "result.json")
            work = self.function, json.dumps(self.arguments), result
            words = [sys.executable, "-m", "benchmarks.runs", *work]
            status, output = run_process(words, self.environment, seconds)
            if status is None:
                return {"failed": f"not done in {seconds:.0f} s"}
            if status:
                return {"failed": (output.strip().splitlines() or [f"exit status {status}"])[-1]}
            return json.loads(result.read_text())


def run_process(
    words: list[Any], environment: dict[str, str], seconds: float | None
) -> tuple[int | None, str]:
    """The exit status, or None if time ran out, and the output. No descendant is left running."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            words, env=os.environ | environment, stdout=log, stderr=log, process_group=0
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return status, log.read()


def _work(function: str, arguments: str, result: str) -> None:
    module, name = function.split(":")
    figures = getattr(importlib.import_module(module), name)(**json.loads(arguments))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    Path(result).write_text(json.dumps(figures | {"peak GB": peak / 1e9}))


if __name__ == "__main__":
    _work(*sys.argv[1:])
