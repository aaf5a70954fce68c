"""Numbered pieces of work, which a checkpoint lets a resumed call skip."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stoqjax.sampling.journal import Journal
from stoqjax.stats import Moments, Summary, summarise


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


def summarise_draws(draws: np.ndarray) -> Summary:
    """Of one quantity, from an array (draws, chains)."""
    halves = np.array_split(draws, 2)
    return summarise(*(Moments(len(h), h.mean(0)[None], len(h) * h.var(0)[None]) for h in halves))
