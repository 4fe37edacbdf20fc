"""Derivatives of the elementwise primitive. They stand apart because a transpose needs `sum`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._errors import UnmodelledOpError
from ._elementwise import compute, elementwise_p, total
from ._primitive import Launch
from ._reduce import unbroadcast


def scaled(launch: Launch, tangent: Array | None, factor: Array | float) -> Array | None:
    return None if tangent is None else compute(launch, "mul", tangent, factor)


def tangent_of(launch: Launch, name: str, result: Array, operands: Any, tangents: Any) -> Array:
    """The tangent of `result = name(*operands)`, for the functions that ops and their derivatives use."""
    a, b, da, db = (
        operands[0],
        operands[min(1, len(operands) - 1)],
        tangents[0],
        tangents[min(1, len(tangents) - 1)],
    )
    if name in ("add", "cast"):
        return total(launch, result, *tangents)
    if name == "sub":
        return total(launch, result, da, scaled(launch, db, -1))
    if name in ("mul", "fma"):
        return total(launch, result, scaled(launch, da, b), scaled(launch, db, a), *tangents[2:])
    if name == "div":
        numerator = total(launch, result, da, scaled(launch, db, jnp.negative(result)))
        return compute(launch, "div", numerator, b, dtype=result.dtype)
    if name == "exp":
        return compute(launch, "mul", da, result)
    if name == "rsqrt":
        return compute(
            launch, "mul", da, compute(launch, "mul", compute(launch, "div", result, a), -0.5)
        )
    raise UnmodelledOpError(
        f"{name} has no derivative here. Differentiate inside emulate: emulate(jax.grad(f))."
    )


@elementwise_p.define_jvp
def _jvp(
    launch: Launch, result: Array, operands: Any, tangents: Any, *, name: str, **_: Any
) -> Array:
    return tangent_of(launch, name, result, operands, tangents)


@elementwise_p.define_transpose
def _transpose(
    launch: Launch,
    cotangent: Array,
    position: int,
    operands: Any,
    *,
    name: str,
    dtype: np.dtype,
    reduction: str = "sum",
) -> Array:
    if name in ("mul", "div"):
        cotangent = compute(launch, name, cotangent, operands[1 - position])
    elif name == "sub" and position == 1:
        cotangent = compute(launch, "mul", cotangent, -1)
    return unbroadcast(launch, cotangent, operands[position], reduction)
