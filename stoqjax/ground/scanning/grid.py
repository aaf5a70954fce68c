"""The points of a scan, and what the user's functions make of each."""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stoqjax.errors import InvalidInput, TooLarge
from stoqjax.quantum import Hamiltonian, Sector
from stoqjax.quantum.observables import Order
from stoqjax.runtime.checkpoints import fingerprint
from stoqjax.runtime.random import Seed, fork, generator, key_of

MAX_POINTS = 1 << 20
# Arguments of `measure` that may be functions of the point, and those that may be parameters.
_DEPENDENT, _DIRECT = ("observables", "beta", "ones", "rtol", "atol"), ("beta", "ones")
_OF_SAMPLES = ("key", "rng", "sample")
_SEVERAL = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Value(NamedTuple):
    """What functions are `given`, what the table records, and how often that came earlier."""

    given: Any
    recorded: Any
    repeats: int = 0


class Point(NamedTuple):
    values: dict[str, Value]
    sample: int | None

    @property
    def label(self) -> str:
        """The same in any grid that holds the point, so that its random numbers are too."""
        own = (self.values[name] for name in sorted(self.values))
        return repr(([(_comparable(v.recorded), v.repeats) for v in own], self.sample))


class Grid:
    """Every combination of the `axes`, with the last changing fastest, and then each sample."""

    def __init__(
        self, seed: Seed, build: Any, values: Any, samples: int | None, options: dict[str, Any]
    ) -> None:
        if not callable(build) and not isinstance(build, Hamiltonian | Sector):
            raise InvalidInput(
                "build must be a function that gives the Hamiltonian, such as "
                "lambda h: sx.tfim(graph, h)"
            )
        if isinstance(options["observables"], Order):
            raise InvalidInput(
                "observables must map names to observables, such as {'m2': order(p)}"
            )
        self._seed, self.samples, self._options = seed, samples, options | {"hamiltonian": build}
        only = None if isinstance(values, Mapping) else _first_name(build)
        self.axes = {
            name: _axis(name, listed)
            for name, listed in (values if only is None else {only: values}).items()
        }
        if (count := math.prod(map(len, self.axes.values())) * (samples or 1)) > MAX_POINTS:
            raise TooLarge(f"the scan has {count:,} points; the limit is {MAX_POINTS:,}")
        self._direct = [name for name in _DIRECT if only is None and name in self.axes]
        if twice := [name for name in self._direct if options[name] is not None]:
            raise InvalidInput(f"{twice[0]} is given twice, in values and as an argument; drop one")
        offered = [*self.axes, *_OF_SAMPLES * bool(samples)]
        self._calls = (
            {"hamiltonian": _Call("build", build, offered, only)} if callable(build) else {}
        )
        self._calls |= {
            name: _Call(name, options[name], [*offered, "n_sites"], only)
            for name in _DEPENDENT
            if callable(options[name])
        }
        used = {name for call in self._calls.values() for name in call.names} | {*self._direct}
        if idle := [name for name in self.axes if name not in used]:
            raise InvalidInput(
                f"nothing depends on {idle[0]!r}; give build an argument of that name"
                + ", or scan a temperature as {'beta': values}" * (only is not None)
            )
        if samples and not used & set(_OF_SAMPLES):
            raise InvalidInput(
                "with samples, build needs an argument called rng or key, to draw the disorder from"
            )

    def points(self) -> list[Point]:
        samples = range(self.samples) if self.samples else [None]
        return [
            Point(dict(zip(self.axes, values, strict=True)), sample)
            for values in itertools.product(*self.axes.values())
            for sample in samples
        ]

    def insert(self, name: str, value: float) -> None:
        """Add a value to an axis of numbers, which is then in ascending order."""
        self.axes[name] = sorted([*self.axes[name], Value(value, value)], key=lambda v: v.recorded)

    def arguments(self, point: Point) -> dict[str, Any]:
        """Those of `measure`. A sample's disorder comes from one key at every point."""
        known = {name: value.given for name, value in point.values.items()}
        found = self._options | {name: known[name] for name in self._direct}
        for name, call in self._calls.items():
            if point.sample is not None:
                seed = fork(fork(self._seed, 1), point.sample)
                known |= {"rng": generator(seed), "sample": point.sample}
                known |= {"key": key_of(seed)} if "key" in call.names else {}
            if name != "hamiltonian":
                known["n_sites"] = known.get("n_sites", found["hamiltonian"].n_sites)
            found[name] = call(known)
            if not isinstance(built := found["hamiltonian"], Hamiltonian | Sector):
                raise InvalidInput(f"build must give a Hamiltonian, not a {type(built).__name__}")
        words = np.frombuffer(bytes.fromhex(fingerprint(point.label)), "<u4")
        return found | {"key": key_of(fork(fork(self._seed, 0), words[0], words[1]))}


