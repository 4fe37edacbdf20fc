"""Recognises the calls that `//` and `%` of integer arrays trace to."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .frames import Frame, Node


@functools.cache
def _library_steps(name: str) -> list[str]:
    program = jax.make_jaxpr(getattr(jnp, name))(np.zeros(2, np.int32), np.int32(2))
    (call,) = Frame(program).nodes
    return _step_names(call)


def _step_names(call: Node) -> list[str]:
    assert call.callee is not None
    ignored = ("convert_element_type", "broadcast_in_dim", "pvary", "reshard")
    return [node.name for node in call.callee.walk() if node.name not in ignored]


def integer_division(call: Node) -> str | None:
    """The primitive, "div" or "rem", that the call equals where no operand is negative."""
    name: Any = call.params.get("name")
    primitive = {"floor_divide": "div", "remainder": "rem"}.get(name)
    if primitive is None or call.callee is None or len(call.inputs) != 2:
        return None
    return primitive if _step_names(call) == _library_steps(name) else None
