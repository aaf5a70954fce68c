"""What fixes a point's result, so that a checkpoint serves no other scan."""

import dataclasses
import functools
import numbers
from collections.abc import Mapping
from types import CodeType, FunctionType
from typing import Any

import jax
import numpy as np

from stoqjax.quantum.observables import evaluate
from stoqjax.runtime.checkpoints import fingerprint

_DEEPEST = 12


def identity(arguments: Mapping[str, Any]) -> str:
    """Of the arguments of `measure`. The budget is left out, so that a larger one may resume."""
    given, bits = arguments["observables"], np.zeros((arguments["hamiltonian"].n_sites, 1), np.int8)
    observables = dict(given or {})
    for name, one in observables.items():
        if callable(one) and not dataclasses.is_dataclass(one):
            program = jax.make_jaxpr(functools.partial(evaluate, (one,)))(bits)
            observables[name] = str(program), program.consts
    return fingerprint(_content({**arguments, "observables": observables, "max_updates": None}))


def _content(thing: Any, depth: int = 0) -> Any:
    """Lists of text, numbers and arrays. A formula is its code and the values that it refers to."""
    if isinstance(thing, np.ndarray | jax.Array):
        return [thing.shape, thing]
    if isinstance(thing, numbers.Real):
        return float(thing)
    if thing is None or isinstance(thing, str | bytes):
        return repr(thing)
    parts = _parts(thing) if depth < _DEEPEST else []
    return [
        getattr(thing, "__name__", type(thing).__name__),
        [_content(p, depth + 1) for p in parts],
    ]


def _parts(thing: Any) -> list[Any]:
    if dataclasses.is_dataclass(thing):
        return [getattr(thing, field.name, None) for field in dataclasses.fields(thing)]
    if isinstance(thing, Mapping):
        return list(thing.items())
    if isinstance(thing, list | tuple):
        return list(thing)
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, CodeType):
        return [thing.co_code, thing.co_consts, thing.co_names]
    if isinstance(thing, FunctionType):
        named = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        constants = [value for value in named if isinstance(value, numbers.Real | np.ndarray)]
        cells = [cell.cell_contents for cell in thing.__closure__ or ()]
        return [thing.__code__, thing.__defaults__, cells, constants]
    return []
