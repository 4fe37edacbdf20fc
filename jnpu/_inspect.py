"""`jnpu.plan`: reads the plans out of a traced call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._errors import ArgumentError
from ._plan.plan import Plan
from ._walk.trace import split_call, trace
from .ops._op import Call, op_p


def plans(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Plan]:
    """The plan of every jnpu op in a call.

    Args:
        fn: a function that calls `jnpu.ops`, or an emulated one.
        args, kwargs: its arguments. Nothing is computed, so arrays can be `jax.ShapeDtypeStruct`s.

    Example:
        >>> import jax, jnpu
        >>> emulated = jnpu.emulate(lambda x: (x * x).sum(), jnpu.Device("ascend950"))
        >>> [plan.op for plan in jnpu.plans(emulated, jax.ShapeDtypeStruct((9,), "float32"))]
        ['mul', 'sum']
    """
    # A NumPy scalar is bound, not traced, because an op treats it otherwise than a 0-d array.
    scalars = {i: arg for i, arg in enumerate(args) if isinstance(arg, np.generic)}

    def call(fn: Callable[..., Any], /, *traced: Any, **kwargs: Any) -> Any:
        return fn(*(scalars.get(i, arg) for i, arg in enumerate(traced)), **kwargs)

    frame = trace(*split_call(call, (fn, *args), kwargs)).frame
    ops = [node for node in frame.walk() if node.eqn.primitive is op_p]
    return [Call.of(node.inputs, node.params).plan() for node in ops]


def plan(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """How the chip computes one op: the engine, the dtypes and the orders of addition.

    Args:
        op: a function of `jnpu.ops`.
        args, kwargs: its arguments. Nothing is computed, so arrays can be `jax.ShapeDtypeStruct`s.

    Example:
        >>> import jax, jnpu
        >>> x = jax.ShapeDtypeStruct((1, 40000), "float32")
        >>> jnpu.plan(jnpu.ops.sum, x, -1, device=jnpu.Device("ascend910b", level=3)).order.span
        16384
    """
    found = plans(op, *args, **kwargs)
    if len(found) > 1:  # A precision mode puts casts round the op.
        found = [one for one in found if one.op != "cast" or not one.device.precision]
    if len(found) != 1:
        raise ArgumentError(
            f"jnpu.plan takes one op of jnpu.ops, but this call has {len(found)}. Use jnpu.plans."
        )
    return found[0]