class _Call:
    """A user's function, which is handed what it names. The `only` parameter may have any name."""

    def __init__(self, what: str, function: Callable, offered: list[str], only: str | None) -> None:
        self._function, self._keywords, self._leading = function, dict[str, str](), list[str]()
        for own in _parameters(function):
            is_needed = own.default is own.empty and own.kind not in _SEVERAL
            is_first = only is not None and only not in self.names and _is_open(own)
            if own.kind == own.VAR_KEYWORD:
                self._keywords |= {name: name for name in offered if name not in self.names}
            elif own.name in offered or (is_first and own.name not in _OF_SAMPLES):
                name = own.name if own.name in offered else str(only)
                if own.kind in (own.POSITIONAL_ONLY, own.VAR_POSITIONAL):
                    self._leading.append(name)
                else:
                    self._keywords[own.name] = name
            elif is_needed:
                hint = "; give samples= for disorder" * (own.name in _OF_SAMPLES)
                raise InvalidInput(
                    f"{what} has the argument {own.name!r}, which is not among {offered}{hint}"
                )

    @property
    def names(self) -> list[str]:
        return [*self._leading, *self._keywords.values()]

    def __call__(self, known: Mapping[str, Any]) -> Any:
        keywords = {own: known[name] for own, name in self._keywords.items()}
        return self._function(*(known[name] for name in self._leading), **keywords)


def _parameters(function: Callable) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # Built-in functions may have no signature.
        return [inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY)]


def _is_open(own: inspect.Parameter) -> bool:
    """Not a keyword with a default, which is what `functools.partial` makes of a fixed one."""
    return own.kind != own.KEYWORD_ONLY or own.default is own.empty


def _first_name(build: Any) -> str:
    listed = _parameters(build) if callable(build) else []
    names = (
        p.name
        for p in listed
        if _is_open(p) and p.kind not in _SEVERAL and p.name not in _OF_SAMPLES
    )
    return next(names, "value")


def _axis(name: object, values: Any) -> list[Value]:
    if not isinstance(name, str) or name in _OF_SAMPLES:
        raise InvalidInput(f"a parameter needs a name other than {_OF_SAMPLES}, not {name!r}")
    listed = values.tolist() if getattr(values, "ndim", 2) < 2 else values
    if isinstance(listed, str | Mapping) or not isinstance(listed, Iterable):
        raise InvalidInput(f"the values of {name} must be a list, not {values!r:.60}")
    if not (given := list(itertools.islice(listed, MAX_POINTS + 1))):
        raise InvalidInput(f"the list of values of {name} is empty")
    try:
        recorded = [_plain(value) for value in given]
    except TypeError:  # Graphs and the like go by their place in the list.
        recorded = list(range(len(given)))
    seen, axis = Counter[Any](), []
    for pair in zip(given, recorded, strict=True):
        # Values that a label cannot tell apart, such as long seeds, count as repeats.
        axis.append(Value(*pair, seen[like := _comparable(pair[1])]))
        seen[like] += 1
    return axis


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError


def _comparable(value: Any) -> Any:
    """Ranges round differently, and 3 is 3.0."""
    return f"{value + 0.0:.13g}" if isinstance(value, int | float) else value
