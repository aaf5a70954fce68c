"""Derivatives of any order, in either mode, of a function whose loops JAX cannot transpose.

Give the function f and its gradient, `g(x, c) = d(c . f)/dx`. Both need only forward mode. Every
derivative is then the form `c . D^k f(x)[t_1, ..., t_k]` with one of its slots left open: the
derivatives of f if that is `c`, and those of g if it is a `t`. Differentiating adds a slot, and
transposing opens another.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from stoqjax.arrays import Array


class Smooth(NamedTuple):
    """`value(x, fixed)` of shape `shape`, and `gradient(x, fixed, c)`.

    Under `vmap`, they are vectorised over `group` rows at a time.
    """

    value: Callable[[Array, Array], Array]
    gradient: Callable[[Array, Array, Array], Array]
    shape: tuple[int, ...]
    group: int


def directional(function: Smooth, x: Array, fixed: Array, tangent: Array) -> jax.Array:
    """The derivative of `function.value` along `tangent`."""
    return _form.bind(x, fixed, tangent, function=function, has_weights=False)


def map_rows(function: Callable[[Any], Any], rows: Any, group: int) -> Any:
    """`lax.map` in vectorised groups. The last is padded, so the function compiles only once."""
    count = len(jax.tree.leaves(rows)[0])
    if group == 1 or count <= 1:
        return lax.map(function, rows)
    n_groups = -(-count // group)
    group = -(-count // n_groups)

    def grouped(array: Array) -> jax.Array:
        padding = jnp.broadcast_to(array[-1:], (n_groups * group - count, *array.shape[1:]))
        return jnp.concatenate([array, padding]).reshape(n_groups, group, *array.shape[1:])

    results = lax.map(jax.vmap(function), jax.tree.map(grouped, rows))
    return jax.tree.map(lambda x: x.reshape(len(x) * group, *x.shape[2:])[:count], results)


# Its operands are x, the fixed argument, the weights c if `has_weights`, and the tangents.
_form = Primitive("multilinear_derivative")


def _evaluate(x: Array, fixed: Array, *slots: Array, function: Smooth, has_weights: bool) -> Array:
    def derivative(tangents: Sequence[Array], x: Array) -> Array:
        if tangents:
            along = jnp.asarray(x, float), jnp.asarray(tangents[0], float)
            return jax.jvp(partial(derivative, tangents[1:]), along[:1], along[1:])[1]
        return function.gradient(x, fixed, slots[0]) if has_weights else function.value(x, fixed)

    return derivative(slots[has_weights:], x)


def _shape(x: Any, *_: Any, function: Smooth, has_weights: bool) -> Any:
    return x.update(shape=x.shape if has_weights else function.shape, weak_type=False)


def _differentiate(primals: Any, tangents: Any, **options: Any) -> tuple[Array, Array]:
    terms = []
    for place, tangent in enumerate(tangents):
        if not isinstance(tangent, ad.Zero) and place != 1:
            changed = [*primals[:place], tangent, *primals[place + 1 :]]
            terms.append(_form.bind(*(changed if place else [*primals, tangent]), **options))
    value = _form.bind(*primals, **options)
    return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)


def _transpose(
    cotangent: Any, x: Array, fixed: Array, *slots: Any, function: Smooth, has_weights: bool
) -> list[Array | None]:
    is_open = [ad.is_undefined_primal(slot) for slot in slots]
    others = [slot for slot in slots if not ad.is_undefined_primal(slot)]
    cotangent = ad.instantiate_zeros(cotangent)
    others = [*others, cotangent] if has_weights else [cotangent, *others]
    opens_weights = has_weights and is_open[0]
    result = _form.bind(x, fixed, *others, function=function, has_weights=not opens_weights)
    return [None, None, *(result if opened else None for opened in is_open)]


def _vectorise(
    operands: Any, axes: Any, *, function: Smooth, has_weights: bool
) -> tuple[Array, int]:
    count = next(
        np.shape(x)[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None
    )
    rows = [batching.bdim_at_front(x, axis, count) for x, axis in zip(operands, axes, strict=True)]

    def over_rows(one: Callable[..., Array]) -> Callable[..., Array]:
        return lambda *given: map_rows(lambda row: one(*row), given, function.group)

    shape = count, *function.shape
    many = Smooth(over_rows(function.value), over_rows(function.gradient), shape, 1)
    return _form.bind(*rows, function=many, has_weights=has_weights), 0


_form.def_impl(lambda *operands, **options: jax.device_put(_evaluate(*operands, **options)))
_form.def_abstract_eval(_shape)
mlir.register_lowering(_form, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_form] = _differentiate
ad.primitive_transposes[_form] = _transpose
batching.primitive_batchers[_form] = _vectorise
