"""Functions of the host as operations that JAX can trace.

Outside `jit` they are called directly, unlike callbacks, so that their errors keep their types.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from stoqjax.errors import InvalidInput


@dataclass(frozen=True, eq=False)
class OnHost:
    """A `function` from NumPy arrays to real arrays of these `shapes`."""

    function: Callable[..., Sequence[Any]]
    shapes: Sequence[tuple[int, ...]]

    def __call__(self, *arrays: Any) -> list[jax.Array]:
        return _call.bind(*arrays, call=self, dtype=jnp.result_type(float))


def by_transpose(
    transpose: OnHost, known: Sequence[Any], tangents: Sequence[Any], shape: tuple[int, ...]
) -> jax.Array:
    """The linear function of the tangents that has `transpose(*known, cotangent)`."""
    return _linear.bind(*known, *tangents, transpose=transpose, count=len(known), shape=shape)[0]


def _run(*arrays: Any, call: OnHost, dtype: np.dtype) -> list[np.ndarray]:
    found = call.function(*map(np.asarray, arrays))
    return [np.asarray(a, dtype).reshape(s) for a, s in zip(found, call.shapes, strict=True)]


def _as_callback(*arrays: Any, call: OnHost, dtype: np.dtype) -> list[jax.Array]:
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in call.shapes]
    return jax.pure_callback(partial(_run, call=call, dtype=dtype), shapes, *arrays)


def _one_by_one(
    primitive: Primitive, arrays: Sequence[Any], axes: Sequence[int | None], **settings: Any
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    rows = [
        primitive.bind(
            *(
                a if axis is None else jax.lax.index_in_dim(a, row, axis, False)
                for a, axis in pairs
            ),
            **settings,
        )
        for row in range(next(a.shape[axis] for a, axis in pairs if axis is not None))
    ]
    return [jnp.stack(column) for column in zip(*rows, strict=True)], [0] * len(rows[0])


def _transposed(cotangents: list, *arrays: Any, transpose: OnHost, count: int, **_: Any) -> list:
    found = transpose(*arrays[:count], ad.instantiate_zeros(cotangents[0]))
    return [None] * count + [
        own.astype(a.aval.dtype) if ad.is_undefined_primal(a) else None
        for own, a in zip(found, arrays[count:], strict=True)
    ]


def _refuse_second(*_: Any, **__: Any) -> Any:
    raise InvalidInput(
        "expectation has no second derivatives; take differences of jax.grad, or measure a "
        "susceptibility, which is a second derivative of the free energy"
    )


def _refuse_forward(*_: Any, **__: Any) -> Any:
    raise InvalidInput(
        "the expectation of an array is differentiated in reverse mode only; use jax.jacrev, "
        "jax.vjp, or jax.grad of one number that is computed from it"
    )


_call, _linear = Primitive("stoqjax_on_host"), Primitive("stoqjax_by_transpose")
for _primitive in (_call, _linear):
    _primitive.multiple_results = True
    batching.primitive_batchers[_primitive] = partial(_one_by_one, _primitive)
    ad.primitive_jvps[_primitive] = _refuse_second
_call.def_impl(lambda *arrays, **settings: list(map(jnp.asarray, _run(*arrays, **settings))))
_call.def_abstract_eval(
    lambda *_, call, dtype: [jax.core.ShapedArray(shape, dtype) for shape in call.shapes]
)
mlir.register_lowering(_call, mlir.lower_fun(_as_callback, multiple_results=True), cacheable=False)
_linear.def_impl(_refuse_forward)
_linear.def_abstract_eval(
    lambda *_, shape, **__: [jax.core.ShapedArray(shape, jnp.result_type(float))]
)
mlir.register_lowering(_linear, _refuse_forward)
ad.primitive_transposes[_linear] = _transposed
