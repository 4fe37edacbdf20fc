"""Runs an op between the casts that a precision mode puts round it."""

import numpy as np
from jax import Array

from .._dtypes import BF16, F32, Spec
from .._plan.precision import LOWERED, as_written, running_dtype
from .._plan.routing import Route
from ._elementwise import Elementwise
from ._op import Arrays, Context, Op, Specs


def _retyped(operands: Specs, dtype: np.dtype) -> list[Spec]:
    return [Spec(x.shape, dtype) if x.dtype in LOWERED else x for x in operands]


def _cast(context: Context, x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else Elementwise("cast", dtype).bind(context.without_key(), x)


def call_lowered(op: Op, context: Context, operands: Arrays) -> Array:
    """The result has the dtype that it would have without the mode."""
    device = context.device
    specs = [Spec(x.shape[context.mapped :], x.dtype) for x in operands]
    if op.retyped(F32) is None:
        return op.bind(context, *operands)
    given = [x.dtype for x in specs if x.dtype in LOWERED]
    wanted = op.check(as_written(device), specs).output.dtype

    def route_in(dtype: np.dtype) -> Route:
        return (op.retyped(dtype) or op).check(device, _retyped(specs, dtype)).route

    written = given[0] if given else wanted
    running = running_dtype(written, device, route_in)
    must_raise_bfloat16 = written == F32 and BF16 in given and not device.soc.formats.bfloat16
    if running == written and not must_raise_bfloat16:
        return op.bind(context, *operands)
    lowered = [_cast(context, x, running) if x.dtype in LOWERED else x for x in operands]
    result = (op.retyped(running) or op).bind(context, *lowered)
    if result.dtype in LOWERED:  # As from a division of integers.
        result = _cast(context, result, running)
    return _cast(context, result, wanted)
