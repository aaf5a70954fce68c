"""One number for each of 32 chains, as a vector that Numba keeps in registers.

A node's bits in those chains fill one word, which serves as the vector's mask. LLVM turns these
operations into whatever vector instructions the processor has.
"""

import math
from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from stoqjax.sampling.minima.terms import CHAINS

_WORD = ir.IntType(CHAINS)
_FLOATS, _INTEGERS, _MASK = (
    ir.VectorType(item, CHAINS) for item in (ir.FloatType(), ir.IntType(32), ir.IntType(1))
)
# It is 5 modulo 8, which gives a multiplicative generator its longest period.
_MULTIPLIER = 0x915F77F5
# The bits of the float 2**31.
_TOP = (127 + 31) << 23


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _FLOATS)


def _operation(typer: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], intrinsic(typer))


def _spread(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


@_operation
def spread(_: Any, value: Any) -> Any:
    """`value` in every lane."""
    return _LANES(types.float32), lambda _, builder, __, given: _spread(builder, *given)


@_operation
def load(_: Any, array: Any) -> Any:
    """The first 128 bytes of a contiguous array, as they are."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        data = context.make_array(array)(context, builder, given[0]).data
        return builder.load(builder.bitcast(data, _FLOATS.as_pointer()), align=4)

    return _LANES(array), build


@_operation
def store(_: Any, array: Any, lanes: Any) -> Any:
    """The inverse of `load`."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        data = context.make_array(array)(context, builder, given[0]).data
        builder.store(given[1], builder.bitcast(data, _FLOATS.as_pointer()), align=4)
        return context.get_dummy_value()

    return types.none(array, _LANES), build


@_operation
def add_where(_: Any, lanes: Any, word: Any, value: Any) -> Any:
    """Add `value` in the lanes whose bit of `word` is 1."""

    def build(_: Any, builder: Any, __: Any, given: Any) -> Any:
        lanes, word, value = given
        added = builder.fadd(lanes, _spread(builder, value))
        return builder.select(builder.bitcast(word, _MASK), added, lanes)

    return _LANES(_LANES, types.uint32, types.float32), build


@_operation
def add_entries(_: Any, lanes: Any, table: Any, start: Any, places: Any, factor: Any) -> Any:
    """`lanes + factor * table[start + places]`, for a contiguous table."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        lanes, array, start, places, factor = given
        data = builder.gep(context.make_array(table)(context, builder, array).data, [start])
        places = builder.fptosi(places, _INTEGERS)
        entries = ir.VectorType(context.get_value_type(table.dtype), CHAINS)(ir.Undefined)
        for lane in map(ir.IntType(32), range(CHAINS)):
            entry = builder.load(builder.gep(data, [builder.extract_element(places, lane)]))
            entries = builder.insert_element(entries, entry, lane)
        if isinstance(table.dtype, types.Integer):
            entries = builder.sitofp(entries, _FLOATS)
        return builder.fadd(lanes, builder.fmul(entries, _spread(builder, factor)))

    return _LANES(_LANES, table, types.int64, _LANES, types.float32), build


@_operation
def next_random(_: Any, random: Any) -> Any:
    """Step each lane's own generator. Its state is odd, and only its high bits matter."""

    def build(_: Any, builder: Any, __: Any, given: Any) -> Any:
        odd = builder.or_(builder.bitcast(given[0], _INTEGERS), _INTEGERS([1] * CHAINS))
        return builder.bitcast(builder.mul(odd, _INTEGERS([_MULTIPLIER] * CHAINS)), _FLOATS)

    return _LANES(_LANES), build


@_operation
def metropolis(_: Any, fields: Any, word: Any, random: Any, temperature: Any) -> Any:
    """The word of the lanes that flip, given what a 1 costs more than a 0 in each.

    A float's bits are its logarithm, interpolated between powers of 2. So the odds of a flip are
    within 7% of Metropolis's, which serves a search though it would not serve sampling.
    """

    def build(_: Any, builder: Any, __: Any, given: Any) -> Any:
        fields, word, random, temperature = given
        costs = builder.select(builder.bitcast(word, _MASK), builder.fneg(fields), fields)
        halved = builder.lshr(builder.bitcast(random, _INTEGERS), _INTEGERS([1] * CHAINS))
        logs = builder.bitcast(builder.sitofp(halved, _FLOATS), _INTEGERS)
        draws = builder.sitofp(builder.sub(_INTEGERS([_TOP] * CHAINS), logs), _FLOATS)
        scale = builder.fmul(temperature, ir.FloatType()(math.log(2) / 2**23))
        allowed = builder.fmul(draws, _spread(builder, scale))
        return builder.bitcast(builder.fcmp_ordered("<", costs, allowed), _WORD)

    return types.uint32(_LANES, types.uint32, _LANES, types.float32), build


@_operation
def lowest_one(_: Any, word: Any) -> Any:
    """The first lane whose bit is 1."""

    def build(_: Any, builder: Any, __: Any, given: Any) -> Any:
        return builder.cttz(given[0], ir.IntType(1)(0))

    return types.uint32(types.uint32), build
