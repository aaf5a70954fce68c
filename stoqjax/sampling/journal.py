"""Checkpoints, as a journal of the chunks that a call has run.

Host decisions depend only on the results of chunks. A resumed call therefore starts from the top,
reads results from the journal while it has them, and ends bit for bit like an unbroken one.
"""

import hashlib
import os
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from stoqjax import storage
from stoqjax.errors import InvalidInput

SAVE_SECONDS = 30.0


class Journal:
    """Per run, in order of creation: a fingerprint, each chunk's request and result, the state."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path, self._runs, self._opened = path, [], 0
        if os.path.exists(path):
            content = storage.load(path)
            if not isinstance(content, dict) or "runs" not in content:
                raise InvalidInput(f"{path} is not a checkpoint; choose another path")
            self._runs = content["runs"]
        self.save()  # An unwritable path should fail now, not after hours of work.

    def open_run(self, *inputs: Any) -> int:
        """Number the next run. `inputs` are pytrees of whatever fixes its results."""
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(inputs):
            digest.update(np.asarray(leaf).tobytes())
        run, self._opened = self._opened, self._opened + 1
        if run == len(self._runs):
            self._runs.append((digest.hexdigest(), [], None))
        self._check(self._runs[run][0] == digest.hexdigest())
        return run

    def recall(self, run: int, chunk: int, request: Any) -> tuple[Any, Any]:
        """A chunk's result, or None; and the state after it, if it is the run's last."""
        _, chunks, state = self._runs[run]
        if chunk >= len(chunks):
            return None, None
        self._check(chunks[chunk][0] == request)
        return chunks[chunk][1], state if chunk == len(chunks) - 1 else None

    def record(self, run: int, request: Any, result: Any, state: Any) -> None:
        fingerprint, chunks, _ = self._runs[run]
        # One assignment, so that Ctrl-C cannot part a result from its state.
        self._runs[run] = fingerprint, [*chunks, (request, result)], state
        if time.monotonic() > self._next_save:
            self.save()

    def save(self) -> None:
        storage.save(self.path, {"runs": self._runs})
        self._next_save = time.monotonic() + SAVE_SECONDS

    def _check(self, matches: bool) -> None:
        if not matches:
            raise InvalidInput(
                f"the checkpoint {self.path} was made with another key, model, setting, device or "
                "version; delete it or choose another path"
            )


class Replay:
    """One run of a journal, or of none. `inputs` are pytrees of whatever fixes its results."""

    def __init__(self, journal: Journal | None, *inputs: Any) -> None:
        self._journal, self._count = journal, 0
        self._run = journal.open_run(*inputs) if journal else 0

    def __call__(self, request: Any, compute: Callable[[int], tuple[Any, Any]]) -> tuple[Any, Any]:
        """The next piece's result, and the state after it or None if later pieces are known."""
        number, self._count = self._count, self._count + 1
        if self._journal is None:
            return compute(number)
        result, state = self._journal.recall(self._run, number, request)
        if result is None:
            result, state = compute(number)
            self._journal.record(self._run, request, result, state)
        return result, state
