"""Timing a call that has a slower first run."""

import time
from collections.abc import Callable
from typing import Any

WARM_SECONDS = 0.2


def first_and_warm(function: Callable[[], Any]) -> tuple[float, float, Any]:
    """The seconds of the first call, the least of the later ones, and the result."""
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds[1:]) < WARM_SECONDS:
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:]), result
