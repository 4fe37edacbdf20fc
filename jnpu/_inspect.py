"""`jnpu.plan`: reads the plans out of a traced call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._errors import ArgumentError
from ._plan.plan import Plan
from ._walk.trace import split_call, trace
from .ops._primitive import Op


def plans(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Plan]:
    """The plan of every jnpu op in `fn(*args, **kwargs)`, which may be an emulated function.

    Nothing is computed, so arrays can be `jax.ShapeDtypeStruct`s.
    """
    # A NumPy scalar is bound, not traced, because an op treats it otherwise than a 0-d array.
    bound = {i: arg for i, arg in enumerate(args) if isinstance(arg, np.generic)}

    def call(*traced: Any, **kwargs: Any) -> Any:
        return traced[0](*(bound.get(i, arg) for i, arg in enumerate(traced[1:])), **kwargs)

    nodes = trace(*split_call(call, (fn, *args), kwargs)).frame.walk()
    return [
        op.plan(node.inputs, node.params)
        for node in nodes
        if isinstance(op := node.eqn.primitive, Op)
    ]


def plan(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """How the chip computes `op(*args, **kwargs)`: the engine, the dtypes and the order of additions.

    Nothing is computed, so arrays can be `jax.ShapeDtypeStruct`s.
    """
    found = plans(op, *args, **kwargs)
    if len(found) != 1:
        raise ArgumentError(
            f"jnpu.plan takes one op of jnpu.ops, but this call has {len(found)}. Use jnpu.plans."
        )
    return found[0]
