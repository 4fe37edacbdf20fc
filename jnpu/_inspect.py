"""`jnpu.plan`: reads the plans out of a traced call."""

from collections.abc import Callable
from typing import Any

from ._errors import ArgumentError
from ._plan.plan import Plan
from ._walk.trace import split_call, trace
from .ops._primitive import Op


def plans(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Plan]:
    """The plan of every jnpu op in `fn(*args, **kwargs)`, which may be an emulated function.

    Nothing is computed, so arrays can be `jax.ShapeDtypeStruct`s.
    """
    nodes = trace(*split_call(fn, args, kwargs)).frame.walk()
    return [op.plan(node.inputs, node.params) for node in nodes if isinstance(op := node.eqn.primitive, Op)]


def plan(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """How the chip computes `op(*args, **kwargs)`: the engine, the dtypes and the order of additions.

    Nothing is computed, so arrays can be `jax.ShapeDtypeStruct`s.
    """
    found = plans(op, *args, **kwargs)
    if len(found) != 1:
        raise ArgumentError(f"jnpu.plan takes one op of jnpu.ops, but this call has {len(found)}. Use jnpu.plans.")
    return found[0]
