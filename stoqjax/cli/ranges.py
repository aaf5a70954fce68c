"""Lists and ranges of numbers, and multiples of a symbol, as the command line writes them."""

import math
import re

import click
import numpy as np

from stoqjax.ground.scanning.grid import MAX_POINTS

_USUAL_COUNT = 7
_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?"


def parse_numbers(text: str, option: str) -> list[float]:
    """Numbers and ranges, joined by commas. `FIRST:LAST[:STEP]` includes both ends."""
    found: list[float] = []
    for part in text.split(","):
        try:
            first, *others = numbers = [float(word) for word in part.split(":")]
        except ValueError:
            numbers = []
        if not 0 < len(numbers) <= 3 or not all(map(math.isfinite, numbers)):
            raise click.UsageError(
                f"{option} takes finite numbers, as in 3, or 2.9,3,3.1, or 2.9:3.2, or with a step "
                f"2.9:3.2:0.05, not {text!r}"
            )
        found += _range(first, *others, name=f"{option} {part}") if others else [first]
    if len(set(found)) < len(found):
        raise click.UsageError(f"{option} {text} repeats a value")
    return found


def parse_whole_numbers(text: str, option: str) -> list[int]:
    """Here a range has the step 1, unless it states one."""
    stepped = (part + ":1" * (part.count(":") == 1) for part in text.split(","))
    numbers = parse_numbers(",".join(stepped), option)
    if not all(number.is_integer() for number in numbers):
        raise click.UsageError(f"{option} takes whole numbers, not {text!r}")
    return list(map(int, numbers))


def parse_multiple(text: str, symbol: str) -> float | None:
    """The factor of the symbol in text such as `L`, `-2L`, `L/2` or `2*L/3`, if it is such text."""
    form = rf"([+-]?)(?:({_NUMBER})\*?)?{symbol}(?:/({_NUMBER}))?"
    if not (found := re.fullmatch(form, text.replace(" ", ""), re.IGNORECASE)):
        return None
    divisor = float(found[3] or 1)
    return float(found[1] + (found[2] or "1")) / divisor if divisor else None


def _range(first: float, last: float, step: float | None = None, *, name: str) -> list[float]:
    step = abs(last - first) / (_USUAL_COUNT - 1) if step is None else abs(step)
    if not step or not 1 <= (steps := abs(last - first) / step + 1e-9) < MAX_POINTS:
        raise click.UsageError(
            f"{name} must be FIRST:LAST:STEP with a step that fits between them, at most "
            f"{MAX_POINTS:,} times"
        )
    values = first + math.copysign(step, last - first) * np.arange(int(steps) + 1)
    return [round(value, 10 - math.floor(math.log10(step))) + 0.0 for value in values.tolist()]
