"""Runs an op between the casts that a precision mode puts round it."""

import numpy as np
from jax import Array

from .._dtypes import BF16, F32, Spec
from .._errors import Error
from .._plan.precision import LOWERED, running_dtype
from .._plan.routing import Route
from ._elementwise import Elementwise
from ._op import Arrays, Context, Op, Specs


def _retyped(operands: Specs, dtype: np.dtype) -> list[Spec]:
    return [Spec(x.shape, dtype) if x.dtype in LOWERED else x for x in operands]


def _result_dtype(op: Op, context: Context, operands: Specs) -> np.dtype:
    """What the op gives in the model as written."""
    try:
        return op.check(context.device, operands).output.dtype
    except Error:
        # The chip has no kernel for the model's dtype, so only the lowered op can be asked.
        has_bfloat16_only = {x.dtype for x in operands if x.dtype in LOWERED} == {BF16}
        return getattr(op, "dtype", None) or (BF16 if has_bfloat16_only else F32)


def _cast(context: Context, x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else Elementwise("cast", dtype).bind(context.without_key(), x)


def call_lowered(op: Op, context: Context, operands: Arrays) -> Array:
    """The result has the dtype that it would have without the mode."""
    device = context.device
    specs = [Spec(x.shape[context.mapped :], x.dtype) for x in operands]
    if op.retyped(F32) is None:
        return op.bind(context, *operands)
    given = [x.dtype for x in specs if x.dtype in LOWERED]
    wanted = _result_dtype(op, context, specs) if given else op.check(device, specs).output.dtype

    def route_in(dtype: np.dtype) -> Route:
        return (op.retyped(dtype) or op).check(device, _retyped(specs, dtype)).route

    written = given[0] if given else wanted
    running = running_dtype(written, device, route_in)
    if running == written:
        return op.bind(context, *operands)
    lowered = [_cast(context, x, running) if x.dtype in LOWERED else x for x in operands]
    result = (op.retyped(running) or op).bind(context, *lowered)
    if result.dtype in LOWERED:  # As from a division of integers.
        result = _cast(context, result, running)
    return _cast(context, result, wanted)
