"""The primitive for one elementwise kernel, and helpers for the rules that are written in it."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._chips.device import Device
from .._dtypes import FLOATS, Spec, is_inexact
from .._errors import UnmodelledOpError
from .._numerics import elementwise
from .._numerics.rounding import Mode
from .._order.hints import materialize
from .._plan.plan import Plan, Signature
from .._plan.routing import route_cast, route_op
from ._primitive import Launch, Op, broadcast

_WORTH_A_KERNEL = 2**21
_OPERATORS = {"div": "real_div", "logistic": "sigmoid", "fma": "mul"} | {
    name: name
    for name in (
        "add",
        "sub",
        "mul",
        "exp",
        "sqrt",
        "cos",
        "log",
        "rsqrt",
        "erf",
        "sin",
        "pow",
        "tanh",
    )
}


def engine_mode(plan: Plan, function: str) -> Mode:
    """The AI CPU computes as IEEE 754 says; the AI Core, as the chip does."""
    formats, on_core = plan.device.soc.formats, plan.engine == "aicore"
    flush = formats.subnormals == "flushed" and not (
        function == "sqrt" and formats.sqrt_keeps_subnormals
    )
    return Mode(on_core and flush, on_core and plan.device.saturates)


def _check(device: Device, *operands: Spec, name: str, dtype: np.dtype, **_: Any) -> Signature:
    if name == "cast":
        route = route_cast(operands[0].dtype, dtype, device.soc)
    else:
        route = route_op(_OPERATORS.get(name, "other"), operands[0].dtype, device)
        wide = is_inexact(dtype) and dtype.itemsize >= 8 and name in elementwise.ARITHMETIC
        if dtype not in FLOATS and not wide:
            raise UnmodelledOpError(
                f"jnpu models {name} in float32, float16 and bfloat16 only. Cast to one of them."
            )
    return Signature(Spec(broadcast(*(x.shape for x in operands)), dtype), route)


def _kernel(plan: Plan, *operands: Array, name: str, dtype: np.dtype, **_: Any) -> Array:
    mode = engine_mode(plan, name)
    if name == "cast":
        return elementwise.cast(operands[0], dtype, mode.saturate)
    result = elementwise.apply(name, *operands, dtype=dtype, mode=mode)
    # Fused, a long function is copied into each consumer, and a chain of short ones stalls the CPU.
    # But each kernel costs compile time, which short ones repay only on large arrays.
    short = name in ("add", "sub", "mul", "fma")
    return result if short and result.size < _WORTH_A_KERNEL else materialize(result)


# Only a product with the option `reduction` is keyed: its transpose is the sum of that name, which may race.
elementwise_p = Op("elementwise", check=_check, kernel=_kernel, may_race=True)


def compute(
    launch: Launch, name: str, *operands: Array | float, dtype: np.dtype | None = None
) -> Array:
    """One elementwise function of operands of equal rank. Numbers take the first array's dtype."""
    like = next(x for x in operands if not isinstance(x, int | float))
    arrays = [
        lax.full((1,) * like.ndim, x, like.dtype) if isinstance(x, int | float) else x
        for x in operands
    ]
    return elementwise_p(launch._replace(key=None), *arrays, name=name, dtype=dtype or like.dtype)


def cast(launch: Launch, x: Array, dtype: np.dtype) -> Array:
    return x if x.dtype == dtype else compute(launch, "cast", x, dtype=dtype)


def spread(launch: Launch, x: Array, shape: tuple[int, ...]) -> Array:
    """Broadcasts a tangent. Transposing a plain broadcast would leave a sum to the host."""
    return x if x.shape == shape else compute(launch, "mul", x, jnp.ones(shape, x.dtype))


def total(launch: Launch, like: Array, *tangents: Array | None) -> Array:
    """The sum of the tangents that are not None, with the shape and dtype of `like`."""
    terms = [cast(launch, t, like.dtype) for t in tangents if t is not None]
    return spread(
        launch, functools.reduce(functools.partial(compute, launch, "add"), terms), like.shape
    )


def product_rule(op: Op) -> Callable[..., Array]:
    """The JVP of an op that multiplies its first two operands and adds the rest."""

    def jvp(launch: Launch, result: Array, operands: Any, tangents: Any, **options: Any) -> Array:
        (a, b), (da, db) = operands[:2], tangents[:2]
        left = None if da is None else op(launch, da, b, **options)
        right = None if db is None else op(launch, a, db, **options)
        return total(launch, result, left, right, *tangents[2:])

    return jvp
